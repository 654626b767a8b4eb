"""Measures a model on text that it does not train on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxemb import parallel
from jaxemb.contracts import Params, Scorer, Sums, loss_terms
from jaxemb.errors import JaxembError
from jaxemb.progress import Meter
from jaxemb.text.corpus import Corpus
from jaxemb.training.metrics import Means, Totals, add_sums, means_of


class Validation(NamedTuple):
    """When to measure during training, and how many measurements to wait for a better one."""

    measure: Callable[[Params], Means]
    every: int
    patience: int
    goal: str | None = None  # The measure to raise, or else the loss is to be lowered.


def held_out_totals(
    scorer: Scorer, corpus: Corpus, devices: Sequence[Any], meter: Meter | None = None
) -> Callable[[Params], Totals]:
    """A function that adds up each measure over `corpus`, and compiles only once."""

    @parallel.full_precision()
    def measure(nothing: None, params: Params, batches: Any, steps: None) -> Sums:
        sums = scorer.measure(params, jax.tree.map(lambda batch: batch[0], batches))
        return jax.lax.psum(sums, parallel.AXIS)

    compiled = parallel.data_parallel(measure, devices)

    def add_up(params: Params) -> Totals:
        totals: Totals = {}
        params = parallel.replicate(params, devices)
        for batch in scorer.batches(corpus):
            dealt = parallel.deal(jax.tree.map(lambda array: array[None], batch), len(devices))
            add_sums(totals, compiled(None, params, dealt, None))
            if meter:
                scored = round(totals[loss_terms(totals)[0]][1])
                meter.update(scored, f"{scored:,} tokens")
        if means_of(totals)["loss"] is None:
            raise JaxembError("The held-out text is too short to have a token to predict.")
        return totals

    return add_up
