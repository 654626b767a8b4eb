"""One function for each verb. It returns the result twice: as JSON data, and as lines to read."""

import dataclasses
import math
import shlex
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import jaxemb
from jaxemb import models
from jaxemb.api.options import CompareOptions, PrepareOptions
from jaxemb.cli import display
from jaxemb.cluster.config import LaunchOptions
from jaxemb.config import Settings
from jaxemb.finetuning.config import ColumnOptions, FinetuneConfig
from jaxemb.inference.options import GenerationOptions
from jaxemb.io.paths import Name
from jaxemb.vectors.options import DistilOptions

Outcome = tuple[Any, list[str]]

_READING = ("text_field", "encoding", "lenient")


def _load(args: Namespace, source: str | None = None) -> "jaxemb.Model":
    name = args.source if source is None else source
    return jaxemb.load(name, source_encoding=args.source_encoding, lenient=args.lenient)


def _named(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _settings(args: Namespace, kind: type[Settings]) -> dict[str, Any]:
    return _named(args, *(field.name for field in dataclasses.fields(kind)))


def demo(args: Namespace) -> Outcome:
    from jaxemb.api.demo import SHOWN_WORDS

    model, exported, report = jaxemb.demo(args.out, overwrite=args.overwrite)
    near = {word: model.neighbors(word, top=5) for word in SHOWN_WORDS if word in model}
    lines = [
        "word2vec, trained on the docstrings of NumPy, SciPy and JAX. Nearest words:",
        "",
        *(f"  {word:>8} -> {', '.join(n.word for n in found)}" for word, found in near.items()),
        "",
        f"To see it beside GloVe, open {report} in a browser.",
        f"The vectors are in {exported}. Ask for more with:",
        f"  jaxemb neighbors {shlex.quote(args.out)} matrix",
        "Train on your own text with:",
        "  jaxemb train word2vec corpus.txt --out runs/mine",
    ]
    neighbors = {word: [n._asdict() for n in found] for word, found in near.items()}
    written = {"run": args.out, "vectors": str(exported), "report": str(report)}
    return written | {"neighbors": neighbors}, lines


def prepare(args: Namespace) -> Outcome:
    options = _named(args, "out", "overwrite") | _settings(args, PrepareOptions)
    made = jaxemb.prepare(list(map(Name, args.corpus)), progress=not args.quiet, **options)
    return made, ["{out}: {tokens:,} tokens, {vocab_size:,} distinct".format_map(made)]


def train(args: Namespace) -> Outcome:
    settings = _settings(args, models.config_type(args.model))
    settings["valid"] = args.valid and list(map(Name, args.valid))
    model = jaxemb.train(
        args.model,
        list(map(Name, args.corpus)),
        out=args.out,
        preset=args.preset,
        config=args.config,
        overwrite=args.overwrite,
        progress=not args.quiet,
        **settings,
    )
    heading = f"{args.out}: {len(model):,} words x {model.dim}"
    return model.summary, [heading, *display.fields(model.summary or {})]


def finetune(args: Namespace) -> Outcome:
    model = jaxemb.finetune(
        args.source,
        train=Name(args.train),
        dev=Name(args.dev),
        progress=not args.quiet,
        **_named(args, "out", "config", "overwrite", "source_encoding"),
        **_settings(args, FinetuneConfig),
    )
    rows, mix = (model.summary or {})["dev"], model.info().get("mix")
    return rows, [*display.scores(rows), *(display.fields({"mix": mix}) if mix else ())]


def predict(args: Namespace) -> Outcome:
    options = _named(args, "encoding", "lenient") | _settings(args, ColumnOptions)
    records = _load(args).predict(Name(args.file), **options)
    return records, list(map(display.prediction, records))


def launch(args: Namespace) -> Outcome:
    options = _named(args, "dry_run", "corpus", "out", "overwrite") | _settings(args, LaunchOptions)
    report = jaxemb.launch(args.config, **options)
    return report, display.launch(report)


def plan(args: Namespace) -> Outcome:
    found = jaxemb.plan(args.config, **_named(args, "topology", "corpus", "estimate", "stand_in"))
    return found, display.plan(found)


def info(args: Namespace) -> Outcome:
    about = _load(args).info()
    return about, display.fields(about)


def _ranking(found: list[Any]) -> Outcome:
    return [neighbor._asdict() for neighbor in found], display.ranking(found)


def neighbors(args: Namespace) -> Outcome:
    found = _load(args).neighbors(args.words, args.top, **_named(args, "plus", "minus", "method"))
    if len(found) == 1:
        return _ranking(found[0])
    each = dict(zip(args.words, map(_ranking, found), strict=True))
    lines = [line for word, (_, shown) in each.items() for line in ("", word, *shown)]
    return {word: records for word, (records, _) in each.items()}, lines[1:]


def analogy(args: Namespace) -> Outcome:
    return _ranking(_load(args).analogy(args.a, args.b, args.c, args.top, method=args.method))


def odd_one_out(args: Namespace) -> Outcome:
    return _ranking(_load(args).odd_one_out(args.words))


def align(args: Namespace) -> Outcome:
    if args.format and args.out is None:
        raise jaxemb.JaxembError("--format is that of --out, so give that too.")
    model, target = _load(args), _load(args, args.target)
    if args.out is not None:
        turned = model.align(target, restrict=args.restrict)
        turned.export(args.out, args.format, overwrite=args.overwrite)
    found = model.moved(target, args.top, restrict=args.restrict)
    return found, display.moves(found)


def similarity(args: Namespace) -> Outcome:
    score = _load(args).similarity(args.a, args.b)
    defined = None if math.isnan(score) else score
    return {"score": defined}, [display.score(defined)]


def senses(args: Namespace) -> Outcome:
    options = _named(args, "groups", "layer", "plot", "overwrite", *_READING)
    found = _load(args).senses(args.word, args.file, **options)
    return found, display.senses(found)


def embed(args: Namespace) -> Outcome:
    options = _named(args, "pool", "layer", "tokenizer", "overwrite", *_READING)
    counts = _load(args).embed_file(args.file, args.out, **options)
    return counts, display.fields(counts)


def _benchmarks(args: Namespace) -> dict[str, Any]:
    files = _named(args, "similarity", "analogy", "wic", "wic_train", "restrict", "stride")
    for kind, corpora in _named(args, "perplexity", "masked").items():
        files[kind] = [list(map(Name, corpus)) for corpus in corpora]
    return files | {"task_data": list(map(Name, args.task_data))} | _named(args, *_READING)


def evaluate(args: Namespace) -> Outcome:
    rows = _load(args).evaluate(**_benchmarks(args) | _settings(args, ColumnOptions))
    return rows, display.scores(rows)


def compare(args: Namespace) -> Outcome:
    options = _named(args, "report", "source_encoding", "overwrite")
    found = jaxemb.compare(
        args.source, **_benchmarks(args) | options | _settings(args, CompareOptions)
    )
    wrote = [] if args.report is None else ["", f"Wrote the report to {args.report}"]
    return found, display.comparison(found, found.about) + wrote


def generate(args: Namespace) -> Outcome:
    model, options = _load(args), _settings(args, GenerationOptions)
    if len(args.prompts) > 1:
        texts = model.generate(args.prompts, **options)
        return [{"text": text} for text in texts], texts
    stream = None if args.json else display.stream
    return {"text": model.generate(args.prompts[0], stream=stream, **options)}, []


def fill_mask(args: Namespace) -> Outcome:
    masks = _load(args).fill_mask(args.text, args.top)
    lines = [line for fillers in masks for line in ("", *display.ranking(fillers))]
    return [[filler._asdict() for filler in fillers] for fillers in masks], lines[1:]


def ratios(args: Namespace) -> Outcome:
    rows = _load(args).ratios(args.a, args.b, args.probes)
    return rows, display.ratios(rows, args.a, args.b)


def export(args: Namespace) -> Outcome:
    from jaxemb.api.export import export_model

    model, options = (
        _load(args),
        _named(args, "lenient", "overwrite") | _settings(args, DistilOptions),
    )
    corpus = args.corpus and list(map(Name, args.corpus))
    written = export_model(model._lexicon, model._weights, args.out, args.format, corpus, **options)
    size, dim = (
        (len(written.table.words), written.table.dim) if written.table else (len(model), model.dim)
    )
    what = f"{size:,} words x {dim}" if written.table else "the model"
    return {"out": str(written.path), "vocab_size": size, "dim": dim}, [
        f"Wrote {what} to {written.path}"
    ]


COMMANDS: dict[str, Callable[[Namespace], Outcome]] = {
    command.__name__.replace("_", "-"): command
    for command in (
        *(demo, prepare, train, finetune, predict, info, neighbors, analogy, similarity, senses),
        *(embed, evaluate, export, generate, fill_mask, ratios, launch, plan),
        *(compare, align, odd_one_out),
    )
}
