"""What `evaluate` and `compare` are given. Every file is read before any is scored."""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxemb.data.sources import CorpusLike, are_paths, open_source
from jaxemb.data.tfds import HELD_OUT
from jaxemb.errors import JaxembError, UnableError
from jaxemb.evaluation.analogy import read_questions, score_analogies
from jaxemb.evaluation.halves import METRIC, Halves
from jaxemb.evaluation.perplexity import LanguageModel, Reading, score_masked, score_perplexity
from jaxemb.evaluation.retrieval import Retrieval
from jaxemb.evaluation.scores import Compared, Measure, Outcomes, Score, judge
from jaxemb.evaluation.similarity import read_pairs, score_similarity
from jaxemb.evaluation.wic import read_splits, score_wic
from jaxemb.inference.embedding import Embedder
from jaxemb.inference.words import Lexicon, common_words
from jaxemb.io.buckets import readable_path
from jaxemb.io.paths import PathLike
from jaxemb.io.reading import Decoding
from jaxemb.retrieval.dense import Encoder
from jaxemb.vectors.queries import check_restrict

_SUBWORDS = "a word is the mean of its pieces, which answers walk : walking even untrained"
_OWN_TOKENS = "each is over its own tokens and vocabulary, so they cannot be ranked"
_UNABLE = {"perplexity": "cannot predict the next token", "masked": "cannot fill masks"}

Files = PathLike | Iterable[PathLike]
Column = dict[str, Compared]  # By model.

log = logging.getLogger(__name__)


class ModelView(NamedTuple):
    """What scores and the report need of a model. A function that it lacks raises UnableError."""

    lexicon: Lexicon
    is_contextual: bool
    embedder: Callable[[], Embedder]
    language_model: Callable[[str], LanguageModel]  # For "perplexity" or "masked".
    attention: Callable[[str], Any]
    metrics: Path | None  # The log of its training.
    encoder: Callable[[], Encoder]


class Benchmark(NamedTuple):
    """One file. `score` gives a model's row for `evaluate`, and its outcomes for `compare`."""

    measure: Measure
    score: Callable[[ModelView], tuple[Score, Outcomes]]


class Benchmarks(NamedTuple):
    files: list[Benchmark]
    corpora: list[tuple[str, CorpusLike]]  # Each is for "perplexity" or "masked".
    restrict: int | None
    stride: int | None
    reading: Reading
    collections: Sequence[Retrieval] = ()
    mode: str = "dense"  # In which they are searched.

    def score_files(self, model: ModelView) -> Iterator[Score]:
        for measure, score in self.files:
            yield (row := score(model)[0])
            if not row["covered"] and measure.kind != "wic":
                advice = "Check its columns and language."
                log.warning("The model has the words of no item in %s. %s", row["file"], advice)
        for collection in self.collections:
            yield from collection.score(model.encoder(), self.mode)

    def score_corpora(self, model: ModelView) -> Iterator[Score]:
        for kind, corpus in self.corpora:
            yield from self._score_corpus(model.language_model(kind), kind, corpus, self.stride)

    def compare_files(self, models: Mapping[str, ModelView]) -> Iterator[Column]:
        for benchmark in self.files:
            if benchmark.measure.kind == "analogy":
                yield self._compare_analogies(models, benchmark)
            else:
                outcomes = {name: benchmark.score(model)[1] for name, model in models.items()}
                yield judge(benchmark.measure, outcomes)

    def compare_collections(
        self, models: Mapping[str, ModelView], baseline: str
    ) -> Iterator[Column]:
        for collection in self.collections:
            encoders = {name: model.encoder() for name, model in models.items()}
            yield from collection.compare(encoders, self.mode, baseline)

    def compare_corpora(self, models: Mapping[str, ModelView]) -> Iterator[Column]:
        """Language models cut text in their own ways, so there are no shared items to resample."""
        vocab = {name: len(model.lexicon.listed.words) for name, model in models.items()}
        for kind, given in self.corpora:
            corpus, found = list(given) if isinstance(given, Iterator) else given, {}
            for name, model in models.items():
                with contextlib.suppress(UnableError):
                    able = model.language_model(kind)
                    stride = self.stride if able.with_stride else None
                    scores = self._score_corpus(able, kind, corpus, stride)
                    found[name] = {row["metric"]: row for row in scores}
            source = open_source(corpus, Decoding(), data_dir=self.reading.data_dir, split=HELD_OUT)
            blank: Any = Measure(kind, source.name, 0).blank() | {"note": _UNABLE[kind]}
            for metric in dict.fromkeys(itertools.chain(*found.values())) or [kind]:
                column = {name: blank | {"metric": metric} for name in models}
                rows = {name: own[metric] for name, own in found.items() if metric in own}
                sizes = {(vocab[name], row["covered"], row["total"]) for name, row in rows.items()}
                note = _OWN_TOKENS if len(sizes) > 1 else None
                for name, row in rows.items():
                    column[name] |= {**row, "own_covered": row["covered"], "note": note}
                yield column

    def _score_corpus(
        self, model: LanguageModel, kind: str, corpus: CorpusLike, stride: int | None
    ) -> list[Score]:
        if kind == "masked":
            return score_masked(model, corpus, self.reading)
        return [score_perplexity(model, corpus, self.reading, stride)]

    def _compare_analogies(self, models: Mapping[str, ModelView], benchmark: Benchmark) -> Column:
        """A model of subwords lists few words, so it chooses among those of any that answer."""

        def answers(model: ModelView) -> Outcomes:
            has_words, total = model.lexicon.listed.words, benchmark.measure.total
            return benchmark.score(model)[1] if has_words else np.full(total, np.nan)

        of_subwords = {name: model for name, model in models.items() if model.lexicon.has_subwords}
        right = {name: answers(model) for name, model in models.items() if name not in of_subwords}
        able = [models[name].lexicon for name, found in right.items() if not np.isnan(found).all()]
        words = common_words(able, self.restrict)
        for name, model in of_subwords.items():
            lexicon = Lexicon(model.lexicon.with_words(words)) if words else model.lexicon
            right[name] = answers(model._replace(lexicon=lexicon))
        column = judge(benchmark.measure, right)
        for name in of_subwords if words else ():
            column[name]["note"] = column[name]["note"] or _SUBWORDS
        return column


def read_benchmarks(
    similarity: Files,
    analogy: Files,
    wic: Files,
    wic_train: PathLike | None,
    perplexity: CorpusLike | None,
    masked: CorpusLike | None,
    restrict: int,
    stride: int | None,
    reading: Reading,
    valid: CorpusLike | None = None,
) -> Benchmarks:
    """Takes the arguments of `Model.evaluate`."""
    check_restrict(restrict)
    decoding, most = Decoding(reading.encoding, reading.lenient), restrict or None

    def of_similarity(file: str) -> Benchmark:
        pairs = read_pairs(readable_path(file), decoding)
        measure = Measure("similarity", file, len(pairs), np.array([p.rating for p in pairs]))
        return Benchmark(measure, lambda model: score_similarity(model.lexicon, pairs, file))

    def of_analogy(file: str) -> Benchmark:
        asked = read_questions(readable_path(file), decoding)
        measure = Measure("analogy", file, len(asked))
        return Benchmark(measure, lambda model: score_analogies(model.lexicon, asked, file, most))

    def of_wic(file: str) -> Benchmark:
        scored, training = read_splits(file, wic_train, decoding)
        measure = Measure("wic", scored.file, len(scored.pairs))
        return Benchmark(measure, lambda model: score_wic(model.embedder(), scored, training))

    def of_valid(corpus: CorpusLike) -> Benchmark:
        where: Any = {"text_field": reading.text_field, "data_dir": reading.data_dir}
        source = open_source(corpus, decoding, split=HELD_OUT, as_documents=True, **where)
        halves = Halves.read(source)
        measure = Measure("valid", halves.name, len(halves.firsts), metric=METRIC)
        return Benchmark(measure, lambda model: halves.score(model.embedder()))

    readers = [(of_similarity, similarity), (of_analogy, analogy), (of_wic, wic)]
    files = [read(os.fspath(file)) for read, given in readers for file in each_file(given)]
    files += map(of_valid, _each_corpus(valid))
    if wic_train is not None and not any(file.measure.kind == "wic" for file in files):
        raise JaxembError("--wic-train chooses the threshold for --wic, so give that too.")
    corpora = [("perplexity", corpus) for corpus in _each_corpus(perplexity)]
    if stride is not None and not corpora:
        raise JaxembError("--stride is for --perplexity, so give that too.")
    corpora += [("masked", corpus) for corpus in _each_corpus(masked)]
    return Benchmarks(files, corpora, most, stride, reading)


def each_task_file(given: Any) -> list[Any]:
    """One file, several, or examples that are in no file."""
    if not isinstance(given, list | tuple | Iterator):
        return [] if given is None else [given]
    given = list(given)
    return given if all(isinstance(one, str | os.PathLike) for one in given) else [given]


def each_file(given: Files) -> Iterable[PathLike]:
    return [given] if isinstance(given, str | os.PathLike) else given


def _each_corpus(given: Any) -> list[Any]:
    """One corpus, or several: a list of files, or of lists of paths."""
    if not isinstance(given, list | tuple):
        return [] if given is None else [given]
    are_lists = all(isinstance(x, list) and x and isinstance(x[0], os.PathLike) for x in given)
    return list(given) if are_lists or are_paths(list(given)) else [given]
