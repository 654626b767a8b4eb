"""Temperature scaling, and the expected calibration error that it lowers.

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


def fit_temperature(logits: Float[np.ndarray, "N K C"], targets: Int[np.ndarray, "N K"]) -> float:
    """The one at which the mean score of N answers, each of K decisions, is their accuracy.

    The usual fit, by likelihood, also heeds the runners-up, and leaves a weak model too unsure.
    A made-up right answer and a wrong one keep a small, perfect set from giving certainty.
    """
    from scipy import optimize, special

    accuracy = ((logits.argmax(axis=-1) == targets).all(axis=1).sum() + 1) / (len(targets) + 2)

    def excess(log_temperature: float) -> float:
        shares = special.softmax(logits / np.exp(log_temperature, dtype=np.float64), axis=-1)
        return shares.max(axis=-1).prod(axis=1).mean() - accuracy

    lowest, highest = np.log([_LOWEST, _HIGHEST])
    if excess(highest) >= 0:  # It does no better than chance.
        return _HIGHEST
    return float(np.exp(optimize.brentq(excess, lowest, highest))) if excess(lowest) > 0 else 1.0


def reliability(scores: Float[np.ndarray, " N"], are_right: Bool[np.ndarray, " N"]) -> list[Bin]:
    numbers = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], scores)
    members = (numbers == number for number in np.unique(numbers))
    return [Bin(float(scores[m].mean()), float(are_right[m].mean()), int(m.sum())) for m in members]


def expected_calibration_error(bins: list[Bin]) -> float:
    gaps = [abs(one.confidence - one.accuracy) for one in bins]
    return float(np.average(gaps, weights=[one.size for one in bins]))
