"""Dropout and permutations from cheap random numbers. Flax's run a cipher for each value."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Key, PRNGKeyArray, UInt32

from jaxemb.distributed import parallel

DropoutKeys = Key[Array, " B"] | None
_ROUNDS = 24


def dropout(key: PRNGKeyArray, values: Array, rate: float) -> Array:
    """Zeroes `rate` of the values, rounded to 256ths, and scales up the rest."""
    dropped = min(round(rate * 256), 255)
    return jnp.where(_random_bytes(key, values.shape) < dropped, 0, values / (1 - dropped / 256))


def _random_bytes(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """A CPU cuts each word into four. On an accelerator that would be a pass over memory."""
    if not parallel.for_cpu():
        return hashed_bits(key, shape) >> 24
    size = math.prod(shape)
    words = jax.random.bits(key, (-(-size // 4),), jnp.uint32)
    return jax.lax.bitcast_convert_type(words, jnp.uint8).ravel()[:size].reshape(shape)


def drop_each(keys: DropoutKeys, values: Array, rate: float) -> Array:
    """Dropout with a key for each example, so that it is the same however a batch is split."""
    if keys is None or not rate:
        return values
    return jax.vmap(dropout, (0, 0, None))(keys, values, rate)


def row_keys(key: Any, rows: int) -> DropoutKeys:
    """A key for each row, from one key or from so many."""
    is_one = key is not None and jax.random.key_data(key).ndim == 1
    return jax.random.split(key, rows) if is_one else key


def module_keys(
    module: nn.Module, rows: int, deterministic: bool, keys: DropoutKeys = None
) -> DropoutKeys:
    """`keys`, or unless it is `deterministic` some from the module's RNG "dropout"."""
    rates = (getattr(module, name, 0) for name in ("dropout", "attention_dropout"))
    if keys is not None or deterministic or not any(rates):
        return keys
    return row_keys(module.make_rng("dropout"), rows)


def fork(keys: DropoutKeys, branch: int) -> Any:
    """Each example's key for one of several uses."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, branch)


def scramble(words: UInt32[Array, "*N"]) -> UInt32[Array, "*N"]:
    """MurmurHash3's finaliser. Each bit of a word flips each of the result's half the time."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = (words ^ words >> shift) * jnp.uint32(factor)
    return words ^ words >> 16


def hashed_bits(key: PRNGKeyArray, shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """Like `jax.random.bits`, in a sixth of the operations. It is no cipher."""
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return scramble(scramble(counter + first) ^ second)


def permuted(key: PRNGKeyArray, indices: Int[Array, "*N"], size: int) -> Int[Array, "*N"]:
    """Some entries of a random permutation of range(size), which is never stored.

    In each round of swap-or-not (Hoang et al. 2012), x and pivot - x toss one coin to swap.
    """
    pivots, salts = jax.random.bits(key, (2, _ROUNDS), jnp.uint32)
    found, whole = indices.astype(jnp.uint32), jnp.uint32(size)
    for pivot, salt in zip(pivots % whole, salts, strict=True):
        partner = pivot - found + jnp.where(found > pivot, whole, 0)
        found = jnp.where(scramble(jnp.maximum(found, partner) ^ salt) & 1, partner, found)
    # Fused into a gather, all the rounds would be taken again for each value of a row.
    return jax.lax.optimization_barrier(found.astype(indices.dtype))
