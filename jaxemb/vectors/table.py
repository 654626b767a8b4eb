"""A table of word vectors, with the character n-grams that can give one to any other word."""

import contextlib
import difflib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from jaxemb.errors import JaxembError, UnknownWordError, check_string, excerpt
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import (
    LISTED,
    LONGEST_WORD,
    PHRASE_JOINT,
    Tokenizer,
    fold,
    get_tokenizer,
    keeping_listed,
)

LONGEST_NGRAM = 64

_SPELLING_CANDIDATES = 200_000
_MARKS = re.compile(r"[-._ ]")
_SCANS = 32
_FNV_OFFSET, _FNV_PRIME = np.uint32(2166136261), np.uint32(16777619)
_WORDS_AT_ONCE = 1 << 16


@dataclass(frozen=True, eq=False)
class Ngrams:
    """Vectors of character n-grams (Bojanowski et al. 2017).

    The one whose hash is `keys[i]` has `vectors[rows[i]]`, and any other has none. Without `keys`,
    as in fastText, an n-gram's row is its hash modulo the number of rows.
    """

    shortest: int
    longest: int
    vectors: Float[np.ndarray, "G D"]
    keys: UInt32[np.ndarray, " K"] | None = None  # In rising order.
    rows: Int[np.ndarray, " K"] | None = None

    def rows_of(self, hashes: UInt32[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
        """-1 for an n-gram that has none."""
        if self.keys is None or self.rows is None:
            return hashes.astype(np.int64) % len(self.vectors)
        at = self.keys.searchsorted(hashes).clip(max=len(self.keys) - 1)
        return np.where(self.keys[at] == hashes, self.rows[at], -1)

    def sums(self, words: Sequence[str]) -> Iterator[tuple[slice, Any, Any]]:
        """For some words at a time: the sum of each one's n-grams' vectors, and their number."""
        from scipy.sparse import csr_array  # It is slow to import, and few queries need it.

        for start in range(0, len(words), _WORDS_AT_ONCE):
            some = words[start : start + _WORDS_AT_ONCE]
            owners, hashes = hash_ngrams(some, self.shortest, self.longest)
            known = (rows := self.rows_of(hashes)) >= 0
            used, columns = np.unique(rows[known], return_inverse=True)  # The rest may be on disk.
            entries = (np.ones(len(columns), np.float32), (owners[known], columns))
            sums = csr_array(entries, (len(some), len(used))) @ self.vectors[used]
            yield slice(start, start + len(some)), sums, np.bincount(owners, minlength=len(some))

    def spell(
        self, words: Sequence[str]
    ) -> tuple[Float[np.ndarray, "N D"], Bool[np.ndarray, " N"]]:
        """The mean over each word's n-grams, and whether any of them has a vector."""
        means = np.zeros((len(words), self.vectors.shape[1]), np.float32)
        for some, sums, numbers in self.sums(words):
            means[some] = sums / np.maximum(numbers, 1)[:, None]
        return means, np.asarray(means.any(axis=1))


@dataclass(frozen=True, eq=False)
class VectorTable:
    """Distinct words, frequent ones first, with their float32 vectors.

    `tokenizer` and `counts` are None where a file does not record them. `ngrams` give vectors to
    other words too.
    """

    words: list[str]
    vectors: Float[np.ndarray, "V D"]
    tokenizer: Tokenizer | None = None
    counts: Int[np.ndarray, " V"] | None = None
    ngrams: Ngrams | None = None

    @property
    def dim(self) -> int:
        return self.vectors.shape[1]

    @functools.cached_property
    def rows(self) -> dict[str, int]:
        return dict(zip(self.words, itertools.count()))

    @functools.cached_property
    def inverse_lengths(self) -> Float[np.ndarray, " V"]:
        with np.errstate(all="ignore"):
            lengths = np.sqrt(np.vecdot(self.vectors, self.vectors), dtype=np.float64)
        extreme = ~((lengths > 1e-15) & (lengths < 1e15))  # Only these need the slower way.
        lengths[extreme] = _lengths(self.vectors[extreme])
        if not np.isfinite(lengths).all():  # Read by memory map.
            raise JaxembError("The vectors hold NaN or infinity, so their file is damaged.")
        return np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)

    @functools.cached_property
    def frequencies(self) -> Float[np.ndarray, " V"]:
        """Each word's share of a text: as counted, or else by Zipf's law from its rank."""
        is_counted = self.counts is not None and self.counts.any()
        uses: Any = self.counts if is_counted else 1 / np.arange(2, 2 + len(self.words))
        return uses / uses.sum()

    def vocabulary(self) -> Vocabulary:
        counts = np.zeros(len(self.words), np.int64) if self.counts is None else self.counts
        return Vocabulary(self.text_tokenizer, self.words, counts)

    @property
    def text_tokenizer(self) -> Tokenizer:
        return self.tokenizer or get_tokenizer(LISTED)

    @functools.cached_property
    def term_tokenizer(self) -> Tokenizer:
        """It keeps a run's terms whole. `split` also finds listed words of any other form."""
        return self.text_tokenizer.knowing(self.rows)

    @functools.cached_property
    def split(self) -> Callable[[str], list[str]]:
        """Running text's words as they are written."""
        return keeping_listed(self.term_tokenizer, self.rows)

    @functools.cached_property
    def spells_with_case(self) -> bool:
        """A cased fastText model makes an unseen word's vector from its capitals too."""
        is_fasttext = self.ngrams and self.text_tokenizer.name == LISTED
        return bool(is_fasttext) and any(word != word.lower() for word in self.words)

    def find(self, word: str) -> int | None:
        """The row of `word` as it is written, or else as training would have written it."""
        row = self._row_of(word)
        if row is None and self.tokenizer and not self.spells_with_case:
            parts = word.split() if self.tokenizer.phrases else [word.strip()]
            return self._row_of(PHRASE_JOINT.join(map(self.tokenizer.normalize, parts)))
        return row

    def _row_of(self, word: str) -> int | None:
        """A few scans of a long list take less time than indexing it."""
        if "rows" in vars(self) or next(self._lookups) >= _SCANS:
            return self.rows.get(word)
        with contextlib.suppress(ValueError):
            return self.words.index(word)
        return None

    @functools.cached_property
    def _lookups(self) -> Iterator[int]:
        return itertools.count()

    def look_up(self, words: list[str]) -> tuple[Float[np.ndarray, "N D"], Bool[np.ndarray, " N"]]:
        """The words' vectors, by their n-grams if need be, and which have one. The rest are 0."""
        rows = np.array([-1 if (row := self.find(word)) is None else row for word in words], int)
        vectors, known = self.vectors[rows], rows >= 0
        vectors[others := np.flatnonzero(~known)] = 0
        if self.ngrams and len(others):
            others = others[[len(words[n]) <= LONGEST_WORD for n in others]]
            folds = self.tokenizer and not self.spells_with_case
            normalize = self.text_tokenizer.normalize if folds else str
            check_string("".join(unseen := [normalize(words[n]) for n in others]), "A word")
            vectors[others], known[others] = self.ngrams.spell(unseen)
        return vectors, known

    def row(self, word: str) -> int:
        """Like `find`, but an unknown word is an error that offers near spellings."""
        if not isinstance(word, str):
            raise TypeError(f"A word is a string, not {type(word).__name__}.")
        if (row := self.find(word)) is not None:
            return row
        raise UnknownWordError(self.about_unknown(word))

    def about_unknown(self, word: str) -> str:
        near = ", ".join(map(excerpt, self._near_spellings(word)))
        advice = f"Near spellings: {near}." if near else "No word is spelt much like it."
        return f"{excerpt(word)} is not among the {len(self.words):,} words. {advice}"

    def vector(self, word: str) -> Float[np.ndarray, " D"]:
        if self.ngrams and isinstance(word, str) and (found := self.look_up([word]))[1][0]:
            return found[0][0]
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

        # `IL6` may mean `il-6`, and `scikit` the start of `scikit-learn`.
        bare, openings = _MARKS.sub("", word.lower()), tuple(word.lower() + x for x in "-._")
        terms = [other for other in near if _MARKS.sub("", other) == bare]
        terms += [other for other in common if other.startswith(openings)][:2]
        return list(dict.fromkeys(recased + terms + sorted(near, key=closest_then_commonest)))[:5]


def unit(vectors: Float[np.ndarray, "*N D"]) -> Float[np.ndarray, "*N D"]:
    """Scales vectors to length 1. Zero vectors stay zero."""
    lengths = _lengths(vectors)[..., None]
    return (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float32)


def principal_plane(vectors: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N 2"]:
    """The first two principal components."""
    centred = vectors - vectors.mean(axis=0, dtype=np.float64)
    points = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
    return np.pad(points, ((0, 0), (0, 2 - points.shape[1])))


def folded_rows(words: Sequence[str]) -> dict[str, int]:
    """Each folded word's row. Of `Paris` and `paris`, the commoner one stands for both."""
    return {fold(words[row]): row for row in reversed(range(len(words)))}


def hash_ngrams(
    words: Sequence[str], shortest: int, longest: int
) -> tuple[Int[np.ndarray, " N"], UInt32[np.ndarray, " N"]]:
    """For each n-gram of each `<word>`, the word's index in `words` and fastText's hash.

    That is 32-bit FNV-1a of the UTF-8 bytes, each taken as a signed number.
    """
    spelt = [f"<{word}>".encode(errors="surrogateescape") for word in words]
    data = np.frombuffer(b"".join(spelt), np.int8)
    starts = np.flatnonzero(data >= -64)  # Not 10xxxxxx, which carries a character on.
    sizes, values = np.diff(starts, append=len(data)), data.astype(np.uint32)
    owners = np.cumsum([*map(len, spelt)]).searchsorted(starts, side="right")
    is_last = np.diff(owners, append=-1) != 0

    found = [(owners[:0], values[:0])]
    ends, hashes = np.arange(len(starts)), np.full(len(starts), _FNV_OFFSET)
    for length in range(1, longest + 1):  # Each n-gram grows by the character at its end.
        for byte in range(sizes.max(initial=0)):
            more = sizes[ends] > byte
            hashes[more] = (hashes[more] ^ values[starts[ends[more]] + byte]) * _FNV_PRIME
        goes_on = ~is_last[ends]
        if length >= shortest:
            # A bracket by itself is no n-gram.
            kept = goes_on & ~np.roll(is_last, 1) if length == 1 else np.ones(len(ends), bool)
            found.append((owners[ends[kept]], hashes[kept]))
        ends, hashes = ends[goes_on] + 1, hashes[goes_on]
    return np.concatenate([pair[0] for pair in found]), np.concatenate([pair[1] for pair in found])


def _lengths(vectors: Float[np.ndarray, "*N D"]) -> Float[np.ndarray, "*N"]:
    # The square of a small float32 can underflow.
    return np.asarray(np.sqrt(np.einsum("...d,...d->...", vectors, vectors, dtype=np.float64)))
