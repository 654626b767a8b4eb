"""Settings: frozen dataclasses, filled from defaults, a preset, a TOML file and flags in turn."""

import dataclasses
import inspect
import numbers
import os
import re
import sys
import tomllib
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from jaxemb.errors import JaxembError, check_choice, suggest
from jaxemb.io.fields import as_one
from jaxemb.io.paths import PathLike, local_path
from jaxemb.io.reading import Decoding, read_blocks

TOKENIZER_NAMES = ("words", "whitespace", "chars")
LEARNT_TOKENIZERS = ("bpe", "wordpiece")
TOKENIZER_HELP = f"{', '.join(TOKENIZER_NAMES + LEARNT_TOKENIZERS)}, a tokenizer's file, or hf:NAME"
TEXT_FIELD_HELP = (
    "the field or column with the text, or several, as in title,abstract "
    "(default: text, or another usual name)"
)
DATA_DIR_HELP = "where tfds:NAME is kept (default: TFDS_DATA_DIR, or ~/tensorflow_datasets)"

_LARGEST_INTEGER = 2**31 - 1  # JAX's integers have 32 bits.
_EXCESS, _CHEAP_TOKENS = 10, 1 << 15
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_TOML_HABITS = {
    r'"[^"]*\\': "Put a path with backslashes in single quotes.",
    r"= *-?\d+,\d": "Write a number with a point, as in 0.05.",
    "= *[“”‘’]": "Use straight quotation marks.",
    r"(?i)= *(?!true|false)[a-z/]": "Put text in quotation marks.",
    "= *(True|False)": "Write true and false in lower case.",
}


def is_tokenizer_file(tokenizer: str) -> bool:
    """Whether --tokenizer names a file or hf:NAME, and not one of ours."""
    return tokenizer not in TOKENIZER_NAMES + LEARNT_TOKENIZERS


def setting(
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    above: float | None = None,
    below: float | None = None,
    maximum: float = _LARGEST_INTEGER,
    choices: tuple[str, ...] | None = None,
    may_change: bool = False,
    inherited: bool = False,
    follows_init: bool = False,
) -> Any:
    """A config field, which is also a flag and a TOML key.

    A default of None is chosen later to suit the corpus and the devices. A setting that
    `may_change` can differ when a run is resumed. One that is `inherited` is part of the
    model's shape, which comes with any weights that are loaded. One that `follows_init` is by
    default what it was for the model that --init names.
    """
    limits = {"minimum": minimum, "above": above, "below": below, "maximum": maximum}
    about = {"help": help, "may_change": may_change, "inherited": inherited, "choices": choices}
    return dataclasses.field(
        default=default, metadata=about | limits | {"follows_init": follows_init}
    )


def like(config_type: type, name: str, **changes: Any) -> Any:
    """Another config's setting, with `changes` to its default, help or limits.

    `usually` says in the help what a default of None comes to.
    """
    [field] = (field for field in dataclasses.fields(config_type) if field.name == name)
    about = {"default": field.default, **field.metadata}
    if usually := changes.pop("usually", None):
        help = changes.pop("help", about["help"])
        about |= {"default": None, "help": f"{help} (default: {usually})"}
    return setting(**about | changes)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def inherited_fields(config: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(config) if field.metadata["inherited"]]


def field_type(field: dataclasses.Field[Any]) -> Any:
    """`int` for a field of type `int` or `int | None`."""
    return (typing.get_args(field.type) or (field.type,))[0]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Fields made by `setting`, which are checked against their types and limits."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _checked(field, value))

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """From a call's keyword arguments, of which None means the default."""
        cls.check_names(options)
        return cls(**{name: value for name, value in options.items() if value is not None})

    def filled(self, **chosen: Any) -> Self:
        """With `chosen` for those settings that are still open."""
        return dataclasses.replace(
            self, **{k: v for k, v in chosen.items() if vars(self)[k] is None}
        )

    @classmethod
    def check_names(cls, values: Mapping[str, Any], origin: str = "") -> None:
        names = [field.name for field in dataclasses.fields(cls)]
        for key in values.keys() - set(names):
            raise JaxembError(f"Unknown setting {key!r}{origin}. {suggest(key, names)}")


class Resolved:
    """The type of a config whose automatic settings have all been chosen.

    A subclass also derives from the config, and declares those settings again, without None.
    """

    @classmethod
    def of(cls, config: Settings, **chosen: Any) -> Self:
        """What the user gave stands, and `chosen` has the rest."""
        resolved = cls(**vars(config.filled(**chosen)))
        for declaring in (base for base in cls.__mro__ if issubclass(base, Resolved)):
            for name in inspect.get_annotations(declaring):
                assert getattr(resolved, name) is not None, f"{name} was left open."
        return resolved


class RunningText(NamedTuple):
    """The corpus as one stream of subwords, white space and all."""

    lowercase: bool | None
    causal: bool
    documents: str | None = None  # What ends one, where that is a choice.


class PhraseSearch(NamedTuple):
    passes: int
    threshold: float
    min_count: int


class OwnFormat(NamedTuple):
    """A folder in which a model's first authors keep it, and the globs that tell such a folder."""

    name: str
    mark: str
    weights: str  # These decide for a folder that also has a config.json.


@dataclass(frozen=True, kw_only=True)
class RunConfig(Settings):
    """The settings that every run has, whether it trains or fine-tunes."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    epochs: int | None = setting(None, "passes over the corpus", minimum=1)
    steps: int | None = setting(None, "train for this many steps instead", minimum=1)
    batch_size: int | None = setting(None, "size of a step, over all devices", minimum=1)
    seed: int = setting(0, "seed of all random choices", minimum=0, maximum=2**32 - 1)
    devices: int | None = setting(
        None,
        "how many devices to use (default: all, or on a CPU one for each core that helps)",
        minimum=1,
        may_change=True,
    )
    checkpoint_every: int | None = setting(
        None, "steps between checkpoints (default: every two minutes)", minimum=1, may_change=True
    )
    tensorboard: bool = setting(
        True, "also write the log for TensorBoard (default: on)", may_change=True
    )
    profile: int | None = setting(
        None, "trace this many steps for TensorBoard's profiler", minimum=1, may_change=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epochs and self.steps:
            raise JaxembError("Give --epochs or --steps, not both.")

    @classmethod
    def preset(cls, name: str, others: Mapping[str, Any]) -> Mapping[str, Any]:
        """A preset's settings, given the `others` that go with it."""
        return cls.presets[name]

    @property
    def loop_options(self) -> dict[str, Any]:
        """Those that `fit` takes by the same names."""
        return {n: vars(self)[n] for n in ("seed", "checkpoint_every", "tensorboard", "profile")}

    def total_steps(self, steps_per_epoch: int) -> int:
        total = self.steps or (self.epochs or 1) * steps_per_epoch
        if total > _LARGEST_INTEGER:
            raise JaxembError(
                f"{total:,} steps are too many. Raise --batch-size or lower --epochs."
            )
        return total


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RunConfig):
    """The settings that every model has for training on a corpus. Its config adds its own."""

    predicts_text: ClassVar[bool] = False  # Whether it gives held-out text a probability.
    has_markers: ClassVar[bool] = True  # Whether <unk> and </s> are words of its vocabulary.
    grows: ClassVar[bool] = False  # Whether it can start from any table, and add words to it.
    reads_documents: ClassVar[bool] = False  # Whether a record, with its title, is one line.
    contextual: ClassVar[bool] = False  # Whether a word's vector depends on its sentence.
    own_format: ClassVar[OwnFormat | None] = None
    hf_types: ClassVar[tuple[str, ...]] = ()  # The values of `model_type` that it can load.

    valid: str | None = setting(
        None,
        "the validation set: held-out text that scores the run, tells whether it improved on "
        "--init, and chooses a language model's best checkpoint",
        may_change=True,  # Its name may. The text itself is compared.
    )
    tokenizer: str = setting("words", TOKENIZER_HELP)
    min_count: int = setting(5, "leave out words rarer than this", minimum=0)
    max_vocab: int | None = setting(None, "keep only this many words, the commonest", minimum=2)
    text_field: str | None = setting(None, TEXT_FIELD_HELP)
    token_separator: str | None = setting(
        None, "what parts ready-made tokens, such as the commas in a basket of items"
    )
    encoding: str = setting("utf-8", "the corpus's text encoding")
    data_dir: str | None = setting(None, DATA_DIR_HELP, may_change=True)
    lenient: bool = setting(False, "keep invalid bytes as escapes, and skip bad records")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.token_separator is not None and len(self.token_separator) != 1:
            raise JaxembError("--token-separator is one character, such as , or ;.")

    @property
    def reads_spellings(self) -> bool:
        """Such a model makes use of a word outside its vocabulary too."""
        return False

    @property
    def phrase_search(self) -> PhraseSearch | None:
        return None

    @property
    def running_text(self) -> RunningText | None:
        """How the corpus is cut into subwords, if the model does not read lines of words."""
        return None

    @property
    def warm_start(self) -> str | None:
        """The model that training starts from."""
        return None


@dataclass(frozen=True, kw_only=True)
class GrowingConfig(TrainConfig):
    """Those of a model with one vector for each word, which can start from any other's."""

    grows: ClassVar[bool] = True

    init: str | None = setting(
        None, "warm-start from a run or a vector file, and add the corpus's words to its own"
    )
    source_encoding: str = setting("utf-8", "that of the words of --init", may_change=True)
    freeze: bool = setting(False, "leave the vectors of --init as they are")
    init_rate: float | None = setting(
        None,
        "the share of the learning rate at which the vectors of --init move "
        "(default: by how much of each word's uses is new)",
        above=0,
        maximum=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.freeze and not self.init:
            raise JaxembError("--freeze keeps the vectors of --init, so give that too.")
        if self.init_rate and (self.freeze or not self.init):
            raise JaxembError("--init-rate is for the vectors of --init, without --freeze.")

    @property
    def warm_start(self) -> str | None:
        return self.init


Config = TypeVar("Config", bound=RunConfig)
Stored = TypeVar("Stored")


def with_default_epochs(config: Config, wanted: float, *, least: int, most: int) -> Config:
    """Takes about `wanted` epochs, within limits, unless epochs or steps were given."""
    if config.epochs or config.steps:
        return config
    return dataclasses.replace(config, epochs=min(max(round(wanted), least), most))


def check_batch_size(config: RunConfig, examples: int, tokens_each: int = 1) -> None:
    """A batch far beyond the corpus is nearly all padding, which costs as much as text."""
    size = config.batch_size or 0
    if size > _EXCESS * examples and size * tokens_each > _CHEAP_TOKENS:
        raise JaxembError(
            f"--batch-size {size:,} is far more than the {examples:,} examples that the corpus "
            "gives. Lower it, or leave it out."
        )


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    """`value` as a plain Python value of the field's type, if it is within the field's limits."""
    kind, name, limits = field_type(field), flag(field.name), field.metadata
    value = os.fspath(value) if kind is str and isinstance(value, os.PathLike) else value
    value = as_one(value) if field.name == "text_field" else value
    accepted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise JaxembError(f"{name} must be {_TYPE_NAMES[kind]}, not {value!r}.")
    if limits["choices"]:
        check_choice(name, value, limits["choices"])
    if kind is float and not abs(typing.cast(float, value)) <= sys.float_info.max:
        raise JaxembError(f"{name} must be a finite number, not {value}.")
    if limits["minimum"] is not None and value < limits["minimum"]:
        raise JaxembError(f"{name} must be at least {limits['minimum']}, not {value}.")
    if limits["above"] is not None and value <= limits["above"]:
        raise JaxembError(f"{name} must be above {limits['above']}, not {value}.")
    if limits["below"] is not None and value >= limits["below"]:
        raise JaxembError(f"{name} must be below {limits['below']}, not {value}.")
    if kind in (int, float) and value > limits["maximum"]:
        raise JaxembError(f"{name} must be at most {limits['maximum']:,}, not {value:,}.")
    return kind(value)


def read_settings(
    config_type: type[Config],
    overrides: Mapping[str, Any],
    *,
    preset: str | None = None,
    file: PathLike | None = None,
) -> tuple[Config, dict[str, Any]]:
    """Lays a preset, a TOML file and `overrides` over the defaults. The later one wins.

    It also gives the preset and those settings that the user named, even as the default.
    """
    from_file = read_toml(file := local_path(file)) if file else {}
    if command := [key for key in ("model", "corpus", "train", "dev", "out") if key in from_file]:
        raise JaxembError(
            f"--config takes settings alone, and {file} has `{command[0]}`. "
            f"Run such a file with `jaxemb launch {file} --on local`."
        )
    preset_in_file = from_file.pop("preset", None)
    if preset := preset or preset_in_file:
        check_choice("preset", preset, config_type.presets)
    given = {key: value for key, value in overrides.items() if value is not None}
    from_preset = config_type.preset(preset, from_file | given) if preset else {}
    layers = {"": from_preset, f" in {file}": from_file, " given": given}
    values: dict[str, Any] = {}
    for origin, layer in layers.items():
        config_type.check_names(layer, origin)
        if layer.keys() & {"epochs", "steps"}:  # Two ways to say one thing.
            values |= {"epochs": None, "steps": None}
        values |= layer
    config = config_type(**values)
    return config, {"preset": preset} | {name: getattr(config, name) for name in from_file | given}


def stored_settings(config_type: type[Stored], values: Mapping[str, Any]) -> Stored:
    """A dataclass from a run's record, without any keys that a later version has added."""
    known = {field.name for field in dataclasses.fields(typing.cast(Any, config_type))}
    return config_type(**{name: value for name, value in values.items() if name in known})


def read_toml(path: Path) -> dict[str, Any]:
    text = "".join(read_blocks(path, Decoding(flag=None)))
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise JaxembError(
            f"{path} is not valid TOML: {error}.{_toml_advice(text, error)}"
        ) from None
    for key, value in table.items():
        if isinstance(value, dict):
            raise JaxembError(f"{path}: a config file is flat, so remove the heading [{key}].")
    return {key.replace("-", "_").lower(): value for key, value in table.items()}


def _toml_advice(text: str, error: Exception) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1]
    return next(
        (f" {advice}" for habit, advice in _TOML_HABITS.items() if re.search(habit, line)), ""
    )
