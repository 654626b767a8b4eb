"""The settings of fine-tuning, and how those left open are chosen. This needs no JAX."""

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from jaxemb.config import DATA_DIR_HELP, Resolved, Settings, like, setting, with_default_epochs
from jaxemb.errors import JaxembError
from jaxemb.training.config import DescentConfig, TransformerConfig

TASKS = ("classify", "multilabel", "entail", "similarity", "choice", "tag", "qa", "embed")

_WIDTHS = r" *[1-9]\d{0,5}( *[,，] *[1-9]\d{0,5})* *"
_MOST_VALIDATIONS = 10
_TRAINED_FOR_EACH_SCORED = 7  # Then validation takes about a twentieth of the time.


@dataclass(frozen=True, kw_only=True)
class ColumnOptions(Settings):
    """Where examples are, and their columns where those cannot be told by name or content."""

    text_columns: str | None = setting(
        None, "the columns of the texts, by name or from 1, with commas between (default: found)"
    )
    label_column: str | None = setting(None, "likewise, that of the labels (default: found)")
    header: bool | None = setting(None, "whether the first row names the columns (default: found)")
    label_separator: str | None = setting(
        None, "what separates a cell's labels, or none (default: the one of , ; | that is there)"
    )
    label_names: str | None = setting(
        None, "the names of the labels 0, 1, ..., with commas between (default: the data set's)"
    )
    first_option: int | None = setting(
        None, "what a choice's labels count from (default: whichever fits)", minimum=0, maximum=1
    )
    data_dir: str | None = setting(None, DATA_DIR_HELP, may_change=True)


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(ColumnOptions, DescentConfig):
    epochs: int | None = setting(
        None, "passes over the training file (default: to suit its size)", minimum=1
    )
    batch_size: int | None = setting(
        None, "examples in a step (default: 32, or fewer in a small file)", minimum=1, maximum=2**16
    )
    learning_rate: float | None = like(DescentConfig, "learning_rate", usually="to suit the model")  # type: ignore[assignment]
    warmup: float = like(DescentConfig, "warmup", default=0.1)
    weight_decay: float = like(DescentConfig, "weight_decay", default=0.01)
    accumulate: int | None = like(TransformerConfig, "accumulate")  # type: ignore[assignment]

    task: str | None = setting(None, "what to learn", choices=TASKS)
    freeze: bool = setting(False, "leave SOURCE's weights as they are, and train only the head")
    linear_probe: bool = setting(
        True, "start a classifier of single texts from a linear model on the frozen vectors"
    )
    class_weight: str = setting(
        "none", "balanced weighs a label by the inverse of its count", choices=("none", "balanced")
    )
    max_length: int | None = setting(
        None, "the most tokens to read at once (default: 512, or 384 for qa)", minimum=8
    )
    overlap: int = setting(
        128, "tokens that two windows of a context share, up to half of one", minimum=0
    )
    lm_weight: float | None = setting(
        None, "that of GPT's language-model loss (default: 0.5, or 0 for tag and qa)", minimum=0
    )
    scale: float = setting(
        20.0, "for embed, what cosines are multiplied by: 1 / temperature", above=0
    )
    matryoshka_dims: str | None = setting(
        None, "for embed, widths at which a vector's first values must work too, such as 256,64"
    )
    encoder_dim: int = setting(
        128, "width of each LSTM over ELMo or static vectors", minimum=1, maximum=8192
    )
    dropout: float | None = setting(
        None, "the share to drop (default: 0.1 in GPT and BERT, else 0.3)", minimum=0, below=1
    )
    attention_dropout: float = like(TransformerConfig, "attention_dropout")
    remat: bool = like(TransformerConfig, "remat")
    valid_every: int | None = setting(
        None, "steps between scorings of --dev (default: up to ten in a run)", minimum=1
    )
    patience: int = setting(
        0,
        "early stopping after this many scorings of --dev with no new best; 0 for none",
        minimum=0,
    )
    encoding: str = setting("utf-8", "that of --train and --dev")
    lenient: bool = setting(False, "keep invalid bytes as escapes, and skip and count bad rows")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.matryoshka_dims and not re.fullmatch(_WIDTHS, self.matryoshka_dims):
            raise JaxembError("--matryoshka-dims takes widths with commas between, such as 256,64.")
        if self.task == "embed" and self.freeze:
            raise JaxembError(
                "--task embed adds no head, so --freeze would leave nothing to train."
            )
        if self.task == "embed" and self.batch_size == 1:
            raise JaxembError("--task embed compares a batch's examples, so raise --batch-size.")

    @property
    def widths(self) -> tuple[int, ...]:
        """Those of --matryoshka-dims, the widest first."""
        return tuple(sorted({*map(int, re.findall(r"\d+", self.matryoshka_dims or ""))})[::-1])


class ForwardOptions(NamedTuple):
    """How a network is run. The defaults are for prediction.

    Validation takes the defaults too, so that `evaluate` agrees with it.
    """

    dtype: str = "float32"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    remat: bool = False
    lm_weight: float = 0.0


class ResolvedFinetune(Resolved, FinetuneConfig):
    batch_size: int
    learning_rate: float
    dtype: str
    max_length: int
    lm_weight: float
    dropout: float
    valid_every: int

    @property
    def forward_options(self) -> ForwardOptions:
        return ForwardOptions._make(getattr(self, name) for name in ForwardOptions._fields)


class Recipe(NamedTuple):
    """A model's defaults. A run takes about so many `steps`, in a number of `epochs`."""

    learning_rate: float
    dropout: float
    steps: int
    epochs: range
    long_epoch: float = math.inf  # One of so many steps is enough by itself.
    lm_weight: float = 0.0
    batch_size: int | None = None  # If a small file is to have no smaller ones.


def resolve(
    config: FinetuneConfig, recipe: Recipe, instances: int, dev_instances: int, devices: int
) -> ResolvedFinetune:
    """Chooses what depends on the size of the data. `dtype` and `max_length` must be set.

    A small file takes smaller batches and more epochs, so that it still has enough steps.
    """
    usual = recipe.batch_size or (32 if instances >= 2000 else 16 if instances >= 200 else 8)
    batch_size = config.batch_size or max(usual, devices)
    epoch = math.ceil(instances / batch_size)
    least = 1 if epoch >= recipe.long_epoch else recipe.epochs[0]
    config = with_default_epochs(config, recipe.steps / epoch, least=least, most=recipe.epochs[-1])
    train_to_dev = instances / max(dev_instances, 1)
    return ResolvedFinetune.of(
        dataclasses.replace(config, devices=devices),
        batch_size=batch_size,
        learning_rate=recipe.learning_rate,
        dropout=recipe.dropout,
        lm_weight=recipe.lm_weight,
        valid_every=_valid_every(config.total_steps(epoch), epoch, train_to_dev),
    )


def _valid_every(steps: int, epoch: int, train_to_dev: float) -> int:
    """A long run may be at its best within an epoch, so a small dev file is scored more often."""
    epochs = math.ceil(steps / epoch)
    in_an_epoch = min(_MOST_VALIDATIONS // epochs, int(train_to_dev / _TRAINED_FOR_EACH_SCORED))
    return math.ceil(epoch * math.ceil(epochs / _MOST_VALIDATIONS) / max(in_an_epoch, 1))
