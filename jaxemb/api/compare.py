"""Several models, measured on the same items."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxemb.api import exhibits
from jaxemb.api.held_out import Corpora, Reading
from jaxemb.api.load import load
from jaxemb.api.model import Model
from jaxemb.api.options import CompareOptions
from jaxemb.data.sources import CorpusLike, open_source
from jaxemb.data.tfds import HELD_OUT
from jaxemb.errors import JaxembError, UnableError
from jaxemb.evaluation.analogy import Question, right_answers
from jaxemb.evaluation.benchmarks import (
    Benchmarks,
    Files,
    each_task_file,
    read_benchmarks,
    table_for,
)
from jaxemb.evaluation.intervals import Compared, Measure, judge
from jaxemb.evaluation.report.page import check_writable, write_report
from jaxemb.evaluation.scores import Score
from jaxemb.evaluation.similarity import pair_cosines
from jaxemb.evaluation.wic import score_wic
from jaxemb.finetuning.files.examples import Examples, Wanted
from jaxemb.finetuning.files.reading import ExamplesLike, read_examples
from jaxemb.finetuning.files.summary import task_of
from jaxemb.finetuning.frozen_probe import probe
from jaxemb.io.paths import local_path
from jaxemb.io.reading import Decoding, PathLike
from jaxemb.tokenizers.words import get_tokenizer
from jaxemb.vectors.queries import check_restrict
from jaxemb.vectors.table import VectorTable

_TIMED_TEXTS, _TIMED_WORDS, _TIMED_SECONDS = 100, 20, 0.2
_SPELLS = "a word is the mean of its pieces, which answers walk : walking even untrained"
_OWN_TOKENS = "each is over its own tokens and vocabulary, so they cannot be ranked"

Column = dict[str, Compared]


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
    perplexity: CorpusLike | None = None,
    masked: CorpusLike | None = None,
    report: PathLike | None = None,
    restrict: int = 30_000,
    stride: int | None = None,
    text_field: str | None = None,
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
        report: An HTML file to write, which opens offline.
        **options: The command's other flags, with underscores.
    """
    chosen = CompareOptions.from_options(options)
    check_restrict(restrict)
    if page := report is not None and local_path(report):
        check_writable(page, overwrite=overwrite)
    decoding = Decoding(encoding, lenient)
    files = read_benchmarks(similarity, analogy, wic, wic_train, decoding)
    corpora = Corpora.of(perplexity, masked, stride)
    labelled = [
        read_examples(one, Wanted.by(chosen.task, chosen, lenient=lenient), encoding)
        for one in each_task_file(task_data)
    ]
    for examples in labelled:
        task_of(chosen.task, examples)  # It refuses labels that cannot be learnt.
    if not page and (chosen.sense_word or chosen.sense_file or chosen.sentence):
        raise JaxembError("--sense-word, --sense-file and --sentence are for --report.")
    uses = exhibits.given_uses(chosen, decoding, text_field)
    named = _load_all(sources, source_encoding, lenient)

    columns = list(_on_benchmarks(named, files, restrict))
    embedders = {name: model._embedder(None) for name, model in named.items() if labelled}
    scores, most = chosen.task == "similarity", chosen.probe_examples
    columns += [probe(embedders, examples, scores=scores, most=most) for examples in labelled]
    reading = Reading(decoding, text_field, chosen.data_dir)
    for kind in ("perplexity", "masked"):
        for corpus in getattr(corpora, kind):
            columns += _on_text(named, kind, corpus, stride, reading)

    ranked = [model for model in named.values() if len(model) and not model._lexicon.has_pieces]
    most = max(chosen.report_words, _TIMED_TEXTS * _TIMED_WORDS)
    words = exhibits.common_words(ranked or named.values(), most)
    result = Comparison({name: [column[name] for column in columns] for name in named})
    result.about = {
        name: _about(model, _timed_texts(labelled, words)) for name, model in named.items()
    }
    for name, rows in result.items():
        for row in rows:
            row["about"] = result.about[name]
    if page:
        shown = exhibits.gather(named, result, result.about, words, uses, chosen)
        write_report(shown, page, overwrite=overwrite)
    return result


def _load_all(sources: Any, encoding: str, lenient: bool) -> dict[str, Model]:
    if not isinstance(sources, Mapping):
        listed, sources = (
            [sources] if isinstance(sources, str | os.PathLike | Model) else sources,
            {},
        )
        for number, source in enumerate(listed, 1):
            name = (
                f"{number}: {source._about['model']}"
                if isinstance(source, Model)
                else os.fspath(source)
            )
            if name in sources:
                raise JaxembError(f"{name} is given twice.")
            sources[name] = source
    if not sources:
        raise JaxembError("Give compare at least one model.")
    return {
        str(name): one
        if isinstance(one, Model)
        else load(one, source_encoding=encoding, lenient=lenient)
        for name, one in sources.items()
    }


def _on_benchmarks(named: dict[str, Model], files: Benchmarks, restrict: int) -> Iterator[Column]:
    for file, pairs in files.similarity:
        ratings = np.array([pair.rating for pair in pairs])
        cosines = {
            name: pair_cosines(table_for(model._lexicon, pairs), pairs)
            for name, model in named.items()
        }
        yield judge(Measure("similarity", file, len(pairs), ratings), cosines)
    for file, asked in files.analogy:
        yield _on_analogies(named, Measure("analogy", file, len(asked)), asked, restrict or None)
    for task in files.wic:
        right = {name: score_wic(model._embedder(None), task)[1] for name, model in named.items()}
        yield judge(Measure("wic", task.file, len(task.pairs)), right)


def _on_analogies(
    named: dict[str, Model], measure: Measure, asked: list[Question], restrict: int | None
) -> Column:
    """A model of pieces lists few words, so it chooses among those of the others, if any answer."""

    def answers(table: VectorTable) -> np.ndarray:
        return right_answers(table, asked, restrict) if table.words else np.full(len(asked), np.nan)

    of_pieces = {name: model._lexicon for name, model in named.items() if model._lexicon.has_pieces}
    right = {
        name: answers(model._lexicon.table if len(model) else model._lexicon.listed)
        for name, model in named.items()
        if name not in of_pieces
    }
    able = [named[name] for name, found in right.items() if not np.isnan(found).all()]
    words = exhibits.common_words(able, restrict)
    for name, lexicon in of_pieces.items():
        right[name] = answers(lexicon.with_words(words) if words else lexicon.table)
    column = judge(measure, right)
    for name in of_pieces if words else ():
        column[name]["note"] = column[name]["note"] or _SPELLS
    return column


def _on_text(
    named: dict[str, Model], kind: str, corpus: CorpusLike, stride: int | None, reading: Reading
) -> Iterator[Column]:
    """Language models cut text in their own ways, so there are no shared items to resample."""
    corpus, found = list(corpus) if isinstance(corpus, Iterator) else corpus, {}
    perplexity, masked = ([corpus], []) if kind == "perplexity" else ([], [corpus])
    for name, model in named.items():
        has_windows = model._weights and model._weights.spec.with_stride
        asked = Corpora(perplexity, masked, stride if has_windows else None)
        with contextlib.suppress(UnableError):
            found[name] = {row["metric"]: row for row in asked.score(model._weights, reading)}
    file = open_source(corpus, Decoding(), data_dir=reading.data_dir, split=HELD_OUT).name
    unable = f"cannot {'predict the next token' if kind == 'perplexity' else 'fill masks'}"
    for metric in dict.fromkeys(itertools.chain(*found.values())) or [kind]:
        rows: dict[str, Score] = {name: own[metric] for name, own in found.items() if metric in own}
        alike = (
            len({(len(named[name]), row["covered"], row["total"]) for name, row in rows.items()})
            < 2
        )
        column: Any = {name: Measure(kind, file, 0).blank(unable, metric) for name in named}
        for name, row in rows.items():
            column[name] |= row | {
                "own_covered": row["covered"],
                "note": None if alike else _OWN_TOKENS,
            }
        yield column


def _timed_texts(labelled: list[Examples], words: list[str]) -> list[str]:
    """The user's own, or else lines of common words."""
    if labelled:
        return [item.texts[0] for item in labelled[0].items[:_TIMED_TEXTS]]
    endless = itertools.cycle(words or ["a"])
    return [" ".join(itertools.islice(endless, _TIMED_WORDS)) for _ in range(_TIMED_TEXTS)]


def _about(model: Model, texts: list[str]) -> dict[str, Any]:
    """Speed is that of embedding texts, once compiled."""
    embedder, info = model._embedder(None), model.info()
    embedder(texts, None, -1)
    start, rounds = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _TIMED_SECONDS:
        embedder(texts, None, -1)
        rounds += 1
    words = rounds * sum(len(get_tokenizer("words").split(text)) for text in texts)
    sizes = {name: info[name] for name in ("model", "dim", "vocab_size", "parameters")}
    return sizes | {"words_per_second": round(words / seconds)}
