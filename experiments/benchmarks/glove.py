"""Races jaxemb against Stanford's four GloVe programs, from a text file to a text file of vectors.

The two take turns, with a new seed for each round. Run nothing else meanwhile.
"""

import importlib.metadata
import os
import tempfile
from pathlib import Path
from typing import Any

from experiments.benchmarks import corpora, racing
from experiments.benchmarks.processes import Command

PROGRAMS = ("vocab_count", "cooccur", "shuffle", "glove")

# As in Stanford's demo.sh.
_EPOCHS = 15
_GIGABYTES = 4.0


def stanford_tool(programs: Path, corpus: Path) -> racing.Tool:
    def commands(out: Path, settings: dict[str, Any]) -> list[Command]:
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
                "iter": _EPOCHS,
                "threads": _cores(),
                "binary": 0,
                "seed": seed,
            },
        }
        pipes = [(corpus, vocabulary), (corpus, counts), (counts, shuffled), (None, None)]
        return [
            Command([programs / name, "-verbose", 0, *_flags(options[name])], *pipe)
            for name, pipe in zip(PROGRAMS, pipes, strict=True)
        ]

    return commands


def _flags(options: dict[str, Any]) -> list[object]:
    return [word for name, value in options.items() for word in (f"-{name}", value)]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def main() -> None:
    parser = racing.new_parser(__doc__, "raw English text")
    parser.add_argument(
        "--stanford",
        type=Path,
        metavar="FOLDER",
        help=f"where the programs {', '.join(PROGRAMS)} are; without it jaxemb runs alone",
    )
    args = parser.parse_args()
    racing.check_inputs(parser, args, racing.ENGLISH)
    for name in PROGRAMS if args.stanford else ():
        if not os.access(args.stanford / name, os.X_OK):
            parser.error(f"{args.stanford} has no program {name}")
    with tempfile.TemporaryDirectory() as scratch:
        corpus, _ = corpora.english(args.corpus, Path(scratch))
        tools = {"jaxemb": racing.jaxemb_tool("glove", corpus, "glove")}
        if args.stanford:
            tools["Stanford"] = stanford_tool(args.stanford.resolve(), corpus)
        settings = {"glove": racing.read_settings("glove-wikipedia.toml")}
        results = racing.race(tools, settings, racing.ENGLISH, args)
    print(f"jax {importlib.metadata.version('jax')}")
    print(racing.report(results, peer=list(tools)[-1]))


if __name__ == "__main__":
    main()
