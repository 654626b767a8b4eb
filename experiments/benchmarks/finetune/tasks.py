"""A small BERT at jaxemb's defaults, and with the same recipe in transformers."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from experiments.benchmarks.duel import COMPILED
from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.processes import Command, measure
from experiments.benchmarks.racing import JAXEMB, OURS, Lap, Race, Side

MODEL = "google/bert_uncased_L-2_H-128_A-2"
# The task, its files, and the metric.
TASKS = {
    "SST-2": ("classify", "sst2/train.tsv.gz", "sst2/dev.tsv", "accuracy"),
    "RTE": ("entail", "rte/train.tsv.gz", "rte/dev.tsv", "accuracy"),
    "STS-B": ("similarity", "stsb/stsb-en-train.csv.gz", "stsb/stsb-en-dev.csv", "Spearman"),
    "WNUT-17": ("tag", "wnut17/wnut17train.conll.gz", "wnut17/emerging.dev.conll", "entity F1"),
    "QA": ("qa", "qa/new_wiki_v1.0.json.gz", "qa/xquad.en.json.gz", "F1"),
}


def races(inputs: Inputs) -> Iterator[Race]:
    return (_race(name, inputs.data / "tasks") for name in TASKS)


def _race(name: str, data: Path) -> Race:
    task, *files, metric = TASKS[name]
    train, dev = (data / file for file in files)

    def lap(words: list[object], folder: Path) -> Lap:
        cost = measure([Command(words, stdout=(out := folder / "scores.json"))])
        return Lap(cost, scores={metric: json.loads(out.read_text())[0]["score"]})

    def ours(folder: Path, seed: int) -> Lap:
        flags = ["--task", task, "--train", train, "--dev", dev, "--out", folder / "run"]
        more = ["--seed", seed, "--json", "--quiet"]
        return lap([*JAXEMB, "finetune", f"hf:{MODEL}", *flags, *more], folder)

    def theirs(*flags: str) -> Side:
        """Our run, which went first, tells it the recipe."""
        program = [sys.executable, "-m", f"{__package__}.theirs", MODEL, train, dev]
        return lambda folder, seed: lap([*program, folder / "run/run.json", seed, *flags], folder)

    sides = {OURS: ours, "transformers": theirs(), "transformers, compiled": theirs(COMPILED)}
    return Race(f"BERT fine-tuning, {name}", sides)
