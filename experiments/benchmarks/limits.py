"""What has no peer: the wait for a short answer, growth with the text, and the host's feeds."""

import argparse
import itertools
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.processes import Command, measure
from experiments.benchmarks.racing import JAXEMB
from experiments.benchmarks.report import markdown_table

Rows = Iterator[list[str]]

_ROUNDS = 3
_COPIES = 10
_EPOCHS_FED = 5  # Enough that the batches have their full size.
_VOCABULARIES, _MADE_UP_TOKENS = (70_000, 1_000_000), 20_000_000
_GROWING = {
    "word2vec": ["--epochs", 1],
    "glove": ["--epochs", 1, "--dim", 50],
    "gpt": ["--steps", 10],
}


def waiting(inputs: Inputs) -> Rows:
    yield ["Command", "First time, s", "After that, s"]
    out = ["--out", inputs.scratch / "embedded.npz", "--overwrite"]
    commands: dict[str, list[object]] = {
        "generate, distilgpt2": ["generate", "hf:distilbert/distilgpt2", "The company said"],
        "embed, MiniLM": [
            "embed",
            "hf:sentence-transformers/all-MiniLM-L6-v2",
            inputs.raw(8),
            *out,
        ],
        "neighbors, 10,000 x 100 as text": ["neighbors", inputs.vectors(10_000, 100), "w1"],
    }
    for name, words in commands.items():
        measure([command := Command([*JAXEMB, *words])])  # It may have to download.
        with tempfile.TemporaryDirectory() as cache:
            first, *later = (measure([command], Path(cache)).seconds for _ in range(1 + _ROUNDS))
        yield [name, f"{first:.1f}", f"{statistics.median(later):.2f}"]


def growth(inputs: Inputs) -> Rows:
    """The large corpus repeats the small one, and a higher --min-count keeps the same words."""
    yield ["Model", "Seconds", f"At {_COPIES} times the text", "Peak MB", "At the same"]
    with (large := inputs.scratch / "large.txt").open("wb") as file:
        for _ in range(_COPIES):
            with inputs.english().open("rb") as small:
                shutil.copyfileobj(small, file)
    for model, flags in _GROWING.items():
        costs = []
        for corpus, copies in ((inputs.english(), 1), (large, _COPIES)):
            with tempfile.TemporaryDirectory() as run:
                words = ["train", model, corpus, "--out", run, "--min-count", 5 * copies, *flags]
                costs.append(measure([Command([*JAXEMB, *words, "--quiet"])]))
        seconds = [f"{cost.seconds:.0f}" for cost in costs]
        yield [model, *seconds, *(f"{cost.peak_bytes / 1e6:,.0f}" for cost in costs)]


def vocabulary(inputs: Inputs) -> Rows:
    """Skip-gram on made-up words, beside a loop that only reads and writes the same rows."""
    from experiments.benchmarks.vocabulary import nanoseconds_for_a_token

    yield ["Words", "Step, ns a token", "Moving its rows, ns", "With merges on all cores, ns"]
    for words in _VOCABULARIES:
        times = nanoseconds_for_a_token(words, _MADE_UP_TOKENS, inputs.scratch)
        yield [f"{words:,}", *(f"{each:,.0f}" for each in times)]


def feeds(inputs: Inputs) -> Rows:
    """An H100's batches, made as the loop makes them, with the step taken out."""
    from jaxemb import models
    from jaxemb.api.plan import planned_job
    from jaxemb.distributed import parallel
    from jaxemb.distributed.parallel import Hardware

    yield ["Model", "The data is on", "Millions a second, of tokens or of GloVe's counts"]
    card, full = Hardware("gpu", 1, 6e10, True), Hardware("gpu", 1, 0, True)
    for model, hardware, corpus in (
        *((m, h, inputs.english()) for m in ("word2vec", "glove") for h in (card, full)),
        *((m, card, inputs.raw()) for m in ("gpt", "bert")),
    ):
        config = models.config_type(model)(epochs=_EPOCHS_FED)
        with (
            parallel.compiling_for(parallel.Target("gpu", True)),
            planned_job(model, config, [str(corpus)], hardware) as (config, job),
        ):
            rates = [_steps_a_second(job, epoch) for epoch in range(_ROUNDS)]
        each = config.batch_size if model == "glove" else job.batches.tokens_per_step
        place = "the card" if hardware == card and corpus == inputs.english() else "the host"
        yield [model, place, f"{statistics.median(rates) * each / 1e6:,.0f}"]


def _steps_a_second(job: Any, epoch: int) -> float:
    from jaxemb.training.dispatch import dispatches, plan_calls

    first, stop = epoch * job.batches.steps_per_epoch, (epoch + 1) * job.batches.steps_per_epoch
    calls = itertools.takewhile(lambda call: call.start < stop, plan_calls(job, first))
    start = time.perf_counter()
    return sum(len(one.steps) for one in dispatches(job, calls, 1)) / (time.perf_counter() - start)


def main() -> None:
    # Those that time whole processes go first, since a child's peak is never below its parent's.
    parts = {part.__name__: part for part in (waiting, growth, vocabulary, feeds)}
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}.limits", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with corpora/")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in filter(args.only.__contains__, parts):
            headings, *rows = parts[name](Inputs(args.data, Path(scratch)))
            print(markdown_table(headings, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
