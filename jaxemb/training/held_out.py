"""Measures a model on text that it does not train on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxemb import parallel
from jaxemb.contracts import Params, Scorer, Sums
from jaxemb.text.corpus import Corpus
from jaxemb.training.metrics import Totals, add_sums


class Validation(NamedTuple):
    """When to measure during training, and how many measurements to wait for a better one."""

    loss: Callable[[Params], float]
    every: int
    patience: int


def held_out_loss(
    scorer: Scorer, corpus: Corpus, devices: Sequence[Any]
) -> Callable[[Params], float]:
    """A function that gives the mean loss on `corpus`, and compiles only once."""

    def measure(nothing: None, params: Params, batches: Any, steps: None) -> Sums:
        sums = scorer.measure(params, jax.tree.map(lambda batch: batch[0], batches))
        return jax.lax.psum(sums, parallel.AXIS)

    compiled = parallel.data_parallel(measure, devices)

    def loss(params: Params) -> float:
        totals: Totals = {}
        params = parallel.replicate(params, devices)
        for batch in scorer.batches(corpus):
            dealt = parallel.deal(jax.tree.map(lambda array: array[None], batch), len(devices))
            add_sums(totals, compiled(None, params, dealt, None))
        total, count = totals["loss"]
        return total / count

    return loss
