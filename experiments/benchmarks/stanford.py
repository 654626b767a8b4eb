"""The peer of GloVe: Stanford's four programs, from a text file to a text file of vectors."""

from pathlib import Path
from typing import Any

from experiments.benchmarks.processes import Command, cores, flags

PROGRAMS = ("vocab_count", "cooccur", "shuffle", "glove")

# As in Stanford's demo.sh.
_EPOCHS = 15
_GIGABYTES = 4.0


def stanford_commands(
    programs: Path, corpus: Path, out: Path, settings: dict[str, Any]
) -> list[Command]:
    vocabulary, counts, shuffled = (out.with_name(n) for n in ("vocab", "counts", "shuffled"))
    seed = settings["seed"] + 1  # Their seed 0 means the time of day.
    options: dict[str, dict[str, Any]] = {
        "vocab_count": {"min-count": settings["min_count"]},
        "cooccur": {
            "vocab-file": vocabulary,
            "window-size": settings["window"],
            "memory": _GIGABYTES,
            "overflow-file": out.with_name("overflow"),
        },
        "shuffle": {"memory": _GIGABYTES, "temp-file": out.with_name("part"), "seed": seed},
        "glove": {
            "input-file": shuffled,
            "vocab-file": vocabulary,
            "save-file": out.with_suffix(""),  # It adds .txt.
            "vector-size": settings["dim"],
            "x-max": settings["x_max"],
            "iter": settings.get("epochs", _EPOCHS),
            "threads": cores(),
            "binary": 0,
            "seed": seed,
        },
    }
    pipes = [(corpus, vocabulary), (corpus, counts), (counts, shuffled), (None, None)]
    return [
        Command([programs / name, "-verbose", 0, *flags(options[name])], *pipe)
        for name, pipe in zip(PROGRAMS, pipes, strict=True)
    ]
