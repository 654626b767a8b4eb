"""The table from which GloVe is derived (Pennington et al. 2014, table 1)."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from jaxtyping import Float


class Shares(TypedDict):
    """P(k | a), P(k | b) and the first over the second. None is undefined."""

    given_a: float | None
    given_b: float | None
    ratio: float | None


class Ratio(TypedDict):
    word: str
    counts: Shares
    model: Shares


def ratio_rows(
    probes: Sequence[str], given_a: Float[np.ndarray, "2 K"], given_b: Float[np.ndarray, "2 K"]
) -> list[Ratio]:
    """A row for each probe. The arrays hold the counted shares, then the model's."""
    with np.errstate(divide="ignore", invalid="ignore"):
        counted, fitted = np.stack([given_a, given_b, given_a / given_b], axis=-1)
    return [
        Ratio(word=word, counts=_shares(counts), model=_shares(model))
        for word, counts, model in zip(probes, counted, fitted, strict=True)
    ]


def _shares(values: Float[np.ndarray, "3"]) -> Shares:
    given_a, given_b, ratio = (float(value) if np.isfinite(value) else None for value in values)
    return Shares(given_a=given_a, given_b=given_b, ratio=ratio)
