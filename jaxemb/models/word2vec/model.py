"""word2vec as a Flax module."""

import math
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxemb.nn.building import module_from


class Word2Vec(nn.Module, kw_only=True):
    """Two tables: `inputs`, which are the word vectors, and `outputs`, which predict words.

    Under hierarchical softmax, `outputs` holds the tree's V - 1 inner nodes and a spare row.
    """

    vocab_size: int
    dim: int = 100

    @classmethod
    def from_config(cls, config: Any, vocab_size: int) -> Self:
        """The module that `train` makes of these settings."""
        return module_from(cls, config, vocab_size=vocab_size)

    def setup(self) -> None:
        shape = (self.vocab_size, self.dim)
        self.inputs = self.param("inputs", _small_uniform, shape)
        self.outputs = self.param("outputs", nn.initializers.zeros, shape, jnp.float32)

    def __call__(self, ids: Int[ArrayLike, "*B"]) -> Float[Array, "*B D"]:
        """The words' vectors."""
        return jnp.take(self.inputs, ids, axis=0)


def _small_uniform(key: PRNGKeyArray, shape: tuple[int, int]) -> Float[Array, "V D"]:
    """Uniform on ±0.5 / sqrt(D), where the C tool has ±0.5 / D.

    Vectors that start near zero must first grow, and devices that train apart each repeat that
    growth instead of sharing it.
    """
    return (jax.random.uniform(key, shape, jnp.float32) - 0.5) / math.sqrt(shape[1])
