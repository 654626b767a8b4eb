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
    """The sum of -log P(w_t | w_(t-n+1), ..., w_(t-1)), and the number of its terms.

    Each row's last word is its target. A `key`, or one for each row, turns dropout on. Without
    `sampling`, the softmax is exact.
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
