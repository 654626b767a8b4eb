"""Linear maps and matrix products, each with the gradient that suits the platform.

Weights are stored [out, in], as the table of tokens is. An accelerator is fast only if both factors
are bfloat16, and JAX's own gradient of a product with a float32 result has a float32 factor, so in
mixed precision the result's gradient is rounded first. XLA's fast CPU kernels take no left factor
that is transposed, as one gradient of every product has, so that is copied into place first.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxemb.distributed import parallel
from jaxemb.nn.quantised import Quantised

_FEW_ROWS = 128


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shard:
    """One device's part of a matrix. `gather(part, dtype)` fetches the rest from the others."""

    part: Array
    gather: Callable[[Array, Any], Array] = field(metadata={"static": True})


def project(
    inputs: Float[Array, "*B I"], weights: Float[Array, "O I"], dtype: Any, result: Any
) -> Float[Array, "*B O"]:
    """inputs @ weights.T, with the factors in `dtype` and the product in `result`."""
    if result != dtype:
        return product("...i,oi->...o", inputs, weights, dtype)
    rows, weights = inputs.reshape(-1, inputs.shape[-1]).astype(dtype), weights.astype(dtype)

    def plain() -> Array:
        return jnp.matmul(rows, weights.T, preferred_element_type=result)

    def weights_first() -> Array:
        # For a few rows, as in generation, a CPU takes this order in about half the time.
        # The barrier keeps XLA from turning it round again.
        turned = jnp.matmul(weights, rows.T, preferred_element_type=result)
        return jax.lax.optimization_barrier(turned).T

    few = len(rows) <= _FEW_ROWS
    outputs = jax.lax.platform_dependent(cpu=weights_first, default=plain) if few else plain()
    return outputs.reshape(*inputs.shape[:-1], len(weights))


class Linear(nn.Module):
    features: int
    scale: float  # Of the first weights.
    dtype: Any = jnp.float32
    longest_sum: int | None = None  # Adding up in runs of so many terms rounds less.

    @nn.compact
    def __call__(self, inputs: Float[Array, "*B I"]) -> Float[Array, "*B O"]:
        shape, dtype = (self.features, inputs.shape[-1]), self.dtype
        shard: Any = self.get_variable("params", "weights")
        if isinstance(shard, Quantised):
            outputs = shard.project(inputs)
        elif isinstance(shard, Shard):
            # The gradient gathers the matrix again, so that no device keeps it meanwhile.
            outputs = jax.checkpoint(
                lambda inputs, part: project(inputs, shard.gather(part, dtype), dtype, dtype)
            )(inputs.astype(dtype), shard.part)
        else:
            weights = self.param("weights", nn.initializers.normal(self.scale), shape, jnp.float32)
            step = self.longest_sum or shape[1]
            runs = [slice(start, start + step) for start in range(0, shape[1], step)]
            parts = (project(inputs[..., run], weights[:, run], dtype, dtype) for run in runs)
            outputs = functools.reduce(jnp.add, parts)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        return outputs + jnp.broadcast_to(bias.astype(dtype), outputs.shape)


@functools.cache
def linear_in(dtype: Any, longest_sum: int | None) -> Callable[[int, float], Linear]:
    """Equal arguments give one function, so that modules which hold it are equal."""
    return functools.partial(Linear, dtype=dtype, longest_sum=longest_sum)


def product(pattern: str, left: Array, right: Array, dtype: Any) -> Array:
    """`einsum` in mixed precision: the factors are rounded to `dtype`, and the result is float32.

    The gradient's products are taken likewise. Each index must be in two of the three arrays.
    """
    if dtype == jnp.float32:
        return _rounded_product(pattern, left, right, dtype)
    return _mixed_product(pattern, left, right, dtype)


def _rounded_product(
    pattern: str, left: Array, right: Array, dtype: Any, result: Any = jnp.float32
) -> Array:
    return jnp.einsum(
        pattern, left.astype(dtype), right.astype(dtype), preferred_element_type=result
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def _mixed_product(pattern: str, left: Array, right: Array, dtype: Any) -> Array:
    return _rounded_product(pattern, left, right, dtype)


def _mixed_forward(pattern: str, left: Array, right: Array, dtype: Any) -> tuple[Array, Any]:
    return _rounded_product(pattern, left, right, dtype), (left, right)


def _mixed_backward(pattern: str, dtype: Any, factors: Any, change: Array) -> tuple[Array, Array]:
    (left, right), (first, second, result) = factors, pattern.replace("->", ",").split(",")
    return (
        _rounded_product(f"{result},{second}->{first}", change, right, dtype, left.dtype),
        _rounded_product(f"{result},{first}->{second}", change, left, dtype, right.dtype),
    )


_mixed_product.defvjp(_mixed_forward, _mixed_backward)


def matmul(
    left: Float[Array, "*B M K"], right: Float[Array, "*B K N"], dtype: Any = jnp.float32
) -> Float[Array, "*B M N"]:
    """left @ right, with the factors rounded to `dtype`."""
    if dtype == jnp.float32 and parallel.for_cpu():
        return _cpu_matmul(left, right)
    return product("...mk,...kn->...mn", left, right, dtype)


def across_rows(
    left: Float[Array, "*B M K"], right: Float[Array, "*B M N"], dtype: Any = jnp.float32
) -> Float[Array, "*B K N"]:
    """left.T @ right, with the factors rounded to `dtype`."""
    if dtype != jnp.float32 or not parallel.for_cpu():
        return product("...mk,...mn->...kn", left, right, dtype)
    # The smaller is copied. The barrier keeps XLA from folding the copy back into the product.
    if left.size <= right.size:
        return jax.lax.optimization_barrier(left.mT) @ right
    return (jax.lax.optimization_barrier(right.mT) @ left).mT


@jax.custom_vjp
def _cpu_matmul(left: Array, right: Array) -> Array:
    return left @ right


_cpu_matmul.defvjp(
    lambda left, right: (left @ right, (left, right)),
    lambda factors, change: (change @ factors[1].mT, across_rows(factors[0], change)),
)


def inner_products(
    many: Float[Array, "*B M K"], few: Float[Array, "*B N K"], dtype: Any = jnp.float32
) -> Float[Array, "*B M N"]:
    """many @ few.T, for small matrices, with the factors rounded to `dtype`."""
    if dtype == jnp.float32 and parallel.for_cpu():
        return _cpu_inner_products(many, few)
    return product("...mk,...nk->...mn", many, few, dtype)


@jax.custom_vjp
def _cpu_inner_products(many: Array, few: Array) -> Array:
    """The kernel's own transposing takes twice as long as the product, so XLA copies instead."""
    return many @ jax.lax.optimization_barrier(few.mT)


_cpu_inner_products.defvjp(
    lambda many, few: (_cpu_inner_products(many, few), (many, few)),
    lambda factors, change: (change @ factors[1], across_rows(change, factors[0])),
)
