"""Losses over a vocabulary, and their sums over the positions that count."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxemb.batching import power_of_two, round_up
from jaxemb.nn.linear import product, project

_LOGITS_AT_ONCE = 1 << 28  # A GiB of float32.
_ALIGNED_ROWS = 128  # Of the table, so that a product's kernel needs no padded copy of the logits.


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


def linear_cross_entropy(
    states: Float[Array, "*B D"],
    table: Float[Array, "V D"],
    targets: Int[Any, "*B"],
    weights: Float[Any, "*B"] | Bool[Any, "*B"],
    dtype: Any,
) -> Float[Array, ""]:
    """The weighted sum of the `cross_entropy` of states @ table.T, with factors in `dtype`.

    Many tokens are taken in chunks, and only one chunk's logits exist at a time.
    """
    chunk = power_of_two(_LOGITS_AT_ONCE // len(table) + 1, 2) // 2
    weights = jnp.asarray(weights, jnp.float32)
    if targets.size <= chunk:
        losses = cross_entropy(project(states, table, dtype, jnp.float32), targets)
        return jnp.where(weights != 0, weights * losses, 0).sum()

    chunks = -(-targets.size // chunk)
    size = round_up(-(-targets.size // chunks), 8)

    def in_chunks(values: Array) -> Array:
        values = values.reshape(targets.size, *values.shape[targets.ndim :])
        spare = [(0, chunks * size - targets.size)] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(values, spare).reshape(chunks, size, *values.shape[1:])

    return _chunked(dtype, table, *map(in_chunks, (states, jnp.asarray(targets), weights)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(dtype: Any, table: Array, states: Array, targets: Array, weights: Array) -> Array:
    return _chunked_forward(dtype, table, states, targets, weights)[0]


def _chunked_forward(
    dtype: Any, table: Array, states: Array, targets: Array, weights: Array
) -> tuple[Array, tuple[Array, Array]]:
    """The sum is one number, so its gradient can be taken at once, and no logit is made twice."""
    padded = jnp.pad(table, ((0, -len(table) % _ALIGNED_ROWS), (0, 0)))
    is_token = (jnp.arange(len(padded)) < len(table))[None]

    def loss(padded: Array, states: Array, targets: Array, weights: Array) -> Array:
        logits = jnp.where(is_token, product("td,vd->tv", states, padded, dtype), -jnp.inf)
        return jnp.where(weights != 0, weights * cross_entropy(logits, targets), 0).sum()

    def add(sums: tuple[Array, Array], chunk: Any) -> tuple[tuple[Array, Array], Array]:
        total, (d_table, d_states) = jax.value_and_grad(loss, (0, 1))(padded, *chunk)
        return (sums[0] + total, sums[1] + d_table), d_states

    zeros = jnp.float32(0), jnp.zeros_like(padded)
    (total, d_table), d_states = jax.lax.scan(add, zeros, (states, targets, weights))
    return total, (d_table[: len(table)], d_states)


def _chunked_backward(dtype: Any, gradients: tuple[Array, Array], scale: Array) -> tuple[Any, ...]:
    return *(gradient * scale.astype(gradient.dtype) for gradient in gradients), None, None


_chunked.defvjp(_chunked_forward, _chunked_backward)


@jax.custom_jvp
def softplus(inputs: Float[Array, "*B"]) -> Float[Array, "*B"]:
    """log(1 + exp(x)) to within 1e-7. JAX's is exact for tiny results too, but slow on a CPU."""
    return jnp.maximum(inputs, 0) + jnp.log(1 + jnp.exp(-jnp.abs(inputs)))


softplus.defjvps(lambda change, _, inputs: change / (1 + jnp.exp(-inputs)))


def summed(values: Array, counted: Bool[ArrayLike, "*B"]) -> tuple[Array, Array]:
    """The total of the values that are `counted`, and their number."""
    total = jnp.where(counted, values.astype(jnp.float32), 0).sum()
    return total, jnp.sum(counted, dtype=jnp.float32)
