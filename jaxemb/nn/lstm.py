"""The LSTM with a projection and clipping (Sak et al. 2014), as ELMo has it.

Only the products that need the step before are inside the loop. The inputs' share of the gates,
and every gradient of the weights, is one large product outside it.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxemb.distributed import parallel

_ACCELERATOR_UNROLL = 4  # A step takes hardly longer than the loop takes to launch it.


class Memory(NamedTuple):
    """What one layer of one direction hands from a token to the next."""

    cell: Float[Array, "*B C"]
    output: Float[Array, "*B D"]


class Weights(NamedTuple):
    """The gates lie side by side, in the order input, candidate, forget, output."""

    inputs: Float[Array, "D 4C"]
    recurrent: Float[Array, "D 4C"]
    bias: Float[Array, " 4C"]
    projection: Float[Array, "C D"]


class Rule(NamedTuple):
    cell_clip: float  # 0 for none.
    projection_clip: float
    dtype: Any


class LSTMWeights(nn.Module):
    width: int
    cells: int

    @nn.compact
    def __call__(self) -> Weights:
        gates, normal = 4 * self.cells, nn.initializers.lecun_uniform()
        return Weights(
            self.param("inputs", normal, (self.width, gates), jnp.float32),
            self.param("recurrent", normal, (self.width, gates), jnp.float32),
            self.param("bias", nn.initializers.zeros, (gates,), jnp.float32),
            self.param("projection", normal, (self.cells, self.width), jnp.float32),
        )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recur(rule: Rule, weights: Weights, inputs: Array, resets: Array, start: Memory) -> Memory:
    return _forward(rule, weights, inputs, resets, start)[0]


def recur(
    rule: Rule,
    weights: Weights,
    inputs: Float[Array, "T B D"],
    resets: Bool[Array, "T B"],
    start: Memory,
) -> Memory:
    """The memory after each step. At a reset, a row forgets everything before it reads its input.

    i, j, f, o = x W + h U + b
    c' = clip(sigmoid(f + 1) c + sigmoid(i) tanh(j))
    h' = clip((sigmoid(o) tanh(c')) P)

    The cells that it returns carry no gradient.
    """
    after = _recur(rule, weights, inputs, resets, start)
    return after._replace(cell=jax.lax.stop_gradient(after.cell))


def both_ways(
    rule: Rule, weights: list[Any], inputs: Array, resets: Array, start: Memory
) -> Memory:
    """A CPU runs two loops side by side. An accelerator is faster with one of twice the work."""

    def one(weights: Any, inputs: Array, resets: Array, start: Memory) -> Memory:
        after = recur(rule, weights, inputs.swapaxes(0, 1), resets.T, start)
        return jax.tree.map(lambda part: part.swapaxes(0, 1), after)

    def stacked(trees: list[Any]) -> Any:
        return jax.tree.map(lambda *parts: jnp.stack(parts), *trees)

    if not parallel.for_cpu():
        return jax.vmap(one)(stacked(weights), inputs, resets, start)
    return stacked(
        [
            one(weights[way], inputs[way], resets[way], Memory(*(p[way] for p in start)))
            for way in range(2)
        ]
    )


def _gate(rule: Rule, gates: Array, cell: Array) -> tuple[Array, Array]:
    """The next cell, and what it shows to the projection."""
    admit, candidate, forget, show = jnp.split(gates.astype(jnp.float32), 4, axis=-1)
    cell = _sigmoid(forget + 1) * cell + _sigmoid(admit) * jnp.tanh(candidate)
    cell = _clip(cell, rule.cell_clip)
    return cell, _sigmoid(show) * jnp.tanh(cell)


def _forward(
    rule: Rule, weights: Weights, inputs: Array, resets: Array, start: Memory
) -> tuple[Memory, Any]:
    product = functools.partial(_product, rule.dtype)
    recurrent, projection = _rounded(rule.dtype, weights.recurrent, weights.projection)

    def step(memory: Memory, given: tuple[Array, Array]) -> tuple[Memory, Any]:
        from_input, reset = given
        memory = _unless(reset, memory)
        gates = from_input + weights.bias[None] + product("bd,dg->bg", memory.output, recurrent)
        cell, shown = _gate(rule, gates, memory.cell)
        memory = Memory(cell, _clip(product("bc,cd->bd", shown, projection), rule.projection_clip))
        return memory, (memory, *_rounded(rule.dtype, gates, shown))

    from_inputs = product("tbd,dg->tbg", inputs, weights.inputs).astype(rule.dtype)
    after, gates, shown = _scan(step, start, (from_inputs, resets))[1]
    return after, (weights, inputs, resets, start, after, gates, shown)


def _backward(rule: Rule, saved: Any, wanted: Memory) -> tuple[Weights, Array, None, Memory]:
    weights, inputs, resets, start, after, gates, shown = saved
    product = functools.partial(_product, rule.dtype)
    recurrent, projection = _rounded(rule.dtype, weights.recurrent.T, weights.projection.T)
    before = _unless(resets, jax.tree.map(_delayed, start, after))
    unclipped = jnp.abs(after.output) < (rule.projection_clip or jnp.inf)

    def step(later: Memory, given: Any) -> tuple[Memory, Any]:
        gates, cell, reset, unclipped, wanted = given
        d_output = jnp.where(unclipped, later.output + wanted, 0)
        pull_back = jax.vjp(functools.partial(_gate, rule), gates, cell)[1]
        d_gates, d_cell = pull_back((later.cell, product("bd,dc->bc", d_output, projection)))
        earlier = Memory(d_cell, product("bg,gd->bd", d_gates, recurrent))
        return _unless(reset, earlier), (d_gates, d_output)

    given = (gates, before.cell, resets, unclipped, wanted.output)
    zeros = jax.tree.map(jnp.zeros_like, start)
    d_start, (d_gates, d_outputs) = _scan(step, zeros, given, reverse=True)
    outer = functools.partial(product, "tbi,tbj->ij")
    both = outer(jnp.concatenate([inputs, before.output], axis=-1), d_gates)
    d_bias = d_gates.sum(axis=(0, 1), dtype=jnp.float32)
    d_weights = Weights(*jnp.split(both, 2), d_bias, outer(shown, d_outputs))  # type: ignore[call-arg]
    return d_weights, product("tbg,dg->tbd", d_gates, weights.inputs), None, d_start


_recur.defvjp(_forward, _backward)


def _scan(step: Any, start: Memory, given: Any, reverse: bool = False) -> Any:
    unroll = 1 if parallel.for_cpu() else _ACCELERATOR_UNROLL
    return jax.lax.scan(step, start, given, reverse=reverse, unroll=unroll)


def _delayed(first: Array, steps: Array) -> Array:
    return jnp.concatenate([first[None], steps[:-1]])


def _unless(resets: Bool[Array, "*B"], memory: Memory) -> Memory:
    return jax.tree.map(lambda part: jnp.where(resets[..., None], 0, part), memory)


def _clip(values: Array, limit: float) -> Array:
    return jnp.clip(values, -limit, limit) if limit else values


def _sigmoid(values: Array) -> Array:
    return 0.5 * jnp.tanh(0.5 * values) + 0.5


def _rounded(dtype: Any, *arrays: Array) -> list[Array]:
    return [array.astype(dtype) for array in arrays]


def _product(dtype: Any, pattern: str, *factors: Array) -> Array:
    return jnp.einsum(pattern, *_rounded(dtype, *factors), preferred_element_type=jnp.float32)
