"""Races of a package's modules `ours` and `theirs`, which time their own work."""

import json
import re
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.processes import Command, measure
from experiments.benchmarks.racing import OURS, Lap, Race, Side

COMPILED = "--compiled"


class Outcome(NamedTuple):
    seconds: float  # Once compiled and warm.
    result: Any = None  # What the two sides should agree on.


class Task(NamedTuple):
    kind: str
    model: str
    options: Mapping[str, int] = {}


def mixed_texts(corpus: Path, count: int) -> list[str]:
    """Paragraphs of up to 1,000 characters, three in four of them cut to their first sentence."""
    lines = [line for line in corpus.read_text("utf-8").splitlines() if 0 < len(line) <= 1000]
    return [re.split(r"(?<=\.) ", t)[0] if n % 4 else t for n, t in enumerate(lines[:count])]


def second_run(work: Callable[[], Any]) -> Outcome:
    work()
    start = time.perf_counter()
    result = work()
    return Outcome(time.perf_counter() - start, result)


def best_run(*settings: Callable[[], Any], repeats: int = 3) -> Outcome:
    """The fastest of some warm runs, of the setting that is fastest in one."""
    work = min(settings, key=lambda one: second_run(one).seconds) if settings[1:] else settings[0]
    result = work()
    return Outcome(min(timeit.repeat(work, number=1, repeat=repeats)), result)


def seconds_after(warm_up: int, run: Path) -> float:
    """The time of a run's steps after the first `warm_up`, from its log."""
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    first, *_, last = (record for record in records if record["step"] >= warm_up)
    each = (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])
    return each * (last["step"] - warm_up)


def serve(kinds: Mapping[str, Callable[..., Outcome]]) -> None:
    """One side's program. It does the task that the arguments give, and prints its outcome."""
    task, corpus = Task(*json.loads(sys.argv[1])), Path(sys.argv[2])
    print(json.dumps(kinds[task.kind](task.model, corpus, **task.options)))


def compiled_if_asked(function: Any, **options: Any) -> Any:
    """For the peer's side."""
    import torch

    return torch.compile(function, **options) if COMPILED in sys.argv else function


def timed_by_itself(words: Sequence[object], folder: Path) -> Lap:
    """Runs a program that prints an Outcome."""
    cost = measure([Command(words, stdout=(out := folder / "outcome.json"))])
    seconds, answer = json.loads(out.read_text())
    return Lap(cost, seconds, answer=answer)


def races(
    package: str, tasks: Mapping[str, Task], peer: str, inputs: Inputs, lines: int | None
) -> Iterator[Race]:
    """The tasks, on the corpus's first `lines`. The peer trains both eagerly and compiled."""

    def side(module: str, task: Task, *flags: str) -> Side:
        program = [sys.executable, "-m", f"{package}.{module}", json.dumps(task)]
        return lambda folder, seed: timed_by_itself([*program, inputs.raw(lines), *flags], folder)

    for name, task in tasks.items():
        sides = {OURS: side("ours", task), peer: side("theirs", task)}
        if task.kind == "train":
            sides[f"{peer}, compiled"] = side("theirs", task, COMPILED)
        yield Race(name, sides)
