"""A convolution and its maximum over positions.

A CPU takes a position at a time, and keeps only the best response so far and where it was, so the
work stays in its cache. An accelerator takes all of them in one product for each width of filter.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxemb.distributed import parallel
from jaxemb.nn.linear import across_rows

_Inputs = Float[Array, "N C E"]
_Kernel = Float[Array, "W E F"]


def strongest(
    inputs: _Inputs, kernel: _Kernel, widths: Int[np.ndarray, " F"], positions: Int[ArrayLike, ""]
) -> Float[Array, "N F"]:
    """max over p < `positions` of inputs[:, p : p + width] . kernel, as far as each filter fits.

    A filter's kernel is zero past its own width. Later positions must add no new window.
    """
    if parallel.for_cpu():
        return _place_by_place(inputs, kernel, widths, positions)
    edges = [0, *np.flatnonzero(np.diff(widths)) + 1, len(widths)]
    alike = (kernel[: widths[start], :, start:stop] for start, stop in itertools.pairwise(edges))
    return jnp.concatenate([_at_once(inputs, filters) for filters in alike], axis=1)


def _at_once(inputs: _Inputs, kernel: _Kernel) -> Float[Array, "N F"]:
    positions = inputs.shape[1] - len(kernel) + 1
    windows = jnp.concatenate([inputs[:, n : n + positions] for n in range(len(kernel))], axis=-1)
    responses = windows @ kernel.reshape(-1, kernel.shape[-1])
    # This gradient needs only the winners' positions, where that of `max` keeps every response.
    wins = jnp.arange(positions)[None, :, None] == responses.argmax(axis=1, keepdims=True)
    return jnp.where(wins, responses, 0).sum(axis=1)


@jax.custom_vjp
def _place_by_place(inputs: _Inputs, kernel: _Kernel, widths: Any, positions: Any) -> Array:
    return _forward(inputs, kernel, widths, positions)[0]


def _forward(inputs: _Inputs, kernel: _Kernel, widths: Any, positions: Any) -> tuple[Array, Any]:
    columns, padded = inputs.shape[1], jnp.pad(inputs, ((0, 0), (0, len(kernel) - 1), (0, 0)))
    positions = jnp.minimum(positions, columns).astype(jnp.int32)
    flat = kernel.reshape(-1, kernel.shape[-1])

    def look(position: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        responses = _window(padded, position, len(kernel)) @ flat
        wins = (position + widths <= columns)[None] & ~(responses <= found[0])  # NaN wins too.
        return jnp.where(wins, responses, found[0]), jnp.where(wins, position, found[1])

    shape = (len(inputs), kernel.shape[-1])
    nothing = jnp.full(shape, -jnp.inf, inputs.dtype), jnp.zeros(shape, jnp.int32)
    best, winners = jax.lax.fori_loop(jnp.int32(0), positions, look, nothing)
    return best, (padded, kernel, winners, positions)


def _backward(saved: Any, wanted: Float[Array, "N F"]) -> tuple[_Inputs, _Kernel, None, None]:
    padded, kernel, winners, positions = saved
    width, back = len(kernel), kernel.reshape(-1, kernel.shape[-1]).T
    put = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1)

    def add(position: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        d_responses = jnp.where(winners == position, wanted, 0)
        d_window = _window(sums[0], position, width) + d_responses @ back
        d_kernel = across_rows(_window(padded, position, width), d_responses, padded.dtype)
        return put(sums[0], d_window.reshape(len(padded), width, -1), position), sums[1] + d_kernel

    zeros = jnp.zeros(padded.shape, jnp.float32), jnp.zeros(back.T.shape, jnp.float32)
    d_padded, d_kernel = jax.lax.fori_loop(jnp.int32(0), positions, add, zeros)
    d_inputs = d_padded[:, : padded.shape[1] - width + 1].astype(padded.dtype)
    return d_inputs, d_kernel.reshape(kernel.shape).astype(kernel.dtype), None, None


_place_by_place.defvjp(_forward, _backward)


def _window(inputs: Array, position: Array, width: int) -> Float[Array, "N K"]:
    return jax.lax.dynamic_slice_in_dim(inputs, position, width, axis=1).reshape(len(inputs), -1)
