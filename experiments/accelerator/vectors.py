"""The main job: text to a vector file, on the accelerator and on the CPU, each by its defaults."""

import itertools
import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from experiments.accelerator.findings import Finding, Setting
from experiments.benchmarks import tables
from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.racing import JAXEMB
from jaxemb.models.glove.counts import Counts

# The model, its flags, and an H100's target for a second.
JOBS: dict[str, tuple[str, list[str], float | None]] = {
    "Skip-gram": ("word2vec", [], 100e6),
    "Skip-gram, full batch": ("word2vec", ["--batch-size=32768"], 100e6),
    "CBOW": ("word2vec", ["--mode=cbow"], None),
    "GloVe": ("glove", [], 500e6),
}
# How far below the CPU's a score may be.
ALLOWED = {"analogy": 0.01, "WordSim": 0.01}


def to_vector_files(setting: Setting) -> Iterator[Finding]:
    assert setting.data
    corpus = Inputs(setting.data, setting.scratch).english()
    if setting.lines:
        with corpus.open("rb") as file:
            corpus.write_bytes(b"".join([*itertools.islice(file, setting.lines)]))
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu", "JAXEMB_EMULATE": ""}
    for name, (model, flags, target) in JOBS.items():
        if model not in setting.models:
            continue
        run, start = setting.scratch / "run", time.perf_counter()
        vectors = _train(model, corpus, flags, run, os.environ)
        seconds, (rate, unit) = time.perf_counter() - start, _rate_once_compiled(run)
        aim = f" (target {target / 1e6:,.0f}M)" if target else ""
        yield Finding(name, f"{rate / 1e6:,.1f}M {unit}/s{aim}, and {seconds:.0f} s in all")
        own = tables.scores(vectors, tables.ENGLISH, setting.data / "eval")
        if "full batch" in name:  # A long run's speed. So short a one pays for it in quality.
            yield Finding(name, ", ".join(f"{exam} {score:.3f}" for exam, score in own.items()))
            continue
        usual = tables.scores(
            _train(model, corpus, flags, run, on_cpu), tables.ENGLISH, setting.data / "eval"
        )
        for exam, score in own.items():
            passed = score >= usual[exam] - ALLOWED[exam] if exam in ALLOWED else None
            yield Finding(
                f"{name}, {exam}", f"{score:.3f}, and {usual[exam]:.3f} on the CPU", passed
            )


def _train(
    model: str, corpus: Path, flags: list[str], run: Path, environment: Mapping[str, str]
) -> Path:
    shutil.rmtree(run, ignore_errors=True)
    config, out = Path(__file__).parents[1] / f"{model}-wikipedia.toml", run.with_suffix(".bin")
    flags = [*flags, "--quiet", "--no-tensorboard"]  # That needs google-crc32c.
    for words in (
        ["train", model, corpus, "--out", run, "--config", config, *flags],
        ["export", run, out, "--overwrite"],
    ):
        command = [*JAXEMB, *map(str, words)]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    return out


def _rate_once_compiled(run: Path) -> tuple[float, str]:
    """Of the corpus's tokens, or of GloVe's non-zero counts, from the log's second line on."""
    record = json.loads((run / "run.json").read_text())
    first, *_, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    epochs = record["config"]["epochs"] * (1 - first["step"] / last["step"])
    each_second = epochs / (last["seconds"] - first["seconds"])
    if counts := record["corpus"]["counts"]:
        return Counts.open(run / counts).pairs * each_second, "counts"
    return record["corpus"]["tokens"] * each_second, "tokens"
