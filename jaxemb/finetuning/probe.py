"""Logistic regression on a frozen model's vectors, from which a classifier starts.

Under a random head, the first steps distort the model's features, and a short run ends before the
head has caught up (Kumar et al. 2022).
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

from jaxemb.task import Task

SPREAD = 0.25  # That of standardised features. Within it tanh is nearly linear.

_MOST_EXAMPLES = 10_000
# scikit-learn's C for centred vectors of length 1, the strongest penalty first.
_INVERSE_PENALTIES = (0.3, 3, 30, 300)
_ITERATIONS = 60

Features = Float[np.ndarray, "N F"]


class Probe(NamedTuple):
    """Its logits are squash((features - centre) * scale) @ weights.T + bias."""

    centre: Float[np.ndarray, " F"]
    scale: Float[np.ndarray, " F"]
    weights: Float[np.ndarray, "C F"]
    bias: Float[np.ndarray, " C"]


def sample(targets: np.ndarray, rng: np.random.Generator) -> Int[np.ndarray, " M"]:
    """Of a large file, some examples that take in every label."""
    if len(targets) <= _MOST_EXAMPLES:
        return np.arange(len(targets))
    firsts = targets.argmax(axis=0) if targets.ndim > 1 else np.unique(targets, True)[1]
    return np.union1d(firsts, rng.choice(len(targets), _MOST_EXAMPLES, replace=False))


def best(
    task: Task,
    features: Features,
    dev: Float[np.ndarray, "M F"],
    targets: np.ndarray,
    squash: Callable[[np.ndarray], np.ndarray],
    judge: Callable[[np.ndarray], float],
) -> Probe:
    """The one whose logits for `dev` please `judge` most, over some penalties and two scalings."""
    centre, variances = features.mean(axis=0), features.var(axis=0)
    usual = variances.mean() or np.float32(1)
    # A few of GPT-2's features dwarf the rest. In other models the weak ones are mostly noise.
    scales = SPREAD / np.sqrt([np.full_like(variances, usual), variances + usual / 1000])

    def fits(scale: np.ndarray) -> Iterator[Probe]:
        inputs = squash((features - centre) * scale)
        return (Probe(centre, scale, *found) for found in regressions(task, inputs, targets))

    def score(one: Probe) -> float:
        return judge(squash((dev - centre) * one.scale) @ one.weights.T + one.bias)

    return max(itertools.chain(*map(fits, scales)), key=score)


def regressions(
    task: Task, inputs: Features, targets: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The weights and the bias under each penalty, by L-BFGS on the task's own loss."""
    classes, width = len(task.labels), inputs.shape[1]
    by_label = np.array(task.class_weights or np.ones(classes), np.float32)
    if is_multilabel := targets.ndim > 1:
        truth, emphasis = targets.astype(np.float32), np.where(targets, by_label, np.float32(1))
    else:
        truth, emphasis = np.eye(classes, dtype=np.float32)[targets], by_label[targets, None]

    def parted(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        flat = flat.astype(np.float32)
        return flat[classes:].reshape(classes, width), flat[:classes]

    def objective(flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        weights, bias = parted(flat)
        logits = inputs @ weights.T + bias
        if is_multilabel:
            losses, shares = np.logaddexp(0, logits) - truth * logits, special.expit(logits)
        else:
            logs = special.log_softmax(logits, axis=1)
            losses, shares = -truth * logs, np.exp(logs)
        errors = emphasis * (shares - truth)
        loss = np.sum(emphasis * losses, dtype=float) + penalty / 2 * np.sum(
            weights**2, dtype=float
        )
        gradient = np.append(errors.sum(axis=0), errors.T @ inputs + penalty * weights)
        return loss / len(inputs), gradient.astype(float) / len(inputs)

    flat, options = np.zeros(classes * (width + 1)), {"maxiter": _ITERATIONS}
    for inverse in _INVERSE_PENALTIES:
        penalty = width * SPREAD**2 / inverse
        flat = optimize.minimize(objective, flat, (penalty,), "L-BFGS-B", True, options=options).x
        yield parted(flat)
