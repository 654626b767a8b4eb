"""Vectors for texts and items, and a large index. Each command prints the rows of one table.

python -m experiments.benchmarks.search retriever DATA [--seeds 3]
python -m experiments.benchmarks.search tables DATA SOURCE...
python -m experiments.benchmarks.search items DATA [--seeds 3]
python -m experiments.benchmarks.search million SCRATCH
"""

import argparse
import functools
import gzip
import itertools
import json
import re
import statistics
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxemb
from experiments.benchmarks.processes import Command, measure
from experiments.benchmarks.racing import JAXEMB
from jaxemb.finetuning.files.examples import Example, Wanted
from jaxemb.finetuning.files.reading import read_examples
from jaxemb.vectors.table import unit

# Documents, and each query with the numbers of those that answer it.
Judged = tuple[list[str], list[tuple[str, list[int]]]]

_SENTENCE_END = re.compile(r"(?<=[a-z)]{2})[.!?] (?=[A-Z])|[。！？](?=.)")
# Caselles-Dupré, Lesaint and Royo-Letelier (2018) found these best for the shop's sessions.
_ITEMS: Any = {"window": 3, "epochs": 140, "sample": 1e-3, "ns_exponent": 1, "min_count": 1}


def _answering_sentences(file: Path) -> Judged:
    """The first question on each paragraph must find the sentence that has its answer."""
    documents: list[str] = []
    queries = []
    for article in json.loads(gzip.decompress(file.read_bytes()))["data"]:
        for paragraph in article["paragraphs"]:
            text, asked = paragraph["context"], paragraph["qas"][0]
            ends = [*(end.end() for end in _SENTENCE_END.finditer(text)), len(text)]
            if (start := asked["answers"][0]["answer_start"]) >= 0:
                own = len(documents) + sum(end <= start for end in ends)
                queries.append((asked["question"], [own]))
            documents += (text[a:b] for a, b in itertools.pairwise([0, *ends]))
    return documents, queries


def _paraphrases(file: Path) -> Judged:
    """A first sentence must find the second, where they are rated 4 or more."""
    pairs = _examples(file, "similarity")
    numbers = {text: n for n, text in enumerate(dict.fromkeys(one.texts[1] for one in pairs))}
    close = (one.texts for one in pairs if one.target >= 4 and one.texts[0] not in numbers)
    return list(numbers), [(first, [numbers[second]]) for first, second in close]


def _same_intent(folder: Path) -> Judged:
    known, asked = (_examples(folder / name, "classify") for name in ("train.csv.gz", "test.csv"))
    labels = np.array([one.target for one in known[::3]])
    queries = [(one.texts[0], np.flatnonzero(labels == one.target).tolist()) for one in asked[::5]]
    return [one.texts[0] for one in known[::3]], queries


def _examples(file: Path, task: str) -> list[Example]:
    return read_examples(file, Wanted(task)).items


def _collections(data: Path, scratch: Path) -> Iterator[Path]:
    yield from (data / "retrieval" / name for name in ("scifact", "csl"))
    made = {
        "New Wikipedia": _answering_sentences(data / "tasks/qa/new_wiki_v1.0.json.gz"),
        "Banking77": _same_intent(data / "tasks/banking77"),
        "STS-B": _paraphrases(data / "tasks/stsb/stsb-en-train.csv.gz"),
        "CMRC": _answering_sentences(data / "tasks/qa/cmrc2018_dev.json.gz"),
        "Chinese STS-B": _paraphrases(data / "tasks/stsb-zh/sts-b-train.txt.gz"),
    }
    for name, (documents, queries) in made.items():
        (scratch / name / "qrels").mkdir(parents=True)
        for stem, texts in (("corpus", documents), ("queries", [text for text, _ in queries])):
            lines = (json.dumps({"_id": f"{stem}{n}", "text": x}) for n, x in enumerate(texts))
            (scratch / name / f"{stem}.jsonl").write_text("\n".join(lines))
        rows = (f"queries{n}\tcorpus{one}\t1" for n, (_, own) in enumerate(queries) for one in own)
        (scratch / name / "qrels/test.tsv").write_text("\n".join(rows))
        yield scratch / name


def retriever(data: Path, seeds: int) -> None:
    """nDCG@10 of BM25, and for each seed of the vectors and the hybrid. Then the median seconds."""
    with tempfile.TemporaryDirectory() as scratch:
        for folder in _collections(data, Path(scratch)):
            run, seconds, scores = Path(scratch, "run"), [], dict[str, list[str]]()
            for seed in range(seeds):
                flags = ["--out", run, "--overwrite", "--quiet", "--seed", seed]
                words = [*JAXEMB, "train", "retriever", *folder.glob("corpus.*"), *flags]
                seconds.append(measure([Command(words, stdout=Path(scratch, "out"))]).seconds)
                for mode in ("bm25", "dense", "hybrid")[bool(seed) :]:
                    row = jaxemb.load(run).evaluate(retrieval=folder, mode=mode)[0]
                    scores.setdefault(mode, []).append(f"{row['score']:.4f}")
            cells = [*map(", ".join, scores.values()), f"{statistics.median(seconds):.0f}"]
            print(folder.name, *cells, sep=" | ", flush=True)


def tables(data: Path, sources: list[str]) -> None:
    """STS-B's test file, then Banking77's by logistic regression (C = 1, 30) and by a neighbour."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import KNeighborsClassifier

    folder = data / "tasks/banking77"
    splits = [_examples(folder / name, "classify") for name in ("train.csv.gz", "test.csv")]
    for source in sources:
        model = jaxemb.load(source)
        scores = [model.evaluate(sts=data / "tasks/stsb/stsb-en-test.csv")[0]["score"]]
        train, test = (
            (unit(model.embed([one.texts[0] for one in own])), [one.target for one in own])
            for own in splits
        )
        probes = [
            *(LogisticRegression(C=c, max_iter=500) for c in (1, 30)),
            KNeighborsClassifier(1),
        ]
        scores += (probe.fit(*train).score(*test) for probe in probes)
        print(source, *(f"{score:.4f}" for score in scores), sep=" | ", flush=True)


def items(data: Path, seeds: int) -> None:
    """How often a session's last item is among the ten nearest to the one before it."""
    import gensim

    with gzip.open(data / "items/ecommerce-sessions.jsonl.gz") as file:
        sessions = [list(map(str, own)) for own in map(json.loads, file) if len(own) > 2]
    seen = [own[:-1] for own in sessions]

    def ours(seed: int) -> tuple[list[str], np.ndarray]:
        model = jaxemb.train("word2vec", seen, seed=seed, progress=False, **_ITEMS)
        return model.words, model.vectors

    def theirs(seed: int) -> tuple[list[str], np.ndarray]:
        table = gensim.models.Word2Vec(seen, sg=1, seed=seed, workers=2, **_ITEMS).wv
        return table.index_to_key, table.vectors

    for seed, side in itertools.product(range(seeds), (ours, theirs)):
        start, (words, vectors) = time.perf_counter(), side(seed)
        seconds, rows = time.perf_counter() - start, {word: n for n, word in enumerate(words)}
        np.fill_diagonal(cosines := unit(vectors) @ unit(vectors).T, -np.inf)
        nearest = np.argsort(-cosines, axis=1)[:, :10]
        hits = [rows.get(own[-1], -1) in nearest[rows[own[-2]]] for own in sessions]
        print(
            side.__name__, seed, f"{np.mean(hits):.4f}", f"{seconds:.0f} s", sep=" | ", flush=True
        )


def million(scratch: Path) -> None:
    """Indexes documents of 20 made-up words with Zipf's frequencies, and times queries of 8."""
    rng, words = np.random.default_rng(0), np.array([f"w{n}" for n in range(50_000)], object)
    shares = 1 / np.arange(1, len(words) + 1)

    def texts(count: int, length: int) -> list[str]:
        return list(map(" ".join, rng.choice(words, (count, length), p=shares / shares.sum())))

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        table, corpus, out = (Path(folder, name) for name in ("table.npz", "corpus.txt", "index"))
        vectors = rng.normal(size=(len(words), 256)) + rng.normal(size=256) / 2
        jaxemb.Model.from_vectors(words.tolist(), vectors).export(table)
        with corpus.open("w") as file:
            file.writelines(f"{text}\n" for _ in range(100) for text in texts(10_000, 20))
        cost = measure([Command([*JAXEMB, "index", table, corpus, "--out", out, "--quiet"])])
        print(f"index | {cost.seconds:.0f} s | {cost.peak_bytes / 1e6:.0f} MB")
        index, queries = jaxemb.load_index(out), texts(100, 8)
        for mode in ("hybrid", "hybrid", "dense", "bm25"):  # The first pass maps the files in.
            search = functools.partial(index.search, mode=mode)
            times = [timeit.timeit(functools.partial(search, x), number=1) for x in queries]
            print(mode, *(f"{1e3 * x:.0f} ms" for x in np.quantile(times, [0.5, 0.95])), sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("retriever", "tables", "items", "million"))
    parser.add_argument("data", type=Path)
    parser.add_argument("sources", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    if given.what == "tables":
        tables(given.data, given.sources)
    elif given.what == "million":
        million(given.data)
    else:
        {"retriever": retriever, "items": items}[given.what](given.data, given.seeds)


if __name__ == "__main__":
    main()
