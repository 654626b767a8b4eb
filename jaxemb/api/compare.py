"""Several models, measured on the same items."""

import functools
import itertools
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

from jaxemb.api.benchmarks import with_texts
from jaxemb.api.load import load
from jaxemb.api.model import Model
from jaxemb.api.options import CompareOptions
from jaxemb.data.sources import CorpusLike
from jaxemb.errors import JaxembError
from jaxemb.evaluation.benchmarks import Files, each_task_file, read_benchmarks
from jaxemb.evaluation.perplexity import Reading
from jaxemb.evaluation.report.page import check_writable, report_data, write_report
from jaxemb.evaluation.scores import Compared, Measure
from jaxemb.finetuning.files.examples import Examples, Wanted
from jaxemb.finetuning.files.labels import task_of
from jaxemb.finetuning.files.reading import ExamplesLike, read_examples
from jaxemb.finetuning.probes import probe
from jaxemb.inference.embedding import Embedder
from jaxemb.inference.senses import find_uses
from jaxemb.inference.words import common_words
from jaxemb.io.fields import Fields, as_one
from jaxemb.io.paths import PathLike, local_path
from jaxemb.io.reading import Decoding
from jaxemb.tokenizers.words import get_tokenizer

_TIMED_TEXTS, _TIMED_WORDS, _TIMED_SECONDS = 100, 20, 0.2
_SIZES = ("model", "dim", "vocab_size", "parameters")
_OF_BM25: dict[str, Any] = {"model": "bm25"} | dict.fromkeys((*_SIZES[1:], "words_per_second"))


class Comparison(dict[str, list[Compared]]):
    """Each source's rows, in one order. `about` has its size and speed, as does each row."""

    about: dict[str, dict[str, Any]]


def compare(
    sources: Iterable[PathLike | Model] | Mapping[str, PathLike | Model],
    *,
    similarity: Files = (),
    analogy: Files = (),
    wic: Files = (),
    wic_train: PathLike | None = None,
    task_data: ExamplesLike | Files | None = None,
    sts: ExamplesLike | Files | None = None,
    retrieval: Files = (),
    mode: str | None = None,
    valid: CorpusLike | None = None,
    perplexity: CorpusLike | None = None,
    masked: CorpusLike | None = None,
    report: PathLike | None = None,
    restrict: int = 30_000,
    stride: int | None = None,
    text_field: Fields | None = None,
    encoding: str = "utf-8",
    source_encoding: str = "utf-8",
    lenient: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Comparison:
    """Scores models as `Model.evaluate` does, but on the items that all of them cover.

    Args:
        sources: Models, or whatever `load` takes, in a list or by name.
        task_data: Labelled examples, or files of them, for a frozen probe on each model.
        retrieval: Folders in BEIR's layout. They add the source "BM25", as a baseline.
        valid: Held-out text without labels. The score is the mean reciprocal rank with which the
            first half of each text finds its second half.
        report: An HTML file to write, which opens offline.
        **options: The command's other flags, with underscores.
    """
    chosen = CompareOptions.from_options(options)
    if page := report is not None and local_path(report):
        check_writable(page, overwrite=overwrite)
    reading = Reading(encoding, lenient, as_one(text_field), chosen.data_dir)
    given = read_benchmarks(
        similarity, analogy, wic, wic_train, perplexity, masked, restrict, stride, reading, valid
    )
    given = with_texts(given, sts, retrieval, mode, chosen)
    wanted = Wanted.by(chosen.task, chosen, lenient=lenient)
    labelled = [read_examples(one, wanted, encoding) for one in each_task_file(task_data)]
    for examples in labelled:
        task_of(chosen.task, examples)  # It refuses labels that cannot be learnt.
    word, file, uses = chosen.sense_word, chosen.sense_file, None
    if not page and (word or file or chosen.sentence):
        raise JaxembError("--sense-word, --sense-file and --sentence are for --report.")
    if word and file:
        uses = find_uses(word, file, Decoding(encoding, lenient), as_one(text_field))
    elif word or file:
        raise JaxembError("--sense-word and --sense-file go together.")
    read = functools.partial(load, source_encoding=source_encoding, lenient=lenient)
    loaded = {name: x if isinstance(x, Model) else read(x) for name, x in _named(sources).items()}

    models = {name: model._view() for name, model in loaded.items()}
    columns = list(given.compare_files(models))
    baseline = next(name for n in itertools.count() if (name := "BM25" + "'" * n) not in models)
    columns += given.compare_collections(models, baseline)
    embedders = {name: model.embedder() for name, model in models.items()}
    scores, most = chosen.task == "similarity", chosen.probe_examples
    columns += [probe(embedders, examples, scores=scores, most=most) for examples in labelled]
    columns += given.compare_corpora(models)

    lexicons = [model.lexicon for model in models.values()]
    ranked = [lexicon for lexicon in lexicons if lexicon.listed.words and not lexicon.has_subwords]
    words = common_words(ranked or lexicons, max(chosen.report_words, _TIMED_TEXTS * _TIMED_WORDS))
    result, texts = Comparison(), _timed_texts(labelled, words)
    result.about = {name: _about(loaded[name], embedders[name], texts) for name in models}
    if given.collections:
        result.about[baseline] = _OF_BM25.copy()
        columns = [{baseline: _without_score(column)} | column for column in columns]
    for name, about in result.about.items():
        result[name] = [column[name] | {"about": about} for column in columns]
    if page:
        shown = words[: chosen.report_words]
        data = report_data(models, result, result.about, shown, uses, chosen.sentence)
        write_report(data, page, overwrite=overwrite)
    return result


def _named(sources: Any) -> dict[str, PathLike | Model]:
    if isinstance(sources, Mapping):
        named = {str(name): source for name, source in sources.items()}
    else:
        named, is_one = {}, isinstance(sources, str | os.PathLike | Model)
        for number, one in enumerate([sources] if is_one else sources, 1):
            name = f"{number}: {one.info()['model']}" if isinstance(one, Model) else os.fspath(one)
            if name in named:
                raise JaxembError(f"{name} is given twice.")
            named[name] = one
    if not named:
        raise JaxembError("Give compare at least one model.")
    return named


def _without_score(column: Mapping[str, Compared]) -> Compared:
    """The baseline's row where the measure is not retrieval."""
    row = next(iter(column.values()))
    blank = Measure(row["kind"], row["file"], row["total"], metric=row["metric"]).blank()
    return blank | {"note": "it only searches"}


def _timed_texts(labelled: list[Examples], words: list[str]) -> list[str]:
    """The user's own, or else lines of common words."""
    if labelled:
        return [item.texts[0] for item in labelled[0].items[:_TIMED_TEXTS]]
    endless = itertools.cycle(words or ["a"])
    return [" ".join(itertools.islice(endless, _TIMED_WORDS)) for _ in range(_TIMED_TEXTS)]


def _about(model: Model, embedder: Embedder, texts: list[str]) -> dict[str, Any]:
    """Speed is that of embedding texts, once compiled."""
    embedder(texts, None, -1)
    start, rounds = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _TIMED_SECONDS:
        embedder(texts, None, -1)
        rounds += 1
    words = rounds * sum(len(get_tokenizer("words").split(text)) for text in texts)
    info = model.info()
    return {name: info[name] for name in _SIZES} | {"words_per_second": round(words / seconds)}
