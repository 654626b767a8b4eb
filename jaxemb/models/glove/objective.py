"""GloVe's weighted least squares."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def glove_weight(
    count: Float[Array, "*B"], *, x_max: float = 100.0, alpha: float = 0.75
) -> Float[Array, "*B"]:
    """f(X) = min(1, X / x_max)^alpha (Pennington et al. 2014, eq. 9), and f(0) = 0."""
    log_share = jnp.log(_positive(count)) - jnp.log(x_max)  # A CPU's power function is slow.
    return jnp.where(count > 0, jnp.exp(alpha * jnp.minimum(log_share, 0)), 0)


def glove_loss(
    word: Float[Array, "*B D"],
    context: Float[Array, "*B D"],
    word_bias: Float[Array, "*B"],
    context_bias: Float[Array, "*B"],
    count: Float[Array, "*B"],
    *,
    x_max: float = 100.0,
    alpha: float = 0.75,
) -> Float[Array, "*B"]:
    """f(X) (w.w~ + b + b~ - log X)^2 for each pair (Pennington et al. 2014, eq. 8).

    A count of 0 is padding: its loss and its gradients are 0.
    """
    products = jnp.vecdot(word, context)
    if max(map(jnp.ndim, (word_bias, context_bias, count))) > products.ndim:
        raise ValueError("The biases and counts have one number for each pair, and no last axis.")
    error = products + word_bias + context_bias - jnp.log(_positive(count))
    return glove_weight(count, x_max=x_max, alpha=alpha) * error**2


def _positive(count: Float[Array, "*B"]) -> Float[Array, "*B"]:
    # Masking the result is not enough, since 0 times an infinite gradient is NaN.
    return jnp.where(count > 0, count, 1.0)
