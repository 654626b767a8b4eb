"""Chooses the sequences of each batch and packs them into rows, in few shapes and little padding.

For training, the instances are sorted by length and cut into as many bands as a batch has slots.
Each slot draws from its own band, so every step has about the same lengths, and one packing of the
bands' longest serves all. A few very long instances get steps of their own.

A step has M micro-batches, each with E slots for an instance of K sequences.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxemb.batching import round_up
from jaxemb.data.batches import NOTHING
from jaxemb.distributed.parallel import Hardware
from jaxemb.finetuning.sequences import Inputs, Instance, Packed, PackedRows, pack
from jaxemb.inference.packing import fill_rows, widths_from
from jaxemb.nn.self_attention import LengthBuckets

Lengths = Int[np.ndarray, "I K"]
Sizes = Int[np.ndarray, "M E K"]

_USUAL_DIM = 128
_LEAST_SAVING = 0.15
_LEAST_VALUES_AT_ONCE = 3072 * 128  # So a narrow transformer takes more tokens.
_WIDTHS_TRIED = 12
_MOST_BUCKETS = 5
_COST_OF_BUCKETING = 0.1  # A token's, which is copied there and back.

# For prediction.
_NARROWEST = 64
_TOKENS_FOR_A_SLOT = 8  # A batch has slots for sequences of this mean length.
_BATCHES_FOR_A_SHAPE = 50  # Fewer do not repay compiling a narrower one.


class _Limits(NamedTuple):
    """In tokens, on one device. The costs are as long as compiling takes."""

    trained_at_once: int
    predicted_at_once: int
    multiple: int  # Of a row's width.
    cost_of_a_shape: float
    cost_of_buckets: float


_CPU = _Limits(2048, 1024, 8, 200_000, 100_000)
_ACCELERATOR = _Limits(16_384, 16_384, 64, 5_000_000, math.inf)  # Fused attention wants rows.


class Layout(NamedTuple):
    """Where the sequences of each slot go."""

    starts: Sizes  # Through a micro-batch's rows end to end.
    shape: tuple[int, int]  # A micro-batch's rows and their width.
    cost: float  # Of a step, in tokens that attend to nothing.
    buckets: LengthBuckets | None = None  # Without segment ids, which change with each step.


class LengthGroup(NamedTuple):
    """Instances whose steps have one shape."""

    bands: Int[np.ndarray, "J steps"]
    slots: Int[np.ndarray, "M E"]  # The band of each.
    layout: Layout

    @property
    def padded_tokens(self) -> int:
        return len(self.slots) * math.prod(self.layout.shape)


class BatchSampler:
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
        for_narrow = _LEAST_VALUES_AT_ONCE // transformer_dim if transformer_dim else 0
        at_once = max(limits.trained_at_once, for_narrow)

        def group(chosen: np.ndarray, devices: int = 1, micro: int | None = None) -> LengthGroup:
            count = math.ceil(len(chosen) / batch_size)
            padded = np.pad(chosen, (0, -len(chosen) % count), constant_values=NOTHING)
            bands = padded.reshape(-1, count)
            slots, sizes = _micro_batches(bands, lengths, devices, micro, at_once)
            options = [in_rows(sizes, limits.multiple, doubling)]
            if transformer_dim:
                bucketed = in_buckets(sizes, limits.multiple, doubling)
                compiling = limits.cost_of_buckets / (epochs * count)
                options.append(bucketed._replace(cost=bucketed.cost + compiling))
            return LengthGroup(bands, slots, min(options, key=lambda layout: layout.cost))

        def cost(*parts: np.ndarray) -> float:
            """On one device, so that the batches are the same on any number."""
            return epochs * sum(one.bands.shape[1] * one.layout.cost for one in map(group, parts))

        order = np.lexsort((np.random.default_rng(seed).random(len(lengths)), -lengths.max(axis=1)))
        split = np.split(order, _number_of_long(lengths[order], batch_size, doubling))
        whole = cost(order)
        pays = whole - cost(*split) > max(limits.cost_of_a_shape, _LEAST_SAVING * whole)
        parts = split if pays else [order]
        self.groups = [group(part, hardware.devices, accumulate) for part in parts]
        self._epoch = functools.lru_cache(maxsize=2)(self._make_epoch)

    def _make_epoch(self, epoch: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each step's group, and its instances."""
        rng = np.random.default_rng([self._seed, epoch])
        steps = []
        for number, group in enumerate(self.groups):
            dealt = rng.permuted(group.bands, axis=1).T
            steps += [(number, np.append(step, NOTHING)[group.slots]) for step in dealt]
        groups, instances = zip(*(steps[n] for n in rng.permutation(len(steps))), strict=True)
        return np.array(groups), list(instances)

    def steps_alike(self, step: int) -> int:
        epoch, first = divmod(step, self.steps_per_epoch)
        groups = self._epoch(epoch)[0][first:]
        return int(np.append(groups != groups[0], True).argmax())

    def instances(self, steps: range) -> tuple[LengthGroup, Int[np.ndarray, "S M E"]]:
        """For steps that are alike. NOTHING is an empty slot."""
        epoch, first = divmod(steps.start, self.steps_per_epoch)
        groups, instances = self._epoch(epoch)
        return self.groups[groups[first]], np.stack(instances[first : first + len(steps)])


def training_batches(
    sampler: BatchSampler,
    inputs: Inputs,
    instances: Sequence[Instance],
    hardware: Hardware,
    steps: range,
) -> tuple[PackedRows, np.ndarray]:
    """This host's rows and targets, with axes [step, micro-batch, ...]."""
    (_, _, layout), chosen = sampler.instances(steps)
    chosen, each = hardware.own(chosen), inputs.lengths.shape[1]
    sequences = chosen[..., None] * each + np.arange(each)
    sequences = np.where(chosen[..., None] == NOTHING, NOTHING, sequences)
    starts, buckets = jax.tree.map(
        lambda array: hardware.own(np.broadcast_to(array, (len(steps), *array.shape))),
        (layout.starts, layout.buckets),
    )
    flat = (*chosen.shape[:2], -1)
    rows = pack(inputs, sequences.reshape(flat), starts.reshape(flat), layout.shape).rows
    rows = rows._replace(buckets=buckets)
    return rows, _targets(instances, chosen, rows.longest)


def prediction_batches(inputs: Inputs, hardware: Hardware) -> Iterator[Packed]:
    """The longest first, and shorter ones in the room that they leave. Axis 0 is the devices."""
    tokens = (_CPU if hardware.platform == "cpu" else _ACCELERATOR).predicted_at_once
    waiting = sorted((size, n) for n, size in enumerate(inputs.lengths.ravel().tolist()) if size)
    left, width = len(inputs.tokens), 0
    are_few = left <= tokens * hardware.devices / 2
    while waiting:
        needed = widths_from(max(waiting[-1][0], _NARROWEST))[0]
        if not width or (2 * needed <= width and left > _BATCHES_FOR_A_SHAPE * tokens):
            width = needed
        rows = 1 if are_few else max(1, tokens // width)
        sequences = np.full((hardware.devices, rows * width // _TOKENS_FOR_A_SLOT), NOTHING)
        starts = np.zeros_like(sequences)
        for device in range(hardware.devices):
            filled = fill_rows(waiting, rows, width, most=sequences.shape[1])
            for slot, (sequence, row, columns) in enumerate(filled):
                sequences[device, slot] = sequence
                starts[device, slot] = row * width + columns.start
        yield (packed := pack(inputs, sequences, starts, (rows, width)))
        left -= len(packed.in_rows)


def in_rows(sizes: Sizes, multiple: int, doubling: int) -> Layout:
    """Attention grows with the width of a row, and at `doubling` costs as much as all else."""

    def layout_at(width: int) -> Layout:
        starts = np.stack([_first_fit(one.ravel(), width) for one in sizes]).reshape(sizes.shape)
        rows = math.ceil((starts + sizes).max() / width)
        return Layout(starts, (rows, width), len(sizes) * rows * width * (1 + width / doubling))

    least = round_up(int(sizes.max()), multiple)
    options = (layout_at(least + n * multiple) for n in range(_WIDTHS_TRIED))
    return min(options, key=lambda layout: layout.cost)


def _first_fit(sizes: Int[np.ndarray, " S"], width: int) -> Int[np.ndarray, " S"]:
    """First-fit-decreasing bin packing."""
    filled, starts = np.zeros((2, len(sizes)), int)
    for slot in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]:
        row = (filled + sizes[slot] <= width).argmax()
        starts[slot] = row * width + filled[row]
        filled[row] += sizes[slot]
    return starts


def in_buckets(sizes: Sizes, multiple: int, doubling: int) -> Layout:
    """The sequences run on from row to row, and go into length buckets for attention alone."""
    flat = sizes.reshape(len(sizes), -1)
    starts, length = flat.cumsum(axis=1) - flat, round_up(flat.sum(axis=1).max(), multiple)
    ranked = np.argsort(-flat, axis=1, kind="stable")[:, : np.count_nonzero(flat, axis=1).max()]
    widths = _few_widths(round_up(np.take_along_axis(flat, ranked, 1).max(axis=0), multiple))
    firsts = np.minimum(np.take_along_axis(starts, ranked, 1), length - widths)
    windows = tuple(
        (firsts[:, widths == width, None] + np.arange(width)).astype(np.int32)
        for width in np.unique(widths)[::-1]
    )
    back = np.zeros((len(flat), length), np.int32)
    for n, slots in enumerate(ranked):
        shifts = np.zeros(flat.shape[1], int)
        shifts[slots] = widths.cumsum() - widths - firsts[n]
        back[n, : flat[n].sum()] = shifts.repeat(flat[n]) + np.arange(flat[n].sum())
    cost = len(flat) * (length + (widths * (_COST_OF_BUCKETING + widths / doubling)).sum())
    shape = (multiple, int(length) // multiple)  # XLA's CPU sums are far slower over a single row.
    buckets = LengthBuckets(None, windows, back.reshape(-1, *shape))
    return Layout(starts.reshape(sizes.shape), shape, cost, buckets)


def _few_widths(needed: Int[np.ndarray, " S"]) -> Int[np.ndarray, " S"]:
    """Rounds falling widths up to a few of themselves. Each new bucket is where it saves most."""
    widths = np.full_like(needed, needed[0])
    for _ in range(_MOST_BUCKETS - 1):
        options = (np.where(needed <= new, np.minimum(widths, new), widths) for new in {*needed})
        widths = min(options, key=lambda option: ((option**2).sum(), option.tolist()))
    return widths


def _number_of_long(lengths: Lengths, batch_size: int, doubling: int) -> list[int]:
    """How many of these, which are sorted, are best set apart, if there are enough to split."""

    def cost(group: Lengths) -> float:
        steps, width = math.ceil(len(group) / batch_size), int(group.max())
        longest = np.maximum.reduceat(group, np.arange(0, len(group), steps))
        return steps * (longest.sum() + width / 2) * (1 + width / doubling)

    sizes = (batch_size << n for n in itertools.count())
    counts = itertools.takewhile(lambda count: 2 * count < len(lengths), sizes)
    return sorted(counts, key=lambda count: cost(lengths[:count]) + cost(lengths[count:]))[:1]


def _micro_batches(
    bands: np.ndarray, lengths: Lengths, devices: int, accumulate: int | None, at_once: int
) -> tuple[Int[np.ndarray, "M E"], Sizes]:
    """Each slot's band, and the most tokens that its sequences have."""
    sizes = np.where((bands == NOTHING)[..., None], 0, lengths[bands]).max(axis=1)
    needed = min(math.ceil(sizes.sum() / at_once), len(sizes))
    count = devices * (accumulate or math.ceil(needed / devices))
    # Dealt there and back, so that the micro-batches weigh alike.
    in_a_line = np.pad(np.arange(len(sizes)), (0, -len(sizes) % count), constant_values=NOTHING)
    slots = in_a_line.reshape(-1, count)
    slots[1::2] = slots[1::2, ::-1].copy()
    return slots.T, np.pad(sizes, ((0, 1), (0, 0)))[slots.T]


def _targets(instances: Sequence[Instance], chosen: np.ndarray, width: int) -> np.ndarray:
    """An empty slot has a valid target, which does not count. Tags are padded with NOTHING."""
    first = np.asarray(instances[0].target)
    are_tags = instances[0].words is not None
    shape = (chosen.size, *((width,) if are_tags else first.shape))
    targets = np.full(shape, NOTHING * are_tags, jax.dtypes.canonicalize_dtype(first.dtype))
    for slot, number in enumerate(chosen.ravel().tolist()):
        if number != NOTHING:
            target = instances[number].target
            targets[(slot, slice(len(target))) if are_tags else slot] = target
    return targets.reshape(*chosen.shape, *shape[1:])
