"""A whole model of transformers, with any head for a task, from a folder and into one."""

import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxemb.errors import JaxembError, excerpt
from jaxemb.huggingface import sentences, tensors
from jaxemb.huggingface.settings import CONFIG, MODULES, ConfigFile, is_published
from jaxemb.huggingface.tensors import Translation
from jaxemb.io import hub
from jaxemb.io.writing import atomic_folder, write_json
from jaxemb.task import MEAN_WEIGHT, QA_MAX_LENGTH, Task, marks_spans
from jaxemb.tokenizers.files import FILES, OLDER_SETTINGS, read_subwords, write_subwords
from jaxemb.tokenizers.subwords import Subwords
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import is_mostly_chinese
from jaxemb.trained import Head, Params, Trained

_LEFTOVERS = {MODULES, sentences.ABOUT, "generation_config.json", *OLDER_SETTINGS}
# For each task, how the name ends of the class that has its head.
_HEAD_CLASSES = {
    "classify": "ForSequenceClassification",
    "multilabel": "ForSequenceClassification",
    "entail": "ForSequenceClassification",
    "similarity": "ForSequenceClassification",
    "choice": "ForMultipleChoice",
    "tag": "ForTokenClassification",
    "qa": "ForQuestionAnswering",
}
# The fields of a task that config.json keeps as jaxemb_NAME, and the least of those with limits.
_TASK_FIELDS = (
    *("max_length", "texts", "entities", "tokenizer", "overlap", "longest_answer"),
    *("may_abstain", "scheme", "linear_probe"),
)
_LEAST, _MOST = {"max_length": 8, "texts": 0, "overlap": 0, "longest_answer": 1}, 65_536
_MULTILABEL = "multi_label_classification"
_CAUSAL_WEIGHT = 2**20  # GPT's head takes in none of the residual, so it must be lost in rounding.
_SWAMPING = 2**20  # Each head's score is about the square of this, for every token alike.


def find_model(
    source: str | Path, folder: Path, model_types: Collection[str]
) -> tuple[Path, ConfigFile]:
    """The whole folder and its config, if it has one of these `model_types`.

    For `hf:NAME`, `folder` need hold only the config and the list of modules so far.
    """
    if not is_published(folder):
        raise JaxembError(f"{source} has no config.json, so it is not a model of transformers.")
    patterns = [CONFIG, *FILES, *sentences.PATTERNS]
    if isinstance(source, str):
        if (folder / CONFIG).exists():  # A refusal should not wait for the weights.
            _typed_config(folder, source, model_types)
        folder = hub.fetch(source, [*patterns, *tensors.PATTERNS])
    else:
        sentences.check_links(folder, [*patterns, "*.safetensors*"])
    modules = sentences.modules(folder)
    return folder, _typed_config(modules[0][1] if modules else folder, source, model_types)


def read_model(
    folder: Path, stored: ConfigFile, translation: Translation, module: Callable[[Any, int], Any]
) -> Trained[Any]:
    try:
        config = translation.read_config(stored)
    except JaxembError as error:  # Some are worded for our flags, and do not name the file.
        named = str(stored.path) in str(error)
        raise JaxembError(str(error) if named else f"{stored.path} is unusable: {error}") from None
    config = replace(config, context=config.positions)
    subwords = _read_subwords(stored, translation.tokenizer_class(config), causal=config.causal)
    if len(subwords) > config.rows:
        raise JaxembError(
            f"{folder}: the tokenizer has {len(subwords):,} tokens, and the model only "
            f"{config.rows:,} rows. In transformers, resize_token_embeddings() adds the rest."
        )
    shapes = module(config, config.rows).param_shapes()
    if task := _read_task(stored, config.positions, subwords):
        outputs = {"qa": 2, "similarity": 1, "choice": 1}.get(task.name, len(task.labels))
        shapes["head"] = {"weights": np.empty((outputs, config.dim)), "bias": np.empty(outputs)}
    wanted = list(translation.tensors(config, task))
    params = tensors.read_params(stored.path.parent, translation, wanted, shapes)
    if task and task.linear_probe and config.layers > 1:
        config, params = _without_mean_block(config, params)

    # A config may name a class whose head was never saved.
    linear, head = params.pop("head", None), None
    if config.causal:  # Others' GPTs mark no start or end of a text, as `finetune` does.
        can_predict = "jaxemb_task" in stored.values
    else:
        can_predict = bool(task and task.per_token) or "pooler" in params
    if task and linear and can_predict:
        linear.setdefault("bias", np.zeros(len(linear["weights"]), np.float32))
        head = Head(task, {"head": linear})
        subwords = subwords.for_training(causal=True) if config.causal else subwords
    pooling = None
    if sentences.modules(folder):
        pooling = sentences.read_pooling(folder, dim=config.dim, positions=config.positions)
    return Trained(config, params, Vocabulary.of_subwords(subwords), pooling=pooling, head=head)


def write_model(
    trained: Trained[Any], translation: Translation, path: Path, *, overwrite: bool
) -> None:
    pooling, head = trained.pooling, trained.head
    task = head.task if head else None
    trained = _with_mean_block(trained) if task and task.linear_probe else trained
    config, settings = trained.config, translation.write_config(trained)
    if head and task:
        class_name = translation.head_class(config, task, _HEAD_CLASSES[task.name])
        settings |= _task_settings(task, class_name)
        params = trained.params | {"head": _unstandardised(head, passes=1 + config.causal)}
        trained = translation.for_head_class(trained._replace(params=params))
    for name in sorted(_LEFTOVERS.difference(pooling.files if pooling else ())):
        if (path / name).exists():
            raise JaxembError(
                f"{path} holds another model's {name}, which would change this one. "
                "Remove it, or choose another folder."
            )
    subwords = translation.for_export(trained).vocabulary.subwords
    inputs = [
        "input_ids",
        *["token_type_ids"] * translation.takes_segments(config),
        "attention_mask",
    ]
    longest = task.max_length if task else config.positions
    about: dict[str, Any] = {"model_max_length": longest, "model_input_names": inputs}
    about |= sentences.tokenizer_settings(pooling) if pooling else {}
    if (pooling or head) and "pad_token" not in subwords.specials:  # Texts go in batches.
        about["pad_token"] = subwords.specials.get("eos_token")
    with atomic_folder(path, CONFIG, overwrite=overwrite) as folder:
        write_json(folder / CONFIG, settings)
        tensors.write_params(trained.params, translation.tensors(config, task), folder)
        shutil.copymode(folder / CONFIG, folder / tensors.WEIGHTS)  # It is made owner-only.
        write_subwords(subwords, folder, **about)
        if pooling:
            sentences.write_pooling(pooling, folder)


def _typed_config(folder: Path, source: str | Path, known: Collection[str]) -> ConfigFile:
    stored = ConfigFile(folder / CONFIG)
    architectures: list[Any] = stored.get("architectures", [])
    # Folders from before 2020 name only their architecture.
    by_class = (one for one in known for name in architectures if str(name).lower().startswith(one))
    if (model_type := stored.get("model_type", next(by_class, ""))) not in known:
        what = f"is a model of type {excerpt(model_type)}" if model_type else "names no model_type"
        what += f" ({excerpt(str(architectures[0]))})" if architectures else ""
        raise JaxembError(f"{source} {what}. jaxemb loads the types {', '.join(known)}.")
    stored.values["model_type"] = model_type
    return stored


def _read_subwords(stored: ConfigFile, usual_class: str, *, causal: bool) -> Subwords:
    subwords = read_subwords(folder := stored.path.parent, with_model=True, usual_class=usual_class)
    end = stored.values.get("eos_token_id")
    if causal and isinstance(end, int) and 0 <= end < len(subwords) and subwords.tokens[end]:
        specials = {"eos_token": subwords.tokens[end] or ""} | dict(subwords.specials)
        subwords = Subwords(subwords.backend, specials)
    lowers = ConfigFile(folder / sentences.SETTINGS, optional=True).get("do_lower_case", False)
    return subwords.lower_cased() if lowers else subwords


def _read_task(stored: ConfigFile, positions: int, subwords: Subwords) -> Task | None:
    """None for a model without a head, or with one that gives several scores."""
    classes = list(map(str, stored.get("architectures", list[Any]())))
    found = [name for name, end in _HEAD_CLASSES.items() if any(c.endswith(end) for c in classes)]
    if not found:
        return None
    found += ["choice"] * ("classify" in found)  # GPT has no class of its own for it.
    labels = _labels(stored)
    name = stored.choice("jaxemb_task", found[0], {name: name for name in found})
    if "classify" in found and stored.get("problem_type", "") == _MULTILABEL:
        name = "multilabel"
    elif name == "classify" and len(labels) == 1:
        name = "similarity"
    elif name == "classify" and stored.get("problem_type", "") == "regression":
        return None
    if name in ("qa", "similarity", "choice"):
        labels = tuple(stored.get("jaxemb_first_option", "")[:1])
    usual = Task(name, QA_MAX_LENGTH if name == "qa" else positions, labels)
    if name == "tag":  # Chinese taggers are trained on characters.
        words = "chars" if is_mostly_chinese([one or "" for one in subwords.tokens]) else "words"
        usual = replace(usual, entities=marks_spans(labels), tokenizer=words)
    values = {key: stored.get(f"jaxemb_{key}", getattr(usual, key)) for key in _TASK_FIELDS}
    values["max_length"] = min(values["max_length"], positions)
    for key, least in _LEAST.items():
        if not least <= values[key] <= _MOST:
            raise stored.unsupported(f"jaxemb_{key}", values[key], f"{least} to {_MOST:,}")
    return replace(usual, **values)


def _labels(stored: ConfigFile) -> tuple[str, ...]:
    names: Mapping[str, Any] = stored.get("id2label", {})
    if not 1 <= (count := len(names) or stored.get("num_labels", 2)) <= _MOST:
        raise stored.unsupported("num_labels", count, f"1 to {_MOST:,}")
    if names and names.keys() != set(map(str, range(count))):
        raise JaxembError(f"{stored.path}: id2label must number its labels from 0 without a gap.")
    return tuple(str(names.get(str(number), f"LABEL_{number}")) for number in range(count))


def _task_settings(task: Task, class_name: str) -> dict[str, Any]:
    settings = {f"jaxemb_{key}": getattr(task, key) for key in _TASK_FIELDS}
    settings |= {"architectures": [class_name], "jaxemb_task": task.name}
    if task.name == "choice":
        return settings | {"jaxemb_first_option": "".join(task.labels[:1]), "num_labels": 1}
    if task.name == "qa":
        return settings
    if problem := {"similarity": "regression", "multilabel": _MULTILABEL}.get(task.name):
        settings["problem_type"] = problem
    labels = dict(enumerate(["score"] if task.name == "similarity" else task.labels))
    return settings | {"id2label": labels, "label2id": {labels[n]: n for n in labels}}


def _unstandardised(head: Head, passes: int) -> Params:
    """transformers' head gives a score itself, and ours its distance from the mean.

    A pair's score is the sum of so many `passes` over it.
    """
    linear, mean, spread = head.params["head"], head.task.mean, head.task.spread
    return {"weights": linear["weights"] * spread, "bias": linear["bias"] * spread + mean / passes}


def _with_mean_block(trained: Trained[Any]) -> Trained[Any]:
    """A linear probe reads a text's mean state, and transformers' classes read one token's.

    So an export gets one more block, whose attention is uniform and outweighs the residual, and
    which thus puts the normalised mean in that token's place.
    """
    config, params = trained.config, trained.params
    block = jax.tree.map(np.zeros_like, params["block_0"])
    same = np.eye(config.dim, dtype=np.float32)
    plain = {"scale": np.ones(config.dim, np.float32), "bias": np.zeros(config.dim, np.float32)}
    block["qkv"]["weights"][-config.dim :] = same
    if "relative_bias" in params:  # All blocks share it, so here it must be lost in rounding.
        block["qkv"]["bias"][: 2 * config.dim : config.dim // config.heads] = _SWAMPING
    block["merge"]["weights"] = same * (_CAUSAL_WEIGHT if config.causal else MEAN_WEIGHT)
    block |= {"attention_norm": params.get("final_norm", plain), "mlp_norm": plain}
    params = params | {f"block_{config.layers}": block}
    params |= {"final_norm": plain} if "final_norm" in params else {}
    return trained._replace(config=replace(config, layers=config.layers + 1), params=params)


def _without_mean_block(config: Any, params: Params) -> tuple[Any, Params]:
    params = dict(params)
    block = params.pop(f"block_{config.layers - 1}")
    if (head := params.get("head")) and "bias" not in head:  # GPT's is carried by the last norm.
        shift = np.asarray(params.get("final_norm", block["mlp_norm"])["bias"], float)
        bias = np.asarray(head["weights"], float) @ shift
        params["head"] = head | {"bias": bias.astype(np.float32)}
    params |= {"final_norm": block["attention_norm"]} if "final_norm" in params else {}
    return replace(config, layers=config.layers - 1), params
