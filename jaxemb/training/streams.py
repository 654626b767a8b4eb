"""The batches of a model of tables, as streams side by side, so that a host reads only its own.

Each stream has a part of the corpus, and fills the same columns of every step. The batches depend
on the number of streams, which a run keeps, and not on its hosts or devices.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxemb.batching import round_up
from jaxemb.data.token_files import Ids
from jaxemb.distributed.parallel import AXIS, Hardware
from jaxemb.errors import JaxembError
from jaxemb.training.config import SparseConfig
from jaxemb.training.learner import Job, State, Steps, Sums
from jaxemb.training.sharding import held

Sparse = TypeVar("Sparse", bound=SparseConfig)

_ACCELERATOR_ROUNDS = 480
_WORKING_BYTES = 2 << 30
_SHORT_RUN = 16  # Its batches are less than the usual ones by so many times.


def with_shards(config: Sparse, hardware: Hardware, *, state_bytes: int) -> Sparse:
    """Rounds need the tables twice over, and room to work. Sharded tables take no rounds."""
    is_crowded = hardware.platform != "cpu" and state_bytes > hardware.memory / 3
    may = hardware.devices > 1 and config.local_steps in (None, 1)
    return config.filled(split_state=is_crowded and may)


class StepSizes(NamedTuple):
    """What keeps a model's vectors as good on accelerators as on a CPU."""

    batch: int  # Examples for each device, in a long run.
    min_steps: int  # A shorter run takes smaller batches, to have so many.
    min_steps_apart: int  # Likewise for several devices, which each take steps of their own.


def accelerator_batch(
    config: SparseConfig, hardware: Hardware, sizes: StepSizes, examples: int | None
) -> tuple[int, bool]:
    """Each device's batch in a run of so many `examples`, and whether they share every step.

    Large steps cost a short run its quality, and save it no time worth having. Nor do rounds, so
    the devices of a very short run take one device's steps between them, as sharded tables must.
    """
    devices, total = hardware.devices, math.inf if examples is None else examples
    alone = int(min(sizes.batch, total / sizes.min_steps))
    apart = int(min(alone, total / sizes.min_steps_apart / devices))
    is_short = devices > 1 and apart < sizes.batch // _SHORT_RUN and not config.local_steps
    shared = bool(config.split_state) or is_short or config.local_steps == 1
    return alone // devices if shared else apart, shared


def min_rounds(hardware: Hardware, usual: int) -> int:
    """Each merge holds back what all devices have learnt alike. Accelerators can afford more."""
    return usual if hardware.platform == "cpu" or hardware.devices == 1 else _ACCELERATOR_ROUNDS


def round_settings(
    config: SparseConfig, hardware: Hardware, *, examples: int, steps: int
) -> dict[str, Any]:
    """The `steps` of a round, and streams that divide a step's `examples`."""
    steps = 1 if config.split_state else config.local_steps or max(1, steps)
    if config.streams and examples % config.streams:
        raise JaxembError(
            f"--streams {config.streams} does not divide a step's {examples:,} blocks. "
            "Change it, or --batch-size."
        )
    # Steps that are shared give one device's result, which takes one device's batches.
    streams = math.gcd(hardware.devices if steps > 1 else 1, examples)
    return {"local_steps": steps, "streams": streams, "split_state": False}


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
