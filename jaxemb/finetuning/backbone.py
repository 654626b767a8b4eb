"""What a model supplies for a task: its tokenizer, its special tokens and its encoder.

Transformers get most of theirs from `transformer_backbone`, and models of words from words.py.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key, PRNGKeyArray

from jaxemb.finetuning.config import FinetuneConfig, ForwardOptions, Recipe
from jaxemb.finetuning.probes import LinearProbe
from jaxemb.finetuning.sequences import Inputs, InputSequence, PackedRows, Tokenized
from jaxemb.nn.self_attention import take_tokens
from jaxemb.task import MEAN_WEIGHT, Task
from jaxemb.tokenizers.subwords import Subwords
from jaxemb.trained import Params, Trained

RowKeys = Key[Array, " R"] | None

TABLE, HEAD = "tokens", "head"
BAG = "bag"  # A linear probe that stays beside the small encoder, and adds to the logits.

_BASE_WIDTH, _HIGHEST_LEARNING_RATE = 768, 2e-3
_FROZEN = Recipe(learning_rate=2e-3, dropout=0.1, steps=3000, epochs=range(5, 51))


class Encoder(Protocol):
    """Pure functions of the parameters. Equal encoders share compiled code."""

    @property
    def width(self) -> int:
        """That of a token's state, and of a sequence's."""

    def init(self, key: PRNGKeyArray) -> Params:
        """The parameters that train even when the model is frozen, besides the head's."""

    def read(self, params: Params, rows: PackedRows, keys: RowKeys) -> Float[Array, "R W ..."]:
        """The pre-trained part, from ids."""

    def states(self, params: Params, read: Array, rows: PackedRows, keys: RowKeys) -> Array:
        """What a task's own layers make of that, as [R, W, D]."""

    def pooled(self, params: Params, states: Array, rows: PackedRows) -> Float[Array, "S D"]:
        """A state for each sequence."""


class ProbedEncoder(Encoder, Protocol):
    """That of a classifier, which can start as a linear probe."""

    def features(self, read: Array, rows: PackedRows) -> Float[Array, "S F"]:
        """What a linear probe reads of each single text, before `activation`."""

    def activation(self, standardised: np.ndarray) -> np.ndarray:
        """What happens to those on their way to the head."""

    def with_probe(self, probe: LinearProbe) -> Params:
        """The parameters with which the network gives the probe's logits."""


class Backbone(NamedTuple):
    trained: Trained[Any]  # The model, with any tokens that tasks need.
    encoder: Callable[[ForwardOptions], Encoder]
    recipe: Recipe
    tokenize: Callable[[Sequence[str]], list[Tokenized]]
    tokenize_words: Callable[[Sequence[str]], Sequence[Sequence[int]]]  # At least one id for each.
    build_sequence: Callable[[Sequence[Tokenized]], InputSequence]
    # Given a file's tokens and its name.
    warn_of_unknown: Callable[[np.ndarray, str], None] = lambda tokens, name: None
    positions: int | None = None  # Only a transformer has a limit.
    causal: bool = False
    # A model of words gives its vectors by this when frozen. Large ones go in the folder.
    vectors: Callable[[Inputs, Path | None], Inputs] | None = None
    always_frozen: bool = False
    unused: Sequence[str] = ()  # Parameters that the task leaves as they are.
    looks_up_tokens: bool = True  # Whether its ids are rows of the parameter `tokens`.
    # A language model's auxiliary loss, from its parameters, last states, rows and dtype.
    language_loss: Callable[[Params, Array, PackedRows, str], tuple[Array, Array]] | None = None

    def room(self, max_length: int, texts: int) -> int:
        """How many tokens so many texts may have between them."""
        nothing = Tokenized("", np.zeros(0, np.int32), np.zeros((0, 2), int))
        return max_length - len(self.build_sequence([nothing] * texts).tokens)

    def tokenize_distinct(self, texts: Iterable[str]) -> dict[str, Tokenized]:
        distinct = list(dict.fromkeys(texts))
        return dict(zip(distinct, self.tokenize(distinct), strict=True))


MakeBackbone = Callable[[Trained[Any], Task, FinetuneConfig], Backbone]


def transformer_backbone(
    trained: Trained[Any],
    config: FinetuneConfig,
    encoder: Callable[[ForwardOptions], Encoder],
    special_ids: Sequence[int],
    learning_rate: float,
) -> Backbone:
    """`special_ids` are those before, between and after the texts of a sequence."""
    subwords, (start, delimiter, end) = trained.vocabulary.subwords, special_ids
    stand_in = delimiter if subwords.unknown_id is None else subwords.unknown_id

    def tokenize(texts: Sequence[str]) -> list[Tokenized]:
        found = zip(texts, subwords.pieces(texts), strict=True)
        return [Tokenized(text, ids, spans) for text, (ids, spans) in found]

    def tokenize_words(words: Sequence[str]) -> list[list[int]]:
        # Byte-level tokens hold the space before a word, which Chinese does not have.
        spaced = [word if "\u3000" <= word[:1] <= "\u9fff" else f" {word}" for word in words]
        return [ids or [stand_in] for ids in subwords.ids(spaced)]

    def build_sequence(texts: Sequence[Tokenized]) -> InputSequence:
        """The second text of a pair has token type 1."""
        second = ([delimiter], texts[1].ids) if texts[1:] else ()
        tokens = np.concatenate([[start], texts[0].ids, *second, [end]], dtype=np.int32)
        last_start = len(tokens) - 1 - len(texts[-1].ids)
        token_types = np.zeros(len(tokens), np.int8)
        token_types[last_start:] = len(texts) - 1
        return InputSequence(tokens, token_types, texts, last_start)

    learning_rate = narrowed_learning_rate(learning_rate, trained.config.dim)
    # At a narrow model's higher learning rate, a second long epoch gains nothing.
    long_epoch = 2000 if trained.config.dim < _BASE_WIDTH else math.inf
    tuned = Recipe(learning_rate, 0.1, steps=600, epochs=range(2, 31), long_epoch=long_epoch)
    return Backbone(
        trained._replace(pooling=None),
        encoder,
        _FROZEN if config.freeze else tuned,
        tokenize,
        tokenize_words,
        build_sequence,
        unknown_subwords_warner(subwords),
        positions=trained.config.positions,
        causal=trained.config.causal,
    )


def narrowed_learning_rate(base: float, width: int) -> float:
    """`base` is for a width of 768. A narrower model wants more: at 128, 15 times as much."""
    return float(f"{min(base * (_BASE_WIDTH / width) ** 1.5, _HIGHEST_LEARNING_RATE):.3g}")


def unknown_subwords_warner(subwords: Subwords) -> Callable[[np.ndarray, str], None]:
    def warn(tokens: np.ndarray, name: str) -> None:
        unknown = int((tokens == subwords.unknown_id).sum())
        subwords.warn_if_much_is_unknown(unknown, len(tokens), name)

    return warn


def with_options(transformer_config: Any, options: ForwardOptions) -> Any:
    names = ("dropout", "attention_dropout", "remat", "dtype")
    return dataclasses.replace(transformer_config, **{n: getattr(options, n) for n in names})


def sequence_states(read: Float[Array, "R W D"], rows: PackedRows) -> Float[Array, "1 S D"]:
    """The one state of each sequence. A frozen model's come as sequences of one token."""
    return take_tokens(read, rows.starts)[None] if rows.are_vectors else read


def mean_states(
    states: Float[Array, "R W D"], rows: PackedRows, *, with_first: bool
) -> Float[Array, "S D"]:
    """Each sequence's, normalised. With few examples, no single token's state serves as well."""
    flat = states.reshape(-1, states.shape[-1]).astype(jnp.float32)
    sums = jax.ops.segment_sum(flat, rows.segment_ids.ravel(), len(rows.starts) + 1)[1:]
    means = sums / jnp.maximum(rows.lengths, 1)[:, None]
    means += take_tokens(states, rows.starts) / MEAN_WEIGHT if with_first else 0
    return jax.nn.standardize(means, epsilon=1e-12)
