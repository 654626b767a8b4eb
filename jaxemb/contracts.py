"""What the shared code asks of a model. The loop never sees a gradient or a model's name."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxemb.config import Config
from jaxemb.text.corpus import Corpus
from jaxemb.text.vocabulary import Vocabulary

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
    devices. A call takes at most about `steps_per_call` steps. It ends on a multiple of
    `steps_per_round`, counted from the epoch's start, since the devices may differ in between.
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

    @classmethod
    def of(cls, devices: Sequence[Any]) -> "Hardware":
        return cls(devices[0].platform, len(devices))


class Scorer(NamedTuple):
    """How a model is measured on held-out text.

    `measure(params, batch)` is one device's view, with no exchange between devices. The `batches`
    of a corpus all have one shape [example, ...], and between them hold each token once.
    """

    measure: Callable[[Params, Any], Sums]
    batches: Callable[[Corpus], Iterable[Any]]


class Workplace(NamedTuple):
    """What `Family.prepare` may use: the corpus's own files, and the run's folder."""

    files: Sequence[Path]
    folder: Path
    show_progress: bool


class Trained(NamedTuple, Generic[Config]):
    """What a run holds. `counts` is its file of co-occurrences, if it has one."""

    config: Config
    params: Params
    vocabulary: Vocabulary
    counts: Path | None = None


# The log-probability of each word after each of some equally long beginnings of a line.
Predictor = Callable[[Int[np.ndarray, "B T"]], Float[np.ndarray, "B V"]]


class Family(NamedTuple, Generic[Config]):
    """A model, as the verbs see it. They ask for an ability, never for a model by name."""

    # How many cores a CPU run is worth splitting over.
    useful_cores: Callable[[Config, Corpus], int]
    # The config with every automatic setting filled in. It raises if the corpus is unfit.
    resolve: Callable[[Config, Corpus, Hardware], Config]
    job: Callable[[Config, Corpus, Hardware], Job]
    word_vectors: Callable[[Config, Params], Float[np.ndarray, "V D"]]
    # Adds to the corpus whatever is derived from it, before any of the above.
    prepare: Callable[[Config, Corpus, Workplace], Corpus] = lambda config, corpus, place: corpus

    # The abilities that only some models have.
    scorer: Callable[[Config, Hardware], Scorer] | None = None
    predictor: Callable[[Trained[Config]], Predictor] | None = None
    # P(k | i) for some words i and every k: as counted, and as the model has it.
    context_shares: (
        Callable[[Trained[Config], Sequence[int]], Float[np.ndarray, "I 2 V"]] | None
    ) = None
