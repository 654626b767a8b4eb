"""Losses over a vocabulary, and their sums over the positions that count."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int


@jax.custom_vjp
def cross_entropy(logits: Float[Array, "*B V"], targets: Int[Any, "*B"]) -> Float[Array, "*B"]:
    """-log softmax(logits)[target], whose gradient takes one pass over the logits."""
    return _forward(logits, targets)[0]


def _forward(logits: Array, targets: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    log_total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1)
    return (log_total - chosen)[..., 0], (logits, log_total, targets)


def _backward(saved: tuple[Array, Array, Array], weights: Array) -> tuple[Array, None]:
    logits, log_total, targets = saved
    is_target = jax.nn.one_hot(targets, logits.shape[-1], dtype=logits.dtype)
    return (jnp.exp(logits - log_total) - is_target) * weights[..., None], None


cross_entropy.defvjp(_forward, _backward)


@jax.custom_jvp
def softplus(inputs: Float[Array, "*B"]) -> Float[Array, "*B"]:
    """log(1 + exp(x)) to within 1e-7. JAX's is exact for tiny results too, but slow on a CPU."""
    return jnp.maximum(inputs, 0) + jnp.log(1 + jnp.exp(-jnp.abs(inputs)))


softplus.defjvps(lambda change, _, inputs: change / (1 + jnp.exp(-inputs)))


def summed(values: Array, counted: Bool[ArrayLike, "*B"]) -> tuple[Array, Array]:
    """The total of the values that are `counted`, and their number."""
    total = jnp.where(counted, values.astype(jnp.float32), 0).sum()
    return total, jnp.sum(counted, dtype=jnp.float32)
