"""The passages' vectors, and their cosines with a query's, by a scan of them all."""

import array
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxemb.batching import map_ahead, ranges_by_size
from jaxemb.inference.embedding import Embedded
from jaxemb.retrieval.collection import Collection, split_text
from jaxemb.retrieval.columns import Columns
from jaxemb.vectors.compression import quantised
from jaxemb.vectors.table import unit

# In a hybrid score. Only a network that was trained for search can count as much as BM25. A table
# that did would spoil the ranking, above all of single sentences, which teach it little.
_FULL_WEIGHT, _USUAL_WEIGHT, _WEIGHT_IF_SHORT = 1.0, 0.25, 0.15
_SHORT_PASSAGE = 100  # In bytes.

_EXACT_VALUES = 1 << 25  # More are scanned as int8, since a scan is bound by reading memory.
_RESCORED = 2000  # The best rows of such a scan, which then get their exact cosines.
_VALUES_AT_ONCE, _MOST_THREADS, _LARGEST_GROUP = 1 << 22, 8, 128
_SPARE_TOKENS = 16  # For a prompt and special tokens.


class Encoder(NamedTuple):
    """A model as search sees it. One that cuts off long texts has `max_tokens` of `tokens`."""

    queries: Callable[[list[str]], Float[np.ndarray, "N D"]]
    documents: Callable[[Iterable[str]], Iterator[Embedded]]
    tokens: Callable[[str], list[str]]
    max_tokens: int | None
    is_sentence_model: bool

    def weight(self, collection: Collection) -> float:
        """That of its cosines in a hybrid score, beside BM25's 1."""
        if self.is_sentence_model:
            return _FULL_WEIGHT
        return _WEIGHT_IF_SHORT if collection.mean_bytes < _SHORT_PASSAGE else _USUAL_WEIGHT

    def pieces(self, passage: str) -> list[str]:
        """Parts that the model reads whole."""
        if not self.max_tokens:
            return [passage]
        room = max(self.max_tokens - _SPARE_TOKENS, (self.max_tokens + 1) // 2)
        return split_text(passage, lambda part: len(self.tokens(part)), room)


def write_vectors(columns: Columns, passages: Iterable[str], encoder: Encoder) -> int:
    """Writes a row of length 1, or of zeros, for each piece of each passage. Returns its width."""
    counts, rows, dim = array.array("i"), 0, 0

    def pieces() -> Iterator[str]:
        for passage in passages:
            counts.append(len(own := encoder.pieces(passage)))
            yield from own

    for found in encoder.documents(pieces()):
        columns.append("vectors", vectors := unit(found.vectors), "<f4")
        columns.append("blank_rows", rows + np.flatnonzero(~vectors.any(axis=1)), "<i8")
        rows, dim = rows + len(vectors), vectors.shape[1]
    columns.append("first_rows", np.cumsum(counts) - counts if rows > len(counts) else [], "<i8")
    return dim


def write_dense(columns: Columns, passages: Iterable[str], encoder: Encoder) -> int:
    """Writes the vectors, and a copy in int8 if they are many. Returns their width."""
    dim = write_vectors(columns, passages, encoder)
    rows = len(columns.read("vectors", "<f4")) // dim
    step, large = max(1, _VALUES_AT_ONCE // dim) * dim, rows * dim > _EXACT_VALUES
    for start in range(0, rows * dim, step) if large else [rows * dim]:
        block = columns.read("vectors", "<f4", start, start + step).reshape(-1, dim)
        codes, scales = quantised(block)
        columns.append("codes", codes, "i1")
        columns.append("scales", scales, "<f4")
    return dim


class Dense:
    def __init__(self, columns: Columns, dim: int, weight: float) -> None:
        self.weight = weight
        self._vectors = columns.read("vectors", "<f4").reshape(-1, dim)
        self._codes = columns.read("codes", "i1").reshape(-1, dim)
        self._scales = columns.read("scales", "<f4")
        self._blank, self._firsts = (columns.read(n, "<i8") for n in ("blank_rows", "first_rows"))

    def scores(self, vector: Float[np.ndarray, " D"]) -> Float[np.ndarray, " P"]:
        """Each passage's best cosine, or minus infinity where either vector is zero."""
        query = unit(vector)
        if not query.any():
            return np.full(len(self._firsts) or len(self._vectors), -np.inf, np.float32)
        # Unlike BLAS's product, this gives equal rows equal scores wherever they stand.
        scores = self._scan(query) if len(self._codes) else np.vecdot(self._vectors, query)
        scores[self._blank] = -np.inf
        return np.maximum.reduceat(scores, self._firsts) if len(self._firsts) else scores

    def _scan(self, query: Float[np.ndarray, " D"]) -> Float[np.ndarray, " R"]:
        import numkong

        code, scale = quantised(query[None])

        def products(codes: np.ndarray) -> np.ndarray:
            return np.asarray(numkong.cdist(codes, code, "dot", out_dtype="float32"))[:, 0]

        threads = min(_MOST_THREADS, os.cpu_count() or 1, len(self._codes))
        parts = map_ahead(products, np.array_split(self._codes, threads), threads)
        scores = np.concatenate(list(parts))
        scores *= self._scales
        scores *= scale
        scores[self._blank] = -np.inf
        best = np.flatnonzero(scores >= floor_of_best(scores, _RESCORED))
        best = best[np.argsort(-scores[best], kind="stable")[:_RESCORED]]
        scores[best] = np.vecdot(self._vectors[best], query)
        return scores


class DocumentVectors:
    """A document's vector is the mean of its pieces', which are of about equal length."""

    def __init__(
        self, columns: Columns, dim: int, owners: Int[np.ndarray, " P"], documents: int
    ) -> None:
        """`owners` has the document of each passage that was embedded."""
        self._columns, self._dim = columns, dim
        rows, firsts = len(columns.read("vectors", "<f4")) // dim, columns.read("first_rows", "<i8")
        of_rows = owners.repeat(np.diff(firsts, append=rows)) if len(firsts) else owners
        counts = np.bincount(of_rows, minlength=documents)
        blanks = np.bincount(of_rows[columns.read("blank_rows", "<i8")], minlength=documents)
        self._bounds = np.append(0, counts.cumsum())
        self.exist, self.are_means = counts > blanks, counts > 1

    def read(self, documents: Int[np.ndarray, " N"]) -> Float[np.ndarray, "N D"]:
        """Those of length 1, for documents whose vectors `exist`."""
        starts, stops, dim = self._bounds[documents], self._bounds[documents + 1], self._dim
        vectors = np.empty((len(documents), dim), np.float32)
        for own in ranges_by_size(counts := stops - starts, _VALUES_AT_ONCE // dim):
            rows = self._columns.gather("vectors", "<f4", dim * starts[own], dim * stops[own])
            if len(rows := rows.reshape(-1, dim)) > len(own):
                rows = unit(np.add.reduceat(rows, counts[own].cumsum() - counts[own]))
            vectors[own.start : own.stop] = rows
        return vectors


def floor_of_best(scores: Float[np.ndarray, " N"], count: int) -> float:
    """A score that at least `count` reach, and few more. Minus infinity if there are fewer.

    It is found among the maxima of groups, which is several times faster than a partition of all.
    """
    if count > len(scores):
        return -np.inf
    size = min(max(1, len(scores) // (8 * count)), _LARGEST_GROUP)
    maxima = scores[: len(scores) // size * size].reshape(size, -1).max(axis=0)
    return float(np.sort(maxima)[-count])
