"""The losses that teach one vector for a text."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxemb.nn.linear import product
from jaxemb.nn.losses import cross_entropy

_MASKED = -1e30
_TINY = 1e-12


def normalize(vectors: Float[Array, "*N D"]) -> Float[Array, "*N D"]:
    """To length 1. A vector of zeros stays one, and gets no gradient."""
    squares = jnp.sum(vectors**2, axis=-1, keepdims=True)
    return vectors * jnp.where(squares > 0, jax.lax.rsqrt(jnp.maximum(squares, _TINY**2)), 0)


def info_nce(
    queries: Float[Array, "Q D"],
    documents: Float[Array, "C D"],
    positives: Int[Array, " Q"],
    are_negatives: Bool[Array, "#Q C"],
    scale: float,
) -> Float[Array, " Q"]:
    """Each query's cross-entropy of its positive among its negatives, by `scale` times the cosine.

    This is InfoNCE (van den Oord et al. 2018), or the multiple negatives ranking loss.
    """
    cosines = product("qd,cd->qc", normalize(queries), normalize(documents), jnp.float32)
    counted = are_negatives | (positives[:, None] == jnp.arange(len(documents))[None])
    return cross_entropy(jnp.where(counted, scale * cosines, _MASKED), positives)


def cosent(
    cosines: Float[Array, " N"], ratings: Float[Array, " N"], real: Bool[Array, " N"], scale: float
) -> Float[Array, ""]:
    """log(1 + sum of exp(scale (cos_i - cos_j)) over all pairs i rated below j) (Su 2022)."""
    is_below = (ratings[:, None] < ratings[None]) & real[:, None] & real[None]
    gaps = jnp.where(is_below, scale * (cosines[:, None] - cosines[None]), _MASKED)
    return jax.nn.logsumexp(jnp.append(gaps, 0))
