"""Each command: its arguments, and the call of the Python interface that they are passed on to."""

import math
from collections.abc import Sequence
from typing import Any

import jaxemb
from jaxemb import models
from jaxemb.api.options import CompareOptions, PrepareOptions
from jaxemb.cli import arguments, display
from jaxemb.cli.arguments import Command, Result, argument, command, number, repeated, switch
from jaxemb.cli.searching import index, search
from jaxemb.cluster.config import LaunchOptions
from jaxemb.config import TOKENIZER_NAMES, TrainConfig
from jaxemb.distributed import topologies
from jaxemb.errors import JaxembError
from jaxemb.finetuning.config import ColumnOptions, FinetuneConfig
from jaxemb.inference.options import GenerationOptions
from jaxemb.io.paths import Name
from jaxemb.vectors.options import DistilOptions, SizeOptions

_TASK_FORMATS = "TSV, CSV, JSON, Parquet, fastText's lines, CoNLL, SQuAD, COPA or tfds:NAME[:SPLIT]"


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
    records = {word: _records(found) for word, found in near.items()}
    shown = {"neighbors": records, "query": SHOWN_QUERY, "hits": _records(hits)}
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
    return trained.summary, [heading, *display.fields(trained.summary or {})]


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
    "put any model to a labelled task",
    *arguments.SOURCE,
    argument("--train", "FILE", _TASK_FORMATS, required=True),
    argument("--dev", "FILE", "examples to choose the best checkpoint on", required=True),
    *arguments.RUN,
    FinetuneConfig,
    usage="jaxemb finetune SOURCE --task TASK --train FILE --dev FILE --out RUN [options]",
)
def finetune(source: str, train: str, dev: str, **options: Any) -> Result:
    model = jaxemb.finetune(source, train=Name(train), dev=Name(dev), **options)
    rows, mix = (model.summary or {})["dev"], model.info().get("mix")
    return rows, [*display.scores(rows), *(display.fields({"mix": mix}) if mix else ())]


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


@command(
    "label new examples with a fine-tuned model",
    *arguments.LOAD_FOR_TASK,
    argument("file", "FILE", "in one of the task's formats, or - for stdin"),
    arguments.ENCODING,
    arguments.DTYPE,
    ColumnOptions,
)
def predict(source: str, source_encoding: str, file: str, dtype: str, **options: Any) -> Result:
    records = _load(source, source_encoding, options, dtype).predict(Name(file), **options)
    return records, list(map(display.prediction, records))


@command("describe a model", *arguments.LOAD)
def info(**source: Any) -> Result:
    about = jaxemb.load(**source).info()
    return about, display.fields(about)


@command(
    "list the words nearest to a word",
    *arguments.LOAD,
    argument("words", "WORD", "each gets its own answers", nargs="+"),
    repeated("--plus", "WORD", "also be near this word"),
    repeated("--minus", "WORD", "be far from this word"),
    number("--top", "K", 10),
    arguments.METHOD,
)
def neighbors(
    source: str, source_encoding: str, lenient: bool, words: list[str], **options: Any
) -> Result:
    model = jaxemb.load(source, source_encoding=source_encoding, lenient=lenient)
    found = model.neighbors(words, **options)
    if len(found) == 1:
        return _ranking(found[0])
    each = dict(zip(words, found, strict=True))
    lines = [line for word, near in each.items() for line in ("", word, *display.ranking(near))]
    return {word: _records(near) for word, near in each.items()}, lines[1:]


@command(
    "rank words by how little they fit the others",
    *arguments.LOAD,
    argument("words", "WORD", nargs="+"),
)
def odd_one_out(words: list[str], **source: Any) -> Result:
    return _ranking(jaxemb.load(**source).odd_one_out(words))


@command(
    "complete: A is to B as C is to ?",
    *arguments.LOAD,
    *(argument(name, name.upper()) for name in "abc"),
    number("--top", "K", 10),
    arguments.METHOD,
)
def analogy(a: str, b: str, c: str, top: int, method: str, **source: Any) -> Result:
    return _ranking(jaxemb.load(**source).analogy(a, b, c, top, method=method))


@command(
    "give the cosine of two words or texts", *arguments.LOAD, argument("a", "A"), argument("b", "B")
)
def similarity(a: str, b: str, **source: Any) -> Result:
    cosine = jaxemb.load(**source).similarity(a, b)
    score = None if math.isnan(cosine) else cosine
    return {"score": score}, [display.score(score)]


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
    found = _load(source, source_encoding, options).senses(word, file, **options)
    return found, display.senses(found)


def layer(text: str) -> int | str:  # argparse puts this function's name in its message.
    return text if text == "all" else int(text)


@command(
    "turn each line of a file into vectors",
    *arguments.LOAD,
    *arguments.TEXTS,
    argument("--out", "X.npz", required=True),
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
    counts = _load(source, source_encoding, options, dtype).embed_file(**options)
    return counts, display.fields(counts)


@command(
    "score a model on benchmark files or held-out text",
    *arguments.LOAD_FOR_TASK,
    *arguments.BENCHMARKS,
    repeated("--task-data", "FILE", "labelled examples for a fine-tuned model"),
    ColumnOptions,
)
def evaluate(source: str, source_encoding: str, **options: Any) -> Result:
    rows = _load(source, source_encoding, options).evaluate(**_with_named_inputs(options))
    return rows, display.scores(rows)


@command(
    "score several models on the items that they share",
    *arguments.LOAD_SEVERAL,
    *arguments.BENCHMARKS,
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

    model = _load(source, source_encoding, options)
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
    return list(map(_records, masks)), lines[1:]


@command(
    "show GloVe's P(k|A) / P(k|B), counted and fitted",
    *arguments.LOAD,
    argument("a", "A", "such as ice"),
    argument("b", "B", "such as steam"),
    argument("probes", "K", "such as solid gas water fashion", nargs="+"),
)
def ratios(a: str, b: str, probes: list[str], **source: Any) -> Result:
    rows = jaxemb.load(**source).ratios(a, b, probes)
    return rows, display.ratios(rows, a, b)


COMMANDS = {
    one.name: one
    for one in (
        *(demo, prepare, train, finetune, launch, plan, predict, info, neighbors, odd_one_out),
        *(analogy, similarity, senses, embed, evaluate, compare, align, export, generate),
        *(index, search, fill_mask, ratios),
    )
}


def _load(
    source: str, source_encoding: str, options: dict[str, Any], dtype: str = "float32"
) -> "jaxemb.Model":
    """For a command whose --lenient also concerns its other files, and so stays in `options`."""
    return jaxemb.load(
        source, source_encoding=source_encoding, lenient=options["lenient"], dtype=dtype
    )


def _names(words: Any) -> Any:
    """Words as the names of inputs, in lists of any depth. In Python a string could be text."""
    if isinstance(words, list):
        return list(map(_names, words))
    return None if words is None else Name(words)


def _with_named_inputs(options: dict[str, Any]) -> dict[str, Any]:
    return options | {
        key: _names(options[key]) for key in ("perplexity", "masked", "task_data", "sts")
    }


def _records(found: list[Any]) -> list[dict[str, Any]]:
    return [one._asdict() for one in found]


def _ranking(found: list[Any]) -> Result:
    return _records(found), display.ranking(found)
