"""Packs sequences of any lengths into rows, in batches of a few shapes, with little padding."""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.batching import power_of_two

_NARROWEST, _USUAL = 16, 64
_WIDTHS_TRIED = 3
_COST_OF_A_WIDER_ROW = 0.03  # Attention grows with the width.


class Batch(NamedTuple):
    """A token attends within its segment, and counts its position from that. Padding's id is 0."""

    tokens: Int[np.ndarray, "B T"]
    segment_ids: Int[np.ndarray, "B T"]
    position_ids: Int[np.ndarray, "B T"]


class Segment(NamedTuple):
    """Where a sequence lies in a batch."""

    sequence: int
    row: int
    columns: slice


def pack(
    sequences: Sequence[np.ndarray], tokens: int, devices: int = 1
) -> Iterator[tuple[Batch, list[Segment]]]:
    """About `tokens` for each device, or one row once few are left. No sequence may be empty."""
    waiting = sorted((len(ids), index) for index, ids in enumerate(sequences))
    left = sum(length for length, _ in waiting)
    while waiting:
        options = []
        for rank, width in enumerate(widths_from(max(waiting[-1][0], min(left, _USUAL)))):
            rows = devices * (max(1, tokens // width) if left >= 0.75 * tokens else 1)
            segments = fill_rows(rest := waiting.copy(), rows, width)
            filled = sum(len(sequences[segment.sequence]) for segment in segments)
            worth = filled / (rows * width) - rank * _COST_OF_A_WIDER_ROW
            options.append((worth, -rank, (rows, width), segments, filled, rest))
        *_, shape, segments, filled, waiting = max(options)
        left -= filled
        batch = Batch(*np.zeros((3, *shape), np.int32))
        for segment_id, (index, row, columns) in enumerate(segments, 1):
            batch.tokens[row, columns] = sequences[index]
            batch.segment_ids[row, columns] = segment_id
            batch.position_ids[row, columns] = np.arange(len(sequences[index]))
        yield batch, segments


def widths_from(least: int) -> list[int]:
    """The next few of 16, 32, 64, 96, 128, 192, 256, 384 and so on."""
    power = power_of_two(least, _NARROWEST)
    widths = [power * quarters // 4 for quarters in (3, 4, 6, 8, 12)]
    usable = [w for w in widths if w >= least and (w > _USUAL or w == power_of_two(w, _NARROWEST))]
    return usable[:_WIDTHS_TRIED]


def fill_rows(
    waiting: list[tuple[int, int]], rows: int, width: int, most: float = math.inf
) -> list[Segment]:
    """Fills each row with the longest that still fit, taken out of the sorted (length, number)s."""
    segments: list[Segment] = []
    for row in range(rows):
        column = 0
        while len(segments) < most and (fits := bisect.bisect(waiting, (width - column + 1, -1))):
            length, index = waiting.pop(fits - 1)
            segments.append(Segment(index, row, slice(column, column + length)))
            column += length
    return segments
