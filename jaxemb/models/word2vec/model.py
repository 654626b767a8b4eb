"""word2vec as a Flax module."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxemb.models.word2vec.data import Blocks
from jaxemb.models.word2vec.huffman import Paths
from jaxemb.models.word2vec.objective import block_terms, predictions, word2vec_loss


class Word2Vec(nn.Module):
    """Two tables: `inputs`, which are the word vectors, and `outputs`, which predict words.

    Under hierarchical softmax, `outputs` holds the tree's V - 1 inner nodes and a spare row.
    """

    vocab_size: int
    dim: int = 100
    window: int = 5
    negative: int = 5
    mode: str = "skipgram"

    def setup(self) -> None:
        shape = (self.vocab_size, self.dim)
        self.inputs = self.param("inputs", _small_uniform, shape)
        self.outputs = self.param("outputs", nn.initializers.zeros, shape, jnp.float32)

    def __call__(self, ids: Int[Array, "*B"]) -> Float[Array, "*B D"]:
        """The words' vectors."""
        return jnp.take(self.inputs, ids, axis=0)

    def loss(
        self, blocks: Blocks, paths: Paths | None = None
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The summed loss of a batch of blocks, and the number of predictions in it.

        Its gradient is as large as the tables. Training takes the same loss on gathered rows.
        """
        terms_of = functools.partial(
            block_terms, paths=paths, window=self.window, negative=self.negative, mode=self.mode
        )
        output_ids, terms = jax.vmap(terms_of)(blocks)
        inputs, outputs = (
            self(jnp.asarray(blocks.tokens)),
            jnp.take(self.outputs, output_ids, axis=0),
        )
        losses = jax.vmap(functools.partial(word2vec_loss, mode=self.mode))(inputs, outputs, terms)
        return losses.sum(), jax.vmap(functools.partial(predictions, mode=self.mode))(terms).sum()


def _small_uniform(key: PRNGKeyArray, shape: tuple[int, int]) -> Float[Array, "V D"]:
    """Uniform on ±0.5 / sqrt(D), where the C tool has ±0.5 / D.

    Vectors that start near zero must first grow, and devices that train apart each repeat that
    growth instead of sharing it.
    """
    return (jax.random.uniform(key, shape, jnp.float32) - 0.5) / math.sqrt(shape[1])
