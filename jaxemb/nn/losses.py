"""Losses over a vocabulary, and their sums over the positions that count."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int


def cross_entropy(
    logits: Float[Array, "*B V"], targets: Int[ArrayLike, "*B"]
) -> Float[Array, "*B"]:
    """-log softmax(logits)[target]."""
    # A comparison fuses with the softmax's gradient, where a gather would leave a scatter.
    classes = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    chosen = jnp.where(classes == jnp.expand_dims(targets, -1), logits, 0).sum(axis=-1)
    return jax.nn.logsumexp(logits, axis=-1) - chosen


def summed(values: Array, counted: Bool[ArrayLike, "*B"]) -> tuple[Array, Array]:
    """The total of the values that are `counted`, and their number."""
    total = jnp.where(counted, values.astype(jnp.float32), 0).sum()
    return total, jnp.sum(counted, dtype=jnp.float32)
