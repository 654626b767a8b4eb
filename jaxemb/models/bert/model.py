"""BERT as a Flax module."""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxemb.nn.dropout import DropoutKeys, module_keys
from jaxemb.nn.linear import Linear
from jaxemb.nn.transformer import ACTIVATIONS, States, Transformer, layer_norm


class BERT(Transformer, kw_only=True):
    """BERT (Devlin et al. 2019), with its pooler and both heads of pre-training.

    The defaults are BERT-base's. `attention_mask` is True for text and False for padding, or has
    segment ids for texts that share a row. `segments` are the token type ids.
    """

    causal: ClassVar[bool] = False

    segments: int = 2

    def setup(self) -> None:
        super().setup()
        self.segment_table = self.table("segments", self.segments)
        self.input_norm = layer_norm(self.norm_epsilon)
        self.pooler = Linear(self.dim, self.init_scale)
        self.next_sentence = Linear(2, self.init_scale)
        self.masked_head = _MaskedHead(
            self.vocab_size, self.activation, self.norm_epsilon, self.init_scale, self.dtype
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
        x = self.embed(tokens, position_ids) + jnp.take(self.segment_table, segments, axis=0)
        return self.through_blocks(self.input_norm(x), attention_mask, keys, only)

    def pooled(self, states: States) -> Float[Array, "B D"]:
        return jnp.tanh(self.pooler(states[:, 0]))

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
