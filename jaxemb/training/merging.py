"""Joins the copies of a table that the devices have trained apart."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxemb.parallel import AXIS

_VALUES_AT_ONCE = 1 << 19

Table = Float[Array, "V D"]


def merge_changes(before: Table, after: Table) -> Table:
    """Joins the devices' changes d to each row as sum(d) * min(1, sum(|d|^2) / |sum(d)|^2).

    Changes at right angles are different lessons, and add up. Equal changes are one lesson that
    every device learnt, and adding them would overshoot, so the factor makes that their mean.
    """
    change = after - before
    total, squares = jax.lax.psum((change, jnp.sum(change**2, axis=1, keepdims=True)), AXIS)
    total_square = jnp.sum(total**2, axis=1, keepdims=True)
    return before + total * jnp.where(total_square > squares, squares / total_square, 1)


def merge_tables(before: Table, after: Table) -> Table:
    """`merge_changes` in place, a slice at a time, which needs no further table-sized arrays."""
    rows = min(len(after), max(1, _VALUES_AT_ONCE // after.shape[1]))

    def merge_slice(index: Array, table: Table) -> Table:
        # The last slice overlaps the one before. Its merged rows are equal on all devices, and
        # merging equal rows again leaves them as they are.
        start = jnp.minimum(index * rows, len(table) - rows)
        slices = (jax.lax.dynamic_slice_in_dim(whole, start, rows) for whole in (before, table))
        return jax.lax.dynamic_update_slice_in_dim(table, merge_changes(*slices), start, 0)

    return jax.lax.fori_loop(0, math.ceil(len(after) / rows), merge_slice, after)
