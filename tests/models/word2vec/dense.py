"""word2vec's loss on whole tables, which training takes on gathered rows."""

import functools

import jax
import jax.numpy as jnp

from jaxemb.models.word2vec.objective import block_terms, predictions, word2vec_loss


def batch_loss(params, blocks, paths=None, *, window=5, negative=5, mode="skipgram"):
    """The summed loss of a batch of blocks, and the number of predictions in it."""
    terms_of = functools.partial(
        block_terms, paths=paths, window=window, negative=negative, mode=mode
    )
    output_ids, terms = jax.vmap(terms_of)(blocks)
    inputs = jnp.take(params["inputs"], blocks.tokens, axis=0)
    outputs = jnp.take(params["outputs"], output_ids, axis=0)
    losses = jax.vmap(functools.partial(word2vec_loss, mode=mode))(inputs, outputs, terms)
    return losses.sum(), jax.vmap(functools.partial(predictions, mode=mode))(terms).sum()
