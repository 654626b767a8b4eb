"""What a race is, and how its sides take turns."""

import dataclasses
import importlib.metadata
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks.processes import Cost

JAXEMB = (sys.executable, "-m", "jaxemb")
OURS = "jaxemb"


@dataclass(frozen=True)
class Lap:
    """One side's turn.

    Attributes:
        cost: That of its whole processes.
        work_seconds: The part of it that the race is about, if that is not all.
        scores: How good its result is.
        answer: What the sides should agree on.
    """

    cost: Cost
    work_seconds: float | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    answer: Any = None

    @property
    def seconds(self) -> float:
        return self.work_seconds or self.cost.seconds


# Given a folder for the round and a seed, does the work.
Side = Callable[[Path, int], Lap]


class Race(NamedTuple):
    """jaxemb is the first of the `sides`. Of a peer's sides, the fastest counts."""

    name: str
    sides: Mapping[str, Side]
    most_rounds: int | None = None

    def alone(self) -> "Race":
        return self._replace(sides={OURS: self.sides[OURS]})


class Log:
    """The rounds so far, kept in a JSON Lines file so that a long benchmark can be resumed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rounds: dict[str, list[dict[str, Lap]]] = {}
        for line in path.read_text().splitlines() if path.exists() else []:
            record = json.loads(line)
            laps = {side: _lap(**lap) for side, lap in record["laps"].items()}
            self.rounds(record["race"]).append(laps)

    def rounds(self, race: str) -> list[dict[str, Lap]]:
        return self._rounds.setdefault(race, [])

    def add(self, race: str, laps: dict[str, Lap]) -> None:
        self.rounds(race).append(laps)
        record = {"race": race, "jax": importlib.metadata.version("jax")}
        plain = {side: dataclasses.asdict(lap) for side, lap in laps.items()}
        with self._path.open("a") as file:
            print(json.dumps(record | {"laps": plain}), file=file)


def _lap(cost: list[Any], **rest: Any) -> Lap:
    return Lap(Cost(*cost), **rest)


def run(race: Race, rounds: int, log: Log) -> None:
    """Runs the rounds that `log` lacks. Each has its own seed and folder."""

    def take_turns(folder: Path, seed: int) -> Iterator[tuple[str, Lap]]:
        for name, side in race.sides.items():
            lap = side(folder, seed)
            scores = [f"{exam} {score:.3f}" for exam, score in lap.scores.items()]
            times = f"{lap.seconds:.2f} s of {lap.cost.seconds:.1f}"
            print(race.name, name, times, *scores, sep="; ", file=sys.stderr, flush=True)
            yield name, lap

    for seed in range(len(log.rounds(race.name)), min(rounds, race.most_rounds or rounds)):
        with tempfile.TemporaryDirectory() as folder:
            log.add(race.name, dict(take_turns(Path(folder), seed)))
