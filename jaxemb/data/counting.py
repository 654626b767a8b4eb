"""Gives tokens provisional ids as they first appear, and counts them, in one pass."""

import collections
import itertools
import logging
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.batching import batches_by_size, map_ahead
from jaxemb.data.passages import Passage
from jaxemb.io import arrow
from jaxemb.tokenizers.words import PIECE_END, Tokenizer

LINE_END = -1
ID = np.dtype("<i4")  # As a file holds one.

_BATCH_CHARACTERS = 1 << 23
MAX_TYPES = 10_000_000

log = logging.getLogger(__name__)


class Cut(NamedTuple):
    """Some text's distinct pieces, and Arrow's array of which of them stands at each place."""

    distinct: list[str]
    order: Any
    has_text: bool


class _Ids(dict[str, int]):
    """Hands a new id to each word that is looked up for the first time."""

    issued = 0

    def __missing__(self, word: str) -> int:
        self[word] = self.issued
        self.issued += 1
        return self.issued - 1


def size_of(passage: Passage) -> int:
    """Roughly its bytes. A Python object costs memory of its own, however short it is."""
    return 8 + len(passage) * (8 if isinstance(passage, list) else 1)


class TokenCounter:
    """Encodes passages. Afterwards `counts[ids[word]]` is how often `word` occurred."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.ids = _Ids()
        self.counts = np.zeros(0, np.int64)
        self.tokens = 0
        self.lines = 0
        self.saw_raw_text = False
        self._tokenizer = tokenizer
        self._pieces = PieceTable(self._encode_pieces, LINE_END)

    def encode(self, passages: Iterable[Passage]) -> Iterator[Int[np.ndarray, " N"]]:
        """Yields provisional ids in batches, with LINE_END after each line."""
        for kind, run in itertools.groupby(passages, type):
            batches: Iterator[Any] = batches_by_size(run, size_of, _BATCH_CHARACTERS)
            if kind is list:
                yield from map(self._count, map(self._encode_tokens, batches))
            else:
                cuts = map_ahead(cut_at_spaces, batches)
                yield from map(self._count, map(self._encode_text, cuts))

    def add(self, words: list[str], counts: Int[np.ndarray, " V"]) -> Int[np.ndarray, " V"]:
        """Takes in what was counted elsewhere, and gives these words' ids."""
        ids = np.fromiter(map(self.ids.__getitem__, words), ID, len(words))
        self._grow()
        self.counts[ids] += counts
        return ids

    def _grow(self) -> None:
        if self.ids.issued + 1 >= len(self.counts):
            self.counts = np.pad(self.counts, (0, 2 * self.ids.issued + 2 - len(self.counts)))

    def _encode_tokens(self, lines: list[list[str]]) -> Int[np.ndarray, " N"]:
        ids = array("i")
        for line in lines:
            ids.extend(map(self.ids.__getitem__, line))
            ids.append(LINE_END)
        return np.asarray(ids)

    def _encode_text(self, cut: Cut) -> Int[np.ndarray, " N"]:
        self.saw_raw_text = self.saw_raw_text or cut.has_text
        return self._pieces.ids_of(cut)

    def _encode_pieces(self, pieces: list[str]) -> Int[np.ndarray, " N"]:
        """LINE_END follows the ids of each."""
        tokens = self._tokenizer.each(pieces)
        self.ids[PIECE_END] = LINE_END
        ids = np.fromiter(map(self.ids.__getitem__, tokens), np.int32, len(tokens))
        del self.ids[PIECE_END]
        return ids

    def _count(self, ids: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
        is_word = ids != LINE_END
        self._grow()
        np.add.at(self.counts, ids, 1)
        self.counts[LINE_END] = 0  # The line ends fell on the spare count at the end.
        self.tokens += int(np.count_nonzero(is_word))
        self.lines += int(np.count_nonzero(is_word[:-1] & ~is_word[1:]))
        if len(self.ids) > MAX_TYPES:
            self._forget_rare_words()
        return ids

    def _forget_rare_words(self) -> None:
        """Bounds memory as the C word2vec does. A forgotten word that returns starts afresh."""
        counts = self.counts[np.fromiter(self.ids.values(), np.int64)]
        floor = int(np.median(counts))
        log.warning(
            "The corpus has over %s distinct words. Those seen at most %d times so far are "
            "forgotten, so the counts of rare words are approximate.",
            f"{MAX_TYPES:,}",
            floor,
        )
        for word in list(itertools.compress(self.ids, counts <= floor)):
            del self.ids[word]
        self._pieces.clear()


# Arrow cuts the text and finds the distinct pieces, outside Python's lock. Python sees only those.


_LINE_MARK = "\0"  # No source lets a NUL through, so it can stand for a line end.
_MAX_PIECES, _MAX_CHARACTERS = 1 << 20, 1 << 24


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
