"""The training loop: restore or start, then advance, log, validate and save until the last step."""

import contextlib
import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxemb import hosts, parallel
from jaxemb.batching import round_up
from jaxemb.config import RunConfig, stored_settings
from jaxemb.contracts import Hardware, Job, Params, State, Steps
from jaxemb.errors import JaxembError, is_out_of_memory
from jaxemb.progress import Meter, abbreviate
from jaxemb.storage import checkpoints
from jaxemb.storage.run import Run
from jaxemb.training.board import tracing
from jaxemb.training.held_out import Validation
from jaxemb.training.interrupts import deferred_interrupts
from jaxemb.training.metrics import Progress, Recorder, crosses
from jaxemb.training.placement import Placement
from jaxemb.training.splitting import held

_SECONDS_BETWEEN_CHECKPOINTS = 120
_MIN_CALLS = 25  # Each call gives a point on the loss curve.

log = logging.getLogger(__name__)


def fit(
    job: Job,
    run: Run,
    devices: Sequence[Any],
    config: RunConfig,
    *,
    validation: Validation | None = None,
    start: Params | None = None,
    show_progress: bool = True,
) -> tuple[Params, Progress]:
    """Trains from the run's newest checkpoint to the end. The result is that of an unbroken run.

    A run without a checkpoint takes what parameters it can from `start`. Every process calls this.
    """
    placement = Placement(job.learner, devices)
    state, progress = _restore_or_start(job, run, placement, config.seed, start or {})
    if _out_of_patience(progress, validation):
        return jax.device_get(placement.whole_params(state)), progress
    constants = parallel.replicate(job.learner.constants, devices)
    advance = parallel.data_parallel(job.learner.advance, devices, placement.device_axes)
    every, logs = config.checkpoint_every, hosts.is_first()
    planned, traced = _with_trace(job, config, progress.step, validation and validation.every)
    calls = with_batches(job, planned, len(parallel.local(devices)))
    meter = Meter("training", total=job.steps, done=progress.step, visible=show_progress)
    board = run.board if logs and config.tensorboard else None
    recorder = Recorder(job, run.metrics if logs else None, progress, meter, board)
    saved_at = time.monotonic()

    with deferred_interrupts() as interrupted, _reporting_full_memory(), meter:
        for steps, batches in calls:
            counters = Steps(np.int32(steps.start), np.int32(len(steps)))
            with tracing(run.board) if logs and steps == traced else contextlib.nullcontext():
                state, sums = advance(state, constants, batches, counters)
                sums = jax.device_get(sums)
            _check_finite("loss", sums, run, steps.stop)
            recorder.record(steps, sums)
            done = steps.stop == job.steps
            if validation and (done or crosses(steps, validation.every)):
                means = validation.measure(placement.whole_params(state))
                _check_finite("held-out loss", means, run, steps.stop)
                recorder.record_held_out(means, validation.goal)
            gave_up = not done and _out_of_patience(progress, validation)

            if every:
                due = crosses(steps, every)
            else:
                due = any(hosts.gather(time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS))
            best = progress.best_step
            if (stop := interrupted()) or due or done or gave_up or best == steps.stop:
                _check_finite("weights", state, run, steps.stop)
                saved = (placement.as_global(state), dataclasses.asdict(progress))
                checkpoints.save(run, steps.stop, *saved, best)
                del saved  # A split state's is a copy.
                saved_at = time.monotonic()
            if gave_up:
                meter.say(f"Stopped early: the held-out result was best at step {best:,}.")
                break
            if stop:
                meter.say(f"Stopped and saved at step {steps.stop:,}. The same command carries on.")
                break
    return jax.device_get(placement.whole_params(state)), progress


def _with_trace(
    job: Job, config: RunConfig, start: int, valid_every: int | None
) -> tuple[Iterator[range], range | None]:
    """The calls, and the one to trace: the second, since the first compiles."""
    intervals = (config.checkpoint_every, valid_every)
    calls = plan_calls(job, start, *intervals)
    if not config.profile or not (first_two := list(itertools.islice(calls, 2))):
        return calls, None
    *before, last = first_two
    traced = last[: round_up(config.profile, job.steps_per_round)]
    return itertools.chain(before, [traced], plan_calls(job, traced.stop, *intervals)), traced


def _out_of_patience(progress: Progress, validation: Validation | None) -> bool:
    return bool(validation and 0 < validation.patience <= progress.scorings_since_best)


def plan_calls(job: Job, start: int, *intervals: int | None) -> Iterator[range]:
    """The steps of each compiled call. One ends with each epoch, interval and change of shape."""
    while start < job.steps:
        next_epoch = start - start % job.steps_per_epoch + job.steps_per_epoch
        length = min(longest_call(job), job.steps_alike(start) if job.steps_alike else job.steps)
        for interval in filter(None, intervals):
            rounds = math.ceil((interval - start % interval) / job.steps_per_round)
            length = min(length, rounds * job.steps_per_round)
        stop = min(start + length, next_epoch, job.steps)
        yield range(start, stop)
        start = stop


def longest_call(job: Job) -> int:
    steps = min(job.steps_per_call, job.steps // _MIN_CALLS, job.steps_per_epoch)
    rounds = max(1, steps // job.steps_per_round)
    return min(rounds * job.steps_per_round, job.steps_per_epoch)


def with_batches(job: Job, calls: Iterator[range], devices: int) -> Iterator[tuple[range, Any]]:
    """Pairs each call with its batches, which a thread prepares one call ahead."""

    def fill(array: np.ndarray) -> np.ndarray:
        """Gives every call one shape. The steps added are never run."""
        missing = longest_call(job) - len(array)
        return np.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1)) if missing else array

    def prepare() -> tuple[range, Any] | None:
        if (steps := next(calls, None)) is None:
            return None
        return steps, parallel.deal(jax.tree.map(fill, job.batches(steps)), devices)

    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(prepare)
        while ready := ahead.result():
            ahead = pool.submit(prepare)
            yield ready


def state_bytes(job: Job) -> int:
    """Those of the weights and the optimiser's state, on one device."""
    return held(jax.eval_shape(job.learner.init, jax.random.key(0)), job.learner.pieces)


def check_fits(job: Job, hardware: Hardware) -> None:
    """Raises if the state alone is more than a device can hold."""
    sharing = hardware.devices // hardware.hosts if hardware.platform == "cpu" else 1
    if (needed := state_bytes(job)) > (has := hardware.memory / sharing):
        raise JaxembError(
            f"The model needs {abbreviate(needed)}B, and a device has {abbreviate(has)}B. "
            f"Lower --dim{' or --devices' * (sharing > 1)}, or shrink the vocabulary with "
            "--min-count or --max-vocab."
        )


def _restore_or_start(
    job: Job, run: Run, placement: Placement, seed: int, start: Params
) -> tuple[State, Progress]:
    if restored := checkpoints.restore(run, placement.shapes):
        state, progress = restored[0], stored_settings(Progress, restored[1])
        log.info("Carrying on from step %s of %s.", f"{progress.step:,}", f"{job.steps:,}")
    else:
        state, progress = placement.first_state(seed, start), Progress()
    return placement.as_local(state), progress


@contextlib.contextmanager
def _reporting_full_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise JaxembError(
            "The device ran out of memory. Lower --batch-size or --dim, or shrink the vocabulary. "
            "A language model also has --accumulate and --split-state, and GPT and BERT --remat."
        ) from None


def _check_finite(what: str, tree: Any, run: Run, step: int) -> None:
    if all(hosts.gather(all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)))):
        return
    saved = run.saved_steps()
    kept = f"The checkpoint of step {saved[0]:,} is kept" if saved else "Nothing was saved"
    raise JaxembError(
        f"Training diverged: the {what} stopped being finite by step {step:,}. {kept}. "
        "Start again with a lower --learning-rate and --overwrite."
    )
