"""What every evaluation returns, and how it finds a benchmark's words."""

import statistics
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np


class SectionScore(TypedDict):
    section: str
    score: float | None
    covered: int
    total: int


class Score(TypedDict):
    """`score` is over the `covered` items, whose words all have vectors, and None if undefined.

    Perplexity alone is over all items: a token that is not covered is scored as `<unk>`.
    """

    file: str
    metric: str
    score: float | None
    covered: int
    total: int
    sections: NotRequired[list[SectionScore]]
    context: NotRequired[int]
    stride: NotRequired[int]
    layer: NotRequired[int]
    threshold: NotRequired[float]
    chosen_on: NotRequired[str]
    cut: NotRequired[int]


def pearson(first: Sequence[float], second: Sequence[float]) -> float | None:
    """None if either side has only one value."""
    return statistics.correlation(first, second) if _both_vary(first, second) else None


def spearman(first: Sequence[float], second: Sequence[float]) -> float | None:
    """SciPy's takes longer to import than most queries take."""
    return pearson(_ranks(first), _ranks(second))


def _ranks(values: Sequence[float]) -> list[float]:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places].tolist()


def _both_vary(first: Sequence[float], second: Sequence[float]) -> bool:
    return len(set(first)) > 1 and len(set(second)) > 1
