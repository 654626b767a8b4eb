"""A task's head in transformers' config.json, with what jaxemb knows besides."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxemb.errors import JaxembError
from jaxemb.huggingface.settings import Stored
from jaxemb.task import MEAN_WEIGHT, QA_MAX_LENGTH, Task, marks_spans
from jaxemb.tokenizers.words import is_mostly_chinese
from jaxemb.trained import Head, Params

CLASSES = {
    "classify": "ForSequenceClassification",
    "multilabel": "ForSequenceClassification",
    "entail": "ForSequenceClassification",
    "similarity": "ForSequenceClassification",
    "choice": "ForMultipleChoice",
    "tag": "ForTokenClassification",
    "qa": "ForQuestionAnswering",
}
_OURS = (
    "max_length",
    "texts",
    "entities",
    "tokenizer",
    "overlap",
    "longest_answer",
    "may_abstain",
    "scheme",
    "linear_probe",
)
_SEVERAL = "multi_label_classification"
_MOST = 65_536
_LEAST = {"max_length": 8, "texts": 0, "overlap": 0, "longest_answer": 1}


def read_task(stored: Stored, positions: int, tokens: Sequence[str | None]) -> Task | None:
    """None for a model without a head, or with one that gives several scores."""
    classes: list[Any] = stored.get("architectures", [])
    found = [name for name, end in CLASSES.items() if any(str(c).endswith(end) for c in classes)]
    if not found:
        return None
    found += ["choice"] * ("classify" in found)  # GPT has no class of its own for it.
    labels = _labels(stored)
    name = stored.choice("jaxemb_task", found[0], {name: name for name in found})
    if "classify" in found and stored.get("problem_type", "") == _SEVERAL:
        name = "multilabel"
    elif name == "classify" and len(labels) == 1:
        name = "similarity"
    elif name == "classify" and stored.get("problem_type", "") == "regression":
        return None
    if name in ("qa", "similarity", "choice"):
        labels = tuple(stored.get("jaxemb_first_option", "")[:1])
    usual = Task(name, QA_MAX_LENGTH if name == "qa" else positions, labels)
    if name == "tag":  # Chinese taggers are trained on characters.
        words = "chars" if is_mostly_chinese([token or "" for token in tokens]) else "words"
        usual = dataclasses.replace(usual, entities=marks_spans(labels), tokenizer=words)
    values: dict[str, Any] = {
        key: stored.get(f"jaxemb_{key}", getattr(usual, key)) for key in _OURS
    }
    values["max_length"] = min(values["max_length"], positions)
    for key, least in _LEAST.items():
        if not least <= values[key] <= _MOST:
            raise stored.unsupported(f"jaxemb_{key}", values[key], f"{least} to {_MOST:,}")
    return dataclasses.replace(usual, **values)


def _labels(stored: Stored) -> tuple[str, ...]:
    names: Mapping[str, Any] = stored.get("id2label", {})
    if not 1 <= (count := len(names) or stored.get("num_labels", 2)) <= _MOST:
        raise stored.unsupported("num_labels", count, f"1 to {_MOST:,}")
    names = names or {str(n): f"LABEL_{n}" for n in range(count)}
    if names.keys() != set(map(str, range(len(names)))):
        raise JaxembError(f"{stored.path}: id2label must number its labels from 0 without a gap.")
    return tuple(str(names[str(number)]) for number in range(len(names)))


def head_settings(task: Task, class_name: str) -> dict[str, Any]:
    settings = {f"jaxemb_{key}": getattr(task, key) for key in _OURS}
    settings |= {"architectures": [class_name], "jaxemb_task": task.name}
    if task.name == "choice":
        return settings | {"jaxemb_first_option": "".join(task.labels[:1]), "num_labels": 1}
    if task.name == "qa":
        return settings
    labels = ("score",) if task.name == "similarity" else task.labels
    settings |= {"problem_type": "regression"} if task.name == "similarity" else {}
    settings |= {"problem_type": _SEVERAL} if task.name == "multilabel" else {}
    return settings | {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
    }


def head_shapes(task: Task, dim: int) -> Params:
    outputs = {"qa": 2, "similarity": 1, "choice": 1}.get(task.name, len(task.labels))
    return {"head": {"weights": np.empty((outputs, dim)), "bias": np.empty(outputs)}}


def in_users_units(head: Head, readings: int) -> Params:
    """transformers' head gives a score itself, and ours its distance from the mean.

    A score is the sum of so many `readings` of a pair.
    """
    linear, (mean, spread) = head.params["head"], (head.task.mean, head.task.spread)
    return {
        "head": {
            "weights": linear["weights"] * spread,
            "bias": linear["bias"] * spread + mean / readings,
        }
    }


# Its classes read one token's state. So an export gets one more block, whose attention is uniform
# and outweighs the residual, and which thus puts the normalised mean in that token's place.


_CAUSAL_WEIGHT = (
    2**20
)  # GPT's head takes in none of the residual, so that must be lost in rounding.


def added(config: Any, params: Params) -> tuple[Any, Params]:
    block = jax.tree.map(np.zeros_like, params["block_0"])
    same = np.eye(config.dim, dtype=np.float32)
    plain = {"scale": np.ones(config.dim, np.float32), "bias": np.zeros(config.dim, np.float32)}
    block["qkv"]["weights"][-config.dim :] = same
    block["merge"]["weights"] = same * (_CAUSAL_WEIGHT if config.causal else MEAN_WEIGHT)
    block |= {"attention_norm": params.get("final_norm", plain), "mlp_norm": plain}
    last = {"final_norm": plain} if "final_norm" in params else {}
    longer = dataclasses.replace(config, layers=config.layers + 1)
    return longer, params | {f"block_{config.layers}": block} | last


def removed(config: Any, params: Params) -> tuple[Any, Params]:
    params = dict(params)
    block = params.pop(f"block_{config.layers - 1}")
    if (head := params.get("head")) and "bias" not in head:  # GPT's is carried by the last norm.
        shift = np.asarray(params.get("final_norm", block["mlp_norm"])["bias"], float)
        weights = np.asarray(head["weights"], float)
        params["head"] = head | {"bias": (weights @ shift).astype(np.float32)}
    params |= {"final_norm": block["attention_norm"]} if "final_norm" in params else {}
    return dataclasses.replace(config, layers=config.layers - 1), params
