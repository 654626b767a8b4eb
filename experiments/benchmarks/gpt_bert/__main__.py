"""Runs each task in jaxemb and in transformers by turns, each in a process of its own."""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from experiments.benchmarks.gpt_bert.tasks import TASKS
from experiments.benchmarks.processes import Command, measure
from experiments.benchmarks.racing import markdown_table, speed_up
from jaxemb.files.reading import Decoding, read_lines

_LINES = 3000
_SIDES = ("ours", "theirs")
_HEADINGS = ("Work", "jaxemb, s", "Peer, s", "Speed-up", "Whole process", "Peak MB", "Results")


def run(side: str, task: str, corpus: Path) -> dict[str, Any]:
    out = corpus.with_name("outcome.json")
    words = [sys.executable, "-m", f"{__package__}.{side}", task, corpus]
    cost = measure([Command(words, stdout=out)])
    seconds, result = json.loads(out.read_text())
    print(f"{task}, {side}: {seconds:.1f} s of {cost.seconds:.1f}", file=sys.stderr, flush=True)
    return {"seconds": seconds, "whole": cost.seconds, "peak": cost.peak_bytes, "result": result}


def agreement(ours: Any, theirs: Any) -> str:
    if ours is None:
        return ""
    if isinstance(ours[0], str):
        return "identical" if ours == theirs else "DIFFERENT"
    return f"within {np.abs(np.subtract(ours, theirs)).max():.0e}"


def row(task: str, rounds: list[list[dict[str, Any]]]) -> list[str]:
    sides = list(zip(*rounds, strict=True))
    return [
        task,
        *(f"{statistics.median(run['seconds'] for run in runs):.1f}" for runs in sides),
        *(speed_up([b[key] / a[key] for a, b in rounds]) for key in ("seconds", "whole")),
        " against ".join(f"{max(run['peak'] for run in runs) / 1e6:.0f}" for runs in sides),
        agreement(*(run["result"] for run in rounds[0])),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="English text with a paragraph on each line")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the tasks whose names hold this")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        lines = itertools.islice(read_lines(args.corpus, Decoding()), _LINES)
        (corpus := Path(folder, "corpus.txt")).write_text("\n".join(lines), "utf-8")
        rows = [
            row(task, [[run(side, task, corpus) for side in _SIDES] for _ in range(args.rounds)])
            for task in TASKS
            if args.only in task
        ]
    print(markdown_table(_HEADINGS, rows))


if __name__ == "__main__":
    main()
