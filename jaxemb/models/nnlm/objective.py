"""The NNLM's examples, and its loss on them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxemb.data.batches import Windows
from jaxemb.data.corpus import LINE_END, Corpus
from jaxemb.models.nnlm.model import NNLM
from jaxemb.nn.dropout import row_keys
from jaxemb.nn.losses import Sampler, summed
from jaxemb.trained import Params


def within_lines(corpus: Corpus, windows: Windows) -> Windows:
    """From stored ids to words. Where a line has too few before a target, `</s>` fills in."""
    backwards = windows.tokens[..., -2::-1]
    backwards[np.logical_or.accumulate(backwards == LINE_END, axis=-1)] = LINE_END
    return windows._replace(tokens=corpus.as_words(windows.tokens))


def nnlm_loss(
    module: NNLM,
    params: Params,
    ngrams: Int[ArrayLike, "B N"],
    key: Any = None,
    *,
    loss_mask: Bool[ArrayLike, " B"] | None = None,
    sampling: tuple[Sampler, PRNGKeyArray] | None = None,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Sums the cross-entropy of each n-gram's last word, given the words before it.

    Args:
        module: An `NNLM`.
        params: Its parameters.
        ngrams: Ids [B, window + 1].
        key: A random key, or one for each row, which turns dropout on.
        loss_mask: Which rows count [B]. By default all do.
        sampling: A sampler and a key for a sampled softmax. Without them, the softmax is exact.

    Returns:
        The total loss and the number of targets, as `jaxemb.training.dense` takes them.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> module = jaxemb.NNLM(vocab_size=1000, dim=32, window=3, hidden=32)
        >>> ngrams = jnp.array([[4, 8, 15, 16]])
        >>> params = module.init(jax.random.key(0), ngrams[:, :-1])["params"]
        >>> total, count = jaxemb.nnlm_loss(module, params, ngrams)
        >>> int(count), round(float(total / count))  # About log 1000.
        (1, 7)
    """
    apply: Any = functools.partial(module.apply, {"params": params})
    contexts, targets = jnp.asarray(ngrams)[:, :-1], jnp.asarray(ngrams)[:, -1]

    def dropped(context: Array, key: Any) -> Array:
        return apply(context, deterministic=False, rngs={"dropout": key}, method="features")

    # Only this is mapped: the softmax's gradient would give each example a copy of its weights.
    if key is None:
        features = apply(contexts, method="features")
    else:
        features = jax.vmap(dropped)(contexts, row_keys(key, len(contexts)))
    if sampling:
        sampler, draw = sampling
        losses = sampler.losses(draw, features, targets, functools.partial(apply, method="outputs"))
    else:
        logits = apply(features, method="logits")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return summed(losses, jnp.ones(len(losses), bool) if loss_mask is None else loss_mask)
