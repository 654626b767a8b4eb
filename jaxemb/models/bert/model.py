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

    The defaults are BERT-base's. `vocab_size`, `dim`, `layers`, `heads`, `hidden`, `positions`,
    `activation`, `pre_norm`, `norm_epsilon`, `dropout`, `attention_dropout`, `fused_attention`,
    `remat`, `dtype` and `longest_sum` are as for `GPT`. Dropout is off unless `apply` gets
    `deterministic=False` and `rngs={"dropout": key}`.

    Attributes:
        segments: The number of token types.
        architecture: "bert", "distilbert", "mpnet", "roberta" or "xlm-roberta".
        position_offset: Where the last three start to count positions, which is one past the id of
            their padding token.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> module = jaxemb.BERT(vocab_size=1000, dim=32, layers=1, heads=2)
        >>> tokens = jnp.array([[4, 8, 15, 16]])
        >>> logits, pair_logits = module.apply(module.init(jax.random.key(0), tokens), tokens)
        >>> logits.shape, pair_logits.shape
        ((1, 4, 1000), (1, 2))
    """

    causal: ClassVar[bool] = False

    segments: int = 2
    architecture: str = "bert"
    position_offset: int = 0

    @property
    def variant(self) -> Variant:
        """:meta private:"""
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
        """Predicts masked tokens, and whether the second sentence follows the first.

        Args:
            tokens: Ids [B, T].
            attention_mask: True for text and False for padding [B, T], or segment ids for texts
                that are packed into one row.
            segments: The token type ids [B, T].
            masked: The positions to predict [B, M]. By default all T are.
            pairs: Whether to run the next-sentence head.
            deterministic: Whether dropout is off.
            keys: A dropout key for each row [B], in place of Flax's. They turn dropout on.

        Returns:
            The logits of the tokens [B, M, V], and those of the pair [B, 2] or None. Label 0 is a
            true next sentence, and 1 a random one.

        Example:
            >>> import jax, jax.numpy as jnp
            >>> module = jaxemb.BERT(vocab_size=1000, dim=32, layers=1, heads=2)
            >>> tokens = jnp.array([[4, 8, 15, 16]])
            >>> variables = module.init(jax.random.key(0), tokens)
            >>> module.apply(variables, tokens, masked=jnp.array([[2]]))[0].shape
            (1, 1, 1000)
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
        """Gives the hidden states of every layer.

        `tokens`, `attention_mask`, `segments`, `deterministic` and `keys` are as for a call.

        Args:
            position_ids: Each token's position in its own text [B, T].
            only: S positions, counted through the rows end to end. The last layer is then worked
                out for just those tokens, as [1, S, D].

        Returns:
            A list of `layers + 1` arrays [B, T, D], which are the embeddings and then each block's
            output.

        Example:
            >>> import jax, jax.numpy as jnp
            >>> module = jaxemb.BERT(vocab_size=1000, dim=32, layers=1, heads=2)
            >>> tokens = jnp.array([[4, 8, 15, 16]])
            >>> variables = module.init(jax.random.key(0), tokens)
            >>> [layer.shape for layer in module.apply(variables, tokens, method="states")]
            [(1, 4, 32), (1, 4, 32)]
        """
        keys = module_keys(self, jnp.shape(tokens)[0], deterministic, keys)
        segments = jnp.zeros_like(tokens) if segments is None else segments
        x = self.embed(tokens, position_ids)
        if self.segments:
            x += jnp.take(self.segment_table, segments, axis=0)
        if self.variant.relative_bias:
            attention_mask = Biased(attention_mask, self.bias_table)
        return self.through_blocks(self.input_norm(x), attention_mask, keys, only)

    def pooled(self, states: States) -> Float[Array, "B D"]:
        """Applies the pooler to each row's first token.

        Args:
            states: The last layer [B, T, D].

        Returns:
            A vector for each row [B, D].

        Example:
            >>> import jax, jax.numpy as jnp
            >>> module = jaxemb.BERT(vocab_size=1000, dim=32, layers=1, heads=2)
            >>> tokens = jnp.array([[4, 8, 15, 16]])
            >>> variables = module.init(jax.random.key(0), tokens)
            >>> last = module.apply(variables, tokens, method="states")[-1]
            >>> module.apply(variables, last, method="pooled").shape
            (1, 32)
        """
        return self.pooler_activation(self.pooler(states[:, 0]))

    @nn.nowrap
    def pooler_activation(self, x: Array) -> Array:
        """:meta private:"""
        return jax.nn.relu(x) if self.variant.relu_pooler else jnp.tanh(x)

    @nn.nowrap
    def position_rows(self, tokens: Int[ArrayLike, "B T"], position_ids: Any) -> Any:
        """With an offset, a padding token has the row of its id, and is not counted in its text.

        :meta private:
        """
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
        """:meta private:"""
        return jnp.pad(super().sinusoids(key), ((self.position_offset, 0), (0, 0)))

    def masked_logits(self, states: Float[Array, "*B D"]) -> Float[Array, "*B V"]:
        """:meta private:"""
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
