"""Counts X: a pair of words at distance k adds 1/k to both X[i, j] and X[j, i].

Unknown words are removed before distances are measured, and a line end closes the window. The
weights are scaled to whole numbers, so their sums are exact and no order of adding changes them.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse import csr_array

from jaxemb.batching import ranges_by_size
from jaxemb.data.corpus import LINE_END, UNKNOWN, Corpus

# Up to this window 1/k is exact. Beyond it, a weight may be off by a part in two million.
_SCALE = math.lcm(*range(1, 23))
# Half of the memory holds a piece of the corpus, and half the windows being added up.
_BYTES_PER_TOKEN = 24
_BYTES_PER_NEIGHBOUR = 64
_MAX_NEIGHBOURS = 1 << 20  # However much memory is allowed.
_MIN_TOKENS = 64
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


def count_rows(
    corpus: Corpus, *, window: int, memory: int, scratch: Path, report: Callable[[int], None]
) -> Iterator[Rows]:
    """The rows of X in order. A corpus too large for `memory` is counted in parts, via `scratch`.

    `report` is given the number of tokens counted so far.
    """
    size = len(corpus.vocabulary)
    piece_size = max(_MIN_TOKENS, memory // 2 // _BYTES_PER_TOKEN)
    at_once = max(_MIN_TOKENS, min(memory // 2 // _BYTES_PER_NEIGHBOUR, _MAX_NEIGHBOURS) // window)

    def partial_rows() -> Iterator[Rows]:
        done = 0
        for ids in _pieces(corpus, piece_size, window):
            for tokens, rows in _count_piece(ids, size, window, at_once):
                report(done := done + tokens)
                yield rows

    found = partial_rows()
    if corpus.summary.ids > piece_size:
        most = np.minimum(2 * window * corpus.vocabulary.new_counts, size)
        entries = (rows.entries() for rows in found)
        found = sum_on_disk(entries, most, width=size, memory=memory // 2, scratch=scratch)
    return (Rows(first, values / _SCALE) for first, values in found)


def _pieces(corpus: Corpus, size: int, window: int) -> Iterator[Int[np.ndarray, " N"]]:
    """Runs of known tokens. The `window` ids at each end of a run are only context for the rest."""
    edge = np.full(window, LINE_END, np.int32)
    carried = edge
    for number, ids in enumerate(corpus.blocks(size), 1):
        last = number * size >= corpus.summary.ids
        ids = np.concatenate([carried, ids[ids != UNKNOWN], edge[: window * last]])
        if len(ids) > 2 * window:
            yield ids
        carried = ids[-2 * window :].copy()


def _count_piece(
    ids: Int[np.ndarray, " N"], size: int, window: int, at_once: int
) -> Iterator[tuple[int, Rows]]:
    """Visits the tokens word by word, so that each row is finished before the next begins."""
    windows = sliding_window_view(ids, 2 * window + 1)
    centres = ids[window:-window]
    # One sort of word and place together is several times faster than a stable argsort.
    keys = centres.astype(np.int64)
    keys <<= 32
    keys += np.arange(len(keys), dtype=np.uint32)
    keys.sort()
    starts = keys.searchsorted(np.arange(size + 1, dtype=np.int64) << 32)
    for words in ranges_by_size(np.diff(starts), at_once):
        bounds = starts[words.start : words.stop + 1]
        total = csr_array((len(words), size))
        for start in range(bounds[0], bounds[-1], at_once):
            stop = min(start + at_once, bounds[-1])
            around = windows[keys[start:stop] & 0xFFFFFFFF]
            total += _sum_windows(around, bounds.clip(start, stop) - start, size)
        yield bounds[-1] - bounds[0], Rows(words.start, total)


def _sum_windows(
    windows: Int[np.ndarray, "N W"], bounds: Int[np.ndarray, " R"], size: int
) -> csr_array:
    """Row r adds up the windows from bounds[r] to bounds[r + 1], as a sparse matrix product."""
    number, width = windows.shape
    weights = _weights(windows)
    offsets = np.arange(number + 1, dtype=np.int32)
    neighbours = (weights.ravel(), np.maximum(windows, 0).ravel(), offsets * width)
    owners = (np.ones(number), offsets[:-1], bounds.astype(np.int32))
    product = csr_array(owners, (len(bounds) - 1, number)) @ csr_array(neighbours, (number, size))
    product.sort_indices()
    return product


def _weights(windows: Int[np.ndarray, "N W"]) -> Float[np.ndarray, "N W"]:
    """Scaled 1/k for each neighbour, and 0 for the centre and from a line end outwards."""
    centre = windows.shape[1] // 2
    distances = np.abs(np.arange(-centre, centre + 1))
    same_line = windows != LINE_END
    cut = np.flatnonzero(~same_line.all(axis=1))
    for outwards in (slice(centre, None), slice(centre, None, -1)):
        same_line[cut, outwards] = np.logical_and.accumulate(same_line[cut, outwards], axis=1)
    return same_line * np.where(distances, np.round(_SCALE / np.maximum(distances, 1)), 0)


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
                indices = (entries["row"] - rows.start, entries["column"])
                total += csr_array((entries["value"], indices), total.shape)
        path.unlink()
        yield Rows(rows.start, total)
