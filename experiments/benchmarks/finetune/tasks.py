"""A small BERT at jaxemb's defaults, and with the same recipe in the peer's library."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxemb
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
    yield from (_race(name, inputs.data / "tasks") for name in TASKS)
    yield from (_embed_race(name, inputs.data) for name in ("STS-B", "SciFact"))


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


def _embed_race(name: str, data: Path) -> Race:
    """The score is on test data that neither side has seen, and is not timed."""
    stsb, scifact = data / "tasks/stsb", data / "retrieval/scifact"

    def files(folder: Path) -> list[object]:
        if name == "STS-B":
            return [stsb / "stsb-en-train.csv.gz", stsb / "stsb-en-dev.csv"]
        return [f"{_with_dev_split(scifact, folder / 'scifact')}:{x}" for x in ("train", "dev")]

    def lap(words: list[object], model: Path) -> Lap:
        cost = measure([Command(words)])
        test: Any = (
            {"sts": stsb / "stsb-en-test.csv"} if name == "STS-B" else {"retrieval": scifact}
        )
        row = jaxemb.load(model).evaluate(**test)[0]
        return Lap(cost, scores={row["metric"]: row["score"] or 0})

    def ours(folder: Path, seed: int) -> Lap:
        (train, dev), run = files(folder), folder / "run"
        flags = ["--task", "embed", "--train", train, "--dev", dev, "--out", run, "--seed", seed]
        return lap([*JAXEMB, "finetune", f"hf:{MODEL}", *flags, "--quiet"], run)

    def theirs(folder: Path, seed: int) -> Lap:
        program = [sys.executable, "-m", f"{__package__}.theirs_embed", MODEL, *files(folder)]
        return lap([*program, folder / "run/run.json", folder / "theirs"], folder / "theirs")

    return Race(f"Text vectors, {name}", {OURS: ours, "sentence-transformers": theirs})


def _with_dev_split(source: Path, copy: Path) -> Path:
    """Every tenth training query is set aside."""
    shutil.copytree(source, copy, copy_function=shutil.copyfile, dirs_exist_ok=True)
    lines = (source / "qrels/train.tsv").read_text().splitlines(keepends=True)[1:]
    held_out = set(list(dict.fromkeys(line.split()[0] for line in lines))[::10])
    for split, is_dev in (("train", False), ("dev", True)):
        own = (line for line in lines if (line.split()[0] in held_out) == is_dev)
        (copy / f"qrels/{split}.tsv").write_text("".join(own))
    return copy
