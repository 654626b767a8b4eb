"""From any SOURCE and labelled examples to a finished run."""

import hashlib
import json
import logging
import os
from typing import TYPE_CHECKING, Any, cast

from jaxemb.api.load import load, load_run, tuned_model
from jaxemb.api.model import Model
from jaxemb.api.weights import ability
from jaxemb.config import read_settings
from jaxemb.distributed import hosts
from jaxemb.errors import JaxembError
from jaxemb.finetuning.config import FinetuneConfig
from jaxemb.finetuning.files.reading import ExamplesLike, TaskData, read_task
from jaxemb.io.paths import PathLike
from jaxemb.progress import with_notices
from jaxemb.runs.directory import RunRecord
from jaxemb.runs.resume import check_spared, open_run
from jaxemb.trained import checksum

if TYPE_CHECKING:
    from jaxemb.finetuning.tuning import Pretrained


log = logging.getLogger(__name__)


@with_notices
def finetune(
    source: PathLike | Model,
    *,
    task: str | None = None,
    train: ExamplesLike,
    dev: ExamplesLike | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
    source_encoding: str = "utf-8",
    **settings: Any,
) -> Model:
    """Fine-tunes a model on a task, or resumes the run in `out` if it was started the same way.

    Args:
        source: A model, or whatever `load` takes. It is not changed.
        task: "classify", "multilabel", "entail", "similarity", "choice", "tag", "qa" or "embed".
        train: A labelled file, "tfds:NAME[:SPLIT]", or examples: dicts, or tuples of the texts and
            then the label.
        dev: Likewise, the validation set, on which the best checkpoint is chosen and its scores
            are calibrated. By default, a stratified tenth of `train` is held out.
        out: The run directory. Without one, a temporary one lasts as long as the model does.
        config: A TOML file of settings.
        overwrite: Whether to replace a finished run in `out`, or one that was started another way.
        progress: Whether to show progress on stderr.
        source_encoding: That of the words in a vector file.
        **settings: The command's flags, with underscores. They override the file's.

    Returns:
        A `Model` that can `predict`, or after "embed" has better vectors for texts. Its
        `summary["dev"]` has the validation scores of the best checkpoint.

    Example:
        >>> classifier = jaxemb.finetune(model, task="classify", train="train.tsv")
        >>> [row["metric"] for row in classifier.summary["dev"]][:2]
        ['accuracy', 'f1']
    """
    requested, given = read_settings(FinetuneConfig, settings | {"task": task}, file=config)
    hosts.connect(requested.devices)
    data = hosts.first_then_all(lambda: read_task(requested, train, dev))

    with open_run(out, overwrite=overwrite) as attempt:
        run = attempt.run
        hosts.on_first(lambda: attempt.compare_settings("fine-tuning", requested, given))
        attempt.agree()
        check_spared(run, source._home if isinstance(source, Model) else source, "SOURCE")
        before = attempt.record.config["devices"] if attempt.record else None
        pretrained = hosts.together(lambda: read_source(source, source_encoding, requested, before))
        inputs = _fingerprints(pretrained, data)
        for role, one in inputs.items():
            attempt.compare(role, one["name"], one["digest"])

        if attempt.record and attempt.is_finished:
            log.info("%s has already finished. Pass --overwrite to train it again.", run)
            model = load_run(run, attempt.record)
        else:
            from jaxemb.finetuning.tuning import tune

            tuned, result = tune(attempt, pretrained, data, requested, given, inputs, progress)
            model = tuned_model(run, cast(RunRecord, attempt.record), tuned, result)
        attempt.owner, model._home = model, str(run.absolute())
    return model


def read_source(
    source: PathLike | Model, encoding: str, config: FinetuneConfig, devices: int | None = None
) -> "Pretrained":
    """`devices` are those of the run so far."""
    from jaxemb.distributed.parallel import split_cpu
    from jaxemb.finetuning.tuning import Pretrained
    from jaxemb.finetuning.words import as_model

    split_cpu(config.devices or devices)  # Loading starts JAX.
    if isinstance(source, Model):
        name, model = repr(source), source
    else:
        name = os.fspath(source)
        model = load(source, source_encoding=encoding, lenient=config.lenient)
    if (weights := model._weights) and weights.are_contextual:
        is_embed, backbone = config.task == "embed", weights.spec.backbone
        backbone = ability(weights, "embed_backbone", "--task embed")[0] if is_embed else backbone
        return Pretrained(name, weights.model, weights.trained, backbone)
    return Pretrained(name, model.info()["model"], as_model(model._lexicon.table))


def _fingerprints(source: "Pretrained", data: TaskData) -> dict[str, Any]:
    """The name and digest of each input, which must be the same in every process."""
    inputs: dict[str, Any] = {}
    for role, examples in (("train", data.training), ("dev", data.dev)):
        content = json.dumps([(example.texts, example.target) for example in examples.items])
        digest = hashlib.sha256(content.encode()).hexdigest()
        inputs[role] = {"name": examples.name, "examples": len(examples.items), "digest": digest}
    digest = checksum(source.trained.vocabulary.words, source.trained.params)
    inputs["source"] = {"name": source.name, "digest": digest}
    if len({*hosts.gather(" ".join(one["digest"] for one in inputs.values()))}) > 1:
        raise JaxembError("The processes have different content for SOURCE, --train or --dev.")
    return inputs
