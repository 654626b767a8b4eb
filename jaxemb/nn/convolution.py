"""A convolution and its maximum over places, taken a place at a time.

Only the best response so far is kept, and for the gradient its place, so the work stays in a cache.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxemb.nn.products import across_rows

_Inputs = Float[Array, "N C E"]
_Kernel = Float[Array, "W E F"]


@jax.custom_vjp
def strongest(
    inputs: _Inputs, kernel: _Kernel, widths: Int[ArrayLike, " F"], places: Int[ArrayLike, ""]
) -> Float[Array, "N F"]:
    """max over p < `places` of inputs[:, p : p + width] . kernel, as far as each filter fits.

    A filter's kernel is zero past its own width.
    """
    return _forward(inputs, kernel, widths, places)[0]


def _forward(inputs: _Inputs, kernel: _Kernel, widths: Any, places: Any) -> tuple[Array, Any]:
    columns, padded = inputs.shape[1], jnp.pad(inputs, ((0, 0), (0, len(kernel) - 1), (0, 0)))
    places = jnp.minimum(places, columns).astype(jnp.int32)
    flat = kernel.reshape(-1, kernel.shape[-1])

    def look(place: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        responses = _window(padded, place, len(kernel)) @ flat
        wins = (place + widths <= columns)[None] & ~(responses <= found[0])  # NaN wins too.
        return jnp.where(wins, responses, found[0]), jnp.where(wins, place, found[1])

    shape = (len(inputs), kernel.shape[-1])
    nothing = jnp.full(shape, -jnp.inf, inputs.dtype), jnp.zeros(shape, jnp.int32)
    best, winners = jax.lax.fori_loop(jnp.int32(0), places, look, nothing)
    return best, (padded, kernel, winners, places)


def _backward(saved: Any, wanted: Float[Array, "N F"]) -> tuple[_Inputs, _Kernel, None, None]:
    padded, kernel, winners, places = saved
    width, back = len(kernel), kernel.reshape(-1, kernel.shape[-1]).T
    put = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1)

    def add(place: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        d_responses = jnp.where(winners == place, wanted, 0)
        d_window = _window(sums[0], place, width) + d_responses @ back
        d_kernel = across_rows(_window(padded, place, width), d_responses, jnp.float32)
        return put(sums[0], d_window.reshape(len(padded), width, -1), place), sums[1] + d_kernel

    zeros = jnp.zeros(padded.shape, jnp.float32), jnp.zeros(back.T.shape, jnp.float32)
    d_padded, d_kernel = jax.lax.fori_loop(jnp.int32(0), places, add, zeros)
    d_inputs = d_padded[:, : padded.shape[1] - width + 1].astype(padded.dtype)
    return d_inputs, d_kernel.reshape(kernel.shape).astype(kernel.dtype), None, None


strongest.defvjp(_forward, _backward)


def _window(inputs: Array, place: Array, width: int) -> Float[Array, "N K"]:
    return jax.lax.dynamic_slice_in_dim(inputs, place, width, axis=1).reshape(len(inputs), -1)
