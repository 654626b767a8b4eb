"""Runs jaxemb and a peer in turn, scores the vectors of both, and lays out the result."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks.processes import Command, measure

JAXEMB = (sys.executable, "-m", "jaxemb")

# Given where the vectors must go and the settings, the commands that make them from the text.
Tool = Callable[[Path, dict[str, Any]], list[Command]]


class Exams(NamedTuple):
    """The names of the evaluation files."""

    similarity: tuple[str, ...]
    analogy: tuple[str, ...] = ()


ENGLISH = Exams(("wordsim353.tsv", "simlex999.txt"), ("questions-words.txt.gz",))


def new_parser(description: str | None, corpus_help: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", type=Path, help=corpus_help)
    parser.add_argument("benchmarks", type=Path, help="the folder with the evaluation files")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def check_inputs(parser: argparse.ArgumentParser, args: argparse.Namespace, exams: Exams) -> None:
    for path in (args.corpus, *(args.benchmarks / n for n in exams.similarity + exams.analogy)):
        if not path.is_file():
            parser.error(f"{path} is missing")


def read_settings(name: str) -> dict[str, Any]:
    return tomllib.loads((Path(__file__).parents[1] / name).read_text())


def jaxemb_tool(model: str, corpus: Path, format: str) -> Tool:
    def commands(out: Path, settings: dict[str, Any]) -> list[Command]:
        config, run = out.with_suffix(".toml"), out.with_suffix(".run")
        config.write_text("".join(f"{k} = {json.dumps(value)}\n" for k, value in settings.items()))
        return [
            Command([*JAXEMB, "train", model, corpus, "--out", run, "--config", config, "--quiet"]),
            Command([*JAXEMB, "export", run, out, "--format", format]),
        ]

    return commands


def score(vectors: Path, exams: Exams, folder: Path) -> dict[str, float]:
    """In a process of its own, since a child's peak memory is never less than its parent's."""
    files = [f"--analogy={folder / name}" for name in exams.analogy]
    files += [f"--similarity={folder / name}" for name in exams.similarity]
    rows = json.loads(subprocess.check_output([*JAXEMB, "evaluate", vectors, *files, "--json"]))
    return {Path(row["file"]).name.partition(".")[0]: row["score"] for row in rows}


def race(
    tools: Mapping[str, Tool],
    variants: Mapping[str, dict[str, Any]],
    exams: Exams,
    args: argparse.Namespace,
) -> list[dict[str, Any]]:
    """Each run has a folder of its own, so none can reuse another's work."""
    results = []
    for variant, settings in variants.items():
        for seed in range(args.rounds):
            for tool, commands in tools.items():
                with tempfile.TemporaryDirectory() as folder:
                    out = Path(
                        folder, "vectors.txt"
                    )  # Whatever its format, which is found by content.
                    cost = measure(commands(out, settings | {"seed": seed}))
                    scores = score(out, exams, args.benchmarks)
                who = {"variant": variant, "tool": tool, "seed": seed}
                results.append(who | cost._asdict() | {"scores": scores})
                print(json.dumps(results[-1]), file=sys.stderr, flush=True)
    return results


def report(results: Sequence[dict[str, Any]], peer: str) -> str:
    """A Markdown table: median times and ratios, with the ratio's range, and mean scores."""
    names = list(results[0]["scores"])
    rows = []
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for result in results:
        groups.setdefault((result["variant"], result["tool"]), []).append(result)
    for (variant, tool), runs in groups.items():
        pairs = zip(runs, groups[variant, peer], strict=True)
        ratios = [theirs["seconds"] / ours["seconds"] for ours, theirs in pairs]
        costs = [
            f"{statistics.median(run['seconds'] for run in runs):.0f}",
            speed_up(ratios) if tool != peer else "",
            f"{max(run['peak_bytes'] for run in runs) / 1e6:.0f}",
        ]
        scores = [f"{statistics.mean(run['scores'][name] for run in runs):.3f}" for name in names]
        rows.append([variant, tool, *costs, *scores])
    return markdown_table(["Variant", "Tool", "Seconds", "Speed-up", "Peak MB", *names], rows)


def speed_up(ratios: Sequence[float]) -> str:
    spread = f" ({min(ratios):.1f} to {max(ratios):.1f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.1f}x{spread}"


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
