"""Packs sequences of known lengths into rows of one shape, at the least cost."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.batching import round_up
from jaxemb.nn.attention import Shelves

# A step is in P parts, each with E seats for K sequences.
Sizes = Int[np.ndarray, "P E K"]

_WIDTHS_TRIED = 12
_MOST_SHELVES = 5
_COST_OF_SHELVING = 0.1  # A token's, which is copied there and back.


class Seating(NamedTuple):
    starts: Sizes  # Through a part's rows end to end.
    shape: tuple[int, int]  # A part's rows and their width.
    cost: float  # Of a step, in tokens that attend to nothing.
    shelves: Shelves | None = None  # Without their groups, which change with each step.


def in_rows(sizes: Sizes, multiple: int, doubling: int) -> Seating:
    """Attention grows with the width of a row, and at `doubling` costs as much as all else."""

    def packed(width: int) -> Seating:
        starts = np.stack([_first_fit(part.ravel(), width) for part in sizes]).reshape(sizes.shape)
        rows = math.ceil((starts + sizes).max() / width)
        return Seating(starts, (rows, width), len(sizes) * rows * width * (1 + width / doubling))

    least = round_up(int(sizes.max()), multiple)
    options = (packed(least + n * multiple) for n in range(_WIDTHS_TRIED))
    return min(options, key=lambda seating: seating.cost)


def _first_fit(sizes: Int[np.ndarray, " S"], width: int) -> Int[np.ndarray, " S"]:
    """The longest are seated first."""
    filled, starts = np.zeros((2, len(sizes)), int)
    for seat in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]:
        row = (filled + sizes[seat] <= width).argmax()
        starts[seat] = row * width + filled[row]
        filled[row] += sizes[seat]
    return starts


def on_shelves(sizes: Sizes, multiple: int, doubling: int) -> Seating:
    """The sequences run on from row to row, and are sorted onto shelves for attention alone."""
    flat = sizes.reshape(len(sizes), -1)
    starts, length = flat.cumsum(axis=1) - flat, round_up(flat.sum(axis=1).max(), multiple)
    ranked = np.argsort(-flat, axis=1, kind="stable")[:, : np.count_nonzero(flat, axis=1).max()]
    widths = _few_widths(round_up(np.take_along_axis(flat, ranked, 1).max(axis=0), multiple))
    firsts = np.minimum(np.take_along_axis(starts, ranked, 1), length - widths)
    places = tuple(
        (firsts[:, widths == width, None] + np.arange(width)).astype(np.int32)
        for width in np.unique(widths)[::-1]
    )
    back = np.zeros((len(flat), length), np.int32)
    for part, seats in enumerate(ranked):
        shifts = np.zeros(flat.shape[1], int)
        shifts[seats] = widths.cumsum() - widths - firsts[part]
        back[part, : flat[part].sum()] = shifts.repeat(flat[part]) + np.arange(flat[part].sum())
    cost = len(flat) * (length + (widths * (_COST_OF_SHELVING + widths / doubling)).sum())
    # XLA's CPU sums are many times as slow over a single row.
    shape = (multiple, int(length) // multiple)
    shelves = Shelves(None, places, back.reshape(-1, *shape))
    return Seating(starts.reshape(sizes.shape), shape, cost, shelves)


def _few_widths(needed: Int[np.ndarray, " S"]) -> Int[np.ndarray, " S"]:
    """Rounds falling widths up to a few of themselves. Each new shelf is where it saves most."""
    widths = np.full_like(needed, needed[0])
    for _ in range(_MOST_SHELVES - 1):
        options = (np.where(needed <= new, np.minimum(widths, new), widths) for new in {*needed})
        widths = min(options, key=lambda option: ((option**2).sum(), option.tolist()))
    return widths
