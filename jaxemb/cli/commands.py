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
    "validation set without labels: measures how well one half of each text retrieves the other",
    nargs="+",
)


@command(
    "try jaxemb: train on text that is already installed",
    argument(
        "--out",
        "DIR",
        "folder for the run, the vectors, the report and the index (default: jaxemb-demo)",
        default="jaxemb-demo",
    ),
    arguments.OVERWRITE,
    examples=("jaxemb demo",),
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
    "tokenise a corpus once, to reuse in many runs",
    arguments.CORPUS,
    argument(
        "--out", "FOLDER", "new folder for the tokenised corpus, on disk or at gs://", required=True
    ),
    arguments.OVERWRITE,
    arguments.QUIET,
    PrepareOptions,
    common="out model workers",
    examples=(
        "jaxemb prepare corpus/ --out prepared",
        "jaxemb prepare corpus/ --model bert --preset base --out prepared-bert",
    ),
)
def prepare(corpus: list[str], **options: Any) -> Result:
    made = jaxemb.prepare(_names(corpus), **options)
    return made, ["{out}: {tokens:,} tokens, {vocab_size:,} distinct".format_map(made)]


@command("train a model on a corpus, or resume a stopped run")
def train(model: str, corpus: list[str], valid: list[str] | None, **options: Any) -> Result:
    trained = jaxemb.train(model, _names(corpus), valid=_names(valid), **options)
    heading = f"{options['out']}: {len(trained):,} words x {trained.dim}"
    shown = dict(trained.summary or {})
    change = display.before_and_after(shown)
    fresh = shown.get("new_parts")
    apart = ("before", "after", "new_parts", *(["valid_"] if change else []))
    shown = {key: value for key, value in shown.items() if not key.startswith(apart)}
    lines = [heading, *display.fields(shown), *change]
    lines += [f"These parts started from random weights: {', '.join(fresh)}."] if fresh else []
    if shown.get("best_step") == 0:
        lines.append("Training did not help, so the run gives the weights that it started with.")
    return trained.summary, lines


def train_for(model: str | None, known: Sequence[str]) -> Command:
    """`train` with its arguments, which are those of the model's config."""
    config = models.config_type(model) if model else TrainConfig
    presets = config.about_presets or ", ".join(config.presets) or "each model has its own"
    preset = argument("--preset", "NAME", f"named settings, which flags override: {presets}")
    name = model or "word2vec"
    return train._replace(
        arguments=(
            argument("model", "MODEL", f"the model to train: {', '.join(known)}"),
            arguments.CORPUS,
            preset,
            *arguments.RUN,
            config,
        ),
        usage=f"jaxemb train {model or 'MODEL'} CORPUS... --out RUN [options]",
        epilog=None if model else "`jaxemb train MODEL --help` adds that model's own settings.",
        common=f"out preset {config.common_flags} epochs learning-rate batch-size valid init",
        examples=(
            f"jaxemb train {name} corpus.txt --out runs/{name}",
            f"jaxemb train {name} texts/ --epochs 3 --valid dev.txt --out runs/{name}",
        ),
    )


@command(
    "run training on several processes, TPUs, Slurm or SkyPilot",
    *arguments.EXPERIMENT,
    argument("--out", "RUN", "use this run directory instead of the one in CONFIG.toml"),
    switch("--dry-run", "print the commands and scripts without running them"),
    switch("--overwrite", "replace an existing run that has finished or has other settings"),
    LaunchOptions,
    common="on action dry-run processes corpus out name restarts",
    examples=(
        "jaxemb launch run.toml --on local --processes 2",
        "jaxemb launch run.toml --on tpu --topology v5e-8 --spot --watch",
    ),
)
def launch(config: str, **options: Any) -> Result:
    report = jaxemb.launch(config, **options)
    return report, display.launch(report)


@command(
    "check whether a run fits on TPUs or GPUs, without using any",
    *arguments.EXPERIMENT,
    argument(
        "--topology",
        "TOPOLOGY",
        "a TPU slice, or GPUs such as h100-8 (default: the one in CONFIG.toml, or "
        f"{topologies.DEFAULT})",
    ),
    switch("--estimate", "estimate memory roughly, without compiling for the accelerator"),
    switch("--stand-in", "do not read the corpus; assume a large one with max_vocab words"),
    examples=("jaxemb plan run.toml --topology h100-8",),
)
def plan(config: str, **options: Any) -> Result:
    found = jaxemb.plan(config, **options)
    return found, display.plan(found)


@command(
    "show a model's type, size and settings", *arguments.LOAD, examples=("jaxemb info runs/w2v",)
)
def info(**source: Any) -> Result:
    about = jaxemb.load(**source).info()
    return about, display.fields(about)


@command(
    "cluster the uses of a word by sense",
    *arguments.LOAD,
    argument("word", "WORD", "the word to look for in the sentences of FILE"),
    *arguments.TEXTS,
    argument(
        "--groups", "K", "number of clusters (default: as many as are clearly separate)", type=int
    ),
    argument(
        "--layer",
        "N",
        "the layer to take embeddings from (default: the last, or the second to last of a deep "
        "model)",
        type=int,
    ),
    argument("--plot", "FILE.svg", "also draw the clusters in this file"),
    arguments.OVERWRITE,
    examples=("jaxemb senses runs/bert bank sentences.txt --plot bank.svg",),
)
def senses(source: str, source_encoding: str, word: str, file: str, **options: Any) -> Result:
    found = load_source(source, source_encoding, options).senses(word, file, **options)
    return found, display.senses(found)


def layer(text: str) -> int | str:  # argparse puts this function's name in its message.
    return text if text == "all" else int(text)


@command(
    "compute embeddings for the texts in a file",
    *arguments.LOAD,
    *arguments.TEXTS,
    argument("--out", "FILE.npz", "NumPy file to write the embeddings to", required=True),
    switch("--normalize", "scale each embedding to unit length (L2 normalisation)"),
    argument(
        "--pool",
        None,
        "pooling: word gives a vector for each word; the others give one for each text, by the "
        "mean, BERT's [CLS] token, or smooth inverse frequency weighting (default: the model's "
        "own, or mean)",
        choices=("word", "mean", "cls", "sif"),
    ),
    argument(
        "--layer",
        "N|all",
        "the layer to take embeddings from, or all of them (default: the last)",
        type=layer,
        default=-1,
    ),
    argument(
        "--prompt",
        "NAME",
        "prefix each text with the model's prompt of this name, such as query or document "
        "(default: the model's default prompt, if any)",
    ),
    argument(
        "--tokenizer",
        None,
        "how to split texts into words (default: the model's own tokenizer, or words)",
        choices=TOKENIZER_NAMES,
    ),
    arguments.DTYPE,
    arguments.OVERWRITE,
    common="out pool normalize layer prompt tokenizer dtype",
    examples=("jaxemb embed runs/w2v texts.txt --out embeddings.npz --normalize",),
)
def embed(source: str, source_encoding: str, dtype: str, **options: Any) -> Result:
    counts = load_source(source, source_encoding, options, dtype).embed_file(**options)
    return counts, display.fields(counts)


@command(
    "score a model on benchmarks or held-out text",
    *arguments.LOAD_FOR_TASK,
    *arguments.BENCHMARKS,
    _VALID,
    repeated("--task-data", "FILE", "labelled test set for a fine-tuned model"),
    ColumnOptions,
    common="similarity analogy sts retrieval task-data perplexity valid",
    examples=(
        "jaxemb evaluate runs/w2v --similarity wordsim.tsv --analogy questions.txt",
        "jaxemb evaluate runs/classifier --task-data test.csv",
    ),
)
def evaluate(source: str, source_encoding: str, **options: Any) -> Result:
    rows = load_source(source, source_encoding, options).evaluate(**_with_named_inputs(options))
    return rows, display.scores(rows)


@command(
    "compare models on the same items, with confidence intervals",
    *arguments.LOAD_SEVERAL,
    *arguments.BENCHMARKS,
    _VALID,
    repeated(
        "--task-data",
        "FILE",
        "labelled examples, on which a linear probe of each frozen model is scored",
    ),
    argument("--report", "FILE.html", "also write an interactive report that opens offline"),
    arguments.OVERWRITE,
    CompareOptions,
    common="similarity analogy sts retrieval task-data perplexity valid report",
    examples=("jaxemb compare runs/w2v runs/glove --similarity wordsim.tsv --report out.html",),
)
def compare(source: list[str], report: str | None, **options: Any) -> Result:
    found = jaxemb.compare(source, report=report, **_with_named_inputs(options))
    wrote = [] if report is None else ["", f"Wrote the report to {report}"]
    return found, display.comparison(found, found.about) + wrote


@command(
    "align two embedding spaces, and list the words that shifted",
    *arguments.LOAD,
    argument(
        "target", "TARGET", "the model whose space SOURCE is rotated into (orthogonal Procrustes)"
    ),
    number("--top", "K", 10, "number of words to list"),
    number(
        "--restrict", "N", 10_000, "use the N most frequent words that both models have; 0 uses all"
    ),
    argument("--out", "FILE", "also write the aligned vectors to this file"),
    argument(
        "--format",
        "FORMAT",
        "format of --out, as for `jaxemb export` (default: from its extension)",
    ),
    arguments.OVERWRITE,
    examples=("jaxemb align runs/1990 runs/2020 --out aligned.txt",),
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
        raise JaxembError("--format sets the format of --out, so give --out too.")
    model, other = jaxemb.load(source, **decoding), jaxemb.load(target, **decoding)
    if out is not None:
        model.align(other, restrict=restrict).export(out, format, overwrite=overwrite)
    found = model.moved(other, top, restrict=restrict)
    return found, display.moves(found)


@command(
    "export the vectors or the model for other tools",
    *arguments.LOAD,
    argument(
        "out", "OUT", "file or folder to write; a name that ends in .gz, .bz2 or .xz is compressed"
    ),
    argument(
        "--format",
        "FORMAT",
        f"one of {', '.join(models.export_formats())} (default: word2vec for .txt and .vec, "
        "word2vec-binary for .bin, or npz or safetensors for those extensions)",
    ),
    argument(
        "--corpus",
        "CORPUS",
        "distil ELMo, GPT or BERT into static vectors by averaging each word over its "
        "occurrences in this text (default: embed each word without context)",
        nargs="+",
        action="extend",
    ),
    arguments.OVERWRITE,
    SizeOptions,
    DistilOptions,
    common="format dim dtype max-vocab",
    examples=("jaxemb export runs/w2v vectors.bin", "jaxemb export runs/bert my-bert --format hf"),
)
def export(source: str, source_encoding: str, corpus: list[str] | None, **options: Any) -> Result:
    from jaxemb.api.export import export_model  # `Model.export` does not tell the table's size.

    model = load_source(source, source_encoding, options)
    made = export_model(model._lexicon, model._weights, corpus=_names(corpus), **options)
    path, size, dim = made.path, made.words or len(model), made.dim or model.dim
    what = f"{size:,} words x {dim}" if made.words else "the model"
    return {"out": str(path), "vocab_size": size, "dim": dim}, [f"Wrote {what} to {path}"]


@command(
    "generate text with a language model",
    *arguments.LOAD,
    argument(
        "prompts", "PROMPT", "the text to continue; several prompts run as one batch", nargs="+"
    ),
    arguments.DTYPE,
    GenerationOptions,
    streams=True,
    examples=('jaxemb generate runs/gpt "Once upon a time" --max-tokens 100 --top-p 0.9',),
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
    "predict the tokens behind [MASK] with BERT",
    *arguments.LOAD,
    argument("text", "TEXT", "a text with at least one [MASK]"),
    number("--top", "K", 5, "number of tokens to list for each mask"),
    examples=('jaxemb fill-mask runs/bert "Paris is the [MASK] of France."',),
)
def fill_mask(text: str, top: int, **source: Any) -> Result:
    masks = jaxemb.load(**source).fill_mask(text, top)
    lines = [line for fillers in masks for line in ("", *display.ranking(fillers))]
    return list(map(records, masks)), lines[1:]


BY_JOB = {
    "train and fine-tune": (demo, train, tasks.finetune, prepare),
    "use a model": (embed, tasks.predict, generate, fill_mask, export, info),
    "search documents": searching.COMMANDS,
    "explore words": (*words.COMMANDS, senses, align),
    "evaluate": (evaluate, compare, tasks.errors),
    "train at scale": (launch, plan),
}
COMMANDS = {one.name: one for commands in BY_JOB.values() for one in commands}


def _names(given: Any) -> Any:
    """Words as the names of inputs, in lists of any depth. In Python a string could be text."""
    if isinstance(given, list):
        return list(map(_names, given))
    return None if given is None else Name(given)


def _with_named_inputs(options: dict[str, Any]) -> dict[str, Any]:
    return options | {
        key: _names(options[key]) for key in ("perplexity", "masked", "valid", "task_data", "sts")
    }
