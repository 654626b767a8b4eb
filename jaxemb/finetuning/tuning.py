"""From a model and examples to a fine-tuned run, and from such a run to the model."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxemb.config import stored_settings
from jaxemb.distributed import hosts
from jaxemb.distributed.parallel import Hardware
from jaxemb.evaluation.scores import Score
from jaxemb.finetuning import defaults
from jaxemb.finetuning.backbone import HEAD, MakeBackbone
from jaxemb.finetuning.backbones import words
from jaxemb.finetuning.config import FinetuneConfig
from jaxemb.finetuning.files.examples import Examples
from jaxemb.finetuning.files.summary import class_weights
from jaxemb.finetuning.job import (
    Parted,
    joined,
    read_frozen,
    task_job,
    with_used_rows,
    write_frozen,
)
from jaxemb.finetuning.model import KINDS, Prepared, TaskModel
from jaxemb.finetuning.predictor import backbone_of, for_answers
from jaxemb.runs.checkpoints import trained_params
from jaxemb.runs.directory import Run, RunRecord
from jaxemb.runs.resume import Attempt
from jaxemb.task import Task
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Head, Params, Trained
from jaxemb.training.fitting import fit
from jaxemb.training.learner import Job
from jaxemb.training.metrics import Means
from jaxemb.training.sharding import check_fits
from jaxemb.training.validation import Validation

_PROBED = ("classify", "multilabel")

_OF_A_TASK = ("head", "reader", "word_pooler", "bag")


log = logging.getLogger(__name__)


class Lesson(NamedTuple):
    """What is to be learnt, and by which model."""

    task: Task
    training: Examples
    dev: Examples
    trained: Trained[Any]
    backbone: MakeBackbone | None


class _Examiner:
    """Scores the dev file during training, and remembers the latest result."""

    def __init__(self, model: TaskModel, dev: Prepared, frozen: Params) -> None:
        self._model, self._dev, self._frozen = model, dev, frozen
        self.rows: list[Score] = []

    def __call__(self, tuned: Params) -> Means:
        is_read = self._dev.inputs.vectors is not None
        records = self._model.predict(tuned if is_read else joined(self._frozen, tuned), self._dev)
        self.rows = self._model.score(self._dev.examples, records, self._dev.cut)
        return {row["metric"]: row["score"] for row in self.rows}


class Tuning(NamedTuple):
    """All that is needed to fine-tune, before anything in the run has changed."""

    config: FinetuneConfig
    scored: TaskModel
    trained: Trained[Any]
    training: Prepared
    dev: Prepared
    frozen: Params
    start: Params
    job: Job


def set_up(
    lesson: Lesson,
    config: FinetuneConfig,
    hardware: Hardware,
    devices: Sequence[Any],
    freeze: Callable[[TaskModel, Prepared], Prepared],
    show_progress: bool = False,
    record: RunRecord | None = None,
) -> Tuning:
    """`freeze` runs a frozen model over some examples. `record` is given to carry on."""
    config = config.filled(dtype=hardware.compute_type)
    task, head = _task_and_head(lesson)
    is_probed = config.linear_probe and task.name in _PROBED and task.texts == 1
    task = dataclasses.replace(
        task,
        linear_probe=task.linear_probe if head else is_probed,
        finds_phrases=not lesson.trained.config,
        class_weights=class_weights(task, lesson.training) if config.class_weight != "none" else (),
    )
    if record and record.tuning:  # It is read and scored as it began.
        task = stored_settings(Task, record.tuning["task"])
    backbone = backbone_of(lesson.backbone, _with_new_words(lesson, task, config), task, config)
    config = defaults.for_model(config, backbone)
    task = dataclasses.replace(task, max_length=config.max_length or 0, overlap=config.overlap)
    task = KINDS[task.name].adapt(task, backbone, lesson.training)

    def task_model(config: FinetuneConfig) -> TaskModel:
        made = backbone_of(lesson.backbone, backbone.trained, task, config)
        return TaskModel(task, made, devices, show_progress)

    scored = task_model(for_answers(config))
    training, dev = scored.encode(lesson.training, training=True), scored.encode(lesson.dev)
    sizes = (len(training.instances), max(len(dev.instances), 1))
    config = defaults.for_data(config, backbone, *sizes, hardware.devices)
    if config.freeze or backbone.always_frozen:
        training, dev = (freeze(scored, prepared) for prepared in (training, dev))
    frozen, start, inputs = _parted(scored, config, training)
    start = start | head
    job = task_job(task_model(config), config, training._replace(inputs=inputs), start, hardware)
    trained = backbone.trained
    if backbone.positions:  # An export has the dropout that it was tuned with.
        rates = {"dropout": config.dropout, "attention_dropout": config.attention_dropout}
        trained = trained._replace(config=dataclasses.replace(trained.config, **rates))
    return Tuning(config, scored, trained, training, dev, frozen, start, job)


def tune(
    attempt: Attempt,
    lesson: Lesson,
    requested: FinetuneConfig,
    start_run: Callable[..., None],
    *,
    show_progress: bool,
) -> tuple[Trained[Any], dict[str, Any]]:
    """The best model and the run's result. `start_run` takes the rest of `Attempt.start`."""
    run, config = attempt.run, attempt.settings(requested)
    devices = attempt.devices(config.devices, useful_cores=1)
    hardware = Hardware.of(devices)
    freeze = functools.partial(TaskModel.freeze, folder=run.path if hosts.is_first() else None)
    config, scored, trained, examples, dev, frozen, start, job = set_up(
        lesson, config, hardware, devices, freeze, show_progress, attempt.record
    )
    task = scored.task
    check_fits(job.learner, hardware)
    if task.linear_probe and not (HEAD in start or any(hosts.gather(attempt.has_checkpoint))):
        start = start | scored.linear_probe(examples, dev, config.seed)

    def store() -> None:
        shape = trained.config and dataclasses.asdict(trained.config)
        start_run(config, devices, tuning={"task": dataclasses.asdict(task), "model": shape})
        trained.vocabulary.save(run.tokenizer)
        write_frozen(frozen, trained.ngrams, run.frozen)
        run.share(run.tokenizer, run.frozen)

    # Every refusal is behind us, so only now is anything in the folder changed.
    if not attempt.record:
        hosts.on_first(store)
        attempt.agree()

    examiner = _Examiner(scored, dev, frozen)
    validation = Validation(
        examiner,
        config.valid_every or 1,
        config.patience,
        scored.kind.goal(task),
        from_the_start=task.linear_probe,
    )
    best, reached, summary = fit(
        job.learner,
        job.batches,
        steps=job.steps,
        out=run,
        devices=devices,
        validation=validation,
        initial_params=start,
        steps_per_call=job.steps_per_call,
        progress=show_progress,
        **config.loop_options,
    )
    if summary["best_step"] != reached or not examiner.rows:
        examiner(best)
    counts = {"examples": len(lesson.training.items), "cut": examples.cut}
    result = {"summary": summary | counts | {"dev": examiner.rows}}
    hosts.on_first(lambda: run.finish(result))
    return with_head(trained._replace(params=joined(frozen, best)), task), result


def _task_and_head(lesson: Lesson) -> tuple[Task, Params]:
    """A transformer that has a head for this task and all these labels goes on with that head."""
    task, head = lesson.task, lesson.trained.head
    if not head:
        return task, {}
    if not _fits(head, task):
        log.info("The source's %s head is replaced by a new one.", head.task.name)
        return task, {}
    log.info("Training goes on with the source's head.")
    if task.name == "choice":  # Its labels only say how the file numbers its options.
        return task, head.params
    kept: Any = {"labels": head.task.labels or task.labels, "linear_probe": head.task.linear_probe}
    return dataclasses.replace(task, **kept), head.params


def _fits(head: Head, task: Task) -> bool:
    if head.params.keys() != {HEAD} or KINDS[head.task.name] != KINDS[task.name]:
        return False
    if head.task.linear_probe and task.texts != 1:
        return False
    # Labels that are mere numbers say nothing of what they mean.
    are_named = not all(label.lstrip("-").isdecimal() for label in task.labels)
    return task.name in ("qa", "choice") or (are_named and {*task.labels} <= {*head.task.labels})


def _with_new_words(lesson: Lesson, task: Task, config: FinetuneConfig) -> Trained[Any]:
    trained = lesson.trained._replace(head=None)
    if trained.config:
        return trained
    trained = trained if task.finds_phrases else trained._replace(ngrams=None)
    if config.freeze:
        return trained
    return words.with_words_of(trained, task, lesson.training, lesson.dev, config.seed)


def _parted(model: TaskModel, config: FinetuneConfig, training: Prepared) -> Parted:
    params, inputs = model.backbone.trained.params, training.inputs
    if inputs.vectors is not None:
        own = params.keys() & jax.eval_shape(model.network().init, jax.random.key(0)).keys()
        frozen = {name: part for name, part in params.items() if name not in own}
        return Parted(frozen, {name: params[name] for name in own}, inputs)
    # A language model's loss reaches every row of the table.
    return Parted({}, params, inputs) if config.lm_weight else with_used_rows(params, inputs)


def read_tuned(run: Run, record: RunRecord, config: Any) -> Trained[Any]:
    """Its best checkpoint. `config` is that of its model, or None for a table."""
    assert record.tuning
    tuned = trained_params(run, "finetune")
    run.check_intact(run.frozen)
    frozen, ngrams = read_frozen(run.frozen)
    trained = Trained(config, joined(frozen, tuned), Vocabulary.load(run.tokenizer), ngrams=ngrams)
    return with_head(trained, stored_settings(Task, record.tuning["task"]))


def with_head(trained: Trained[Any], task: Task) -> Trained[Any]:
    """Sets the task's parameters apart, so that the rest is a model like any other."""
    params = dict(trained.params)
    own = {name: params.pop(name) for name in _OF_A_TASK if name in params}
    return trained._replace(params=params, head=Head(task, own))
