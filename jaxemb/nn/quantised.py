"""Weights in int8, for answering. Inputs are quantised as they come, each row by its own scale.

A few columns of a transformer's states and weights are far larger than the rest, and would take all
of int8's range. So both factors are first rotated by small Hadamard matrices, which spreads those
out and leaves the product as it is (Ashkboos et al. 2024).
"""

import functools
import math
import timeit
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8

OUTPUT = "quantised_output"  # Among a transformer's parameters.

_ROTATED_TOGETHER = 16
_LEAST_GAIN = 1.2
_LEAST_SPREAD = 0.1  # As a share of the median.
_TINY = 1e-30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantised:
    """A matrix [O, I]. XLA's CPU has fast kernels for only two forms of the product: one row times
    the transposed matrix, and any left factor times a right one that is not transposed.

    So for `many_rows` the codes are stored [I, O], and otherwise a few rows go on the right.
    """

    codes: Int8[Array, "A B"]
    scales: Float[Array, " O"]
    many_rows: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, weights: Float[Any, "O I"], *, many_rows: bool) -> Self:
        codes, scales = _quantised_weights(weights, many_rows)
        return cls(codes, scales, many_rows)

    def project(self, inputs: Float[Array, "*B I"]) -> Float[Array, "*B O"]:
        rows, scales = _quantised(inputs.reshape(-1, inputs.shape[-1]))
        multiply = functools.partial(jnp.matmul, preferred_element_type=jnp.int32)
        if self.many_rows or len(rows) == 1:
            sums = multiply(rows, self.codes if self.many_rows else self.codes.T)
        else:
            barrier = jax.lax.optimization_barrier
            sums = barrier(multiply(self.codes, barrier(rows.T))).T
        return (sums * scales[:, None] * self.scales[None]).reshape(*inputs.shape[:-1], -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantisedOutput:
    """The logits of a tied table, but for a constant that the softmax ignores.

    GPT-2's last states have columns hundreds of times the others, so the last norm's scale and
    bias are moved into the table.
    """

    table: Quantised
    centre: Float[Array, " D"]
    spread: Float[Array, " D"]
    bias: Float[Array, " V"]

    @classmethod
    def of(cls, tokens: Float[Any, "V D"], norm: Any) -> Self:
        gains, centred = np.abs(norm["scale"]), tokens - tokens.mean(axis=0, keepdims=True)
        spread = jnp.asarray(np.maximum(gains, _LEAST_SPREAD * np.median(gains) + _TINY))
        table = Quantised.of(centred * spread[None], many_rows=False)
        return cls(table, norm["bias"], spread, centred @ norm["bias"])

    def logits(self, states: Float[Array, "*B D"]) -> Float[Array, "*B V"]:
        rows = (states.reshape(-1, len(self.centre)) - self.centre[None]) / self.spread[None]
        return (self.table.project(rows) + self.bias[None]).reshape(*states.shape[:-1], -1)


def quantise_blocks(params: dict[str, Any], *, many_rows: bool) -> dict[str, Any]:
    """A transformer's parameters, with the matrices of its blocks in int8."""

    def quantise(path: Any, leaf: Any) -> Any:
        is_matrix = path[0].key.startswith("block_") and path[-1].key == "weights"
        return Quantised.of(leaf, many_rows=many_rows) if is_matrix else leaf

    return jax.tree.map_with_path(quantise, params)


def quantise_decoder(params: dict[str, Any]) -> dict[str, Any]:
    """Likewise for a few rows at a time, and with the output too."""
    last = sum(name.startswith("block_") for name in params) - 1
    norm = params.get("final_norm") or params[f"block_{last}"]["mlp_norm"]
    output = QuantisedOutput.of(params["tokens"], norm)
    return quantise_blocks(params, many_rows=False) | {OUTPUT: output}


@functools.cache
def is_faster(*, many_rows: bool) -> bool:
    """Whether int8 beats float32 on this device, by timing both.

    One row is bound by reading the weights, so it nearly always does. Many are bound by arithmetic,
    and gain only from instructions for int8, such as VNNI.
    """
    rows, outputs, inputs = (1024, 1536, 384) if many_rows else (1, 16_384, 768)
    x, weights = (jax.device_put(np.ones((size, inputs), np.float32)) for size in (rows, outputs))
    codes = Quantised.of(weights, many_rows=many_rows)
    exact = functools.partial(jax.jit(lambda weights, x: x @ weights.T), weights, x)
    quantised = functools.partial(jax.jit(Quantised.project), codes, x)

    def seconds(work: Any) -> float:
        return min(timeit.repeat(lambda: work().block_until_ready(), number=1, repeat=8))

    return seconds(exact) > _LEAST_GAIN * seconds(quantised)


def _quantised(rows: Float[Array, "N I"]) -> tuple[Int8[Array, "N I"], Float[Array, " N"]]:
    size = math.gcd(rows.shape[1], _ROTATED_TOGETHER)
    hadamard = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) / size**0.5
    rotated = (rows.reshape(-1, size) @ hadamard.astype(np.float32)).reshape(rows.shape)
    scales = jnp.abs(rotated).max(axis=1) / 127 + _TINY
    return jnp.rint(rotated * (1 / scales)[:, None]).astype(jnp.int8), scales


@functools.partial(jax.jit, static_argnums=1)
def _quantised_weights(weights: Array, transposed: bool) -> tuple[Array, Array]:
    codes, scales = _quantised(weights)
    return codes.T if transposed else codes, scales
