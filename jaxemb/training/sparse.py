"""Descent that touches only the rows that a batch names, for models that are tables of vectors.

Several devices either share every step, which equals one device but repeats all of its scatter on
each, or take rounds of local steps on their own copies and then merge their changes.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxemb.contracts import Learner, Params, State, Steps, Sums
from jaxemb.parallel import AXIS
from jaxemb.training.merging import add_changes, merge_tables
from jaxemb.training.rules import RowGradients, Rule, gather


class RowProblem(NamedTuple):
    """One step's work. Each dictionary is keyed by the name of a table.

    Attributes:
        ids: The rows to gather, in any shape. They may repeat.
        losses: Each example's loss, given the gathered rows and the whole tables. It may read
            other rows from those, but only the gathered ones learn.
        loads: For each id, how steeply its gradient changes as its row moves, given the
            gradients and the losses. The rule bounds the row's rate by it.
        examples: What the summed loss is divided by when it is reported.
    """

    ids: dict[str, Int[Array, "..."]]
    losses: Callable[[Params, Params], Float[Array, " B"]]
    loads: Callable[[Params, Float[Array, " B"]], dict[str, Float[Array, "..."]]]
    examples: Float[Array, ""]


def sparse(
    init: Callable[[PRNGKeyArray], Params],
    problem: Callable[[Any, Any], RowProblem],
    rule: Rule,
    *,
    constants: Any = (),
    local_steps: int = 1,
    settle: Callable[[Any, Params, Params, Array], Params] | None = None,
) -> Learner:
    """A learner for `init`'s tables, given `problem(constants, batch)`.

    `settle(constants, before, after, first_step)` ends each round, also on one device.
    """

    def start(key: PRNGKeyArray) -> State:
        tables = init(key)
        return State(tables, {name: rule.init(table) for name, table in tables.items()})

    def advance(state: State, constants: Any, batches: Any, steps: Steps) -> tuple[State, Sums]:
        several = jax.lax.axis_size(AXIS) > 1
        apart = several and local_steps > 1

        def work_of(index: Array) -> RowProblem:
            return problem(constants, jax.tree.map(lambda batch: batch[index], batches))

        def step(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            (state, sums), work, shared = carry, work_of(index), several and not apart
            state, loss = _descend(state, work, rule, steps.first + index, shared=shared)
            return state, sums + jnp.stack([loss, work.examples], dtype=sums.dtype)

        def round_of_steps(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            first, before = index * local_steps, carry[0]
            stop = jnp.minimum(first + local_steps, steps.number)
            state, sums = jax.lax.fori_loop(first, stop, step, carry)
            if apart:
                moved = jax.eval_shape(lambda: work_of(first).ids)
                state = _merge(before, state, moved)
            if settle:
                tables = settle(constants, before.params, state.params, steps.first + first)
                state = state._replace(params=tables)
            return state, sums

        carry = (state, jnp.zeros(2, jnp.float32))
        if apart or settle:
            rounds = (steps.number + local_steps - 1) // local_steps
            state, sums = jax.lax.fori_loop(0, rounds, round_of_steps, carry)
        else:
            state, sums = jax.lax.fori_loop(0, steps.number, step, carry)
        total, examples = jax.lax.psum(sums, AXIS)
        return state, {"loss": (total, examples)}

    return Learner(start, advance, constants)


def _merge(before: State, after: State, names: Iterable[str]) -> State:
    tables, totals = map(dict, after)
    add_totals = functools.partial(merge_tables, merge=add_changes)
    for name in names:
        tables[name] = merge_tables(before.params[name], tables[name])
        totals[name] = jax.tree.map(add_totals, before.opt_state[name], totals[name])
    return State(tables, totals)


def _descend(
    state: State, work: RowProblem, rule: Rule, step: Array, *, shared: bool
) -> tuple[State, Array]:
    rows = {name: gather(state.params[name], ids) for name, ids in work.ids.items()}
    losses, pull_back = jax.vjp(lambda rows: work.losses(rows, state.params), rows)
    [gradients] = pull_back(jnp.ones_like(losses))
    loads = work.loads(gradients, losses)
    found = {name: RowGradients(work.ids[name], gradients[name], loads[name]) for name in rows}
    if shared:
        found = jax.lax.all_gather(found, AXIS, tiled=True)
    tables, totals = map(dict, state)
    for name in rows:
        tables[name], totals[name] = rule.update(tables[name], totals[name], found[name], step)
    return State(tables, totals), losses.sum()
