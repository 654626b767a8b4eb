"""From a model and examples to a fine-tuned run, and from such a run to the model.

The run's checkpoints hold the parameters that train. The frozen ones are stored just once.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxemb.config import flag, stored_settings
from jaxemb.distributed import hosts
from jaxemb.distributed.parallel import Hardware
from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Score
from jaxemb.finetuning import words
from jaxemb.finetuning.backbone import BAG, HEAD, TABLE, Backbone, MakeBackbone
from jaxemb.finetuning.config import FinetuneConfig, ForwardOptions, ResolvedFinetune, resolve
from jaxemb.finetuning.embedding import table_text_backbone
from jaxemb.finetuning.files.labels import class_weights
from jaxemb.finetuning.files.reading import TaskData
from jaxemb.finetuning.files.splitting import fingerprints
from jaxemb.finetuning.job import Tuning, task_job
from jaxemb.finetuning.model import TASK_SPECS, TaskModel
from jaxemb.finetuning.sequences import Inputs
from jaxemb.finetuning.tasks.spec import Outputs
from jaxemb.huggingface.sentences import stored_pooling, write_pooling
from jaxemb.io.writing import atomic_file
from jaxemb.runs.checkpoints import trained_params
from jaxemb.runs.directory import Run, RunRecord
from jaxemb.runs.resume import Attempt
from jaxemb.task import QA_MAX_LENGTH, Task
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Head, Params, Trained
from jaxemb.training.fitting import fit
from jaxemb.training.metrics import Means
from jaxemb.training.sharding import check_fits
from jaxemb.training.validation import Validation
from jaxemb.vectors.table import Ngrams

_PROBED = ("classify", "multilabel")
_MAX_LENGTH = 512
# Among the frozen parameters.
_TUNED_ROWS, _NGRAMS, _TRAINED_ON = "tuned_rows", "ngrams", "trained_on"
_OF_A_TASK = (HEAD, "reader", "word_pooler", BAG)

log = logging.getLogger(__name__)


class Pretrained(NamedTuple):
    """SOURCE, as fine-tuning takes it. A table has no config, and no backbone of its own."""

    name: str
    model: str
    trained: Trained[Any]
    make_backbone: MakeBackbone | None = None


def tune(
    attempt: Attempt,
    source: Pretrained,
    data: TaskData,
    requested: FinetuneConfig,
    given: Mapping[str, Any],
    inputs: dict[str, Any],
    show_progress: bool,
) -> tuple[Trained[Any], dict[str, Any]]:
    """The best model and the run's result. `given` and `inputs` are for the run's record."""
    run, config = attempt.run, attempt.settings(requested)
    devices = attempt.devices(config.devices, useful_cores=1)
    hardware, folder = Hardware.of(devices), run.path if hosts.is_first() else None
    tuning = set_up(source, data, config, hardware, devices, attempt.record, folder, show_progress)
    config, model, training, dev, frozen, initial, _ = tuning
    job, task, trained = task_job(tuning, hardware), model.task, model.backbone.trained
    check_fits(job.learner, hardware)
    if task.linear_probe and not (HEAD in initial or any(hosts.gather(attempt.has_checkpoint))):
        initial = initial | model.linear_probe(training, dev, config.seed)
    if model.backbone.positions:  # An export has the dropout that it was tuned with.
        dropouts = {"dropout": config.dropout, "attention_dropout": config.attention_dropout}
        trained = trained._replace(config=dataclasses.replace(trained.config, **dropouts))

    seen = {_TRAINED_ON: fingerprints(data.training)} if data.is_split else {}

    def start_run() -> None:
        shape = trained.config and dataclasses.asdict(trained.config)
        about = {"task": dataclasses.asdict(task), "model": shape}
        attempt.start(source.model, requested, given, config, devices, inputs, about)
        trained.vocabulary.save(run.tokenizer)
        _write_frozen(frozen | seen, trained.ngrams, run.frozen)
        if trained.pooling:
            write_pooling(trained.pooling, run.pooling)
        run.share(run.tokenizer, run.frozen, run.pooling)

    # Every refusal is behind us, so only now is anything in the folder changed.
    if not attempt.record:
        hosts.on_first(start_run)
        attempt.agree()

    latest: list[Score] = []
    outputs: list[Outputs] = []

    def validate(tuned: Params) -> Means:
        params = _merged(frozen, tuned) if dev.inputs.vectors is None else tuned
        outputs[:] = model.outputs(params, dev)
        latest[:] = model.score(dev.examples, model.decode(dev.examples, outputs), dev.truncated)
        return {row["metric"]: row["score"] for row in latest}

    # A head of random weights is at chance, which no one would want as the best checkpoint.
    goal, is_able = model.spec.goal(task), task.starts_able or HEAD in tuning.initial
    best, reached, _, summary = fit(
        job.learner,
        job.batches,
        steps=job.steps,
        out=run,
        devices=devices,
        validation=Validation(
            validate, config.valid_every, config.patience, goal, from_the_start=is_able
        ),
        initial_params=initial,
        steps_per_call=job.steps_per_call,
        progress=show_progress,
        **config.loop_options,
    )
    if summary["best_step"] != reached or not latest:
        validate(best)
    counts = {"examples": len(data.training.items), "cut": training.truncated}
    if temperature := model.temperature(dev.examples, outputs):
        summary["temperature"] = temperature
    result = {"summary": summary | counts | {"dev": latest}}
    hosts.on_first(lambda: run.finish(result))
    return _with_head(trained._replace(params=_merged(frozen | seen, best)), task, result), result


def set_up(
    source: Pretrained,
    data: TaskData,
    config: FinetuneConfig,
    hardware: Hardware,
    devices: Sequence[Any],
    record: RunRecord | None = None,
    folder: Path | None = None,
    show_progress: bool = False,
) -> Tuning:
    """A frozen model runs on `devices`, with `folder` for its states. `record` is to resume."""
    task, head = _task_and_head(source.trained, data, config, is_new=not record)
    if record and record.tuning:  # It is read and scored as it began.
        task = stored_settings(Task, record.tuning["task"])
    trained = source.trained._replace(head=None)
    if not trained.config:
        trained = trained if task.finds_phrases else trained._replace(ngrams=None)
        if not config.freeze:
            trained = words.with_words_of(trained, task, data.training, data.dev, config.seed)
    of_table = table_text_backbone if task.name == "embed" else words.table_backbone
    backbone = (source.make_backbone or of_table)(trained, task, config)
    _check_settings(config, backbone)

    usual = QA_MAX_LENGTH if task.name == "qa" else _MAX_LENGTH
    usual = backbone.trained.pooling.max_tokens if backbone.trained.pooling else usual
    max_length = config.max_length or min(usual, backbone.positions or usual)
    task = dataclasses.replace(task, max_length=max_length, overlap=config.overlap)
    task = TASK_SPECS[task.name].adapt(task, backbone, data.training)
    model = TaskModel(task, backbone, devices, show_progress)
    training, dev = model.encode(data.training, training=True), model.encode(data.dev)

    config = config.filled(dtype=hardware.compute_type, max_length=max_length)
    sizes = len(training.instances), len(dev.instances)
    config = resolve(config, backbone.recipe, *sizes, hardware.devices)
    if config.freeze or backbone.always_frozen:
        training, dev = model.freeze(training, folder), model.freeze(dev, folder)
    frozen, initial, inputs = _split_params(model, config, training.inputs)
    return Tuning(config, model, training, dev, frozen, initial | head, inputs)


def read_tuned(run: Run, record: RunRecord, config: Any) -> Trained[Any]:
    """Its best checkpoint. `config` is that of its model, or None for a table."""
    assert record.tuning
    tuned = trained_params(run, "finetune")
    run.check_intact(run.frozen)
    frozen, ngrams = _read_frozen(run.frozen)
    trained = Trained(config, _merged(frozen, tuned), Vocabulary.load(run.tokenizer), ngrams=ngrams)
    trained = trained._replace(pooling=stored_pooling(run.pooling, config))
    return _with_head(trained, stored_settings(Task, record.tuning["task"]), run.result())


def _task_and_head(
    trained: Trained[Any], data: TaskData, config: FinetuneConfig, *, is_new: bool
) -> tuple[Task, Params]:
    """A transformer that has a head for this task and all these labels goes on with that head."""
    task, head, kept = data.task, trained.head, {}
    labels, is_probed = (
        task.labels,
        config.linear_probe and task.name in _PROBED and task.texts == 1,
    )
    if head and _fits(head, task):
        log.info("The model already has a head for this task, so training continues from it.")
        kept, is_probed = head.params, head.task.linear_probe
        if task.name != "choice":  # Its labels only say how the file numbers its options.
            labels = head.task.labels or labels
    elif is_new and task.name != "embed":
        start = "a linear probe on the frozen model" if is_probed else "random weights"
        other = (
            f"The model's {head.task.name} head is not known to mean these labels. " if head else ""
        )
        log.info("%sThe head starts afresh, from %s.", other, start)
    elif is_new and head:
        log.info(
            "The model's %s head is not needed for embeddings, and is dropped.", head.task.name
        )
    is_table = not trained.config
    task = dataclasses.replace(task, labels=labels, linear_probe=is_probed, finds_phrases=is_table)
    weights = class_weights(task, data.training) if config.class_weight != "none" else ()
    return dataclasses.replace(task, class_weights=weights), kept


def _fits(head: Head, task: Task) -> bool:
    if head.params.keys() != {HEAD} or TASK_SPECS[head.task.name] != TASK_SPECS[task.name]:
        return False
    if head.task.linear_probe and task.texts != 1:
        return False
    # Labels that are mere numbers say nothing of what they mean.
    are_named = not all(label.lstrip("-").isdecimal() for label in task.labels)
    return task.name in ("qa", "choice") or (are_named and {*task.labels} <= {*head.task.labels})


def _check_settings(config: FinetuneConfig, backbone: Backbone) -> None:
    if config.lm_weight and not backbone.language_loss:
        raise JaxembError("--lm-weight is for a GPT that is not frozen. Leave it out.")
    if config.max_length and backbone.positions and config.max_length > backbone.positions:
        raise JaxembError(
            f"--max-length is {config.max_length}, but the model has {backbone.positions} "
            "positions. Lower it."
        )
    idle = ["encoder_dim"] if backbone.positions else ["remat", "attention_dropout"]
    idle += ["encoder_dim"] if config.task == "embed" else ["scale", "matryoshka_dims"]
    pooling, width = backbone.trained.pooling, backbone.encoder(ForwardOptions()).width
    if config.task == "embed" and max(config.widths, default=0) > (
        pooling.dim if pooling else width
    ):
        has = pooling.dim if pooling else width
        raise JaxembError(
            f"--matryoshka-dims has {config.widths[0]}, but the embedding dimension is only {has}."
        )
    for name in dict.fromkeys(idle + ["overlap"] * (config.task != "qa")):
        if getattr(config, name) != getattr(FinetuneConfig, name):
            log.warning("%s has no effect on this model and task.", flag(name))


def _split_params(
    model: TaskModel, config: ResolvedFinetune, inputs: Inputs
) -> tuple[Params, Params, Inputs]:
    """The frozen parameters, those that train, and the inputs as the latter take them."""
    params = model.backbone.trained.params
    if inputs.vectors is not None:
        own = params.keys() & jax.eval_shape(model.network().init, jax.random.key(0)).keys()
        frozen = {name: part for name, part in params.items() if name not in own}
        return frozen, {name: params[name] for name in own}, inputs
    frozen = {name: part for name, part in params.items() if name in model.backbone.unused}
    params = {name: part for name, part in params.items() if name not in frozen}
    if config.lm_weight or not model.backbone.looks_up_tokens:  # That loss reaches every row.
        return frozen, params, inputs
    # Only the rows that the file uses get a gradient, so only those train. AdamW would otherwise
    # spend most of a small model's step on the rest.
    table = np.asarray(params[TABLE])
    is_used = np.zeros(len(table), bool)
    is_used[inputs.tokens] = True
    rows, tokens = np.flatnonzero(is_used), (is_used.cumsum(dtype=np.int32) - 1)[inputs.tokens]
    frozen |= {TABLE: table, _TUNED_ROWS: rows}
    return frozen, params | {TABLE: table[rows]}, inputs._replace(tokens=tokens)


def _merged(frozen: Params, tuned: Params) -> Params:
    params = frozen | tuned
    if _TUNED_ROWS in frozen:
        params[TABLE] = frozen[TABLE].copy()
        params[TABLE][params.pop(_TUNED_ROWS)] = tuned[TABLE]
    return params


def _write_frozen(frozen: Params, ngrams: Ngrams | None, path: Path) -> None:
    frozen = frozen | ({_NGRAMS: vars(ngrams)} if ngrams else {})
    flat = flatten_dict(jax.tree.map(np.ascontiguousarray, frozen), sep="/")
    flat = {name: array for name, array in flat.items() if array is not None}
    with atomic_file(path, overwrite=True) as file:
        file.write(safetensors.numpy.save(flat))


def _read_frozen(path: Path) -> tuple[Params, Ngrams | None]:
    try:
        frozen = unflatten_dict(safetensors.numpy.load_file(path), sep="/")
    except (safetensors.SafetensorError, OSError) as error:
        raise JaxembError(f"{path} is missing or damaged ({error}). Restore it.") from None
    if not (stored := frozen.pop(_NGRAMS, None)):
        return frozen, None
    return frozen, Ngrams(**stored | {end: stored[end].item() for end in ("shortest", "longest")})


def _with_head(trained: Trained[Any], task: Task, result: dict[str, Any] | None) -> Trained[Any]:
    """Sets the task's parameters apart, so that the rest is a model like any other.

    A finished run's temperature goes into the head's weights, so that an export is calibrated too.
    """
    params = dict(trained.params)
    trained_on = params.pop(_TRAINED_ON, None)
    if not TASK_SPECS[task.name].outputs(task):
        return trained._replace(params=params)
    own = {name: params.pop(name) for name in _OF_A_TASK if name in params}
    if temperature := result and result["summary"].get("temperature"):
        for name in own.keys() & {HEAD, BAG}:
            own[name] = own[name] | {
                key: own[name][key] / temperature for key in ("weights", "bias")
            }
    return trained._replace(params=params, head=Head(task, own, trained_on))
