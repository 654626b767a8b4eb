"""Cuts the corpus into shuffled blocks of tokens. A step's blocks depend on seed and step alone.

An epoch deals short spans of the corpus at random into chunks that fit in memory, equally many for
each stream. Each chunk is subsampled, cut into blocks and shuffled, and lasts a fixed number of
steps.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxemb.data.corpus import LINE_END, Corpus
from jaxemb.distributed.parallel import Hardware
from jaxemb.models.word2vec.config import ResolvedWord2Vec
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.training.streams import side_by_side

PADDING = -1
_SPAN, _SHORTEST_SPAN = 2048, 128
_IDS_IN_MEMORY = 1 << 21  # Between the streams, unless that is too few for each:
_STEPS_OF_IDS_IN_A_CHUNK, _MOST_IDS_IN_A_CHUNK = 64, 1 << 24  # its last step is part padding.
_SPANS_IN_A_SMALL_CHUNK = 256  # Enough that chunks come out alike.


class Blocks(NamedTuple):
    """Runs of T consecutive tokens, each with K noise words that the whole run shares.

    Two tokens are context for each other only if their `lines` are equal and not PADDING.
    `radii` are the windows that CBOW draws for its tokens. For skip-gram, R is 0.
    """

    tokens: Int[Array | np.ndarray, "*B T"]
    lines: Int[Array | np.ndarray, "*B T"]
    noise: Int[Array | np.ndarray, "*B K"]
    radii: Int[Array | np.ndarray, "*B R"]


BLANK = Blocks._make([0, PADDING, 0, 0])


def block_length(window: int) -> int:
    """Pairs across a block's edge are lost. At three windows a block, that is about 15%."""
    return max(16, 8 * math.ceil(3 * window / 8))


def keep_probabilities(counts: Int[np.ndarray, " V"], sample: float) -> Float[np.ndarray, " V"]:
    """min(1, sqrt(t/f) + t/f) for a word of frequency f, or 1 if the threshold t is 0.

    This is the C tool's rule. The paper (Mikolov et al. 2013b, eq. 5) has only the first term.
    """
    if sample == 0:
        return np.ones(len(counts))
    ratio = sample * counts.sum() / np.maximum(counts, 1)
    return np.minimum(1, np.sqrt(ratio) + ratio)


def kept_counts(vocabulary: Vocabulary, sample: float) -> Float[np.ndarray, " V"]:
    """How often each word is expected in an epoch."""
    return keep_probabilities(vocabulary.counts, sample) * vocabulary.new_counts


class Noise(NamedTuple):
    """Draws words in proportion to count^exponent in constant time, by Walker's alias method."""

    own_share: Float[np.ndarray, " V"]
    alias: Int[np.ndarray, " V"]

    @classmethod
    def from_counts(cls, counts: Int[np.ndarray, " V"], exponent: float = 0.75) -> "Noise":
        """A word that was never counted, as from the file that --init names, is never drawn."""
        weights = np.where(counts > 0, np.maximum(counts, 1.0) ** exponent, 0)
        shares = (weights * len(counts) / weights.sum()).tolist()
        alias = list(range(len(counts)))
        light = [word for word in alias if shares[word] < 1]
        heavy = [word for word in alias if shares[word] >= 1]
        while light and heavy:
            word, donor = light.pop(), heavy[-1]
            alias[word] = donor
            shares[donor] -= 1 - shares[word]
            if shares[donor] < 1:
                light.append(heavy.pop())
        return cls(np.array(shares, np.float32), np.array(alias, np.int32))

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Int[np.ndarray, "..."]:
        slots = rng.integers(len(self.alias), size=shape, dtype=np.int32)
        stays = rng.random(shape, np.float32) < self.own_share.take(slots)
        return np.where(stays, slots, self.alias.take(slots))

    def draw_on_device(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Int[Array, "..."]:
        slot_key, coin_key = jax.random.split(key)
        slots = jax.random.randint(slot_key, shape, 0, len(self.alias), jnp.int32)
        stays = jax.random.uniform(coin_key, shape) < jnp.asarray(self.own_share)[slots]
        return jnp.where(stays, slots, jnp.asarray(self.alias)[slots])


class BlockFeed:
    """A host's batches. The devices change nothing in the whole of them but the padding."""

    def __init__(self, corpus: Corpus, config: ResolvedWord2Vec, hardware: Hardware) -> None:
        counts, ids = corpus.vocabulary.counts, corpus.summary.ids
        keep = keep_probabilities(counts, config.sample)
        length, streams = block_length(config.window), config.streams
        self._corpus, self._config, self._hardware = corpus, config, hardware
        self._length, self._streams = length, streams
        # UNKNOWN and LINE_END, being -2 and -1, look up the two zeros at the end.
        self.keep = np.append(keep, [0, 0]).astype(np.float32)
        self.noise = Noise.from_counts(counts, config.ns_exponent)
        # The batch size is rounded up to whole blocks.
        self.blocks_per_step = math.ceil(config.batch_size / length / streams)
        self.batch_size = self.blocks_per_step * length * streams
        noise_words = 0 if config.hierarchical_softmax else max(length, config.negative)
        widths = (length, length, noise_words, length if config.mode == "cbow" else 0)
        # Those of one stream's step.
        self.shapes: Any = Blocks._make((self.blocks_per_step, width) for width in widths)

        wanted = max(_IDS_IN_MEMORY, _STEPS_OF_IDS_IN_A_CHUNK * self.batch_size) // streams
        self._chunks = streams * math.ceil(ids / streams / min(wanted, _MOST_IDS_IN_A_CHUNK))
        even = max(ids // self._chunks // _SPANS_IN_A_SMALL_CHUNK, _SHORTEST_SPAN)
        self._span = min(even, _SPAN) if self._chunks > 1 else _SPAN
        self._spans = math.ceil(ids / self._span)
        self._latest: dict[int, tuple[int, Blocks]] = {}  # Each stream's chunk, with its turn.
        self._order = functools.lru_cache(maxsize=1)(self._order_spans)

        # Shapes are fixed before the draw, so leave room for a chunk that keeps more than most.
        kept = float(keep @ corpus.vocabulary.new_counts) / self._chunks
        fullest = 1.01 * math.ceil(self._spans / self._chunks) * self._chunks / self._spans
        room = kept * (fullest if self._chunks > 1 else 1) + 3 * math.sqrt(kept) + 2 * length
        self._steps_per_chunk = math.ceil(room * streams / self.batch_size)
        self.steps_per_epoch = self._chunks // streams * self._steps_per_chunk

    def batches(self, steps: range) -> Blocks:
        """The blocks of some consecutive steps, with axes [step, block, ...]."""
        parts, size = [], self._steps_per_chunk
        for turn in range(steps.start // size, (steps.stop - 1) // size + 1):
            wanted = slice(max(steps.start - turn * size, 0), steps.stop - turn * size)
            parts.append(self._within_a_chunk(turn, wanted))
        return Blocks(*map(np.concatenate, zip(*parts, strict=True)))

    def _within_a_chunk(self, turn: int, steps: slice) -> Blocks:
        def read(stream: int) -> Blocks:
            if self._latest.get(stream, (None,))[0] != turn:
                self._latest[stream] = turn, self._make_chunk(turn * self._streams + stream)
            return Blocks(*(field[steps] for field in self._latest[stream][1]))

        sizes = {"streams": self._streams, "width": self.blocks_per_step}
        return side_by_side(read, self._hardware, blank=BLANK, **sizes)

    def _order_spans(self, epoch: int) -> Int[np.ndarray, " spans"]:
        return np.random.default_rng([self._config.seed, 0, epoch]).permutation(self._spans)

    def _make_chunk(self, chunk: int) -> Blocks:
        epoch, index = divmod(chunk, self._chunks)
        rng = np.random.default_rng([self._config.seed, 1, chunk])
        tokens, lines = self._subsample(rng, np.sort(self._order(epoch)[index :: self._chunks]))

        shape = (self._steps_per_chunk, self.blocks_per_step)
        # A fresh offset moves the blocks' edges, so that no pair is lost in every epoch.
        offset = int(rng.integers(self._length))
        count = max(math.prod(shape), math.ceil((offset + len(tokens)) / self._length))
        shuffle = rng.permutation(count)[: math.prod(shape)].reshape(shape)

        def cut(values: np.ndarray, filler: int) -> np.ndarray:
            edges = (offset, count * self._length - offset - len(values))
            return np.pad(values, edges, constant_values=filler).reshape(count, -1)[shuffle]

        noise = self.noise.draw(rng, (shape[0], *self.shapes.noise))
        radii = rng.integers(1, self._config.window + 1, (shape[0], *self.shapes.radii), np.int16)
        return Blocks(cut(tokens, 0), cut(lines, PADDING), noise, radii)

    def _subsample(
        self, rng: np.random.Generator, spans: Int[np.ndarray, " S"]
    ) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
        """The kept tokens and their line numbers. Windows reach across the tokens dropped."""
        ids = self._corpus.ids.spans(spans * self._span, self._span)
        starts_line = ids == LINE_END
        starts_line[1:, 0] |= np.diff(spans) > 1
        kept = np.flatnonzero(rng.random(ids.shape, np.float32) < self.keep.take(ids))
        return ids.take(kept), starts_line.cumsum(dtype=np.int32).take(kept)
