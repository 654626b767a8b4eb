"""A transformer's `attention_fn`: it chooses the kernel, and keeps packed texts apart."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxemb.nn.attention import AttentionMask, Heads, attend
from jaxemb.nn.dropout import DropoutKeys, fork
from jaxemb.nn.fused_attention import attend_fused

AttentionFn = Callable[[Heads, Heads, Heads], Heads]

_FIRST_BUCKET = 3  # A block's dropout takes the branches before it.


class LengthBuckets(NamedTuple):
    """An attention mask for packed rows, with windows in a few widths that each hold a whole text.

    Attention within those costs less than within the rows. `windows` count through the rows, and
    `back` through the windows, end to end.
    """

    segment_ids: Any
    windows: tuple[Int[Any, "N W"], ...]
    back: Int[Any, "B T"]


class Biased(NamedTuple):
    """An attention mask, and a table of what each head adds to a score for the distance."""

    attention_mask: AttentionMask | LengthBuckets
    relative_bias: Float[Array, "buckets H"]


AnyMask = AttentionMask | LengthBuckets | Biased


@dataclass(frozen=True)
class SelfAttention:
    """Equal ones share a traced block."""

    causal: bool
    dropout: float
    fused: bool

    def given(self, attention_mask: AnyMask, keys: DropoutKeys) -> Any:
        """An AttentionFn that can be an argument of a jitted function."""
        return jax.tree_util.Partial(self, attention_mask, keys)

    def __call__(self, attention_mask: AnyMask, keys: DropoutKeys, *qkv: Heads) -> Heads:
        mask, bias = (
            attention_mask if isinstance(attention_mask, Biased) else (attention_mask, None)
        )
        if isinstance(mask, LengthBuckets):
            return self._in_buckets(mask, bias, keys, *qkv)
        plain = functools.partial(
            attend, dropout=self.dropout, dropout_keys=fork(keys, 0), relative_bias=bias
        )
        may_fuse = self.fused and bias is None and (keys is None or not self.dropout)
        kernel: Any = attend_fused if may_fuse else plain
        return kernel(*qkv, mask, causal=self.causal)

    def _in_buckets(
        self, buckets: LengthBuckets, bias: Any, keys: DropoutKeys, *qkv: Heads
    ) -> Heads:
        found = []
        for index, windows in enumerate(buckets.windows):
            drawn = fork(keys, _FIRST_BUCKET + index)
            drawn = None if keys is None else jax.random.split(drawn[0], len(windows))
            segment_ids = jnp.take(buckets.segment_ids, windows, mode="clip")
            mask = segment_ids if bias is None else Biased(segment_ids, bias)
            heads = self(mask, drawn, *(heads_at(part, windows) for part in qkv))
            found.append(heads.swapaxes(1, 2).reshape(1, -1, heads.shape[1], heads.shape[3]))
        return take_tokens(jnp.concatenate(found, axis=1), buckets.back).swapaxes(1, 2)


def take_tokens(values: Float[Array, "B T ..."], indices: Int[Any, "..."]) -> Float[Array, "..."]:
    """`indices` count through the rows end to end."""
    return jnp.take(values.reshape(-1, *values.shape[2:]), indices, axis=0, mode="clip")


def heads_at(heads: Heads, indices: Int[Any, "N W"]) -> Float[Array, "N H W d"]:
    return take_tokens(heads.swapaxes(1, 2), indices).swapaxes(1, 2)
