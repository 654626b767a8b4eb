"""Cuts the corpus into shuffled blocks of tokens. A step's blocks depend on seed and step alone.

An epoch deals short spans of the corpus at random into chunks that fit in memory. Each chunk is
subsampled, cut into blocks and shuffled, and lasts a fixed number of steps.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jaxemb.models.word2vec.config import Word2VecConfig
from jaxemb.models.word2vec.sampling import Noise, keep_probabilities
from jaxemb.text.corpus import Corpus
from jaxemb.text.counting import LINE_END

PADDING = -1

_SPAN = 2048
_SPANS_IN_CHUNK = 1024


class Blocks(NamedTuple):
    """Runs of T consecutive tokens, each with K noise words that the whole run shares.

    Two tokens are context for each other only if their `lines` are equal and not PADDING.
    `radii` are the windows that CBOW draws for its tokens. For skip-gram, R is 0.
    """

    tokens: Int[Array | np.ndarray, "*B T"]
    lines: Int[Array | np.ndarray, "*B T"]
    noise: Int[Array | np.ndarray, "*B K"]
    radii: Int[Array | np.ndarray, "*B R"]


def block_length(window: int) -> int:
    """Pairs across a block's edge are lost. At three windows a block, that is about 15%."""
    return max(16, 8 * math.ceil(3 * window / 8))


class BlockFeed:
    """The batches of a run. The number of devices changes nothing in them but the padding."""

    def __init__(self, corpus: Corpus, config: Word2VecConfig, *, devices: int = 1) -> None:
        counts = corpus.vocabulary.counts
        keep = keep_probabilities(counts, config.sample or 0)
        length = block_length(config.window)
        self._corpus, self._config, self._length = corpus, config, length
        # UNKNOWN and LINE_END, being -2 and -1, look up the two zeros at the end.
        self._keep = np.append(keep, [0, 0]).astype(np.float32)
        self._noise = Noise.from_counts(counts)
        self._spans = math.ceil(corpus.summary.ids / _SPAN)
        self._chunks = math.ceil(self._spans / _SPANS_IN_CHUNK)
        self._chunk = functools.lru_cache(maxsize=1)(self._make_chunk)

        # Shapes are fixed before the draw, so leave room for a chunk that keeps more than most.
        kept = float(keep @ counts) / self._chunks
        room = kept * (1.01 if self._chunks > 1 else 1) + 3 * math.sqrt(kept) + 2 * length
        self._blocks_per_step = math.ceil((config.batch_size or 1) / length)
        self._empty_blocks = -self._blocks_per_step % devices
        self.batch_size = self._blocks_per_step * length
        self._steps_per_chunk = math.ceil(room / self.batch_size)
        self.steps_per_epoch = self._chunks * self._steps_per_chunk

    def batches(self, steps: range) -> Blocks:
        """The blocks of some consecutive steps, with axes [step, block, ...]."""
        parts = []
        size = self._steps_per_chunk
        for chunk in range(steps.start // size, (steps.stop - 1) // size + 1):
            wanted = slice(max(steps.start - chunk * size, 0), steps.stop - chunk * size)
            parts.append([field[wanted] for field in self._chunk(chunk)])
        blocks = Blocks(*map(np.concatenate, zip(*parts, strict=True)))
        if not self._empty_blocks:
            return blocks
        edges = ((0, 0), (0, self._empty_blocks), (0, 0))
        lines = np.pad(blocks.lines, edges, constant_values=PADDING)
        return Blocks(*(np.pad(field, edges) for field in blocks))._replace(lines=lines)

    def _make_chunk(self, chunk: int) -> Blocks:
        epoch, index = divmod(chunk, self._chunks)
        order = np.random.default_rng([self._config.seed, 0, epoch]).permutation(self._spans)
        rng = np.random.default_rng([self._config.seed, 1, chunk])
        tokens, lines = self._subsample(rng, np.sort(order[index :: self._chunks]))

        shape = (self._steps_per_chunk, self._blocks_per_step)
        # A fresh offset moves the blocks' edges, so that no pair is lost in every epoch.
        offset = int(rng.integers(self._length))
        count = max(math.prod(shape), math.ceil((offset + len(tokens)) / self._length))
        shuffle = rng.permutation(count)[: math.prod(shape)].reshape(shape)

        def cut(values: np.ndarray, filler: int) -> np.ndarray:
            edges = (offset, count * self._length - offset - len(values))
            return np.pad(values, edges, constant_values=filler).reshape(count, -1)[shuffle]

        config = self._config
        noise_words = 0 if config.hierarchical_softmax else max(self._length, config.negative)
        noise = self._noise.draw(rng, (*shape, noise_words))
        windows = self._length if config.mode == "cbow" else 0
        radii = rng.integers(1, config.window + 1, (*shape, windows), np.int16)
        return Blocks(cut(tokens, 0), cut(lines, PADDING), noise, radii)

    def _subsample(
        self, rng: np.random.Generator, spans: Int[np.ndarray, " S"]
    ) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
        """The kept tokens and their line numbers. Windows reach across the tokens dropped."""
        ids = self._corpus.spans(spans * _SPAN, _SPAN)
        starts_line = ids == LINE_END
        starts_line[1:, 0] |= np.diff(spans) > 1
        kept = np.flatnonzero(rng.random(ids.shape, np.float32) < self._keep.take(ids))
        return ids.take(kept), starts_line.cumsum(dtype=np.int32).take(kept)
