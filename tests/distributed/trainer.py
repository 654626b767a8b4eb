"""What `test_hosts.py` runs in two processes, and then in one: every model, and fine-tuning."""

import dataclasses
import json
import sys
from pathlib import Path

import jaxemb
from jaxemb import models
from jaxemb.data.corpus import Corpus, LocalIds
from jaxemb.distributed import hosts
from jaxemb.models.glove.counts import Counts
from tests.helpers import topic_lines

LINES = topic_lines(600, words_per_topic=25)
SETTINGS = {"steps": 12, "batch_size": 128, "devices": 4, "negative": 20, "local_steps": 3}
NETWORK = {"batch_size": 16, "context": 12, "layers": 1, "dim": 16, "dropout": 0.1}
OWN = {"gpt": {"split_state": True, "valid": LINES[:40]}}
OWN["glove"] = {"valid": LINES[:40]}
OWN["elmo"] = {"word_length": 8, "filters": "4:32", "highways": 0}
OWN["elmo"]["valid"] = [line.replace("0", "x").replace("1", "yy") for line in LINES[:40]]


def train(name, folder):
    has = {field.name for field in dataclasses.fields(models.config_type(name))}
    wanted = SETTINGS | (NETWORK if "context" in has else {}) | OWN.get(name, {})
    settings = {key: value for key, value in wanted.items() if key in has}
    # Only the first process has the text.
    corpus = iter(LINES) if hosts.is_first() else folder / "not there.txt"
    corpus = folder.with_name("prepared") if name == "elmo" else corpus
    return jaxemb.train(name, corpus, out=folder / name, preset="tiny", **settings)


def finetune(folder):
    examples = [(line[:30], line[:3]) for line in LINES[:90]]
    files = {"train": examples, "dev": examples[:11], "out": folder / "tuned"}
    settings = {"steps": 6, "valid_every": 3, "batch_size": 10, "devices": 4}
    return jaxemb.finetune(folder / "bert", task="classify", **files, **settings)


def counting_reads(work):
    """The model, and how many ids or segments of its corpus were read for it."""
    read, readers = [], [(Corpus, "take"), (LocalIds, "spans"), (Counts, "take")]
    originals = [getattr(*reader) for reader in readers]
    for reader, original in zip(readers, originals, strict=True):

        def counted(file, *arguments, original=original):
            found = original(file, *arguments)
            read.append(found.size * (file.path.name != "valid.bin"))
            return found

        setattr(*reader, counted)
    try:
        return work(), sum(read)
    finally:
        for reader, original in zip(readers, originals, strict=True):
            setattr(*reader, original)


if __name__ == "__main__":
    folder, report = Path(sys.argv[1]), {}
    hosts.connect(4)
    for name in models.names():
        model, read = counting_reads(lambda name=name: train(name, folder))
        report[name] = {"read": read, "summary": model.summary, "sum": float(model.vectors.sum())}
    tuned = finetune(folder)
    if not hosts.is_first():  # One process may go on alone.
        report["predicted"] = jaxemb.load(folder / "tuned").predict(["cat1 cat2"])
    report["tuned"] = {"summary": tuned.summary}
    (folder / f"report{hosts.index()}.json").write_text(json.dumps(report))
