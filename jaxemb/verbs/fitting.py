"""The part of `train` that needs JAX: from a prepared corpus to a finished run."""

import dataclasses
import importlib.metadata
import logging
from typing import Any

from jaxemb import models
from jaxemb.config import TrainConfig
from jaxemb.contracts import Hardware, Job
from jaxemb.errors import JaxembError
from jaxemb.parallel import choose_devices
from jaxemb.storage.run import Run, RunRecord
from jaxemb.text.corpus import Corpus
from jaxemb.text.sources import Source
from jaxemb.training.loop import check_fits, fit
from jaxemb.training.metrics import Progress
from jaxemb.vectors.formats import write_vectors
from jaxemb.verbs.load import word_table
from jaxemb.verbs.resuming import resumed_config
from jaxemb.version import VERSION

_FEW_STEPS = 100
_RECORDED_LIBRARIES = ("jax", "flax", "orbax-checkpoint", "numpy", "rjieba")

log = logging.getLogger(__name__)


def train_run(
    run: Run,
    record: RunRecord | None,
    *,
    model: str,
    requested: TrainConfig,
    source: Source,
    corpus: Corpus,
    progress: bool,
) -> RunRecord:
    """Carries on the run that `record` describes, or without one starts the run afresh."""
    family = models.family(model)
    devices = _devices(record, requested, family.useful_cores(requested, corpus))
    hardware = Hardware(devices[0].platform, len(devices))
    config = resumed_config(record, requested) if record else requested
    config = dataclasses.replace(family.resolve(config, corpus, hardware), devices=len(devices))
    # The job reads no tokens until it runs, by when they have moved from staging into the run.
    job = family.job(config, dataclasses.replace(corpus, path=run.tokens), hardware)
    check_fits(job, devices[0])

    # Every refusal is behind us, so only now is anything in the folder changed.
    if not record:
        record = _describe(model, requested, config, source, corpus)
        run.start(record)
    if corpus.path != run.tokens:
        corpus.vocabulary.save(run.tokenizer)
        corpus.path.replace(run.tokens)

    every = config.checkpoint_every
    state, reached = fit(
        job, run, devices, seed=config.seed, checkpoint_every=every, show_progress=progress
    )
    _check_learnt(job, reached)
    table, parameters = word_table(model, state.params, corpus.vocabulary)
    write_vectors(table, run.vectors, "safetensors", overwrite=True)
    summary = {
        "steps": reached.step,
        "loss": reached.loss,
        "seconds": reached.seconds,
        "tokens_per_second": job.tokens_per_step * reached.step / reached.seconds,
        "devices": len(devices),
    }
    run.finish({"parameters": parameters, "summary": summary})
    return record


def _devices(record: RunRecord | None, requested: TrainConfig, useful_cores: int) -> list[Any]:
    before = record.config["devices"] if record else None
    devices = choose_devices(requested.devices, useful_cores=useful_cores, before=before)
    if before and before != len(devices):
        log.warning(
            "The run began on %d devices and carries on with %d, so its weights will differ a "
            "little from an unbroken run's.",
            *(before, len(devices)),
        )
    return devices


def _describe(
    model: str, requested: TrainConfig, config: TrainConfig, source: Source, corpus: Corpus
) -> RunRecord:
    versions = {name: importlib.metadata.version(name) for name in _RECORDED_LIBRARIES}
    return RunRecord(
        model=model,
        requested=dataclasses.asdict(requested),
        config=dataclasses.asdict(config),
        corpus={"name": source.name, **dataclasses.asdict(corpus.summary), "stamp": source.stamp},
        versions={"jaxemb": VERSION} | versions,
    )


def _check_learnt(job: Job, reached: Progress) -> None:
    """A run must not pass random or exploded vectors off as trained ones."""
    if reached.loss is None:
        raise JaxembError(
            "Training found nothing to learn from: every batch was empty. "
            "Raise --sample or --steps, or lower --min-count."
        )
    if reached.loss > 1.5 * job.untrained_loss:
        raise JaxembError(
            f"Training diverged: the loss ended at {reached.loss:.4g}, and an untrained model has "
            f"{job.untrained_loss:.3g}. Start again with a lower --learning-rate and --overwrite."
        )
    if reached.step < _FEW_STEPS:
        log.warning(
            "Training took only %d steps, so the vectors may be little better than random. "
            "Train for longer, or lower --batch-size.",
            reached.step,
        )
