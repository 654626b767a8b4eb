"""A tag for each word, however many tokens the word has and however long its sentence is."""

import functools
import itertools
import math
import statistics

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.data.batches import NOTHING
from jaxemb.evaluation.scores import Score
from jaxemb.finetuning.backbone import Backbone
from jaxemb.finetuning.files.examples import Example, Examples
from jaxemb.finetuning.metrics import accuracy, entity_f1, macro_f1
from jaxemb.finetuning.sequences import Instance, Tokenized
from jaxemb.finetuning.tasks.spec import (
    Outputs,
    Record,
    TaskSpec,
    of_labels,
    score_row,
    softmax,
    weighted,
)
from jaxemb.inference.alignment import Segmented, locate_words, windows
from jaxemb.nn.losses import cross_entropy, summed
from jaxemb.task import Task, entities, may_follow
from jaxemb.tokenizers.words import get_tokenizer

_FORBIDDEN = -1e9


def _encode(
    task: Task, backbone: Backbone, examples: Examples, training: bool
) -> tuple[list[Instance], int]:
    """A word is tagged at its first token, or by a causal model at its last, having read it."""
    distinct = list(dict.fromkeys(word for example in examples.items for word in example.texts))
    ids_of = dict(zip(distinct, backbone.tokenize_words(distinct), strict=True))
    numbers = {tag: number for number, tag in enumerate(task.labels)}
    room, tokenizer = backbone.room(task.max_length, 1), get_tokenizer(task.tokenizer)
    instances = []
    for number, example in enumerate(examples.items):
        spelt, ids = (
            locate_words(example.texts, tokenizer),
            [ids_of[word] for word in example.texts],
        )
        sentence = Tokenized.of_words(spelt.text, spelt.spans, ids)
        edges = np.cumsum([0, *map(len, ids)])
        tagged = edges[1:] - 1 if backbone.causal else edges[:-1]
        for read, used in windows(len(sentence.ids), room, causal=backbone.causal):
            first, stop = tagged.searchsorted([used.start, used.stop])
            if first == stop:
                continue
            window = backbone.build_sequence([sentence.part(read.start, read.stop)])
            positions, target = tagged[first:stop] - read.start + window.last_start, None
            if training:
                target = np.full(len(window.tokens), NOTHING, np.int32)
                target[positions] = [numbers[tag] for tag in example.target[first:stop]]
            instances.append(Instance(number, [window], target, positions))
    return instances, 0


def _loss(
    task: Task,
    logits: Float[Array, "E T C"],
    lengths: Int[Array, "E 1"],
    targets: Int[Array, "E T"],
) -> tuple[Array, Array]:
    tags = jnp.maximum(targets, 0)
    return summed(weighted(task, cross_entropy(logits, tags), tags), targets != NOTHING)


@functools.lru_cache(maxsize=8)
def _transitions(scheme: str, tags: tuple[str, ...]) -> Float[np.ndarray, "states states"]:
    """0 where a tag may follow another. The last stands for a sentence's start and end."""
    every = (*tags, "O")
    return np.where([[may_follow(scheme, a, b) for b in every] for a in every], 0, _FORBIDDEN)


def likeliest_valid(task: Task, logits: Float[np.ndarray, "W C"]) -> list[int]:
    """The best sequence of tags in the task's scheme, by the Viterbi algorithm."""
    path, moves = logits.argmax(axis=1).tolist(), _transitions(task.scheme, task.labels)
    if not moves[[-1, *path], [*path, -1]].any():
        return path
    totals, sources = moves[-1, :-1] + logits[0], []
    for word in logits[1:]:
        ways = totals[:, None] + moves[:-1, :-1]
        sources.append(ways.argmax(axis=0))
        totals = ways.max(axis=0) + word
    path = [int((totals + moves[:-1, -1]).argmax())]
    for source in reversed(sources):
        path.append(int(source[path[-1]]))
    return path[::-1]


def _of_words(task: Task, outputs: Outputs) -> Float[np.ndarray, "W C"]:
    parts = (logits[instance.words] for instance, logits in outputs)
    return np.concatenate([np.zeros((0, len(task.labels))), *parts])


def _decode(task: Task, example: Example, outputs: Outputs) -> Record:
    path = likeliest_valid(task, logits := _of_words(task, outputs))
    tags, scores = [task.labels[n] for n in path], softmax(logits)[range(len(path)), path].tolist()
    words, tokenizer = list(example.texts), get_tokenizer(task.tokenizer)
    spans = entities(tags) if task.entities else []
    raw = locate_words(Segmented(example.raw, words), tokenizer) if example.raw and spans else None

    def entity(type_: str, start: int, end: int) -> Record:
        found: Record = {"type": type_, "text": tokenizer.join(words[start:end])}
        score = statistics.fmean(scores[start:end])
        found |= {"start_word": start, "end_word": end, "score": score}
        if raw:
            first, stop = int(raw.spans[start, 0]), int(raw.spans[end - 1, 1])
            found |= {"text": raw.text[first:stop], "start": first, "end": stop}
        return found

    found = [entity(*span) for span in spans]
    score = math.prod(scores) if scores else None
    return {"words": words, "tags": tags, "scores": scores, "score": score, "entities": found}


def _score(task: Task, examples: Examples, records: list[Record]) -> list[Score]:
    sides = [example.target for example in examples.items], [record["tags"] for record in records]
    truth, said = (list(itertools.chain(*side)) for side in sides)
    return [
        score_row(examples, "f1", *(entity_f1(*sides) if task.entities else macro_f1(truth, said))),
        score_row(examples, "accuracy", accuracy(truth, said), total=len(truth)),
    ]


TAG = TaskSpec(
    outputs=lambda task: len(task.labels),
    encode=_encode,
    loss=_loss,
    decode=_decode,
    score=_score,
    goal=lambda task: "f1" if task.entities else "accuracy",
    decisions=lambda task, one, outputs: of_labels(task, _of_words(task, outputs), one.target),
)
