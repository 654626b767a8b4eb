"""Scores on the items that all models cover, with bootstrap intervals."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired

import numpy as np
from jaxtyping import Bool, Float
from scipy.stats import rankdata

from jaxemb.evaluation.scores import Score, spearman

_ROUNDS, _ROUNDS_AT_ONCE = 1000, 50
_MIDDLE = (0.025, 0.975)
_ENOUGH_ITEMS, _FEW_ITEMS = 20, "on so few items the interval is too narrow"

Outcomes = Float[np.ndarray, " N"]  # For each item. NaN where a model has no answer.

log = logging.getLogger(__name__)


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
    """With `ratings`, outcomes are ranked against them. Without, they are 1 or 0."""

    kind: str
    file: str
    total: int
    ratings: Float[np.ndarray, " N"] | None = None

    def blank(self, note: str | None, metric: str = "") -> Compared:
        return Compared(
            file=self.file,
            metric=metric or ("accuracy" if self.ratings is None else "spearman"),
            score=None,
            covered=0,
            total=self.total,
            kind=self.kind,
            own_covered=0,
            interval=None,
            behind=None,
            standing=None,
            note=note,
        )


def shared_items(covered: Mapping[str, Bool[np.ndarray, " N"]]) -> Bool[np.ndarray, " N"]:
    """A model that covers nothing is left out, or it would leave the others nothing."""
    some = [mask for mask in covered.values() if mask.any()]
    return np.all(some or [*covered.values()], axis=0)


def judge(
    measure: Measure, outcomes: Mapping[str, Outcomes], own: Mapping[str, int] | None = None
) -> dict[str, Compared]:
    """`own` is how many items each model covers, if it was asked only the shared ones."""
    covered = {name: ~np.isnan(found) for name, found in outcomes.items()}
    own = own or {name: int(mask.sum()) for name, mask in covered.items()}
    shared, rows = shared_items(covered), {}
    ratings = None if measure.ratings is None else measure.ratings[shared]
    _warn_if_few(measure, int(shared.sum()), own)
    for name, found in outcomes.items():
        row = rows[name] = measure.blank(None)
        row["own_covered"], row["covered"] = own[name], int(shared.sum()) if own[name] else 0
        if not own[name]:
            row["note"] = "covers none of the items"
        elif not shared.any():
            row["note"] = "too few items are covered by all the models"
        elif ratings is None:
            row["score"] = float(found[shared].mean())
        else:
            row["score"] = spearman(found[shared].tolist(), ratings.tolist())
            row["note"] = "the items are too few or alike to rank" if row["score"] is None else None
    if scores := {name: row["score"] for name, row in rows.items() if row["score"] is not None}:
        table = np.stack([outcomes[name][shared] for name in scores])
        resampled = dict(zip(scores, _resampled_scores(table, ratings), strict=True))
        best = max(scores, key=scores.__getitem__)
        for name, again in resampled.items():
            rows[name]["interval"] = _middle(again)
            rows[name]["note"] = _FEW_ITEMS if shared.sum() < _ENOUGH_ITEMS else None
            if len(scores) > 1 and (behind := _middle(resampled[best] - again)):
                standing = "best" if name == best else "behind" if behind[0] > 0 else "tied"
                rows[name]["behind"], rows[name]["standing"] = behind, standing
    return rows


def _resampled_scores(
    outcomes: Float[np.ndarray, "M N"], ratings: Float[np.ndarray, " N"] | None
) -> Float[np.ndarray, "M rounds"]:
    """All the models get the same draws, so that their differences can be told more sharply."""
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


def _middle(values: Float[np.ndarray, " rounds"]) -> list[float] | None:
    defined = values[~np.isnan(values)]
    return np.quantile(defined, _MIDDLE).tolist() if len(defined) else None


def _warn_if_few(measure: Measure, shared: int, own: Mapping[str, int]) -> None:
    if shared < max(own.values()) / 2:
        fewest = min(filter(own.get, own), key=own.__getitem__)
        log.warning(
            "Only %s items of %s are scored, though one model covers %s. %s covers the fewest, %s.",
            *(f"{shared:,}", measure.file, f"{max(own.values()):,}", fewest, f"{own[fewest]:,}"),
        )
