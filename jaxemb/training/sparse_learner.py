"""Descent that touches only the rows that a batch names, for models that are tables of vectors.

Several devices either take rounds of local steps on their own copies and then merge their changes,
or share every step, which equals one device but repeats all of its scatter on each. Devices that
share their steps may each hold only a shard of the tables' rows.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxemb.distributed.parallel import AXIS, Hardware, for_cpu
from jaxemb.errors import JaxembError
from jaxemb.trained import Params
from jaxemb.training.learner import (
    IsReal,
    Learner,
    State,
    Steps,
    Sums,
    checked_params,
    if_real,
    repeat,
)
from jaxemb.training.rules import RowGradients, Rule, gather

# For each device: a second or two of a CPU's work, in which a call's set-up is lost.
_CPU_ROWS_PER_CALL, _ACCELERATOR_ROWS_PER_CALL = 1 << 21, 1 << 26
# Equal changes merge to this multiple of one of them. From 2 on, an error would never shrink.
OVERSHOOT = 1.3
# A CPU's slice stays in its cache, and an accelerator's repays starting an all-reduce.
_CPU_VALUES_AT_ONCE, _ACCELERATOR_VALUES_AT_ONCE = 1 << 19, 1 << 22
Table = Float[Array, "V D"]


class RowProblem(NamedTuple):
    """One step's work for `sparse`. Each dict but the last is keyed by the name of a table.

    Attributes:
        ids: The rows that learn, in any shape. They may repeat, and must be in range, which is not
            checked on the device.
        losses: From those rows [..., D] to each example's loss [B].
        examples: What the summed loss is divided by in the log. By default it is their number.
        loads: For each id, how steeply its gradient changes as its row moves, given the gradients
            and the losses. The rule bounds the row's learning rate by it. By default it is 1.
        rate_scales: For the tables that it names, each row's share of the learning rate.
        read_only: Further rows for `losses`, each as a table's name and ids. They do not learn.

    Example:
        >>> import numpy as np
        >>> ids = {"words": np.array([4, 8]), "contexts": np.array([15, 16])}
        >>> problem = jaxemb.training.RowProblem(
        ...     ids, lambda rows: ((rows["words"] - rows["contexts"]) ** 2).sum(axis=1)
        ... )
    """

    ids: dict[str, Int[Array, "..."]]
    losses: Callable[[Params], Float[Array, " B"]]
    examples: Any = None
    loads: Callable[[Params, Float[Array, " B"]], dict[str, Float[Array, "..."]]] | None = None
    rate_scales: Mapping[str, Float[Array, "... #D"]] = MappingProxyType({})
    read_only: Mapping[str, tuple[str, Int[Array, "..."]]] = MappingProxyType({})


def rows_per_call(hardware: Hardware) -> int:
    each = _CPU_ROWS_PER_CALL if hardware.platform == "cpu" else _ACCELERATOR_ROWS_PER_CALL
    return each * hardware.devices


def sparse(
    init: Callable[[PRNGKeyArray], Params],
    problem: Callable[..., RowProblem],
    rule: Rule,
    *,
    constants: Mapping[str, Any] | None = None,
    local_steps: int = 1,
    shards: int = 1,
    settle: Callable[..., Params] | None = None,
) -> Learner:
    """Makes a learner for embedding tables, whose step costs the same however large they are.

    Args:
        init: From a key to a dict of tables [rows, width].
        problem: `problem(batch, key)` gives a `RowProblem`, which says which rows one device's
            examples use, and their loss.
        rule: From `sgd`, `adagrad` or `rowwise_adagrad`.
        constants: Large read-only arrays, which `problem` and `settle` get as keyword arguments.
        local_steps: The steps of a round, which each device takes alone before a merge (local SGD).
        shards: 1, or the number of devices if they take no rounds and the tables are equally long.
        settle: `settle(before, after, first_step)` gives the tables at the end of each round.

    Returns:
        A `Learner`, for `fit`.

    Example:
        This is skip-gram with one neighbour and five negative samples.

        >>> import jax, jax.numpy as jnp
        >>> corpus = jaxemb.data.prepare("corpus.txt")
        >>> shape, signs = (len(corpus.vocabulary), 64), jnp.array([[1, -1, -1, -1, -1, -1]])
        >>> def init(key):
        ...     return {"words": 0.1 * jax.random.normal(key, shape), "contexts": jnp.zeros(shape)}
        >>> def losses(rows):  # [B, 64] and [B, 6, 64]
        ...     scores = jnp.einsum("bd,bkd->bk", rows["words"], rows["contexts"])
        ...     return -jax.nn.log_sigmoid(signs * scores).sum(axis=1)
        >>> def problem(pairs, key):
        ...     noise = jax.random.randint(key, (len(pairs), 5), 0, shape[0])
        ...     ids = {"words": pairs[:, 0], "contexts": jnp.column_stack([pairs[:, 1], noise])}
        ...     return jaxemb.training.RowProblem(ids, losses)
        >>> learner = jaxemb.training.sparse(init, problem, jaxemb.training.sgd(0.05))
        >>> batches = jaxemb.data.windows(corpus, length=2, batch_size=32)
        >>> round(jaxemb.training.fit(learner, batches, steps=1).loss, 3)  # 6 log 2
        4.159
    """
    if not isinstance(rule, Rule):
        raise JaxembError("rule must be jaxemb.training.sgd(...) or adagrad(...), and not optax's.")
    rows = None
    if shards > 1:
        assert local_steps == 1 and not settle, "A round needs whole tables."
        [rows] = {len(table) for table in jax.eval_shape(init, jax.random.key(0)).values()}

    def start(key: PRNGKeyArray) -> State:
        tables = checked_params(init(key))
        if rows and rows % shards:
            tables = jax.tree.map(lambda t: jnp.pad(t, ((0, -rows % shards), (0, 0))), tables)
        return State(tables, {name: rule.init(table) for name, table in tables.items()})

    def advance(state: State, constants: Any, batches: Any, steps: Steps) -> tuple[State, Sums]:
        several, most = jax.lax.axis_size(AXIS) > 1, len(jax.tree.leaves(batches)[0])
        apart = several and local_steps > 1
        exchange = {"shared": several and not apart, "sharded": shards > 1}

        def work_of(index: Array) -> RowProblem:
            key = jax.random.fold_in(steps.key(index), jax.lax.axis_index(AXIS))
            return problem(jax.tree.map(lambda batch: batch[index], batches), key, **constants)

        def steps_from(first: Any, carry: tuple[State, Array], most: int) -> tuple[State, Array]:
            def step(n: Array, is_real: IsReal, carry: tuple[State, Array]) -> tuple[State, Array]:
                (state, sums), work, number = carry, work_of(first + n), steps.first + first + n
                state, losses = _descend(state, work, rule, number, is_real, **exchange)
                examples = losses.size if work.examples is None else work.examples
                added = sums + jnp.stack([losses.sum(), examples], dtype=sums.dtype)
                return state, if_real(is_real, added, sums)

            return repeat(step, carry, times=jnp.minimum(steps.number - first, most), most=most)

        # A round of padding changes no row, and so merges and settles to nothing.
        def one_round(index: Array, _: IsReal, carry: tuple[State, Array]) -> tuple[State, Array]:
            first, before = index * local_steps, carry[0]
            state, sums = steps_from(first, carry, min(local_steps, most))
            if apart:
                moved = jax.eval_shape(lambda: work_of(first).ids)
                state = _merge(before, state, moved)
            if settle:
                tables = settle(before.params, state.params, steps.first + first, **constants)
                state = state._replace(params=tables)
            return state, sums

        carry = (state, jnp.zeros(2, jnp.float32))
        if apart or settle:
            rounds = (steps.number + local_steps - 1) // local_steps
            state, sums = repeat(one_round, carry, times=rounds, most=math.ceil(most / local_steps))
        else:
            state, sums = steps_from(0, carry, most)
        total, examples = jax.lax.psum(sums, AXIS)
        return state, {"loss": (total, examples)}

    return Learner(
        start,
        advance,
        dict(constants or {}),
        shards,
        rows=rows,
        steps_per_round=local_steps,
        is_sparse=True,
    )


def _merge(before: State, after: State, names: Iterable[str]) -> State:
    tables, totals = map(dict, after)
    add_totals = functools.partial(merge_tables, merge=add_changes)
    for name in names:
        tables[name] = merge_tables(before.params[name], tables[name])
        totals[name] = jax.tree.map(add_totals, before.opt_state[name], totals[name])
    return State(tables, totals)


def _descend(
    state: State,
    work: RowProblem,
    rule: Rule,
    step: Array,
    is_real: IsReal,
    *,
    shared: bool,
    sharded: bool,
) -> tuple[State, Array]:
    def look_up(name: str, ids: Array) -> Array:
        return (_gather_from_shards if sharded else gather)(state.params[name], ids)

    rows = {name: look_up(name, ids) for name, ids in work.ids.items()}
    others = {name: look_up(*place) for name, place in work.read_only.items()}
    losses, pull_back = jax.vjp(lambda rows: work.losses(rows | others), rows)
    if not losses.ndim:  # A mean would shrink each row's step by the batch size.
        raise JaxembError("A RowProblem's losses gives one for each example, not a sum or a mean.")
    [gradients] = pull_back(if_real(is_real, jnp.ones_like(losses), 0))
    ones = {name: jnp.ones(ids.shape, jnp.float32) for name, ids in work.ids.items()}
    loads = work.loads(gradients, losses) if work.loads else ones
    found = {
        name: RowGradients(work.ids[name], gradients[name], loads[name], work.rate_scales.get(name))
        for name in rows
    }
    if shared:
        found = jax.lax.all_gather(found, AXIS, tiled=True)
    tables, totals = map(dict, state)
    for name, changes in found.items():
        changes = _within_shard(changes, len(tables[name])) if sharded else changes
        tables[name], totals[name] = rule.update(tables[name], totals[name], changes, step)
    return State(tables, totals), losses


def _locate(ids: Array, rows: int) -> tuple[Array, Array]:
    """Whether this device's shard has each row, and its index in the shard that has it."""
    return ids // rows == jax.lax.axis_index(AXIS), ids % rows


def _gather_from_shards(shard: Array, ids: Array) -> Array:
    """Each device answers all of them with the rows that it has, and zeros for the rest."""
    is_own, indices = _locate(jax.lax.all_gather(ids, AXIS), len(shard))
    return jax.lax.psum_scatter(jnp.where(is_own[..., None], gather(shard, indices), 0), AXIS)


def _within_shard(changes: RowGradients, rows: int) -> RowGradients:
    is_own, indices = _locate(changes.ids, rows)
    gradients = jnp.where(is_own[..., None], changes.gradients, 0)
    return RowGradients(
        indices, gradients, jnp.where(is_own, changes.loads, 0), changes.rate_scales
    )


def merge_changes(before: Table, after: Table) -> Table:
    """Joins the devices' changes d to a row as sum(d) * min(1, 1.3 sum(|d|^2) / |sum(d)|^2).

    Changes at right angles are different lessons, and add up. Equal changes are one lesson that
    every device learnt, and the factor keeps their sum from diverging on any number of devices.
    """
    change = after - before
    total, squares = jax.lax.psum((change, jnp.sum(change**2, axis=1, keepdims=True)), AXIS)
    allowed, actual = OVERSHOOT * squares, jnp.sum(total**2, axis=1, keepdims=True)
    return before + total * jnp.where(actual > allowed, allowed / actual, 1)


def add_changes(before: Table, after: Table) -> Table:
    """For running totals, to which every device has added."""
    return before + jax.lax.psum(after - before, AXIS)


def merge_tables(
    before: Table, after: Table, merge: Callable[[Table, Table], Table] = merge_changes
) -> Table:
    """`merge` in place, a slice at a time, which needs no further table-sized arrays."""
    values = _CPU_VALUES_AT_ONCE if for_cpu() else _ACCELERATOR_VALUES_AT_ONCE
    rows = min(len(after), max(1, values // after.shape[1]))

    def merge_slice(index: Array, table: Table) -> Table:
        start = jnp.minimum(index * rows, len(table) - rows)
        old, new = (jax.lax.dynamic_slice_in_dim(whole, start, rows) for whole in (table, after))
        # The last slice overlaps the one before it, whose rows are merged already.
        pending = start + jnp.arange(rows) >= index * rows
        merged = jnp.where(pending[:, None], merge(old, new), old)
        return jax.lax.dynamic_update_slice_in_dim(table, merged, start, 0)

    return jax.lax.fori_loop(0, math.ceil(len(after) / rows), merge_slice, before)
