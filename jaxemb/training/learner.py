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
    """How a model's state is made and updated. `dense` and `sparse` each make one.

    Attributes:
        init: From a key to the state, which has `params` and `opt_state`.
        advance: `advance(state, constants, batches, steps)` takes some steps on one device. Its
            batches have axes [step, example, ...], of which the first `steps.number` are real. All
            devices must return the same state and sums.
        constants: Read-only arrays that are too large to compile in.
        shards: If it is over 1, a device sees and returns only its own shard of each matrix.
        unshard: From a device's shards to the parameters as a loss takes them.
        rows: Those of each table, without any that `init` adds for equal shards.
        steps_per_round: The devices' states may differ within a round of so many steps, counted
            from an epoch's start.
        is_sparse: Whether a step updates only some rows.

    Example:
        >>> import functools, optax
        >>> module = jaxemb.GPT(vocab_size=1000, dim=32, layers=1, heads=2)
        >>> loss = functools.partial(jaxemb.gpt_loss, module)
        >>> jaxemb.training.dense(module.initial_params, loss, optax.sgd(0.1)).is_sparse
        False
    """

    init: Callable[[PRNGKeyArray], State]
    advance: Callable[[State, Any, Any, Steps], tuple[State, Sums]]
    constants: Any = ()
    shards: int = 1
    unshard: Callable[[Params], Params] = lambda params: params
    rows: int | None = None
    steps_per_round: int = 1
    is_sparse: bool = False

    def shapes(self) -> State:
        """Works out the shapes of the state, without allocating it.

        Returns:
            The state's `params` and `opt_state`, with a `jax.ShapeDtypeStruct` for each array.

        Example:
            >>> import functools, optax
            >>> module = jaxemb.GPT(vocab_size=1000, dim=32, layers=1, heads=2)
            >>> loss = functools.partial(jaxemb.gpt_loss, module)
            >>> learner = jaxemb.training.dense(module.initial_params, loss, optax.sgd(0.1))
            >>> learner.shapes().params["tokens"].shape
            (1000, 32)
        """
        return jax.eval_shape(self.init, jax.random.key(0))


class Job(NamedTuple):
    """The arguments of `fit` for one run, which a `ModelSpec`'s `job` returns.

    Attributes:
        learner: From `dense`, `dense_adamw` or `sparse`.
        batches: The `jaxemb.data.Batches`.
        steps: The step at which to stop.
        steps_per_call: About how many steps the devices take before the host waits for them.
        untrained_loss: A run that ends well above this has diverged.

    Example:
        >>> import functools, optax
        >>> corpus = jaxemb.data.prepare("corpus.txt")
        >>> module = jaxemb.GPT(vocab_size=len(corpus.vocabulary), dim=32, layers=1, heads=2)
        >>> loss = functools.partial(jaxemb.gpt_loss, module)
        >>> learner = jaxemb.training.dense(module.initial_params, loss, optax.adamw(3e-4))
        >>> batches = jaxemb.data.windows(corpus, length=17, stride=16, batch_size=8)
        >>> job = jaxemb.training.Job(learner, batches, steps=3 * batches.steps_per_epoch)
    """

    learner: Learner
    batches: Batches
    steps: int
    steps_per_call: int | None = None
    untrained_loss: float = math.inf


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
