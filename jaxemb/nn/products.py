"""A matrix product whose gradient, too, suits a CPU.

XLA's fast CPU kernels take no left factor that is transposed, and one gradient of every product has
such a factor. Copying it into place first costs less than the slower kernel does.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(
    left: Float[Array, "*B M K"], right: Float[Array, "*B K N"], result: Any = None
) -> Float[Array, "*B M N"]:
    """left @ right, in the type `result`."""
    return jnp.matmul(left, right, preferred_element_type=result)


def across_rows(
    left: Float[Array, "*B M K"], right: Float[Array, "*B M N"], result: Any = None
) -> Float[Array, "*B K N"]:
    """left.T @ right."""
    product = functools.partial(jnp.matmul, preferred_element_type=result)

    def with_the_smaller_copied() -> Array:
        # The barrier keeps XLA from folding the copy back into the product.
        if left.size <= right.size:
            return product(jax.lax.optimization_barrier(left.mT), right)
        return product(jax.lax.optimization_barrier(right.mT), left).mT

    return jax.lax.platform_dependent(
        cpu=with_the_smaller_copied, default=lambda: product(left.mT, right)
    )


def _forward(left: Array, right: Array, result: Any) -> tuple[Array, tuple[Array, Array]]:
    return matmul(left, right, result), (left, right)


def _backward(result: Any, factors: tuple[Array, Array], change: Array) -> tuple[Array, Array]:
    left, right = factors
    change = change.astype(jnp.result_type(left, right))
    return (change @ right.mT).astype(left.dtype), across_rows(left, change).astype(right.dtype)


matmul.defvjp(_forward, _backward)
