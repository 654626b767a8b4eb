"""A state that is too large for one device, of which each holds a piece.

A matrix and its optimiser's totals are cut along one axis. A step joins the weights, and sends each
piece of the gradient to the device that has that piece (Rajbhandari et al. 2020). Where the devices
do not divide the matrices, groups of neighbours each hold all the pieces.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from jaxemb.contracts import Params
from jaxemb.parallel import AXIS

WHOLE = -1


def split_axis(shape: Sequence[int], pieces: int) -> int:
    """The axis along which an array is cut, or WHOLE."""
    if pieces == 1 or len(shape) < 2:
        return WHOLE
    return next((axis for axis, size in enumerate(shape) if size % pieces == 0), WHOLE)


def held(shapes: Any, pieces: int) -> int:
    """The bytes that one device holds."""
    return sum(
        leaf.size
        * leaf.dtype.itemsize
        // (1 if split_axis(leaf.shape, pieces) == WHOLE else pieces)
        for leaf in jax.tree.leaves(shapes)
    )


def count_pieces(shapes: Any, devices: int) -> int:
    """The divisor of `devices` that leaves each the least."""
    divisors = [pieces for pieces in range(1, devices + 1) if devices % pieces == 0]
    return min(divisors, key=lambda pieces: held(shapes, pieces))


class Split:
    """One device's view of parameters of these `shapes`. `narrow` makes them cheaper to send."""

    def __init__(
        self, shapes: Params, pieces: int, devices: int, narrow: Callable[[Params], Params]
    ) -> None:
        self.pieces, self._narrow = pieces, narrow
        self._axes = jax.tree.map(lambda leaf: split_axis(leaf.shape, pieces), shapes)
        grid = np.arange(devices).reshape(-1, pieces)
        self._group = grid.tolist() if len(grid) > 1 else None
        self._twins = grid.T.tolist() if len(grid) > 1 else None  # They hold the same piece.

    def join(self, params: Params) -> Params:
        def join(piece: Array, axis: int) -> Array:
            if axis == WHOLE:
                return piece
            return jax.lax.all_gather(
                piece, AXIS, axis=axis, tiled=True, axis_index_groups=self._group
            )

        return jax.tree.map(join, self._narrow(params), self._axes)

    def scatter(self, gradients: Params) -> Params:
        """This device's piece of its group's sum. `add_up` does the rest, once for each step."""

        def scatter(whole: Array, axis: int) -> Array:
            whole = whole.astype(jnp.float32)
            if axis == WHOLE:
                return whole
            return jax.lax.psum_scatter(
                whole, AXIS, scatter_dimension=axis, tiled=True, axis_index_groups=self._group
            )

        return jax.tree.map(scatter, gradients, self._axes)

    def add_up(self, gradients: Params) -> Params:
        def add_up(piece: Array, axis: int) -> Array:
            if axis == WHOLE:
                return jax.lax.psum(piece, AXIS)
            return (
                jax.lax.psum(piece, AXIS, axis_index_groups=self._twins) if self._twins else piece
            )

        return jax.tree.map(add_up, gradients, self._axes)

    def clip_by_global_norm(self, limit: float) -> optax.GradientTransformation:
        """optax's would see only this device's pieces."""

        def squares(piece: Array, axis: int) -> Array:
            return jnp.sum(piece**2) / (self.pieces if axis == WHOLE else 1)

        def clip(gradients: Params, params: Params) -> Params:
            own = sum(jax.tree.leaves(jax.tree.map(squares, gradients, self._axes)))
            norm = jnp.sqrt(jax.lax.psum(own, AXIS, axis_index_groups=self._group))
            return jax.tree.map(lambda piece: piece * (limit / jnp.maximum(norm, limit)), gradients)

        return optax.stateless(clip)
