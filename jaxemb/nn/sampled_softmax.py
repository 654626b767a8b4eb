"""The sampled softmax: which words stand for the vocabulary in a step, and the loss on them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxemb.distributed import parallel
from jaxemb.nn.linear import product

_POWER = 0.75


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
    """log(exp(y_t) + sum of exp(y_w) / chance_w over the sampled w other than t) - y_t.

    The sum is an unbiased estimate of the other words' part in the softmax's denominator. With
    every word sampled at chance 1, the loss is the exact cross-entropy.
    """
    others = jnp.where(is_target, -jnp.inf, sampled_logits - log_chances[None, :])
    logits = jnp.concatenate([target_logits[:, None], others], axis=1)
    return jax.nn.logsumexp(logits, axis=1) - target_logits
