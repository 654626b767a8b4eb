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
    """Gives each pair's weighted squared error (Pennington et al. 2014, eq. 8).

    It is `f(count) * (word @ context + word_bias + context_bias - log(count)) ** 2`, where
    `f(count) = min(1, count / x_max) ** alpha`.

    Args:
        word: The words' vectors [B, D].
        context: Their contexts' vectors [B, D].
        word_bias: The words' biases [B].
        context_bias: The contexts' biases [B].
        count: How often each pair co-occurs [B]. A count of 0 is padding, with no loss or gradient.
        x_max: The count from which a pair has its full weight.
        alpha: The exponent of the weight below that count.

    Returns:
        The losses [B].

    Example:
        >>> import jax.numpy as jnp
        >>> vectors, biases, counts = jnp.zeros((2, 32)), jnp.zeros(2), jnp.array([250.0, 0.0])
        >>> losses = jaxemb.glove_loss(vectors, vectors, biases, biases, counts)
        >>> [round(loss, 2) for loss in losses.tolist()]  # The first is log(250) ** 2.
        [30.49, 0.0]
    """
    products = jnp.vecdot(word, context)
    if max(map(jnp.ndim, (word_bias, context_bias, count))) > products.ndim:
        raise ValueError("The biases and counts have one number for each pair, and no last axis.")
    error = products + word_bias + context_bias - jnp.log(_positive(count))
    return glove_weight(count, x_max=x_max, alpha=alpha) * error**2


def _positive(count: Float[Array, "*B"]) -> Float[Array, "*B"]:
    # Masking the result is not enough, since 0 times an infinite gradient is NaN.
    return jnp.where(count > 0, count, 1.0)
