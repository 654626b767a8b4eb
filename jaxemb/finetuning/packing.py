"""Packs sequences of known lengths into rows of one shape, at the least cost."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.batching import round_up
from jaxemb.data.batches import NOTHING
from jaxemb.distributed.parallel import Hardware
from jaxemb.nn.self_attention import LengthBuckets

# A step is in P parts, each with E seats for K sequences.
Sizes = Int[np.ndarray, "P E K"]

_WIDTHS_TRIED = 12
_MOST_SHELVES = 5
_COST_OF_SHELVING = 0.1  # A token's, which is copied there and back.


class Seating(NamedTuple):
    starts: Sizes  # Through a part's rows end to end.
    shape: tuple[int, int]  # A part's rows and their width.
    cost: float  # Of a step, in tokens that attend to nothing.
    shelves: LengthBuckets | None = None  # Without their groups, which change with each step.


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
    shelves = LengthBuckets(None, places, back.reshape(-1, *shape))
    return Seating(starts.reshape(sizes.shape), shape, cost, shelves)


def _few_widths(needed: Int[np.ndarray, " S"]) -> Int[np.ndarray, " S"]:
    """Rounds falling widths up to a few of themselves. Each new shelf is where it saves most."""
    widths = np.full_like(needed, needed[0])
    for _ in range(_MOST_SHELVES - 1):
        options = (np.where(needed <= new, np.minimum(widths, new), widths) for new in {*needed})
        widths = min(options, key=lambda option: ((option**2).sum(), option.tolist()))
    return widths


# The instances are sorted by length and cut into as many strata as a batch has instances. A step
# takes one from each stratum, so every step has about the same lengths, and one packing of the
# strata's longest into rows serves all. A few very long instances get steps of their own.


Lengths = Int[np.ndarray, "I K"]

_USUAL_DIM = 128
_LEAST_SAVING = 0.15
_LEAST_VALUES_AT_ONCE = 3072 * 128  # So a narrow transformer takes more tokens.


class Limits(NamedTuple):
    """In tokens. The costs are as long as compiling takes."""

    at_once: int  # On one device.
    multiple: int  # Of a row's width.
    cost_of_a_shape: float
    cost_of_shelves: float


_CPU = Limits(2048, 8, 200_000, 100_000)
_ACCELERATOR = Limits(16_384, 64, 5_000_000, math.inf)  # Its fused attention wants whole rows.


class Tier(NamedTuple):
    """Steps of one shape. A step is in P parts, each with E seats."""

    members: Int[np.ndarray, "J steps"]  # By stratum.
    strata: Int[np.ndarray, "P E"]
    seating: Seating


class Schedule:
    """An epoch visits each instance once. The order depends on the seed and the step alone."""

    def __init__(
        self,
        lengths: Lengths,
        hardware: Hardware,
        *,
        batch_size: int,
        steps: int,
        accumulate: int | None,
        seed: int,
        transformer_dim: int | None = None,
    ) -> None:
        limits = _CPU if hardware.platform == "cpu" else _ACCELERATOR
        self.steps_per_epoch, self._seed = math.ceil(len(lengths) / batch_size), seed
        epochs, doubling = steps / self.steps_per_epoch, 4 * (transformer_dim or _USUAL_DIM)
        at_once = max(limits.at_once, _LEAST_VALUES_AT_ONCE // (transformer_dim or math.inf))

        def tier(chosen: np.ndarray, devices: int = 1, accumulate: int | None = None) -> Tier:
            members = _strata(chosen, batch_size)
            strata, sizes = _parts(members, lengths, devices, accumulate, at_once)
            options = [in_rows(sizes, limits.multiple, doubling)]
            if transformer_dim:
                shelved = on_shelves(sizes, limits.multiple, doubling)
                compiling = limits.cost_of_shelves / (epochs * members.shape[1])
                options.append(shelved._replace(cost=shelved.cost + compiling))
            return Tier(members, strata, min(options, key=lambda seating: seating.cost))

        def cost(*tiers: np.ndarray) -> float:
            """On one device, so that the batches are the same on any number."""
            return epochs * sum(one.members.shape[1] * one.seating.cost for one in map(tier, tiers))

        order = np.lexsort((np.random.default_rng(seed).random(len(lengths)), -lengths.max(axis=1)))
        split = np.split(order, _number_of_long(lengths[order], batch_size, doubling))
        whole = cost(order)
        pays = whole - cost(*split) > max(limits.cost_of_a_shape, _LEAST_SAVING * whole)
        self.tiers = [
            tier(one, hardware.devices, accumulate) for one in (split if pays else [order])
        ]
        self._epoch = functools.lru_cache(maxsize=2)(self._make_epoch)

    def _make_epoch(self, epoch: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each step's tier, and its instances."""
        rng = np.random.default_rng([self._seed, epoch])
        steps = []
        for number, tier in enumerate(self.tiers):
            dealt = rng.permuted(tier.members, axis=1).T
            steps += [(number, np.append(step, NOTHING)[tier.strata]) for step in dealt]
        tiers, instances = zip(*(steps[n] for n in rng.permutation(len(steps))), strict=True)
        return np.array(tiers), list(instances)

    def steps_alike(self, step: int) -> int:
        epoch, first = divmod(step, self.steps_per_epoch)
        tiers = self._epoch(epoch)[0][first:]
        return int(np.append(tiers != tiers[0], True).argmax())

    def instances(self, steps: range) -> tuple[Tier, Int[np.ndarray, "S P E"]]:
        """For steps that are alike. NOTHING is an empty seat."""
        epoch, first = divmod(steps.start, self.steps_per_epoch)
        tiers, instances = self._epoch(epoch)
        return self.tiers[tiers[first]], np.stack(instances[first : first + len(steps)])


def _strata(members: np.ndarray, batch_size: int) -> Int[np.ndarray, "J steps"]:
    steps = math.ceil(len(members) / batch_size)
    return np.pad(members, (0, -len(members) % steps), constant_values=NOTHING).reshape(-1, steps)


def _number_of_long(lengths: Lengths, batch_size: int, doubling: int) -> list[int]:
    """How many of these, which are sorted, are best set apart, if there are enough to part."""

    def cost(tier: Lengths) -> float:
        steps, width = math.ceil(len(tier) / batch_size), int(tier.max())
        longest = np.maximum.reduceat(tier, np.arange(0, len(tier), steps))
        return steps * (longest.sum() + width / 2) * (1 + width / doubling)

    counts = itertools.takewhile(
        lambda n: 2 * n < len(lengths), (batch_size << n for n in range(32))
    )
    return sorted(counts, key=lambda count: cost(lengths[:count]) + cost(lengths[count:]))[:1]


def _parts(
    members: np.ndarray, lengths: Lengths, devices: int, accumulate: int | None, at_once: float
) -> tuple[Int[np.ndarray, "P E"], Int[np.ndarray, "P E K"]]:
    """Each seat's stratum, and the most tokens that its sequences have."""
    sizes = np.where((members == NOTHING)[..., None], 0, lengths[members]).max(axis=1)
    needed = min(math.ceil(sizes.sum() / at_once), len(sizes))
    parts = devices * (accumulate or math.ceil(needed / devices))
    # Dealt there and back, so that the parts weigh alike.
    in_a_line = np.pad(np.arange(len(sizes)), (0, -len(sizes) % parts), constant_values=NOTHING)
    strata = in_a_line.reshape(-1, parts)
    strata[1::2] = strata[1::2, ::-1].copy()
    return strata.T, np.pad(sizes, ((0, 1), (0, 0)))[strata.T]
