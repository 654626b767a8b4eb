"""Decides whether a command is the one that started a run, and names the difference if not."""

import dataclasses
from typing import Any

from jaxemb.config import Config, TrainConfig, flag
from jaxemb.errors import JaxembError
from jaxemb.storage.run import Run, RunRecord
from jaxemb.text.corpus import Corpus

_REMEDY = "Choose another --out, or pass --overwrite to start it again."


def record_to_continue(
    run: Run, model: str, requested: TrainConfig, *, overwrite: bool
) -> RunRecord | None:
    """The folder's record if these settings carry it on, or None if the run is to start afresh.

    Even with `overwrite`, a stopped run is carried on, since that ends as starting again would.
    """
    record = run.record()
    if not record or not (run.saved_steps() or run.result()):  # There is nothing to lose.
        return None
    difference = _difference(record, model, requested)
    if overwrite:
        other_devices = requested.devices not in (
            record.requested["devices"],
            record.config["devices"],
        )
        return None if difference or other_devices or run.result() else record
    if difference:
        raise JaxembError(f"{run.path} {difference}. {_REMEDY}")
    return record


def _difference(record: RunRecord, model: str, requested: TrainConfig) -> str | None:
    if record.model != model:
        return f"is a run of {record.model}, not {model}"
    differences = []
    for field in dataclasses.fields(requested):
        now = getattr(requested, field.name)
        # A setting that is newer than the run had its default then.
        asked = record.requested.get(field.name, field.default)
        used = record.config.get(field.name, field.default)
        if now not in (asked, used) and not field.metadata["may_change"]:
            differences.append(f"{flag(field.name)} was {_show(used)} and is now {_show(now)}")
    return f"has other settings: {'; '.join(differences)}" if differences else None


def another_corpus(run: Run, record: RunRecord, corpus: Corpus, name: str) -> JaxembError:
    return JaxembError(
        f"{run.path} was trained on another corpus: {record.corpus['tokens']:,} tokens from "
        f"{record.corpus['name']}. Now there are {corpus.summary.tokens:,} from {name}, and the "
        f"text differs. {_REMEDY}"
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
