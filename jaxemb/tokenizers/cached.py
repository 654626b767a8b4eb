"""Token ids for many texts. What stands between two spaces is tokenised only once."""

import array
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jaxtyping import Int

_MOST_BYTES, _BYTES_OF_AN_ENTRY = 1 << 25, 150
_BLOCK = 1 << 16

IdsOf = Callable[[list[str]], Iterable[Sequence[int]]]
Ragged = tuple[Int[np.ndarray, " N"], Int[np.ndarray, " texts"]]  # All the ids, and each's number.


class CachedIds:
    """`ids_of` must make no token across a space."""

    def __init__(self, ids_of: IdsOf) -> None:
        self._ids_of, self._bytes = ids_of, 0
        self._known: dict[str, bytes] = {}

    def __call__(self, texts: Sequence[str]) -> Ragged:
        if max(map(len, texts), default=0) <= _BLOCK:
            return _ragged(self._packed(texts))
        # A long text's pieces are never all held at once.
        each = ([self._packed([block])[0] for block in _blocks(text)] for text in texts)
        return _ragged(list(map(b"".join, each)))

    def _packed(self, texts: Sequence[str]) -> list[bytes]:
        if self._bytes > _MOST_BYTES:
            self._known, self._bytes = {}, 0
        known, found, waiting = self._known, [], {}
        look_up = known.__getitem__
        for text in texts:
            try:
                found.append(b"".join(map(look_up, pieces := text.split(" "))))
            except KeyError:
                waiting[len(found)] = pieces
                found.append(b"")
        if new := list({*itertools.chain.from_iterable(waiting.values())}.difference(known)):
            known.update(zip(new, map(_pack, self._ids_of(new)), strict=True))
            self._bytes += _BYTES_OF_AN_ENTRY * len(new) + 4 * sum(map(len, new))
        for number, pieces in waiting.items():
            found[number] = b"".join(map(look_up, pieces))
        return found


def ragged(each: Iterable[Sequence[int]]) -> Ragged:
    return _ragged(list(map(_pack, each)))


def _pack(ids: Sequence[int]) -> bytes:
    return array.array("i", ids).tobytes()


def _ragged(packed: list[bytes]) -> Ragged:
    return np.frombuffer(b"".join(packed), np.int32), np.fromiter(map(len, packed), np.int64) // 4


def _blocks(text: str) -> Iterable[str]:
    start = 0
    while (stop := text.find(" ", start + _BLOCK)) >= 0:
        yield text[start:stop]
        start = stop + 1
    yield text[start:]
