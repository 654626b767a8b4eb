"""Tokenises each distinct run of text between spaces only once.

Arrow cuts the text and finds the distinct pieces, outside Python's lock. Python sees only those.
"""

import collections
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.files import arrow

_LINE_MARK = "\0"  # No source lets a NUL through, so it can stand for a line end.
_MAX_PIECES, _MAX_CHARACTERS = 1 << 20, 1 << 24


class Cut(NamedTuple):
    """Some text's distinct pieces, and Arrow's array of which of them stands at each place."""

    distinct: list[str]
    order: Any
    has_text: bool


def cut_at_spaces(texts: list[str]) -> Cut:
    import pyarrow.compute as pc

    data = " ".join(texts).encode().replace(b"\n", f" {_LINE_MARK} ".encode())
    pieces = pc.ascii_split_whitespace(arrow.strings([data]), memory_pool=arrow.pool()).values
    found = pc.dictionary_encode(pieces, memory_pool=arrow.pool())
    bounds, letters = arrow.contents(found.dictionary)
    distinct = np.insert(letters, bounds[1:-1], ord(" ")).tobytes().decode().split(" ")
    return Cut(distinct, found.indices, any(map(str.strip, texts)))


class PieceTable:
    """The ids of the pieces so far, end to end. `encode` puts `end` after those of each piece."""

    def __init__(self, encode: Callable[[list[str]], Int[np.ndarray, " N"]], end: int) -> None:
        self._encode, self._end = encode, end
        self.clear()

    def clear(self) -> None:
        self._numbers = collections.defaultdict(itertools.count(1).__next__, {_LINE_MARK: 0})
        self._ids, self._bounds = np.array([self._end], np.int32), np.array([0, 1], np.int64)
        self._characters = 0

    def ids_of(self, cut: Cut) -> Int[np.ndarray, " N"]:
        """With `end` for each line end."""
        import pyarrow as pa
        import pyarrow.compute as pc

        if len(self._numbers) > _MAX_PIECES or self._characters > _MAX_CHARACTERS:
            self.clear()
        pieces, known = cut.distinct, len(self._numbers)
        numbers = np.fromiter(map(self._numbers.__getitem__, pieces), np.int64, len(pieces))
        self._add(list(itertools.compress(pieces, (numbers >= known).tolist())))

        # Arrow copies runs of bytes faster than it does lists of numbers.
        ids = arrow.array(pa.large_binary(), len(self._numbers), 4 * self._bounds, self._ids)
        for order in (arrow.array(pa.int64(), len(numbers), numbers), cut.order):
            ids = pc.take(ids, order, memory_pool=arrow.pool())
        return arrow.contents(ids)[1].view(np.int32)

    def _add(self, pieces: list[str]) -> None:
        ids = self._encode(pieces)
        ends = np.flatnonzero(ids == self._end)
        self._bounds = np.append(self._bounds, len(self._ids) + ends - np.arange(len(ends)))
        self._ids = np.append(self._ids, np.delete(ids, ends))
        self._characters += sum(map(len, pieces))
