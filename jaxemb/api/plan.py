"""Compiles a config file's training step for TPUs or cards, and says what it would take."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxemb.api.finetune import read_source
from jaxemb.api.train import Request
from jaxemb.api.warm_start import inherit
from jaxemb.cluster.config import Experiment, read_experiment
from jaxemb.cluster.planning import targets
from jaxemb.cluster.planning.cost import assess
from jaxemb.cluster.planning.stand_in import made_up_corpus
from jaxemb.data import tfds
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import Hardware
from jaxemb.distributed.topologies import accelerators_named
from jaxemb.errors import JaxembError
from jaxemb.finetuning.files.reading import read_task
from jaxemb.finetuning.job import task_job
from jaxemb.finetuning.tuning import set_up
from jaxemb.io import buckets
from jaxemb.io.paths import Name, PathLike, local_path
from jaxemb.runs.directory import Run
from jaxemb.training.dispatch import with_steps_per_call
from jaxemb.training.learner import Job


def plan(
    config: PathLike,
    *,
    topology: str | None = None,
    corpus: PathLike | Sequence[PathLike] | None = None,
    estimate: bool = False,
    stand_in: bool = False,
) -> dict[str, Any]:
    """Says whether a run fits some TPUs or NVIDIA GPUs, by compiling its step without them.

    Args:
        config: A TOML file of settings, with `model` and `corpus`, or one for fine-tuning.
        topology: Such as "v5e-8" or "h100-8", in place of the file's.
        corpus: In place of the file's.
        estimate: Whether to do without the accelerator's compiler. Memory is then rough.
        stand_in: Whether to leave the corpus unread, and plan for a large one with `max_vocab`
            words. One on a bucket or in TFDS is never read.

    Returns:
        A dict with these keys.

        - `fits` says whether the run does, and if not, `advice` lists what to change.
        - `bytes_per_device` is the memory that a chip needs, and `bytes_available` is what it has.
          `state_bytes_per_device` is the share of the weights and the optimiser. JAX takes 75% of a
          GPU's memory unless `XLA_PYTHON_CLIENT_MEM_FRACTION` is set, and `fits` allows for that.
        - `flops_per_step` counts the matrix products over all chips, with any that gradient
          checkpointing repeats.
        - `bytes_sent_per_device` is for one step, if each exchange goes round a ring.
        - `settings`, `steps` and `parameters` are what the run would come to on `devices` chips of
          the `topology`.
        - `compiler` is "gpu", "tpu" or "estimate", and `estimated` is whether it is the last.
          `corpus` is "read" or "stand-in".

    Example:
        >>> found = jaxemb.plan("run.toml", topology="h100-1", estimate=True)
        >>> found["devices"], found["compiler"]
        (1, 'estimate')
    """
    chosen = {"topology": topology, "corpus": corpus, "out": os.devnull}  # Nothing is written.
    experiment = read_experiment(local_path(config), chosen)
    chips = accelerators_named(experiment.options.topology)
    if (count := experiment.config.devices or chips.chips) > chips.chips:
        raise JaxembError(f"{config} asks for {count} devices, and {chips.name} has {chips.chips}.")
    hardware, names = targets.hardware_of(chips, count), experiment.inputs.get("corpus", [])
    if stand_in and experiment.is_finetuning:
        raise JaxembError("--stand-in is for train. Fine-tuning's steps depend on its examples.")
    stand_in = stand_in or any(buckets.is_remote(name) or tfds.is_name(name) for name in names)

    with contextlib.ExitStack() as held:
        if estimate:
            devices = targets.cpu_devices(count)
        else:
            devices = held.enter_context(targets.absent_devices(chips))[:count]
        held.enter_context(parallel.compiling_for(parallel.Target(chips.platform, True)))
        if experiment.is_finetuning:
            resolved, job = planned_tuning(experiment, hardware)
        else:
            given, read = frozenset(experiment.settings), None if stand_in else names
            resolved, job = held.enter_context(
                planned_job(experiment.model, experiment.config, read, hardware, given)
            )
        found = assess(resolved, job, chips, devices, estimate=estimate)
    if stand_in:
        return found | {"corpus": "stand-in", "steps": experiment.config.steps}
    return found | {"corpus": "read", "steps": job.steps}


def planned_tuning(experiment: Experiment, hardware: Hardware) -> tuple[Any, Job]:
    """The settings and the job that `finetune` would come to. A frozen model is run here."""
    config: Any = dataclasses.replace(experiment.config, devices=None)
    [train], [dev] = experiment.inputs["train"], experiment.inputs.get("dev", [None])
    data = read_task(config, train, dev)
    encoding = experiment.settings.get("source_encoding", "utf-8")
    source = read_source(experiment.model, encoding, config)
    devices = parallel.devices_for_answers()
    with parallel.compiling_for(parallel.Target.of(devices[0])):
        tuning = set_up(source, data, config, hardware, devices)
    return tuning.config, task_job(tuning, hardware)


@contextlib.contextmanager
def planned_job(
    model: str,
    config: Any,
    names: Sequence[str] | None,
    hardware: Hardware,
    given: frozenset[str] = frozenset(),
) -> Iterator[tuple[Any, Job]]:
    """The settings and the job that `train` would come to on this corpus, or else on a stand-in.

    `given` are the settings that the user named, even as the default.
    """
    stand_in, config = names is None, dataclasses.replace(config, devices=None)
    config, text = made_up_corpus(config) if stand_in else (config, [*map(Name, names or ())])
    changed = {f.name for f in dataclasses.fields(config) if vars(config)[f.name] != f.default}
    with tempfile.TemporaryDirectory(prefix="jaxemb-") as folder:
        request = Request(model, config, dict.fromkeys(given), Run(Path(folder)), not stand_in)
        source = request.open(text)
        request.given = dict.fromkeys(given | changed)
        corpus = request.read(source, request.run.tokens)
        if request.parent:
            request.config = inherit(request.config, request.parent, given)
        corpus = request.derive(corpus)
        config = request.spec.resolve(request.config, corpus, hardware)
        job = with_steps_per_call(request.spec.job(config, corpus, hardware), hardware)
        # The end of the made-up text's short epochs would cut each call short.
        endless = dataclasses.replace(job.batches, steps_per_epoch=job.steps)
        yield config, job._replace(batches=endless) if stand_in else job
