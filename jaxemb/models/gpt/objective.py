"""GPT's loss."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxemb.models.gpt.model import GPT
from jaxemb.nn.dropout import row_keys
from jaxemb.nn.losses import linear_cross_entropy
from jaxemb.trained import Params


def gpt_loss(
    module: GPT,
    params: Params,
    tokens: Int[ArrayLike, "B T1"],
    key: Any = None,
    *,
    loss_mask: Bool[ArrayLike, "B ..."] | None = None,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The sum of -log P(u_i | u_<i) (Radford et al. 2018, eq. 1), and the number of its terms.

    Each token after the first is a target, where `loss_mask` is True. A `key`, or one for each
    row, turns dropout on.
    """
    tokens = jnp.asarray(tokens)
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    counted = jnp.broadcast_to(True if loss_mask is None else loss_mask, targets.shape)
    keys = row_keys(key, len(tokens))
    states: Any = module.apply({"params": params}, inputs, keys=keys, method="states")
    total = linear_cross_entropy(states[-1], params["tokens"], targets, counted, module.dtype)
    return total, jnp.sum(counted, dtype=jnp.float32)
