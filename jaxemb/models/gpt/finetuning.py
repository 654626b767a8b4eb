"""GPT's input transformation: start, text, delimiter, text, end (Radford et al. 2018, fig. 1)."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxemb.finetuning.backbone import (
    HEAD,
    Backbone,
    RowKeys,
    mean_states,
    sequence_states,
    transformer_backbone,
    with_options,
)
from jaxemb.finetuning.config import FinetuneConfig, ForwardOptions
from jaxemb.finetuning.probes import LinearProbe
from jaxemb.finetuning.sequences import InputSequence, PackedRows, Tokenized
from jaxemb.models.gpt.config import GPTConfig
from jaxemb.models.gpt.model import GPT
from jaxemb.nn.losses import linear_cross_entropy
from jaxemb.nn.self_attention import take_tokens
from jaxemb.task import Task
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, Trained

TASK_TOKENS = ("<|start|>", "<|delimiter|>", "<|extract|>")

_LEARNING_RATE = 6.25e-5
_LM_WEIGHT = 0.5
_NOISE = 0.02


@dataclass(frozen=True)
class GPTEncoder:
    """A sequence is its last token, which alone has seen all of it, or else its mean."""

    module: GPT
    only_ends: bool  # Whether one state for each sequence is all that is needed.
    averages: bool

    @property
    def width(self) -> int:
        return self.module.dim

    def init(self, key: PRNGKeyArray) -> Params:
        return {}

    def read(self, params: Params, rows: PackedRows, keys: RowKeys) -> Any:
        module: Any = self.module.clone(vocab_size=len(params["tokens"]))
        options = {"position_ids": rows.position_ids, "keys": keys, "method": "states"}
        options["only"] = _ends(rows) if self.only_ends and not self.averages else None
        last = module.apply({"params": params}, rows.inputs, rows.attention_mask, **options)[-1]
        return self._of_sequences(last, rows)[None] if self.only_ends and self.averages else last

    def _of_sequences(self, states: Array, rows: PackedRows) -> Array:
        if self.averages:
            return mean_states(states, rows, with_first=False)
        return take_tokens(states, _ends(rows))

    def states(self, params: Params, read: Array, rows: PackedRows, keys: RowKeys) -> Array:
        return sequence_states(read, rows) if self.only_ends else read

    def pooled(self, params: Params, states: Array, rows: PackedRows) -> Array:
        return states[0] if self.only_ends else self._of_sequences(states, rows)

    def features(self, read: Array, rows: PackedRows) -> Array:
        return self.pooled({}, self.states({}, read, rows, None), rows)

    def activation(self, standardised: np.ndarray) -> np.ndarray:
        return standardised

    def with_probe(self, probe: LinearProbe) -> Params:
        weights = probe.weights * probe.scale
        return {HEAD: {"weights": weights, "bias": probe.bias - weights @ probe.centre}}


def backbone(trained: Trained[GPTConfig], task: Task, config: FinetuneConfig) -> Backbone:
    trained = _with_task_tokens(trained)

    def encoder(options: ForwardOptions) -> GPTEncoder:
        module = GPT.from_config(with_options(trained.config, options))
        return GPTEncoder(module, not (task.per_token or options.lm_weight), task.linear_probe)

    ids: list[Any] = list(map(trained.vocabulary.subwords.backend.token_to_id, TASK_TOKENS))
    plain = transformer_backbone(trained, config, encoder, ids, _LEARNING_RATE)

    def build_sequence(texts: Sequence[Tokenized]) -> InputSequence:
        """A linear probe reads a text as `embed` does. Only an empty one needs special tokens."""
        if task.linear_probe and len(tokens := texts[0].ids):
            return InputSequence(tokens, np.zeros(len(tokens), np.int8), texts, 0)
        return plain.build_sequence(texts)

    lm_weight = 0.0 if config.freeze or task.per_token else _LM_WEIGHT
    return plain._replace(
        recipe=plain.recipe._replace(lm_weight=lm_weight),
        build_sequence=build_sequence,
        language_loss=None if config.freeze else _language_loss,
    )


def _language_loss(
    params: Params, states: Array, rows: PackedRows, dtype: str
) -> tuple[Array, Array]:
    """The sum over sequences of each one's mean loss, and their number."""
    predicted = jnp.append(0, rows.lengths)[rows.segment_ids] - 1
    shares = jnp.where(rows.position_ids < predicted, 1 / jnp.maximum(predicted, 1), 0)
    targets = jnp.roll(rows.inputs, -1)
    total = linear_cross_entropy(states, params["tokens"], targets, shares, jnp.dtype(dtype))
    return total, jnp.sum(rows.lengths > 0, dtype=jnp.float32)


def _ends(rows: PackedRows) -> Any:
    return rows.starts + rows.lengths - 1


def _with_task_tokens(trained: Trained[GPTConfig]) -> Trained[GPTConfig]:
    """The start is first like the end of a text, which it follows in pre-training.

    The others are near the mean token. Random rows would take much of the language model's mass.
    """
    old = trained.vocabulary.subwords
    if not (missing := [name for name in TASK_TOKENS if old.backend.token_to_id(name) is None]):
        return trained
    new, table = old.with_special_tokens(missing), np.asarray(trained.params["tokens"])
    mean = table[: len(old)].mean(axis=0)
    table = np.pad(table, ((0, max(0, len(new) - len(table))), (0, 0)))
    rng = np.random.default_rng(0)
    for name in missing:
        end = old.id("eos_token") if name == TASK_TOKENS[0] else None
        like = mean if end is None else table[end]
        table[new.backend.token_to_id(name)] = like + rng.normal(0, _NOISE, len(like))
    counts = np.pad(trained.vocabulary.counts, (0, len(new) - len(old)))
    return trained._replace(
        config=dataclasses.replace(trained.config, rows=len(table)),
        params=trained.params | {"tokens": table},
        vocabulary=Vocabulary.of_subwords(new, counts),
    )
