"""How the sparse learner turns the gradients of some rows into changes of a table.

Serial descent slows down as a frequent word's terms are satisfied. A batch takes all of them from
one stale point, so their sum would overshoot and diverge. SGD and Adagrad therefore bound a row's
rate by its load h, added up over the step: about the total weight of the terms that it is in.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxemb.config import GrowingConfig
from jaxemb.tokenizers.vocabulary import Vocabulary

# How hard SGD's rate is bounded. It keeps word2vec stable at 32,768 tokens a step.
LOAD_BOUND = 0.3
# Ids are checked on the host, and checking again costs a mask on every row.
_IN_BOUNDS = "promise_in_bounds"
_COUNTERS_PER_ID = 32
_DIRECT_COUNTERS = 1 << 12
Table = Float[Array, "V D"]
_TINY = 1e-12
_FULL_EPOCHS = 10
_SHARE_IF_UNCOUNTED = 0.15


class RowGradients(NamedTuple):
    """What a step found for one table. Ids may repeat."""

    ids: Int[Array, "*N"]
    gradients: Float[Array, "*N D"]
    loads: Float[Array, "*N"]
    rate_scales: Float[Array, "*N #D"] | None = None


class Rule(NamedTuple):
    """`init(table)` gives a table's running totals, and `update(table, totals, rows, step)` gives
    the next table and totals.
    """

    init: Callable[[Table], Any]
    update: Callable[[Table, Any, RowGradients, Array], tuple[Table, Any]]


def sgd(learning_rate: optax.ScalarOrSchedule) -> Rule:
    """Makes the rule of stochastic gradient descent, for `sparse`.

    It applies each example's own gradient, as word2vec does. A row that comes often in one batch
    would overshoot, so its learning rate r is divided by `max(1, 0.3 * r * h)`. Its load h is by
    default the number of its uses.

    Args:
        learning_rate: A number or an optax schedule.

    Returns:
        The rule.

    Example:
        >>> import optax
        >>> rule = jaxemb.training.sgd(optax.linear_schedule(0.05, 0.0, transition_steps=2000))
    """

    def update(table: Table, totals: None, rows: RowGradients, step: Array) -> tuple[Table, None]:
        return _subtract(table, rows, _at(learning_rate, step), LOAD_BOUND), None

    return Rule(lambda table: None, update)


def adagrad(
    learning_rate: optax.ScalarOrSchedule, first_totals: ArrayLike = 0.1, bound: float = 1
) -> Rule:
    """Makes the rule of Adagrad, for `sparse`.

    A value's total t adds up its squared gradients. Each gradient is applied at the rate
    `min(learning_rate / sqrt(t), 1 / (bound * h))`, where h is the row's load, as for `sgd`.

    Args:
        learning_rate: A number or an optax schedule, which may give one for each column [D].
        first_totals: What t starts at, as a number or one for each column [D].
        bound: How hard the learning rate of a frequent row is limited.

    Returns:
        The rule.

    Example:
        >>> rule = jaxemb.training.adagrad(0.05, first_totals=1.0)
    """

    def init(table: Table) -> Table:
        return jnp.broadcast_to(jnp.asarray(first_totals, table.dtype), table.shape)

    def update(table: Table, totals: Table, rows: RowGradients, step: Array) -> tuple[Table, Table]:
        totals = totals.at[rows.ids].add(rows.gradients**2, mode=_IN_BOUNDS)
        rates = jnp.broadcast_to(_at(learning_rate, step), rows.gradients.shape)
        return _subtract(
            table, rows, rates * jax.lax.rsqrt(gather(totals, rows.ids)), bound
        ), totals

    return Rule(init, update)


def rowwise_adagrad(learning_rate: optax.ScalarOrSchedule) -> Rule:
    """Makes the rule of Adagrad with one total for each row, for `sparse`.

    The total adds up the mean square of the row's gradients, so the state is [V, 1]. A row's first
    step has the size of the learning rate in each value, whatever the scale of the loss.

    Args:
        learning_rate: A number or an optax schedule.

    Returns:
        The rule.

    Example:
        >>> rule = jaxemb.training.rowwise_adagrad(0.1)
    """

    def update(
        table: Table, totals: Float[Array, "V 1"], rows: RowGradients, step: Array
    ) -> tuple[Table, Float[Array, "V 1"]]:
        squares = jnp.mean(rows.gradients**2, axis=-1, keepdims=True)
        totals = totals.at[rows.ids].add(squares, mode=_IN_BOUNDS)
        rates = _at(learning_rate, step) * jax.lax.rsqrt(gather(totals, rows.ids) + _TINY)
        rates = rates if rows.rate_scales is None else rates * rows.rate_scales
        return table.at[rows.ids].add(-rates * rows.gradients, mode=_IN_BOUNDS), totals

    return Rule(lambda table: jnp.zeros((len(table), 1), table.dtype), update)


def _at(learning_rate: Any, step: Array) -> Array:
    return jnp.asarray(learning_rate(step) if callable(learning_rate) else learning_rate)


def gather(table: Array, ids: Int[Array, "*N"]) -> Array:
    """The rows of ids that are known to be in range."""
    return table.at[ids].get(mode=_IN_BOUNDS)


def _subtract(table: Table, rows: RowGradients, rate: Array, bound: float) -> Table:
    # A large vocabulary shares counters, so that a step's cost does not grow with it. Frequent
    # words have the lowest ids and never share with each other, and sharing only slows a row.
    counters = min(len(table), max(_DIRECT_COUNTERS, _COUNTERS_PER_ID * rows.ids.size))
    slots = jax.lax.rem(rows.ids, jnp.asarray(counters, rows.ids.dtype))
    loads = jnp.zeros(counters, rows.loads.dtype).at[slots].add(rows.loads, mode=_IN_BOUNDS)
    rates = rate / jnp.maximum(1, bound * rate * gather(loads, slots)[..., None])
    rates = rates if rows.rate_scales is None else rates * rows.rate_scales
    return table.at[rows.ids].add(-rates.astype(table.dtype) * rows.gradients, mode=_IN_BOUNDS)


def learning_rate_scales(
    config: GrowingConfig, vocabulary: Vocabulary, *, epochs: float
) -> Float[np.ndarray, " V"] | None:
    """Each word's share of the learning rate, or None if all have the whole.

    At the full rate, many epochs of a little text undo what much text taught. So an old word gets
    the worth of a few epochs, times the square of the share of its uses that are new.
    """
    old = len(vocabulary.earlier)
    if not old or config.init_rate == 1:
        return None
    shares = np.ones(len(vocabulary), np.float32)
    if config.freeze or config.init_rate:
        shares[:old] = config.init_rate or 0
    else:
        new = vocabulary.new_counts[:old] / np.maximum(vocabulary.counts[:old], 1)
        new = new if vocabulary.earlier.any() else _SHARE_IF_UNCOUNTED
        shares[:old] = np.minimum(1, new**2 * _FULL_EPOCHS / epochs)
    return shares
