"""What makes one task differ from another."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxemb.evaluation.scores import Score, SectionScore
from jaxemb.finetuning.backbone import Backbone
from jaxemb.finetuning.files.examples import Example, Examples
from jaxemb.finetuning.sequences import Instance
from jaxemb.task import Task

Record = dict[str, Any]
Outputs = Sequence[tuple[Instance, np.ndarray]]  # An example's instances, each with its logits.
Decisions = tuple[np.ndarray, Any]  # For N answers of K decisions: logits [N, K, C], and truth.

MASKED = -1e30  # The logit of what cannot be chosen.


class TaskSpec(NamedTuple):
    """A task's implementation. What a model has learnt of its training file is its `Task`.

    `encode(task, backbone, examples, training)` gives instances, and how many examples lost tokens.
    An instance's logits are [K, outputs], or [T, outputs] if they are for each token.
    `loss(task, logits, lengths, targets)` takes a batch of them, padded, and gives (total, count).
    """

    outputs: Callable[[Task], int]  # With 0 there is no head, and the logits are a text's vector.
    encode: Callable[[Task, Backbone, Examples, bool], tuple[list[Instance], int]]
    loss: Callable[[Task, Array, Array, Array], tuple[Array, Array]]
    decode: Callable[[Task, Example, Outputs], Record]
    score: Callable[[Task, Examples, list[Record]], list[Score]]
    goal: Callable[[Task], str]  # The metric by which the best checkpoint is chosen.
    blank_record: Record | None = None  # That of an empty line, unless `decode` gives one.
    # Those of a validation example, if its scores can be calibrated.
    decisions: Callable[[Task, Example, Outputs], Decisions] | None = None
    # What only the training file's tokens can tell.
    adapt: Callable[[Task, Backbone, Examples], Task] = lambda task, backbone, training: task
    keeps_sequences: bool = False  # Whether `decode` needs them, beside the arrays of tokens.
    compares_examples: bool = False  # Whether `loss` needs all of a device's batch at once.


def score_row(
    examples: Examples,
    metric: str,
    score: float | None,
    sections: list[SectionScore] | None = None,
    *,
    total: int = 0,
) -> Score:
    total = total or len(examples.items)
    row = Score(file=examples.name, metric=metric, score=score, covered=total, total=total)
    if sections:
        row["sections"] = sections
    return row


def of_labels(task: Task, logits: np.ndarray, labels: Sequence[str]) -> Decisions:
    """An answer for each row of logits. A label that the model never saw is never right."""
    return logits[:, None], [[task.labels.index(x) if x in task.labels else -1] for x in labels]


def weighted(task: Task, losses: Array, classes: Array) -> Array:
    return losses * jnp.array(task.class_weights)[classes] if task.class_weights else losses


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return powers / powers.sum(axis=-1, keepdims=True)
