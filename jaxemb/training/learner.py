"""What the loop asks of a model: a learner, which moves a state on by some steps."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxemb.data.batches import Batches
from jaxemb.distributed import parallel
from jaxemb.errors import JaxembError
from jaxemb.trained import Params

# Each measure as (total, count): means are taken once, on the host.
Sums = dict[str, tuple[Array, Array]]
Carry = TypeVar("Carry")
IsReal = Bool[Array, ""] | None  # None if no turn is padding.


def loss_terms(names: Collection[str]) -> list[str]:
    """The measures whose means add up to the loss: "loss", or else all like "masked_loss"."""
    return ["loss"] if "loss" in names else [name for name in names if name.endswith("_loss")]


class State(NamedTuple):
    params: Params
    opt_state: Any = ()


class Steps(NamedTuple):
    """The steps of one dispatch. All is traced, so a short one compiles nothing new."""

    first: Any
    number: Any
    seed: Any = np.uint32(0)

    def key(self, index: Array) -> PRNGKeyArray:
        """That of one of them. It is the same on every device."""
        return jax.random.fold_in(jax.random.key(self.seed), self.first + index + 1)


class Learner(NamedTuple):
    """How a model's state is made and moved on. `dense` and `sparse` each make one.

    `advance(state, constants, batches, steps)` is one device's view. Its batches have axes
    [step, example, ...], of which the first `steps.number` are real, and all devices must return
    the same state and sums. `constants` are read-only arrays too large to compile in. With
    several `shards`, a device sees and returns only its own shard of each matrix of the state.
    """

    init: Callable[[PRNGKeyArray], State]
    advance: Callable[[State, Any, Any, Steps], tuple[State, Sums]]
    constants: Any = ()
    shards: int = 1
    # From a device's shards to the parameters as a loss takes them.
    unshard: Callable[[Params], Params] = lambda params: params
    rows: int | None = None  # Of each table. `init` adds any that equal shards need.
    steps_per_round: int = 1  # Counted from an epoch's start. In between, the devices may differ.
    is_sparse: bool = False

    def shapes(self) -> State:
        return jax.eval_shape(self.init, jax.random.key(0))


class Job(NamedTuple):
    """The arguments of `fit` for one run. The host waits after about `steps_per_call` steps."""

    learner: Learner
    batches: Batches
    steps: int
    steps_per_call: int | None = None
    untrained_loss: float = math.inf  # A run that ends well above it has diverged.


def checked_params(params: Any) -> Params:
    if not isinstance(params, Mapping) or not jax.tree.leaves(params):
        raise JaxembError('init must return a dict of arrays, such as module.init(...)["params"].')
    return dict(params)


def repeat(
    turn: Callable[[Array, IsReal, Carry], Carry], carry: Carry, *, times: Any, most: int
) -> Carry:
    """`turn(index, is_real, carry)` for the indices below `times`, which is at most `most`.

    A GPU runs a loop by itself only if the trip count is fixed. Otherwise it copies the condition
    to the host in each turn, and waits. So an accelerator always takes every turn, and those that
    are padding change nothing. A CPU just stops after the real ones.
    """
    if parallel.for_cpu():
        return jax.lax.fori_loop(jnp.int32(0), times, lambda n, carry: turn(n, None, carry), carry)
    return jax.lax.fori_loop(0, most, lambda n, carry: turn(n, n < times, carry), carry)


def if_real(is_real: IsReal, after: Any, before: Any) -> Any:
    if is_real is None:
        return after
    return jax.tree.map(lambda new, old: jnp.where(is_real, new, old), after, before)
