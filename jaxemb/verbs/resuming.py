"""Decides whether a command is the one that started a run, and names the difference if not."""

import dataclasses
from typing import Any

from jaxemb.config import Config, TrainConfig, flag
from jaxemb.errors import JaxembError
from jaxemb.storage.run import Run, RunRecord
from jaxemb.text.corpus import Corpus

_REMEDY = "Choose another --out, or pass --overwrite to start it again."


def check_same_settings(run: Run, record: RunRecord, model: str, requested: TrainConfig) -> None:
    if record.model != model:
        raise JaxembError(f"{run.path} is a run of {record.model}, not {model}. {_REMEDY}")
    differences = []
    for field in dataclasses.fields(requested):
        now = getattr(requested, field.name)
        # A setting that is newer than the run had its default then.
        asked = record.requested.get(field.name, field.default)
        used = record.config.get(field.name, field.default)
        if now not in (asked, used) and not field.metadata["may_change"]:
            differences.append(f"{flag(field.name)} was {_show(used)} and is now {_show(now)}")
    if differences:
        raise JaxembError(f"{run.path} has other settings: {'; '.join(differences)}. {_REMEDY}")


def check_same_corpus(run: Run, record: RunRecord, corpus: Corpus, name: str) -> None:
    if corpus.summary.digest != record.corpus["digest"]:
        raise JaxembError(
            f"{run.path} was trained on another corpus: {record.corpus['tokens']:,} tokens from "
            f"{record.corpus['name']}. Now there are {corpus.summary.tokens:,} from {name}, and "
            f"the text differs. {_REMEDY}"
        )


def resumed_config(record: RunRecord, requested: Config) -> Config:
    """The run's own settings, which keep the automatic choices made when it started."""
    fixed = [
        field.name for field in dataclasses.fields(requested) if not field.metadata["may_change"]
    ]
    stored = {name: record.config[name] for name in fixed if name in record.config}
    return dataclasses.replace(requested, **stored)


def _show(value: Any) -> str:
    return "not given" if value is None else repr(value)
