"""From a query to its best documents. `search` and `evaluate --retrieval` both rank here."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxemb.retrieval.bm25 import BM25
from jaxemb.retrieval.collection import Collection
from jaxemb.retrieval.dense import Dense

DENSE_WEIGHT = 1.0

Scores = Float[np.ndarray, " P"]  # For each passage. Minus infinity is no match.


class Ranked(NamedTuple):
    """A document and its best passage, by their numbers."""

    document: int
    passage: int
    score: float


def fuse(dense: Scores, bm25: Scores) -> Scores:
    """z(bm25) + DENSE_WEIGHT * z(dense), where z standardises over all passages.

    A passage without a vector has a dense z of 0, and matches only if it has a term of the query.
    """
    if (has_vector := dense > -np.inf).all():
        return _z_scores(bm25) + DENSE_WEIGHT * _z_scores(dense)
    fused = _z_scores(bm25)
    if has_vector.any():
        fused[has_vector] += DENSE_WEIGHT * _z_scores(dense[has_vector])
    return np.where(has_vector | (bm25 > 0), fused, -np.inf)


def rank(
    collection: Collection,
    top: int,
    keywords: tuple[BM25, str] | None,
    meaning: tuple[Dense, Float[np.ndarray, " D"]] | None,
) -> list[Ranked]:
    """By a query's text, its vector, or both. Equal documents keep the collection's order."""
    if meaning:
        scores = meaning[0].scores(meaning[1])
        scores = fuse(scores, keywords[0].scores(keywords[1])) if keywords else scores
        return _best_documents(scores, -np.inf, collection.owners, top)
    assert keywords, "There is nothing to rank by."
    return _best_documents(keywords[0].scores(keywords[1]), 0.0, collection.owners, top)


def _z_scores(scores: Float[np.ndarray, " N"]) -> Float[np.ndarray, " N"]:
    if scores.min() == scores.max():  # Rounding could leave a spread.
        return np.zeros_like(scores)
    centred = scores - scores.mean()
    centred /= np.sqrt(np.square(centred).mean())
    return centred


def _best_documents(
    scores: Scores, no_match: float, owners: Int[np.ndarray, " P"], top: int
) -> list[Ranked]:
    wanted = top
    while True:  # The best passages may be those of few documents.
        wanted = min(4 * wanted, len(scores))
        least = np.partition(scores, -wanted)[-wanted]
        best = np.flatnonzero(scores >= least if least > no_match else scores > no_match)
        best = best[np.argsort(-scores[best], kind="stable")]
        firsts = best[np.sort(np.unique(owners[best], return_index=True)[1])[:top]].tolist()
        if len(firsts) == top or least <= no_match or wanted == len(scores):
            return [Ranked(int(owners[n]), n, float(scores[n])) for n in firsts]
