"""The batches of a model of tables, as streams side by side, so that a host reads only its own.

Each stream has a part of the corpus, and fills the same columns of every step. The batches depend
on the number of streams, which a run keeps, and not on its hosts or devices.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxemb.batching import round_up
from jaxemb.data.corpus import Ids
from jaxemb.distributed.parallel import AXIS, Hardware
from jaxemb.training.learner import Job, State, Steps, Sums
from jaxemb.training.sharding import held

_WORKING_BYTES = 2 << 30


def side_by_side(
    read: Callable[[int], Any], hardware: Hardware, *, streams: int, width: int, blank: Any
) -> Any:
    """This host's columns, where `read(stream)` gives arrays [step, width, ...].

    `blank` has the values that fill each array until its columns divide over the devices.
    """
    share = hardware.share(round_up(streams * width, hardware.devices))
    first = min(share.start // width, streams - 1)
    found = [read(stream) for stream in range(first, min(math.ceil(share.stop / width), streams))]

    def join(filler: int, *parts: np.ndarray) -> np.ndarray:
        own = np.concatenate(parts, axis=1) if parts[1:] else parts[0]
        own = own[:, share.start - first * width : share.stop - first * width]
        if not (missing := share.stop - share.start - own.shape[1]):
            return own
        edges = [(0, 0), (0, missing)] + [(0, 0)] * (own.ndim - 2)
        return np.pad(own, edges, constant_values=filler)

    return jax.tree.map(join, blank, *found)


def side_by_side_on_device(draw: Callable[[Array], Any], *, streams: int, blank: Any) -> Any:
    """This device's columns of one step, where `draw(stream)` gives arrays [width, ...]."""
    devices, device = jax.lax.axis_size(AXIS), jax.lax.axis_index(AXIS)
    if streams == devices:
        return draw(device)

    def own(filler: int, every: Array) -> Array:
        columns = streams * every.shape[1]
        edges = [(0, -columns % devices)] + [(0, 0)] * (every.ndim - 2)
        whole = jnp.pad(every.reshape(columns, *every.shape[2:]), edges, constant_values=filler)
        each = len(whole) // devices
        return jax.lax.dynamic_slice_in_dim(whole, device * each, each)

    return jax.tree.map(own, blank, jax.vmap(draw)(jnp.arange(streams)))


@dataclass(frozen=True)
class OnDisk:
    """A constant of int32 in a file, which is opened only when it goes to the devices."""

    dtype: ClassVar[np.dtype] = np.dtype("<i4")

    file: Ids
    shape: tuple[int, ...]
    start: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.file.read(self.start, self.size).reshape(self.shape)


def fed_on_device(
    job: Job, hardware: Hardware, data: Any, draw: Callable[[Any, Array], Any]
) -> Job:
    """The job with a copy of `data` on each accelerator, if that leaves room. Otherwise as it was.

    NumPy makes a table's batches more slowly than one card takes them.
    `draw(data, step)` is one device's view, and gives its share of that step's batch.
    """
    learner = job.learner
    if hardware.platform == "cpu":
        return job
    state = held(learner.shapes(), learner.shards)
    # Only half of what is spare, since a device may pad an array's rows to twice their length.
    if held(data, 1) > (hardware.memory - 2 * state - _WORKING_BYTES) / 2:
        return job

    def advance(state: State, constants: Any, numbers: Array, steps: Steps) -> tuple[State, Sums]:
        own, data = constants
        return learner.advance(state, own, jax.vmap(draw, (None, 0))(data, numbers[:, 0]), steps)

    def numbers(steps: range) -> np.ndarray:
        return np.array(steps, np.int32)[:, None].repeat(hardware.devices // hardware.hosts, 1)

    drawing = learner._replace(advance=advance, constants=(learner.constants, data))
    return job._replace(learner=drawing, batches=dataclasses.replace(job.batches, read=numbers))
