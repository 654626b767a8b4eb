"""Reading users' files, against gensim. Run as a program, this is jaxemb's side of a corpus."""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from experiments.benchmarks.duel import Outcome, timed_by_itself
from experiments.benchmarks.inputs import VECTOR_DIM, VECTOR_ROWS, Inputs
from experiments.benchmarks.processes import Command, measure
from experiments.benchmarks.racing import JAXEMB, OURS, Lap, Race, Side
from experiments.benchmarks.tables import GENSIM
from jaxemb.data.reading import build_corpus
from jaxemb.data.sources import open_source
from jaxemb.io.reading import Decoding
from jaxemb.tokenizers.words import WITH_TERMS


def races(inputs: Inputs) -> Iterator[Race]:
    def read(program: Sequence[object], corpus: Callable[[], Path], *more: str) -> Side:
        return lambda folder, seed: timed_by_itself([*program, corpus(), *more], folder)

    def query(program: Sequence[object], *flags: str) -> Side:
        def lap(folder: Path, seed: int) -> Lap:
            words = [*program, "neighbors", inputs.vectors(), f"w{seed}", *flags]
            cost = measure([Command(words, stdout=(out := folder / "found.json"))])
            return Lap(cost, answer=[row["word"] for row in json.loads(out.read_text())])

        return lap

    ours = [sys.executable, "-m", f"{__package__}.reading"]
    theirs = [*GENSIM, "read"]
    for name, corpus, more in (
        ("a corpus", inputs.english, "compare"),
        ("raw text", inputs.raw, ""),
    ):
        sides = {OURS: read(ours, corpus, more), "gensim": read(theirs, corpus)}
        yield Race(f"Reading {name}", sides)
    sides = {OURS: query(JAXEMB, "--json"), "gensim": query(GENSIM)}
    yield Race(f"Querying a text file of {VECTOR_ROWS:,} x {VECTOR_DIM}", sides)


def read_corpus(corpus: str, compare: str = "") -> Outcome:
    """All that `train` does before it needs JAX. Raw text gives other words than gensim's."""
    with tempfile.TemporaryDirectory() as folder:
        start, source = time.perf_counter(), open_source(corpus, Decoding())
        found = build_corpus(source, Path(folder, "ids"), WITH_TERMS, min_count=5)
        seconds = time.perf_counter() - start
    return Outcome(seconds, sorted(found.vocabulary.words)[::100] if compare else None)


if __name__ == "__main__":
    print(json.dumps(read_corpus(*sys.argv[1:])))
