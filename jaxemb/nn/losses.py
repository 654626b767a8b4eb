"""Losses over a vocabulary, exact and sampled, and their sums over the positions that count."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxemb.batching import power_of_two, round_up
from jaxemb.distributed import parallel
from jaxemb.nn.linear import product, project

_LOGITS_AT_ONCE = 1 << 28  # A GiB of float32.
_ALIGNED_ROWS = 128  # Of the table, so that a product's kernel needs no padded copy of the logits.


_POWER = 0.75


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


class Sampler(NamedTuple):
    """Draws S different words, each with a known chance, by systematic sampling.

    The words lie end to end on a line, each as long as its chance, and a comb with S teeth one
    `unit` apart is laid on it at random. Lengths are whole numbers, so the chances are exact.
    """

    ends: Int[Array | np.ndarray, " V"]
    log_chances: Float[Array | np.ndarray, " V"]
    teeth: Int[Array | np.ndarray, " S"]
    unit: Int[Array | np.ndarray, ""]

    @classmethod
    def from_counts(cls, counts: Int[np.ndarray, " V"], size: int) -> "Sampler":
        """Chances follow count^0.75 up to 1, so the commonest words are in every sample."""
        unit = 2**30 // size
        weights = (counts + 1.0) ** _POWER
        # Capping the k heaviest leaves size - k for the rest. The right k scales them the most.
        ranked = np.sort(weights)[::-1]
        rest = np.cumsum(ranked[::-1])[::-1][:size]
        spare = size * unit - len(counts)  # Every word is given a length of 1 first.
        scale = ((spare - np.arange(size) * (unit - 1)) / rest).max()
        lengths = 1 + np.minimum(weights * scale, unit - 1).astype(np.int64)
        short = np.flatnonzero(lengths < unit)[: size * unit - lengths.sum()]
        lengths[short] += 1  # What rounding down took.
        return cls(
            lengths.cumsum().astype(np.int32),
            np.log(lengths / unit).astype(np.float32),
            np.arange(size, dtype=np.int32) * unit,
            np.array(unit, np.int32),
        )

    @classmethod
    def if_smaller(cls, counts: Int[np.ndarray, " V"], size: int) -> "Sampler | None":
        """None, for the exact softmax, unless a sample of `size` leaves some word out."""
        return cls.from_counts(counts, size) if 0 < size < len(counts) else None

    def draw(self, key: PRNGKeyArray) -> tuple[Int[Array, " S"], Float[Array, " S"]]:
        """The words, and the log of each one's chance to be among them."""
        offset = jax.random.randint(key, (), 0, self.unit, jnp.int32)
        method = "scan" if parallel.for_cpu() else "scan_unrolled"  # One kernel, and no loop.
        words = jnp.searchsorted(self.ends, self.teeth + offset, side="right", method=method)
        return words, jnp.take(self.log_chances, words)

    def losses(
        self,
        key: PRNGKeyArray,
        features: Float[Array, "B F"],
        targets: Int[Array | np.ndarray, " B"],
        rows_of: Callable[[Array], tuple[Array, Array]],
    ) -> Float[Array, " B"]:
        """The loss on one draw. `rows_of(words)` gives the softmax's weights and biases."""
        words, log_chances = self.draw(key)
        weights, biases = rows_of(jnp.concatenate([words, targets]))
        size, dtype = len(words), weights.dtype
        return sampled_softmax_loss(
            product("bf,bf->b", features, weights[size:], dtype) + biases[size:],
            product("bf,sf->bs", features, weights[:size], dtype) + biases[None, :size],
            log_chances,
            targets[:, None] == words[None, :],
        )


def sampled_softmax_loss(
    target_logits: Float[Array, " B"],
    sampled_logits: Float[Array, "B S"],
    log_chances: Float[Array, " S"],
    is_target: Bool[Array, "B S"],
) -> Float[Array, " B"]:
    """Estimates the cross-entropy from the target's logit and those of S sampled words.

    It is `log(exp(y_t) + sum(exp(y_w) / chance_w)) - y_t`, with the sum over the sampled w other
    than the target t. That sum is an unbiased estimate of the other words' part in the softmax's
    denominator. With every word sampled at chance 1, the loss is exact.

    Args:
        target_logits: Those of each example's target [B].
        sampled_logits: Those of the sampled words [B, S].
        log_chances: The log of each one's chance of being sampled [S].
        is_target: Where a sampled word is the example's own target [B, S].

    Returns:
        Each example's loss [B].

    Example:
        >>> import jax.numpy as jnp
        >>> log_chances, is_target = jnp.log(jnp.full(3, 1 / 333)), jnp.zeros((1, 3), bool)
        >>> loss = jaxemb.sampled_softmax_loss(
        ...     jnp.zeros(1), jnp.zeros((1, 3)), log_chances, is_target
        ... )
        >>> round(float(loss[0]), 3)  # log 1000
        6.908
    """
    others = jnp.where(is_target, -jnp.inf, sampled_logits - log_chances[None, :])
    logits = jnp.concatenate([target_logits[:, None], others], axis=1)
    return jax.nn.logsumexp(logits, axis=1) - target_logits
