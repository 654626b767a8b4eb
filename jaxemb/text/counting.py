"""Gives tokens provisional ids as they first appear, and counts them, in one pass."""

import itertools
import logging
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxemb.batching import batches_by_size
from jaxemb.text.passages import Passage
from jaxemb.text.tokenizers import Tokenizer

LINE_END = -1
ID = np.dtype("<i4")  # As a file holds one.

_LINE_MARK = "\0"  # No source lets a NUL through, so it can stand for a line end.
_BATCH_CHARACTERS = 1 << 23
_MAX_CACHED_PIECES = 1 << 20
_MAX_CACHED_LENGTH = 24
_MAX_TYPES = 10_000_000

log = logging.getLogger(__name__)


class _Ids(dict[str, int]):
    """Hands a new id to each word that is looked up for the first time."""

    issued = 0

    def __missing__(self, word: str) -> int:
        self[word] = self.issued
        self.issued += 1
        return self.issued - 1


class _PieceCache(dict[str, bytes]):
    """The packed ids of each run of text between spaces, so that it is tokenised only once."""

    def __init__(self, encode: Callable[[str], bytes]) -> None:
        self._encode = encode

    def __missing__(self, piece: str) -> bytes:
        packed = self._encode(piece)
        if len(self) >= _MAX_CACHED_PIECES:
            self.clear()
        if len(piece) <= _MAX_CACHED_LENGTH:
            self[piece] = packed
        return packed


def _size(passage: Passage) -> int:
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
        self._cache = _PieceCache(self._encode_piece)

    def encode(self, passages: Iterable[Passage]) -> Iterator[Int[np.ndarray, " N"]]:
        """Yields provisional ids in batches, with LINE_END after each line."""
        for kind, run in itertools.groupby(passages, type):
            encode: Callable[..., Any] = self._encode_tokens if kind is list else self._encode_text
            for batch in batches_by_size(run, _size, _BATCH_CHARACTERS):
                yield self._count(encode(batch))

    def _encode_tokens(self, lines: list[list[str]]) -> Int[np.ndarray, " N"]:
        ids = array("i")
        for line in lines:
            ids.extend(map(self.ids.__getitem__, line))
            ids.append(LINE_END)
        return np.asarray(ids)

    def _encode_text(self, texts: list[str]) -> Int[np.ndarray, " N"]:
        """Arrow cuts the text at spaces and finds the distinct pieces. Python sees only those."""
        import pyarrow as pa  # It is slow to import, and only reading a corpus needs it.
        import pyarrow.compute as pc

        self.saw_raw_text = self.saw_raw_text or any(map(str.strip, texts))
        pool = pa.system_memory_pool()  # Arrow's own pool keeps its peak for the whole run.
        marked = [text.replace("\n", f" {_LINE_MARK} ").encode() for text in texts]
        strings = pa.array(marked, pa.large_string(), memory_pool=pool)
        pieces = pc.ascii_split_whitespace(strings, memory_pool=pool).values
        pieces = pc.dictionary_encode(pieces, memory_pool=pool)

        packed = list(map(self._cache.__getitem__, pieces.dictionary.to_pylist()))
        ids = pc.take(pa.array(packed, pa.large_binary()), pieces.indices, memory_pool=pool)
        _, offsets, data = ids.buffers()
        size = np.frombuffer(offsets, np.int64, len(ids) + 1)[-1]
        return np.frombuffer(data or b"", np.int32, size // 4)

    def _encode_piece(self, piece: str) -> bytes:
        if piece == _LINE_MARK:
            return array("i", [LINE_END]).tobytes()
        return array("i", map(self.ids.__getitem__, self._tokenizer(piece))).tobytes()

    def _count(self, ids: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
        is_word = ids != LINE_END
        if self.ids.issued > len(self.counts):
            self.counts = np.pad(self.counts, (0, 2 * self.ids.issued - len(self.counts)))
        np.add.at(self.counts, ids[is_word], 1)
        self.tokens += int(is_word.sum())
        self.lines += int((is_word[:-1] & ~is_word[1:]).sum())
        if len(self.ids) > _MAX_TYPES:
            self._forget_rare_words()
        return ids

    def _forget_rare_words(self) -> None:
        """Bounds memory as the C word2vec does. A forgotten word that returns starts afresh."""
        counts = self.counts[np.fromiter(self.ids.values(), np.int64)]
        floor = int(np.median(counts))
        log.warning(
            "The corpus has over %s distinct words. Those seen at most %d times so far are "
            "forgotten, so the counts of rare words are approximate.",
            f"{_MAX_TYPES:,}",
            floor,
        )
        for word in list(itertools.compress(self.ids, counts <= floor)):
            del self.ids[word]
        self._cache.clear()
