"""GloVe as a Flax module."""

from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxemb.models.glove.objective import glove_loss
from jaxemb.nn.building import module_from


class Parts(NamedTuple):
    """w, b, w~ and b~. They share a row, so that one read from memory fetches all four."""

    word: Any
    word_bias: Any
    context: Any
    context_bias: Any

    @classmethod
    def of(cls, rows: Any) -> "Parts":
        dim = rows.shape[-1] // 2 - 1
        return cls(rows[..., :dim], rows[..., dim], rows[..., dim + 1 : -1], rows[..., -1])

    def loss(self, other: "Parts", count: Array, *, x_max: float, alpha: float) -> Array:
        """`glove_loss` with these as the words and `other` as their contexts."""
        pair = (self.word, other.context, self.word_bias, other.context_bias)
        return glove_loss(*pair, count, x_max=x_max, alpha=alpha)


class GloVe(nn.Module, kw_only=True):
    """One table, `rows`, of shape [V, 2 (D + 1)]. A word's row is w, b, w~ and b~ in turn."""

    vocab_size: int
    dim: int = 100
    x_max: float = 100.0
    alpha: float = 0.75
    output: str = "sum"

    @classmethod
    def from_config(cls, config: Any, vocab_size: int) -> Self:
        """The module that `train` makes of these settings."""
        return module_from(cls, config, vocab_size=vocab_size)

    def setup(self) -> None:
        def uniform(key: PRNGKeyArray, shape: tuple[int, int]) -> Array:
            return (jax.random.uniform(key, shape, jnp.float32) - 0.5) / self.dim

        self.rows = self.param("rows", uniform, (self.vocab_size, 2 * (self.dim + 1)))

    def __call__(self, ids: Int[ArrayLike, "*B"]) -> Float[Array, "*B D"]:
        """w + w~ for some words, or with `output="word"` w alone."""
        parts = self.parts(ids)
        return parts.word + parts.context if self.output == "sum" else parts.word

    def parts(self, ids: Int[ArrayLike, "*B"]) -> Parts:
        return Parts.of(jnp.take(self.rows, ids, axis=0))

    def loss(
        self, words: Int[Array, "*B"], contexts: Int[Array, "*B"], counts: Float[Array, "*B"]
    ) -> Float[Array, "*B"]:
        """Each pair's loss. Its gradient is as large as the table, which training avoids."""
        others = self.parts(contexts)
        return self.parts(words).loss(others, counts, x_max=self.x_max, alpha=self.alpha)
