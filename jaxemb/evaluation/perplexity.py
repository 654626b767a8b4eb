"""How well a language model predicts held-out text: the next token, or masked ones."""

import dataclasses
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.data.prepared import TOKENS
from jaxemb.data.reading import Encode, Reader
from jaxemb.data.sources import CorpusLike
from jaxemb.data.tfds import HELD_OUT
from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Score
from jaxemb.progress import Meter
from jaxemb.trained import Trained

log = logging.getLogger(__name__)


class LanguageModel(NamedTuple):
    """The last three are from its spec."""

    name: str
    trained: Trained[Any]
    scorer: Callable[[Trained[Any], Any], Any]
    encode: Encode
    with_stride: Callable[[Any, int | None], Any] | None


class Reading(NamedTuple):
    """These settings hold, and not those by which the model's own corpus was read."""

    encoding: str
    lenient: bool
    text_field: str | None
    data_dir: str | None


def score_perplexity(
    model: LanguageModel, corpus: CorpusLike, reading: Reading, stride: int | None
) -> Score:
    """exp of the mean loss, with each token scored once."""
    from jaxemb.training.metrics import perplexity

    windows = {}
    if model.with_stride:
        config = model.with_stride(model.trained.config, stride)
        model = model._replace(trained=model.trained._replace(config=config))
        windows = {"context": config.context, "stride": config.stride}
    elif stride is not None:
        raise JaxembError(
            f"--stride is for a model that reads in windows, and {model.name} does not."
        )
    file, totals, unknown = _totals(model, corpus, reading)
    total = round(totals["loss"][1])
    if unknown:
        log.warning(
            f"{unknown:,} of the {total:,} tokens in {file} are outside the vocabulary and were "
            "scored as <unk>, so compare this perplexity only with those of models that have the "
            "same vocabulary."
        )

    def score(name: str) -> Any:
        value = perplexity(totals[name][0] / total)
        return {"score": value, "covered": max(0, total - unknown), "total": total}

    row = {"file": file, "metric": "perplexity"} | score("loss")
    if others := sorted(totals.keys() - {"loss"}, reverse=True):  # Such as ELMo's two directions.
        row["sections"] = [{"section": name} | score(name) for name in others]
    return row | windows


def score_masked(model: LanguageModel, corpus: CorpusLike, reading: Reading) -> list[Score]:
    """A row for each loss and accuracy of pre-training."""
    file, totals, _ = _totals(model, corpus, reading)
    counts = {name: round(count) for name, (_, count) in totals.items()}
    means = {name: total / count for name, (total, count) in totals.items() if count}
    return [
        Score(file=file, metric=name, score=means.get(name), covered=count, total=count)
        for name, count in counts.items()
    ]


def _totals(model: LanguageModel, text: CorpusLike, reading: Reading) -> tuple[str, Any, int]:
    """The corpus's name, each metric's total and count, and how many tokens are unknown."""
    from jaxemb.distributed.parallel import Hardware, devices_for_answers
    from jaxemb.training.validation import held_out_totals

    trained, devices = model.trained, devices_for_answers()
    config = dataclasses.replace(trained.config, **reading._asdict(), token_separator=None)
    source = (reader := Reader(config, model.name, model.encode)).open(text, split=HELD_OUT)
    scorer = model.scorer(trained, Hardware.of(devices))
    with tempfile.TemporaryDirectory() as folder, Meter("scoring") as meter:
        corpus = reader.read_held_out(source, Path(folder, TOKENS), trained.vocabulary)
        totals = held_out_totals(scorer, corpus, devices, meter)(trained.params)
    return source.name, totals, corpus.summary.unknown
