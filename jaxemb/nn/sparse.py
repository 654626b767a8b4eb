"""Products of a sparse matrix and a table: for each of its rows, a weighted sum of some vectors."""

import math
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.sparse import csr_array

from jaxemb.batching import round_up
from jaxemb.distributed.parallel import for_cpu

_RUN = 4  # Adding up a few vectors before each scatter makes a CPU three times as fast.
_CPU_RUNS_AT_ONCE, _ACCELERATOR_RUNS_AT_ONCE = 512, 32_768
_IN_BOUNDS = "promise_in_bounds"


class SparseMatrix(NamedTuple):
    """Short runs of one row's entries, in G groups of N runs that are taken at once."""

    rows: Int[Any, "G N"]
    columns: Int[Any, "G N S"]
    values: Float[Any, "G N S"]

    @classmethod
    def of(cls, matrix: Any, shape: tuple[int, int] | None = None) -> Self:
        """From one of SciPy's. `shape` is G and N, which must leave room for its `count_runs`."""
        sizes = np.diff((matrix := csr_array(matrix)).indptr)
        room, shape = round_up(sizes, _RUN), shape or groups_of(count_runs(matrix))
        indices = np.arange(matrix.nnz) + (room.cumsum() - room - matrix.indptr[:-1]).repeat(sizes)
        total = math.prod(shape) * _RUN
        rows, columns, values = (np.zeros(total, kind) for kind in (np.int32, np.int32, np.float32))
        rows[indices] = np.arange(len(sizes)).repeat(sizes)
        columns[indices], values[indices] = matrix.indices, matrix.data
        whole = (*shape, _RUN)
        return cls(rows.reshape(whole)[..., 0], columns.reshape(whole), values.reshape(whole))

    def add_product(self, total: Float[Array, "R D"], table: Float[Array, "C D"]) -> Array:
        def add(total: Array, part: Any) -> tuple[Array, None]:
            sums = sum(
                part.values[:, entry, None] * table.at[part.columns[:, entry]].get(mode=_IN_BOUNDS)
                for entry in range(_RUN)
            )
            return total.at[part.rows].add(sums, mode=_IN_BOUNDS), None

        return jax.lax.scan(add, total, self)[0]


def count_runs(matrix: Any) -> int:
    return int(round_up(np.diff(csr_array(matrix).indptr), _RUN).sum()) // _RUN


def groups_of(runs: int, devices: int = 1) -> tuple[int, int]:
    """A shape with room for so many runs, whose groups divide over the devices."""
    most = _CPU_RUNS_AT_ONCE if for_cpu() else _ACCELERATOR_RUNS_AT_ONCE
    at_once = min(most, round_up(math.ceil(max(1, runs) / devices), _CPU_RUNS_AT_ONCE))
    return round_up(math.ceil(max(1, runs) / at_once), devices), at_once
