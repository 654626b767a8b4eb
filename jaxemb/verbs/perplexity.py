"""A language model's perplexity on a corpus."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxemb.contracts import Hardware, Scorer, Trained
from jaxemb.evaluation.scores import Score
from jaxemb.parallel import choose_devices
from jaxemb.text.corpus import encode_corpus
from jaxemb.text.sources import Source
from jaxemb.training.held_out import held_out_loss
from jaxemb.training.metrics import perplexity

log = logging.getLogger(__name__)


def score_perplexity(
    make_scorer: Callable[[Any, Hardware], Scorer], trained: Trained[Any], source: Source
) -> Score:
    """exp of the mean loss over every token and every line end, each scored once."""
    with tempfile.TemporaryDirectory() as folder:
        corpus = encode_corpus(source, Path(folder, "tokens.bin"), trained.vocabulary)
        unknown = corpus.unknown_tokens()
        devices = choose_devices(None, useful_cores=1, before=None)
        scorer = make_scorer(trained.config, Hardware.of(devices))
        loss = held_out_loss(scorer, corpus, devices)(trained.params)
    total = corpus.summary.ids
    if unknown:
        log.warning(
            "%s of the %s tokens in %s are outside the vocabulary and were scored as <unk>, so "
            "compare this perplexity only with those of models that have the same vocabulary.",
            *(f"{unknown:,}", f"{total:,}", source.name),
        )
    return Score(
        file=source.name,
        metric="perplexity",
        score=perplexity(loss),
        covered=total - unknown,
        total=total,
    )
