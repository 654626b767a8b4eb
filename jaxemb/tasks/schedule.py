"""Batches by length, with little padding and in one shape or two.

The instances are sorted by length and cut into as many strata as a batch has instances. A step
takes one from each stratum, so every step has about the same lengths, and one packing of the
strata's longest into rows serves all. A few very long instances get steps of their own.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.contracts import Hardware
from jaxemb.training.shuffling import NOTHING

Lengths = Int[np.ndarray, "I K"]

_WIDTH_THAT_DOUBLES_COST = 512  # Attention grows with the width of a row.
_WIDTHS_TRIED = 12
_LEAST_SAVING = 0.15


class Limits(NamedTuple):
    """In tokens."""

    at_once: int  # On one device.
    multiple: int  # Of a row's width.
    cost_of_a_shape: int  # As long as compiling takes.


_CPU, _ACCELERATOR = Limits(2048, 8, 200_000), Limits(16_384, 64, 5_000_000)


class Tier(NamedTuple):
    """Steps of one shape. A step is in P parts, each with E seats for K sequences."""

    members: Int[np.ndarray, "J steps"]  # By stratum.
    strata: Int[np.ndarray, "P E"]
    starts: Int[np.ndarray, "P E K"]
    shape: tuple[int, int]  # A part's rows and their width.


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
    ) -> None:
        limits = _CPU if hardware.platform == "cpu" else _ACCELERATOR
        self.steps_per_epoch, self._seed = math.ceil(len(lengths) / batch_size), seed
        order = np.lexsort((np.random.default_rng(seed).random(len(lengths)), -lengths.max(axis=1)))
        worth = limits.cost_of_a_shape * self.steps_per_epoch / steps
        long = _number_of_long(lengths[order], batch_size, worth)
        self.tiers = [
            _tier(_strata(members, batch_size), lengths, hardware.devices, accumulate, limits)
            for members in np.split(order, [long] if long else [])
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


def _cost(tokens: float, width: int) -> float:
    return tokens * (1 + width / _WIDTH_THAT_DOUBLES_COST)


def _number_of_long(lengths: Lengths, batch_size: int, worth: float) -> int:
    """How many of these, which are sorted, to set apart. That must save `worth` in an epoch."""

    def cost(tier: Lengths) -> float:
        steps, width = math.ceil(len(tier) / batch_size), int(tier.max())
        longest = np.maximum.reduceat(tier, np.arange(0, len(tier), steps))
        return steps * _cost(longest.sum() + width / 2, width)

    counts = itertools.takewhile(
        lambda n: 2 * n < len(lengths), (batch_size << n for n in range(32))
    )
    costs = {count: cost(lengths[:count]) + cost(lengths[count:]) for count in counts}
    costs[0] = (whole := cost(lengths)) - max(worth, _LEAST_SAVING * whole)
    return min(costs, key=costs.__getitem__)


def _tier(
    members: np.ndarray, lengths: Lengths, devices: int, accumulate: int | None, limits: Limits
) -> Tier:
    sizes = np.where((members == NOTHING)[..., None], 0, lengths[members]).max(axis=1)
    needed = min(math.ceil(sizes.sum() / limits.at_once), len(sizes))
    parts = devices * (accumulate or math.ceil(needed / devices))
    # Dealt there and back, so that the parts weigh alike.
    strata = np.pad(np.arange(len(sizes)), (0, -len(sizes) % parts), constant_values=NOTHING)
    strata = strata.reshape(-1, parts)
    strata[1::2] = strata[1::2, ::-1].copy()
    seats = np.pad(sizes, ((0, 1), (0, 0)))[strata.T]

    def packed(width: int) -> Tier:
        starts = np.stack([_first_fit(part.ravel(), width) for part in seats]).reshape(seats.shape)
        return Tier(members, strata.T, starts, (math.ceil((starts + seats).max() / width), width))

    least = math.ceil(sizes.max() / limits.multiple)
    options = (packed((least + n) * limits.multiple) for n in range(_WIDTHS_TRIED))
    return min(options, key=lambda tier: _cost(math.prod(tier.shape), tier.shape[1]))


def _first_fit(sizes: Int[np.ndarray, " S"], width: int) -> Int[np.ndarray, " S"]:
    """Where each starts, through the rows end to end. The longest are seated first."""
    filled, starts = np.zeros((2, len(sizes)), int)
    for seat in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]:
        row = (filled + sizes[seat] <= width).argmax()
        starts[seat] = row * width + filled[row]
        filled[row] += sizes[seat]
    return starts
