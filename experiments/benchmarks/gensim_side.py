"""The peer: gensim in its fastest mode, `corpus_file`, on every core. It imports none of ours.

Usage: gensim_side.py FUNCTION ARGUMENT...
"""

import json
import os
import sys
import time
from collections.abc import Callable

from gensim.models import FastText, KeyedVectors, Word2Vec


def train(corpus: str, out: str, settings_json: str) -> None:
    """The settings have jaxemb's names."""
    settings = json.loads(settings_json)
    hierarchical = settings.get("hierarchical_softmax", False)
    model = (FastText if settings.get("subwords") else Word2Vec)(
        corpus_file=corpus,
        workers=len(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else os.cpu_count(),
        sg=int(settings["mode"] == "skipgram"),
        hs=int(hierarchical),
        negative=0 if hierarchical else settings["negative"],
        vector_size=settings["dim"],
        window=settings["window"],
        sample=settings["sample"],
        alpha=settings["learning_rate"],
        epochs=settings["epochs"],
        min_count=settings["min_count"],
        seed=settings["seed"],
        **{
            f"{end}_n": settings[f"{end}_ngram"]
            for end in ("min", "max")
            if "min_ngram" in settings
        },
    )
    model.wv.save_word2vec_format(out, binary=True)


def read(corpus: str) -> None:
    """`build_vocab` without its last part, which makes the first weights."""
    model, start = Word2Vec(min_count=5), time.perf_counter()
    model.scan_vocab(corpus_file=corpus)
    model.prepare_vocab()
    print(json.dumps([time.perf_counter() - start, sorted(model.wv.index_to_key)[::100]]))


def neighbors(vectors: str, word: str) -> None:
    found = KeyedVectors.load_word2vec_format(vectors).most_similar(word)
    print(json.dumps([{"word": other} for other, _ in found]))


if __name__ == "__main__":
    functions: dict[str, Callable[..., None]] = {f.__name__: f for f in (train, read, neighbors)}
    functions[sys.argv[1]](*sys.argv[2:])
