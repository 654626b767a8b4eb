"""Fine-tunes a small BERT at jaxemb's defaults, and with the same recipe in transformers."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from experiments.benchmarks.processes import Command, measure
from experiments.benchmarks.racing import JAXEMB, markdown_table, speed_up

MODEL = "google/bert_uncased_L-2_H-128_A-2"
# The task, its files, and the metric.
TASKS = {
    "SST-2": ("classify", "sst2/train.tsv.gz", "sst2/dev.tsv", "accuracy"),
    "RTE": ("entail", "rte/train.tsv.gz", "rte/dev.tsv", "accuracy"),
    "STS-B": ("similarity", "stsb/stsb-en-train.csv.gz", "stsb/stsb-en-dev.csv", "Spearman"),
    "WNUT-17": ("tag", "wnut17/wnut17train.conll.gz", "wnut17/emerging.dev.conll", "entity F1"),
    "QA": ("qa", "qa/new_wiki_v1.0.json.gz", "qa/xquad.en.json.gz", "F1"),
}
_HEADINGS = ("Data", "Metric", "jaxemb", "transformers", "jaxemb, s", "Peer, s", "Speed-up")


def _round(name: str, data: Path, seed: int) -> list[dict[str, Any]]:
    """Ours goes first, and its run tells the peer the recipe."""
    task, train, dev, _ = TASKS[name]
    with tempfile.TemporaryDirectory() as folder:
        run, out, results = Path(folder, "run"), Path(folder, "scores.json"), []
        files = ["--train", data / train, "--dev", data / dev, "--out", run, "--seed", seed]
        ours = [*JAXEMB, "finetune", f"hf:{MODEL}", "--task", task, *files, "--json", "--quiet"]
        theirs = [sys.executable, "-m", f"{__package__}.theirs", MODEL, data / train, data / dev]
        for side, words in (("ours", ours), ("theirs", [*theirs, run / "run.json", seed])):
            cost = measure([Command(words, stdout=out)])
            results.append({"score": json.loads(out.read_text())[0]["score"]} | cost._asdict())
            print(name, side, seed, json.dumps(results[-1]), file=sys.stderr, flush=True)
    return results


def _row(name: str, rounds: list[list[dict[str, Any]]]) -> list[str]:
    sides = list(zip(*rounds, strict=True))
    return [
        *(name, TASKS[name][3]),
        *(", ".join(f"{run['score']:.3f}" for run in runs) for runs in sides),
        *(f"{statistics.median(run['seconds'] for run in runs):.0f}" for runs in sides),
        speed_up([theirs["seconds"] / ours["seconds"] for ours, theirs in rounds]),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the tasks' files")
    parser.add_argument("--rounds", type=int, default=3, help="each has its own seed")
    parser.add_argument("--only", nargs="+", default=list(TASKS), choices=TASKS)
    args = parser.parse_args()
    rows = [_row(n, [_round(n, args.data, seed) for seed in range(args.rounds)]) for n in args.only]
    print(markdown_table(_HEADINGS, rows))
