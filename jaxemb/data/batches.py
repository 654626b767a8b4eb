"""A run's batches. They depend on the seed and the step alone, so resuming needs no other state."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxemb.data.corpus import Corpus
from jaxemb.distributed.parallel import Hardware
from jaxemb.errors import JaxembError

NOTHING = -1

_NO_EPOCHS = 2**31 - 1
_NEIGHBOURS = 1024  # Windows that overlap are read together, and then shuffled.


@dataclass(frozen=True)
class Batches:
    """The batches of a run, as a function of the step. `windows` and `Batches.of` make one.

    Attributes:
        read: From a range of steps within one epoch to their batches [step, example, ...].
        steps_per_epoch: How many steps see each example once.
        tokens_per_step: What the reported speed is worked out from.
        size: The number of examples if each host reads them all, and None if only its own share.
        steps_alike: How many steps from a given one on have its shapes, if those vary.
        digest: Tells the data from other data, when a run is resumed.

    Example:
        >>> batches = jaxemb.data.windows(jaxemb.data.prepare("corpus.txt"), length=5, batch_size=8)
        >>> batches.read(range(3)).shape
        (3, 8, 5)
    """

    read: Callable[[range], Any]
    steps_per_epoch: int
    tokens_per_step: float
    size: int | None = None
    steps_alike: Callable[[int], int] | None = None
    digest: str = ""

    def __call__(self, step: int) -> Any:
        """Reads one batch.

        Args:
            step: Its step, from 0.

        Returns:
            NumPy arrays whose first axis is the examples.

        Example:
            >>> corpus = jaxemb.data.prepare("corpus.txt")
            >>> jaxemb.data.windows(corpus, length=5, batch_size=8)(7).shape
            (8, 5)
        """
        return jax.tree.map(lambda array: array[0], self.read(range(step, step + 1)))

    @classmethod
    def of(cls, batch_at: Callable[[int], Any]) -> "Batches":
        """Makes batches from a function of the step, which gives every host the whole batch.

        Args:
            batch_at: From a step to an array [B, ...], or a tuple or dict of them, always in the
                same shapes. It must depend on the step alone, so seed any randomness with it.

        Returns:
            The `Batches`.

        Example:
            >>> import numpy as np
            >>> jaxemb.data.Batches.of(lambda step: np.random.default_rng(step).random((8, 3))).size
            8
        """

        def read(steps: range) -> Any:
            found = [jax.tree.map(np.asarray, batch_at(step)) for step in steps]
            for step, batch in zip(steps, found, strict=True):
                if (now := jax.tree.map(np.shape, batch)) != shapes:
                    raise JaxembError(
                        f"Every batch needs the shapes of the first, {shapes}, and that of step "
                        f"{step:,} has {now}. Pad it, and leave the padding out of the loss."
                    )
            return jax.tree.map(lambda *arrays: np.stack(arrays), *found)

        first = jax.tree.map(np.asarray, batch_at(0))
        shapes, arrays = jax.tree.map(np.shape, first), jax.tree.leaves(first)
        if len(sizes := {array.shape[:1] for array in arrays}) != 1 or sizes & {(), (0,)}:
            raise JaxembError(
                f"A batch's arrays need first axes of equal length, and have {shapes}."
            )
        return cls(read, _NO_EPOCHS, max(array.size for array in arrays), len(arrays[0]))

    def check_divides(self, devices: int) -> None:
        """:meta private:"""
        if self.size and self.size % devices:
            raise JaxembError(
                f"A batch of {self.size:,} examples does not divide over {devices} devices. "
                "Make the batch size a multiple of that."
            )

    def map(self, function: Callable[[Any], Any]) -> "Batches":
        """Transforms every batch as it is read.

        Args:
            function: It takes the batches of several steps at once, as [step, example, ...].

        Returns:
            New `Batches`.

        Example:
            >>> corpus = jaxemb.data.prepare("corpus.txt")
            >>> batches = jaxemb.data.windows(corpus, length=5, batch_size=8)
            >>> contexts, targets = batches.map(lambda ids: (ids[..., :-1], ids[..., -1]))(0)
            >>> contexts.shape, targets.shape
            ((8, 4), (8,))
        """
        return dataclasses.replace(self, read=lambda steps: function(self.read(steps)))


class Shuffle:
    """Visits every item once in each epoch, in a fresh order.

    An epoch deals spans of neighbouring items at random into chunks, and shuffles one chunk at a
    time. A file of any size is thus read in parts, and only one chunk of it need be in memory.
    """

    def __init__(
        self, items: int, *, batch_size: int, seed: int, span: int = 1, chunk: int = 1 << 22
    ) -> None:
        self.items, self._batch_size, self.seed = items, batch_size, seed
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

    def shift(self, steps: range, stride: int) -> int:
        """For windows so far apart, which each epoch cuts in other places."""
        epoch = steps.start // self.steps_per_epoch
        return int(np.random.default_rng([self.seed, 2, epoch]).integers(stride))

    def _order_spans(self, epoch: int) -> Int[np.ndarray, " spans"]:
        return np.random.default_rng([self.seed, 0, epoch]).permutation(self._spans)

    def _make_chunk(self, epoch: int, index: int) -> Int[np.ndarray, " N"]:
        each = self._chunk_size // self._span
        spans = self._order(epoch)[index * each : (index + 1) * each]
        items = (spans[:, None] * self._span + np.arange(self._span)).ravel()
        np.random.default_rng([self.seed, 1, epoch, index]).shuffle(items)
        return np.where(items < self.items, items, NOTHING)


class Windows(NamedTuple):
    """Runs of consecutive ids. A row that is not `real` is padding."""

    tokens: Int[Any, "*B T"]
    real: Bool[Any, "*B"]


def windows(
    corpus: Corpus, *, length: int, batch_size: int, seed: int = 0, stride: int = 1
) -> Batches:
    """Cuts a corpus into shuffled windows of token ids.

    The corpus is one stream, with `</s>` after each line and `<unk>` for a rare word.

    Args:
        corpus: From `prepare`.
        length: The tokens in a window.
        batch_size: The windows in a batch. Windows drawn at random fill an epoch's last batch.
        seed: That of the shuffling.
        stride: An epoch has a window for every so many tokens.

    Returns:
        `Batches`, in which `batches(step)` is an int32 array [batch_size, length].

    Example:
        >>> corpus = jaxemb.data.prepare("corpus.txt")
        >>> batches = jaxemb.data.windows(corpus, length=5, batch_size=32)
        >>> batches(0).shape
        (32, 5)
    """
    for name, value in {"length": length, "batch_size": batch_size, "stride": stride}.items():
        if not isinstance(value, numbers.Integral) or value < 1:
            advice = " Give the config's setting a default." * (value is None)
            raise JaxembError(f"{name} must be a whole number from 1, not {value!r}.{advice}")
    if length > corpus.summary.ids:
        raise JaxembError(f"The corpus has {corpus.summary.ids:,} ids, fewer than length={length}.")
    shuffle = _shuffle(corpus, batch_size, seed, stride)

    def read(steps: range) -> Int[np.ndarray, "S B T"]:
        draws = (np.random.default_rng([seed, 3, step]) for step in steps)
        spare = np.stack([rng.integers(shuffle.items, size=batch_size) for rng in draws])
        indices = np.where((own := shuffle.indices(steps)) == NOTHING, spare, own)
        starts = shuffle.shift(steps, stride) + indices * stride
        return corpus.as_tokens(corpus.on_ring(starts, length)).astype(np.int32)

    digest = f"{corpus.summary.digest} {len(corpus.vocabulary)}"
    each = corpus.summary.ids / shuffle.steps_per_epoch
    return Batches(read, shuffle.steps_per_epoch, each, batch_size, digest=digest)


def padded_windows(
    corpus: Corpus,
    hardware: Hardware,
    *,
    length: int,
    batch_size: int,
    seed: int,
    stride: int = 1,
    offset: int = 0,
    accumulate: int = 1,
) -> Batches:
    """Cuts a corpus as `windows` does, but pads, so that an epoch has each window exactly once.

    Each host reads only its own share. `corpus`, `length`, `batch_size`, `seed` and `stride` are as
    for `windows`.

    Args:
        hardware: What a `ModelSpec`'s `job` is given. Batches are padded to divide over its
            devices.
        offset: How many tokens later each window starts.
        accumulate: The micro-batches of gradient accumulation, over which a batch divides too.

    Returns:
        `Batches` of `Windows` tuples. Their `tokens` [B, length] are stored ids, for
        `Corpus.as_tokens`, and `real` [B] is False for padding.

    Example:
        >>> from jaxemb.distributed.parallel import Hardware
        >>> corpus, hardware = jaxemb.data.prepare("corpus.txt"), Hardware("cpu", devices=4)
        >>> batch = jaxemb.data.padded_windows(corpus, hardware, length=5, batch_size=6, seed=0)(0)
        >>> batch.tokens.shape, int(batch.real.sum())
        ((8, 5), 6)
    """
    shuffle = _shuffle(corpus, batch_size, seed, stride)

    def read(steps: range) -> Windows:
        indices = hardware.own(shuffle.indices(steps, multiple=hardware.devices * accumulate))
        starts = offset + shuffle.shift(steps, stride) + indices * stride
        return Windows(corpus.on_ring(starts, length), indices != NOTHING)

    return Batches(read, shuffle.steps_per_epoch, corpus.summary.ids / shuffle.steps_per_epoch)


def ordered_windows(
    corpus: Corpus, *, length: int, batch_size: int, stride: int = 1
) -> Iterator[Windows]:
    """Those of one epoch of `windows`, each once and in order. Padding fills the last batch."""
    for indices in in_order(corpus.summary.ids // stride, batch_size):
        ids = corpus.on_ring((indices + 1) * stride - length, length)
        yield Windows(corpus.as_tokens(ids).astype(np.int32), indices != NOTHING)


def _shuffle(corpus: Corpus, batch_size: int, seed: int, stride: int) -> Shuffle:
    count, span = math.ceil(corpus.summary.ids / stride), _NEIGHBOURS if stride == 1 else 1
    return Shuffle(count, batch_size=batch_size, seed=seed, span=span)


def in_order(items: int, batch_size: int) -> Iterator[Int[np.ndarray, " batch"]]:
    """Every item once, in batches of one shape. NOTHING fills the last."""
    for first in range(0, items, batch_size):
        indices = np.arange(first, first + batch_size)
        yield np.where(indices < items, indices, NOTHING)
