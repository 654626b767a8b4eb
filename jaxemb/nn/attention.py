"""softmax(Q K^T / sqrt(d)) V (Vaswani et al. 2017, eq. 1): plain, fused, and over a cache.

Arrays are [batch, head, token, d]. A token sees only those of its own group, which keeps
padding apart from text, and one text from another in the same row.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, Shaped

from jaxemb import parallel
from jaxemb.nn.dropout import drop_each

Heads = Float[Array, "B H T d"]
Groups = Shaped[Array, "B T"] | None

_HIDDEN = -1e30
_GPU_WIDTHS = range(8, 129, 8)
_TPU_WIDTHS, _TPU_BLOCK = (64, 128), 512


class Cache(NamedTuple):
    """One layer's keys and values for the tokens so far."""

    keys: Float[Array, "B H S d"]
    values: Float[Array, "B H S d"]


class Shelves(NamedTuple):
    """Groups, with stretches of the rows in a few widths, each of which holds a whole text.

    Attention within those costs less than within the rows. Places count through the rows, and
    `back` through the shelves, end to end.
    """

    groups: Any
    places: tuple[Int[Any, "N W"], ...]
    back: Int[Any, "B T"]


def attend(
    queries: Heads,
    seen: Cache,
    groups: Groups,
    *,
    causal: bool,
    dropout: float = 0.0,
    dropout_keys: Key[Array, " B"] | None = None,
) -> Heads:
    visible = _visible(queries.shape[2], groups, causal)
    return _mix(queries, seen, visible, lambda weights: drop_each(dropout_keys, weights, dropout))


def attend_next(
    query: Heads, new: Cache, cache: Cache, places: Int[Array, " B"]
) -> tuple[Heads, Cache]:
    """Adds one token to each row of the cache, at that row's own place, and attends from it."""
    rows = jnp.arange(len(places))

    def store(old: Array, added: Array) -> Array:
        return old.at[rows, :, places].set(added[:, :, 0], mode="drop", unique_indices=True)

    cache = jax.tree.map(store, cache, new)
    visible = jnp.arange(cache.keys.shape[2])[None, :] <= places[:, None]
    return _mix(query, cache, visible[:, None, None, :]), cache


def attend_fused(queries: Heads, seen: Cache, groups: Groups, *, causal: bool) -> Heads:
    """`attend` by the platform's own kernel, which never stores the weights, if one fits."""
    device, (length, width) = parallel.target(), queries.shape[2:]
    has_cudnn = device.platform == "gpu" and parallel.has_bfloat16(device)
    if has_cudnn and queries.dtype == jnp.bfloat16 and width in _GPU_WIDTHS and length % 2 == 0:
        return attend_on_gpu(queries, seen, groups, causal=causal)
    if device.platform == "tpu" and length % _TPU_BLOCK == 0 and width in _TPU_WIDTHS:
        return attend_on_tpu(queries, seen, groups, causal=causal)
    return attend(queries, seen, groups, causal=causal)


def attend_on_gpu(
    queries: Heads, seen: Cache, groups: Groups, *, causal: bool, implementation: Any = "cudnn"
) -> Heads:
    mask = None if groups is None else _visible(queries.shape[2], groups, causal=False)
    q, k, v = (array.swapaxes(1, 2) for array in (queries, *seen))
    found = jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=causal, implementation=implementation
    )
    return found.swapaxes(1, 2)


def attend_on_tpu(queries: Heads, seen: Cache, groups: Groups, *, causal: bool) -> Heads:
    from jax.experimental.pallas.ops.tpu import flash_attention as flash

    ids = None if groups is None else flash.SegmentIds(*[groups.astype(jnp.int32)] * 2)
    blocks = {field.name: _TPU_BLOCK for field in dataclasses.fields(flash.BlockSizes)}
    # The kernel would take the highest precision from its caller, which bfloat16 cannot have.
    asked = jax.config.values["jax_default_matmul_precision"]
    with jax.default_matmul_precision(asked if queries.dtype == jnp.float32 else None):
        return flash.flash_attention(
            queries,
            *seen,
            segment_ids=ids,
            causal=causal,
            sm_scale=queries.shape[-1] ** -0.5,
            block_sizes=flash.BlockSizes(**blocks | {"block_b": 1}),
        )


def _visible(length: int, groups: Groups, causal: bool) -> Bool[Array, "#B 1 T T"]:
    visible = (jnp.tri(length, dtype=bool) if causal else jnp.ones((length, length), bool))[None]
    if groups is not None:
        visible &= groups[:, :, None] == groups[:, None, :]
    return visible[:, None]


def _mix(
    queries: Heads,
    seen: Cache,
    visible: Bool[Array, "#B 1 T S"],
    drop: Callable[[Array], Array] = lambda weights: weights,
) -> Heads:
    """An added mask and a late division both save a pass over the [T, S] weights."""
    product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    scores = product("bhtd,bhsd->bhts", queries * queries.shape[-1] ** -0.5, seen.keys)
    scores += jnp.where(visible, 0, jnp.float32(_HIDDEN))
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    mixed = product("bhts,bhsd->bhtd", drop(weights).astype(queries.dtype), seen.values)
    return (mixed / weights.sum(axis=-1, keepdims=True)).astype(queries.dtype)
