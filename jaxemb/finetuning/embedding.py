"""The backbones of the task embed, which make a text's vector just as `embed` will afterwards.

A token's type is 1 here if it has no part in that vector.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxemb.finetuning.backbone import (
    Backbone,
    Encoder,
    RowKeys,
    narrowed_learning_rate,
    unknown_subwords_warner,
    with_options,
)
from jaxemb.finetuning.config import FinetuneConfig, ForwardOptions, Recipe
from jaxemb.finetuning.sequences import InputSequence, PackedRows, Tokenized
from jaxemb.finetuning.words import as_table, unknown_words_warner
from jaxemb.huggingface.sentences import mean_pooling
from jaxemb.inference.static import StaticEmbedder
from jaxemb.nn.transformer import Transformer
from jaxemb.task import Task
from jaxemb.trained import Params, Trained

_LEARNING_RATE = 3e-5  # At a width of 768.
_TRANSFORMER = Recipe(_LEARNING_RATE, dropout=0, steps=600, epochs=range(1, 6), batch_size=32)
_TABLE = Recipe(learning_rate=0.06, dropout=0, steps=300, epochs=range(2, 21), batch_size=256)
_SLOWER_FOR_RATINGS = 4  # A table learns them by heart in few steps.
_SAMPLED_ROWS = 10_000


class MeanEncoder:
    """What these encoders share. They add no parameters, and a subclass has `width` and `read`."""

    def init(self, key: PRNGKeyArray) -> Params:
        return {}

    def states(self, params: Params, read: Array, rows: PackedRows, keys: RowKeys) -> Array:
        return read

    def pooled(self, params: Params, states: Array, rows: PackedRows) -> Float[Array, "S D"]:
        return pool("mean", states, rows)


def pool(mode: str, states: Float[Array, "R W D"], rows: PackedRows) -> Float[Array, "S D"]:
    """Over each sequence, by one of the modes of sentence-transformers."""
    flat, count = states.reshape(-1, states.shape[-1]).astype(jnp.float32), len(rows.starts) + 1
    owners = jnp.where(rows.token_types == 0, rows.segment_ids, 0).ravel()
    positions = rows.position_ids.ravel()
    if mode == "max":
        tops = jax.ops.segment_max(flat, owners, count)[1:]
        return jnp.where(jnp.isfinite(tops), tops, 0)
    weights = 1.0 + (mode == "weightedmean") * positions
    if edge := {"cls": jax.ops.segment_min, "lasttoken": jax.ops.segment_max}.get(mode):
        weights *= positions == edge(positions, owners, count)[owners]
    sums, sizes = (
        jax.ops.segment_sum(x, owners, count)[1:] for x in (weights[:, None] * flat, weights)
    )
    return sums / jnp.maximum(sizes, 1)[:, None] ** (0.5 if mode == "mean_sqrt_len_tokens" else 1)


def text_backbone(
    trained: Trained[Any],
    encoder: Callable[[ForwardOptions], Encoder],
    recipe: Recipe,
    ids_of: Callable[[Sequence[str]], Sequence[Sequence[int]]],
    frame: tuple[Sequence[int], Sequence[int]] = ((), ()),
    left_out: Sequence[int] = (),
) -> Backbone:
    """`frame` has the ids before and after a text. Those `left_out` have no part in its vector."""

    def tokenize(texts: Sequence[str]) -> list[Tokenized]:
        found = zip(texts, (np.array(ids, np.int32) for ids in ids_of(texts)), strict=True)
        return [Tokenized(text, ids, np.zeros((len(ids), 0), int)) for text, ids in found]

    def build_sequence(texts: Sequence[Tokenized]) -> InputSequence:
        tokens = np.array([*frame[0], *texts[0].ids.tolist(), *frame[1]], np.int32)
        if not len(tokens):  # Every text needs a place in its batch.
            return InputSequence(np.zeros(1, np.int32), np.ones(1, np.int8), texts, 0)
        token_types = np.array([token in left_out for token in tokens.tolist()], np.int8)
        return InputSequence(tokens, token_types, texts, len(frame[0]))

    return Backbone(trained, functools.cache(encoder), recipe, tokenize, ids_of, build_sequence)


@dataclasses.dataclass(frozen=True)
class TransformerEncoder(MeanEncoder):
    module: Transformer
    modes: tuple[str, ...]
    finish: Callable[[Any], Any]

    @property
    def width(self) -> int:
        return self.module.dim

    def read(self, params: Params, rows: PackedRows, keys: RowKeys) -> Any:
        module: Any = self.module.clone(vocab_size=len(params["tokens"]))
        options = {"position_ids": rows.position_ids, "keys": keys, "method": "states"}
        return module.apply({"params": params}, rows.inputs, rows.attention_mask, **options)[-1]

    def pooled(self, params: Params, states: Array, rows: PackedRows) -> Array:
        return self.finish(jnp.hstack([pool(mode, states, rows) for mode in self.modes]))


def transformer_text_backbone(
    module_of: Callable[[Any], Transformer], trained: Trained[Any], task: Task, _: FinetuneConfig
) -> Backbone:
    """A model of sentence-transformers keeps its pooling and prompts. Any other takes the mean."""
    config, subwords = trained.config, trained.vocabulary.subwords
    pooling = trained.pooling or mean_pooling(dim=config.dim, positions=config.positions)

    def encoder(options: ForwardOptions) -> TransformerEncoder:
        module = module_of(with_options(config, options))
        return TransformerEncoder(module, tuple(pooling.name.split("+")), pooling.finish)

    recipe = _TRANSFORMER._replace(learning_rate=narrowed_learning_rate(_LEARNING_RATE, config.dim))
    frame = subwords.frame if pooling.framed else ([], [])
    made = text_backbone(trained._replace(pooling=pooling), encoder, recipe, subwords.ids, frame)
    return made._replace(
        warn_of_unknown=unknown_subwords_warner(subwords),
        positions=config.positions,
        unused=("masked_head", "next_sentence", "pooler"),
    )


@dataclasses.dataclass(frozen=True)
class TableEncoder(MeanEncoder):
    width: int

    def read(self, params: Params, rows: PackedRows, keys: RowKeys) -> Array:
        return jnp.take(params["tokens"], rows.inputs, axis=0)


def table_text_backbone(trained: Trained[Any], task: Task, config: FinetuneConfig) -> Backbone:
    """Its learning rate is in proportion to its values, since files differ widely in scale."""
    table, unknown = as_table(trained), len(trained.vocabulary)
    split = StaticEmbedder(table).split

    def ids_of(texts: Sequence[str]) -> list[list[int]]:
        found = (map(table.find, split(text)) for text in texts)
        return [[unknown if row is None else row for row in rows] for rows in found]

    spread = float(np.sqrt(np.mean(table.vectors[:_SAMPLED_ROWS] ** 2, dtype=float))) or 1
    spread /= _SLOWER_FOR_RATINGS if task.training_kind == "ratings" else 1
    recipe = _TABLE._replace(learning_rate=float(f"{_TABLE.learning_rate * spread:.3g}"))
    made = text_backbone(
        trained, lambda options: TableEncoder(table.dim), recipe, ids_of, left_out=[unknown]
    )
    return made._replace(warn_of_unknown=unknown_words_warner(unknown))
