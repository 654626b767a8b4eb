"""GPT's loss, and the windows in which a text is scored."""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxemb.data.corpus import Corpus
from jaxemb.models.gpt.model import GPT
from jaxemb.nn.dropout import row_keys
from jaxemb.nn.losses import cross_entropy, linear_cross_entropy, summed
from jaxemb.nn.quantised import OUTPUT
from jaxemb.trained import Params


def gpt_loss(
    module: GPT,
    params: Params,
    tokens: Int[ArrayLike, "B T1"],
    key: Any = None,
    *,
    loss_mask: Bool[ArrayLike, "B ..."] | None = None,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Sums the cross-entropy of each token given those before it (Radford et al. 2018, eq. 1).

    Args:
        module: A `GPT`.
        params: Its parameters.
        tokens: Ids [B, T + 1]. Each one after the first is a target.
        key: A random key, or one for each row, which turns dropout on.
        loss_mask: Which targets count [B, T]. By default all do.

    Returns:
        The total loss and the number of targets, as `jaxemb.training.dense` takes them.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> module = jaxemb.GPT(vocab_size=1000, dim=32, layers=1, heads=2)
        >>> tokens = jnp.array([[4, 8, 15, 16, 23]])
        >>> params = module.init(jax.random.key(0), tokens[:, :-1])["params"]
        >>> total, count = jaxemb.gpt_loss(module, params, tokens)
        >>> int(count), round(float(total / count))  # About log 1000.
        (4, 7)
    """
    tokens = jnp.asarray(tokens)
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    counted = jnp.broadcast_to(True if loss_mask is None else loss_mask, targets.shape)
    keys = row_keys(key, len(tokens))
    states: Any = module.apply({"params": params}, inputs, keys=keys, method="states")
    if OUTPUT in params:
        return summed(cross_entropy(params[OUTPUT].logits(states[-1]), targets), counted)
    total = linear_cross_entropy(states[-1], params["tokens"], targets, counted, module.dtype)
    return total, jnp.sum(counted, dtype=jnp.float32)


def scored_tokens(corpus: Corpus) -> int:
    """All but the first, which nothing predicts, and the end of text that closes the corpus."""
    last = corpus.take(np.array([corpus.summary.ids - 1]))[0]
    return corpus.summary.ids - 1 - int(last == corpus.vocabulary.subwords.id("eos_token"))


def scoring_windows(
    corpus: Corpus, *, context: int, stride: int, rows: int
) -> Iterator[tuple[Int[np.ndarray, "B T1"], Bool[np.ndarray, "B T"]]]:
    """Windows start `stride` apart, and each scores the tokens that the one before did not reach.

    Below a stride of `context`, these are the windows of transformers' guide to perplexity.
    """
    stop, reach = scored_tokens(corpus) + 1, max(context, stride + 1)
    windows = 1 + math.ceil(max(0, stop - reach) / stride)
    for first in range(0, windows, rows):
        starts = (first + np.arange(rows))[:, None] * stride
        positions = starts + np.arange(context + 1)
        targets, reached = positions[:, 1:], np.where(starts > 0, starts - stride + reach, 0)
        scored = (reached <= targets) & (targets < np.minimum(starts + reach, stop))
        yield corpus.take(positions), scored
