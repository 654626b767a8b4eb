"""Temperature scaling (Guo et al. 2017), and the expected calibration error that it lowers.

All of a head's logits are divided by one number, so no prediction changes, and a score of 0.9 comes
to mean that nine in ten such answers are right.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

_LOWEST, _HIGHEST = 1e-3, 1e2
_BINS = 15


class Bin(NamedTuple):
    """The predictions whose scores lie in one of some equally wide ranges."""

    confidence: float
    accuracy: float
    size: int


def fit_temperature(logits: Float[np.ndarray, "N C"], targets: Int[np.ndarray, " N"]) -> float:
    """The one that gives the targets the highest likelihood.

    One made-up mistake, shared among all runners-up, keeps a model that gets a small validation set
    all right from becoming certain.
    """
    from scipy import optimize, special

    rows, logits = np.arange(len(targets)), logits.astype(np.float64)
    right, second = logits[rows, targets], np.partition(logits, -2, axis=1)[:, -2]

    def loss(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        totals = special.logsumexp(scale * logits, axis=1)
        return np.sum(totals - scale * right) + np.mean(totals - scale * second)

    return float(np.exp(optimize.minimize_scalar(loss, bounds=np.log([_LOWEST, _HIGHEST])).x))


def reliability(scores: Float[np.ndarray, " N"], are_right: Bool[np.ndarray, " N"]) -> list[Bin]:
    numbers = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], scores)
    members = (numbers == number for number in np.unique(numbers))
    return [Bin(float(scores[m].mean()), float(are_right[m].mean()), int(m.sum())) for m in members]


def expected_calibration_error(bins: list[Bin]) -> float:
    gaps = [abs(one.confidence - one.accuracy) for one in bins]
    return float(np.average(gaps, weights=[one.size for one in bins]))
