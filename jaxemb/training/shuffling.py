"""The order in which a run visits the items of a file. It depends on seed and step alone."""

import functools
import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

NOTHING = -1


def in_order(items: int, batch_size: int) -> Iterator[Int[np.ndarray, " batch"]]:
    """Every item once, in batches of one shape. NOTHING fills the last."""
    for first in range(0, items, batch_size):
        indices = np.arange(first, first + batch_size)
        yield np.where(indices < items, indices, NOTHING)


class Shuffle:
    """Visits every item once in each epoch, in a fresh order.

    An epoch deals spans of neighbouring items at random into chunks, and shuffles one chunk at a
    time. A file of any size is thus read in pieces, and only one chunk of it need be in memory.
    """

    def __init__(self, items: int, *, batch_size: int, seed: int, span: int, chunk: int) -> None:
        self._items, self._batch_size, self._seed = items, batch_size, seed
        self._span = span if items > chunk else 1
        self._spans = math.ceil(items / self._span)
        self._chunks = math.ceil(items / chunk)
        self._chunk_size = math.ceil(self._spans / self._chunks) * self._span
        self.steps_per_epoch = math.ceil(self._spans * self._span / batch_size)
        self._chunk = functools.lru_cache(maxsize=1)(self._make_chunk)
        self._order = functools.lru_cache(maxsize=1)(self._order_spans)

    def indices(self, steps: range, *, multiple: int = 1) -> Int[np.ndarray, "steps batch"]:
        """The items of consecutive steps within one epoch.

        NOTHING fills the epoch's last step, and pads each step to a `multiple` of items.
        """
        epoch, first = divmod(steps.start, self.steps_per_epoch)
        start, wanted = first * self._batch_size, len(steps) * self._batch_size
        size = self._chunk_size
        chunks = range(start // size, min(math.ceil((start + wanted) / size), self._chunks))
        parts = [
            self._chunk(epoch, index)[max(start - index * size, 0) : start + wanted - index * size]
            for index in chunks
        ]
        found = np.concatenate(parts)
        found = np.pad(found, (0, wanted - len(found)), constant_values=NOTHING)
        padding = ((0, 0), (0, -self._batch_size % multiple))
        return np.pad(found.reshape(len(steps), -1), padding, constant_values=NOTHING)

    def _order_spans(self, epoch: int) -> Int[np.ndarray, " spans"]:
        return np.random.default_rng([self._seed, 0, epoch]).permutation(self._spans)

    def _make_chunk(self, epoch: int, index: int) -> Int[np.ndarray, " N"]:
        each = self._chunk_size // self._span
        spans = self._order(epoch)[index * each : (index + 1) * each]
        items = (spans[:, None] * self._span + np.arange(self._span)).ravel()
        np.random.default_rng([self._seed, 1, epoch, index]).shuffle(items)
        return np.where(items < self._items, items, NOTHING)
