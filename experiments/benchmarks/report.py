"""The races' results as a Markdown table."""

import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from experiments.benchmarks.racing import OURS, Lap, Log, Race

_HEADINGS = ("Work", "Peer", "jaxemb, s", "Peer, s", "Speed-up", "Whole process", "Peak MB")


def results(races: Iterable[Race], log: Log) -> str:
    rows = [row for race in races for row in _rows(race.name, log.rounds(race.name))]
    return markdown_table([*_HEADINGS, "Quality"], rows)


def _rows(name: str, rounds: list[dict[str, Lap]]) -> Iterator[list[str]]:
    """One for each peer. Sides named "peer" and "peer, compiled" are one."""
    if not rounds:
        return
    laps = {side: [each[side] for each in rounds] for side in rounds[0]}
    ours = laps.pop(OURS)
    if not laps:
        yield [name, "", f"{median_seconds(ours):.2f}", "", "", "", _peaks(ours), _scores(ours)]
    for _, sides in itertools.groupby(laps, lambda side: side.partition(",")[0]):
        yield _row(name, ours, {side: laps[side] for side in sides})


def _row(name: str, ours: list[Lap], laps: dict[str, list[Lap]]) -> list[str]:
    """Times and ratios are medians, scores are means, and a pair is ours / the peer's."""
    peer = min(laps, key=lambda side: median_seconds(laps[side]))
    # A peer that is faster once it has compiled may still lose on the whole.
    quickest = min(laps.values(), key=lambda own: sum(lap.cost.seconds for lap in own))
    _, theirs = sides = ours, laps[peer]
    whole = [b.cost.seconds / a.cost.seconds for a, b in zip(ours, quickest, strict=True)]
    return [
        name,
        peer,
        *(f"{median_seconds(side):.2f}" for side in sides),
        speed_up([b.seconds / a.seconds for a, b in zip(ours, theirs, strict=True)]),
        speed_up(whole) if ours[0].work_seconds else "",
        _peaks(*sides),
        _scores(*sides) or _agreement(ours[0].answer, theirs[0].answer),
    ]


def _peaks(*sides: list[Lap]) -> str:
    return " / ".join(f"{max(lap.cost.peak_bytes for lap in side) / 1e6:,.0f}" for side in sides)


def _scores(*sides: list[Lap]) -> str:
    return ", ".join(
        f"{exam} " + " / ".join(f"{mean_score(side, exam):.3f}" for side in sides)
        for exam in sides[0][0].scores
    )


def median_seconds(laps: Iterable[Lap]) -> float:
    return statistics.median(lap.seconds for lap in laps)


def mean_score(laps: Iterable[Lap], exam: str) -> float:
    return statistics.mean(lap.scores[exam] for lap in laps)


def _agreement(ours: Any, theirs: Any) -> str:
    if ours is None or theirs is None:
        return ""
    if isinstance(ours[0], str):
        return "identical" if ours == theirs else "DIFFERENT"
    return f"within {np.abs(np.subtract(ours, theirs)).max():.0e}"


def speed_up(ratios: Sequence[float]) -> str:
    spread = f"{min(ratios):.1f} to {max(ratios):.1f}" if len(ratios) > 1 else "one round"
    return f"{statistics.median(ratios):.1f}x ({spread})"


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
