"""What --valid measures in training: a language model's loss, or how a table matches halves."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxemb import training
from jaxemb.data.corpus import Corpus
from jaxemb.distributed import hosts
from jaxemb.evaluation.halves import METRIC, Halves, reciprocal_ranks
from jaxemb.inference.static import StaticEmbedder
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, Trained

if TYPE_CHECKING:
    from jaxemb.models.spec import ModelSpec
    from jaxemb.training.learner import Job
    from jaxemb.training.validation import Validation

_SCORINGS_OF_A_TABLE = 4  # One costs about as much as an epoch of a small corpus.


def by_loss(
    spec: "ModelSpec", config: Any, job: "Job", valid: Corpus, devices: Sequence[Any]
) -> "Validation":
    from jaxemb.distributed.parallel import Hardware
    from jaxemb.training.metrics import means_of
    from jaxemb.training.validation import held_out_totals

    make_scorer = spec.scorer or spec.masked_scorer
    assert make_scorer, "A model that predicts text has one."
    shapes = Trained(config, job.learner.shapes().params, valid.vocabulary)
    scorer = make_scorer(shapes, Hardware.of(devices))
    totals = held_out_totals(scorer, valid, devices, learner=job.learner)
    return training.Validation(
        lambda params: means_of(totals(params)),
        every=config.valid_every or job.batches.steps_per_epoch,
        patience=config.patience,
        has_perplexity=bool(spec.scorer),
        takes_shards=True,
        from_the_start=bool(config.warm_start),
    )


def by_halves(
    spec: "ModelSpec", config: Any, job: "Job", vocabulary: Vocabulary, halves: Halves
) -> "Validation":
    """Only the first process scores, and so needs the `halves`.

    Scoring at the ends of epochs leaves the steps as they are. The score sees one use of the
    vectors, so it does not choose among the epochs, unless the model has early stopping.
    """

    def score(params: Params) -> float:
        embedder = StaticEmbedder(spec.word_table(Trained(config, params, vocabulary)))
        found = embedder([*halves.firsts, *halves.seconds], None, -1)
        return float(reciprocal_ranks(found.vectors).mean())

    epoch, settings = job.batches.steps_per_epoch, vars(config)
    usual = epoch * math.ceil(job.steps / epoch / _SCORINGS_OF_A_TABLE)
    return training.Validation(
        lambda params: {METRIC: hosts.gather(hosts.on_first(lambda: score(params)))[0]},
        every=settings.get("valid_every") or (epoch if "patience" in settings else usual),
        patience=settings.get("patience", 0),
        goal=METRIC,
        from_the_start=bool(config.warm_start),
        prefers_last="patience" not in settings,
    )
