"""Trains all six models on one corpus, compares them, and writes OUT/report.html.

Any other option, such as --similarity FILE, goes to `jaxemb compare`. Each model has a process of
its own, and running this again resumes where it stopped.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from experiments.benchmarks.racing import JAXEMB

MODELS = ("nnlm", "word2vec", "glove", "elmo", "gpt", "bert")


def commands(argv: list[str]) -> list[list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("corpus", nargs="+", metavar="CORPUS", help="before any option")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the six runs")
    parser.add_argument("--preset", help="such as tiny (default: each model's own settings)")
    args, others = parser.parse_known_args(argv)
    runs = [str(args.out / model) for model in MODELS]
    preset = [f"--preset={args.preset}"] if args.preset else []
    training = [
        ["train", model, f"--out={run}", *preset, "--", *args.corpus]
        for model, run in zip(MODELS, runs, strict=True)
    ]
    report = [f"--report={args.out / 'report.html'}", "--overwrite"]
    return [*training, ["compare", *report, *others, "--", *runs]]


def main() -> None:
    for words in commands(sys.argv[1:]):
        if status := subprocess.run([*JAXEMB, *words]).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main()
