"""The training loop: restore or start, then advance, log, validate and save until the last step."""

import contextlib
import dataclasses
import importlib.util
import itertools
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl

from jaxemb.batching import round_up
from jaxemb.config import RunConfig, stored_settings
from jaxemb.distributed import hosts, parallel
from jaxemb.errors import JaxembError, is_out_of_memory
from jaxemb.progress import Meter
from jaxemb.runs import checkpoints
from jaxemb.runs.directory import START, Run
from jaxemb.trained import Params
from jaxemb.training.dispatch import dispatches, plan_calls
from jaxemb.training.interrupts import deferred_interrupts
from jaxemb.training.learner import Job, Learner, State
from jaxemb.training.metrics import Progress, Recorder, crosses, tracing
from jaxemb.training.sharding import Placement
from jaxemb.training.validation import Validation

_SECONDS_BETWEEN_CHECKPOINTS = 120
_PATIENT_SECONDS = 15

log = logging.getLogger(__name__)


def run_loop(
    job: Job,
    run: Run,
    devices: Sequence[Any],
    config: RunConfig,
    validation: Validation | None,
    initial_params: Params | None,
    show_progress: bool,
) -> tuple[State, Progress]:
    """Every process calls this."""
    placement = Placement(job.learner, devices)
    state, progress = _restore_or_start(job, run, placement, config.seed, initial_params or {})
    if stopped := _out_of_patience(progress, validation):
        log.warning(
            "%s stopped early at step %s. To train on, raise the patience.",
            run,
            f"{progress.step:,}",
        )
    if stopped or progress.step == job.steps:
        return state, progress
    advance = parallel.data_parallel(job.learner.advance, devices, placement.device_axes)
    every, logs = config.checkpoint_every, hosts.is_first()
    planned, traced = _with_trace(job, config, progress.step, validation and validation.every)
    queue = dispatches(job, planned, len(parallel.local(devices)))
    meter = Meter("training", total=job.steps, done=progress.step, visible=show_progress)
    tensorboard = run.tensorboard if logs and config.tensorboard else None
    recorder = Recorder(job, run.metrics if logs else None, progress, meter, tensorboard)
    writer, saved_at = checkpoints.Writer(run, job.learner.rows), time.monotonic()

    def validate(validation: Validation, state: State) -> None:
        params = state.params if validation.takes_shards else placement.whole_params(state)
        means = validation.means(params)
        _check_finite("validation loss", means, writer, progress.step)
        recorder.record_held_out(
            means,
            goal=validation.goal,
            has_perplexity=validation.has_perplexity,
            prefers_last=validation.prefers_last,
        )

    with (
        deferred_interrupts(meter.say) as interrupted,
        _reporting_full_memory(),
        _lapack_on_one_thread(job.learner),
        meter,
        writer,
    ):
        if validation and validation.from_the_start and not progress.step:
            validate(validation, state)
            weights = {"params": placement.as_global(state).params}
            writer.save(START, weights, dataclasses.asdict(progress))
        constants = parallel.replicate(jax.tree.map(np.asarray, job.learner.constants), devices)
        for first in queue:
            steps, queued = first.call, []
            rest = itertools.islice(queue, (len(steps) - 1) // len(first.steps))
            with tracing(run.tensorboard) if logs and steps == traced else contextlib.nullcontext():
                for one in itertools.chain([first], rest):
                    state, sums = advance(state, constants, one.batches, one.counters(config.seed))
                    queued.append(sums)
                found = _awaited(queued, meter, steps)
                sums = jax.tree.map(lambda *each: sum(map(float, each)), *found)
            _check_finite("loss", sums, writer, steps.stop)
            recorder.record(steps, sums)

            done = steps.stop == job.steps
            if validation and (done or crosses(steps, validation.every)):
                validate(validation, state)
            gave_up = not done and _out_of_patience(progress, validation)

            if every:
                due = crosses(steps, every)
            else:
                due = any(hosts.gather(time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS))
            best = progress.best_step
            if (stop := interrupted()) or due or done or gave_up or best == steps.stop:
                _check_finite("weights", state, writer, steps.stop)
                items = placement.as_global(state)._asdict()
                writer.save(steps.stop, items, dataclasses.asdict(progress))
                saved_at = time.monotonic()
            if gave_up:
                meter.say(f"Stopped early: the validation result was best at step {best:,}.")
                break
            if stop:
                writer.wait()
                meter.say(f"Stopped and saved at step {steps.stop:,}. The same command resumes.")
                break
    return state, progress


def _awaited(arrays: Any, meter: Meter, steps: range) -> Any:
    """A thread does the waiting, so that a long step shows progress and signals are answered."""
    found, began = Future[Any](), time.monotonic()

    def fetch() -> None:
        try:
            found.set_result(jax.device_get(arrays))
        except Exception as error:
            found.set_exception(error)

    threading.Thread(target=fetch, daemon=True).start()
    while not wait([found], timeout=_PATIENT_SECONDS).done:
        meter.say(f"still on step {steps.stop:,} after {time.monotonic() - began:.0f} s")
    return found.result()


def _with_trace(
    job: Job, config: RunConfig, start: int, valid_every: int | None
) -> tuple[Iterator[range], range | None]:
    """The calls, and the one to trace: the second, since the first compiles."""
    intervals = (config.checkpoint_every, valid_every)
    calls = plan_calls(job, start, *intervals)
    if not config.profile or not (first_two := list(itertools.islice(calls, 2))):
        return calls, None
    *before, last = first_two
    traced = last[: round_up(config.profile, job.learner.steps_per_round)]
    return itertools.chain(before, [traced], plan_calls(job, traced.stop, *intervals)), traced


def _out_of_patience(progress: Progress, validation: Validation | None) -> bool:
    return bool(validation and 0 < validation.patience <= progress.scorings_since_best)


def _restore_or_start(
    job: Job, run: Run, placement: Placement, seed: int, start: Params
) -> tuple[State, Progress]:
    if restored := checkpoints.restore(run, placement.shapes._asdict(), job.learner.rows):
        state, progress = State(**restored[0]), stored_settings(Progress, restored[1])
        if progress.step > job.steps:
            raise JaxembError(
                f"{run} has reached step {progress.step:,}, beyond steps={job.steps:,}. Choose "
                "another out, or pass overwrite=True to start it again."
            )
        log.info("Resuming from step %s of %s.", f"{progress.step:,}", f"{job.steps:,}")
    else:
        state, progress = placement.first_state(seed, start), Progress()
    return placement.as_local(state), progress


def _lapack_on_one_thread(learner: Learner) -> contextlib.AbstractContextManager[Any]:
    """After a call by XLA, OpenBLAS's idle threads spin on the cores of a CPU's devices."""
    if not (learner.is_sparse and learner.steps_per_round > 1):
        return contextlib.nullcontext()
    importlib.import_module("scipy.linalg")  # Only a library that is loaded can be limited.
    return threadpoolctl.threadpool_limits(1, "blas")


@contextlib.contextmanager
def _reporting_full_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise JaxembError(
            "The device ran out of memory. Lower --batch-size or --dim, shrink the vocabulary, or "
            "pass --split-state. A language model also has --accumulate, and GPT and BERT --remat."
        ) from None


def _is_finite(tree: Any) -> bool:
    """An accelerator looks for itself, since the host would keep a copy of each array."""
    leaves = jax.tree.leaves(tree)
    if jax.default_backend() == "cpu" or not isinstance(leaves[0], jax.Array):
        return all(np.isfinite(leaf).all() for leaf in leaves)
    return all(jax.device_get([_all_finite(leaf) for leaf in leaves]))


@jax.jit
def _all_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def _check_finite(what: str, tree: Any, writer: checkpoints.Writer, step: int) -> None:
    if all(hosts.gather(_is_finite(tree))):
        return
    if not step:
        raise JaxembError(f"The {what} is not finite before training. Check the starting weights.")
    writer.wait()
    saved = writer.run.saved_steps()
    kept = f"The checkpoint of step {saved[0]:,} is kept" if saved else "Nothing was saved"
    raise JaxembError(
        f"Training diverged: the {what} stopped being finite by step {step:,}. {kept}. "
        "Start again with a lower --learning-rate and --overwrite."
    )
