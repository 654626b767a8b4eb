"""`fit`: from a learner and its batches to trained parameters, in a run directory."""

import contextlib
import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxemb.config import RunConfig
from jaxemb.data.batches import Batches
from jaxemb.distributed import hosts
from jaxemb.distributed.parallel import Hardware
from jaxemb.errors import JaxembError
from jaxemb.io.paths import PathLike
from jaxemb.runs import checkpoints
from jaxemb.runs.directory import CUSTOM, START, Run
from jaxemb.runs.resume import Attempt, open_run
from jaxemb.trained import Params, checksum
from jaxemb.training.dispatch import with_steps_per_call
from jaxemb.training.learner import Job, Learner, State
from jaxemb.training.loop import run_loop
from jaxemb.training.metrics import Means, Progress, perplexity
from jaxemb.training.sharding import check_fits
from jaxemb.training.validation import Validation

log = logging.getLogger(__name__)


class TrainState(NamedTuple):
    """`params` are NumPy arrays: those of the last step, or with validation of the best one.

    `loss` is the mean over the last few steps. `summary` has that over the last epoch, the speed,
    and any best validation result. If step 0 was measured too, its `before` and `after` are the
    results of that step and of the best one.
    """

    params: Params
    step: int
    loss: float | None
    summary: dict[str, Any]


def fit(
    learner: Learner,
    batches: Batches | Callable[[int], Any],
    *,
    steps: int,
    out: PathLike | Run | None = None,
    seed: int = 0,
    devices: int | Sequence[Any] | None = None,
    validation: Validation | None = None,
    initial_params: Params | None = None,
    checkpoint_every: int | None = None,
    steps_per_call: int | None = None,
    tensorboard: bool = True,
    profile: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> TrainState:
    """Trains from the newest checkpoint in `out` to `steps`. It ends as an unbroken run would.

    Args:
        learner: From `dense` or `sparse`.
        batches: `batches(step)` gives arrays whose first axis is the examples, which the devices
            share. It must depend on nothing but the step.
        steps: The step at which to stop. A later call may give a later one.
        out: The run directory, here or on gs://, or a Run that the caller holds.
        seed: Of the keys that `init` and the loss get.
        devices: How many to use, or which. By default all, and a CPU is one.
        validation: How to measure on held-out data. The best checkpoint is kept.
        initial_params: Parameters to take in place of `init`'s, by their top-level names.
        checkpoint_every: In steps. By default, every two minutes.
        steps_per_call: Between two looks at the loss. By default, those of a few seconds.
        tensorboard: Whether to write the log for TensorBoard as well as metrics.jsonl.
        profile: How many steps to trace for TensorBoard's profiler.
        overwrite: Whether to start again, whatever run is in `out`.
        progress: Whether to show progress on stderr.
    """
    config = RunConfig(
        steps=steps,
        seed=seed,
        devices=len(devices) if isinstance(devices, Sequence) else devices,
        checkpoint_every=checkpoint_every,
        tensorboard=tensorboard,
        profile=profile,
    )
    if config.steps is None:
        raise JaxembError("Give steps, the step at which to stop.")
    if not callable(batches):
        raise JaxembError("batches must be a function of the step, so that a run can be resumed.")
    with contextlib.ExitStack() as stack:
        if isinstance(out, Run) and isinstance(devices, Sequence) and isinstance(batches, Batches):
            run = out
        else:
            stack.enter_context(_in_a_scripts_terms())
            hosts.connect(config.devices)
            attempt = stack.enter_context(open_run(cast(PathLike, out), overwrite=overwrite))
            run, devices, batches = _own_run(
                attempt,
                learner,
                batches,
                config,
                devices,
                initial_params or {},
                is_kept=out is not None,
            )
        hardware = Hardware.of(devices)
        if batches.size:
            share = functools.partial(jax.tree.map, hardware.own)
            batches = dataclasses.replace(batches.map(share), size=None)
        job = with_steps_per_call(Job(learner, batches, steps, steps_per_call), hardware)
        state, reached = run_loop(job, run, devices, config, validation, initial_params, progress)
        best = reached.best_step if validation else None
        params = _final_params(job, run, state, reached.step, best)
    if best == START:
        log.warning(
            "Training did not improve on the validation result of step 0, so the run gives the "
            "weights that it started with. A lower learning rate or more data may help."
        )
    summary = _summary(job, reached, len(devices), validation)
    return TrainState(params, reached.step, reached.recent_loss, summary)


@contextlib.contextmanager
def _in_a_scripts_terms() -> Iterator[None]:
    """The loop's messages name the flags of `train`."""
    try:
        yield
    except JaxembError as error:
        said = str(error).replace("--overwrite", "overwrite=True")
        said = said.replace("a lower --learning-rate", "ids in range or a lower learning rate,")
        error.args = (re.sub(r"(?<!\S)--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), said),)
        raise


def _own_run(
    attempt: Attempt,
    learner: Learner,
    batches: Any,
    config: RunConfig,
    devices: Any,
    initial_params: Params,
    *,
    is_kept: bool,
) -> tuple[Run, Sequence[Any], Batches]:
    """Starts or resumes a run that no model spec describes. It is known by what it computes."""
    settings = dataclasses.replace(config, steps=None)
    if not attempt.overwrite:
        hosts.on_first(lambda: attempt.compare_settings(CUSTOM, settings, {"seed": config.seed}))
    attempt.agree()
    if not isinstance(devices, Sequence):
        devices = attempt.devices(config.devices, useful_cores=1)
    batches = batches if isinstance(batches, Batches) else Batches.of(batches)
    if batches.size and not config.devices and hosts.count() == 1:
        devices = _dividing(batches.size, devices)
    batches.check_divides(len(devices))
    shapes = _shapes_by_name(learner.shapes())
    _check_initial(initial_params, learner.shapes().params)
    first, again = (
        checksum([batches.digest], batches(0) if batches.size else ()) for _ in range(2)
    )
    if is_kept and first != again:
        raise JaxembError(
            "batches(0) gave two different batches, so the run could not be resumed. Seed any "
            "randomness with the step, as in np.random.default_rng([seed, step])."
        )
    digests = {
        "learner": checksum([f"{name}{shape}" for name, shape in shapes.items()], ()),
        "batches": first,
        "initial_params": checksum([], initial_params),
    }

    def start() -> None:
        for role, digest in digests.items():
            attempt.compare(role, role, digest)
        if attempt.has_checkpoint and attempt.run.saved_steps()[0] == config.steps:
            log.warning("%s has finished. To train it again, pass overwrite=True.", attempt.run)
        check_fits(learner, Hardware.of(devices))
        inputs = {role: {"name": role, "digest": digest} for role, digest in digests.items()}
        chosen = dataclasses.replace(settings, devices=len(devices))
        if not attempt.record:
            attempt.start(CUSTOM, settings, {"seed": config.seed}, chosen, devices, inputs)

    hosts.on_first(start)
    attempt.agree()
    return attempt.run, devices, batches


def _shapes_by_name(tree: Any) -> dict[str, tuple[int, ...]]:
    return {
        jax.tree_util.keystr(at): np.shape(leaf) for at, leaf in jax.tree.leaves_with_path(tree)
    }


def _check_initial(initial_params: Params, params: Params) -> None:
    """Each top-level name must be the model's, and whole."""
    given = _shapes_by_name(initial_params)
    needed = _shapes_by_name({name: params[name] for name in initial_params if name in params})
    for name in sorted(given | needed):
        if (has := given.get(name, "none")) != (needs := needed.get(name, "no such parameter")):
            raise JaxembError(f"For {name}, initial_params has {has}, and the model has {needs}.")


def _dividing(size: int, devices: Sequence[Any]) -> Sequence[Any]:
    """The most among which a batch divides evenly."""
    most = max(count for count in range(1, len(devices) + 1) if size % count == 0)
    if most < len(devices):
        log.warning(
            "A batch of %s examples does not divide over %d devices, so only %d are used.",
            *(f"{size:,}", len(devices), most),
        )
    return devices[:most]


def _summary(
    job: Job, reached: Progress, devices: int, validation: Validation | None
) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "steps": reached.step,
        "loss": reached.loss,
        "seconds": reached.seconds,
        "tokens_per_second": job.batches.tokens_per_step * reached.step / reached.seconds,
        "devices": devices,
    }
    if not validation:
        return summary

    def in_full(means: Means) -> Means:
        if (loss := means.get("loss")) is None:
            return {name: mean for name, mean in means.items() if name != "loss"}
        extra = {"perplexity": perplexity(loss)} if validation.has_perplexity else {}
        return {"loss": loss} | extra | means

    best = in_full({"loss": reached.best_loss} | reached.best_means)
    summary |= {f"valid_{name}": mean for name, mean in best.items()}
    if reached.before:
        summary |= {"before": in_full(reached.before), "after": best}
    return summary | {"best_step": reached.best_step}


def _final_params(job: Job, run: Run, state: State, last: int, best: int | None) -> Params:
    """Shards may fit no one device, so they too are joined by way of the checkpoint."""
    if (step := last if best is None else best) == last and job.learner.shards == 1:
        return jax.device_get(state.params)
    params = hosts.together(lambda: checkpoints.restore_params(run, step))
    assert params is not None, "That step has been saved."
    return params
