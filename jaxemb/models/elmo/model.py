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

    The stacks share the encoder and the softmax, and neither sees the other. Dropout is off unless
    `apply` gets `deterministic=False` and `rngs={"dropout": key}`.

    Attributes:
        vocab_size: The number of words V. Only `logits` and the encoder "words" need it.
        dim: The width D of a layer, of which each direction has half.
        cells: The size of each LSTM's cell, before its projection.
        layers: The number of LSTMs L in each stack.
        skip: Whether each LSTM above the first has a residual connection.
        cell_clip: The bound on a cell's values, or 0 for none.
        projection_clip: The bound on an LSTM's outputs, or 0 for none.
        encoder: "characters" to read a word's spelling, or "words" to look up its id.
        word_length: The length of a spelling, in bytes with its two marks.
        char_dim: The length of a byte's vector.
        filters: The character CNN, as pairs of a width and a number of filters.
        activation: That of the CNN.
        highways: The number of highway layers after it.
        dropout: The rate for each LSTM's input and the last one's output.
        dtype: The type of the matrix products, for mixed precision.

    Example:
        >>> module = jaxemb.ELMo(dim=16, cells=8, layers=1, filters=((2, 8),), highways=0)
        >>> words, lengths = module.spell([["the", "river", "bank"], ["hello"]])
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
        """Makes the module that `train` would make.

        Args:
            config: An `ELMoConfig`.
            vocab_size: The number of words.

        Returns:
            The module.

        Example:
            >>> jaxemb.ELMo.from_config(jaxemb.ELMoConfig(dim=16), vocab_size=1000).dim
            16
        """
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
        """Gives each word's vector at every layer.

        Args:
            words: Spellings [B, T, word_length] from `spell`, or ids [B, T] for the encoder
                "words".
            lengths: The number of words in each row [B].
            deterministic: Whether dropout is off.

        Returns:
            The layers [B, T, L + 1, D], which are zero past each row's length. Layer 0 is the
            encoder's vector twice, and the others are forward and backward side by side.

        Example:
            >>> import jax
            >>> module = jaxemb.ELMo(dim=16, cells=8, layers=1, filters=((2, 8),), highways=0)
            >>> words, lengths = module.spell([["the", "river", "bank"], ["hello"]])
            >>> layers, _ = jax.jit(module.init_with_output)(jax.random.key(0), words, lengths)
            >>> layers.shape
            (2, 3, 2, 16)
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
        """Reads a batch from the LSTM states that the one before left, as AllenNLP's ELMo does.

        `words`, `lengths` and `deterministic` are as for a call.

        Args:
            memories: What the call before returned, or None to start from zero.

        Returns:
            The layers [B, T, L + 1, D], and the new memories, one for each LSTM layer.

        Example:
            >>> import functools, jax
            >>> module = jaxemb.ELMo(dim=16, cells=8, layers=1, filters=((2, 8),), highways=0)
            >>> words, lengths = module.spell([["the", "river", "bank"], ["hello"]])
            >>> variables = {"params": jax.eval_shape(module.initial_params, jax.random.key(0))}
            >>> carry_on = functools.partial(module.apply, method="carry_on")
            >>> layers, memories = jax.eval_shape(carry_on, variables, words, lengths, None)
            >>> layers.shape, len(memories)
            ((2, 3, 2, 16), 1)
        """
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
        """Each word's vector, without context.

        :meta private:
        """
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

        :meta private:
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
        """Predicts the word that a direction reads next.

        Args:
            features: That direction's half of the last layer [..., D / 2].

        Returns:
            The logits [..., V].

        Example:
            >>> import jax, jax.numpy as jnp
            >>> module, forward = jaxemb.ELMo(vocab_size=1000, dim=64), jnp.ones((1, 32))
            >>> module.init_with_output(jax.random.key(0), forward, method="logits")[0].shape
            (1, 1000)
        """
        return self.softmax(features)

    def softmax_rows(self, ids: Int[Array, " S"]) -> tuple[Float[Array, "S D"], Float[Array, " S"]]:
        """:meta private:"""
        return self.softmax.rows(ids)

    @nn.nowrap
    def spell(self, sentences: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray]:
        """Turns sentences into the arguments of a call.

        Args:
            sentences: B lists of words.

        Returns:
            The spellings [B, T, word_length], padded to the longest sentence, and the lengths [B].

        Example:
            >>> words, lengths = jaxemb.ELMo().spell([["the", "river", "bank"], ["hello"]])
            >>> words.shape, lengths.tolist()
            ((2, 3, 50), [3, 1])
        """
        if any(isinstance(words, str) for words in sentences):
            raise TypeError("A sentence is a list of words, not a string.")
        lengths = np.array([len(words) for words in sentences], np.int32)
        longest = int(lengths.max(initial=1))
        padded = [word for words in sentences for word in [*words, *[""] * (longest - len(words))]]
        spellings = spell(padded, self.word_length)
        return spellings.reshape(len(sentences), longest, self.word_length), lengths

    @nn.nowrap
    def ends(self) -> Int[np.ndarray, "2 ..."]:
        """The words that stand before and after a sentence.

        :meta private:
        """
        if self.encoder == "words":
            return self.vocab_size + np.arange(2, dtype=np.int32)
        return spell(list(ENDS), self.word_length)

    @nn.nowrap
    def blank_memories(self, rows: int) -> Memories:
        """:meta private:"""
        sizes = (self.cells, self.dim // 2)
        return [Memory(*(jnp.zeros((2, rows, size), jnp.float32) for size in sizes))] * self.layers

    @nn.nowrap
    def initial_params(self, key: PRNGKeyArray) -> dict[str, Any]:
        """Draws untrained parameters, with the softmax, which `init` alone does not reach.

        Args:
            key: A random key.

        Returns:
            The dict that `apply` takes as "params".

        Example:
            >>> import jax
            >>> module = jaxemb.ELMo(vocab_size=1000, dim=16, cells=8, filters=((2, 8),))
            >>> jax.eval_shape(module.initial_params, jax.random.key(0))["softmax"]["weights"].shape
            (1000, 8)
        """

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
    """A learnt mix of layers, `gamma * sum(softmax(weights)[j] * h[j])` (Peters et al., eq. 1).

    It starts as the mean of the layers.

    Attributes:
        normalize: Whether each layer's vector is first standardised by itself, so that no result
            depends on the rest of the batch.

    Example:
        >>> import flax.linen as nn, jax, jax.numpy as jnp
        >>> tagger = nn.Sequential([jaxemb.ScalarMix(), nn.Dense(5)])
        >>> layers = jnp.ones((2, 3, 2, 16))  # As ELMo gives them.
        >>> logits, variables = jax.jit(tagger.init_with_output)(jax.random.key(0), layers)
        >>> logits.shape
        (2, 3, 5)
    """

    normalize: bool = False

    @nn.compact
    def __call__(self, layers: Float[ArrayLike, "*B L D"]) -> Float[Array, "*B D"]:
        """Mixes the layers.

        Args:
            layers: An array [..., L, D].

        Returns:
            Their weighted sum [..., D].

        Example:
            >>> import jax, jax.numpy as jnp
            >>> layers = jnp.array([[1.0, 2.0], [3.0, 6.0]])
            >>> jaxemb.ScalarMix().init_with_output(jax.random.key(0), layers)[0].tolist()
            [2.0, 4.0]
        """
        layers = jnp.asarray(layers)
        weights = self.param("weights", nn.initializers.zeros, layers.shape[-2:-1], jnp.float32)
        gamma = self.param("gamma", nn.initializers.ones, (), jnp.float32)
        if self.normalize:
            layers = jax.nn.standardize(layers, variance=layers.var(axis=-1, keepdims=True))
        return gamma * jnp.einsum("l,...ld->...d", jax.nn.softmax(weights), layers)
