"""GPT as a Flax module."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxemb.nn.dropout import DropoutKeys, module_keys
from jaxemb.nn.transformer import Transformer, layer_norm


class GPT(Transformer, kw_only=True):
    """GPT-2 (Radford et al. 2019), or without `pre_norm` the first GPT (2018).

    The output is tied to the token embeddings, and the defaults are the smallest GPT-2's. Dropout
    is off unless `apply` gets `deterministic=False` and `rngs={"dropout": key}`.

    Attributes:
        vocab_size: The number of tokens V.
        dim: The width D of the residual stream.
        layers: The number of blocks.
        heads: The attention heads in each.
        hidden: The width of the feed-forward layers. By default it is 4 D.
        positions: The most tokens in a row.
        activation: That of the feed-forward layers.
        pre_norm: Whether layer normalisation comes before each sublayer, and not after it.
        norm_epsilon: That of layer normalisation.
        dropout: The rate for the embeddings and each sublayer's output.
        attention_dropout: The rate for the attention weights.
        fused_attention: Whether to use an accelerator's fused attention kernel.
        remat: Whether to use gradient checkpointing.
        dtype: The type of the matrix products, for mixed precision. The weights, norms, softmaxes
            and residual stream stay in float32.
        longest_sum: If it is set, a matrix product is taken in parts of at most so many terms.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> module = jaxemb.GPT(vocab_size=1000, dim=32, layers=1, heads=2, dropout=0.1)
        >>> tokens, key = jnp.array([[4, 8, 15, 16]]), jax.random.key(0)
        >>> variables = module.init(key, tokens)
        >>> module.apply(variables, tokens, deterministic=False, rngs={"dropout": key}).shape
        (1, 4, 1000)
    """

    causal: ClassVar[bool] = True

    positions: int = 1024
    activation: str = "gelu-tanh"
    pre_norm: bool = True
    norm_epsilon: float = 1e-5

    def setup(self) -> None:
        super().setup()
        self.final_norm = layer_norm(self.norm_epsilon) if self.pre_norm else lambda x: x

    def __call__(
        self, tokens: Int[ArrayLike, "B T"], *, deterministic: bool = True, keys: DropoutKeys = None
    ) -> Float[Array, "B T V"]:
        """Predicts the token after each one.

        Args:
            tokens: Ids [B, T]. Padding goes on the right, and needs no mask.
            deterministic: Whether dropout is off.
            keys: A dropout key for each row [B], in place of Flax's. They turn dropout on, and the
                result is then the same however a batch is split.

        Returns:
            The logits [B, T, V].

        Example:
            >>> import jax, jax.numpy as jnp
            >>> module = jaxemb.GPT(vocab_size=1000, dim=32, layers=1, heads=2)
            >>> tokens = jnp.array([[4, 8, 15, 16]])
            >>> module.apply(module.init(jax.random.key(0), tokens), tokens).shape
            (1, 4, 1000)
        """
        return self.token_logits(self.states(tokens, deterministic=deterministic, keys=keys)[-1])

    def states(
        self,
        tokens: Int[ArrayLike, "B T"],
        attention_mask: Any = None,
        *,
        position_ids: Int[ArrayLike, "B T"] | None = None,
        deterministic: bool = True,
        keys: DropoutKeys = None,
        only: Any = None,
    ) -> list[Array]:
        """Gives the hidden states of every layer. `deterministic` and `keys` are as for a call.

        Args:
            tokens: Ids [B, T].
            attention_mask: Segment ids [B, T], for texts that are packed into one row.
            position_ids: Each token's position in its own text [B, T].
            only: S positions, counted through the rows end to end. The last layer is then worked
                out for just those tokens, as [1, S, D].

        Returns:
            A list of `layers + 1` arrays [B, T, D], which are the embeddings and then each block's
            output.

        Example:
            >>> import jax, jax.numpy as jnp
            >>> module = jaxemb.GPT(vocab_size=1000, dim=32, layers=1, heads=2)
            >>> tokens = jnp.array([[4, 8, 15, 16]])
            >>> variables = module.init(jax.random.key(0), tokens)
            >>> [layer.shape for layer in module.apply(variables, tokens, method="states")]
            [(1, 4, 32), (1, 4, 32)]
        """
        keys = module_keys(self, jnp.shape(tokens)[0], deterministic, keys)
        x = self.embed(tokens, position_ids)
        *before, last = self.through_blocks(x, attention_mask, keys, only)
        return [*before, self.final_norm(last)]
