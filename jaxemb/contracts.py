"""What the shared code asks of a model. The loop never sees a gradient or a model's name."""

import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxemb.config import Config

Params = dict[str, Any]
# Each measure, "loss" among them, as (total, count): means are taken once, on the host.
Sums = dict[str, tuple[Array, Array]]


class State(NamedTuple):
    params: Params
    opt_state: Any = ()


class Steps(NamedTuple):
    """The steps of one compiled call. Both are traced, so a short call compiles nothing new."""

    first: Array | np.int32
    number: Array | np.int32


class Learner(NamedTuple):
    """How a model's state is made and moved on.

    `advance(state, constants, batches, steps)` is one device's view. Its batches have axes
    [step, example, ...], of which the first `steps.number` are real, and all devices must return
    the same state and sums. `constants` are read-only arrays too large to compile in.
    """

    init: Callable[[PRNGKeyArray], State]
    advance: Callable[[State, Any, Any, Steps], tuple[State, Sums]]
    constants: Any = ()


class Job(NamedTuple):
    """One run's work.

    `batches(steps)` depends on nothing but its argument, so resuming needs no iterator state. It
    returns NumPy arrays with axes [step, example, ...], where examples divide evenly over the
    devices. A call ends on a multiple of `steps_per_round`, counted from the epoch's start, since
    the devices may differ in between.
    """

    learner: Learner
    batches: Callable[[range], Any]
    steps: int
    steps_per_epoch: int
    tokens_per_step: float
    steps_per_call: int
    steps_per_round: int = 1
    untrained_loss: float = math.inf  # A run that ends well above it has diverged.


class Hardware(NamedTuple):
    platform: str
    devices: int


class Family(NamedTuple, Generic[Config]):
    """A model, as the verbs see it. The second argument of the first three is the Corpus."""

    # How many cores a CPU run is worth splitting over.
    useful_cores: Callable[[Config, Any], int]
    # The config with every automatic setting filled in. It raises if the corpus is unfit.
    resolve: Callable[[Config, Any, Hardware], Config]
    job: Callable[[Config, Any, Hardware], Job]
    word_vectors: Callable[[Params], Float[np.ndarray, "V D"]]
