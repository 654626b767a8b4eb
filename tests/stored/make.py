"""Stores tiny runs in the current format: `python -m tests.stored.make`, once for each format.

The runs of a released format are never made again, since users have such runs.
"""

import json
from pathlib import Path
from unittest import mock

import jaxemb
from jaxemb.runs import checkpoints
from jaxemb.runs.directory import FORMAT, Run

HERE = Path(__file__).parent
LINES = [
    "the cat sat on the mat",
    "a dog ran to the cat",
    "the dog sat on a log",
    "猫 在 the mat 上",
] * 12
LABELLED = [(line, "pet" if "cat" in line else "other") for line in LINES[:16]]
TEXTS = ["the cat ran", "a 猫 sat on logs"]

_SHARED = {"steps": 20, "dim": 8, "min_count": 1, "devices": 1, "tensorboard": False}
_TRANSFORMER = {"layers": 1, "heads": 2, "context": 8, "hidden": 8, "batch_size": 4}
SETTINGS = {
    "word2vec": {"subwords": True, "sample": 0, "batch_size": 64},
    "glove": {"window": 2},
    "nnlm": {"hidden": 4, "window": 2},
    "elmo": {"cells": 4, "layers": 1, "filters": "2:4", "char_dim": 2, "word_length": 6}
    | {"context": 4, "batch_size": 4},
    "gpt": _TRANSFORMER | {"max_vocab": 270},
    "bert": _TRANSFORMER | {"max_vocab": 64},
}
STOPPED = ("word2vec", "glove", "nnlm", "bert", "tuned-word2vec")


def train(model, out, **more):
    return jaxemb.train(model, iter(LINES), out=out, **_SHARED | SETTINGS[model] | more)


def answers(model):
    found = {"words": model.words, "embedded": model.embed(TEXTS).tolist()}
    if "task" in model.info():
        found["predicted"] = model.predict(TEXTS)
    return found


def tune(source, out, **more):
    lesson = {"task": "classify", "train": LABELLED, "dev": LABELLED, "steps": 4, "devices": 1}
    more |= {"encoder_dim": 2} if source.name == "word2vec" else {}
    return jaxemb.finetune(jaxemb.load(source), out=out, tensorboard=False, **lesson | more)


def start_or_carry_on(name, folder, out):
    """The run of this name among STOPPED, with a checkpoint half way."""
    if name in SETTINGS:
        return train(name, out, checkpoint_every=10)
    return tune(folder / name.removeprefix("tuned-"), out, checkpoint_every=2, valid_every=4)


def _stop_half_way(name, folder):
    def save(*arguments, save=checkpoints.Writer.save):
        save(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(checkpoints.Writer, "save", save):
        try:
            start_or_carry_on(name, folder, folder / f"stopped-{name}")
        except KeyboardInterrupt:
            return


def main():
    (folder := HERE / f"format-{FORMAT}").mkdir()
    expected = {model: answers(train(model, folder / model)) for model in SETTINGS}
    for source in ("bert", "word2vec"):
        out = folder / f"tuned-{source}"
        expected[out.name] = answers(tune(folder / source, out, valid_every=4))
    for run in map(Run, folder.iterdir()):
        best = run.result()["summary"].get("best_step") or run.saved_steps()[0]
        for step in {*run.saved_steps()} - {best}:  # Only the checkpoint that answers is kept.
            run.remove_checkpoint(str(step))
    for name in STOPPED:
        _stop_half_way(name, folder)
    for lock in folder.glob("*/.lock"):
        lock.unlink()
    for note in folder.rglob("commit_success.txt"):  # Orbax writes this machine's path in it.
        note.write_text("")
    (folder / "expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    main()
