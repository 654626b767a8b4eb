"""One vector for each word, and the cosine queries on them."""

import difflib
import functools
import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxemb.errors import JaxembError, UnknownWordError, excerpt
from jaxemb.text.tokenizers import Tokenizer

_SPELLING_CANDIDATES = 200_000


class Neighbor(NamedTuple):
    word: str
    score: float


def check_top(top: int) -> None:
    if top < 1:
        raise JaxembError(f"--top must be at least 1, not {top}.")


def unit(vectors: Float[np.ndarray, "*N D"]) -> Float[np.ndarray, "*N D"]:
    """Scales vectors to length 1. Zero vectors stay zero."""
    lengths = _lengths(vectors)[..., None]
    return (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float32)


def _lengths(vectors: Float[np.ndarray, "*N D"]) -> Float[np.ndarray, "*N"]:
    # The square of a small float32 can underflow.
    return np.asarray(np.sqrt(np.einsum("...d,...d->...", vectors, vectors, dtype=np.float64)))


@dataclass(frozen=True, eq=False)
class VectorTable:
    """Distinct words, frequent ones first, with their float32 vectors.

    `tokenizer` and `counts` are None where a file does not record them.
    """

    words: list[str]
    vectors: Float[np.ndarray, "V D"]
    tokenizer: Tokenizer | None = None
    counts: Int[np.ndarray, " V"] | None = None

    @property
    def dim(self) -> int:
        return self.vectors.shape[1]

    @functools.cached_property
    def rows(self) -> dict[str, int]:
        return dict(zip(self.words, itertools.count()))

    @functools.cached_property
    def _inverse_lengths(self) -> Float[np.ndarray, " V"]:
        lengths = _lengths(self.vectors)
        return np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)

    def find(self, word: str) -> int | None:
        """The row of `word` as it is written, or else as training would have written it."""
        row = self.rows.get(word)
        if row is None and self.tokenizer:
            return self.rows.get(self.tokenizer.normalize(word))
        return row

    def row(self, word: str) -> int:
        """Like `find`, but an unknown word is an error that offers near spellings."""
        if not isinstance(word, str):
            raise TypeError(f"A word is a string, not {type(word).__name__}.")
        if (row := self.find(word)) is not None:
            return row
        near = ", ".join(map(excerpt, self._near_spellings(word)))
        advice = f"Near spellings: {near}." if near else "No word is spelt much like it."
        raise UnknownWordError(
            f"{excerpt(word)} is not among the {len(self.words):,} words. {advice}"
        )

    def vector(self, word: str) -> Float[np.ndarray, " D"]:
        return self.vectors[self.row(word)]

    def _near_spellings(self, word: str) -> list[str]:
        recased = [form for form in (word.lower(), word.title(), word.upper()) if form in self.rows]
        common = self.words[:_SPELLING_CANDIDATES]
        alike = [other for other in common if abs(len(other) - len(word)) <= 2]
        # Most Chinese words have two characters, so one wrong character halves the match.
        cutoff = 0.6 if word.isascii() else 0.5
        near = difflib.get_close_matches(word.lower(), alike, n=50, cutoff=cutoff)

        def closest_then_commonest(other: str) -> tuple[float, int]:
            return -difflib.SequenceMatcher(a=other, b=word.lower()).ratio(), self.rows[other]

        return list(dict.fromkeys(recased + sorted(near, key=closest_then_commonest)))[:5]

    def neighbors(self, word: str, top: int, asked: "VectorTable | None" = None) -> list[Neighbor]:
        """`asked` is another table to take the query's vector from."""
        return self._nearest((asked or self).vector(word), top, exclude={self.find(word)})

    def analogy(
        self, a: str, b: str, c: str, top: int, asked: "VectorTable | None" = None
    ) -> list[Neighbor]:
        """The words nearest to b - a + c, each of length 1, leaving out those three."""
        unit_a, unit_b, unit_c = unit(np.stack([(asked or self).vector(w) for w in (a, b, c)]))
        return self._nearest(unit_b - unit_a + unit_c, top, exclude=set(map(self.find, (a, b, c))))

    def _nearest(
        self, query: Float[np.ndarray, " D"], top: int, *, exclude: Collection[int | None]
    ) -> list[Neighbor]:
        check_top(top)
        if not query.any():
            raise JaxembError("The query's vector is zero, so no word is nearer than another.")
        scores = np.clip(self.vectors @ unit(query) * self._inverse_lengths, -1, 1)
        wanted = min(top + len(exclude), len(scores))
        best = np.sort(np.argpartition(-scores, wanted - 1)[:wanted])
        ranked = [
            row for row in best[np.argsort(-scores[best], kind="stable")] if row not in exclude
        ]
        return [Neighbor(self.words[row], float(scores[row])) for row in ranked[:top]]
