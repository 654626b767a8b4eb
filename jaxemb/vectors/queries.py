"""Searches of a table by cosine, and the alignment of one table with another."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple, TypedDict

import numpy as np
from jaxtyping import Float

from jaxemb.batching import batches_by_size
from jaxemb.errors import JaxembError, check_choice, check_top, plural
from jaxemb.results import Listing
from jaxemb.vectors.options import METHODS
from jaxemb.vectors.table import VectorTable, unit

_SCORES_AT_ONCE = 1 << 26
_EPSILON = 1e-6  # gensim's. The paper has 0.001.
_SHOWN_NEIGHBOURS = 5

log = logging.getLogger(__name__)


class Neighbor(NamedTuple):
    word: str
    score: float


class Neighbors(Listing[Neighbor]):
    _columns: ClassVar = {"score": ">", "word": "<"}

    def _cells(self, item: Neighbor) -> Sequence[str]:
        return f"{item.score:.4f}", str(item.word)


class Query(NamedTuple):
    """Vectors to be near, and to be far from. The `given` rows are no answer."""

    plus: Float[np.ndarray, "P D"]
    minus: Float[np.ndarray, "M D"]
    given: frozenset[int | None] = frozenset()


class Move(TypedDict):
    """`score` is the cosine of the word's two vectors. The lists are its neighbours in each."""

    word: str
    score: float
    before: list[str]
    after: list[str]


def check_restrict(restrict: int) -> None:
    if restrict < 0:
        raise JaxembError(f"--restrict must be at least 0, not {restrict}.")


def nearest(
    table: VectorTable, queries: Sequence[Query], top: int, method: str = "add"
) -> list[list[Neighbor]]:
    """By the cosine to sum(plus) - sum(minus), each of length 1, or with "mul" by 3CosMul.

    That is prod(s(plus)) / (prod(s(minus)) + 1e-6), where s = (1 + cosine) / 2 (Levy and Goldberg
    2014, eq. 4).
    """
    check_top(top)
    check_choice("method", method, METHODS)
    found = []
    probes = [_probes(query, method) for query in queries]
    for query, cosines in zip(queries, _cosines(table, probes), strict=True):
        scores = cosines[0]
        if method == "mul":
            near, far = np.split((1 + cosines) / 2, [len(query.plus)])
            scores = near.prod(axis=0) / (far.prod(axis=0) + _EPSILON)
        wanted = min(top + len(query.given), len(scores))
        best = np.sort(np.argpartition(-scores, wanted - 1)[:wanted])
        ranked = best[np.argsort(-scores[best], kind="stable")].tolist()
        answers = [row for row in ranked if row not in query.given][:top]
        found.append([Neighbor(table.words[row], float(scores[row])) for row in answers])
    return found


def oddest_first(words: Sequence[str], vectors: Float[np.ndarray, "N D"]) -> list[Neighbor]:
    """Each word's cosine to the mean of all, when each has length 1."""
    vectors = unit(vectors)
    scores = (vectors @ unit(vectors.mean(axis=0))).clip(-1, 1).tolist()
    return sorted(map(Neighbor, words, scores), key=lambda found: found.score)


def shared_words(first: VectorTable, second: VectorTable, restrict: int) -> list[str]:
    """The `restrict` commonest, or all if it is 0. A word is as rare as it is in either table."""
    check_restrict(restrict)
    shared = [word for word in first.words if word in second.rows]
    shared.sort(key=lambda word: max(first.rows[word], second.rows[word]))
    if len(shared := shared[: restrict or None]) < 2:
        common = plural(len(shared), "word")
        raise JaxembError(f"The two have {common} in common, too few to align them.")
    if len(shared) < 2 * max(first.dim, second.dim):
        log.warning("The alignment uses only %d words, so it may hide real shifts.", len(shared))
    return shared


def aligned(table: VectorTable, target: VectorTable, anchors: list[str]) -> VectorTable:
    """Rotated or reflected to bring the anchors nearest the target's (orthogonal Procrustes)."""
    own, wanted = (_unit_rows(side, anchors).astype(np.float64) for side in (table, target))
    left, _, right = np.linalg.svd(own.T @ wanted, full_matrices=False)
    rotation = (left @ right).astype(np.float32)
    ngrams = table.ngrams and replace(table.ngrams, vectors=table.ngrams.vectors @ rotation)
    return replace(table, vectors=table.vectors @ rotation, ngrams=ngrams)


def moves(before: VectorTable, after: VectorTable, words: list[str], top: int) -> list[Move]:
    """Those of `words` that are furthest from where they were, once the tables are aligned."""
    check_top(top)
    sides = [VectorTable(words, _unit_rows(side, words)) for side in (before, after)]
    scores = np.vecdot(unit(aligned(sides[0], sides[1], words).vectors), sides[1].vectors)
    rows = np.argsort(scores, kind="stable")[:top].tolist()

    def neighbours(side: VectorTable) -> list[list[str]]:
        queries = [Query(side.vectors[[row]], side.vectors[:0], frozenset([row])) for row in rows]
        return [[n.word for n in found] for found in nearest(side, queries, _SHOWN_NEIGHBOURS)]

    return [
        Move(word=words[row], score=float(scores[row].clip(-1, 1)), before=old, after=new)
        for row, old, new in zip(rows, *map(neighbours, sides), strict=True)
    ]


def _unit_rows(table: VectorTable, words: list[str]) -> Float[np.ndarray, "N D"]:
    return unit(table.vectors[[table.rows[word] for word in words]])


def _probes(query: Query, method: str) -> Float[np.ndarray, "N D"]:
    plus, minus = unit(query.plus), unit(query.minus)
    probes = np.vstack([plus, minus] if method == "mul" else [plus.sum(0) - minus.sum(0)])
    if not probes.any():
        raise JaxembError("The query's vector is zero, so no word is nearer than another.")
    return unit(probes)


def _cosines(table: VectorTable, probes: list[np.ndarray]) -> Iterator[Float[np.ndarray, "N V"]]:
    """Many queries share one pass over the table."""
    for batch in batches_by_size(probes, len, _SCORES_AT_ONCE // len(table.words)):
        cosines = np.vstack(batch) @ table.vectors.T
        cosines *= table.inverse_lengths
        yield from np.split(cosines.clip(-1, 1, out=cosines), np.cumsum([*map(len, batch)])[:-1])
