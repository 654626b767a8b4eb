"""Each command: its arguments, and the call of the Python interface that they are passed on to."""

from collections.abc import Sequence
from typing import Any

import jaxemb
from jaxemb import models
from jaxemb.api.options import CompareOptions, PrepareOptions
from jaxemb.cli import arguments, display, searching, tasks, words
from jaxemb.cli.arguments import Command, Result, argument, command, number, repeated, switch
from jaxemb.cli.calls import load_source, records
from jaxemb.cluster.config import LaunchOptions
from jaxemb.config import TOKENIZER_NAMES, TrainConfig
from jaxemb.distributed import topologies
from jaxemb.errors import JaxembError
from jaxemb.finetuning.config import ColumnOptions
from jaxemb.inference.options import GenerationOptions
from jaxemb.io.paths import Name
from jaxemb.vectors.options import DistilOptions, SizeOptions

_VALID = repeated(
    "--valid",
    "CORPUS",
    "held-out text without labels, in which one half of each text is to find the other",
    nargs="+",
)


@command(
    "train on text that is already installed, and show the result",
    argument("--out", "DIR", "default: %(default)s", default="jaxemb-demo"),
    arguments.OVERWRITE,
)
def demo(out: str, overwrite: bool) -> Result:
    from jaxemb.api.demo import SHOWN_QUERY, SHOWN_WORDS

    model, vectors, report = made = jaxemb.demo(out, overwrite=overwrite)
    near = {word: model.neighbors(word, top=5) for word in SHOWN_WORDS if word in model}
    written = {"run": out, "vectors": str(vectors), "report": str(report)}
    written["index"], hits = str(made.index_folder), made.search(SHOWN_QUERY, top=3)
    listed = {word: records(found) for word, found in near.items()}
    shown = {"neighbors": listed, "query": SHOWN_QUERY, "hits": records(hits)}
    return written | shown, display.demo(near, SHOWN_QUERY, hits, **written)


@command(
    "tokenise a corpus once, for any number of runs",
    arguments.CORPUS,
    argument("--out", "FOLDER", "a new folder, or gs://", required=True),
    arguments.OVERWRITE,
    arguments.QUIET,
    PrepareOptions,
)
def prepare(corpus: list[str], **options: Any) -> Result:
    made = jaxemb.prepare(_names(corpus), **options)
    return made, ["{out}: {tokens:,} tokens, {vocab_size:,} distinct".format_map(made)]


@command("train a model, or resume a run that was stopped")
def train(model: str, corpus: list[str], valid: list[str] | None, **options: Any) -> Result:
    trained = jaxemb.train(model, _names(corpus), valid=_names(valid), **options)
    heading = f"{options['out']}: {len(trained):,} words x {trained.dim}"
    shown = dict(trained.summary or {})
    before, after, fresh = (shown.pop(key, {}) for key in ("before", "after", "new_parts"))
    if before:
        shown = {key: value for key, value in shown.items() if not key.startswith("valid_")}
        shown["validation, before -> after"] = {
            name: f"{display.score(value)} -> {display.score(after.get(name))}"
            for name, value in before.items()
        }
    lines = [heading, *display.fields(shown)]
    lines += [f"These parts started from random weights: {', '.join(fresh)}."] if fresh else []
    if shown.get("best_step") == 0:
        lines.append("Training did not help, so the run gives the weights that it started with.")
    return trained.summary, lines


def train_for(model: str | None, known: Sequence[str]) -> Command:
    """`train` with its arguments, which are those of the model's config."""
    config = models.config_type(model) if model else TrainConfig
    preset = argument("--preset", "NAME", f"named settings: {', '.join(config.presets) or 'tiny'}")
    return train._replace(
        arguments=(
            argument("model", "MODEL", ", ".join(known)),
            arguments.CORPUS,
            preset,
            *arguments.RUN,
            config,
        ),
        usage=f"jaxemb train {model or 'MODEL'} CORPUS... --out RUN [options]",
        epilog=None if model else "`jaxemb train MODEL --help` adds that model's own settings.",
    )


@command(
    "train on several processes, a TPU, Slurm or SkyPilot",
    *arguments.EXPERIMENT,
    argument("--out", "RUN", "in place of the file's"),
    switch("--dry-run", "print what would run, and run nothing"),
    switch("--overwrite", "replace the run in out, if it is finished or was started another way"),
    LaunchOptions,
)
def launch(config: str, **options: Any) -> Result:
    report = jaxemb.launch(config, **options)
    return report, display.launch(report)


@command(
    "tell whether a run fits TPUs or GPUs, without any",
    *arguments.EXPERIMENT,
    argument(
        "--topology",
        "NAME",
        f"a TPU slice, or cards such as h100-8 (default: the file's, or {topologies.DEFAULT})",
    ),
    switch("--estimate", "do without the accelerator's compiler; memory is then a rough guide"),
    switch("--stand-in", "leave the corpus unread, and plan for a large one with max_vocab words"),
)
def plan(config: str, **options: Any) -> Result:
    found = jaxemb.plan(config, **options)
    return found, display.plan(found)


@command("describe a model", *arguments.LOAD)
def info(**source: Any) -> Result:
    about = jaxemb.load(**source).info()
    return about, display.fields(about)


@command(
    "group the sentences that hold a word by its meaning",
    *arguments.LOAD,
    argument("word", "WORD"),
    *arguments.TEXTS,
    argument("--groups", "K", "default: as many as stand apart", type=int),
    argument("--layer", "N", "default: the last, or in a deep model the one before", type=int),
    argument("--plot", "X.svg", "draw the groups"),
    arguments.OVERWRITE,
)
def senses(source: str, source_encoding: str, word: str, file: str, **options: Any) -> Result:
    found = load_source(source, source_encoding, options).senses(word, file, **options)
    return found, display.senses(found)


def layer(text: str) -> int | str:  # argparse puts this function's name in its message.
    return text if text == "all" else int(text)


@command(
    "turn each line of a file into vectors",
    *arguments.LOAD,
    *arguments.TEXTS,
    argument("--out", "X.npz", required=True),
    switch("--normalize", "scale each vector to length 1"),
    argument(
        "--pool",
        None,
        "a vector for each word, or one for each text (default: mean, or the model's own)",
        choices=("word", "mean", "cls", "sif"),
    ),
    argument("--layer", "N|all", "default: the last", type=layer, default=-1),
    argument(
        "--prompt", "query|document|NAME", "put the model's prompt of that name before each text"
    ),
    argument(
        "--tokenizer",
        None,
        "what a word is (default: the model's own, or words)",
        choices=TOKENIZER_NAMES,
    ),
    arguments.DTYPE,
    arguments.OVERWRITE,
)
def embed(source: str, source_encoding: str, dtype: str, **options: Any) -> Result:
    counts = load_source(source, source_encoding, options, dtype).embed_file(**options)
    return counts, display.fields(counts)


@command(
    "score a model on benchmark files or held-out text",
    *arguments.LOAD_FOR_TASK,
    *arguments.BENCHMARKS,
    _VALID,
    repeated("--task-data", "FILE", "labelled examples for a fine-tuned model"),
    ColumnOptions,
)
def evaluate(source: str, source_encoding: str, **options: Any) -> Result:
    rows = load_source(source, source_encoding, options).evaluate(**_with_named_inputs(options))
    return rows, display.scores(rows)


@command(
    "score several models on the items that they share",
    *arguments.LOAD_SEVERAL,
    *arguments.BENCHMARKS,
    _VALID,
    repeated("--task-data", "FILE", "labelled examples, for a frozen probe on each model"),
    argument("--report", "X.html", "also write a page that opens offline"),
    arguments.OVERWRITE,
    CompareOptions,
)
def compare(source: list[str], report: str | None, **options: Any) -> Result:
    found = jaxemb.compare(source, report=report, **_with_named_inputs(options))
    wrote = [] if report is None else ["", f"Wrote the report to {report}"]
    return found, display.comparison(found, found.about) + wrote


@command(
    "turn vectors into another model's space, and list the words that moved",
    *arguments.LOAD,
    argument("target", "TARGET", "the other SOURCE"),
    number("--top", "K", 10),
    number("--restrict", "N", 10_000, "use the N commonest shared words; 0 for all"),
    argument("--out", "FILE", "write the turned vectors, as `export` would"),
    argument("--format", "NAME", "that of --out (default: by suffix)"),
    arguments.OVERWRITE,
)
def align(
    source: str,
    target: str,
    top: int,
    restrict: int,
    out: str | None,
    format: str | None,
    overwrite: bool,
    **decoding: Any,
) -> Result:
    if format and out is None:
        raise JaxembError("--format is that of --out, so give that too.")
    model, other = jaxemb.load(source, **decoding), jaxemb.load(target, **decoding)
    if out is not None:
        model.align(other, restrict=restrict).export(out, format, overwrite=overwrite)
    found = model.moved(other, top, restrict=restrict)
    return found, display.moves(found)


@command(
    "write the vectors or the model for another tool",
    *arguments.LOAD,
    argument("out", "OUT", "a name that ends in .gz, .bz2 or .xz compresses"),
    argument("--format", "NAME", f"{', '.join(models.export_formats())} (default: by suffix)"),
    argument(
        "--corpus",
        "CORPUS",
        "for ELMo, GPT or BERT, average each word over its uses here (default: embed it alone)",
        nargs="+",
        action="extend",
    ),
    arguments.OVERWRITE,
    SizeOptions,
    DistilOptions,
)
def export(source: str, source_encoding: str, corpus: list[str] | None, **options: Any) -> Result:
    from jaxemb.api.export import export_model  # `Model.export` does not tell the table's size.

    model = load_source(source, source_encoding, options)
    made = export_model(model._lexicon, model._weights, corpus=_names(corpus), **options)
    path, size, dim = made.path, made.words or len(model), made.dim or model.dim
    what = f"{size:,} words x {dim}" if made.words else "the model"
    return {"out": str(path), "vocab_size": size, "dim": dim}, [f"Wrote {what} to {path}"]


@command(
    "continue a prompt with a language model",
    *arguments.LOAD,
    argument("prompts", "PROMPT", "several go in one batch", nargs="+"),
    arguments.DTYPE,
    GenerationOptions,
    streams=True,
)
def generate(
    source: str,
    source_encoding: str,
    lenient: bool,
    prompts: list[str],
    stream: Any,
    dtype: str,
    **options: Any,
) -> Result:
    model = jaxemb.load(source, source_encoding=source_encoding, lenient=lenient, dtype=dtype)
    if len(prompts) == 1:
        return {"text": model.generate(prompts[0], stream=stream, **options)}, []
    texts = model.generate(prompts, **options)
    return [{"text": text} for text in texts], texts


@command(
    "list BERT's likeliest tokens for each [MASK]",
    *arguments.LOAD,
    argument("text", "TEXT"),
    number("--top", "K", 5),
)
def fill_mask(text: str, top: int, **source: Any) -> Result:
    masks = jaxemb.load(**source).fill_mask(text, top)
    lines = [line for fillers in masks for line in ("", *display.ranking(fillers))]
    return list(map(records, masks)), lines[1:]


COMMANDS = {
    one.name: one
    for one in (
        *(demo, prepare, train, *tasks.COMMANDS, evaluate, compare, embed, export, info),
        *(*searching.COMMANDS, *words.COMMANDS, senses, align, generate, fill_mask, launch, plan),
    )
}


def _names(given: Any) -> Any:
    """Words as the names of inputs, in lists of any depth. In Python a string could be text."""
    if isinstance(given, list):
        return list(map(_names, given))
    return None if given is None else Name(given)


def _with_named_inputs(options: dict[str, Any]) -> dict[str, Any]:
    return options | {
        key: _names(options[key]) for key in ("perplexity", "masked", "valid", "task_data", "sts")
    }
