"""Bengio's network as a Flax module."""

from typing import Any, Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.models.nnlm.config import NNLMConfig
from jaxemb.nn.building import module_from
from jaxemb.nn.dropout import dropout
from jaxemb.nn.linear import product

_WORD_SCALE = 0.1
_MAX_WORD_LENGTH = 1.6  # Longer rows would start the logits far from the unigram model.


class NNLM(nn.Module, kw_only=True):
    """The neural language model of Bengio et al. (2003), `y = b + W x + U tanh(d + H x)`.

    x joins the context's rows of the table C. Dropout is off unless `apply` gets
    `deterministic=False` and `rngs={"dropout": key}`.

    Attributes:
        vocab_size: The number of words V.
        dim: The length of a word's vector.
        window: The number of context words N.
        hidden: The width of the tanh layer.
        direct: Whether there are direct connections W.
        tie: Whether U is C itself, after a linear map if `hidden` is not `dim`.
        dropout: The rate for x and the tanh layer.
        dtype: The type of the matrix products. The weights and results stay in float32.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> module = jaxemb.NNLM(vocab_size=1000, dim=32, window=3, hidden=32)
        >>> module.init(jax.random.key(0), jnp.array([[4, 8, 15]]))["params"]["words"].shape
        (1000, 32)
    """

    vocab_size: int
    dim: int = 256
    window: int = 4
    hidden: int = 256
    direct: bool = False
    tie: bool = True
    dropout: float = 0.0
    dtype: Any = jnp.float32

    @classmethod
    def from_config(cls, config: NNLMConfig, vocab_size: int) -> Self:
        """Makes the module that `train` would make.

        Args:
            config: An `NNLMConfig`.
            vocab_size: The number of words.

        Returns:
            The module.

        Example:
            >>> jaxemb.NNLM.from_config(jaxemb.NNLMConfig(dim=32), vocab_size=1000).dim
            32
        """
        return module_from(cls, config, vocab_size=vocab_size)

    def setup(self) -> None:
        def table(name: str, width: int, scale: float) -> Array:
            shape, scale = (self.vocab_size, width), min(scale, _MAX_WORD_LENGTH / width**0.5)
            return self.param(name, nn.initializers.normal(scale), shape, jnp.float32)

        self.words = table("words", self.dim, _WORD_SCALE)  # C
        self.layer = nn.Dense(self.hidden, dtype=self.dtype, name="layer")  # H and d
        self.projection = nn.Dense(self.dim, use_bias=False, dtype=self.dtype, name="projection")
        outputs = [self.words if self.tie else table("outputs", self.hidden, _WORD_SCALE)]  # U
        direct = [table("connections", self.window * self.dim, 0)] if self.direct else []  # W
        self.output_tables = outputs + direct
        self.bias = self.param("bias", nn.initializers.zeros, (self.vocab_size,), jnp.float32)

    def __call__(
        self, context: Int[Array | np.ndarray, "*B N"], *, deterministic: bool = True
    ) -> Float[Array, "*B V"]:
        """Predicts the next word.

        Args:
            context: The ids of the words before it [..., N].
            deterministic: Whether dropout is off.

        Returns:
            The logits [..., V].

        Example:
            >>> import jax, jax.numpy as jnp
            >>> module = jaxemb.NNLM(vocab_size=1000, dim=32, window=3, hidden=32)
            >>> context = jnp.array([[4, 8, 15]])
            >>> module.apply(module.init(jax.random.key(0), context), context).shape
            (1, 1000)
        """
        return self.logits(self.features(context, deterministic=deterministic))

    def logits(self, features: Float[Array, "*B F"]) -> Float[Array, "*B V"]:
        """:meta private:"""
        weights = jnp.concatenate(self.output_tables, axis=-1)
        logits = product("...f,vf->...v", features, weights, self.dtype)
        return logits + jnp.broadcast_to(self.bias, logits.shape)

    def features(
        self, context: Int[Array | np.ndarray, "*B N"], *, deterministic: bool = True
    ) -> Float[Array, "*B F"]:
        """What the softmax sees: the tanh layer, followed by x if there are direct connections.

        :meta private:
        """
        joined = jnp.take(self.words, context, axis=0).reshape(*context.shape[:-1], -1)
        joined = self._drop(joined.astype(self.dtype), deterministic)
        hidden = self._drop(jnp.tanh(self.layer(joined)), deterministic)
        if self.tie and self.hidden != self.dim:
            hidden = self.projection(hidden)
        return jnp.concatenate([hidden, joined], axis=-1) if self.direct else hidden

    def outputs(self, ids: Int[Array, " S"]) -> tuple[Float[Array, "S F"], Float[Array, " S"]]:
        """The softmax's weights and biases for some words only.

        :meta private:
        """
        rows = [jnp.take(table, ids, axis=0) for table in self.output_tables]
        return jnp.concatenate(rows, axis=-1).astype(self.dtype), jnp.take(self.bias, ids)

    def _drop(self, values: Array, deterministic: bool) -> Array:
        if deterministic or not self.dropout:
            return values
        return dropout(self.make_rng("dropout"), values, self.dropout)
