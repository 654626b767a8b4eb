"""The Huffman tree of hierarchical softmax (Mikolov et al. 2013b, section 2.1)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int


class Paths(NamedTuple):
    """Each word's inner nodes from its leaf up to the root, which is node V - 2.

    A sign is +1 where the path enters the node from its lighter child, -1 where it enters from
    the heavier one, and 0 for the padding after the root.
    """

    nodes: Int[Array | np.ndarray, "V L"]
    signs: Int[Array | np.ndarray, "V L"]


def huffman_paths(counts: Int[np.ndarray, " V"]) -> Paths:
    """Builds the tree for at least two words."""
    size, order = len(counts), np.argsort(-counts, kind="stable")
    counts = np.maximum(counts[order], 1)  # Words that never occur would hang in one long chain.
    root = 2 * size - 2
    weights, parents, signs = counts.tolist(), [root] * (root + 1), [0] * (root + 1)
    # Both queues are sorted already: the leaves from the end, the inner nodes as they are made.
    leaf, inner = size - 1, size
    for node in range(size, root + 1):
        weight = 0
        for sign in (1, -1):
            if leaf >= 0 and (inner == node or weights[leaf] < weights[inner]):
                child, leaf = leaf, leaf - 1
            else:
                child, inner = inner, inner + 1
            parents[child], signs[child] = node, sign
            weight += weights[child]
        weights.append(weight)

    parent_of, sign_of = np.array(parents, np.int32), np.array(signs, np.int8)
    levels: list[np.ndarray] = [order.argsort()]
    while (levels[-1] != root).any():
        levels.append(parent_of[levels[-1]])
    children = np.stack(levels[:-1], axis=1)
    return Paths(parent_of[children] - size, sign_of[children])
