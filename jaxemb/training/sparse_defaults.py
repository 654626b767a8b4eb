"""The settings of a model of tables that depend on the devices."""

import math
from typing import Any, NamedTuple, TypeVar

from jaxemb.distributed.parallel import Hardware
from jaxemb.errors import JaxembError
from jaxemb.training.config import SparseConfig

Sparse = TypeVar("Sparse", bound=SparseConfig)
_ACCELERATOR_ROUNDS = 480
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


def cores_worth_merging(examples: int, rounds: int, merge: int) -> int:
    """The most devices that spend a third of their time on steps. `merge` is its cost in examples.

    Each device merges whole tables, so more devices shorten only the steps.
    """
    return 2 * examples // (rounds * merge)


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
