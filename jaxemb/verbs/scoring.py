"""How well a language model predicts a corpus."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxemb.contracts import Hardware, Scorer, Trained
from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Score, SectionScore
from jaxemb.parallel import devices_for_answers
from jaxemb.progress import Meter
from jaxemb.text.corpus import Corpus
from jaxemb.text.sources import Source
from jaxemb.training.held_out import held_out_totals
from jaxemb.training.metrics import Totals, perplexity
from jaxemb.verbs.reading import read_held_out
from jaxemb.verbs.weights import Weights

MakeScorer = Callable[[Trained[Any], Hardware], Scorer]

log = logging.getLogger(__name__)


def score_perplexity(
    make_scorer: MakeScorer, weights: Weights, source: Source, stride: int | None
) -> Score:
    """exp of the mean loss, with each token scored once."""
    model, trained = weights.model, weights.trained
    config, windows = trained.config, {}
    if hasattr(config, "stride"):
        stride = max(1, config.positions // 2) if stride is None else stride
        windows = {"context": config.positions, "stride": stride}
    elif stride is not None:
        raise JaxembError(
            f"--stride is for a model that reads text in windows, and {model} does not."
        )
    trained = trained._replace(config=dataclasses.replace(config, **windows))
    with _scored(model, make_scorer, trained, source) as (totals, corpus):
        unknown = corpus.summary.unknown
    loss, total = totals["loss"][0], round(totals["loss"][1])
    if unknown:
        log.warning(
            "%s of the %s tokens in %s are outside the vocabulary and were scored as <unk>, so "
            "compare this perplexity only with those of models that have the same vocabulary.",
            *(f"{unknown:,}", f"{total:,}", source.name),
        )
    covered = max(0, total - unknown)
    row = Score(
        file=source.name,
        metric="perplexity",
        score=perplexity(loss / total),
        covered=covered,
        total=total,
    )
    if others := [name for name in totals if name != "loss"]:  # Such as ELMo's two directions.
        row["sections"] = [
            SectionScore(
                section=name,
                score=perplexity(totals[name][0] / total),
                covered=covered,
                total=total,
            )
            for name in sorted(others, reverse=True)
        ]
    if windows:
        row["context"], row["stride"] = windows["context"], windows["stride"]
    return row


def score_masked(make_scorer: MakeScorer, weights: Weights, source: Source) -> list[Score]:
    """A row for each loss and accuracy of pre-training."""
    with _scored(weights.model, make_scorer, weights.trained, source) as (totals, _):
        return [
            Score(
                file=source.name,
                metric=name,
                score=total / count if count else None,
                covered=round(count),
                total=round(count),
            )
            for name, (total, count) in totals.items()
        ]


@contextlib.contextmanager
def _scored(
    model: str, make_scorer: MakeScorer, trained: Trained[Any], source: Source
) -> Iterator[tuple[Totals, Corpus]]:
    devices = devices_for_answers()
    scorer = make_scorer(trained, Hardware.of(devices))
    with tempfile.TemporaryDirectory() as folder, Meter("scoring") as meter:
        path = Path(folder, "tokens.bin")
        corpus = read_held_out(model, trained.config, source, path, trained.vocabulary)
        yield held_out_totals(scorer, corpus, devices, meter)(trained.params), corpus
