"""word2vec as a Flax module."""

import math
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxemb.nn.building import module_from


class Word2Vec(nn.Module, kw_only=True):
    """word2vec's two tables [V, D]. `inputs` has the word vectors, and `outputs` predicts words.

    Under hierarchical softmax, `outputs` holds the tree's V - 1 inner nodes and a spare row.

    Attributes:
        vocab_size: The number of words V.
        dim: The length D of a vector.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> module = jaxemb.Word2Vec(vocab_size=1000, dim=32)
        >>> module.init(jax.random.key(0), jnp.array([4, 8, 15]))["params"]["outputs"].shape
        (1000, 32)
    """

    vocab_size: int
    dim: int = 100

    @classmethod
    def from_config(cls, config: Any, vocab_size: int) -> Self:
        """Makes the module that `train` would make.

        Args:
            config: A `Word2VecConfig`.
            vocab_size: The number of words.

        Returns:
            The module.

        Example:
            >>> jaxemb.Word2Vec.from_config(jaxemb.Word2VecConfig(dim=32), vocab_size=1000).dim
            32
        """
        return module_from(cls, config, vocab_size=vocab_size)

    def setup(self) -> None:
        shape = (self.vocab_size, self.dim)
        self.inputs = self.param("inputs", _small_uniform, shape)
        self.outputs = self.param("outputs", nn.initializers.zeros, shape, jnp.float32)

    def __call__(self, ids: Int[ArrayLike, "*B"]) -> Float[Array, "*B D"]:
        """Looks up the vectors of words.

        Args:
            ids: The words' ids, in any shape.

        Returns:
            Their rows of `inputs` [..., D].

        Example:
            >>> import jax, jax.numpy as jnp
            >>> module, ids = jaxemb.Word2Vec(vocab_size=1000, dim=32), jnp.array([4, 8, 15])
            >>> module.apply(module.init(jax.random.key(0), ids), ids).shape
            (3, 32)
        """
        return jnp.take(self.inputs, ids, axis=0)


def _small_uniform(key: PRNGKeyArray, shape: tuple[int, int]) -> Float[Array, "V D"]:
    """Uniform on ±0.5 / sqrt(D), where the C tool has ±0.5 / D.

    Vectors that start near zero must first grow, and devices that train apart each repeat that
    growth instead of sharing it.
    """
    return (jax.random.uniform(key, shape, jnp.float32) - 0.5) / math.sqrt(shape[1])
