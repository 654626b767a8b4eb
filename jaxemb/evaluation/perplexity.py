"""How well a language model predicts a corpus."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxemb.data.corpus import CorpusSummary
from jaxemb.data.prepared import TOKENS
from jaxemb.data.reading import Reader
from jaxemb.data.sources import Source
from jaxemb.distributed.parallel import Hardware, devices_for_answers
from jaxemb.evaluation.scores import Score
from jaxemb.progress import Meter
from jaxemb.trained import Trained
from jaxemb.training.metrics import Totals, perplexity
from jaxemb.training.validation import Scorer, held_out_totals

MakeScorer = Callable[[Trained[Any], Hardware], Scorer]


log = logging.getLogger(__name__)


def score_perplexity(
    make_scorer: MakeScorer, trained: Trained[Any], reader: Reader, source: Source
) -> Score:
    """exp of the mean loss, with each token scored once."""
    totals, summary = _scored(make_scorer, trained, reader, source)
    loss, total, unknown = totals["loss"][0], round(totals["loss"][1]), summary.unknown
    if unknown:
        log.warning(
            "%s of the %s tokens in %s are outside the vocabulary and were scored as <unk>, so "
            "compare this perplexity only with those of models that have the same vocabulary.",
            *(f"{unknown:,}", f"{total:,}", source.name),
        )
    counts: Any = {"covered": max(0, total - unknown), "total": total}
    row: Any = {
        "file": source.name,
        "metric": "perplexity",
        "score": perplexity(loss / total),
        **counts,
    }
    if others := sorted(totals.keys() - {"loss"}, reverse=True):  # Such as ELMo's two directions.
        row["sections"] = [
            {"section": name, "score": perplexity(totals[name][0] / total), **counts}
            for name in others
        ]
    return row


def score_masked(
    make_scorer: MakeScorer, trained: Trained[Any], reader: Reader, source: Source
) -> list[Score]:
    """A row for each loss and accuracy of pre-training."""
    return [
        Score(
            file=source.name,
            metric=name,
            score=total / count if count else None,
            covered=round(count),
            total=round(count),
        )
        for name, (total, count) in _scored(make_scorer, trained, reader, source)[0].items()
    ]


def _scored(
    make_scorer: MakeScorer, trained: Trained[Any], reader: Reader, source: Source
) -> tuple[Totals, CorpusSummary]:
    devices = devices_for_answers()
    scorer = make_scorer(trained, Hardware.of(devices))
    with tempfile.TemporaryDirectory() as folder, Meter("scoring") as meter:
        corpus = reader.read_held_out(source, Path(folder, TOKENS), trained.vocabulary)
        return held_out_totals(scorer, corpus, devices, meter)(trained.params), corpus.summary
