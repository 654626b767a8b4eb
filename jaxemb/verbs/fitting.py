"""The part of `train` that needs JAX: from a prepared corpus to a finished run."""

import dataclasses
import importlib.metadata
import logging
import math
from typing import Any

import jax

from jaxemb import models
from jaxemb.config import RunConfig, TrainConfig
from jaxemb.contracts import Family, Hardware, Job, Trained, Workplace, loss_terms
from jaxemb.errors import JaxembError
from jaxemb.parallel import choose_devices
from jaxemb.pretraining.config import inherit
from jaxemb.storage.checkpoints import restore_params
from jaxemb.storage.run import Run, RunRecord
from jaxemb.text.corpus import Corpus
from jaxemb.training.config import DenseConfig
from jaxemb.training.held_out import Validation, held_out_totals
from jaxemb.training.loop import check_fits, fit
from jaxemb.training.metrics import Progress, means_of, perplexity
from jaxemb.vectors.formats import write_vectors
from jaxemb.verbs.load import count_parameters, word_table
from jaxemb.verbs.resuming import Request, resumed_config
from jaxemb.version import VERSION

_FEW_STEPS = 100
_RECORDED_LIBRARIES = ("jax", "flax", "orbax-checkpoint", "numpy", "rjieba", "tokenizers")

log = logging.getLogger(__name__)


def train_run(
    run: Run, record: RunRecord | None, request: Request, corpus: Corpus, valid: Corpus | None
) -> RunRecord:
    """Carries on the run that `record` describes, or without one starts the run afresh."""
    family = models.family(request.model)
    config: Any = resumed_config(record, request.config) if record else request.config
    parent = request.parent() if request.parent and not record else None
    config = inherit(config, parent.config) if parent else config
    place = Workplace(request.source.files, run.path, request.show_progress)
    corpus = family.prepare(config, corpus, place)
    devices = run_devices(record, config, family.useful_cores(config, corpus))
    hardware = Hardware.of(devices)
    config = dataclasses.replace(family.resolve(config, corpus, hardware), devices=len(devices))
    # The job reads no tokens until it runs, by when they have moved from staging into the run.
    job = family.job(config, dataclasses.replace(corpus, path=run.tokens), hardware)
    check_fits(job, devices[0])
    validation = _validation(family, config, valid, job, devices) if valid else None

    # Every refusal is behind us, so only now is anything in the folder changed.
    if not record:
        record = _describe(request, config, corpus, valid)
        run.start(record)
    if corpus.path != run.tokens:
        corpus.vocabulary.save(run.tokenizer)
        corpus.path.replace(run.tokens)

    state, reached = fit(
        job,
        run,
        devices,
        seed=config.seed,
        checkpoint_every=config.checkpoint_every,
        validation=validation,
        start=parent.params if parent else None,
        show_progress=request.show_progress,
    )
    _check_learnt(job, reached, from_scratch=not request.parent)
    params = state.params
    if reached.best_step not in (None, reached.step):
        params = restore_params(run, reached.best_step) or params
    table = word_table(request.model, Trained(config, params, corpus.vocabulary))
    write_vectors(table, run.vectors, "safetensors", overwrite=True)
    run.finish(
        {"parameters": count_parameters(params), "summary": run_summary(job, reached, len(devices))}
    )
    return record


def _validation(
    family: Family[Any], config: DenseConfig, valid: Corpus, job: Job, devices: list[Any]
) -> Validation:
    make_scorer = family.scorer or family.masked_scorer
    assert make_scorer, "A model that predicts text has a scorer."
    shapes = jax.eval_shape(job.learner.init, jax.random.key(0)).params
    scorer = make_scorer(Trained(config, shapes, valid.vocabulary), Hardware.of(devices))
    every = config.valid_every or job.steps_per_epoch
    totals = held_out_totals(scorer, valid, devices)
    return Validation(lambda params: means_of(totals(params)), every, config.patience)


def run_summary(job: Job, reached: Progress, devices: int) -> dict[str, Any]:
    summary = {
        "steps": reached.step,
        "loss": reached.loss,
        "seconds": reached.seconds,
        "tokens_per_second": job.tokens_per_step * reached.step / reached.seconds,
        "devices": devices,
    }
    if reached.best_loss is None:
        return summary
    others = reached.best_means
    if not loss_terms(others):
        others = {"perplexity": perplexity(reached.best_loss)} | others
    best = {f"valid_{name}": mean for name, mean in ({"loss": reached.best_loss} | others).items()}
    return summary | best | {"best_step": reached.best_step}


def run_devices(record: RunRecord | None, requested: RunConfig, useful_cores: int) -> list[Any]:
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
    request: Request, config: TrainConfig, corpus: Corpus, valid: Corpus | None
) -> RunRecord:
    return RunRecord(
        model=request.model,
        requested=dataclasses.asdict(request.config),
        config=dataclasses.asdict(config),
        corpus={
            "name": request.source.name,
            **dataclasses.asdict(corpus.summary),
            "stamp": request.source.stamp,
            "valid_digest": valid and valid.summary.digest,
            "counts": corpus.counts and corpus.counts.name,
        },
        versions=library_versions(),
    )


def library_versions() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in _RECORDED_LIBRARIES}
    return {"jaxemb": VERSION} | versions


def _check_learnt(job: Job, reached: Progress, *, from_scratch: bool) -> None:
    """A run must not pass random or exploded vectors off as trained ones."""
    if reached.loss is None:
        raise JaxembError(
            "Training found nothing to learn from: every batch was empty. "
            "Raise --sample or --steps, or lower --min-count."
        )
    # A best checkpoint that is sound is worth having, whatever came after it.
    if min(reached.loss, reached.best_loss or math.inf) > 1.5 * job.untrained_loss:
        raise JaxembError(
            f"Training diverged: the loss ended at {reached.loss:.4g}, and an untrained model has "
            f"{job.untrained_loss:.3g}. Start again with a lower --learning-rate and --overwrite."
        )
    if from_scratch and job.steps < _FEW_STEPS:
        log.warning(
            "Training took only %d steps, so the vectors may be little better than random. "
            "Train for longer, or lower --batch-size.",
            reached.step,
        )
