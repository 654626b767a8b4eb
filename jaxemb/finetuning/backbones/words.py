"""What the backbones of ELMo and of static vectors have in common."""

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from jaxemb.data.phrases import join_words
from jaxemb.finetuning.backbone import Backbone, Recipe
from jaxemb.finetuning.backbones.encoder import SECOND, SHAPE, SHARED, WordEncoder, WordReader
from jaxemb.finetuning.config import FinetuneConfig
from jaxemb.finetuning.files.examples import Examples
from jaxemb.finetuning.sequences import Cut, Framed, Inputs
from jaxemb.inference.alignment import Segmented, locate_words
from jaxemb.task import Task
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import (
    LISTED,
    LONGEST_WORD,
    PHRASE_JOINT,
    Tokenizer,
    get_tokenizer,
    has_chinese,
    keeping_listed,
)
from jaxemb.trained import Trained
from jaxemb.vectors.table import VectorTable

_RECIPE = Recipe(rate=2e-3, dropout=0.3, steps=2000, epochs=range(3, 31))
_WORDS = get_tokenizer("words")
_REMEMBERED_WORDS = 1 << 18


def splitter(vocabulary: Vocabulary, task: Task) -> Tokenizer:
    """Cuts raw text into words. What stands between spaces stays whole if the model knows it."""
    known, own = vocabulary.ids, vocabulary.tokenizer
    if task.finds_phrases and (own.name in ("words", LISTED) or own.phrases or own.separator):
        return Tokenizer(
            "task", functools.partial(_with_phrases, vocabulary, keeping_listed(own, known))
        )

    @functools.lru_cache(_REMEMBERED_WORDS)
    def split(chunk: str) -> list[str]:
        return [chunk] if chunk in known else _WORDS.split(chunk)

    return Tokenizer("task", lambda text: [word for chunk in text.split() for word in split(chunk)])


def _with_phrases(
    vocabulary: Vocabulary, split: Callable[[str], list[str]], text: str
) -> list[str]:
    """The words that `embed` finds, as they are written."""
    tokenizer, tokens = vocabulary.tokenizer, split(text)
    if not tokenizer.phrases or tokenizer.subwords:
        return text.split() if tokenizer.subwords else tokens
    forms, spans = (
        list(map(tokenizer.normalize, tokens)),
        locate_words(Segmented(text, tokens), tokenizer).spans,
    )
    found, stop = [], 0
    for word in join_words(forms, tokenizer.phrases, vocabulary.ids):
        first, stop = stop, stop + 1
        while PHRASE_JOINT.join(forms[first:stop]) != word:
            stop += 1
        found.append(text[spans[first, 0] : spans[stop - 1, 1]])
    return found


def word_backbone(
    trained: Trained[Any],
    task: Task,
    config: FinetuneConfig,
    ids_of: Callable[[str], Sequence[int]],
    vector_shape: tuple[int, ...],
    mix: nn.Module | None = None,
) -> Backbone:
    """`ids_of` gives at least one id for any word, even an empty one."""
    ids_of, words = (
        functools.lru_cache(_REMEMBERED_WORDS)(ids_of),
        splitter(trained.vocabulary, task),
    )

    def cut(text: str) -> Cut:
        if not (spelt := locate_words(text, words)).words:
            spelt = spelt._replace(words=[""], spans=np.zeros((1, 2), int))
        return Cut.of_words(text, spelt.spans, list(map(ids_of, spelt.words)))

    paired = task.name in ("choice", "qa") or task.texts == 2
    reader = WordReader(
        config.encoder_dim, paired, config.dropout or 0, jnp.dtype(config.dtype or "float32"), mix
    )
    return Backbone(
        trained,
        WordEncoder(reader, vector_shape, not task.per_token, len(task.labels) * task.linear_probe),
        _RECIPE,
        cut=lambda texts: list(map(cut, texts)),
        pieces=lambda words: list(map(ids_of, words)),
        frame=_frame,
        warn=lambda tokens, name: None,
    )


def _frame(parts: Sequence[Cut]) -> Framed:
    """A word's segment tells what its vector may not: its case, and whether both texts have it."""
    texts = [[part.text[start:stop] for start, stop in part.spans.tolist()] for part in parts]
    segments = [SHAPE * _shape(word) for words in texts for word in words]
    if len(parts) == 2:
        first, second = (list(map(str.lower, words)) for words in texts)
        shared = set(first) & set(second)
        segments = np.add(segments, [SHARED * (word in shared) for word in first + second]).tolist()
    tokens = np.concatenate([part.ids for part in parts])
    body, kinds = len(tokens) - len(parts[-1].ids), np.array(segments, np.int8)
    kinds[body:] += SECOND * (len(parts) - 1)
    return Framed(tokens, kinds, parts, body)


@functools.lru_cache(_REMEMBERED_WORDS)
def _shape(word: str) -> int:
    if any(map(str.isdigit, word)):
        return 3
    return 2 if len(word) > 1 and word.isupper() else int(word[:1].isupper())


_FEWEST_USES = 2  # Of a word that gets a new vector.
_SAMPLED_ROWS = 10_000

log = logging.getLogger(__name__)


def as_model(table: VectorTable) -> Trained[Any]:
    params = {"tokens": np.pad(table.vectors, ((0, 1), (0, 0)))}
    return Trained(None, params, table.vocabulary(), ngrams=table.ngrams)


def as_table(trained: Trained[Any]) -> VectorTable:
    vocabulary, vectors = trained.vocabulary, np.asarray(trained.params["tokens"])[:-1]
    counts = vocabulary.counts if vocabulary.counts.any() else None
    return VectorTable(vocabulary.words, vectors, vocabulary.tokenizer, counts, trained.ngrams)


def _row(vocabulary: Vocabulary, word: str) -> int:
    tokenizer = vocabulary.tokenizer
    forms = [word, tokenizer.normalize(word), _WORDS.normalize(word)]
    forms += [PHRASE_JOINT.join(tokenizer(word))] if tokenizer.phrases else []
    return next((vocabulary.ids[form] for form in forms if form in vocabulary.ids), len(vocabulary))


def _unseen_form(table: VectorTable, vocabulary: Vocabulary, word: str) -> str | None:
    """How a word is spelt for its n-grams, if those are what its vector comes from."""
    if not table.ngrams or not word.strip() or len(word) > LONGEST_WORD:
        return None
    if table.spells_with_case:
        return None if word in vocabulary.ids else word
    is_listed = _row(vocabulary, word) < len(vocabulary)
    return None if is_listed else vocabulary.tokenizer.normalize(word)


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


def with_words_of(
    trained: Trained[Any], task: Task, training: Examples, dev: Examples, seed: int
) -> Trained[Any]:
    """Adds a row for each unseen word that has n-grams, or else that training repeats."""
    vocabulary, table = trained.vocabulary, as_table(trained)
    split = (
        (lambda word: [word])
        if task.name == "tag" and table.ngrams
        else splitter(vocabulary, task).split
    )

    def counted(examples: Examples) -> Counter[str]:
        return Counter(word for one in examples.items for text in one.texts for word in split(text))

    if table.ngrams:  # The dev file's rows never learn, and are what `predict` would make.
        forms = (_unseen_form(table, vocabulary, word) for word in counted(training) + counted(dev))
        rows = table.ngrams.spell(new := list(dict.fromkeys(filter(None, forms))))[0]
    else:
        uses = Counter[str]()
        for word, count in counted(training).items():
            if _rows(vocabulary, word) == [len(vocabulary)] and len(word) <= LONGEST_WORD:
                uses[_WORDS.normalize(word)] += count
        new = [word for word, count in uses.most_common() if count >= _FEWEST_USES]
        scale = trained.params["tokens"][:_SAMPLED_ROWS].std() or 1
        rows = np.random.default_rng(seed).normal(0, scale, (len(new), table.dim))
    if not new:
        return trained
    log.info("%s words get new vectors.", f"{len(new):,}")
    counts, unknown = np.pad(vocabulary.counts, (0, len(new))), np.zeros((1, table.dim))
    return trained._replace(
        params={"tokens": np.concatenate([table.vectors, rows, unknown], dtype=np.float32)},
        vocabulary=dataclasses.replace(vocabulary, words=vocabulary.words + new, counts=counts),
    )


def backbone(trained: Trained[Any], task: Task, config: FinetuneConfig) -> Backbone:
    vocabulary, table = trained.vocabulary, as_table(trained)
    listed = np.asarray(trained.params["tokens"])
    unseen: dict[str, int] = {}  # Their ids follow the table's.

    def ids_of(word: str) -> list[int]:
        if form := _unseen_form(table, vocabulary, word):
            return [unseen.setdefault(form, len(listed) + len(unseen))]
        return _rows(vocabulary, word)

    def vectors(inputs: Inputs, folder: Path | None) -> Inputs:
        if not (table.ngrams and unseen):
            return inputs._replace(vectors=listed)
        ids, tokens = np.unique(inputs.tokens, return_inverse=True)
        forms, old = list(unseen), ids.searchsorted(len(listed))
        spelt = table.ngrams.spell([forms[id_ - len(listed)] for id_ in ids[old:]])[0]
        return inputs._replace(tokens=tokens, vectors=np.concatenate([listed[ids[:old]], spelt]))

    def warn(tokens: np.ndarray, name: str) -> None:
        if (share := np.sum(tokens == len(vocabulary)) / max(1, len(tokens))) > 0.25:
            advice = "Check that the vectors suit its language."
            log.warning("%.0f%% of the words in %s have no vector. %s", 100 * share, name, advice)

    made = word_backbone(trained, task, config, ids_of, (table.dim,))
    return made._replace(warn=warn, vectors=vectors)
