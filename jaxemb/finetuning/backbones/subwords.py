"""What the backbones of GPT and BERT have in common."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemb.finetuning.backbone import Backbone, Encoder, Recipe
from jaxemb.finetuning.config import FinetuneConfig
from jaxemb.finetuning.sequences import Cut, Framed, Rows
from jaxemb.nn.self_attention import take_tokens
from jaxemb.task import MEAN_WEIGHT
from jaxemb.trained import Trained

_HIGHEST_RATE = 2e-3
_FROZEN = Recipe(rate=2e-3, dropout=0.1, steps=3000, epochs=range(5, 51))


class Marks(NamedTuple):
    """The ids before, between and after the texts of a sequence."""

    start: int
    delimiter: int
    end: int


def as_tuned(shape: Any, config: FinetuneConfig) -> Any:
    """A transformer's config, with the settings of fine-tuning that its module takes."""
    names = ("dropout", "attention_dropout", "remat", "dtype")
    return dataclasses.replace(shape, **{name: getattr(config, name) for name in names})


def kept_states(read: Float[Array, "R W D"], rows: Rows) -> Float[Array, "1 S D"]:
    """The one state of each sequence. A frozen model's come as sequences of one token."""
    return take_tokens(read, rows.starts)[None] if rows.are_vectors else read


def mean_states(
    states: Float[Array, "R W D"], rows: Rows, *, with_first: bool
) -> Float[Array, "S D"]:
    """Each sequence's, normalised. With few examples, no single token's state serves as well."""
    flat, groups = (
        states.reshape(-1, states.shape[-1]).astype(jnp.float32),
        rows.segment_ids.ravel(),
    )
    sums = jax.ops.segment_sum(flat, groups, len(rows.starts) + 1)[1:]
    means = sums / jnp.maximum(rows.lengths, 1)[:, None]
    means += take_tokens(states, rows.starts) / MEAN_WEIGHT if with_first else 0
    return jax.nn.standardize(means, epsilon=1e-12)


def subword_backbone(
    trained: Trained[Any], config: FinetuneConfig, encoder: Encoder, marks: Marks, rate: float
) -> Backbone:
    """`rate` is for a width of 768. A narrower model wants more: at 128, 15 times as much."""
    subwords = trained.vocabulary.subwords
    stand_in = marks.delimiter if subwords.unknown_id is None else subwords.unknown_id

    def cut(texts: Sequence[str]) -> list[Cut]:
        return [
            Cut(text, *found) for text, found in zip(texts, subwords.pieces(texts), strict=True)
        ]

    def pieces(words: Sequence[str]) -> list[list[int]]:
        # Byte-level tokens hold the space before a word, which Chinese does not have.
        spaced = [word if "\u3000" <= word[:1] <= "\u9fff" else f" {word}" for word in words]
        return [ids or [stand_in] for ids in subwords.ids(spaced)]

    def warn(tokens: np.ndarray, name: str) -> None:
        unknown = int((tokens == subwords.unknown_id).sum())
        subwords.warn_if_much_is_unknown(unknown, len(tokens), name)

    rate = min(rate * (768 / encoder.width) ** 1.5, _HIGHEST_RATE)
    tuned = Recipe(float(f"{rate:.3g}"), dropout=0.1, steps=600, epochs=range(2, 31))
    if encoder.width < 768:  # At its higher rate, a second long epoch gains nothing.
        tuned = tuned._replace(long_epoch=2000)
    return Backbone(
        trained._replace(pooling=None),
        encoder,
        _FROZEN if config.freeze else tuned,
        cut,
        pieces,
        functools.partial(_frame, marks),
        warn,
        positions=trained.config.positions,
        causal=trained.config.causal,
    )


def _frame(marks: Marks, parts: Sequence[Cut]) -> Framed:
    """start, text, end; or start, text, delimiter, text, end. The second text is segment 1."""
    before = [[marks.start], [marks.delimiter]]
    runs: list[Any] = [*itertools.chain(*zip(before, (p.ids for p in parts), strict=False))]
    tokens = np.concatenate([*runs, [marks.end]], dtype=np.int32)
    body = len(tokens) - 1 - len(parts[-1].ids)
    segments = np.zeros(len(tokens), np.int8)
    segments[body:] = len(parts) - 1
    return Framed(tokens, segments, parts, body)
