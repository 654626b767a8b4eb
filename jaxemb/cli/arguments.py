"""How a command declares its arguments, how they are parsed, and those that commands share."""

import argparse
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from jaxemb.config import TEXT_FIELD_HELP, Settings, field_type, flag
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

    @property
    def name(self) -> str:
        return self.run.__name__.replace("_", "-")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a like flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise JaxembError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _MoreFields(argparse.Action):
    """A repeated --text-field adds to the names so far."""

    def __call__(self, parser: Any, parsed: Any, value: Any, flag: Any = None) -> None:
        before = names_in(parsed.text_field)
        parsed.text_field = as_one([*before, *names_in(value)]) if before else value


def argument(name: str, metavar: str | None, help: str | None = None, **options: Any) -> Argument:
    return Argument(name, {"metavar": metavar, "help": help, **options})


def switch(name: str, help: str, **options: Any) -> Argument:
    return Argument(name, {"action": "store_true", "help": help, **options})


def number(name: str, metavar: str, default: int, help: str = "") -> Argument:
    help = f"{help} (default: {default})" if help else f"default: {default}"
    return argument(name, metavar, help, type=int, default=default)


def repeated(name: str, metavar: str, help: str, **options: Any) -> Argument:
    help += "; may be repeated"
    return argument(name, metavar, help, action="append", default=[], **options)


def command(
    summary: str, *arguments: Argument | type[Settings], **about: Any
) -> Callable[[Callable[..., Result]], Command]:
    """Makes a function the command of its name."""
    return lambda run: Command(run, summary, arguments, **about)


def parse(command: Command, words: Sequence[str]) -> dict[str, Any]:
    """The command's arguments, from the words after its name."""
    description = f"{command.summary[0].upper()}{command.summary[1:]}."
    prog, usage, epilog = f"jaxemb {command.name}", command.usage, command.epilog
    parser = Parser(prog=prog, description=description, usage=usage, epilog=epilog)
    actions = add_arguments(parser, command)
    known = ["--help", *(name for action in actions for name in action.option_strings)]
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
    actions = [parser.add_argument("--json", action="store_true", help="print the result as JSON")]
    for one in command.arguments:
        if isinstance(one, Argument):
            actions.append(parser.add_argument(one.name, **one.options))
        else:
            group = parser.add_argument_group("settings")
            actions += [group.add_argument(name, **options) for name, options in _flags(one)]
    return actions


def _flags(settings: type[Settings]) -> Iterator[Argument]:
    """They default to None, so that only those given override the preset and the file."""
    for field in dataclasses.fields(settings):
        name, kind, help = flag(field.name), field_type(field), field.metadata["help"]
        help = help.replace("%", "%%")  # argparse formats it.
        help += "" if field.default is None or kind is bool else f" (default: {field.default})"
        if kind is bool:
            yield switch(name, help, action=argparse.BooleanOptionalAction)
        elif field.name == "valid":  # Or a glob's later files would become training text.
            yield argument(name, "CORPUS", help, nargs="+", action="extend")
        elif field.name == "text_field":
            yield argument(name, "NAME", help, action=_MoreFields)
        else:
            choices = "|".join(field.metadata["choices"] or ())
            yield argument(name, choices or _METAVARS[kind], help, type=kind)


def _undisguised(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_undisguised, value))
    return value.removeprefix(_LITERAL) if isinstance(value, str) else value


# The arguments that several commands have.

OVERWRITE = switch("--overwrite", "replace an existing output")
QUIET = switch("--quiet", "show no progress", dest="progress", action="store_false")
TEXT_FIELD = argument("--text-field", "NAME", TEXT_FIELD_HELP, action=_MoreFields)
ENCODING = argument("--encoding", "NAME", "that of FILE", default="utf-8")
TEXTS = (argument("file", "FILE", "a text on each line, or - for stdin"), TEXT_FIELD, ENCODING)
_DTYPE_HELP = "int8 quantises the weights of GPT or BERT, where that is faster (default: float32)"
DTYPE = argument("--dtype", None, _DTYPE_HELP, choices=ANSWER_DTYPES, default="float32")
_METHOD_HELP = "join the words by their sum, or by 3CosMul (default: add)"
METHOD = argument("--method", None, _METHOD_HELP, choices=METHODS, default="add")
_CORPUS_HELP = (
    "text, JSON, CSV, Parquet or Arrow files, archives, folders, globs, gs://, hf://datasets/, "
    "tfds:NAME[:SPLIT], a prepared folder, or - for stdin"
)
CORPUS = argument("corpus", "CORPUS", _CORPUS_HELP, nargs="+")
RUN = (
    argument("--out", "RUN", "the run directory, or gs://", required=True),
    argument("--config", "FILE", "a TOML file of settings; flags override it"),
    OVERWRITE,
    QUIET,
)
EXPERIMENT = (
    argument("config", "CONFIG.toml", "settings, with model, corpus and out"),
    argument("--corpus", "CORPUS", "in place of the file's", nargs="+"),
)

_SOURCE_HELP = "a run, a vector file, an ELMo or Hugging Face folder, or hf:NAME"
_SOURCE_ENCODING = argument("--source-encoding", "NAME", "that of SOURCE's words", default="utf-8")
_LENIENT = switch(
    "--lenient", "keep invalid bytes as escapes, and skip and count a task's bad rows"
)
SOURCE = (argument("source", "SOURCE", _SOURCE_HELP), _SOURCE_ENCODING)
# Those of `jaxemb.load`.
LOAD = (*SOURCE, switch("--lenient", "keep invalid bytes as escapes"))
LOAD_FOR_TASK = (*SOURCE, _LENIENT)
LOAD_SEVERAL = (argument("source", "SOURCE", _SOURCE_HELP, nargs="+"), _SOURCE_ENCODING, _LENIENT)

BENCHMARKS = (
    repeated("--similarity", "FILE", "a file with lines of word, word, rating"),
    repeated("--analogy", "FILE", "a file with lines of a b c d"),
    repeated("--wic", "FILE", "Word-in-Context pairs, or a folder with their dev and train files"),
    argument(
        "--wic-train",
        "FILE",
        "pairs to choose the threshold on (default: a folder's own, or cross-validation)",
    ),
    repeated("--sts", "FILE", "a table of two texts and a rating"),
    repeated(
        "--retrieval",
        "FOLDER[:SPLIT]",
        "corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv, as in BEIR (default split: test)",
    ),
    argument("--mode", None, "how --retrieval ranks (default: dense)", choices=MODES),
    repeated("--perplexity", "CORPUS", "text for a language model to predict", nargs="+"),
    repeated("--masked", "CORPUS", "text for BERT to fill in", nargs="+"),
    argument("--stride", "N", "tokens between GPT's windows (default: half of one)", type=int),
    number(
        "--restrict", "N", 30_000, "ask and answer analogies among the N commonest words; 0 for all"
    ),
    TEXT_FIELD,
    argument("--encoding", "NAME", "that of the files", default="utf-8"),
)
