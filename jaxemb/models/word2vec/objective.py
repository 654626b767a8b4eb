"""word2vec's loss over one block of T consecutive tokens, as pure functions.

All four variants are sums of the same term, -log sigmoid(sign * hidden . output). A token is
predicted through L outputs of its own: its output vector (L = 1) under negative sampling, or the
nodes on its path under hierarchical softmax. The block also shares K noise outputs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.models.word2vec.data import PADDING, Blocks
from jaxemb.nn.linear import across_rows, matmul
from jaxemb.nn.losses import softplus


class Paths(NamedTuple):
    """Each word's inner nodes from its leaf up to the root, which is node V - 2.

    A sign is +1 where the path enters the node from its lighter child, -1 where it enters from
    the heavier one, and 0 for the padding after the root.
    """

    nodes: Int[Array | np.ndarray, "V L"]
    signs: Int[Array | np.ndarray, "V L"]


class Word2VecTerms(NamedTuple):
    """Which terms the loss of a block of T tokens has, and how much each weighs.

    Attributes:
        context: An array [T, T], in which `context[j, i]` is the weight of token i in the context
            of token j.
        signs: +1 or -1 for each of a token's L own outputs, and 0 for padding [T, L]. L is 1 for
            negative sampling, and a path's length for hierarchical softmax.
        noise: An array [T, K], in which `noise[j, k]` is the weight of negative sample k each time
            that token j is predicted.

    Example:
        >>> import jax.numpy as jnp
        >>> terms = jaxemb.Word2VecTerms(
        ...     context=1 - jnp.eye(3),  # Each token is context for the two others,
        ...     signs=jnp.ones((3, 1)),  # is predicted through one output row of its own,
        ...     noise=jnp.ones((3, 2)),  # and is set against both negative samples.
        ... )
    """

    context: Float[Array, "T T"]
    signs: Float[Array, "T L"]
    noise: Float[Array, "T K"]


def word2vec_loss(
    inputs: Float[Array, "T D"],
    outputs: Float[Array, "N D"],
    terms: Word2VecTerms,
    *,
    mode: str = "skipgram",
    whole_gradient: bool = False,
    dtype: Any = jnp.float32,
) -> Float[Array, ""]:
    """Sums the loss of one block of T tokens (Mikolov et al. 2013b, eq. 3 and 4).

    Args:
        inputs: The tokens' input vectors [T, D].
        outputs: The output vectors [T * L + K, D], which are each token's own and then those of the
            negative samples.
        terms: The `Word2VecTerms`.
        mode: "skipgram", in which each context word predicts the token, or "cbow", in which their
            mean does.
        whole_gradient: Whether each of CBOW's n context words gets the mean's whole gradient, and
            not 1/n of it. That is no longer the loss's derivative, but it is the C tool's update,
            and gives better analogies.
        dtype: The type to which the factors of matrix products are rounded.

    Returns:
        The total, as a scalar.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> module = jaxemb.Word2Vec(vocab_size=1000, dim=32)
        >>> tokens, noise = jnp.array([4, 8, 15]), jnp.array([16, 23])
        >>> inputs, variables = module.init_with_output(jax.random.key(0), tokens)
        >>> outputs = variables["params"]["outputs"][jnp.concatenate([tokens, noise])]
        >>> terms = jaxemb.Word2VecTerms(1 - jnp.eye(3), jnp.ones((3, 1)), jnp.ones((3, 2)))
        >>> loss = jax.jit(jaxemb.word2vec_loss)(inputs, outputs, terms)
        >>> round(float(loss), 3)  # Six pairs of three coin tosses, so 18 log 2.
        12.477
    """
    length, depth = terms.signs.shape
    if mode == "skipgram":
        weights, signs = _skipgram_weights(terms, dtype)
        return jnp.sum(weights * softplus(-signs[None, :] * matmul(inputs, outputs.T, dtype)))
    if mode != "cbow":
        raise ValueError(f"mode must be 'skipgram' or 'cbow', not {mode!r}.")

    sizes = terms.context.sum(axis=1, keepdims=True)
    total = matmul(terms.context, inputs, dtype)
    hidden = total / jnp.where(sizes > 0, sizes, 1)
    if whole_gradient:
        hidden = jax.lax.stop_gradient(hidden) + (total - jax.lax.stop_gradient(total))
    own, noise = jnp.split(outputs, [length * depth])
    own_scores = jnp.einsum("tld,td->tl", own.reshape(length, depth, -1), hidden)
    own_weights, noise_weights = _cbow_weights(terms)
    own_loss = jnp.sum(own_weights * softplus(-terms.signs * own_scores))
    return own_loss + jnp.sum(noise_weights * softplus(matmul(hidden, noise.T, dtype)))


def _skipgram_weights(
    terms: Word2VecTerms, dtype: Any
) -> tuple[Float[Array, "T N"], Float[Array, " N"]]:
    """The weight of each input against each output, and each output's sign."""
    own = terms.context.T[:, :, None] * jnp.abs(terms.signs)[None]
    noise = across_rows(terms.context, terms.noise, dtype)
    weights = jnp.concatenate([own.reshape(len(own), -1), noise], axis=1)
    return weights, jnp.concatenate(
        [terms.signs.ravel(), -jnp.ones(terms.noise.shape[1], jnp.float32)]
    )


def _cbow_weights(terms: Word2VecTerms) -> tuple[Float[Array, "T L"], Float[Array, "T K"]]:
    has_context = terms.context.any(axis=1, keepdims=True)
    return has_context * jnp.abs(terms.signs), has_context * terms.noise


def row_loads(
    terms: Word2VecTerms, *, mode: str, dtype: Any = jnp.float32
) -> tuple[Float[Array, " T"], Float[Array, " N"]]:
    """The total weight of the terms that move each input row and each output row."""
    if mode == "skipgram":
        weights, _ = _skipgram_weights(terms, dtype)
        return weights.sum(axis=1), weights.sum(axis=0)
    own, noise = _cbow_weights(terms)
    each_token = own.sum(axis=1, keepdims=True) + noise.sum(axis=1, keepdims=True)
    outputs = jnp.concatenate([own.ravel(), noise.sum(axis=0)])
    return jnp.sum(each_token * terms.context, axis=0), outputs


def crowding(block: Blocks) -> Float[Array, " T"]:
    """What each token's loads are multiplied by: its other uses in the block, and at least 1.

    A walk between two nodes, or a line that repeats itself, gives a row the same few partners
    again and again. Their gradients add up in one direction, and overshoot far sooner.
    """
    tokens = jnp.asarray(block.tokens)
    are_same = (tokens[:, None] == tokens[None]) & (jnp.asarray(block.lines) != PADDING)[None]
    return jnp.maximum(1, are_same.sum(axis=1, dtype=jnp.float32) - 1)


def predictions(terms: Word2VecTerms, *, mode: str) -> Float[Array, ""]:
    """How many times a token is predicted: what the summed loss is divided by."""
    if mode == "skipgram":
        return terms.context.sum()
    return terms.context.any(axis=1).sum(dtype=jnp.float32)


def block_terms(
    block: Blocks, paths: Paths | None, *, window: int, negative: int, mode: str
) -> tuple[Int[Array, " N"], Word2VecTerms]:
    """The ids of one block's outputs, and its terms. `paths` selects hierarchical softmax."""
    tokens, noise = jnp.asarray(block.tokens), jnp.asarray(block.noise)
    context = context_of(block, window=window, mode=mode)
    if paths is not None:
        signs = jnp.asarray(paths.signs)[tokens].astype(jnp.float32)
        no_noise = jnp.zeros((len(tokens), 0), jnp.float32)
        return jnp.asarray(paths.nodes)[tokens].ravel(), Word2VecTerms(context, signs, no_noise)
    # K shared words stand in for `negative` fresh ones. A draw equal to the token is skipped.
    noise_weights = (tokens[:, None] != noise[None, :]) * jnp.float32(negative / len(noise))
    signs = jnp.ones((len(tokens), 1), jnp.float32)
    return jnp.concatenate([tokens, noise]), Word2VecTerms(context, signs, noise_weights)


def context_of(block: Blocks, *, window: int, mode: str) -> Float[Array, "T T"]:
    lines = jnp.asarray(block.lines)
    together = (lines[:, None] == lines[None, :]) & (lines != PADDING)[:, None]
    if mode == "skipgram":
        return together * expected_window(len(lines), window)
    distance = _distances(len(lines))
    inside = (distance > 0) & (distance <= jnp.asarray(block.radii)[:, None])
    return (together & inside).astype(jnp.float32)


def expected_window(length: int, window: int) -> Float[np.ndarray, "T T"]:
    """Skip-gram's weight for each pair of positions, in place of drawing a radius.

    A radius uniform on 1..W reaches distance k with probability (W - k + 1) / W. A block of T
    tokens holds such a pair with probability (T - k) / T, and dividing by that makes up for it.
    """
    distance = _distances(length)
    reached = np.where(distance > 0, np.maximum(window - distance + 1, 0) / window, 0)
    return (reached * length / (length - distance)).astype(np.float32)


def _distances(length: int) -> Int[np.ndarray, "T T"]:
    return np.abs(np.subtract.outer(np.arange(length), np.arange(length)))


def huffman_paths(counts: Int[np.ndarray, " V"]) -> Paths:
    """The Huffman tree of two words or more (Mikolov et al. 2013b, section 2.1)."""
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
