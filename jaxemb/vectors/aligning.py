"""Turns one table into another's space, to see which words moved (Hamilton et al. 2016)."""

import dataclasses
import logging
from typing import TypedDict

import numpy as np
from jaxtyping import Float

from jaxemb.errors import JaxembError
from jaxemb.vectors.queries import Query, check_restrict, check_top, nearest
from jaxemb.vectors.table import VectorTable, unit

_SHOWN_NEIGHBOURS = 5

log = logging.getLogger(__name__)


class Move(TypedDict):
    """`score` is the cosine of the word's two vectors. The lists are its neighbours in each."""

    word: str
    score: float
    before: list[str]
    after: list[str]


def shared_words(first: VectorTable, second: VectorTable, restrict: int) -> list[str]:
    """The `restrict` commonest, or all if it is 0. A word is as rare as it is in either table."""
    check_restrict(restrict)
    shared = [word for word in first.words if word in second.rows]
    shared.sort(key=lambda word: max(first.rows[word], second.rows[word]))
    if len(shared := shared[: restrict or None]) < 2:
        raise JaxembError(f"The two have {len(shared)} words in common, too few to align them.")
    if len(shared) < 2 * max(first.dim, second.dim):
        log.warning("Only %d words align the two, so a turn can hide their moves.", len(shared))
    return shared


def aligned(table: VectorTable, target: VectorTable, anchors: list[str]) -> VectorTable:
    """The rotation, or reflection, that brings the anchors nearest to the target's (Procrustes)."""
    own, wanted = (_unit_rows(side, anchors).astype(np.float64) for side in (table, target))
    left, _, right = np.linalg.svd(own.T @ wanted, full_matrices=False)
    turn = (left @ right).astype(np.float32)
    ngrams = table.ngrams and dataclasses.replace(table.ngrams, vectors=table.ngrams.vectors @ turn)
    return dataclasses.replace(table, vectors=table.vectors @ turn, ngrams=ngrams)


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
