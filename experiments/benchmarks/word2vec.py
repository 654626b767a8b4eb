"""Races jaxemb against gensim from a text file to a vector file, timing whole processes.

The two take turns, with a new seed for each round. Run nothing else meanwhile.
"""

import argparse
import importlib.metadata
import json
import statistics
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks import corpora
from experiments.benchmarks.processes import measure

HERE = Path(__file__).parent
JAXEMB = (sys.executable, "-m", "jaxemb")

VARIANTS = {
    "skipgram": {"mode": "skipgram", "hierarchical_softmax": False},
    "cbow": {"mode": "cbow", "hierarchical_softmax": False},
    "skipgram-hs": {"mode": "skipgram", "hierarchical_softmax": True},
    "cbow-hs": {"mode": "cbow", "hierarchical_softmax": True},
}


class Language(NamedTuple):
    prepare: Callable[[Path, Path], tuple[Path, Path]]
    config: str
    similarity: tuple[str, ...]
    analogy: tuple[str, ...] = ()


LANGUAGES = {
    "en": Language(
        corpora.english,
        "word2vec-wikipedia.toml",
        similarity=("wordsim353.tsv", "simlex999.txt"),
        analogy=("questions-words.txt.gz",),
    ),
    "zh": Language(
        corpora.chinese, "word2vec-peoples-daily.toml", ("wordsim-240.txt", "wordsim-297.txt")
    ),
}


def run_jaxemb(corpus: Path, out: Path, settings: dict[str, Any]) -> list[list[object]]:
    config, run = out.with_suffix(".toml"), out.with_suffix(".run")
    config.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    return [
        [*JAXEMB, "train", "word2vec", corpus, "--out", run, "--config", config, "--quiet"],
        [*JAXEMB, "export", run, out, "--format", "word2vec-binary"],
    ]


def run_gensim(corpus: Path, out: Path, settings: dict[str, Any]) -> list[list[object]]:
    return [[sys.executable, HERE / "gensim_word2vec.py", corpus, out, json.dumps(settings)]]


def score(vectors: Path, language: Language, folder: Path) -> dict[str, float]:
    """In a process of its own, since a child's peak memory is never less than its parent's."""
    files = [f"--analogy={folder / name}" for name in language.analogy]
    files += [f"--similarity={folder / name}" for name in language.similarity]
    rows = json.loads(subprocess.check_output([*JAXEMB, "evaluate", vectors, *files, "--json"]))
    return {Path(row["file"]).name.partition(".")[0]: row["score"] for row in rows}


def race(args: argparse.Namespace, scratch: Path) -> list[dict[str, Any]]:
    language = LANGUAGES[args.language]
    shared = tomllib.loads((HERE.parent / language.config).read_text())
    ours, theirs = language.prepare(args.corpus, scratch)
    contestants = {"jaxemb": (run_jaxemb, ours), "gensim": (run_gensim, theirs)}
    results = []
    for variant in args.variants:
        for seed in range(args.rounds):
            for tool, (commands, corpus) in contestants.items():
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    out = Path(folder, "vectors.bin")
                    cost = measure(
                        commands(corpus, out, shared | VARIANTS[variant] | {"seed": seed})
                    )
                    scores = score(out, language, args.benchmarks)
                who = {"variant": variant, "tool": tool, "seed": seed}
                results.append(who | cost._asdict() | {"scores": scores})
                print(json.dumps(results[-1]), file=sys.stderr, flush=True)
    return results


def report(results: list[dict[str, Any]]) -> str:
    """A Markdown table: median times and ratios, with the ratio's range, and mean scores."""
    names = list(results[0]["scores"])
    table = [["Variant", "Tool", "Seconds", "Speed-up", "Peak MB", *names]]
    table.append(["---"] * len(table[0]))
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for result in results:
        groups.setdefault((result["variant"], result["tool"]), []).append(result)
    for (variant, tool), runs in groups.items():
        pairs = zip(runs, groups[variant, "gensim"], strict=True)
        ratios = [peer["seconds"] / run["seconds"] for run, peer in pairs]
        spread = f" ({min(ratios):.1f} to {max(ratios):.1f})" if len(ratios) > 1 else ""
        costs = [
            f"{statistics.median(run['seconds'] for run in runs):.0f}",
            f"{statistics.median(ratios):.1f}x{spread}" if tool != "gensim" else "",
            f"{max(run['peak_bytes'] for run in runs) / 1e6:.0f}",
        ]
        scores = [f"{statistics.mean(run['scores'][name] for run in runs):.3f}" for name in names]
        table.append([variant, tool, *costs, *scores])
    return "\n".join(f"| {' | '.join(row)} |" for row in table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="raw English text, or Chinese as word/POS")
    parser.add_argument("benchmarks", type=Path, help="the folder with the evaluation files")
    parser.add_argument("--language", choices=LANGUAGES, default="en")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    language = LANGUAGES[args.language]
    for path in (
        args.corpus,
        *(args.benchmarks / n for n in language.similarity + language.analogy),
    ):
        if not path.is_file():
            parser.error(f"{path} is missing")
    with tempfile.TemporaryDirectory() as scratch:
        results = race(args, Path(scratch))
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "gensim")))
    print(report(results))


if __name__ == "__main__":
    main()
