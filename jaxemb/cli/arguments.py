"""Every verb's arguments. A model's flags come from its config."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from jaxemb import models, topologies
from jaxemb.comparing.options import CompareOptions
from jaxemb.config import TOKENIZER_NAMES, Settings, TrainConfig, field_type, flag
from jaxemb.errors import JaxembError, check_choice, suggest
from jaxemb.generation.options import GenerationOptions
from jaxemb.launching.options import LaunchOptions
from jaxemb.tasks.config import ColumnOptions, FinetuneConfig
from jaxemb.vectors.names import ALL_FORMATS, METHODS
from jaxemb.vectors.options import DistilOptions
from jaxemb.version import VERSION

_METAVARS = {int: "N", float: "X", str: "NAME"}
_LITERAL = "\0"  # No real argument can hold it.


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a like flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise JaxembError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="jaxemb", description="Train, fine-tune, evaluate and export word embeddings."
    )
    parser.add_argument("--version", action="version", version=f"jaxemb {VERSION}")
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    _add_demo(verbs)
    _add_train(verbs, next((word for word in argv if word in models.names()), None))
    _add_finetune(verbs)
    _add_predict(verbs)
    _add_launch(verbs)
    _add_plan(verbs)
    _add_queries(verbs)
    _add_senses(verbs)
    _add_embed(verbs)
    _add_evaluate(verbs)
    _add_compare(verbs)
    _add_align(verbs)
    _add_export(verbs)
    _add_generate(verbs)
    _add_fill_mask(verbs)
    _add_ratios(verbs)

    if not argv or argv[0].startswith("-"):
        return parser.parse_args(argv or ["--help"])
    check_choice("command", argv[0], verbs.choices)
    verb = verbs.choices[argv[0]]
    if argv[0] == "train" and argv[1:] and not argv[1].startswith("-"):
        check_choice("model", argv[1], models.names())
    end = argv.index("--") if "--" in argv else len(argv)
    _check_flags(verb, argv[1:end])
    # argparse mishandles `--` in ways that vary with Python, so the words after it go in disguise.
    words = [*argv[1:end], *(_LITERAL + word for word in argv[end + 1 :])]
    parsed = vars(verb.parse_intermixed_args(words))
    return argparse.Namespace(
        verb=argv[0], **{name: _plain(value) for name, value in parsed.items()}
    )


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.removeprefix(_LITERAL) if isinstance(value, str) else value


def _check_flags(verb: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """A mistyped flag comes first, or argparse would report only that the real one is missing."""
    known = [name for name in verb._option_string_actions if name.startswith("--")]
    for word in argv:
        name = word.partition("=")[0]
        if re.fullmatch(r"--[\w-]+", name) and name not in known:
            raise JaxembError(f"Unknown option {name} for `{verb.prog}`. {suggest(name, known)}")


def _verb(verbs: Any, name: str, summary: str, *, writes: bool = False) -> argparse.ArgumentParser:
    verb = verbs.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    verb.add_argument("--json", action="store_true", help="print the result as JSON")
    if writes:
        verb.add_argument("--overwrite", action="store_true", help="replace an existing output")
    return verb


def _verb_on_source(
    verbs: Any, name: str, summary: str, *, writes: bool = False
) -> argparse.ArgumentParser:
    verb = _verb(verbs, name, summary, writes=writes)
    _add_source(verb, nargs="+" if name == "compare" else None)
    also = ", and skip and count a task's bad rows" * (name in ("predict", "evaluate", "compare"))
    verb.add_argument("--lenient", action="store_true", help=f"keep invalid bytes as escapes{also}")
    return verb


def _add_source(verb: argparse.ArgumentParser, nargs: Any = None) -> None:
    verb.add_argument(
        "source",
        nargs=nargs,
        metavar="SOURCE",
        help="a run, a vector file, an ELMo or Hugging Face folder, or hf:NAME",
    )
    verb.add_argument(
        "--source-encoding", default="utf-8", metavar="NAME", help="that of SOURCE's words"
    )


def _add_demo(verbs: Any) -> None:
    verb = _verb(
        verbs, "demo", "train on text that is already installed, and show the result", writes=True
    )
    verb.add_argument("--out", default="jaxemb-demo", metavar="DIR", help="default: %(default)s")


def _add_train(verbs: Any, model: str | None) -> None:
    verb = _verb(verbs, "train", "train a model, or carry on a run that was stopped", writes=True)
    kind = models.config_type(model) if model else TrainConfig
    verb.usage = f"jaxemb train {model or 'MODEL'} CORPUS... --out RUN [options]"
    verb.epilog = None if model else "`jaxemb train MODEL --help` adds that model's own settings."
    verb.add_argument("model", metavar="MODEL", help=", ".join(models.names()))
    verb.add_argument(
        "corpus",
        nargs="+",
        metavar="CORPUS",
        help="text or JSON Lines files (plain, gz, bz2, xz), folders, globs, gs:// or "
        "tfds:NAME[:SPLIT], or - for stdin",
    )
    verb.add_argument(
        "--preset", metavar="NAME", help=f"named settings: {', '.join(kind.presets) or 'tiny'}"
    )
    _add_run(verb, kind)


def _add_run(verb: argparse.ArgumentParser, kind: type[Settings]) -> None:
    verb.add_argument("--out", required=True, metavar="RUN", help="the run directory, or gs://")
    verb.add_argument("--config", metavar="FILE", help="a TOML file of settings; flags override it")
    verb.add_argument("--quiet", action="store_true", help="show no progress")
    _add_settings(verb, kind)


def _add_finetune(verbs: Any) -> None:
    verb = _verb(verbs, "finetune", "put any model to a labelled task", writes=True)
    verb.usage = "jaxemb finetune SOURCE --task TASK --train FILE --dev FILE --out RUN [options]"
    _add_source(verb)
    formats = "TSV, CSV, JSON Lines, CoNLL, CoNLL-U, SQuAD's JSON, COPA's XML or tfds:NAME[:SPLIT]"
    verb.add_argument("--train", required=True, metavar="FILE", help=formats)
    verb.add_argument(
        "--dev", required=True, metavar="FILE", help="examples to choose the best checkpoint on"
    )
    _add_run(verb, FinetuneConfig)


def _add_predict(verbs: Any) -> None:
    verb = _verb_on_source(verbs, "predict", "label new examples with a fine-tuned model")
    verb.add_argument("file", metavar="FILE", help="in one of the task's formats, or - for stdin")
    verb.add_argument("--encoding", default="utf-8", metavar="NAME", help="that of FILE")
    _add_settings(verb, ColumnOptions)


def _verb_on_experiment(verbs: Any, name: str, summary: str) -> argparse.ArgumentParser:
    verb = _verb(verbs, name, summary)
    verb.add_argument("config", metavar="CONFIG.toml", help="settings, with model, corpus and out")
    verb.add_argument("--corpus", nargs="+", metavar="CORPUS", help="in place of the file's")
    return verb


def _add_launch(verbs: Any) -> None:
    verb = _verb_on_experiment(verbs, "launch", "train on several processes, a TPU or Slurm")
    verb.add_argument("--out", metavar="RUN", help="in place of the file's")
    verb.add_argument(
        "--dry-run", action="store_true", help="print what would run, and run nothing"
    )
    _add_settings(verb, LaunchOptions)


def _add_plan(verbs: Any) -> None:
    verb = _verb_on_experiment(verbs, "plan", "tell whether a run fits a TPU, without having one")
    help = f"the TPU slice (default: the file's, or {topologies.DEFAULT})"
    verb.add_argument("--topology", metavar="NAME", help=help)
    help = "do without the TPU's compiler, libtpu; memory is then a rough guide"
    verb.add_argument("--estimate", action="store_true", help=help)
    help = "leave the corpus unread, and plan for a large one with max_vocab words"
    verb.add_argument("--stand-in", action="store_true", help=help)


def _add_settings(verb: argparse.ArgumentParser, kind: type[Settings]) -> None:
    settings = verb.add_argument_group("settings")
    for field in dataclasses.fields(kind):
        settings.add_argument(flag(field.name), **_flag_options(field))


def _flag_options(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """Flags default to None, so that only those given override the preset and the file."""
    kind, help, choices = field_type(field), field.metadata["help"], field.metadata["choices"]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction, "help": help}
    help += "" if field.default is None else f" (default: {field.default})"
    if field.name == "valid":  # Or a glob's later files would become training text.
        return {"nargs": "+", "action": "extend", "metavar": "CORPUS", "help": help}
    return {
        "type": kind,
        "metavar": "|".join(choices) if choices else _METAVARS[kind],
        "help": help,
    }


def _add_queries(verbs: Any) -> None:
    _verb_on_source(verbs, "info", "describe a model")
    neighbors = _verb_on_source(verbs, "neighbors", "list the words nearest to a word")
    neighbors.add_argument("words", nargs="+", metavar="WORD", help="each gets its own answers")
    for name, help in (("plus", "also be near this word"), ("minus", "be far from this word")):
        help += "; may be repeated"
        neighbors.add_argument(f"--{name}", action="append", default=[], metavar="WORD", help=help)
    odd = _verb_on_source(verbs, "odd-one-out", "rank words by how little they fit the others")
    odd.add_argument("words", nargs="+", metavar="WORD")
    analogy = _verb_on_source(verbs, "analogy", "complete: A is to B as C is to ?")
    similarity = _verb_on_source(verbs, "similarity", "give the cosine of two words or texts")
    for verb, names in ((analogy, "abc"), (similarity, "ab")):
        for name in names:
            verb.add_argument(name, metavar=name.upper())
    for verb in (neighbors, analogy):
        _add_top(verb, 10)
        help = "join the words by their sum, or by 3CosMul (default: add)"
        verb.add_argument("--method", choices=METHODS, default="add", help=help)


def _add_top(verb: argparse.ArgumentParser, default: int) -> None:
    verb.add_argument("--top", type=int, default=default, metavar="K", help="default: %(default)s")


def _add_align(verbs: Any) -> None:
    summary = "turn vectors into another model's space, and list the words that moved"
    verb = _verb_on_source(verbs, "align", summary, writes=True)
    verb.add_argument("target", metavar="TARGET", help="the other SOURCE")
    _add_top(verb, 10)
    help = "use the N commonest shared words; 0 for all (default: %(default)s)"
    verb.add_argument("--restrict", type=int, default=10_000, metavar="N", help=help)
    verb.add_argument("--out", metavar="FILE", help="write the turned vectors, as `export` would")
    verb.add_argument("--format", metavar="NAME", help="that of --out (default: by suffix)")


def _add_file_of_texts(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("file", metavar="FILE", help="a text on each line, or - for stdin")
    verb.add_argument("--text-field", default="text", metavar="NAME", help="that of JSON Lines")
    verb.add_argument("--encoding", default="utf-8", metavar="NAME", help="that of FILE")


def _add_senses(verbs: Any) -> None:
    verb = _verb_on_source(
        verbs, "senses", "group the sentences that hold a word by its meaning", writes=True
    )
    verb.add_argument("word", metavar="WORD")
    _add_file_of_texts(verb)
    verb.add_argument("--groups", type=int, metavar="K", help="default: as many as stand apart")
    verb.add_argument(
        "--layer",
        type=int,
        metavar="N",
        help="default: the last, or in a deep model the one before",
    )
    verb.add_argument("--plot", metavar="X.svg", help="draw the groups")


def layer(text: str) -> int | str:  # argparse puts this function's name in its message.
    return text if text == "all" else int(text)


def _add_embed(verbs: Any) -> None:
    verb = _verb_on_source(verbs, "embed", "turn each line of a file into vectors", writes=True)
    _add_file_of_texts(verb)
    verb.add_argument("--out", required=True, metavar="X.npz")
    verb.add_argument(
        "--pool",
        choices=("word", "mean", "cls"),
        help="a vector for each word, or one for each text (default: mean, or the model's own)",
    )
    verb.add_argument("--layer", type=layer, default=-1, metavar="N|all", help="default: the last")
    verb.add_argument(
        "--tokenizer",
        choices=TOKENIZER_NAMES,
        help="what a word is (default: the model's own, or words)",
    )


def _add_evaluate(verbs: Any) -> None:
    verb = _verb_on_source(verbs, "evaluate", "score a model on benchmark files or held-out text")
    _add_benchmarks(verb, "labelled examples for a fine-tuned model")
    _add_settings(verb, ColumnOptions)


def _add_compare(verbs: Any) -> None:
    summary = "score several models on the items that they share"
    verb = _verb_on_source(verbs, "compare", summary, writes=True)
    verb.add_argument("--report", metavar="X.html", help="also write a page that opens offline")
    _add_benchmarks(verb, "labelled examples, for a frozen probe on each model")
    _add_settings(verb, CompareOptions)


def _add_benchmarks(verb: argparse.ArgumentParser, task_data: str) -> None:
    for name, layout in (("similarity", "word, word, rating"), ("analogy", "a b c d")):
        help = f"a file with lines of {layout}; may be repeated"
        verb.add_argument(f"--{name}", action="append", default=[], metavar="FILE", help=help)
    verb.add_argument(
        "--wic",
        action="append",
        default=[],
        metavar="FILE",
        help="Word-in-Context pairs, or a folder with their dev and train files; may be repeated",
    )
    verb.add_argument(
        "--wic-train",
        metavar="FILE",
        help="pairs to choose the threshold on (default: a folder's own, or cross-validation)",
    )
    for name, task in (
        ("perplexity", "a language model to predict"),
        ("masked", "BERT to fill in"),
    ):
        help = f"text for {task}; may be repeated"
        verb.add_argument(f"--{name}", action="append", default=[], metavar="CORPUS", help=help)
    help = f"{task_data}; may be repeated"
    verb.add_argument("--task-data", action="append", default=[], metavar="FILE", help=help)
    verb.add_argument(
        "--stride",
        type=int,
        metavar="N",
        help="tokens between GPT's windows (default: half of one)",
    )
    verb.add_argument(
        "--text-field", default="text", metavar="NAME", help="that of a CORPUS in JSON Lines"
    )
    verb.add_argument(
        "--restrict",
        type=int,
        default=30_000,
        metavar="N",
        help="ask and answer analogies among the N commonest words; 0 for all (default: 30000)",
    )
    verb.add_argument("--encoding", default="utf-8", metavar="NAME", help="that of the files")


def _add_export(verbs: Any) -> None:
    verb = _verb_on_source(
        verbs, "export", "write the vectors or the model for another tool", writes=True
    )
    verb.add_argument("out", metavar="OUT", help="a name that ends in .gz, .bz2 or .xz compresses")
    verb.add_argument(
        "--format", metavar="NAME", help=f"{', '.join(ALL_FORMATS)} (default: by suffix)"
    )
    help = "for ELMo, GPT or BERT, average each word over its uses here (default: embed it alone)"
    verb.add_argument("--corpus", nargs="+", action="extend", metavar="CORPUS", help=help)
    _add_settings(verb, DistilOptions)


def _add_generate(verbs: Any) -> None:
    verb = _verb_on_source(verbs, "generate", "continue a prompt with a language model")
    verb.add_argument("prompts", nargs="+", metavar="PROMPT", help="several go in one batch")
    _add_settings(verb, GenerationOptions)


def _add_fill_mask(verbs: Any) -> None:
    verb = _verb_on_source(verbs, "fill-mask", "list BERT's likeliest tokens for each [MASK]")
    verb.add_argument("text", metavar="TEXT")
    _add_top(verb, 5)


def _add_ratios(verbs: Any) -> None:
    verb = _verb_on_source(verbs, "ratios", "show GloVe's P(k|A) / P(k|B), counted and fitted")
    verb.add_argument("a", metavar="A", help="such as ice")
    verb.add_argument("b", metavar="B", help="such as steam")
    verb.add_argument("probes", nargs="+", metavar="K", help="such as solid gas water fashion")
