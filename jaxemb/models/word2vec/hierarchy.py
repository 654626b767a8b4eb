"""Skip-gram's loss under hierarchical softmax, with about half the rows of padded paths.

The few nodes at the top of the tree are on most paths, so a block has each of them once. The rest
of its tokens' paths lie end to end.
"""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.batching import round_up
from jaxemb.models.word2vec.objective import Paths
from jaxemb.nn.linear import inner_products, matmul
from jaxemb.nn.losses import softplus

TOP_NODES = 16
_SPARE_DEVIATIONS = 3


class PackedPaths(NamedTuple):
    """`lower` counts the nodes of each path that are below the top, whose signs are in `top`."""

    nodes: Int[Any, "V L"]
    signs: Int[Any, "V L"]
    lower: Int[Any, " V"]
    top: Int[Any, "V M"]

    @classmethod
    def of(cls, paths: Paths) -> Self:
        nodes, signs = map(np.asarray, paths)
        first = max(0, len(nodes) - 1 - TOP_NODES)  # Nodes are numbered by their weight.
        words, levels = np.nonzero((nodes >= first) & (signs != 0))
        top = np.zeros((len(nodes), len(nodes) - 1 - first), np.int8)
        top[words, nodes[words, levels] - first] = signs[words, levels]
        return cls(nodes, signs, ((nodes < first) & (signs != 0)).sum(axis=1, dtype=np.int32), top)

    def room_for(self, length: int, uses: Float[np.ndarray, " V"]) -> int:
        """The lower nodes that nearly every block of so many tokens stays within."""
        mean = np.average(self.lower, weights=uses)
        variance = np.average((self.lower - mean) ** 2, weights=uses)
        usual = math.ceil(length * mean + _SPARE_DEVIATIONS * math.sqrt(length * variance))
        return round_up(min(usual, length * int(self.lower.max())), 8)

    def of_block(
        self, tokens: Int[Array, " T"], room: int
    ) -> tuple[Int[Array, " N"], Float[Array, "N T"]]:
        """A block's nodes, and their signs on each token's path.

        If they exceed `room`, each path keeps its lowest, which other words train least.
        """
        nodes, signs, lower, top = map(jnp.asarray, self)
        counts = lower[tokens]
        counts = jnp.where(counts.sum() > room, jnp.minimum(counts, room // len(tokens)), counts)
        ends, slots = counts.cumsum(), jnp.arange(room)
        owners = jnp.sum(slots[:, None] >= ends[None], axis=1)
        words, starts = (own.at[owners].get(mode="clip") for own in (tokens, ends - counts))
        ids, own = (part.at[words, slots - starts].get(mode="clip") for part in (nodes, signs))
        on_path = jnp.where(owners[:, None] == jnp.arange(len(tokens))[None], own[:, None], 0)
        top_ids = jnp.arange(len(nodes) - 1 - top.shape[1], len(nodes) - 1, dtype=ids.dtype)
        return jnp.append(ids, top_ids), jnp.vstack([on_path, top[tokens].T]).astype(jnp.float32)


def tree_loss(
    inputs: Float[Array, "T D"],
    outputs: Float[Array, "N D"],
    signs: Float[Array, "N T"],
    context: Float[Array, "T T"],
    dtype: Any = jnp.float32,
) -> Float[Array, ""]:
    """`word2vec_loss` for these nodes, by softplus(-x) = softplus(x) - x."""
    weights, of_positives = (matmul(x, context, dtype) for x in (jnp.abs(signs), signs.clip(0)))
    scores = inner_products(outputs, inputs, dtype)
    return jnp.sum(weights * softplus(scores) - of_positives * scores)
