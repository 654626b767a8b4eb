"""Near-duplicates among real texts. Each command prints a row of one table for each SOURCE.

python -m experiments.benchmarks.duplicates million DATA SOURCE... [--texts N] [--threshold X]
python -m experiments.benchmarks.duplicates exact DATA SOURCE... [--texts N] [--threshold X]
python -m experiments.benchmarks.duplicates rated DATA SOURCE... [--threshold X]
python -m experiments.benchmarks.duplicates mining DATA hf:NAME... [--threshold X]
"""

import argparse
import json
import lzma
import random
import re
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

import jaxemb
from experiments.benchmarks.processes import Command, measure
from experiments.benchmarks.racing import JAXEMB
from jaxemb.finetuning.files.examples import Wanted
from jaxemb.finetuning.files.reading import read_examples

_CLAUSE = re.compile(r"(?:\S+ ){9,}?\S*(?:[.,;:!?)]\s|$)")  # Ten words or more.
_CHECKED_PAIRS = 10_000


def _edited(text: str, other: str, rng: random.Random) -> str:
    """With one to three words dropped, mistyped, or taken from another text."""
    words = text.split()
    for _ in range(rng.randint(1, 3)):
        word, new = words[at := rng.randrange(len(words))], rng.choice(other.split())
        words[at : at + 1] = rng.choice([[], [word + word[-1]], [new], [word, new]])
    return " ".join(words)


def _planted(data: Path, count: int) -> tuple[list[str], list[list[int]]]:
    """Clauses of Wikipedia, a tenth of them edited copies. Also where each pair stands."""
    with lzma.open(data / "corpora/enwiki-17m.txt.xz", "rt") as file:
        texts = [clause.strip() for line in file for clause in _CLAUSE.findall(line)]
    rng, real = random.Random(0), count - count // 10
    del texts[real:]
    assert len(texts) == real, "The corpus is too small."
    sources = rng.sample(range(real), count - real)
    texts += [_edited(texts[n], texts[n - 1], rng) for n in sources]
    places = np.argsort(order := np.random.default_rng(0).permutation(count))
    return [texts[n] for n in order], np.c_[places[sources], places[real:]].tolist()


def _leaders(groups: Iterable[list[str]], count: int) -> np.ndarray:
    leaders = np.arange(count)
    for ids in groups:
        leaders[list(map(int, ids))] = int(ids[0])
    return leaders


def _found(source: str, texts: list[str], threshold: float | None) -> np.ndarray:
    groups = jaxemb.duplicates(source, texts, threshold=threshold, progress=False)
    return _leaders((group.ids for group in groups), len(texts))


def _write_planted(data: Path, count: int, folder: Path) -> None:
    texts, pairs = _planted(data, count)
    (folder / "corpus.txt").write_text("".join(f"{text}\n" for text in texts), "utf-8")
    np.save(folder / "pairs.npy", pairs[:_CHECKED_PAIRS])


def million(given: argparse.Namespace, source: str) -> list[str]:
    """Seconds, memory, groups, the share of planted pairs that are duplicates, and their recall.

    Which pairs are duplicates is settled by an exact run on those pairs alone.
    """
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as pool:
        corpus, out = Path(scratch, "corpus.txt"), Path(scratch, "out")
        # In another process, since a child's peak memory starts from that of its parent.
        pool.submit(_write_planted, given.data, given.texts or 10**6, Path(scratch)).result()
        flags = ["--json", "--quiet", *["--threshold", given.threshold] * bool(given.threshold)]
        cost = measure([Command([*JAXEMB, "duplicates", source, corpus, *flags], stdout=out)])
        groups = [group["ids"] for group in json.loads(out.read_bytes())]
        texts, pairs = corpus.read_text("utf-8").split("\n"), np.load(Path(scratch, "pairs.npy"))
    exact = _found(source, [texts[n] for n in np.sort(pairs).ravel()], given.threshold)
    are_near, are_found = (
        np.equal(*leaders.reshape(-1, 2).T)
        for leaders in (exact, _leaders(groups, len(texts))[pairs])
    )
    costs = f"{cost.seconds:.0f} s", f"{cost.peak_bytes / 1e6:.0f} MB", f"{len(groups):,}"
    return [*costs, f"{are_near.mean():.3f}", f"{are_found[are_near].mean():.4f}"]


def exact(given: argparse.Namespace, source: str) -> list[str]:
    """How many texts an exact run removes, and the share of them that cells group the same way."""
    texts = _planted(given.data, given.texts or 100_000)[0]
    in_cells = _found(source, texts, given.threshold)
    with mock.patch("jaxemb.retrieval.duplicates._MOST_IN_A_CELL", len(texts)):
        leaders = _found(source, texts, given.threshold)
    removed = leaders != np.arange(len(texts))
    return [f"{removed.sum():,}", f"{(in_cells == leaders)[removed].mean():.4f}"]


def rated(given: argparse.Namespace, source: str) -> list[str]:
    """The share of STS-B's pairs that are grouped: those rated under 2, under 4, and the rest."""
    pairs = read_examples(
        given.data / "tasks/stsb/stsb-en-train.csv.gz", Wanted("similarity")
    ).items
    leaders = _found(source, [text for pair in pairs for text in pair.texts], given.threshold)
    bands = np.digitize([pair.target for pair in pairs], [2, 4])
    grouped = np.equal(*leaders.reshape(-1, 2).T)
    return [f"{grouped[bands == band].mean():.3f}" for band in range(3)]


def mining(given: argparse.Namespace, source: str) -> list[str]:
    """Against sentence-transformers' `paraphrase_mining`, on Banking77 and then on STS-B.

    The share of our pairs that it finds, the largest difference in a group's score, its pairs of
    which we keep both texts, the share of its texts that are in a group, and each side's seconds.
    """
    from sentence_transformers import SentenceTransformer, util

    files = {"banking77/test.csv": "classify", "stsb/stsb-en-test.csv": "similarity"}
    threshold, cells = given.threshold or 0.9, []
    for name, task in files.items():
        examples = read_examples(given.data / "tasks" / name, Wanted(task)).items
        texts, start = [text for one in examples for text in one.texts], time.perf_counter()
        groups = jaxemb.duplicates(source, texts, threshold=threshold, progress=False)
        middle, peer = time.perf_counter(), SentenceTransformer(source.removeprefix("hf:"))
        mined = util.paraphrase_mining(peer, texts)
        seconds = f"{middle - start:.0f} s / {time.perf_counter() - middle:.0f} s"
        theirs = {(min(a, b), max(a, b)): score for score, a, b in mined if score >= threshold}
        ours = [[(int(group.ids[0]), int(id_)) for id_ in group.ids[1:]] for group in groups]
        flat = [pair for own in ours for pair in own]
        lowest = [min(theirs.get(pair, 0) for pair in own) for own in ours]
        removed = {second for _, second in flat}
        cells += [
            f"{np.mean([pair in theirs for pair in flat]):.4f} of {len(flat):,}",
            f"{np.abs(np.subtract(lowest, [group.score for group in groups])).max():.1e}",
            f"{sum(not removed & {*pair} for pair in theirs)} of {len(theirs):,}",
            f"{np.isin(np.unique([*theirs]), flat).mean():.3f}",
            seconds,
        ]
    return cells


def main() -> None:
    tables = {table.__name__: table for table in (million, exact, rated, mining)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=tables)
    parser.add_argument("data", type=Path)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--texts", type=int)
    parser.add_argument("--threshold", type=float)
    given = parser.parse_args()
    for source in given.sources:
        print(source, *tables[given.what](given, source), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
