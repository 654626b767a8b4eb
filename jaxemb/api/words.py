"""The queries on single words, which every Model answers."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxemb.errors import JaxembError, excerpt
from jaxemb.inference.lexicon import Lexicon
from jaxemb.io.records import token_of
from jaxemb.vectors.queries import Move, Neighbor, Query, moves, nearest, oddest_first, shared_words

Term = str | int | Float[Any, " D"]
Terms = Term | Iterable[Term]


class Words:
    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon

    @functools.cached_property
    def words(self) -> list[str]:
        """Every word, in the order of `vectors`: for a trained model, the commonest first."""
        return list(self)  # A copy, so that sorting it cannot mislabel the rows.

    @property
    def vectors(self) -> Float[np.ndarray, "V D"]:
        return self._lexicon.table.vectors

    def __len__(self) -> int:
        return len(self._lexicon.listed.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self._lexicon.listed.words)

    def __contains__(self, word: object) -> bool:
        return (
            isinstance(word := token_of(word), str) and self._lexicon.listed.find(word) is not None
        )

    def __getitem__(self, words: str | Sequence[str]) -> Float[np.ndarray, "*N D"]:
        """A word's vector, or a row for each word of a list."""
        if getattr(words, "ndim", 0) == 1 and np.asarray(words).dtype.kind in "iu":  # Ids.
            words = np.asarray(words).tolist()
        vectors = self._vectors_of(_listed(words))
        return vectors[0] if _is_one(words) else vectors

    def neighbors(
        self,
        word: Terms | Float[Any, "N D"],
        top: int = 10,
        *,
        plus: Terms = (),
        minus: Terms = (),
        method: str = "add",
    ) -> Any:
        """The other words with the largest cosine to `word`, as (word, score).

        Answers should also be near `plus` and far from `minus`, by their sum or with "mul" by
        3CosMul. A vector may stand for any word. For a list as `word`, each gets its own answers.
        """
        plus, minus = _listed(plus), _listed(minus)
        if not (each := _listed(word)) and (plus or minus):
            raise JaxembError(
                "Give a word to be near. To be far from one alone, negate its vector."
            )
        found = self._search([([one, *plus], minus) for one in each], top, method)
        return found[0] if _is_one(word) else found

    def analogy(self, a: Terms, b: Terms, c: Terms, top: int = 10, *, method: str = "add") -> Any:
        """The best answers to "a is to b as c is to what?", as (word, score).

        For three lists, each question gets its own answers.
        """
        columns = [*map(_listed, (a, b, c))]
        if len({*map(len, columns)}) > 1:
            raise JaxembError("An analogy takes three words, or three lists of one length.")
        found = self._search([([y, z], [x]) for x, y, z in zip(*columns, strict=True)], top, method)
        return found[0] if all(map(_is_one, (a, b, c))) else found

    def odd_one_out(self, words: Iterable[str]) -> list[Neighbor]:
        """The words as (word, cosine to their mean), with the one that fits least first."""
        if len(listed := _listed(words)) < 3:
            raise JaxembError("It takes at least three words for one of them to be odd.")
        return oddest_first(listed, self._vectors_of(listed))

    def moved(self, other: "Words", top: int = 10, *, restrict: int = 10_000) -> list[Move]:
        """The words whose vectors differ most in `other`, once the two are aligned.

        Only the `restrict` commonest of their shared words count, or all if it is 0.
        """
        tables = self._lexicon.to_search(), other._lexicon.to_search()
        return moves(*tables, shared_words(*tables, restrict), top)

    def to_gensim(self) -> Any:
        """A copy of `words` and `vectors` as gensim's KeyedVectors, with any counts."""
        try:
            from gensim.models import KeyedVectors
        except ImportError:
            raise JaxembError("to_gensim needs gensim: pip install gensim.") from None
        table = self._lexicon.to_search()
        vectors = KeyedVectors(table.dim)
        vectors.add_vectors(list(table.words), table.vectors)
        if table.counts is not None:
            vectors.expandos["count"] = np.array(table.counts)
        return vectors

    def _search(
        self, asked: list[tuple[list[Term], list[Term]]], top: int, method: str
    ) -> list[list[Neighbor]]:
        table, queries, start = self._lexicon.to_search(), [], 0
        vectors = self._vectors_of([term for plus, minus in asked for term in plus + minus])
        for plus, minus in asked:
            given = frozenset(table.find(term) for term in plus + minus if isinstance(term, str))
            middle, stop = start + len(plus), start + len(plus) + len(minus)
            queries.append(Query(vectors[start:middle], vectors[middle:stop], given))
            start = stop
        return nearest(table, queries, top, method)

    def _vectors_of(self, terms: Sequence[Any]) -> Float[np.ndarray, "N D"]:
        words = [term for term in terms if not isinstance(term, np.ndarray)]
        table = self._lexicon.to_look_up(words)
        vectors = np.zeros((len(terms), table.dim), np.float32)
        for row, term in enumerate(terms):
            vector = term if isinstance(term, np.ndarray) else table.vector(term)
            if vector.shape != (table.dim,):
                raise JaxembError(f"A vector here has {table.dim} values, not {vector.shape}.")
            if not np.isfinite(vector).all():
                whose = f" of {excerpt(term)}" if isinstance(term, str) else ""
                raise JaxembError(f"The vector{whose} holds NaN or infinity.")
            vectors[row] = vector
        return vectors


def _is_one(terms: Any) -> bool:
    if getattr(terms, "ndim", 0) == 1:
        return np.asarray(terms).dtype.kind in "fiu"
    return isinstance(terms, str | bytes) or not isinstance(terms, Iterable)


def _listed(terms: Any) -> list[Any]:
    """Words, and vectors as NumPy's."""
    listed = [terms] if _is_one(terms) else terms
    return [np.asarray(term) if getattr(term, "ndim", 0) else token_of(term) for term in listed]
