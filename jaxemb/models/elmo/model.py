"""ELMo as a Flax module."""

from collections.abc import Sequence
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray

from jaxemb.models.elmo.config import ELMoConfig, Filters
from jaxemb.models.elmo.encoder import ENDS, CharacterEncoder, spell
from jaxemb.nn.building import module_from
from jaxemb.nn.dropout import drop_each, fork, module_keys
from jaxemb.nn.linear import project
from jaxemb.nn.lstm import LSTMWeights, Memory, Rule, both_ways

DIRECTIONS = ("forward", "backward")

Memories = list[Memory]  # One for each layer, with axes [direction, row, ...].
_Ids = Array | np.ndarray
Layers = Float[Array, "B T L dim"]

_WORD_SCALE = 0.5


class Softmax(nn.Module):
    vocab_size: int
    width: int
    dtype: Any

    def setup(self) -> None:
        first = nn.initializers.normal(0.5 / self.width**0.5)
        self.weights = self.param("weights", first, (self.vocab_size, self.width), jnp.float32)
        self.bias = self.param("bias", nn.initializers.zeros, (self.vocab_size,), jnp.float32)

    def __call__(self, features: Float[Array, "*B D"]) -> Float[Array, "*B V"]:
        logits = project(features, self.weights, self.dtype, jnp.float32)
        return logits + jnp.broadcast_to(self.bias, logits.shape)

    def rows(self, ids: Int[Array, " S"]) -> tuple[Float[Array, "S D"], Float[Array, " S"]]:
        return jnp.take(self.weights, ids, axis=0).astype(self.dtype), jnp.take(self.bias, ids)


class ELMo(nn.Module, kw_only=True):
    """A stack of LSTMs in each direction (Peters et al. 2018, section 3.1), at the paper's size.

    The stacks share the encoder and the softmax, and neither sees the other. A word is its spelling
    or, with `encoder="words"`, its id. Only `logits` and that encoder need `vocab_size`.
    """

    vocab_size: int = 0
    dim: int = 1024
    cells: int = 4096
    layers: int = 2
    skip: bool = True
    cell_clip: float = 3.0
    projection_clip: float = 3.0
    encoder: str = "characters"
    word_length: int = 50
    char_dim: int = 16
    filters: Filters = ((1, 32), (2, 32), (3, 64), (4, 128), (5, 256), (6, 512), (7, 1024))
    activation: str = "relu"
    highways: int = 2
    dropout: float = 0.0
    dtype: Any = jnp.float32

    @classmethod
    def from_config(cls, config: ELMoConfig, vocab_size: int = 0) -> Self:
        """The module that `train` makes of these settings."""
        return module_from(cls, config, vocab_size=vocab_size, filters=config.filter_shapes)

    def setup(self) -> None:
        width = self.dim // 2
        shape = (self.char_dim, self.filters, self.activation, self.highways, self.dtype)
        first = nn.initializers.normal(_WORD_SCALE)
        self.tokens = (
            nn.Embed(self.vocab_size + 2, width, embedding_init=first)
            if self.encoder == "words"
            else CharacterEncoder(width, *shape)
        )
        self.lstms = [
            [LSTMWeights(width, self.cells, name=f"{way}_{layer}") for way in DIRECTIONS]
            for layer in range(self.layers)
        ]
        self.softmax = Softmax(self.vocab_size, width, self.dtype)

    def __call__(
        self, words: Int[_Ids, "B T ..."], lengths: Int[_Ids, " B"], *, deterministic: bool = True
    ) -> Layers:
        """The 2L + 1 representations as L + 1 layers, which are zero past each row's length.

        Layer 0 is the encoder's vector twice. The others are forward and backward side by side.
        """
        return self.carry_on(words, lengths, None, deterministic=deterministic)[0]

    def carry_on(
        self,
        words: Int[_Ids, "B T ..."],
        lengths: Int[_Ids, " B"],
        memories: Memories | None,
        *,
        deterministic: bool = True,
    ) -> tuple[Layers, Memories]:
        """Like a call, but from the memories that the batch before left, and with its own."""
        (batch, length), last = words.shape[:2], jnp.asarray(lengths)[:, None]
        vectors = self.encode(words.reshape(-1, *words.shape[2:])).reshape(batch, length, -1)
        ends = jnp.broadcast_to(self.encode(self.ends()), (batch, 2, self.dim // 2))
        with_ends, steps = jnp.concatenate([vectors, ends], axis=1), jnp.arange(length + 2)[None]

        def framed(positions: Array, opening: int) -> Array:
            positions = jnp.where(steps > last, length + 1 - opening, positions)
            return _take(with_ends, jnp.where(steps == 0, length + opening, positions))

        inputs = jnp.stack([framed(steps - 1, 0), framed(last - steps, 1)])
        keys = module_keys(self, batch, deterministic)
        outputs, memories = self.read(inputs, jnp.zeros(inputs.shape[:3], bool), memories, keys)
        positions = steps[:, :length]
        layers = [
            jnp.concatenate([ahead[:, 1:-1], _take(back, last - positions)], axis=-1)
            for ahead, back in outputs
        ]
        kept = jax.tree.map(lambda part: part[:, jnp.arange(batch), last[:, 0] + 1], memories)
        return jnp.where((positions < last)[..., None, None], jnp.stack(layers, axis=2), 0), kept

    def encode(self, words: Int[_Ids, "N ..."]) -> Float[Array, "N D"]:
        """Each word's vector, without context."""
        return self.tokens(jnp.asarray(words))

    def read(
        self,
        inputs: Float[Array, "2 B T D"],
        resets: Bool[Array, "2 B T"],
        memories: Memories | None = None,
        keys: Key[Array, " B"] | None = None,
    ) -> tuple[list[Float[Array, "2 B T D"]], Memories]:
        """Runs each direction over its own inputs, which are in the order that it reads them.

        Gives the inputs and each layer's outputs, and the memories after every step.
        """
        rule = Rule(self.cell_clip, self.projection_clip, self.dtype)
        outputs, kept = [inputs], []
        for layer, start in enumerate(memories or self.blank_memories(inputs.shape[1])):
            below = self._drop(keys, layer, outputs[-1])
            weights = [lstm() for lstm in self.lstms[layer]]
            after = both_ways(rule, weights, below, resets, start)
            outputs.append(after.output + below if self.skip and layer else after.output)
            kept.append(after)
        return [*outputs[:-1], self._drop(keys, self.layers, outputs[-1])], kept

    def logits(self, features: Float[Array, "*B D"]) -> Float[Array, "*B V"]:
        """Of the word that a direction reads next, from its half of the last layer."""
        return self.softmax(features)

    def softmax_rows(self, ids: Int[Array, " S"]) -> tuple[Float[Array, "S D"], Float[Array, " S"]]:
        return self.softmax.rows(ids)

    @nn.nowrap
    def spell(self, sentences: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray]:
        """The `words` and `lengths` of a call."""
        if any(isinstance(words, str) for words in sentences):
            raise TypeError("A sentence is a list of words, not a string.")
        lengths = np.array([len(words) for words in sentences], np.int32)
        longest = int(lengths.max(initial=1))
        padded = [word for words in sentences for word in [*words, *[""] * (longest - len(words))]]
        spellings = spell(padded, self.word_length)
        return spellings.reshape(len(sentences), longest, self.word_length), lengths

    @nn.nowrap
    def ends(self) -> Int[np.ndarray, "2 ..."]:
        """The words that stand before and after a sentence."""
        if self.encoder == "words":
            return self.vocab_size + np.arange(2, dtype=np.int32)
        return spell(list(ENDS), self.word_length)

    @nn.nowrap
    def blank_memories(self, rows: int) -> Memories:
        sizes = (self.cells, self.dim // 2)
        return [Memory(*(jnp.zeros((2, rows, size), jnp.float32) for size in sizes))] * self.layers

    @nn.nowrap
    def initial_params(self, key: PRNGKeyArray) -> dict[str, Any]:
        """With the softmax, which `init` alone does not reach."""

        def touch_all(module: ELMo) -> Any:
            lstms = [lstm() for layer in module.lstms for lstm in layer]
            return lstms, module.logits(module.encode(module.ends()))

        return dict(self.init(key, method=touch_all)["params"])

    @nn.nowrap
    def _drop(self, keys: Array | None, layer: int, values: Array) -> Array:
        return drop_each(fork(keys, layer), values.swapaxes(0, 1), self.dropout).swapaxes(0, 1)


def _take(rows: Float[Array, "B T D"], positions: Int[Array, "B S"]) -> Float[Array, "B S D"]:
    return jnp.take_along_axis(rows, positions[..., None], axis=1, mode="clip")


class ScalarMix(nn.Module, kw_only=True):
    """gamma * sum over j of softmax(weights)[j] * h_j (Peters et al. 2018, eq. 1).

    It starts as the mean of the layers. With `normalize`, each h_j is first standardised by itself,
    so that no result depends on the rest of the batch.
    """

    normalize: bool = False

    @nn.compact
    def __call__(self, layers: Float[ArrayLike, "*B L D"]) -> Float[Array, "*B D"]:
        layers = jnp.asarray(layers)
        weights = self.param("weights", nn.initializers.zeros, layers.shape[-2:-1], jnp.float32)
        gamma = self.param("gamma", nn.initializers.ones, (), jnp.float32)
        if self.normalize:
            layers = jax.nn.standardize(layers, variance=layers.var(axis=-1, keepdims=True))
        return gamma * jnp.einsum("l,...ld->...d", jax.nn.softmax(weights), layers)
