"""What has no peer: the wait for a short answer, growth with the text, and the host's feeds."""

import argparse
import functools
import itertools
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.processes import Command, measure
from experiments.benchmarks.racing import JAXEMB
from experiments.benchmarks.report import markdown_table

Rows = Iterator[list[str]]

_ROUNDS = 3
_COPIES = 10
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
            with inputs.english.open("rb") as small:
                shutil.copyfileobj(small, file)
    for model, flags in _GROWING.items():
        costs = []
        for corpus, copies in ((inputs.english, 1), (large, _COPIES)):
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
    """An accelerator's batches, made as the loop makes them, with nothing to take them."""
    from jaxemb import models
    from jaxemb.contracts import Hardware
    from jaxemb.training.loop import plan_calls, with_batches
    from jaxemb.verbs.plan import planned_job

    yield ["Model", "Millions of the corpus's tokens a second"]
    for model, corpus in (
        ("word2vec", inputs.english),
        *((m, inputs.raw()) for m in ("gpt", "bert")),
    ):
        config, rates = models.config_type(model)(epochs=_ROUNDS), []
        with planned_job(model, config, [str(corpus)], Hardware("tpu", 1)) as (_, job):
            for first in range(0, job.steps, job.steps_per_epoch):
                within = functools.partial(_starts_before, first + job.steps_per_epoch)
                calls, start = (
                    itertools.takewhile(within, plan_calls(job, first)),
                    time.perf_counter(),
                )
                steps = sum(len(steps) for steps, _ in with_batches(job, calls, 1))
                rates.append(steps * job.tokens_per_step / (time.perf_counter() - start))
        yield [model, f"{statistics.median(rates) / 1e6:,.0f}"]


def _starts_before(stop: int, steps: range) -> bool:
    return steps.start < stop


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
