"""Whether --valid, which needs no labels, ranks runs as a collection's judgements do.

    python -m experiments.benchmarks.held_out DATA/retrieval/scifact --out runs/held-out

It holds out a fifth of the documents, and trains on the rest. Finished runs are kept.
"""

import argparse
import random
import re
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import kendalltau, spearmanr

import jaxemb
from jaxemb.data.documents import read_documents
from jaxemb.io.reading import Decoding

RUNS: list[tuple[str, dict[str, Any]]] = [
    ("word2vec", {}),
    ("word2vec", {"epochs": 1}),
    ("word2vec", {"epochs": 5}),
    ("word2vec", {"epochs": 5, "window": 2}),
    ("word2vec", {"epochs": 5, "window": 15}),
    ("word2vec", {"epochs": 5, "subwords": True}),
    ("word2vec", {"epochs": 10, "dim": 25}),
    ("word2vec", {"epochs": 10, "dim": 300}),
    ("word2vec", {"epochs": 10, "min_count": 50}),
    ("word2vec", {"epochs": 5, "mode": "cbow"}),
    ("word2vec", {"epochs": 20, "mode": "cbow", "window": 15}),
    ("glove", {}),
    ("glove", {"epochs": 10, "window": 3, "dim": 50}),
    ("glove", {"epochs": 5, "dim": 200}),
    ("retriever", {"epochs": 5, "dim": 32}),
    ("retriever", {"epochs": 10, "dim": 256}),
]


def validation_sets(documents: list[str]) -> dict[str, list[str]]:
    """The same text in the forms that users have it in."""
    sentences = [one for text in documents for one in re.split(r"(?<=[.?!])\s+", text)]
    return {
        "documents": documents,
        "100 documents": documents[:100],
        "sentences": sentences,
        "shuffled sentences": random.Random(0).sample(sentences, len(sentences)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a collection in BEIR's layout, with train and test splits")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()

    texts = [f"{one.text}\n" for one in read_documents(given.folder, Decoding())]
    random.Random(0).shuffle(texts)
    held_out, training = texts[: len(texts) // 5], texts[len(texts) // 5 :]
    sets = validation_sets(held_out)
    print(f"| Run | nDCG@10, train | nDCG@10, test | {' | '.join(sets)} |")
    print("|---" * (3 + len(sets)) + "|")
    table = []
    for kind, settings in RUNS:
        name = " ".join([kind, *(f"{key}={value}" for key, value in settings.items())])
        model = jaxemb.train(kind, training, out=given.out / name, progress=False, **settings)
        rows = [model.evaluate(retrieval=f"{given.folder}:{one}")[0] for one in ("train", "test")]
        rows += [model.evaluate(valid=lines)[0] for lines in sets.values()]
        table.append([row["score"] for row in rows])
        print(f"| {name} | {' | '.join(f'{score:.3f}' for score in table[-1])} |", flush=True)

    train, test, *others = np.array(table).T
    print("\n| Against nDCG@10 on the test queries | Spearman | Kendall |\n|---|---|---|")
    for name, scores in zip(["nDCG@10, train", *sets], [train, *others], strict=True):
        print(f"| {name} | {spearmanr(scores, test)[0]:.3f} | {kendalltau(scores, test)[0]:.3f} |")


if __name__ == "__main__":
    main()
