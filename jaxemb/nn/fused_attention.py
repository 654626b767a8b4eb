"""Attention by cuDNN's kernel or by Pallas's for a TPU, which never store the weights.

A kernel is first checked against the plain form, on the device that is to run it.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxemb.distributed import parallel
from jaxemb.errors import gist
from jaxemb.nn.attention import AttentionMask, Heads, Lengths, Packing, attend, segment_ids_of

_GPU_WIDTHS = range(8, 129, 8)
_TPU_WIDTHS, _TPU_BLOCK = (64, 128), 512
_MOST_UNPACKED = 8  # As a multiple of the packed tokens. Beyond it, the plain form is smaller.
TOLERANCE = 0.03  # Of the difference's norm. Rounding to bfloat16 gives about 0.005.

log = logging.getLogger(__name__)


def attend_fused(
    queries: Heads, keys: Heads, values: Heads, mask: AttentionMask, *, causal: bool
) -> Heads:
    """`attend` by the platform's own kernel, if one fits and works. Padding's results differ."""
    target, kernel = parallel.target(), _kernel_for(queries, mask)
    about = (queries.shape[-1], queries.dtype, causal, mask is not None)
    if kernel is None or (target.device and not _works(kernel, target, *about)):
        kernel = attend
    return kernel(queries, keys, values, mask, causal=causal)


def _kernel_for(queries: Heads, mask: AttentionMask) -> Callable[..., Heads] | None:
    target, (rows, _, length, width) = parallel.target(), queries.shape
    if target.platform == "tpu":
        return attend_on_tpu if length % _TPU_BLOCK == 0 and width in _TPU_WIDTHS else None
    if target.platform != "gpu" or not target.has_bfloat16 or queries.dtype != jnp.bfloat16:
        return None
    # cuDNN would take any other mask as a bias as large as the weights, with a gradient.
    is_dense = isinstance(mask, Packing) and len(mask.starts) <= _MOST_UNPACKED * rows
    has_lengths = mask is None or isinstance(mask, Lengths) or is_dense
    return attend_on_gpu if has_lengths and width in _GPU_WIDTHS and length % 2 == 0 else None


def attend_on_gpu(queries: Heads, keys: Heads, values: Heads, mask: Any, *, causal: bool) -> Heads:
    """`mask` is None, Lengths or a Packing."""
    # Under emulation, JAX's reference takes the same arguments as cuDNN would.
    device = parallel.target().device
    kernel: Any = functools.partial(
        jax.nn.dot_product_attention,
        is_causal=causal,
        implementation="xla" if device and device.platform == "cpu" else "cudnn",
    )
    heads = [array.swapaxes(1, 2) for array in (queries, keys, values)]
    if mask is None:
        return kernel(*heads).swapaxes(1, 2)

    # cuDNN need not write past a row's length, so nothing there may reach a result or a gradient.
    lengths, columns = jnp.asarray(mask.lengths, jnp.int32), jnp.arange(queries.shape[2])[None, :]
    is_text, least = columns < lengths[:, None], jnp.maximum(lengths, 1)
    kernel = functools.partial(kernel, query_seq_lengths=least, key_value_seq_lengths=least)
    if isinstance(mask, Lengths):
        text_only: Any = functools.partial(jnp.where, is_text[..., None, None])
        return text_only(kernel(*(text_only(array, 0) for array in heads)), 0).swapaxes(1, 2)

    # Each text gets a row of its own for attention alone, where its padding is skipped.
    starts, texts = jnp.asarray(mask.starts), mask.segment_ids - 1
    found = kernel(*(_moved(array, starts[:, None] + columns, is_text) for array in heads))
    within = jnp.arange(texts.size).reshape(texts.shape) - starts[texts]
    return _moved(found, texts * columns.size + within, texts >= 0).swapaxes(1, 2)


def _moved(tokens: Array, indices: Array, real: Array) -> Array:
    """The tokens at `indices`, which count through the rows end to end. The rest are zero."""
    flat = tokens.reshape(-1, *tokens.shape[2:])
    beyond = len(flat) + jnp.arange(indices.size).reshape(indices.shape)
    return flat.at[jnp.where(real, indices, beyond)].get(
        mode="fill", fill_value=0, unique_indices=True
    )


def attend_on_tpu(
    queries: Heads, keys: Heads, values: Heads, mask: AttentionMask, *, causal: bool
) -> Heads:
    from jax.experimental.pallas.ops.tpu import flash_attention as flash

    blocks = {field.name: _TPU_BLOCK for field in dataclasses.fields(flash.BlockSizes)}

    def kernel(segment_ids: Any, *heads: Array) -> Array:
        return flash.flash_attention(
            *heads,
            segment_ids=None if segment_ids is None else flash.SegmentIds(segment_ids, segment_ids),
            causal=causal,
            sm_scale=queries.shape[-1] ** -0.5,
            block_sizes=flash.BlockSizes(**blocks | {"block_b": 1}),
        )

    segment_ids = segment_ids_of(mask, queries.shape[2])
    segment_ids = None if segment_ids is None else segment_ids.astype(jnp.int32)
    guarded = kernel if queries.dtype == jnp.float32 else _at_default_precision(kernel)
    return guarded(segment_ids, queries, keys, values)


def _at_default_precision(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """A kernel would take the highest precision from its caller, which bfloat16 cannot have.

    Its gradient is traced later, and so needs a guard of its own.
    """
    usual = functools.partial(jax.default_matmul_precision, None)

    def forward(segment_ids: Any, *heads: Array) -> tuple[Array, Any]:
        with usual():
            return jax.vjp(functools.partial(kernel, segment_ids), *heads)

    def backward(pull_back: Any, change: Array) -> tuple[Any, ...]:
        with usual():
            return None, *pull_back(change)

    @jax.custom_vjp
    def guarded(segment_ids: Any, queries: Array, keys: Array, values: Array) -> Array:
        with usual():
            return kernel(segment_ids, queries, keys, values)

    guarded.defvjp(forward, backward)
    return guarded


@functools.cache
def _works(kernel: Callable[..., Heads], *about: Any) -> bool:
    # This thread is in the middle of a trace, which a new one is not.
    with ThreadPoolExecutor(1) as pool:
        try:
            gap = pool.submit(gap_from_plain, kernel, *about).result()
            fault = None if gap <= TOLERANCE else f"differs from the plain form by {gap:.0%}"
        except Exception as error:  # A compiler, a driver or a library may each refuse.
            fault = f"failed ({gist(str(error)).rstrip('.') or type(error).__name__})"
    if fault:
        log.warning(
            "Fused attention %s, so plain attention is used. It is slower and needs more memory.",
            fault,
        )
    return not fault


def gap_from_plain(
    kernel: Callable[..., Heads],
    target: parallel.Target,
    width: int,
    dtype: Any,
    causal: bool,
    is_masked: bool,
) -> float:
    """The largest relative difference on a small batch, of the results and of each gradient."""
    lengths = np.array([_TPU_BLOCK, 77, 1] if is_masked else [_TPU_BLOCK], np.int32)
    drawn = np.random.default_rng(0).normal(size=(4, len(lengths), 2, _TPU_BLOCK, width))
    is_text = (np.arange(_TPU_BLOCK) < lengths[:, None])[:, None, :, None]

    def results(form: Callable[..., Heads], kind: Any) -> np.ndarray:
        def both_ways(arrays: Array, mask: AttentionMask) -> Array:
            found, pull_back = jax.vjp(
                lambda q, k, v: jnp.where(is_text, form(q, k, v, mask, causal=causal), 0),
                *arrays[:3].astype(kind),
            )
            return jnp.stack([found, *pull_back(arrays[3].astype(kind))], dtype=jnp.float32)

        given = (drawn.astype(dtype), Lengths(lengths) if is_masked else None)
        return np.asarray(jax.jit(both_ways)(*jax.device_put(given, target.device))).reshape(4, -1)

    with parallel.compiling_for(target):
        fused, plain = results(kernel, dtype), results(attend, jnp.float32)
    return float(np.max(np.linalg.norm(fused - plain, axis=1) / np.linalg.norm(plain, axis=1)))
