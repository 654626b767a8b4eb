"""From a query to its best documents. `search` and `evaluate --retrieval` both rank here."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxemb.retrieval.bm25 import BM25
from jaxemb.retrieval.collection import Collection
from jaxemb.retrieval.dense import Dense, floor_of_best

_ROUNDING = 1e-5  # Equal scores may seem to spread by this much.

Scores = Float[np.ndarray, " P"]  # For each passage. Minus infinity is no match.


class Ranked(NamedTuple):
    """A document and its best passage, by their numbers."""

    document: int
    passage: int
    score: float


def fuse(dense: Scores, bm25: Scores, weight: float) -> Scores:
    """z(bm25) + weight * z(dense), where z standardises over all passages.

    A passage without a vector has a dense z of 0, and matches only if it has a term of the query.
    Both arrays are used up, since making new ones would take a quarter of a large search's time.
    """
    blank = np.flatnonzero(dense == -np.inf)
    unmatched = blank[bm25[blank] == 0]
    fused = _standardise(bm25, blank[:0], 1.0)
    fused += _standardise(dense, blank, weight)
    fused[unmatched] = -np.inf
    return fused


def rank(
    collection: Collection,
    top: int,
    keywords: tuple[BM25, str] | None,
    meaning: tuple[Dense, Float[np.ndarray, " D"]] | None,
) -> list[Ranked]:
    """By a query's text, its vector, or both. Equal documents keep the collection's order."""
    if meaning:
        scores, weight = meaning[0].scores(meaning[1]), meaning[0].weight
        scores = fuse(scores, keywords[0].scores(keywords[1]), weight) if keywords else scores
        return _best_documents(scores, -np.inf, collection.owners, top)
    assert keywords, "There is nothing to rank by."
    return _best_documents(keywords[0].scores(keywords[1]), 0.0, collection.owners, top)


def _standardise(scores: Scores, missing: Int[np.ndarray, " _"], weight: float) -> Scores:
    """Makes them `weight` times their z-scores, in place. The `missing` ones become 0."""
    count = max(1, len(scores) - len(missing))
    scores[missing] = 0
    scores -= scores.sum() / count
    scores[missing] = 0
    spread = math.sqrt(np.einsum("n,n", scores, scores) / count)
    scores *= weight / spread if spread > _ROUNDING else 0
    return scores


def _best_documents(
    scores: Scores, no_match: float, owners: Int[np.ndarray, " P"], top: int
) -> list[Ranked]:
    wanted = top
    while True:  # The best passages may be those of few documents.
        least = floor_of_best(scores, wanted := 4 * wanted)
        best = np.flatnonzero(scores >= least if least > no_match else scores > no_match)
        best = best[np.argsort(-scores[best], kind="stable")]
        firsts = best[np.sort(np.unique(owners[best], return_index=True)[1])[:top]].tolist()
        if len(firsts) == top or least <= no_match:
            return [Ranked(int(owners[n]), n, float(scores[n])) for n in firsts]
