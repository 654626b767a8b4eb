"""BERT as a Flax module."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxemb.models.bert.config import VARIANTS, Variant
from jaxemb.nn.attention import BIAS_BUCKETS
from jaxemb.nn.dropout import DropoutKeys, module_keys
from jaxemb.nn.linear import Linear
from jaxemb.nn.self_attention import Biased
from jaxemb.nn.transformer import ACTIVATIONS, States, Transformer, layer_norm


class BERT(Transformer, kw_only=True):
    """BERT (Devlin et al. 2019), with its pooler and both heads of pre-training.

    The defaults are BERT-base's. `attention_mask` is True for text and False for padding, or has
    segment ids for texts that share a row. `segments` are the token type ids.

    `architecture` may also be "distilbert", "mpnet", "roberta" or "xlm-roberta". The last three
    count positions from `position_offset`, which is one past the id of their padding token.
    """

    causal: ClassVar[bool] = False

    segments: int = 2
    architecture: str = "bert"
    position_offset: int = 0

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.architecture]

    def setup(self) -> None:
        super().setup()
        if self.segments:
            self.segment_table = self.table("segments", self.segments)
        if self.variant.relative_bias:  # One table for all the blocks.
            shape = (BIAS_BUCKETS, self.heads)
            self.bias_table = self.param("relative_bias", nn.initializers.zeros, shape, jnp.float32)
        self.input_norm = layer_norm(self.norm_epsilon)
        self.pooler = Linear(self.dim, self.init_scale)
        self.next_sentence = Linear(2, self.init_scale)
        activation = "gelu" if self.variant.gelu_masked_head else self.activation
        self.masked_head = _MaskedHead(
            self.vocab_size, activation, self.norm_epsilon, self.init_scale, self.dtype
        )

    def __call__(
        self,
        tokens: Int[ArrayLike, "B T"],
        attention_mask: Any = None,
        *,
        segments: Int[ArrayLike, "B T"] | None = None,
        masked: Int[ArrayLike, "B M"] | None = None,
        pairs: bool = True,
        deterministic: bool = True,
        keys: DropoutKeys = None,
    ) -> tuple[Float[Array, "B M V"], Float[Array, "B 2"] | None]:
        """The logits of the tokens at the positions `masked` (default: all), and of the pair.

        Label 0 is a true next sentence, and 1 a random one. Without `pairs`, that head is not run.
        """
        dropout: Any = {"deterministic": deterministic, "keys": keys}
        states = self.states(tokens, attention_mask, segments=segments, **dropout)[-1]
        chosen = states
        if masked is not None:
            chosen = jnp.take_along_axis(states, jnp.asarray(masked)[..., None], axis=1)
        pair_logits = self.next_sentence(self.pooled(states)) if pairs else None
        return self.masked_logits(chosen), pair_logits

    def states(
        self,
        tokens: Int[ArrayLike, "B T"],
        attention_mask: Any = None,
        *,
        segments: Int[ArrayLike, "B T"] | None = None,
        position_ids: Int[ArrayLike, "B T"] | None = None,
        deterministic: bool = True,
        keys: DropoutKeys = None,
        only: Any = None,
    ) -> list[Array]:
        """The embeddings, then each block's output."""
        keys = module_keys(self, jnp.shape(tokens)[0], deterministic, keys)
        segments = jnp.zeros_like(tokens) if segments is None else segments
        x = self.embed(tokens, position_ids)
        if self.segments:
            x += jnp.take(self.segment_table, segments, axis=0)
        if self.variant.relative_bias:
            attention_mask = Biased(attention_mask, self.bias_table)
        return self.through_blocks(self.input_norm(x), attention_mask, keys, only)

    def pooled(self, states: States) -> Float[Array, "B D"]:
        return self.pooler_activation(self.pooler(states[:, 0]))

    @nn.nowrap
    def pooler_activation(self, x: Array) -> Array:
        return jax.nn.relu(x) if self.variant.relu_pooler else jnp.tanh(x)

    @nn.nowrap
    def position_rows(self, tokens: Int[ArrayLike, "B T"], position_ids: Any) -> Any:
        """With an offset, a padding token has the row of its id, and is not counted in its text."""
        position_ids = super().position_rows(tokens, position_ids)
        if not self.position_offset:
            return position_ids
        is_padding = jnp.asarray(tokens) == (padding_id := self.position_offset - 1)
        so_far = jnp.cumsum(is_padding.astype(jnp.int32)) - is_padding.ravel().astype(jnp.int32)
        here = jnp.arange(is_padding.size).reshape(is_padding.shape)
        uncounted = so_far[here] - so_far[jnp.maximum(here - position_ids, 0)]
        return jnp.where(is_padding, padding_id, position_ids - uncounted + self.position_offset)

    @nn.nowrap
    def sinusoids(self, key: PRNGKeyArray) -> Float[Array, "rows D"]:
        return jnp.pad(super().sinusoids(key), ((self.position_offset, 0), (0, 0)))

    def masked_logits(self, states: Float[Array, "*B D"]) -> Float[Array, "*B V"]:
        hidden, bias = self.masked_head(states)
        logits = self.token_logits(hidden)
        return logits + jnp.broadcast_to(bias, logits.shape)


class _MaskedHead(nn.Module):
    """What stands before and after the tied output: a hidden layer, and a bias for each token."""

    vocab_size: int
    activation: str
    norm_epsilon: float
    scale: float
    dtype: Any

    @nn.compact
    def __call__(self, states: Array) -> tuple[Array, Float[Array, " V"]]:
        hidden = Linear(states.shape[-1], self.scale, self.dtype, name="hidden")(states)
        bias = self.param("bias", nn.initializers.zeros, (self.vocab_size,), jnp.float32)
        return layer_norm(self.norm_epsilon, "norm")(ACTIVATIONS[self.activation](hidden)), bias
