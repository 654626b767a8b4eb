"""GPT as a Flax module."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxemb.nn.dropout import DropoutKeys, module_keys
from jaxemb.nn.transformer import Transformer, layer_norm


class GPT(Transformer, kw_only=True):
    """GPT-2 (Radford et al. 2019), or without `pre_norm` the first GPT (2018).

    h_0 = tokens[u] + positions, h_l = block(h_(l-1)), and the next token's logits are h_n tokens^T.
    The defaults are the smallest GPT-2's.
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
        """The logits of the token after each one. Padding goes on the right, and needs no mask."""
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
        """h_0 to h_n. Texts that share a row have segment ids as the mask, and `position_ids`."""
        keys = module_keys(self, jnp.shape(tokens)[0], deterministic, keys)
        x = self.embed(tokens, position_ids)
        *before, last = self.through_blocks(x, attention_mask, keys, only)
        return [*before, self.final_norm(last)]
