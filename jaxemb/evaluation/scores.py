"""What every evaluation returns, and how models' scores are compared, by a paired bootstrap."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from jaxtyping import Bool, Float

_ROUNDS, _ROUNDS_AT_ONCE = 1000, 50
_QUANTILES = (0.025, 0.975)
_ENOUGH_ITEMS = 20

Outcomes = Float[np.ndarray, " N"]  # For each item. NaN where a model has no answer.

log = logging.getLogger(__name__)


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
    mode: NotRequired[str]


class Compared(Score):
    """A row of `evaluate`, in which `covered` counts the items that all the models share.

    `interval` holds 95% of the scores of resampled items, and `behind` as many of the gaps to the
    best score. `standing` is "best", "tied" if that gap may be 0, or "behind". `note` says why
    there is no score, or how it may mislead.
    """

    kind: str
    own_covered: int
    interval: list[float] | None
    behind: list[float] | None
    standing: str | None
    note: str | None
    about: NotRequired[dict[str, Any]]


class Measure(NamedTuple):
    """With `ratings`, outcomes are ranked against them. Without, their mean is the `metric`."""

    kind: str
    file: str
    total: int
    ratings: Float[np.ndarray, " N"] | None = None
    metric: str = "accuracy"

    def blank(self) -> Compared:
        metric = self.metric if self.ratings is None else "spearman"
        row: Any = Score(file=self.file, metric=metric, score=None, covered=0, total=self.total)
        row |= {"kind": self.kind, "own_covered": 0}
        return row | dict.fromkeys(("interval", "behind", "standing", "note"))


def pearson(first: Sequence[float], second: Sequence[float]) -> float | None:
    """None if either side has only one value."""
    both_vary = len(set(first)) > 1 and len(set(second)) > 1
    return statistics.correlation(first, second) if both_vary else None


def spearman(first: Sequence[float], second: Sequence[float]) -> float | None:
    """SciPy's takes longer to import than most queries take."""
    return pearson(_ranks(first), _ranks(second))


def shared_items(covered: Mapping[str, Bool[np.ndarray, " N"]]) -> Bool[np.ndarray, " N"]:
    """A model that covers nothing is left out, or it would leave the others nothing."""
    some = [mask for mask in covered.values() if mask.any()]
    return np.all(some or [*covered.values()], axis=0)


def judge(
    measure: Measure, outcomes: Mapping[str, Outcomes], own: Mapping[str, int] | None = None
) -> dict[str, Compared]:
    """Each model's score on the items that all cover.

    `own` is how many items each model covers, if it was asked only the shared ones.
    """
    covered = {name: ~np.isnan(found) for name, found in outcomes.items()}
    own = own or {name: int(mask.sum()) for name, mask in covered.items()}
    count = int((shared := shared_items(covered)).sum())
    if count < (most := max(own.values())) / 2:
        fewest = min(filter(own.get, own), key=own.__getitem__)
        log.warning(
            f"Only {count:,} items of {measure.file} are scored, though one model covers {most:,}. "
            f"{fewest} covers the fewest, {own[fewest]:,}."
        )
    ratings = None if measure.ratings is None else measure.ratings[shared]
    rows = {name: measure.blank() for name in outcomes}
    for name, row in rows.items():
        row["own_covered"], row["covered"] = own[name], count if own[name] else 0
        if not own[name]:
            row["note"] = "covers none of the items"
        elif not count:
            row["note"] = "too few items are covered by all the models"
        elif ratings is None:
            row["score"] = float(outcomes[name][shared].mean())
        else:
            row["score"] = spearman(outcomes[name][shared].tolist(), ratings.tolist())
            row["note"] = "the items are too few or alike to rank" if row["score"] is None else None
    if scores := {name: row["score"] for name, row in rows.items() if row["score"] is not None}:
        table = np.stack([outcomes[name][shared] for name in scores])
        resampled = dict(zip(scores, _bootstrap(table, ratings), strict=True))
        best = max(scores, key=scores.__getitem__)
        for name, again in resampled.items():
            rows[name]["interval"] = _interval(again)
            if count < _ENOUGH_ITEMS:
                rows[name]["note"] = "on so few items the interval is too narrow"
            if len(scores) > 1 and (behind := _interval(resampled[best] - again)):
                standing = "best" if name == best else "behind" if behind[0] > 0 else "tied"
                rows[name]["behind"], rows[name]["standing"] = behind, standing
    return rows


def _ranks(values: Sequence[float]) -> list[float]:
    """Equal values share the mean of their ranks."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[indices].tolist()


def _bootstrap(
    outcomes: Float[np.ndarray, "M N"], ratings: Float[np.ndarray, " N"] | None
) -> Float[np.ndarray, "M rounds"]:
    """All the models get the same draws, so that their differences can be told more sharply."""
    from scipy.stats import rankdata

    rng, size, found = np.random.default_rng(0), outcomes.shape[1], []
    for _ in range(_ROUNDS // _ROUNDS_AT_ONCE):
        drawn = rng.integers(size, size=(_ROUNDS_AT_ONCE, size))
        if ratings is None:
            found.append(outcomes[:, drawn].mean(axis=-1))
            continue
        a, b = (rankdata(x, axis=-1) - (size + 1) / 2 for x in (outcomes[:, drawn], ratings[drawn]))
        with np.errstate(invalid="ignore"):  # A draw of equal items has no correlation.
            found.append(np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b)))
    return np.concatenate(found, axis=1)


def _interval(values: Float[np.ndarray, " rounds"]) -> list[float] | None:
    defined = values[~np.isnan(values)]
    return np.quantile(defined, _QUANTILES).tolist() if len(defined) else None
