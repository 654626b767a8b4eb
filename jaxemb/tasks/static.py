"""A table of vectors as a backbone. Its last row is zero, and stands for every unknown word."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxemb.contracts import Trained
from jaxemb.task import Task
from jaxemb.tasks.backbone import Backbone
from jaxemb.tasks.config import FinetuneConfig
from jaxemb.tasks.words import splitter, word_backbone
from jaxemb.text.tokenizers import get_tokenizer, has_chinese
from jaxemb.text.vocabulary import Vocabulary
from jaxemb.vectors.table import VectorTable

_WORDS = get_tokenizer("words")
_FEWEST_USES = 2  # Of a word that gets a new vector.
_SAMPLED_ROWS = 10_000

log = logging.getLogger(__name__)


def as_model(table: VectorTable) -> Trained[Any]:
    if table.ngrams:
        log.warning("Fine-tuning uses the listed words' vectors, and not the n-grams.")
    if table.tokenizer and table.tokenizer.phrases:
        log.warning("Fine-tuning reads word by word, so a phrase counts only if written with _.")
    return Trained(None, {"tokens": np.pad(table.vectors, ((0, 1), (0, 0)))}, table.vocabulary())


def as_table(trained: Trained[Any]) -> VectorTable:
    vocabulary, vectors = trained.vocabulary, np.asarray(trained.params["tokens"])[:-1]
    counts = vocabulary.counts if vocabulary.counts.any() else None
    return VectorTable(vocabulary.words, vectors, vocabulary.tokenizer, counts)


def _row(vocabulary: Vocabulary, word: str) -> int:
    forms = (word, vocabulary.tokenizer.normalize(word), _WORDS.normalize(word))
    return next((vocabulary.ids[form] for form in forms if form in vocabulary.ids), len(vocabulary))


def _rows(vocabulary: Vocabulary, word: str) -> list[int]:
    """An unknown word is read by its pieces, or in Chinese its characters, if any are known."""
    unknown = len(vocabulary)
    characters = list(word) if has_chinese(word[:1]) else []
    if (row := _row(vocabulary, word)) != unknown:
        return [row]
    for pieces in (vocabulary.tokenizer.split(word), _WORDS.split(word), characters):
        if min(rows := [_row(vocabulary, piece) for piece in pieces], default=unknown) < unknown:
            return rows
    return [unknown]


def with_words_of(trained: Trained[Any], texts: Iterable[str], seed: int) -> Trained[Any]:
    """Adds a random vector for each word that the texts repeat and the table cannot read."""
    vocabulary, table = trained.vocabulary, trained.params["tokens"]
    split, uses = splitter(vocabulary.ids).split, Counter[str]()
    for word, count in Counter(word for text in texts for word in split(text)).items():
        if _rows(vocabulary, word) == [len(vocabulary)]:
            uses[_WORDS.normalize(word)] += count
    new = [word for word, count in uses.most_common() if count >= _FEWEST_USES]
    if not new:
        return trained
    log.info("%s words of the training file get new vectors.", f"{len(new):,}")
    scale = table[:_SAMPLED_ROWS].std() or 1
    rows = np.random.default_rng(seed).normal(0, scale, (len(new), table.shape[1]))
    counts = np.pad(vocabulary.counts, (0, len(new)))
    return trained._replace(
        params={"tokens": np.concatenate([table[:-1], rows, table[-1:]], dtype=np.float32)},
        vocabulary=dataclasses.replace(vocabulary, words=vocabulary.words + new, counts=counts),
    )


def backbone(trained: Trained[Any], task: Task, config: FinetuneConfig) -> Backbone:
    vocabulary, table = trained.vocabulary, np.asarray(trained.params["tokens"])

    def warn(tokens: np.ndarray, name: str) -> None:
        if (share := np.sum(tokens == len(vocabulary)) / max(1, len(tokens))) > 0.25:
            advice = "Check that the vectors suit its language."
            log.warning("%.0f%% of the words in %s have no vector. %s", 100 * share, name, advice)

    made = word_backbone(trained, task, config, lambda w: _rows(vocabulary, w), table.shape[1:])
    return made._replace(warn=warn, vectors=lambda _, inputs, __: inputs._replace(vectors=table))
