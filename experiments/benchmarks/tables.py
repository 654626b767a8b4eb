"""word2vec against gensim and pWord2Vec, and GloVe against Stanford's, from text to vectors."""

import functools
import json
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.processes import Command, cores, flags, measure
from experiments.benchmarks.racing import JAXEMB, OURS, Lap, Race, Side
from experiments.benchmarks.stanford import stanford_commands

Settings = dict[str, Any]
# Given where the vectors must go and the settings, the commands that make them from the text.
Tool = Callable[[Path, Settings], list[Command]]

GENSIM = (sys.executable, Path(__file__).with_name("gensim_side.py"))
ENGLISH = {
    "analogy": ("--analogy", "en/questions-words.txt.gz"),
    "WordSim": ("--similarity", "en/wordsim353.tsv"),
    "SimLex": ("--similarity", "en/simlex999.txt"),
}
CHINESE = {name: ("--similarity", f"zh/{name}.txt") for name in ("wordsim-240", "wordsim-297")}

VARIANTS: dict[str, Settings] = {
    "Skip-gram": {"mode": "skipgram"},
    "CBOW": {"mode": "cbow"},
    "Skip-gram with subwords": {"mode": "skipgram", "subwords": True},
    "Skip-gram, hierarchical": {"mode": "skipgram", "hierarchical_softmax": True},
    "CBOW, hierarchical": {"mode": "cbow", "hierarchical_softmax": True},
}
_CENTRE = """
import sys, jaxemb
model = jaxemb.load(sys.argv[1])
centred = jaxemb.Model.from_vectors(model.words, model.vectors - model.vectors.mean(axis=0))
centred.export(sys.argv[2], overwrite=True)
"""
# The shorter runs that lie on a curve of quality against time, with the race that ends it.
SHORTER = {"Skip-gram": (1, 2), "GloVe": (2, 5)}


def races(inputs: Inputs) -> Iterator[Race]:
    english = _settings("word2vec-wikipedia.toml")
    for millions, size in ((None, ""), (6, ", 6M tokens"), (2, ", 2M tokens")):
        for name, variant in VARIANTS.items():
            yield _word2vec(name + size, inputs, english | variant, millions)
        if inputs.stanford:
            yield _glove("GloVe" + size, inputs, {}, millions)
    for name in list(VARIANTS)[:3] if inputs.peoples_daily else ():
        settings = _settings("word2vec-peoples-daily.toml") | VARIANTS[name]
        yield _word2vec(f"{name}, Chinese", inputs, settings, chinese=True)


def shorter_races(inputs: Inputs) -> Iterator[Race]:
    settings = _settings("word2vec-wikipedia.toml") | VARIANTS["Skip-gram"]
    for epochs in SHORTER["Skip-gram"]:
        race = _word2vec(shorter_name("Skip-gram", epochs), inputs, settings | {"epochs": epochs})
        yield race._replace(most_rounds=1)
    for epochs in SHORTER["GloVe"] if inputs.stanford else ():
        race = _glove(shorter_name("GloVe", epochs), inputs, {"epochs": epochs})
        yield race._replace(most_rounds=1)


def shorter_name(name: str, epochs: int) -> str:
    return f"Curve of {name}, epochs: {epochs}"


def _settings(name: str) -> Settings:
    return tomllib.loads((Path(__file__).parents[1] / name).read_text())


def _word2vec(
    name: str,
    inputs: Inputs,
    settings: Settings,
    millions: int | None = None,
    *,
    chinese: bool = False,
) -> Race:
    def corpus(side: int) -> Path:
        return inputs.chinese[side] if chinese else inputs.english(millions)

    tools: dict[str, Tool] = {
        OURS: lambda out, chosen: _ours("word2vec", corpus(0), out, chosen, "word2vec-binary"),
        "gensim": lambda out, chosen: [
            Command([*GENSIM, "train", corpus(1), out, json.dumps(chosen)])
        ],
    }
    if chinese and settings.get("subwords"):  # Our default lengths for Chinese, not gensim's.
        settings |= {"min_ngram": 1, "max_ngram": 4}
    is_plain = not (settings.get("subwords") or settings.get("hierarchical_softmax"))
    if (program := inputs.pword2vec) and is_plain and settings["mode"] == "skipgram":
        tools["pWord2Vec"] = lambda out, chosen: [_pword2vec(program, corpus(1), out, chosen)]
    return _race(name, inputs, tools, settings, CHINESE if chinese else ENGLISH)


def _pword2vec(program: Path, corpus: Path, out: Path, settings: Settings) -> Command:
    """It takes no seed. Its authors advise a batch of a whole window."""
    own = {"size": "dim", "alpha": "learning_rate", "iter": "epochs", "min-count": "min_count"}
    own |= {name: name for name in ("window", "negative", "sample")}
    options = {flag: settings[name] for flag, name in own.items()}
    options |= {"threads": cores(), "batch-size": 2 * settings["window"] + 1, "binary": 1}
    return Command([program, *flags(options | {"train": corpus, "output": out, "debug": 0})])


def _glove(name: str, inputs: Inputs, changes: Settings, millions: int | None = None) -> Race:
    programs, corpus = inputs.stanford, functools.partial(inputs.english, millions)
    assert programs
    tools: dict[str, Tool] = {
        OURS: lambda out, chosen: _ours("glove", corpus(), out, chosen, "glove"),
        "Stanford": lambda out, chosen: stanford_commands(programs, corpus(), out, chosen),
    }
    return _race(
        name, inputs, tools, _settings("glove-wikipedia.toml") | changes, ENGLISH, centres=True
    )


def _ours(model: str, corpus: Path, out: Path, settings: Settings, format: str) -> list[Command]:
    config, run = out.with_suffix(".toml"), out.with_suffix(".run")
    config.write_text("".join(f"{k} = {json.dumps(value)}\n" for k, value in settings.items()))
    return [
        Command([*JAXEMB, "train", model, corpus, "--out", run, "--config", config, "--quiet"]),
        Command([*JAXEMB, "export", run, out, "--format", format]),
    ]


def _race(
    name: str,
    inputs: Inputs,
    tools: Mapping[str, Tool],
    settings: Settings,
    exams: Mapping[str, tuple[str, str]],
    *,
    centres: bool = False,
) -> Race:
    """With `centres`, the vectors are scored less their mean too, which cosines depend on."""

    def side(who: str) -> Side:
        def lap(folder: Path, seed: int) -> Lap:
            out = folder / f"{who}.txt"  # Whatever its format, which is found by content.
            cost = measure(tools[who](out, settings | {"seed": seed}))
            found = scores(out, exams, inputs.data / "eval")
            if centres:
                centred = out.with_suffix(".npz")
                subprocess.run([sys.executable, "-c", _CENTRE, out, centred], check=True)
                again = scores(centred, exams, inputs.data / "eval")
                found |= {f"{exam}, centred": score for exam, score in again.items()}
            return Lap(cost, scores=found)

        return lap

    return Race(name, {who: side(who) for who in tools})


def scores(vectors: Path, exams: Mapping[str, tuple[str, str]], folder: Path) -> dict[str, float]:
    """In a process of its own, since a child's peak memory is never less than its parent's."""
    files = [f"{flag}={folder / file}" for flag, file in exams.values()]
    rows = json.loads(subprocess.check_output([*JAXEMB, "evaluate", vectors, *files, "--json"]))
    found = {Path(row["file"]).name: row["score"] for row in rows}
    return {exam: found[Path(file).name] for exam, (_, file) in exams.items()}
