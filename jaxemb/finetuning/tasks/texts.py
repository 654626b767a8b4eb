"""The tasks that judge whole texts: classify, multilabel, entail, similarity and choice."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from scipy.special import expit

from jaxemb.evaluation.scores import Score, pearson, spearman
from jaxemb.finetuning import metrics
from jaxemb.finetuning.backbone import Backbone
from jaxemb.finetuning.files.examples import Example, Examples
from jaxemb.finetuning.sequences import Instance, Tokenized
from jaxemb.finetuning.tasks.spec import (
    MASKED,
    Decisions,
    Outputs,
    Record,
    TaskSpec,
    of_labels,
    score_row,
    softmax,
    weighted,
)
from jaxemb.nn.losses import cross_entropy, summed
from jaxemb.task import Task

Logits = Float[Array, "E K C"]
Lengths = Int[Array, "E K"]
Summed = tuple[Array, Array]

_NO_LABEL: Record = {"label": None, "score": None, "probabilities": {}}


def _encode(
    targets_of: Callable[[Task, list[Any]], Iterable[Any]],
    task: Task,
    backbone: Backbone,
    examples: Examples,
    training: bool,
) -> tuple[list[Instance], int]:
    """A pair's order is arbitrary for similarity, so a causal model reads both (Radford 2018)."""
    items = examples.items
    tokenized = backbone.tokenize_distinct(text for one in items for text in one.texts)
    rooms = {count: backbone.room(task.max_length, count) for count in (1, 2)}
    targets = targets_of(task, [one.target for one in items]) if training else [None] * len(items)
    instances, truncated = [], 0
    for number, (example, target) in enumerate(zip(items, targets, strict=True)):
        texts = [tokenized[text] for text in example.texts]
        groups = [[texts[0], option] for option in texts[1:]] if task.name == "choice" else [texts]
        fitted = [_truncated(group, rooms[len(group)]) for group in groups]
        truncated += any(kept is not group for kept, group in zip(fitted, groups, strict=True))
        if task.name == "similarity" and backbone.causal:
            fitted.append(fitted[0][::-1])
        instances.append(Instance(number, list(map(backbone.build_sequence, fitted)), target))
    return instances, truncated


def _truncated(texts: Sequence[Tokenized], room: int) -> Sequence[Tokenized]:
    """Takes tokens from the end of the longer text, until both fit."""
    lengths = [len(text.ids) for text in texts]
    if sum(lengths) <= room:
        return texts
    shorter = lengths.index(min(lengths))
    kept = min(lengths[shorter], room // len(texts))
    return [text.part(0, kept if n == shorter else room - kept) for n, text in enumerate(texts)]


def _label_numbers(task: Task, labels: list[str]) -> list[int]:
    numbers = {label: number for number, label in enumerate(task.labels)}
    return [numbers[label] for label in labels]


def _label_loss(task: Task, logits: Logits, lengths: Lengths, targets: Array) -> Summed:
    return summed(weighted(task, cross_entropy(logits[:, 0], targets), targets), lengths[:, 0] > 0)


def _likeliest(names: Sequence[str], logits: np.ndarray) -> Record:
    shares, best = softmax(logits).tolist(), int(logits.argmax())
    probabilities = dict(zip(names, shares, strict=True))
    return {"label": names[best], "score": shares[best], "probabilities": probabilities}


def _label_scores(examples: Examples, truth: list[str], said: list[str]) -> list[Score]:
    return [
        score_row(examples, "accuracy", metrics.accuracy(truth, said)),
        score_row(examples, "f1", *metrics.macro_f1(truth, said)),
    ]


CLASSIFY = TaskSpec(
    outputs=lambda task: len(task.labels),
    encode=functools.partial(_encode, _label_numbers),
    loss=_label_loss,
    decode=lambda task, example, outputs: _likeliest(task.labels, outputs[0][1][0]),
    score=lambda task, examples, records: _label_scores(
        examples, [one.target for one in examples.items], [one["label"] for one in records]
    ),
    goal=lambda task: "f1" if task.uneven else "accuracy",
    blank_record=_NO_LABEL,
    decisions=lambda task, one, outputs: of_labels(task, outputs[0][1][:1], [one.target]),
)


def _multi_hot(task: Task, sets: list[Sequence[str]]) -> list[np.ndarray]:
    return [np.array([label in own for label in task.labels]) for own in sets]


def _set_loss(task: Task, logits: Logits, lengths: Lengths, targets: Array) -> Summed:
    """Binary cross-entropy, summed over the labels. A label's weight is for its positives."""
    losses = optax.sigmoid_binary_cross_entropy(logits[:, 0], targets)
    weights = jnp.where(targets, jnp.array(task.class_weights or 1.0)[None], 1)
    return summed((weights * losses).sum(axis=1), lengths[:, 0] > 0)


def _likely(task: Task, example: Example, outputs: Outputs) -> Record:
    """Those that are more likely than not, the likeliest first. `score` is for the whole set."""
    shares = dict(zip(task.labels, expit(outputs[0][1][0]).tolist(), strict=True))
    chosen = sorted((name for name in shares if shares[name] > 0.5), key=lambda name: -shares[name])
    score = math.prod(max(share, 1 - share) for share in shares.values())
    return {"labels": chosen, "score": score, "probabilities": shares}


def _yes_or_no(task: Task, example: Example, outputs: Outputs) -> Decisions:
    logits, truth = outputs[0][1][:1], [label in example.target for label in task.labels]
    return np.stack([0 * logits, logits], axis=-1), [truth]


def _set_scores(task: Task, examples: Examples, records: list[Record]) -> list[Score]:
    truth = [frozenset(one.target) for one in examples.items]
    said = [frozenset(one["labels"]) for one in records]
    micro, sections = metrics.micro_f1(truth, said)
    return [
        score_row(examples, "f1", micro, sections),
        score_row(examples, "macro_f1", metrics.mean_of(sections)),
        score_row(examples, "exact_match", metrics.accuracy(truth, said)),
    ]


MULTILABEL = TaskSpec(
    outputs=lambda task: len(task.labels),
    encode=functools.partial(_encode, _multi_hot),
    loss=_set_loss,
    decode=_likely,
    score=_set_scores,
    goal=lambda task: "f1",
    blank_record={"labels": [], "score": None, "probabilities": {}},
    decisions=_yes_or_no,
)


def _standardised(task: Task, scores: list[float]) -> list[np.float32]:
    return [np.float32((score - task.mean) / task.spread) for score in scores]


def _squared_error(task: Task, logits: Logits, lengths: Lengths, targets: Array) -> Summed:
    """The head is linear, so adding two orders' outputs is adding their states."""
    return summed((logits.sum(axis=(1, 2)) - targets) ** 2, lengths[:, 0] > 0)


def _correlations(task: Task, examples: Examples, records: list[Record]) -> list[Score]:
    sides = [one.target for one in examples.items], [one["score"] for one in records]
    return [
        score_row(examples, "spearman", spearman(*sides)),
        score_row(examples, "pearson", pearson(*sides)),
    ]


SIMILARITY = TaskSpec(
    outputs=lambda task: 1,
    encode=functools.partial(_encode, _standardised),
    loss=_squared_error,
    decode=lambda task, _, outputs: {"score": task.mean + task.spread * float(outputs[0][1].sum())},
    score=_correlations,
    goal=lambda task: "spearman",
    blank_record={"score": None},
)


def _choice_loss(task: Task, logits: Logits, lengths: Lengths, targets: Array) -> Summed:
    options = jnp.where(lengths > 0, logits[..., 0], MASKED)
    return summed(cross_entropy(options, targets), lengths[:, 0] > 0)


def _choose(task: Task, example: Example, outputs: Outputs) -> Record:
    """The label counts as the training file does."""
    options, first = example.texts[1:], task.labels[0] if task.labels else "0"
    logits = outputs[0][1][: len(options), 0]
    indices = range(len(options))
    names = [str(int(first) + n) if first.isdecimal() else chr(ord(first) + n) for n in indices]
    index = int(logits.argmax())
    return _likeliest(names, logits) | {"index": index, "choice": options[index]}


def _choice_scores(task: Task, examples: Examples, records: list[Record]) -> list[Score]:
    truth = [examples.option_names[one.target] for one in examples.items]
    return _label_scores(examples, truth, [examples.option_names[one["index"]] for one in records])


CHOICE = TaskSpec(
    outputs=lambda task: 1,
    encode=functools.partial(_encode, lambda task, indices: indices),
    loss=_choice_loss,
    decode=_choose,
    score=_choice_scores,
    goal=lambda task: "accuracy",
    blank_record=_NO_LABEL | {"index": None, "choice": None},
    decisions=lambda task, one, outputs: (
        outputs[0][1][: len(one.texts) - 1].T[None],
        [[one.target]],
    ),
)
