"""GPT's input transformation: start, text, delimiter, text, end (Radford et al. 2018, fig. 1)."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxemb.finetuning.backbone import HEAD, Backbone, RowKeys
from jaxemb.finetuning.backbones.subwords import (
    Marks,
    as_tuned,
    kept_states,
    mean_states,
    subword_backbone,
)
from jaxemb.finetuning.config import FinetuneConfig
from jaxemb.finetuning.probe import Probe
from jaxemb.finetuning.sequences import Cut, Framed, Rows
from jaxemb.models.gpt.config import GPTConfig
from jaxemb.models.gpt.model import GPT
from jaxemb.nn.losses import linear_cross_entropy
from jaxemb.nn.self_attention import take_tokens
from jaxemb.task import Task
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, Trained

MARKS = ("<|start|>", "<|delimiter|>", "<|extract|>")

_RATE = 6.25e-5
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

    def read(self, params: Params, rows: Rows, keys: RowKeys) -> Any:
        module: Any = self.module.clone(vocab_size=len(params["tokens"]))
        options = {"position_ids": rows.position_ids, "keys": keys, "method": "states"}
        options["only"] = _ends(rows) if self.only_ends and not self.averages else None
        last = module.apply({"params": params}, rows.inputs, rows.attention_mask, **options)[-1]
        return self._of_sequences(last, rows)[None] if self.only_ends and self.averages else last

    def _of_sequences(self, states: Array, rows: Rows) -> Array:
        return (
            mean_states(states, rows, with_first=False)
            if self.averages
            else take_tokens(states, _ends(rows))
        )

    def states(self, params: Params, read: Array, rows: Rows, keys: RowKeys) -> Array:
        return kept_states(read, rows) if self.only_ends else read

    def pooled(self, params: Params, states: Array, rows: Rows) -> Array:
        return states[0] if self.only_ends else self._of_sequences(states, rows)

    def features(self, read: Array, rows: Rows) -> Array:
        return self.pooled({}, self.states({}, read, rows, None), rows)

    def squash(self, standardised: np.ndarray) -> np.ndarray:
        return standardised

    def with_probe(self, probe: Probe) -> Params:
        weights = probe.weights * probe.scale
        return {HEAD: {"weights": weights, "bias": probe.bias - weights @ probe.centre}}

    def language_loss(self, params: Params, states: Array, rows: Rows) -> tuple[Array, Array]:
        """The sum over sequences of each one's mean loss, and their number."""
        predicted = jnp.append(0, rows.lengths)[rows.segment_ids] - 1
        shares = jnp.where(rows.position_ids < predicted, 1 / jnp.maximum(predicted, 1), 0)
        targets = jnp.roll(rows.inputs, -1)
        total = linear_cross_entropy(states, params["tokens"], targets, shares, self.module.dtype)
        return total, jnp.sum(rows.lengths > 0, dtype=jnp.float32)


def _ends(rows: Rows) -> Any:
    return rows.starts + rows.lengths - 1


def _with_marks(trained: Trained[GPTConfig]) -> Trained[GPTConfig]:
    """The start is first like the end of a text, which it follows in pre-training.

    The others are near the mean token. Random rows would take much of the language model's mass.
    """
    old = trained.vocabulary.subwords
    if not (missing := [mark for mark in MARKS if old.backend.token_to_id(mark) is None]):
        return trained
    new, table = old.with_special_tokens(missing), np.asarray(trained.params["tokens"])
    mean = table[: len(old)].mean(axis=0)
    table = np.pad(table, ((0, max(0, len(new) - len(table))), (0, 0)))
    rng = np.random.default_rng(0)
    for mark in missing:
        end = old.id("eos_token") if mark == MARKS[0] else None
        like = mean if end is None else table[end]
        table[new.backend.token_to_id(mark)] = like + rng.normal(0, _NOISE, len(like))
    counts = np.pad(trained.vocabulary.counts, (0, len(new) - len(old)))
    return trained._replace(
        config=dataclasses.replace(trained.config, rows=len(table)),
        params=trained.params | {"tokens": table},
        vocabulary=Vocabulary.of_subwords(new, counts),
    )


def backbone(trained: Trained[GPTConfig], task: Task, config: FinetuneConfig) -> Backbone:
    trained = _with_marks(trained)
    ids: list[Any] = list(map(trained.vocabulary.subwords.backend.token_to_id, MARKS))
    only_ends = not task.per_token and not config.lm_weight
    encoder = GPTEncoder(
        GPT.from_config(as_tuned(trained.config, config)), only_ends, task.linear_probe
    )
    made = subword_backbone(trained, config, encoder, Marks(*ids), _RATE)
    frame = functools.partial(_unmarked, made.frame) if task.linear_probe else made.frame
    return made._replace(language_loss=encoder.language_loss, frame=frame)


def _unmarked(marked: Callable[[Sequence[Cut]], Framed], parts: Sequence[Cut]) -> Framed:
    """A linear probe reads a text as `embed` does. Only one without tokens needs the marks."""
    if not len(tokens := parts[0].ids):
        return marked(parts)
    return Framed(tokens, np.zeros(len(tokens), np.int8), parts, 0)
