"""Where each token of a text looks, in every head of a transformer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemb import parallel
from jaxemb.contracts import Params, Trained
from jaxemb.errors import JaxembError, check_string
from jaxemb.nn.attention import Cache, attend
from jaxemb.nn.transformer import Transformer, split_heads


class Attention(NamedTuple):
    """`weights[layer, head, i, j]` is the share of token i's attention that token j gets."""

    tokens: list[str]
    weights: Float[np.ndarray, "L H T T"]


def attention_in(module: Transformer, trained: Trained[Any], text: str) -> Attention:
    check_string(text, "The text")
    subwords = trained.vocabulary.subwords
    (before, after), [body] = subwords.frame, subwords.ids([text])
    if not body or len(ids := before + body + after) > module.positions:
        room = module.positions - len(before + after)
        raise JaxembError(f"The text has {len(body):,} tokens, and may have from 1 to {room}.")

    @parallel.full_precision()
    def weights(params: Params, tokens: Array) -> Array:
        _, kept = module.apply(
            {"params": params},
            tokens[None],
            method="states",
            capture_intermediates=lambda part, method: part.name == "qkv",
        )
        found = []
        for layer in range(module.layers):
            [qkv] = kept["intermediates"][f"block_{layer}"]["qkv"]["__call__"]
            queries, own = split_heads(qkv, module.heads)
            # Mixing the rows of the identity gives the weights themselves.
            identity = jnp.broadcast_to(
                jnp.eye(len(ids), dtype=qkv.dtype), (1, module.heads, len(ids), len(ids))
            )
            found.append(attend(queries, Cache(own.keys, identity), None, causal=module.causal)[0])
        return jnp.stack(found)

    found = jax.jit(weights)(trained.params, np.array(ids, np.int32))
    return Attention([subwords.labels[id_] for id_ in ids], np.asarray(found))
