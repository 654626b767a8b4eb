"""Races jaxemb against gensim from a text file to a vector file, timing whole processes.

The two take turns, with a new seed for each round. Run nothing else meanwhile.
"""

import importlib.metadata
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from experiments.benchmarks import corpora, racing
from experiments.benchmarks.processes import Command

VARIANTS = {
    "skipgram": {"mode": "skipgram", "hierarchical_softmax": False},
    "cbow": {"mode": "cbow", "hierarchical_softmax": False},
    "skipgram-hs": {"mode": "skipgram", "hierarchical_softmax": True},
    "cbow-hs": {"mode": "cbow", "hierarchical_softmax": True},
    "skipgram-subwords": {"mode": "skipgram", "hierarchical_softmax": False, "subwords": True},
}


class Language(NamedTuple):
    prepare: Callable[[Path, Path], tuple[Path, Path]]
    config: str
    exams: racing.Exams


LANGUAGES = {
    "en": Language(corpora.english, "word2vec-wikipedia.toml", racing.ENGLISH),
    "zh": Language(
        corpora.chinese,
        "word2vec-peoples-daily.toml",
        racing.Exams(("wordsim-240.txt", "wordsim-297.txt")),
    ),
}


def gensim_tool(corpus: Path) -> racing.Tool:
    script = Path(__file__).with_name("gensim_word2vec.py")
    return lambda out, settings: [
        Command([sys.executable, script, corpus, out, json.dumps(settings)])
    ]


def main() -> None:
    parser = racing.new_parser(__doc__, "raw English text, or Chinese as word/POS")
    parser.add_argument("--language", choices=LANGUAGES, default="en")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()
    language = LANGUAGES[args.language]
    racing.check_inputs(parser, args, language.exams)
    shared = racing.read_settings(language.config)
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = language.prepare(args.corpus, Path(scratch))
        tools = {
            "jaxemb": racing.jaxemb_tool("word2vec", ours, "word2vec-binary"),
            "gensim": gensim_tool(theirs),
        }
        variants = {name: shared | VARIANTS[name] for name in args.variants}
        results = racing.race(tools, variants, language.exams, args)
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "gensim")))
    print(racing.report(results, "gensim"))


if __name__ == "__main__":
    main()
