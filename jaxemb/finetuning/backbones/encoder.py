"""The small encoder that ELMo and static vectors feed, so that they can be compared."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxemb.finetuning.backbone import BAG, HEAD, RowKeys
from jaxemb.finetuning.probe import Probe
from jaxemb.finetuning.sequences import Rows
from jaxemb.nn.dropout import drop_each, fork
from jaxemb.nn.linear import Linear
from jaxemb.nn.lstm import LSTMWeights, Memory, Rule, both_ways
from jaxemb.trained import Params

# A word's segment adds up: 1 in a pair's second text, 2 if the other text has it too, and 4 times
# its shape.
SECOND, SHARED, SHAPE, SHAPES = 1, 2, 4, 4

_HIDDEN = -1e30


def _linear(inputs: Array, features: int, name: str) -> Array:
    return Linear(features, inputs.shape[-1] ** -0.5, name=name)(inputs)


class WordReader(nn.Module):
    """An LSTM in each direction over the words' vectors and segments.

    In a pair, each word first attends to the other text (Parikh et al. 2016).
    """

    dim: int
    paired: bool
    dropout: float
    dtype: Any
    mix: nn.Module | None

    @nn.compact
    def __call__(
        self, vectors: Float[Array, "R W ..."], rows: Rows, keys: RowKeys
    ) -> Float[Array, "R W both"]:
        vectors = self.mix(vectors) if self.mix else _scaled(vectors)
        words = _linear(drop_each(fork(keys, 0), vectors, self.dropout), self.dim, "words")
        table = self.param("segments", nn.initializers.normal(0.5), (SHAPE * SHAPES, self.dim))
        inputs = words + jnp.take(table, rows.segments, axis=0)
        if self.paired:
            aligned = _aligned(words, rows)
            both = jnp.concatenate([aligned, words * aligned], axis=-1)
            inputs += jax.nn.relu(_linear(both, self.dim, "compare"))

        def and_reversed(array: Any) -> Array:
            return jnp.stack([array, array[:, ::-1]])

        groups = and_reversed(rows.segment_ids)
        weights = [LSTMWeights(self.dim, self.dim, name=way)() for way in ("forward", "backward")]
        blank = jnp.zeros((2, len(inputs), self.dim))
        ahead, back = both_ways(
            Rule(0, 0, self.dtype),
            weights,
            and_reversed(inputs),
            groups != jnp.roll(groups, 1, axis=2),
            Memory(blank, blank),
        ).output
        return jnp.concatenate([ahead, back[:, ::-1]], axis=-1)


def _scaled(vectors: Array) -> Array:
    """To a mean square of 1, since files differ widely in scale. An unknown word stays zero."""
    squares = jnp.mean(vectors**2, axis=-1, keepdims=True)
    return jnp.where(squares > 0, vectors * jax.lax.rsqrt(jnp.where(squares > 0, squares, 1)), 0)


def _aligned(words: Float[Array, "R W D"], rows: Rows) -> Float[Array, "R W D"]:
    side = rows.segments % 2
    visible = (rows.segment_ids[:, :, None] == rows.segment_ids[:, None]) & (
        side[:, :, None] != side[:, None]
    )
    scores = jnp.einsum("rtd,rsd->rts", words, words) * words.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(visible, scores, _HIDDEN))
    return jnp.einsum("rts,rsd->rtd", weights, words)


class WordPooler(nn.Module):
    """A text is the maximum of its states, and a pair [u, v, |u - v|, uv] (Conneau et al. 2017)."""

    paired: bool

    @nn.compact
    def __call__(self, states: Float[Array, "R W D"], rows: Rows) -> Float[Array, "S D"]:
        width, sides = states.shape[-1], 1 + self.paired
        texts = (rows.segment_ids * sides + rows.segments % sides).ravel()
        count = (len(rows.starts) + 1) * sides
        tops = jax.ops.segment_max(states.reshape(-1, width), texts, count)[sides:]
        tops = jnp.where(jnp.isfinite(tops), tops, 0).reshape(-1, sides, width)
        if not self.paired:
            return tops[:, 0]
        u, v = tops[:, 0], tops[:, 1]
        features = jnp.concatenate([u, v, jnp.abs(u - v), u * v], axis=-1)
        return jax.nn.relu(_linear(features, width, "hidden"))


@dataclass(frozen=True)
class WordEncoder:
    reader: WordReader
    vector_shape: tuple[int, ...]
    pools: bool
    probed_labels: int = 0

    @property
    def width(self) -> int:
        return 2 * self.reader.dim

    def init(self, key: PRNGKeyArray) -> Params:
        ints, (first, second) = jnp.ones((1, 1), jnp.int32), jax.random.split(key)
        rows = Rows(None, ints, ints, ints, ints[0], ints[0])
        reader = self.reader.init(first, jnp.ones((1, 1, *self.vector_shape)), rows, None)
        params = {"reader": reader["params"]}
        if self.pools and self.reader.paired:
            pooler = WordPooler(paired=True).init(second, jnp.ones((1, 1, self.width)), rows)
            params["word_pooler"] = pooler["params"]
        if labels := self.probed_labels:
            width = self.vector_shape[-1]
            shapes = Probe._make([(width,), (width,), (labels, width), (labels,)])
            params[BAG] = {name: jnp.zeros(shape) for name, shape in shapes._asdict().items()}
        return params

    def read(self, params: Params, rows: Rows, keys: RowKeys) -> Array:
        return jnp.take(params["tokens"], rows.inputs, axis=0)

    def states(self, params: Params, read: Array, rows: Rows, keys: RowKeys) -> Any:
        return self.reader.apply({"params": params["reader"]}, read, rows, keys)

    def pooled(self, params: Params, states: Array, rows: Rows) -> Any:
        pooler = WordPooler(self.reader.paired)
        return pooler.apply({"params": params.get("word_pooler", {})}, states, rows)

    def features(self, read: Array, rows: Rows) -> Array:
        """As `embed` gives them: the mean over the known words, in ELMo's last layer."""
        words = read.reshape(rows.segment_ids.size, -1, read.shape[-1])[:, -1]
        sums, counts = (
            jax.ops.segment_sum(values, rows.segment_ids.ravel(), len(rows.starts) + 1)[1:]
            for values in (words, words.any(axis=1, keepdims=True).astype(words.dtype))
        )
        return sums / jnp.maximum(counts, 1)

    def squash(self, standardised: np.ndarray) -> np.ndarray:
        return standardised

    def with_probe(self, probe: Probe) -> Params:
        silent = np.zeros((len(probe.bias), self.width), np.float32)
        return {BAG: probe._asdict(), HEAD: {"weights": silent, "bias": 0 * probe.bias}}
