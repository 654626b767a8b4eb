"""Cuts the corpus into shuffled blocks of tokens. A step's blocks depend on seed and step alone.

An epoch deals short spans of the corpus at random into chunks that fit in memory. Each chunk is
subsampled, cut into blocks and shuffled, and lasts a fixed number of steps.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jaxemb.models.word2vec.sampling import Noise, keep_probabilities
from jaxemb.text.corpus import Corpus
from jaxemb.text.counting import LINE_END

PADDING = -1

_SPAN = 2048
_SPANS_IN_CHUNK = 1024


class Blocks(NamedTuple):
    """Runs of T consecutive tokens, each with K noise words that the whole run shares.

    Two tokens are context for each other only if their `lines` are equal and not PADDING.
    """

    tokens: Int[Array | np.ndarray, "*B T"]
    lines: Int[Array | np.ndarray, "*B T"]
    noise: Int[Array | np.ndarray, "*B K"]


def block_length(window: int) -> int:
    """Pairs across a block's edge are lost. At three windows a block, that is about 15%."""
    return max(16, 8 * math.ceil(3 * window / 8))


class BlockFeed:
    """The batches of a run."""

    def __init__(
        self, corpus: Corpus, *, batch_size: int, length: int, noise: int, sample: float, seed: int
    ) -> None:
        counts = corpus.vocabulary.counts
        keep = keep_probabilities(counts, sample)
        self._corpus, self._length, self._noise_words, self._seed = corpus, length, noise, seed
        # UNKNOWN and LINE_END, being -2 and -1, look up the two zeros at the end.
        self._keep = np.append(keep, [0, 0]).astype(np.float32)
        self._noise = Noise.from_counts(counts)
        self._spans = math.ceil(corpus.summary.ids / _SPAN)
        self._chunks = math.ceil(self._spans / _SPANS_IN_CHUNK)
        self._chunk = functools.lru_cache(maxsize=1)(self._make_chunk)

        # Shapes are fixed before the draw, so leave room for a chunk that keeps more than most.
        kept = float(keep @ counts) / self._chunks
        room = kept * (1.01 if self._chunks > 1 else 1) + 3 * math.sqrt(kept) + 2 * length
        self.blocks_per_step = math.ceil(batch_size / length)
        self._steps_per_chunk = math.ceil(room / (self.blocks_per_step * length))
        self.steps_per_epoch = self._chunks * self._steps_per_chunk

    def batches(self, steps: range) -> Blocks:
        """The blocks of some consecutive steps, with axes [step, block, ...]."""
        parts = []
        size = self._steps_per_chunk
        for chunk in range(steps.start // size, (steps.stop - 1) // size + 1):
            wanted = slice(max(steps.start - chunk * size, 0), steps.stop - chunk * size)
            parts.append([field[wanted] for field in self._chunk(chunk)])
        return Blocks(*map(np.concatenate, zip(*parts, strict=True)))

    def _make_chunk(self, chunk: int) -> Blocks:
        epoch, index = divmod(chunk, self._chunks)
        order = np.random.default_rng([self._seed, 0, epoch]).permutation(self._spans)
        rng = np.random.default_rng([self._seed, 1, chunk])
        tokens, lines = self._subsample(rng, np.sort(order[index :: self._chunks]))

        shape = (self._steps_per_chunk, self.blocks_per_step)
        # A fresh offset moves the blocks' edges, so that no pair is lost in every epoch.
        offset = int(rng.integers(self._length))
        count = max(math.prod(shape), math.ceil((offset + len(tokens)) / self._length))
        shuffle = rng.permutation(count)[: math.prod(shape)].reshape(shape)

        def cut(values: np.ndarray, filler: int) -> np.ndarray:
            edges = (offset, count * self._length - offset - len(values))
            return np.pad(values, edges, constant_values=filler).reshape(count, -1)[shuffle]

        noise = self._noise.draw(rng, (*shape, self._noise_words))
        return Blocks(cut(tokens, 0), cut(lines, PADDING), noise)

    def _subsample(
        self, rng: np.random.Generator, spans: Int[np.ndarray, " S"]
    ) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
        """The kept tokens and their line numbers. Windows reach across the tokens dropped."""
        ids = self._corpus.spans(spans * _SPAN, _SPAN)
        starts_line = ids == LINE_END
        starts_line[1:, 0] |= np.diff(spans) > 1
        kept = np.flatnonzero(rng.random(ids.shape, np.float32) < self._keep.take(ids))
        return ids.take(kept), starts_line.cumsum(dtype=np.int32).take(kept)
