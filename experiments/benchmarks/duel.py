"""Races a package's modules `ours` and `theirs` by turns, each task in a process of its own."""

import argparse
import itertools
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments.benchmarks.processes import Command, measure
from experiments.benchmarks.racing import markdown_table, speed_up
from jaxemb.files.reading import Decoding, read_lines

_SIDES = ("ours", "theirs")
_HEADINGS = ("Work", "jaxemb, s", "Peer, s", "Speed-up", "Whole process", "Peak MB", "Results")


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


def seconds_after(warm_up: int, run: Path) -> float:
    """The time of a run's steps after the first `warm_up`, from its log."""
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    first, *_, last = (record for record in records if record["step"] >= warm_up)
    each = (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])
    return each * (last["step"] - warm_up)


def serve(tasks: Mapping[str, Task], kinds: Mapping[str, Callable[..., Outcome]]) -> None:
    """One side's program. It does the task that the arguments name, and prints its outcome."""
    task, corpus = tasks[sys.argv[1]], Path(sys.argv[2])
    print(json.dumps(kinds[task.kind](task.model, corpus, **task.options)))


def _run(module: str, task: str, corpus: Path) -> dict[str, Any]:
    out = corpus.with_name("outcome.json")
    cost = measure([Command([sys.executable, "-m", module, task, corpus], stdout=out)])
    seconds, result = json.loads(out.read_text())
    print(f"{task}, {module}: {seconds:.2f} s of {cost.seconds:.1f}", file=sys.stderr, flush=True)
    return {"seconds": seconds, "whole": cost.seconds, "peak": cost.peak_bytes, "result": result}


def _agreement(ours: Any, theirs: Any) -> str:
    if ours is None:
        return ""
    if isinstance(ours[0], str):
        return "identical" if ours == theirs else "DIFFERENT"
    return f"within {np.abs(np.subtract(ours, theirs)).max():.0e}"


def _row(task: str, rounds: list[list[dict[str, Any]]]) -> list[str]:
    sides = list(zip(*rounds, strict=True))
    return [
        task,
        *(f"{statistics.median(run['seconds'] for run in runs):.1f}" for runs in sides),
        *(speed_up([b[key] / a[key] for a, b in rounds]) for key in ("seconds", "whole")),
        " against ".join(f"{max(run['peak'] for run in runs) / 1e6:.0f}" for runs in sides),
        _agreement(*(run["result"] for run in rounds[0])),
    ]


def main(package: str, tasks: Mapping[str, Task], lines: int) -> None:
    """Prints a table of the tasks, done on the corpus's first `lines`."""
    parser = argparse.ArgumentParser(prog=f"python -m {package}")
    parser.add_argument("corpus", type=Path, help="English text with a paragraph on each line")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the tasks whose names hold this")
    args, modules = parser.parse_args(), [f"{package}.{side}" for side in _SIDES]
    with tempfile.TemporaryDirectory() as folder:
        text = "\n".join(itertools.islice(read_lines(args.corpus, Decoding()), lines))
        (corpus := Path(folder, "corpus.txt")).write_text(text, "utf-8")
        rows = [
            _row(task, [[_run(side, task, corpus) for side in modules] for _ in range(args.rounds)])
            for task in tasks
            if args.only in task
        ]
    print(markdown_table(_HEADINGS, rows))
