"""The peer: gensim's word2vec or FastText in its fastest mode, `corpus_file`, on every core.

Usage: gensim_word2vec.py CORPUS OUT SETTINGS, where SETTINGS is JSON with jaxemb's names.
"""

import json
import os
import sys

from gensim.models import FastText, Word2Vec


def main(corpus: str, out: str, settings_json: str) -> None:
    settings = json.loads(settings_json)
    hierarchical = settings["hierarchical_softmax"]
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
    )
    model.wv.save_word2vec_format(out, binary=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
