"""Cuts a run into calls, after each of which the host waits, and a call into dispatches.

A dispatch is one run of the compiled program. On a CPU it is the whole call. An accelerator's has a
fixed number of steps, and is short so that little of it is padding. The host queues them up.
"""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxemb.batching import round_up
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import Hardware
from jaxemb.trained import count_parameters
from jaxemb.training.learner import Job, Steps

_MIN_CALLS = 25  # Each call gives a point on the loss curve.
_DISPATCHES_IN_A_CALL = 32
# A few seconds of each. On a CPU, every call pays some 50 ms to map its working memory afresh.
_CPU_FLOPS_PER_CALL, _ACCELERATOR_FLOPS_PER_CALL = 4e11, 2e14
_TOKENS_PER_CALL = 1 << 20  # For each device.
_USUAL_MOST_STEPS = 4096


class Dispatch(NamedTuple):
    call: range
    steps: range
    batches: Any

    def counters(self, seed: int) -> Steps:
        return Steps(np.int32(self.steps.start), np.int32(len(self.steps)), np.uint32(seed))


def tokens_per_call(products: int, hardware: Hardware) -> int:
    """For a model that multiplies each token by so many weights."""
    flops = _CPU_FLOPS_PER_CALL if hardware.platform == "cpu" else _ACCELERATOR_FLOPS_PER_CALL
    return int(hardware.devices * min(flops / (6 * products), _TOKENS_PER_CALL))


def with_steps_per_call(job: Job, hardware: Hardware) -> Job:
    """Unless the job says, a dense model is taken to multiply each token by every weight."""
    if job.steps_per_call is not None:
        return job
    weights = 1 if job.learner.is_sparse else count_parameters(job.learner.shapes().params)
    steps = tokens_per_call(weights, hardware) // math.ceil(job.batches.tokens_per_step)
    return job._replace(steps_per_call=min(steps, _USUAL_MOST_STEPS))


def plan_calls(job: Job, start: int, *intervals: int | None) -> Iterator[range]:
    """The steps of each call. One ends with each epoch, interval and change of shape."""
    alike = job.batches.steps_alike
    while start < job.steps:
        next_epoch = start - start % job.batches.steps_per_epoch + job.batches.steps_per_epoch
        length = min(_longest_call(job), alike(start) if alike else job.steps)
        for interval in filter(None, intervals):
            rounds = math.ceil((interval - start % interval) / job.learner.steps_per_round)
            length = min(length, rounds * job.learner.steps_per_round)
        stop = min(start + length, next_epoch, job.steps)
        yield range(start, stop)
        start = stop


def _longest_call(job: Job) -> int:
    steps = min((job.steps_per_call or 1), job.steps // _MIN_CALLS, job.batches.steps_per_epoch)
    rounds = max(1, steps // job.learner.steps_per_round)
    return min(rounds * job.learner.steps_per_round, job.batches.steps_per_epoch)


def dispatch_length(job: Job) -> int:
    """The steps for which the program is compiled."""
    longest = _longest_call(job)
    if parallel.for_cpu():
        return longest
    dispatches = math.ceil(longest / max(1, (job.steps_per_call or 1) // _DISPATCHES_IN_A_CALL))
    return min(longest, round_up(math.ceil(longest / dispatches), job.learner.steps_per_round))


def dispatches(job: Job, calls: Iterable[range], devices: int) -> Iterator[Dispatch]:
    """With their batches for so many devices, which a thread prepares one dispatch ahead."""
    length = dispatch_length(job)
    parts = ((call, call[n : n + length]) for call in calls for n in range(0, len(call), length))

    def fill(array: np.ndarray) -> np.ndarray:
        """An accelerator works through the padding, where zeros might give a loss of NaN."""
        return array if len(array) == length else array.take(range(length), axis=0, mode="clip")

    def prepare() -> Dispatch | None:
        if (part := next(parts, None)) is None:
            return None
        return Dispatch(
            *part, parallel.deal(jax.tree.map(fill, job.batches.read(part[1])), devices)
        )

    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(prepare)
        while ready := ahead.result():
            ahead = pool.submit(prepare)
            yield ready
