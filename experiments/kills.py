"""Kills training at random moments, and checks that each run still ends as an unbroken one does."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxemb import models
from jaxemb.cluster.planning.stand_in import made_up_lines
from jaxemb.runs.checkpoints import restore_params
from jaxemb.runs.directory import Run

_FLAGS = ("--steps", "200", "--checkpoint-every", "10", "--quiet", "--json")


def commands(folder: Path) -> Iterator[tuple[str, list[object]]]:
    lines = [line for line in made_up_lines(300, 30_000) if line]
    (corpus := folder / "corpus.txt").write_text("".join(f"{line}\n" for line in lines))
    for model in models.names():
        held_out = ["--valid", folder / "valid.txt"] * models.config_type(model).predicts_text
        (folder / "valid.txt").write_text("".join(f"{line}\n" for line in lines[:50]))
        yield model, ["train", model, corpus, "--preset", "tiny", *held_out]
    rows = [f"{line[:40]}\t{'yes' if ' 0 ' in line[:40] else 'no'}\n" for line in lines[:300]]
    (labelled := folder / "labelled.tsv").write_text("".join(["text\tlabel\n", *rows]))
    files = ["--train", labelled, "--dev", labelled]
    yield "fine-tuning", ["finetune", folder / "bert", "--task", "classify", *files]


def outcome(folder: Path) -> object:
    """The weights, the vectors and the course of the log."""
    run = Run(folder)
    log = [json.loads(line) for line in run.metrics.read_text().splitlines()]
    return (
        [leaf.tobytes() for leaf in jax.tree.leaves(restore_params(run))],
        run.vectors.exists() and run.vectors.read_bytes(),
        [(line["kind"], line["step"], line.get("loss")) for line in log],
    )


def attempt(words: list[object], out: Path, kill_after: float | None = None) -> float | None:
    """Its seconds from when `out` exists, or None if it was killed that long after."""
    program = [sys.executable, "-m", "jaxemb", *map(str, words), "--out", str(out), *_FLAGS]
    with tempfile.TemporaryFile("w+") as messages:
        with subprocess.Popen(program, stdout=messages, stderr=messages) as process:
            while not out.exists() and process.poll() is None:
                time.sleep(0.01)
            start = time.monotonic()
            try:
                process.wait(kill_after)
            except subprocess.TimeoutExpired:
                process.kill()
                return None
        messages.seek(0)
        if "damaged" in (said := messages.read()) or process.returncode:
            sys.exit(f"{out} ended with status {process.returncode}:\n{said}")
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--kills", type=int, default=8, help="for each model")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, wrong = random.Random(args.seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        for name, words in commands(folder := Path(scratch)):
            seconds, runs = attempt(words, folder / name) or 0, 0
            reached: list[int] = []
            while len(reached) < args.kills:
                out, runs = folder / f"{name}-{runs}", runs + 1
                while True:
                    moment = rng.uniform(0, seconds) if len(reached) < args.kills else None
                    if (took := attempt(words, out, moment)) is not None:
                        break
                    reached.append(max(Run(out).saved_steps(), default=0))
                seconds = took if runs == 1 and not reached else seconds  # With a warm cache.
                wrong += outcome(out) != outcome(folder / name)
            print(f"{name}: {runs} runs, killed with checkpoints at steps {reached}", flush=True)
    sys.exit(
        f"{wrong} runs differ from the unbroken ones." if wrong else print("All are the same.")
    )


if __name__ == "__main__":
    main()
