"""Default fine-tuning beside the best of some linear models on the same frozen vectors.

    python -m experiments.benchmarks.linear DATA SOURCE TASK [--per-class 10] [--most-dev 1000]

The linear models are scikit-learn's logistic regressions, on `embed`'s vectors as they are and
standardised. For several labels to a text they are one against the rest, on TF-IDF too.
"""

import argparse
import collections
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler

import jaxemb
from jaxemb.finetuning.files.examples import Wanted
from jaxemb.finetuning.files.reading import read_examples

Pairs = list[tuple[str, Any]]

TASKS = {
    "banking77": ("classify", "train.csv.gz", "test.csv"),
    "sst2": ("classify", "train.tsv.gz", "dev.tsv"),
    "chnsenticorp": ("classify", "train.tsv.gz", "dev.tsv.gz"),
    "nlupp-banking": ("multilabel", "train.jsonl", "dev.jsonl"),
}


def shuffled(file: Path, task: str) -> Pairs:
    pairs = [(one.texts[0], one.target) for one in read_examples(file, Wanted(task)).items]
    return random.Random(0).sample(pairs, len(pairs))


def of_each_class(pairs: Pairs, most: int) -> Pairs:
    by_class = collections.defaultdict(list)
    for pair in pairs:
        by_class[pair[1]].append(pair)
    return [pair for own in by_class.values() for pair in own[:most]]


def linear_scores(model: jaxemb.Model, train: Pairs, dev: Pairs) -> Iterator[tuple[str, float]]:
    """Accuracy, which is micro F1 where each text has one label."""
    (texts, labels), (dev_texts, truth) = zip(*train, strict=True), zip(*dev, strict=True)
    vectors = model.embed(list(texts)), model.embed(list(dev_texts))
    scaler = StandardScaler().fit(vectors[0])
    trials: list[Any] = [("frozen", vectors, (1, 10, 100))]
    trials += [("frozen", tuple(map(scaler.transform, vectors)), (0.01, 0.1, 1))]
    if has_several := isinstance(labels[0], tuple):
        marks, words = MultiLabelBinarizer().fit(labels + truth), TfidfVectorizer().fit(texts)
        labels, truth = marks.transform(labels), marks.transform(truth)
        trials += [("TF-IDF", tuple(map(words.transform, (texts, dev_texts))), (1, 10, 100, 1000))]
    for name, (seen, unseen), inverse_penalties in trials:
        for inverse in inverse_penalties:
            linear = LogisticRegression(C=inverse, max_iter=500)
            fitted = (OneVsRestClassifier(linear) if has_several else linear).fit(seen, labels)
            yield name, f1_score(truth, fitted.predict(unseen), average="micro")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("source")
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--per-class", type=int)
    parser.add_argument("--most-dev", type=int)
    given = parser.parse_args()
    task, *files = TASKS[given.task]
    train, dev = (shuffled(given.data / "tasks" / given.task / file, task) for file in files)
    train = of_each_class(train, given.per_class) if given.per_class else train
    dev, model = dev[: given.most_dev], jaxemb.load(given.source)
    start = time.perf_counter()
    tuned = jaxemb.finetune(given.source, task=task, train=train, dev=dev, progress=False)
    scores = (f"{row['metric']} {row['score']:.3f}" for row in (tuned.summary or {})["dev"])
    print(f"Tuned in {time.perf_counter() - start:.0f} s:", ", ".join(scores), flush=True)
    best = dict(sorted(linear_scores(model, train, dev)))
    print("Linear:", ", ".join(f"{name} {score:.3f}" for name, score in best.items()))


if __name__ == "__main__":
    main()
