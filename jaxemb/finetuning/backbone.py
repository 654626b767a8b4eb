"""What a model supplies for a task: how it cuts and frames text, and how it encodes that."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key, PRNGKeyArray

from jaxemb.finetuning.config import FinetuneConfig
from jaxemb.finetuning.probe import Probe
from jaxemb.finetuning.sequences import Cut, Framed, Inputs, Rows
from jaxemb.nn.dropout import dropout
from jaxemb.nn.linear import Linear
from jaxemb.task import Task
from jaxemb.trained import Params, Trained

RowKeys = Key[Array, " R"] | None


class Encoder(Protocol):
    """Pure functions of the parameters. Equal encoders share compiled code."""

    @property
    def width(self) -> int:
        """That of a token's state, and of a sequence's."""

    def init(self, key: PRNGKeyArray) -> Params:
        """The parameters that train even when the model is frozen, besides the head's."""

    def read(self, params: Params, rows: Rows, keys: RowKeys) -> Float[Array, "R W ..."]:
        """The pre-trained part, from ids."""

    def states(
        self, params: Params, read: Array, rows: Rows, keys: RowKeys
    ) -> Float[Array, "R W D"]:
        """What a task's own layers make of that."""

    def pooled(self, params: Params, states: Array, rows: Rows) -> Float[Array, "S D"]:
        """A state for each sequence."""

    def features(self, read: Array, rows: Rows) -> Float[Array, "S F"]:
        """What a linear probe reads of each single text, before `squash`."""

    def squash(self, standardised: np.ndarray) -> np.ndarray:
        """What happens to those on their way to the head."""

    def with_probe(self, probe: Probe) -> Params:
        """The parameters with which the network gives the probe's logits."""


class Recipe(NamedTuple):
    """A model's defaults. A run takes about so many `steps`, in a number of `epochs`."""

    rate: float
    dropout: float
    steps: int
    epochs: range
    long_epoch: float = math.inf  # One of so many steps is enough by itself.


class Backbone(NamedTuple):
    trained: Trained[Any]  # The model, with any tokens that tasks need.
    encoder: Encoder
    recipe: Recipe
    cut: Callable[[Sequence[str]], list[Cut]]
    pieces: Callable[[Sequence[str]], Sequence[Sequence[int]]]  # At least one for each word.
    frame: Callable[[Sequence[Cut]], Framed]
    warn: Callable[[np.ndarray, str], None]  # Given a file's tokens and name, if many are unknown.
    positions: int | None = None
    causal: bool = False
    # A model of words gives its vectors by this when frozen. Large ones go in the folder.
    vectors: Callable[[Inputs, Path | None], Inputs] | None = None
    always_frozen: bool = False
    # A language model's auxiliary loss, from its parameters, last states and rows.
    language_loss: Callable[[Params, Array, Rows], tuple[Array, Array]] | None = None

    def room(self, max_length: int, texts: int) -> int:
        """How many tokens so many texts may have between them."""
        nothing = Cut("", np.zeros(0, np.int32), np.zeros((0, 2), int))
        return max_length - len(self.frame([nothing] * texts).tokens)


MakeBackbone = Callable[[Trained[Any], Task, FinetuneConfig], Backbone]


HEAD = "head"
BAG = "bag"  # A linear probe that stays beside the small encoder, and adds to the logits.


@dataclass(frozen=True)
class Network:
    encoder: Encoder
    outputs: int
    per_token: bool
    dropout: float = 0.0

    @property
    def _head(self) -> Linear:
        return Linear(self.outputs, 0.02 * (768 / self.encoder.width) ** 0.5)

    def init(self, key: PRNGKeyArray) -> Params:
        """The parameters that a task adds."""
        first, second = jax.random.split(key)
        head = self._head.init(second, jnp.zeros((1, self.encoder.width)))["params"]
        return self.encoder.init(first) | {HEAD: head}

    def states(
        self, params: Params, rows: Rows, key: PRNGKeyArray | None = None
    ) -> Float[Array, "R W D"]:
        keys = None if key is None else jax.random.split(key, len(rows.segment_ids))
        return self.encoder.states(params, self._read(params, rows, keys), rows, keys)

    def _read(self, params: Params, rows: Rows, keys: RowKeys = None) -> Array:
        return rows.inputs if rows.are_vectors else self.encoder.read(params, rows, keys)

    def features(self, params: Params, rows: Rows) -> Float[Array, "S F"]:
        return self.encoder.features(self._read(params, rows), rows)

    def head(
        self, params: Params, states: Array, rows: Rows, key: PRNGKeyArray | None = None
    ) -> Any:
        """[R, W, outputs] if they are for each token, or else [S, outputs]."""
        states = states if self.per_token else self.encoder.pooled(params, states, rows)
        if key is not None and self.dropout:
            states = dropout(key, states, self.dropout)
        logits: Any = self._head.apply({"params": params[HEAD]}, states)
        if bag := params.get(BAG):
            centre, scale = jax.lax.stop_gradient((bag["centre"][None], bag["scale"][None]))
            standardised = (self.features(params, rows) - centre) * scale
            logits += standardised @ bag["weights"].T + bag["bias"][None]
        return logits

    def logits(self, params: Params, rows: Rows) -> Array:
        return self.head(params, self.states(params, rows), rows)

    def frozen(self, params: Params, rows: Rows) -> Array:
        """All that the head will need of a transformer, in the shape of `logits`."""
        states = self.states(params, rows)
        return states if self.per_token else states[0]
