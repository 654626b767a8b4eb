"""BERT's input transformation: [CLS] text [SEP], or [CLS] text [SEP] text [SEP]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxemb.errors import JaxembError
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
from jaxemb.finetuning.probes import SPREAD, LinearProbe
from jaxemb.finetuning.sequences import InputSequence, PackedRows, Tokenized
from jaxemb.models.bert.config import BERTConfig
from jaxemb.models.bert.model import BERT
from jaxemb.nn.linear import Linear
from jaxemb.task import Task
from jaxemb.trained import Params, Trained

_LEARNING_RATE = 2e-5
_OF_PRETRAINING = ("masked_head", "next_sentence")
_RELU_SHIFT = 1.5 * SPREAD  # A probe's features are raised by this, so that a ReLU cuts off few.


@dataclass(frozen=True)
class BERTEncoder:
    """A sequence is its [CLS] (Devlin et al. 2019, section 4.1) or its mean, through the pooler."""

    module: BERT
    pools: bool
    averages: bool

    @property
    def width(self) -> int:
        return self.module.dim

    @property
    def _pooler(self) -> Linear:
        return Linear(self.width, self.module.init_scale)

    def init(self, key: PRNGKeyArray) -> Params:
        if not self.pools:
            return {}
        return {"pooler": self._pooler.init(key, jnp.zeros((1, self.width)))["params"]}

    def read(self, params: Params, rows: PackedRows, keys: RowKeys) -> Any:
        segments = jnp.minimum(rows.token_types, self.module.segments - 1)
        only = rows.starts if self.pools and not self.averages else None
        options = {"position_ids": rows.position_ids, "keys": keys, "method": "states"}
        options |= {"segments": segments, "only": only}
        module: Any = self.module.clone(vocab_size=len(params["tokens"]))
        last = module.apply({"params": params}, rows.inputs, rows.attention_mask, **options)[-1]
        return mean_states(last, rows, with_first=True)[None] if self.averages else last

    def states(self, params: Params, read: Array, rows: PackedRows, keys: RowKeys) -> Array:
        return sequence_states(read, rows) if self.pools else read

    def pooled(self, params: Params, states: Array, rows: PackedRows) -> Array:
        pooler: Any = self._pooler.bind({"params": params["pooler"]})
        return self.module.pooler_activation(pooler(states[0]))

    def features(self, read: Array, rows: PackedRows) -> Array:
        return sequence_states(read, rows)[0]

    def activation(self, standardised: np.ndarray) -> np.ndarray:
        is_relu = self.module.variant.relu_pooler
        return np.maximum(standardised, -_RELU_SHIFT) if is_relu else np.tanh(standardised)

    def with_probe(self, probe: LinearProbe) -> Params:
        """The pooler only standardises, since pre-training taught it another task, or nothing."""
        shift = _RELU_SHIFT * self.module.variant.relu_pooler
        return {
            "pooler": {"weights": np.diag(probe.scale), "bias": shift - probe.centre * probe.scale},
            HEAD: {
                "weights": probe.weights,
                "bias": probe.bias - shift * probe.weights.sum(axis=1),
            },
        }


def backbone(trained: Trained[BERTConfig], task: Task, config: FinetuneConfig) -> Backbone:
    start, end = map(trained.vocabulary.subwords.id, ("cls_token", "sep_token"))
    if start is None or end is None:
        raise JaxembError("The model's tokenizer has no [CLS] or no [SEP], which tasks need.")
    pools = not task.per_token
    unused = _OF_PRETRAINING if pools else (*_OF_PRETRAINING, "pooler")
    params = {name: part for name, part in trained.params.items() if name not in unused}
    trained = trained._replace(params=params)

    def encoder(options: ForwardOptions) -> BERTEncoder:
        module = BERT.from_config(with_options(trained.config, options))
        return BERTEncoder(module, pools, task.linear_probe)

    plain = transformer_backbone(trained, config, encoder, (start, end, end), _LEARNING_RATE)
    variant = trained.config.variant

    def build_sequence(texts: Sequence[Tokenized]) -> InputSequence:
        tokens, _, _, last_start = plain.build_sequence(texts)
        if texts[1:]:
            tokens, last_start = np.insert(tokens, last_start, end), last_start + 1
        return InputSequence(tokens, np.zeros(len(tokens), np.int8), texts, last_start)

    return plain._replace(build_sequence=build_sequence) if variant.doubles_separator else plain
