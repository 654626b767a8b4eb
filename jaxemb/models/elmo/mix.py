"""The task's own blend of ELMo's layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


class ScalarMix(nn.Module, kw_only=True):
    """gamma * sum over j of softmax(weights)[j] * h_j (Peters et al. 2018, eq. 1).

    It starts as the mean of the layers. With `normalize`, each h_j is first standardised by itself,
    so that no result depends on the rest of the batch.
    """

    normalize: bool = False

    @nn.compact
    def __call__(self, layers: Float[ArrayLike, "*B L D"]) -> Float[Array, "*B D"]:
        layers = jnp.asarray(layers)
        weights = self.param("weights", nn.initializers.zeros, layers.shape[-2:-1], jnp.float32)
        gamma = self.param("gamma", nn.initializers.ones, (), jnp.float32)
        if self.normalize:
            layers = jax.nn.standardize(layers, variance=layers.var(axis=-1, keepdims=True))
        return gamma * jnp.einsum("l,...ld->...d", jax.nn.softmax(weights), layers)
