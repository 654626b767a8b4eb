"""softmax(Q K^T / sqrt(d)) V (Vaswani et al. 2017, eq. 1): plain, and over a KV cache.

Arrays are [batch, head, token, d]. An attention mask is True for text and False for padding, or has
segment ids for texts that share a row. Either way, two tokens see each other if theirs are equal.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, Shaped

from jaxemb.nn.dropout import drop_each
from jaxemb.nn.linear import product

Heads = Float[Array, "B H T d"]
SegmentIds = Shaped[Array | np.ndarray, "B T"]

BIAS_BUCKETS = 32

_HIDDEN = -1e30
# The least distance in each bucket of one direction: 8 exact ones, then 8 steps of sqrt(2) to 128.
_BUCKET_STARTS = (*range(9), 12, 16, 23, 32, 46, 64, 91)


class Lengths(NamedTuple):
    """An attention mask for one text in each row, with padding on the right."""

    lengths: Int[Any, " B"]


class Packing(NamedTuple):
    """An attention mask for S texts side by side. `starts` count through the rows end to end.

    The segment ids number the texts from 1, and are 0 for padding.
    """

    segment_ids: Int[Any, "B T"]
    starts: Int[Any, " S"]
    lengths: Int[Any, " S"]


AttentionMask = SegmentIds | Lengths | Packing | None


class KVCache(NamedTuple):
    """One layer's keys and values for the tokens so far."""

    keys: Float[Array, "B H S d"]
    values: Float[Array, "B H S d"]


def attend(
    queries: Heads,
    keys: Heads,
    values: Float[Array, "B H T e"],
    attention_mask: AttentionMask = None,
    *,
    causal: bool,
    dropout: float = 0.0,
    dropout_keys: Key[Array, " B"] | None = None,
    relative_bias: Float[Any, "buckets H"] | None = None,
) -> Float[Array, "B H T e"]:
    length = queries.shape[2]
    visible = (jnp.tri(length, dtype=bool) if causal else jnp.ones((length, length), bool))[None]
    if (ids := segment_ids_of(attention_mask, length)) is not None:
        visible &= ids[:, :, None] == ids[:, None, :]
    drop = functools.partial(drop_each, dropout_keys, rate=dropout)
    bias = 0 if relative_bias is None else by_distance(relative_bias, length)[None]
    return _mix(queries, keys, values, visible[:, None], drop, bias)


def by_distance(table: Float[Any, "buckets H"], length: int) -> Float[Array, "H T T"]:
    """What token i's score for token j gains, by the bucket of j - i (Raffel et al. 2020)."""
    distances = np.roll(np.arange(-length, length), length)
    buckets = np.searchsorted(_BUCKET_STARTS, abs(distances), "right") - 1
    line = jnp.asarray(table)[buckets + (distances > 0) * len(_BUCKET_STARTS)].T
    # Rows one shorter than the line each start one earlier in it, which saves a gather of T x T.
    skewed = jnp.tile(line, (1, length))[:, :-length].reshape(len(line), length, -1)
    return skewed[..., :length]


def attend_next(
    query: Heads, key: Heads, value: Heads, cache: KVCache, position_ids: Int[Array, " B"]
) -> tuple[Heads, KVCache]:
    """Adds one token to each row of the cache, at that row's own position, and attends from it."""
    rows = jnp.arange(len(position_ids))

    def store(old: Array, added: Array) -> Array:
        return old.at[rows, :, position_ids].set(added[:, :, 0], mode="drop", unique_indices=True)

    cache = KVCache(store(cache.keys, key), store(cache.values, value))
    visible = jnp.arange(cache.keys.shape[2])[None, :] <= position_ids[:, None]
    return _mix(query, *cache, visible[:, None, None, :]), cache


def segment_ids_of(attention_mask: AttentionMask, length: int) -> SegmentIds | None:
    if isinstance(attention_mask, Lengths):
        return jnp.arange(length)[None, :] < attention_mask.lengths[:, None]
    return attention_mask.segment_ids if isinstance(attention_mask, Packing) else attention_mask


def split_heads(qkv: Float[Array, "B T three_D"], heads: int) -> list[Heads]:
    """The queries, the keys and the values."""
    parts = jnp.split(qkv, 3, axis=-1)
    return [part.reshape(*qkv.shape[:2], heads, -1).swapaxes(1, 2) for part in parts]


def join_heads(heads: Heads) -> Float[Array, "B T D"]:
    return heads.swapaxes(1, 2).reshape(len(heads), heads.shape[2], -1)


def _mix(
    queries: Heads,
    keys: Float[Array, "B H S d"],
    values: Float[Array, "B H S e"],
    visible: Bool[Array, "#B 1 T S"],
    drop: Callable[[Array], Array] = lambda weights: weights,
    bias: Float[Array, "1 H T S"] | int = 0,
) -> Float[Array, "B H T e"]:
    """An added mask and a late division both save a pass over the [T, S] weights."""
    dtype = queries.dtype
    scores = product("bhtd,bhsd->bhts", queries * queries.shape[-1] ** -0.5, keys, dtype)
    scores += jnp.where(visible, bias, jnp.float32(_HIDDEN))
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    mixed = product("bhts,bhsd->bhtd", drop(weights).astype(dtype), values, dtype)
    return (mixed / weights.sum(axis=-1, keepdims=True)).astype(dtype)
