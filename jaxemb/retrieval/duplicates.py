"""Groups a collection's near-duplicates.

Documents are taken in order. Each joins the most similar earlier one that leads a group, or else
leads its own. So no chain of small differences joins unlike texts, and a text with many copies
costs no more than as many other texts.
"""

import hashlib
import itertools
import logging
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxemb.errors import JaxembError
from jaxemb.progress import Meter
from jaxemb.retrieval.cells import Rows, partition
from jaxemb.retrieval.collection import Collection
from jaxemb.retrieval.columns import Columns
from jaxemb.retrieval.dense import DocumentVectors, Encoder, write_vectors
from jaxemb.retrieval.options import THRESHOLD
from jaxemb.retrieval.word_sets import Reader, WordSets

_SHARED_WORDS = 0.8  # The least Dice coefficient of two texts whose vectors cannot be trusted.
_MOST_IN_A_CELL, _BLOCK = 1 << 15, 128
# Vectors are all alike if nine in ten pairs of a sample, which must not be tiny, have this cosine.
_ALIKE, _SAMPLE, _LEAST_SAMPLE = 0.6, 256, 20
_ROUNDING = 1e-6

log = logging.getLogger(__name__)


class Group(NamedTuple):
    """Documents in the collection's order. `score` is the lowest of any of them with the first."""

    ids: list[str]
    score: float
    texts: list[str]


def check_threshold(threshold: Any) -> None:
    if threshold is not None and not (isinstance(threshold, numbers.Real) and 0 < threshold <= 1):  # type: ignore[operator]
        raise JaxembError(
            "--threshold is a cosine similarity above 0 and at most 1, such as 0.95, "
            f"not {threshold!r}."
        )


def find_duplicates(
    collection: Collection,
    encoder: Encoder,
    reader: Reader,
    threshold: float | None,
    *,
    dim: int | None = None,
    progress: bool = True,
) -> list[Group]:
    """With their `dim`, the vectors in the collection's columns are used, and none is made."""
    originals = _originals(collection, progress)
    is_original = originals == np.arange(len(collection))
    columns, owners = collection.columns, collection.owners
    if dim is None:
        wanted = is_original[owners]
        passages = itertools.compress(collection.passages("embedding", progress=progress), wanted)
        dim, owners = write_vectors(columns := Columns(), passages, encoder), owners[wanted]
    vectors = DocumentVectors(columns, dim, owners, len(collection))
    rows = np.flatnonzero(is_original & vectors.exist)
    if len(rows) < (distinct := int(is_original[np.unique(owners)].sum())):
        log.warning(
            f"The model knows no word in {distinct - len(rows):,} of the {distinct:,} distinct "
            "texts, so only their exact copies are found."
        )
    texts = zip(_texts(collection, "words", progress), is_original, strict=True)
    words = WordSets((text if is_read else "" for text, is_read in texts), reader)
    must_share = np.full(len(collection), False)
    if threshold is None:
        must_share = vectors.are_means | (
            not encoder.is_sentence_model or _are_alike(vectors, rows)
        )
    grouping = _Grouping(vectors, words, must_share, float(threshold or THRESHOLD))
    grouping.run(rows, progress)
    return _groups(collection, originals, grouping.leaders, grouping.scores)


class _Grouping:
    """Each document's leader, which may be itself, and its score with that."""

    def __init__(
        self,
        vectors: DocumentVectors,
        words: WordSets,
        must_share: Bool[np.ndarray, " N"],
        threshold: float,
    ) -> None:
        self._vectors, self._words = vectors, words
        self._must_share, self._threshold = must_share, threshold
        self.leaders, self.scores = np.arange(len(must_share)), np.zeros(len(must_share))

    def run(self, rows: Rows, progress: bool) -> None:
        cells = [rows]
        if len(rows) > _MOST_IN_A_CELL:
            cells = partition(rows, self._vectors.read, progress=progress)
        is_open = np.full(len(self.leaders), True)
        while is_open.any():
            total, done = sum(int(is_open[cell].sum()) for cell in cells), 0
            with Meter("comparing", total=total, visible=progress) as meter:
                for cell in cells:
                    for count in self._settle(cell, cell[is_open[cell]]):
                        meter.update(done := done + count, f"{done / total * len(rows):,.0f} texts")
            # A leader in one cell may have joined a group in another. Its members choose again.
            is_open = self.leaders[self.leaders] != self.leaders
            self.leaders[is_open], self.scores[is_open] = np.flatnonzero(is_open), 0

    def _settle(self, cell: Rows, rows: Rows) -> Iterator[int]:
        """Gives the cell's `rows` their leaders, and yields how many more have one.

        In a cell too large to hold, a row meets those near it in order and the earliest leaders.
        """
        for start in range(0, len(rows), _MOST_IN_A_CELL):
            some = rows[start : start + _MOST_IN_A_CELL]
            earlier = cell[(cell < some[-1]) & (self.leaders[cell] == cell)][:_MOST_IN_A_CELL]
            held = np.union1d(earlier, some)
            texts = _Texts(
                self._vectors.read(held), *self._words.read(held), self._must_share[held]
            )
            for block in np.split(held.searchsorted(some), range(_BLOCK, len(some), _BLOCK)):
                self._join(held, block, texts)
                yield len(block)

    def _join(self, held: Rows, block: Rows, texts: "_Texts") -> None:
        """`block` has places in `held`, whose documents are the `texts`."""
        leads = (self.leaders[held] == held)[: block[-1]]
        block, others, scores = texts.scores(block, np.flatnonzero(leads), self._threshold)
        rivals = held[others]
        for n in np.flatnonzero(scores.any(axis=1)):
            hits, row = np.flatnonzero(scores[n]), held[block[n]]
            hits = hits[self.leaders[rivals[hits]] == rivals[hits]]  # Some have just joined others.
            if len(hits) and scores[n, best := hits[scores[n, hits].argmax()]] > self.scores[row]:
                self.leaders[row], self.scores[row] = rivals[best], scores[n, best]


class _Texts:
    """Some documents in memory, in their order."""

    def __init__(
        self,
        vectors: Float[np.ndarray, "N D"],
        words: Any,
        is_unknown: Bool[np.ndarray, " V"],
        must_share: Bool[np.ndarray, " N"],
    ) -> None:
        self._vectors, self._must_share = vectors, must_share
        self._words, self._unknown = words, words[:, is_unknown]
        self._sizes, self._unknown_sizes = (x.sum(axis=1) for x in (words, self._unknown))

    def scores(
        self, rows: Rows, others: Rows, threshold: float
    ) -> tuple[Rows, Rows, Float[np.ndarray, "_ _"]]:
        """Those of each that may match, and each row's score with each earlier other, or else 0."""
        least = threshold - _ROUNDING
        cosines = self._vectors[rows] @ self._vectors[others].T
        late = others.searchsorted(rows[0])
        cosines[:, late:] *= others[late:] < rows[:, None]
        near = cosines >= least
        cosines = cosines[by_row := near.any(axis=1)].compress(by_other := near.any(axis=0), axis=1)
        rows, others = rows[by_row], others[by_other]
        if not len(rows):
            return rows, others, cosines
        sizes = np.maximum(self._sizes[rows, None] + self._sizes[others], 1)
        if (asked := self._must_share[rows, None] | self._must_share[others]).any():
            shared = _shared(self._words, rows, others)
            cosines *= ~asked | (shared >= sizes * (_SHARED_WORDS / 2 - _ROUNDING))
        if self._unknown.nnz and cosines.any():
            unknown = self._unknown_sizes[rows, None] + self._unknown_sizes[others]
            cosines *= 1 - (unknown - 2 * _shared(self._unknown, rows, others)) / sizes
        return rows, others, np.where(cosines >= least, cosines.clip(threshold, 1), 0)


def _shared(words: Any, rows: Rows, others: Rows) -> Float[np.ndarray, "_ _"]:
    return (words[rows] @ words[others].T).toarray()


def _are_alike(vectors: DocumentVectors, rows: Rows) -> bool:
    """Some sentence models, such as E5, give any two texts a high cosine."""
    if len(rows) < _LEAST_SAMPLE:
        return False
    sample = vectors.read(rows[:: 1 + len(rows) // _SAMPLE])
    return bool(np.quantile(sample @ sample.T, 0.1) > _ALIKE)


def _texts(collection: Collection, label: str, progress: bool) -> Iterator[str]:
    """Every document's, without mapping them all into memory."""
    passages = collection.passages(label, progress=progress)
    for count in np.bincount(collection.owners, minlength=len(collection)).tolist():
        yield "".join(itertools.islice(passages, count))


def _originals(collection: Collection, progress: bool) -> Int[np.ndarray, " N"]:
    """For each document, the first with the same text but for white space."""
    plain = (" ".join(text.split()).encode() for text in _texts(collection, "hashing", progress))
    digests = np.fromiter((hashlib.blake2b(x, digest_size=16).digest() for x in plain), "S16")
    _, firsts, kinds = np.unique(digests, return_index=True, return_inverse=True)
    return firsts[kinds]


def _groups(
    collection: Collection, originals: Rows, leaders: Rows, scores: Float[np.ndarray, " N"]
) -> list[Group]:
    """The highest score first, and then the largest."""
    scores = np.where(leaders == np.arange(len(leaders)), 1, scores)[originals]
    leaders = leaders[originals]
    grouped = np.flatnonzero(np.bincount(leaders)[leaders] > 1)
    grouped = grouped[np.argsort(leaders[grouped], kind="stable")]
    groups, texts = [], dict[str, str]()  # Copies share one string.
    for members in np.split(grouped, np.flatnonzero(np.diff(leaders[grouped], prepend=-1)))[1:]:
        own = [texts.setdefault(text, text) for text in map(collection.text, members)]
        groups.append(Group(list(map(collection.id, members)), float(scores[members].min()), own))
    return sorted(groups, key=lambda group: (-group.score, -len(group.ids)))
