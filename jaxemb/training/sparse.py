"""SGD that touches only the rows that a batch names, for models that are tables of vectors.

Several devices either share every step, which equals one device but repeats all of its scatter on
each, or take rounds of local steps on their own copies and then merge their changes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxemb.contracts import Learner, Params, State, Steps, Sums
from jaxemb.parallel import AXIS
from jaxemb.training.merging import merge_tables

# How hard a row's rate is bounded. It keeps word2vec stable at 32,768 tokens a step.
LOAD_BOUND = 0.3

# Ids are checked on the host, and checking again costs a mask on every row.
_IN_BOUNDS = "promise_in_bounds"
_COUNTERS_PER_ID = 32
_DIRECT_COUNTERS = 1 << 14


class RowProblem(NamedTuple):
    """One step's work. Each dictionary is keyed by the name of a table.

    Attributes:
        ids: The rows to gather, in any shape. They may repeat.
        loads: For each id, the total weight of the loss terms that it takes part in.
        loss: The summed loss, given the gathered rows.
        examples: What the loss is divided by when it is reported.
    """

    ids: dict[str, Int[Array, "..."]]
    loads: dict[str, Float[Array, "..."]]
    loss: Callable[[dict[str, Array]], Float[Array, ""]]
    examples: Float[Array, ""]


def sparse(
    init: Callable[[PRNGKeyArray], Params],
    problem: Callable[[Any, Any], RowProblem],
    schedule: Callable[[Any], Any],
    *,
    constants: Any = (),
    local_steps: int = 1,
) -> Learner:
    """A learner for `init`'s tables, given `problem(constants, batch)` and a rate by step."""

    def advance(state: State, constants: Any, batches: Any, steps: Steps) -> tuple[State, Sums]:
        several = jax.lax.axis_size(AXIS) > 1

        def step(index: Array, carry: tuple[Params, Array]) -> tuple[Params, Array]:
            tables, sums = carry
            work = problem(constants, jax.tree.map(lambda batch: batch[index], batches))
            rate = schedule(steps.first + index)
            tables, loss = _descend(tables, work, rate, shared=several and local_steps == 1)
            return tables, sums + jnp.stack([loss, work.examples], dtype=sums.dtype)

        def round_of_steps(index: Array, carry: tuple[Params, Array]) -> tuple[Params, Array]:
            stop = jnp.minimum((index + 1) * local_steps, steps.number)
            tables, sums = jax.lax.fori_loop(index * local_steps, stop, step, carry)
            return jax.tree.map(merge_tables, carry[0], tables), sums

        start = (state.params, jnp.zeros(2, jnp.float32))
        if several and local_steps > 1:
            rounds = (steps.number + local_steps - 1) // local_steps
            tables, sums = jax.lax.fori_loop(0, rounds, round_of_steps, start)
        else:
            tables, sums = jax.lax.fori_loop(0, steps.number, step, start)
        total, examples = jax.lax.psum(sums, AXIS)
        return State(tables), {"loss": (total, examples)}

    return Learner(lambda key: State(init(key)), advance, constants)


def _descend(
    tables: Params, work: RowProblem, rate: Array, *, shared: bool
) -> tuple[Params, Array]:
    rows = {name: table.at[work.ids[name]].get(mode=_IN_BOUNDS) for name, table in tables.items()}
    loss, gradients = jax.value_and_grad(work.loss)(rows)
    updates = {name: (work.ids[name], gradients[name], work.loads[name]) for name in tables}
    if shared:
        updates = jax.lax.all_gather(updates, AXIS, tiled=True)
    return {name: bounded_sgd(tables[name], *updates[name], rate) for name in tables}, loss


def bounded_sgd(
    table: Float[Array, "V D"],
    ids: Int[Array, "*N"],
    gradients: Float[Array, "*N D"],
    loads: Float[Array, "*N"],
    rate: Float[Array, ""],
) -> Float[Array, "V D"]:
    """Subtracts the gradients at rate / max(1, 0.3 * rate * h), for a row whose loads add up to h.

    Serial SGD slows down as a frequent word's terms are satisfied. A batch takes all of them from
    one stale point, so without the bound their sum overshoots and diverges.
    """
    # A large vocabulary shares counters, so that a step's cost does not grow with it. Frequent
    # words have the lowest ids and never share with each other, and sharing only slows a row.
    counters = min(len(table), max(_DIRECT_COUNTERS, _COUNTERS_PER_ID * ids.size))
    slots = jax.lax.rem(ids, jnp.asarray(counters, ids.dtype))
    totals = jnp.zeros(counters, loads.dtype).at[slots].add(loads, mode=_IN_BOUNDS)
    rates = rate / jnp.maximum(1, LOAD_BOUND * rate * totals.at[slots].get(mode=_IN_BOUNDS))
    return table.at[ids].add(-rates[..., None].astype(table.dtype) * gradients, mode=_IN_BOUNDS)
