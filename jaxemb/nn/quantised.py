"""Weights in int8, for answering. Inputs are quantised as they come, each row by its own scale.

A few columns of a transformer's states and weights are far larger than the rest, and would take all
of int8's range. So both factors are first rotated by small Hadamard matrices, which spreads those
out and leaves the product as it is (Ashkboos et al. 2024).
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int8

OUTPUT = "quantised_output"  # Among a transformer's parameters.

_ROTATED_TOGETHER = 16
_WITH_INT8_PRODUCTS = ("icelake", "alder", "neonsdot")  # As numkong names the processors.
_LEAST_SPREAD = 0.1  # As a share of the median.
_TINY = 1e-30

_Sums = tuple[Int[Array, "N O"], Float[Array, " N"]]  # With each row's scale.
_multiply = functools.partial(jnp.matmul, preferred_element_type=jnp.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantised:
    """A matrix [O, I]. XLA's CPU is fast with only two forms of an int8 product: one row times the
    transposed matrix, and two matrices of which neither is transposed.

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
        rows = inputs.reshape(-1, inputs.shape[-1])
        form = _many_rows if self.many_rows else _few_rows if len(rows) > 1 else _one_row
        sums, scales = form(self.codes, rows)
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


def is_faster(*, many_rows: bool) -> bool:
    """Whether int8 beats float32 here.

    A few rows are bound by reading the weights, so on a CPU it does. Many are bound by arithmetic,
    and gain only from instructions for it: VNNI, or Arm's dot product.
    """
    import numkong

    has_instructions = any(map(numkong.get_capabilities().get, _WITH_INT8_PRODUCTS))
    return jax.default_backend() == "cpu" and (has_instructions or not many_rows)


def _many_rows(matrix: Int8[Array, "I O"], rows: Float[Array, "N I"]) -> _Sums:
    codes, scales = _quantised(rows)
    return _multiply(codes, matrix), scales


def _few_rows(matrix: Int8[Array, "O I"], rows: Float[Array, "N I"]) -> _Sums:
    """The barriers keep XLA from folding the transposing back into the product."""
    codes, scales = _quantised(rows)
    columns = jax.lax.optimization_barrier(codes.T.ravel()).reshape(-1, len(rows))
    return jax.lax.optimization_barrier(_multiply(matrix, columns)).T, scales


def _one_row(matrix: Int8[Array, "O I"], row: Float[Array, "1 I"]) -> _Sums:
    """Without the barrier, XLA widens the matrix before the loop over tokens. Without the branch,
    it quantises the row again for each output.
    """
    matrix, row = jax.lax.optimization_barrier((matrix, row))
    zeros = jnp.zeros(row.shape, jnp.int8), jnp.zeros(1, row.dtype)
    codes, scales = jax.lax.cond(row[0, 0] != jnp.inf, _quantised, lambda _: zeros, row)
    return _multiply(codes, matrix.T), scales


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
