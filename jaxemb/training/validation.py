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
    """How a model is measured on held-out text. `Scorer.of` makes one from a loss.

    Attributes:
        measure: `measure(params, batch)` gives a dict of totals and counts for one device's
            examples, with no exchange between devices.
        batches: From a corpus to batches of one shape [example, ...], which between them hold each
            token once.

    Example:
        >>> scorer = jaxemb.training.Scorer.of(lambda params, ids, key: (0.0, 1), length=5)
        >>> next(iter(scorer.batches(jaxemb.data.prepare("valid.txt")))).tokens.shape
        (256, 5)
    """

    measure: Callable[[Params, Any], Sums]
    batches: Callable[[Corpus], Iterable[Any]]

    @classmethod
    def of(cls, loss: Loss, *, length: int, stride: int = 1, batch_size: int = 256) -> Self:
        """Makes a scorer that takes a loss over every window of a corpus once.

        Args:
            loss: As for `dense`. It gets windows of ids [1, length], and None as its key.
            length: The tokens in a window.
            stride: The step between windows.
            batch_size: How many windows are scored at once.

        Returns:
            The `Scorer`.

        Example:
            >>> import functools
            >>> module, variables = gpt.flax()
            >>> loss, context = functools.partial(jaxemb.gpt_loss, module), module.positions
            >>> scorer = jaxemb.training.Scorer.of(loss, length=context + 1, stride=context)
        """

        def measure(params: Params, batch: Windows) -> Sums:
            each = jax.vmap(lambda row: as_sums(loss(params, row[None], None)))(batch.tokens)
            return jax.tree.map(lambda values: jnp.sum(values, where=batch.real), each)

        sizes: Any = {"length": length, "stride": stride, "batch_size": batch_size}
        return cls(measure, functools.partial(ordered_windows, **sizes))


class Validation(NamedTuple):
    """When and how `fit` measures on a validation set, and when it stops early.

    Attributes:
        measure: From the parameters to a dict of means, such as `{"loss": 3.2}`.
        every: The steps between measurements.
        patience: Training stops after so many measurements without a new best, unless it is 0.
        goal: The name of the mean to raise. By default, "loss" is to be lowered.
        has_perplexity: Whether to report the exponential of the loss too.
        takes_shards: Whether `measure` gets the parameters sharded, as the steps have them.
        from_the_start: Whether step 0 is measured too, and so can be the best.
        prefers_last: Whether only step 0 can be kept in place of the last step.

    Example:
        >>> def measure(params):
        ...     return {"loss": (params["mean"] - 3.0) ** 2}
        >>> validation = jaxemb.training.Validation(measure, every=500, patience=3)
    """

    measure: Callable[[Params], Means]
    every: int
    patience: int = 0
    goal: str | None = None
    has_perplexity: bool = False
    takes_shards: bool = False
    from_the_start: bool = False
    prefers_last: bool = False

    @classmethod
    def of(cls, scorer: Scorer, corpus: Corpus, *, every: int, patience: int = 0) -> Self:
        """Makes the validation of a scorer on held-out text.

        Args:
            scorer: A `Scorer`.
            corpus: The validation set, prepared with the training text's vocabulary.
            every: The steps between measurements.
            patience: Training stops after so many measurements without a new best, unless it is 0.

        Returns:
            The `Validation`, for `fit`.

        Example:
            >>> import functools
            >>> module, variables = gpt.flax()
            >>> loss = functools.partial(jaxemb.gpt_loss, module)
            >>> scorer = jaxemb.training.Scorer.of(loss, length=5)
            >>> valid = jaxemb.data.prepare("valid.txt", vocabulary=gpt.vocabulary)
            >>> validation = jaxemb.training.Validation.of(scorer, valid, every=500, patience=3)
        """
        totals = functools.cache(
            lambda: held_out_totals(scorer, corpus, parallel.devices_for_answers())
        )
        return cls(lambda params: means_of(totals()(params)), every, patience)

    def means(self, params: Params) -> Means:
        """What `measure` gives, as Python's numbers.

        :meta private:
        """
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
