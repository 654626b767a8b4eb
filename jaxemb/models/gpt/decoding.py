"""GPT one token at a time, with a KV cache."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxemb.models.gpt.model import GPT
from jaxemb.nn.attention import Heads, KVCache, attend_next
from jaxemb.nn.self_attention import AttentionFn, SelfAttention
from jaxemb.nn.transformer import Block, States
from jaxemb.trained import Params


@dataclass(frozen=True)
class CachedDecoder:
    module: GPT

    @property
    def window(self) -> int:
        return self.module.positions

    def prefill(
        self, params: Params, tokens: Int[Array, "B T"], lengths: Int[Array, " B"], room: int
    ) -> Any:
        """What lies past a row's length is hidden until `step` has written over it."""
        caches = self.module.apply({"params": params}, tokens, method=_prefill)
        spare = ((0, 0), (0, 0), (0, room - tokens.shape[1]), (0, 0))
        return jax.tree.map(lambda array: jnp.pad(array, spare), caches)

    def step(
        self, params: Params, cache: Any, tokens: Int[Array, " B"], position_ids: Int[Array, " B"]
    ) -> Any:
        return self.module.apply({"params": params}, tokens, position_ids, cache, method=_step)


def _prefill(gpt: GPT, tokens: Int[Array, "B T"]) -> list[KVCache]:
    x, caches = gpt.embed(tokens), []
    attention_fn = SelfAttention(True, 0, gpt.fused_attention).given(None, None)
    for index in range(gpt.layers):
        x, cache = gpt.in_block(index, _prefill_block, x, attention_fn)
        caches.append(cache)
    return caches


def _step(
    gpt: GPT, tokens: Int[Array, " B"], position_ids: Int[Array, " B"], caches: list[KVCache]
) -> tuple[Float[Array, "B V"], list[KVCache]]:
    x, grown = gpt.embed(tokens[:, None], position_ids[:, None]), []
    for index, cache in enumerate(caches):
        x, cache = gpt.in_block(index, _step_block, x, cache, position_ids)
        grown.append(cache)
    return gpt.token_logits(gpt.final_norm(x[:, 0])), grown


def _prefill_block(block: Block, x: States, attention_fn: AttentionFn) -> tuple[States, KVCache]:
    caches = []

    def keeping(queries: Heads, keys: Heads, values: Heads) -> Heads:
        caches.append(KVCache(keys, values))
        return attention_fn(queries, keys, values)

    return block(x, keeping), caches[0]


def _step_block(
    block: Block, x: States, cache: KVCache, position_ids: Int[Array, " B"]
) -> tuple[States, KVCache]:
    def over_the_cache(query: Heads, key: Heads, value: Heads) -> Heads:
        nonlocal cache
        heads, cache = attend_next(query, key, value, cache, position_ids)
        return heads

    x = block(x, over_the_cache)
    return x, cache
