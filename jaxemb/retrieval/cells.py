"""Overlapping cells of similar vectors, by k-means, so that only those in one cell need meet."""

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from jaxemb.progress import Meter
from jaxemb.vectors.table import unit

Rows = Int[np.ndarray, " _"]

_CELLS_OF_A_ROW, _CELLS_TO_THE_ROOT = 4, 4
_SAMPLED_FOR_A_CELL, _ITERATIONS, _PRODUCTS_AT_ONCE = 12, 5, 1 << 22


def partition(
    rows: Rows, read: Callable[[Rows], Float[np.ndarray, "N D"]], *, progress: bool = True
) -> list[Rows]:
    """Each cell's rows, in their order. `read` gives the vectors of some rows."""
    rng, count = np.random.default_rng(0), int(_CELLS_TO_THE_ROOT * math.sqrt(len(rows)))
    sample = read(rng.choice(rows, min(len(rows), _SAMPLED_FOR_A_CELL * count), replace=False))
    # The means of word vectors all point much the same way, and differ in what is left.
    sample -= (mean := sample.mean(axis=0))
    centres, step = _k_means(sample, count), max(1, _PRODUCTS_AT_ONCE // count)
    cells = np.zeros((len(rows), _CELLS_OF_A_ROW), np.min_scalar_type(count))
    with Meter("partitioning", total=len(rows), visible=progress) as meter:
        for start in range(0, len(rows), step):
            products = (read(rows[start : start + step]) - mean) @ centres.T
            for nearest in cells[start : start + step].T:
                nearest[:] = products.argmax(axis=1)
                products[np.arange(len(nearest)), nearest] = -np.inf
            meter.update(done := start + len(products), f"{done:,} texts")
    members = rows[np.argsort(cells, axis=None, kind="stable") // _CELLS_OF_A_ROW]
    return np.split(members, np.bincount(cells.ravel()).cumsum()[:-1])


def _k_means(sample: Float[np.ndarray, "N D"], count: int) -> Float[np.ndarray, "C D"]:
    """Centres of length 1, from the first rows of a shuffled sample."""
    from scipy.sparse import csc_array

    centres, size = unit(sample[:count]), len(sample)
    for _ in range(_ITERATIONS):
        parts = np.array_split(sample, 1 + size * count // _PRODUCTS_AT_ONCE)
        nearest = np.concatenate([(part @ centres.T).argmax(axis=1) for part in parts])
        members = csc_array((np.ones(size, "f4"), nearest, np.arange(size + 1)), (count, size))
        centres = unit(members @ sample)
    return centres
