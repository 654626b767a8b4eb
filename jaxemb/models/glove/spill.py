"""Adds up more entries of a sparse matrix than fit in memory, and gives its rows in order."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.sparse import csr_array

from jaxemb.batching import ranges_by_size

ENTRY = np.dtype([("row", "<i4"), ("column", "<i4"), ("value", "<f8")])

_BYTES_PER_ENTRY = 96  # As read, sorted, added and handed on.
_MAX_ENTRIES = 1 << 22  # However much memory is allowed.
_MIN_ENTRIES = 1024


class Rows(NamedTuple):
    """Consecutive rows of a matrix, each with its columns in order."""

    first: int
    values: csr_array

    def entries(self) -> np.ndarray:
        found = self.values.tocoo()
        entries = np.empty(found.nnz, ENTRY)
        entries["row"], entries["column"] = found.row + self.first, found.col
        entries["value"] = found.data
        return entries


def entries_at_once(memory: int) -> int:
    return min(max(memory // _BYTES_PER_ENTRY, _MIN_ENTRIES), _MAX_ENTRIES)


def sum_on_disk(
    batches: Iterable[np.ndarray],
    most: Int[np.ndarray, " R"],
    *,
    width: int,
    memory: int,
    scratch: Path,
) -> Iterator[Rows]:
    """Sums batches of ENTRY in any order, given the `most` columns that each row can have.

    Entries are dealt into files by row, so that each file's sum fits in `memory`.
    """
    limit = entries_at_once(memory)
    groups = list(ranges_by_size(most, limit))
    group_of = np.repeat(np.arange(len(groups), dtype=np.int32), list(map(len, groups)))
    for entries in batches:
        homes = group_of[entries["row"]]
        if (homes[1:] < homes[:-1]).any():
            order = homes.argsort(kind="stable")
            entries, homes = entries[order], homes[order]
        starts = np.flatnonzero(np.diff(homes, prepend=-1))
        for home, part in zip(homes[starts], np.split(entries, starts)[1:], strict=True):
            with (scratch / str(home)).open("ab") as file:
                file.write(part.data)

    for home, rows in enumerate(groups):
        if not (path := scratch / str(home)).exists():
            continue
        total = csr_array((len(rows), width))
        with path.open("rb") as file:
            while len(entries := np.fromfile(file, ENTRY, limit)):
                places = (entries["row"] - rows.start, entries["column"])
                total += csr_array((entries["value"], places), total.shape)
        path.unlink()
        yield Rows(rows.start, total)
