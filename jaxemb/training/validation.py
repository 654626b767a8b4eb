"""Measures a model on text that it does not train on."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxemb.data.batches import Windows, ordered_windows
from jaxemb.data.corpus import Corpus
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import Hardware
from jaxemb.errors import JaxembError
from jaxemb.progress import Meter
from jaxemb.trained import Params
from jaxemb.training.dense_learner import Loss, as_sums
from jaxemb.training.learner import Learner, Sums, loss_terms
from jaxemb.training.metrics import Means, Totals, add_sums, means_of
from jaxemb.training.sharding import Placement


class Scorer(NamedTuple):
    """How a model is measured on held-out text.

    `measure(params, batch)` is one device's view, with no exchange between devices. The `batches`
    of a corpus all have one shape [example, ...], and between them hold each token once.
    """

    measure: Callable[[Params, Any], Sums]
    batches: Callable[[Corpus], Iterable[Any]]

    @classmethod
    def of(cls, loss: Loss, *, length: int, stride: int = 1, batch_size: int = 256) -> Self:
        """The `loss` that `dense` takes, over every window of a corpus once. Its key is None."""

        def measure(params: Params, batch: Windows) -> Sums:
            each = jax.vmap(lambda row: as_sums(loss(params, row[None], None)))(batch.tokens)
            return jax.tree.map(lambda values: jnp.sum(values, where=batch.real), each)

        sizes: Any = {"length": length, "stride": stride, "batch_size": batch_size}
        return cls(measure, functools.partial(ordered_windows, **sizes))


class Validation(NamedTuple):
    """`measure(params)` gives a dict with the held-out "loss", `every` so many steps.

    Training stops after `patience` measurements without a new best, unless that is 0.
    """

    measure: Callable[[Params], Means]
    every: int
    patience: int = 0
    goal: str | None = None  # The measure to raise, or else the loss is to be lowered.
    has_perplexity: bool = False
    takes_shards: bool = False  # Whether it is given the parameters as the steps have them.
    from_the_start: bool = False  # Whether step 0 is measured too, and so can be the best.
    prefers_last: bool = False  # Whether only step 0 can be kept in place of the last step.

    @classmethod
    def of(cls, scorer: Scorer, corpus: Corpus, *, every: int, patience: int = 0) -> Self:
        """For a validation set that was prepared with the training text's vocabulary."""
        totals = functools.cache(
            lambda: held_out_totals(scorer, corpus, parallel.devices_for_answers())
        )
        return cls(lambda params: means_of(totals()(params)), every, patience)

    def means(self, params: Params) -> Means:
        """What `measure` gives, as Python's numbers."""
        found, needed = self.measure(params), self.goal or "loss"
        if not isinstance(found, dict) or needed not in found or any(map(np.ndim, found.values())):
            raise JaxembError(f"measure must return a dict of means, such as {{{needed!r}: 3.2}}.")
        return jax.tree.map(float, found)


def held_out_totals(
    scorer: Scorer,
    corpus: Corpus,
    devices: Sequence[Any],
    meter: Meter | None = None,
    learner: Learner | None = None,
) -> Callable[[Params], Totals]:
    """A function that adds up each measure over `corpus`, and compiles only once.

    With a `learner`, it takes the parameters as that one's steps do, which may be in shards.
    """
    axes = learner and Placement(learner, devices).device_axes

    @parallel.full_precision()
    def measure(params: Params, batch: Any) -> Sums:
        params = learner.unshard(params) if learner else params
        return jax.lax.psum(scorer.measure(params, batch), parallel.AXIS)

    compiled = parallel.scoring(measure, devices, axes and axes.params)
    hardware = Hardware.of(devices)

    def deal(array: np.ndarray) -> np.ndarray:
        """Any rows that are added are zero, and so not real."""
        spare = [(0, -len(array) % len(devices))] + [(0, 0)] * (array.ndim - 1)
        return hardware.own(np.stack(np.split(np.pad(array, spare), len(devices))), axis=0)

    def add_up(params: Params) -> Totals:
        totals: Totals = {}
        params = params if learner else parallel.replicate(params, devices)
        for batch in scorer.batches(corpus):
            add_sums(totals, compiled(params, jax.tree.map(deal, batch)))
            if meter:
                scored = round(totals[loss_terms(totals)[0]][1])
                meter.update(scored, f"{scored:,} tokens")
        if means_of(totals)["loss"] is None:
            raise JaxembError("The held-out text is too short to have a token to predict.")
        return totals

    return add_up
