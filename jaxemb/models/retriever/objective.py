"""Each query must find its own passage among those of all devices."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxemb.distributed.parallel import AXIS
from jaxemb.models.retriever.data import Pairs
from jaxemb.nn.contrastive import info_nce


def retriever_losses(
    vectors: Float[Array, "U D"], pairs: Pairs, scale: float
) -> Float[Array, " B"]:
    """Those of one device's queries, from the rows of its part of the step's features."""
    real = jax.lax.all_gather(pairs.real, AXIS, tiled=True)
    texts = _text_vectors(jax.lax.all_gather(vectors, AXIS, tiled=True), pairs, 2 * len(real))
    queries, passages = jnp.split(jax.lax.psum(texts, AXIS), 2)
    own = jax.lax.axis_index(AXIS) * len(pairs.real) + jnp.arange(len(pairs.real))
    return jnp.where(pairs.real, info_nce(queries[own], passages, own, real[None], scale), 0)


def _text_vectors(vectors: Float[Array, "U D"], pairs: Pairs, texts: int) -> Float[Array, "T D"]:
    """This device's part of weights @ vectors. The gradient is as quick, through the transpose."""
    rows, dim = vectors.shape

    def forward(vectors: Array, pairs: Pairs) -> Array:
        return pairs.weights.add_product(jnp.zeros((texts, dim), jnp.float32), vectors)

    def backward(pairs: Pairs, gradient: Array) -> tuple[Array, None]:
        return pairs.transposed.add_product(jnp.zeros((rows, dim), jnp.float32), gradient), None

    product = jax.custom_vjp(forward)
    product.defvjp(lambda vectors, pairs: (forward(vectors, pairs), pairs), backward)
    return product(vectors, pairs)
