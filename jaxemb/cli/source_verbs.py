"""The arguments of the verbs that use a model."""

import argparse
from typing import Any

from jaxemb import models
from jaxemb.api.options import CompareOptions
from jaxemb.cli.flags import add_settings, verb_on_source
from jaxemb.config import TEXT_FIELD_HELP, TOKENIZER_NAMES
from jaxemb.finetuning.config import ColumnOptions
from jaxemb.inference.options import GenerationOptions
from jaxemb.vectors.options import METHODS, DistilOptions


def add_all(verbs: Any) -> None:
    _add_predict(verbs)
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


def _add_predict(verbs: Any) -> None:
    verb = verb_on_source(verbs, "predict", "label new examples with a fine-tuned model")
    verb.add_argument("file", metavar="FILE", help="in one of the task's formats, or - for stdin")
    verb.add_argument("--encoding", default="utf-8", metavar="NAME", help="that of FILE")
    add_settings(verb, ColumnOptions)


def _add_queries(verbs: Any) -> None:
    verb_on_source(verbs, "info", "describe a model")
    neighbors = verb_on_source(verbs, "neighbors", "list the words nearest to a word")
    neighbors.add_argument("words", nargs="+", metavar="WORD", help="each gets its own answers")
    for name, help in (("plus", "also be near this word"), ("minus", "be far from this word")):
        help += "; may be repeated"
        neighbors.add_argument(f"--{name}", action="append", default=[], metavar="WORD", help=help)
    odd = verb_on_source(verbs, "odd-one-out", "rank words by how little they fit the others")
    odd.add_argument("words", nargs="+", metavar="WORD")
    analogy = verb_on_source(verbs, "analogy", "complete: A is to B as C is to ?")
    similarity = verb_on_source(verbs, "similarity", "give the cosine of two words or texts")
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
    verb = verb_on_source(verbs, "align", summary, writes=True)
    verb.add_argument("target", metavar="TARGET", help="the other SOURCE")
    _add_top(verb, 10)
    help = "use the N commonest shared words; 0 for all (default: %(default)s)"
    verb.add_argument("--restrict", type=int, default=10_000, metavar="N", help=help)
    verb.add_argument("--out", metavar="FILE", help="write the turned vectors, as `export` would")
    verb.add_argument("--format", metavar="NAME", help="that of --out (default: by suffix)")


def _add_file_of_texts(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("file", metavar="FILE", help="a text on each line, or - for stdin")
    verb.add_argument("--text-field", metavar="NAME", help=TEXT_FIELD_HELP)
    verb.add_argument("--encoding", default="utf-8", metavar="NAME", help="that of FILE")


def _add_senses(verbs: Any) -> None:
    verb = verb_on_source(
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
    verb = verb_on_source(verbs, "embed", "turn each line of a file into vectors", writes=True)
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
    verb = verb_on_source(verbs, "evaluate", "score a model on benchmark files or held-out text")
    _add_benchmarks(verb, "labelled examples for a fine-tuned model")
    add_settings(verb, ColumnOptions)


def _add_compare(verbs: Any) -> None:
    summary = "score several models on the items that they share"
    verb = verb_on_source(verbs, "compare", summary, writes=True)
    verb.add_argument("--report", metavar="X.html", help="also write a page that opens offline")
    _add_benchmarks(verb, "labelled examples, for a frozen probe on each model")
    add_settings(verb, CompareOptions)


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
        verb.add_argument(
            f"--{name}", nargs="+", action="append", default=[], metavar="CORPUS", help=help
        )
    help = f"{task_data}; may be repeated"
    verb.add_argument("--task-data", action="append", default=[], metavar="FILE", help=help)
    verb.add_argument(
        "--stride",
        type=int,
        metavar="N",
        help="tokens between GPT's windows (default: half of one)",
    )
    verb.add_argument("--text-field", metavar="NAME", help=TEXT_FIELD_HELP)
    verb.add_argument(
        "--restrict",
        type=int,
        default=30_000,
        metavar="N",
        help="ask and answer analogies among the N commonest words; 0 for all (default: 30000)",
    )
    verb.add_argument("--encoding", default="utf-8", metavar="NAME", help="that of the files")


def _add_export(verbs: Any) -> None:
    verb = verb_on_source(
        verbs, "export", "write the vectors or the model for another tool", writes=True
    )
    verb.add_argument("out", metavar="OUT", help="a name that ends in .gz, .bz2 or .xz compresses")
    verb.add_argument(
        "--format",
        metavar="NAME",
        help=f"{', '.join(models.export_formats())} (default: by suffix)",
    )
    help = "for ELMo, GPT or BERT, average each word over its uses here (default: embed it alone)"
    verb.add_argument("--corpus", nargs="+", action="extend", metavar="CORPUS", help=help)
    add_settings(verb, DistilOptions)


def _add_generate(verbs: Any) -> None:
    verb = verb_on_source(verbs, "generate", "continue a prompt with a language model")
    verb.add_argument("prompts", nargs="+", metavar="PROMPT", help="several go in one batch")
    add_settings(verb, GenerationOptions)


def _add_fill_mask(verbs: Any) -> None:
    verb = verb_on_source(verbs, "fill-mask", "list BERT's likeliest tokens for each [MASK]")
    verb.add_argument("text", metavar="TEXT")
    _add_top(verb, 5)


def _add_ratios(verbs: Any) -> None:
    verb = verb_on_source(verbs, "ratios", "show GloVe's P(k|A) / P(k|B), counted and fitted")
    verb.add_argument("a", metavar="A", help="such as ice")
    verb.add_argument("b", metavar="B", help="such as steam")
    verb.add_argument("probes", nargs="+", metavar="K", help="such as solid gas water fashion")
