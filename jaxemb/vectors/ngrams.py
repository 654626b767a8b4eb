"""Vectors of character n-grams, which give one to any word (Bojanowski et al. 2017)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

LONGEST_NGRAM = 64

_FNV_OFFSET, _FNV_PRIME = np.uint32(2166136261), np.uint32(16777619)
_WORDS_AT_ONCE = 1 << 16


def hash_ngrams(
    words: Sequence[str], shortest: int, longest: int
) -> tuple[Int[np.ndarray, " N"], UInt32[np.ndarray, " N"]]:
    """For each n-gram of each `<word>`, the word's place in `words` and fastText's hash.

    That is 32-bit FNV-1a of the UTF-8 bytes, each taken as a signed number.
    """
    spelt = [f"<{word}>".encode(errors="surrogateescape") for word in words]
    data = np.frombuffer(b"".join(spelt), np.int8)
    starts = np.flatnonzero(data >= -64)  # Not 10xxxxxx, which carries a character on.
    sizes, values = np.diff(starts, append=len(data)), data.astype(np.uint32)
    owners = np.cumsum([*map(len, spelt)]).searchsorted(starts, side="right")
    is_last = np.diff(owners, append=-1) != 0

    found = [(owners[:0], values[:0])]
    places, hashes = np.arange(len(starts)), np.full(len(starts), _FNV_OFFSET)
    for length in range(1, longest + 1):  # Each n-gram grows by the character at its place.
        for byte in range(sizes.max(initial=0)):
            more = sizes[places] > byte
            hashes[more] = (hashes[more] ^ values[starts[places[more]] + byte]) * _FNV_PRIME
        goes_on = ~is_last[places]
        if length >= shortest:
            # A bracket by itself is no n-gram.
            kept = goes_on & ~np.roll(is_last, 1) if length == 1 else np.ones(len(places), bool)
            found.append((owners[places[kept]], hashes[kept]))
        places, hashes = places[goes_on] + 1, hashes[goes_on]
    return np.concatenate([pair[0] for pair in found]), np.concatenate([pair[1] for pair in found])


@dataclass(frozen=True, eq=False)
class Ngrams:
    """The n-gram whose hash is `keys[i]` has `vectors[rows[i]]`, and any other has none.

    Without `keys`, as in fastText, an n-gram's row is its hash modulo the number of rows.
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
        places = self.keys.searchsorted(hashes).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == hashes, self.rows[places], -1)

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
