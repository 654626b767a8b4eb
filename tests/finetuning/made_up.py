"""Tasks in the words of `topic_lines`. Each needs all of its input, and none can be guessed."""

import numpy as np

from jaxemb.finetuning.files import reading, unlabelled
from jaxemb.finetuning.files.examples import Examples

# Settings under which training changes nothing.
STILL = {"steps": 1, "learning_rate": 1e-9, "devices": 1, "encoder_dim": 4}


def _text(rng, topic, fewest=2, most=5):
    return " ".join(f"{topic}{n}" for n in rng.integers(2, 6, rng.integers(fewest, most + 1)))


def _classify(rng):
    topic = str(rng.choice(["cat", "car", "tea"]))
    return _text(rng, topic), topic.upper()


def _multilabel(rng):
    topics = [topic for topic in ("cat", "car", "tea") if rng.random() < 0.5]
    return " ".join(_text(rng, topic, 1, 2) for topic in [*topics, "sky"]), topics


def _entail(rng):
    first, second = str(rng.choice(["cat", "car"])), str(rng.choice(["tea", "sky"]))
    label = {("cat", "tea"): "yes", ("car", "sky"): "no"}.get((first, second), "maybe")
    return _text(rng, first), _text(rng, second), label


def _similarity(rng):
    first, second = rng.integers(2, size=2)
    texts = _text(rng, ("cat", "car")[first]), _text(rng, ("tea", "sky")[second])
    return *texts, 10 + 2.0 * (first + second) + rng.normal(0, 0.1)


def _choice(rng):
    options = [_text(rng, "sky") for _ in range(rng.integers(2, 4))]
    options[right := rng.integers(len(options))] = _text(rng, "tea")
    return {"context": _text(rng, "cat"), "options": options, "label": "ABC"[right]}


def _tag(rng):
    parts = [(["cat0", "cat1"], ["B-CAT", "I-CAT"]), (["tea0"], ["B-TEA"]), (["sky2"], ["O"])]
    chosen = [parts[n] for n in rng.integers(3, size=rng.integers(2, 6))]
    return tuple([item for part in side for item in part] for side in zip(*chosen, strict=True))


def _qa(rng):
    context = f"{_text(rng, 'sky', 0, 12)} Cat0  cat1 {_text(rng, 'tea', 0, 12)}"
    answer = {"text": "Cat0  cat1", "answer_start": context.index("Cat0")}
    return {"question": _text(rng, "car", 1, 2), "context": context, "answers": [answer]}


MAKERS = {
    f.__name__[1:]: f for f in (_classify, _multilabel, _entail, _similarity, _choice, _tag, _qa)
}


def examples(task, count, seed):
    rng = np.random.default_rng(seed)
    return [MAKERS[task](rng) for _ in range(count)]


def arguments(task, **settings):
    """The arguments of `finetune`."""
    files = {"train": examples(task, 160, 0), "dev": examples(task, 30, 1)}
    usual = {"epochs": 25, "batch_size": 16, "valid_every": 250, "devices": 1, "max_length": 24}
    if task == "entail":  # Joining two texts, one layer may stay long on a plateau.
        usual["epochs"] = 50
    return {"task": task, "learning_rate": 0.005, "encoder_dim": 16} | files | usual | settings


def read_examples(given, wanted, encoding="utf-8"):
    """As training reads them, or without labels as `predict` does."""
    if wanted.labelled:
        return reading.read_examples(given, wanted, encoding)
    batches = unlabelled.read_batches(given, wanted, encoding)
    return Examples("", [one for batch in batches for one in batch.examples.items])
