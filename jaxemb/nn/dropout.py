"""Dropout with a byte for each value. Flax's draws four, which is slow on a CPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Key, PRNGKeyArray


def dropout(key: PRNGKeyArray, values: Array, rate: float) -> Array:
    """Zeroes `rate` of the values, rounded to 256ths, and scales up the rest."""
    dropped = min(round(rate * 256), 255)
    words = jax.random.bits(key, (-(-values.size // 4),), jnp.uint32)
    draws = jax.lax.bitcast_convert_type(words, jnp.uint8).ravel()[: values.size]
    return jnp.where(draws.reshape(values.shape) < dropped, 0, values / (1 - dropped / 256))


def drop_each(keys: Key[Array, " B"] | None, values: Array, rate: float) -> Array:
    """Dropout with a key for each example, so that it is the same however a batch is split."""
    if keys is None or not rate:
        return values
    return jax.vmap(dropout, (0, 0, None))(keys, values, rate)


def fork(keys: Key[Array, " B"] | None, branch: int) -> Any:
    """Each example's key for one of several uses."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, branch)
