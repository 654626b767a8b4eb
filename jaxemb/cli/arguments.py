"""How a command declares its arguments, how they are parsed, and those that commands share."""

import argparse
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from jaxemb.cli.help import METAVARS, OUTPUT, Formatter, grouped
from jaxemb.config import LENIENT_HELP, TEXT_FIELD_HELP, Settings, field_type, flag
from jaxemb.errors import JaxembError, suggest
from jaxemb.inference.options import ANSWER_DTYPES
from jaxemb.io.fields import as_one, names_in
from jaxemb.retrieval.options import MODES
from jaxemb.vectors.options import METHODS

Result = tuple[Any, list[str]]  # As JSON data, and as lines to read.

_METAVARS = {int: "N", float: "X", str: "NAME"}
_LITERAL = "\0"  # No real argument can hold it.


class Argument(NamedTuple):
    name: str
    options: dict[str, Any]  # Those of argparse's `add_argument`.


class Command(NamedTuple):
    """`run` takes each argument as a keyword. A class of settings stands for a flag per field."""

    run: Callable[..., Result]
    summary: str
    arguments: tuple[Argument | type[Settings], ...]
    usage: str | None = None
    epilog: str | None = None
    streams: bool = False  # Whether `run` takes a `stream`, to print its result as it comes.
    common: str = ""  # The flags that --help lists first, without their hyphens.
    examples: tuple[str, ...] = ()  # Whole command lines.

    @property
    def name(self) -> str:
        return self.run.__name__.replace("_", "-")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a like flag is added.
        super().__init__(allow_abbrev=False, formatter_class=Formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise JaxembError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _MoreFields(argparse.Action):
    """A repeated --text-field adds to the names so far."""

    def __call__(self, parser: Any, parsed: Any, value: Any, flag: Any = None) -> None:
        before = names_in(parsed.text_field)
        parsed.text_field = as_one([*before, *names_in(value)]) if before else value


def argument(name: str, metavar: str | None, help: str, **options: Any) -> Argument:
    metavar = metavar or "|".join(options["choices"])
    return Argument(name, {"metavar": metavar, "help": help, **options})


def switch(name: str, help: str, **options: Any) -> Argument:
    return Argument(name, {"action": "store_true", "help": help, **options})


def number(name: str, metavar: str, default: int, help: str) -> Argument:
    return argument(name, metavar, f"{help} (default: {default})", type=int, default=default)


def repeated(name: str, metavar: str, help: str, **options: Any) -> Argument:
    help += "; may be repeated"
    return argument(name, metavar, help, action="append", default=[], **options)


def command(
    summary: str, *arguments: Argument | type[Settings], **about: Any
) -> Callable[[Callable[..., Result]], Command]:
    """Makes a function the command of its name."""

    def make(run: Callable[..., Result]) -> Command:
        made = Command(run, summary, arguments, **about)
        return made._replace(usage=made.usage or _usage(made))

    return make


def _usage(command: Command) -> str:
    """With only what is required, where argparse would list every flag."""
    words = ["jaxemb", command.name]
    for name, options in (one for one in command.arguments if isinstance(one, Argument)):
        if options.get("required"):
            words += [name, options["metavar"]]
        elif not name.startswith("-"):
            form = {"+": "{}...", "*": "[{}...]"}.get(options.get("nargs", ""), "{}")
            words.append(form.format(options["metavar"]))
    return " ".join([*words, "[options]"])


def parse(command: Command, words: Sequence[str]) -> dict[str, Any]:
    """The command's arguments, from the words after its name."""
    description = f"{command.summary[0].upper()}{command.summary[1:]}."
    examples = "\n  ".join(["examples:", *command.examples])
    prog, epilog = f"jaxemb {command.name}", "\n\n".join(filter(None, [command.epilog, examples]))
    parser = Parser(
        prog=prog, description=description, usage=command.usage, epilog=epilog, add_help=False
    )
    actions = add_arguments(parser, command)
    known = [name for action in actions for name in action.option_strings]
    end = words.index("--") if "--" in words else len(words)
    # A mistyped flag comes first, or argparse would report only that the real one is missing.
    for name in (word.partition("=")[0] for word in words[:end]):
        if re.fullmatch(r"--[\w-]+", name) and name not in known:
            raise JaxembError(f"Unknown option {name} for `{prog}`. {suggest(name, known)}")
    # argparse mishandles `--` in ways that vary with Python, so the words after it go in disguise.
    disguised = [*words[:end], *(_LITERAL + word for word in words[end + 1 :])]
    parsed = vars(parser.parse_intermixed_args(disguised))
    return {name: _undisguised(value) for name, value in parsed.items()}


def add_arguments(parser: argparse.ArgumentParser, command: Command) -> list[argparse.Action]:
    """In titled groups: the positional arguments, the common options, and then the rest."""
    declared: dict[str, dict[str, Any]] = {
        "--json": {"action": "store_true", "help": "print the result as JSON"}
    }
    for one in command.arguments:
        declared.update([one] if isinstance(one, Argument) else _flags(one))
    flags = [name for name in declared if name.startswith("-")]
    groups = {"arguments": [name for name in declared if name not in flags]}
    actions = []
    for title, names in (groups | grouped(command.name, command.common, flags)).items():
        group = parser.add_argument_group(title)
        actions += [group.add_argument(name, **declared[name]) for name in names]
        if title == OUTPUT and not parser.add_help:  # argparse would put it above all the rest.
            actions.append(group.add_argument("-h", "--help", action="help", help="show this help"))
    return actions


def _flags(settings: type[Settings]) -> Iterator[Argument]:
    """They default to None, so that only those given override the preset and the file."""
    for field in dataclasses.fields(settings):
        name, kind, help = flag(field.name), field_type(field), field.metadata["help"]
        help = help.replace("%", "%%")  # argparse formats it.
        if not (field.default is None or field.default is False or "(default: " in help):
            help += f" (default: {'on' if field.default is True else field.default})"
        if kind is bool:
            yield switch(name, help, action=argparse.BooleanOptionalAction)
        elif field.name == "valid":  # Or a glob's later files would become training text.
            yield argument(name, "CORPUS", help, nargs="+", action="extend")
        elif field.name == "text_field":
            yield argument(name, "FIELD", help, action=_MoreFields)
        else:
            choices = "|".join(field.metadata["choices"] or ())
            metavar = choices or METAVARS.get(field.name, _METAVARS[kind])
            yield argument(name, metavar, help, type=kind)


def _undisguised(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_undisguised, value))
    return value.removeprefix(_LITERAL) if isinstance(value, str) else value


# The arguments that several commands have.

OVERWRITE = switch("--overwrite", "replace the output if it already exists")
QUIET = switch(
    "--quiet", "show no progress, only results and notices", dest="progress", action="store_false"
)
TEXT_FIELD = argument("--text-field", "FIELD", TEXT_FIELD_HELP, action=_MoreFields)
ENCODING = argument(
    "--encoding", "ENCODING", "text encoding of FILE (default: utf-8)", default="utf-8"
)
TEXTS = (
    argument(
        "file",
        "FILE",
        "a file with one text on each line, a table or JSON Lines, or - for standard input",
    ),
    TEXT_FIELD,
    ENCODING,
)
DTYPE = argument(
    "--dtype",
    None,
    "int8 runs GPT or BERT with quantised weights, where that is faster (default: float32)",
    choices=ANSWER_DTYPES,
    default="float32",
)
METHOD = argument(
    "--method",
    None,
    "add uses vector arithmetic (3CosAdd), and mul uses 3CosMul (default: add)",
    choices=METHODS,
    default="add",
)
CORPUS = argument(
    "corpus",
    "CORPUS",
    "the text: plain text, JSON, CSV, Parquet or Arrow files, archives, folders, globs, "
    "gs:// or hf://datasets/ URLs, tfds:NAME[:SPLIT], a folder from `jaxemb prepare`, or - "
    "for standard input",
    nargs="+",
)
RUN = (
    argument(
        "--out",
        "RUN",
        "run directory for the model, checkpoints and log, on disk or at gs://; repeat the "
        "command to resume a stopped run",
        required=True,
    ),
    argument(
        "--config",
        "FILE",
        "TOML file of settings, named as the flags are; it overrides a preset, and flags "
        "override it",
    ),
    OVERWRITE,
    QUIET,
)
EXPERIMENT = (
    argument(
        "config",
        "CONFIG.toml",
        "TOML file with the keys model, corpus and out, and any training settings",
    ),
    argument("--corpus", "CORPUS", "use this corpus instead of the one in CONFIG.toml", nargs="+"),
)

_SOURCE_HELP = (
    "the model: a run directory, a vector file (word2vec, GloVe, fastText and others), an ELMo or "
    "Hugging Face folder, or hf:NAME for a model on the Hugging Face Hub"
)
_SOURCE_ENCODING = argument(
    "--source-encoding",
    "ENCODING",
    "text encoding of SOURCE, if it is a vector file (default: utf-8)",
    default="utf-8",
)
_LENIENT = switch("--lenient", LENIENT_HELP)
SOURCE = (argument("source", "SOURCE", _SOURCE_HELP), _SOURCE_ENCODING)
# Those of `jaxemb.load`.
LOAD = (*SOURCE, switch("--lenient", "keep undecodable bytes as escapes, instead of stopping"))
LOAD_FOR_TASK = (*SOURCE, _LENIENT)
LOAD_SEVERAL = (argument("source", "SOURCE", _SOURCE_HELP, nargs="+"), _SOURCE_ENCODING, _LENIENT)

BENCHMARKS = (
    repeated(
        "--similarity",
        "FILE",
        "word similarity benchmark, such as WordSim-353, with two words and a rating on each line",
    ),
    repeated("--analogy", "FILE", "word analogy benchmark, with four words on each line"),
    repeated(
        "--wic",
        "PATH",
        "Word-in-Context (WiC) benchmark: a file of pairs, or a folder with dev and train files",
    ),
    argument(
        "--wic-train",
        "FILE",
        "WiC pairs on which to choose the threshold (default: the folder's train file, or "
        "cross-validation)",
    ),
    repeated(
        "--sts",
        "FILE",
        "semantic textual similarity (STS) benchmark: a table of two texts and a rating",
    ),
    repeated(
        "--retrieval",
        "FOLDER[:SPLIT]",
        "retrieval benchmark in BEIR's layout: corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv, "
        "where SPLIT is test by default",
    ),
    argument(
        "--mode",
        None,
        "rank for --retrieval by embeddings (dense), keywords (bm25) or both (hybrid) (default: "
        "dense)",
        choices=MODES,
    ),
    repeated(
        "--perplexity",
        "CORPUS",
        "held-out text on which to measure a language model's perplexity",
        nargs="+",
    ),
    repeated(
        "--masked",
        "CORPUS",
        "held-out text on which to measure BERT's masked language modelling",
        nargs="+",
    ),
    argument(
        "--stride",
        "N",
        "stride of GPT's sliding window for --perplexity, in tokens (default: half the window)",
        type=int,
    ),
    number(
        "--restrict", "N", 30_000, "restrict analogies to the N most frequent words; 0 uses all"
    ),
    TEXT_FIELD,
    argument(
        "--encoding",
        "ENCODING",
        "text encoding of the data files (default: utf-8)",
        default="utf-8",
    ),
)
