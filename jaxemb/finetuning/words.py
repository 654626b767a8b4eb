"""The backbone of a model of words, such as ELMo or a table of static vectors.

All of them feed the same small encoder, so that they can be compared.
"""

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxemb.data.phrases import join_words
from jaxemb.finetuning.backbone import BAG, HEAD, Backbone, RowKeys
from jaxemb.finetuning.config import FinetuneConfig, ForwardOptions, Recipe
from jaxemb.finetuning.files.examples import Examples
from jaxemb.finetuning.probes import LinearProbe
from jaxemb.finetuning.sequences import Inputs, InputSequence, PackedRows, Tokenized
from jaxemb.inference.alignment import Segmented, locate_words
from jaxemb.nn.dropout import drop_each, fork
from jaxemb.nn.linear import Linear
from jaxemb.nn.lstm import LSTMWeights, Memory, Rule, both_ways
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
from jaxemb.trained import Params, Trained
from jaxemb.vectors.table import VectorTable

# A word's token type adds up: 1 in a pair's second text, 2 if the other text has it too, and 4
# times its shape.
SECOND, SHARED, SHAPE, SHAPES = 1, 2, 4, 4

_RECIPE = Recipe(learning_rate=2e-3, dropout=0.3, steps=2000, epochs=range(3, 31))
_WORDS = get_tokenizer("words")
_REMEMBERED_WORDS = 1 << 18
_FEWEST_USES = 2  # Of a word that gets a new vector.
_SAMPLED_ROWS = 10_000
_MASKED = -1e30

log = logging.getLogger(__name__)


def word_backbone(
    trained: Trained[Any],
    task: Task,
    config: FinetuneConfig,
    ids_of: Callable[[str], Sequence[int]],
    vector_shape: tuple[int, ...],
    mix: nn.Module | None = None,
) -> Backbone:
    """`ids_of` gives at least one id for any word, even an empty one."""
    ids_of = functools.lru_cache(_REMEMBERED_WORDS)(ids_of)
    splitter = _splitter(trained.vocabulary, task)

    def encoder(options: ForwardOptions) -> WordEncoder:
        paired, dtype = task.name in ("choice", "qa") or task.texts == 2, jnp.dtype(options.dtype)
        reader = WordReader(config.encoder_dim, paired, options.dropout, dtype, mix)
        probed_labels = len(task.labels) if task.linear_probe else 0
        return WordEncoder(reader, vector_shape, not task.per_token, probed_labels)

    def tokenize(text: str) -> Tokenized:
        if not (spelt := locate_words(text, splitter)).words:
            spelt = spelt._replace(words=[""], spans=np.zeros((1, 2), int))
        return Tokenized.of_words(text, spelt.spans, list(map(ids_of, spelt.words)))

    return Backbone(
        trained,
        encoder,
        _RECIPE,
        tokenize=lambda texts: list(map(tokenize, texts)),
        tokenize_words=lambda words: list(map(ids_of, words)),
        build_sequence=_build_sequence,
    )


def table_backbone(trained: Trained[Any], task: Task, config: FinetuneConfig) -> Backbone:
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

    made = word_backbone(trained, task, config, ids_of, (table.dim,))
    return made._replace(warn_of_unknown=unknown_words_warner(len(vocabulary)), vectors=vectors)


def unknown_words_warner(unknown: int) -> Callable[[np.ndarray, str], None]:
    def warn(tokens: np.ndarray, name: str) -> None:
        if (share := np.sum(tokens == unknown) / max(1, len(tokens))) > 0.25:
            advice = "Check that the vectors suit its language."
            log.warning(
                "%.0f%% of the words in %s are out of vocabulary. %s", 100 * share, name, advice
            )

    return warn


def as_model(table: VectorTable) -> Trained[Any]:
    """It has no config, and a last row of zeros for unknown words."""
    params = {"tokens": np.pad(table.vectors, ((0, 1), (0, 0)))}
    return Trained(None, params, table.vocabulary(), ngrams=table.ngrams)


def as_table(trained: Trained[Any]) -> VectorTable:
    vocabulary, vectors = trained.vocabulary, np.asarray(trained.params["tokens"])[:-1]
    counts = vocabulary.counts if vocabulary.counts.any() else None
    return VectorTable(vocabulary.words, vectors, vocabulary.tokenizer, counts, trained.ngrams)


def with_words_of(
    trained: Trained[Any], task: Task, training: Examples, dev: Examples, seed: int
) -> Trained[Any]:
    """Adds a row for each unseen word that has n-grams, or else that training repeats."""
    vocabulary, table = trained.vocabulary, as_table(trained)
    is_whole = task.name == "tag" and table.ngrams
    split = (lambda word: [word]) if is_whole else _splitter(vocabulary, task).split

    def counted(examples: Examples) -> Counter[str]:
        return Counter(word for one in examples.items for text in one.texts for word in split(text))

    if table.ngrams:  # The dev file's rows never learn, and are what `predict` would make.
        forms = (_unseen_form(table, vocabulary, word) for word in counted(training) + counted(dev))
        rows = table.ngrams.spell(new := list(dict.fromkeys(filter(None, forms))))[0]
    else:
        uses = Counter[str]()
        for word, count in counted(training).items():
            if _needs_a_row(vocabulary, word) and len(word) <= LONGEST_WORD:
                uses[_WORDS.normalize(word)] += count
        new = [word for word, count in uses.most_common() if count >= _FEWEST_USES]
        scale = trained.params["tokens"][:_SAMPLED_ROWS].std() or 1
        rows = np.random.default_rng(seed).normal(0, scale, (len(new), table.dim))
    if not new:
        return trained
    log.info("%s out-of-vocabulary words get new vectors.", f"{len(new):,}")
    counts, unknown = np.pad(vocabulary.counts, (0, len(new))), np.zeros((1, table.dim))
    return trained._replace(
        params={"tokens": np.concatenate([table.vectors, rows, unknown], dtype=np.float32)},
        vocabulary=dataclasses.replace(vocabulary, words=vocabulary.words + new, counts=counts),
    )


def _needs_a_row(vocabulary: Vocabulary, word: str) -> bool:
    """A term such as `IL-66` is not told from others by the one part that is known, its hyphen."""
    are_unknown = [row == len(vocabulary) for row in _rows(vocabulary, word)]
    is_term = bool(vocabulary.tokenizer.compounds) and not has_chinese(word)
    return any(are_unknown) if is_term else all(are_unknown)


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
    """An unknown word is read by its parts, or in Chinese its characters, if any are known."""
    unknown = len(vocabulary)
    characters = list(word) if has_chinese(word[:1]) else []
    if (row := _row(vocabulary, word)) != unknown:
        return [row]
    for parts in (vocabulary.tokenizer.split(word), _WORDS.split(word), characters):
        if min(rows := [_row(vocabulary, part) for part in parts], default=unknown) < unknown:
            return rows
    return [unknown]


def _splitter(vocabulary: Vocabulary, task: Task) -> Tokenizer:
    """Cuts raw text into words. What stands between spaces stays whole if the model knows it."""
    known, own = vocabulary.ids, vocabulary.tokenizer
    if task.finds_phrases and (own.name in ("words", LISTED) or own.phrases or own.separator):
        whole = keeping_listed(own, known)
        return Tokenizer("task", lambda text: _with_phrases(vocabulary, text, whole(text)))

    @functools.lru_cache(_REMEMBERED_WORDS)
    def split(chunk: str) -> list[str]:
        return [chunk] if chunk in known else _WORDS.split(chunk)

    return Tokenizer("task", lambda text: [word for chunk in text.split() for word in split(chunk)])


def _with_phrases(vocabulary: Vocabulary, text: str, tokens: list[str]) -> list[str]:
    """The words that `embed` finds, as they are written."""
    tokenizer = vocabulary.tokenizer
    if not tokenizer.phrases or tokenizer.subwords:
        return text.split() if tokenizer.subwords else tokens
    forms = list(map(tokenizer.normalize, tokens))
    spans = locate_words(Segmented(text, tokens), tokenizer).spans
    found, stop = [], 0
    for word in join_words(forms, tokenizer.phrases, vocabulary.ids):
        first, stop = stop, stop + 1
        while PHRASE_JOINT.join(forms[first:stop]) != word:
            stop += 1
        found.append(text[spans[first, 0] : spans[stop - 1, 1]])
    return found


def _build_sequence(texts: Sequence[Tokenized]) -> InputSequence:
    """A token type tells what a word's vector may not: its case, and whether both texts have it."""
    sides = [[one.text[start:stop] for start, stop in one.spans.tolist()] for one in texts]
    token_types = np.array([SHAPE * _shape(word) for words in sides for word in words], np.int8)
    last_start = len(token_types) - len(sides[-1])
    if len(texts) == 2:
        first, second = (list(map(str.lower, words)) for words in sides)
        shared = set(first) & set(second)
        token_types += np.array([SHARED * (word in shared) for word in first + second], np.int8)
        token_types[last_start:] += SECOND
    return InputSequence(np.concatenate([one.ids for one in texts]), token_types, texts, last_start)


@functools.lru_cache(_REMEMBERED_WORDS)
def _shape(word: str) -> int:
    if any(map(str.isdigit, word)):
        return 3
    return 2 if len(word) > 1 and word.isupper() else int(word[:1].isupper())


class WordReader(nn.Module):
    """An LSTM in each direction over the words' vectors and token types.

    In a pair, each word first attends to the other text (Parikh et al. 2016).
    """

    dim: int
    paired: bool
    dropout: float
    dtype: Any
    mix: nn.Module | None

    @nn.compact
    def __call__(
        self, vectors: Float[Array, "R W ..."], rows: PackedRows, keys: RowKeys
    ) -> Float[Array, "R W both"]:
        vectors = self.mix(vectors) if self.mix else _scaled(vectors)
        words = _linear(drop_each(fork(keys, 0), vectors, self.dropout), self.dim, "words")
        table = self.param("segments", nn.initializers.normal(0.5), (SHAPE * SHAPES, self.dim))
        inputs = words + jnp.take(table, rows.token_types, axis=0)
        if self.paired:
            aligned = _aligned(words, rows)
            both = jnp.concatenate([aligned, words * aligned], axis=-1)
            inputs += jax.nn.relu(_linear(both, self.dim, "compare"))

        def and_reversed(array: Any) -> Array:
            return jnp.stack([array, array[:, ::-1]])

        segment_ids = and_reversed(rows.segment_ids)
        weights = [LSTMWeights(self.dim, self.dim, name=way)() for way in ("forward", "backward")]
        blank = jnp.zeros((2, len(inputs), self.dim))
        rule, resets = Rule(0, 0, self.dtype), segment_ids != jnp.roll(segment_ids, 1, axis=2)
        memory = Memory(blank, blank)
        ahead, back = both_ways(rule, weights, and_reversed(inputs), resets, memory).output
        return jnp.concatenate([ahead, back[:, ::-1]], axis=-1)


def _linear(inputs: Array, features: int, name: str) -> Array:
    return Linear(features, inputs.shape[-1] ** -0.5, name=name)(inputs)


def _scaled(vectors: Array) -> Array:
    """To a mean square of 1, since files differ widely in scale. An unknown word stays zero."""
    squares = jnp.mean(vectors**2, axis=-1, keepdims=True)
    return jnp.where(squares > 0, vectors * jax.lax.rsqrt(jnp.where(squares > 0, squares, 1)), 0)


def _aligned(words: Float[Array, "R W D"], rows: PackedRows) -> Float[Array, "R W D"]:
    side = rows.token_types % 2
    visible = rows.segment_ids[:, :, None] == rows.segment_ids[:, None]
    visible &= side[:, :, None] != side[:, None]
    scores = jnp.einsum("rtd,rsd->rts", words, words) * words.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(visible, scores, _MASKED))
    return jnp.einsum("rts,rsd->rtd", weights, words)


class WordPooler(nn.Module):
    """A text is the maximum of its states, and a pair [u, v, |u - v|, uv] (Conneau et al. 2017)."""

    paired: bool

    @nn.compact
    def __call__(self, states: Float[Array, "R W D"], rows: PackedRows) -> Float[Array, "S D"]:
        width, sides = states.shape[-1], 1 + self.paired
        texts = (rows.segment_ids * sides + rows.token_types % sides).ravel()
        count = (len(rows.starts) + 1) * sides
        tops = jax.ops.segment_max(states.reshape(-1, width), texts, count)[sides:]
        tops = jnp.where(jnp.isfinite(tops), tops, 0).reshape(-1, sides, width)
        if not self.paired:
            return tops[:, 0]
        u, v = tops[:, 0], tops[:, 1]
        features = jnp.concatenate([u, v, jnp.abs(u - v), u * v], axis=-1)
        return jax.nn.relu(_linear(features, width, "hidden"))


@dataclasses.dataclass(frozen=True)
class WordEncoder:
    reader: WordReader
    vector_shape: tuple[int, ...]
    pools: bool
    probed_labels: int = 0

    @property
    def width(self) -> int:
        return 2 * self.reader.dim

    def init(self, key: PRNGKeyArray) -> Params:
        ints, (first, second) = jnp.ones((1, 1), jnp.int32), jax.random.split(key)
        rows = PackedRows(None, ints, ints, ints, ints[0], ints[0])
        reader = self.reader.init(first, jnp.ones((1, 1, *self.vector_shape)), rows, None)
        params = {"reader": reader["params"]}
        if self.pools and self.reader.paired:
            pooler = WordPooler(paired=True).init(second, jnp.ones((1, 1, self.width)), rows)
            params["word_pooler"] = pooler["params"]
        if labels := self.probed_labels:
            width = self.vector_shape[-1]
            shapes = LinearProbe._make([(width,), (width,), (labels, width), (labels,)])
            params[BAG] = {name: jnp.zeros(shape) for name, shape in shapes._asdict().items()}
        return params

    def read(self, params: Params, rows: PackedRows, keys: RowKeys) -> Array:
        return jnp.take(params["tokens"], rows.inputs, axis=0)

    def states(self, params: Params, read: Array, rows: PackedRows, keys: RowKeys) -> Any:
        return self.reader.apply({"params": params["reader"]}, read, rows, keys)

    def pooled(self, params: Params, states: Array, rows: PackedRows) -> Any:
        pooler = WordPooler(self.reader.paired)
        return pooler.apply({"params": params.get("word_pooler", {})}, states, rows)

    def features(self, read: Array, rows: PackedRows) -> Array:
        """As `embed` gives them: the mean over the known words, in ELMo's last layer."""
        words = read.reshape(rows.segment_ids.size, -1, read.shape[-1])[:, -1]
        sums, counts = (
            jax.ops.segment_sum(values, rows.segment_ids.ravel(), len(rows.starts) + 1)[1:]
            for values in (words, words.any(axis=1, keepdims=True).astype(words.dtype))
        )
        return sums / jnp.maximum(counts, 1)

    def activation(self, standardised: np.ndarray) -> np.ndarray:
        return standardised

    def with_probe(self, probe: LinearProbe) -> Params:
        silent = np.zeros((len(probe.bias), self.width), np.float32)
        return {BAG: probe._asdict(), HEAD: {"weights": silent, "bias": 0 * probe.bias}}
