"""A prediction's runners-up, and its columns in a table beside those of its input."""

import functools
import heapq
import itertools
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxemb.errors import JaxembError, check_top
from jaxemb.finetuning.files.unlabelled import Batch
from jaxemb.io.table_writer import Rows, write_table
from jaxemb.task import Task

Record = dict[str, Any]

_RANKED = ("classify", "entail", "multilabel", "choice")
# For each task, a column's name and the key of the record that fills it.
_COLUMNS = {
    "classify": {"predicted": "label", "score": "score"},
    "entail": {"predicted": "label", "score": "score"},
    "multilabel": {"predicted": "labels", "score": "score"},
    "similarity": {"predicted": "score"},
    "choice": {"predicted": "label", "score": "score", "predicted_choice": "choice"},
    "qa": {"predicted": "answer", "score": "score", "start": "start", "end": "end"},
    "tag": {
        "predicted": "tags",
        "score": "score",
        "predicted_words": "words",
        "entities": "entities",
    },
}
_OF_A_WORD = {"predicted": "tag", "score": "score"}

log = logging.getLogger(__name__)


def check_ranked(task: Task, top: int | None) -> None:
    if top is not None:
        check_top(top)
    if top and top > 1 and task.name not in _RANKED:
        raise JaxembError(f"--top is for the tasks {', '.join(_RANKED)}, and this is {task.name}.")


def with_top(record: Record, top: int | None) -> Record:
    if not top or "probabilities" not in record:
        return record
    best = heapq.nlargest(top, record["probabilities"].items(), key=lambda pair: pair[1])
    return record | {"top": [{"label": label, "score": score} for label, score in best]}


def write_predictions(
    out: Path,
    task: Task,
    batches: Iterator[tuple[Batch, list[Record]]],
    top: int | None,
    *,
    overwrite: bool,
) -> dict[str, Any]:
    """Writes each input row with its prediction, and returns what was counted."""
    first, counts = [*itertools.islice(batches, 1)], {"rows": 0, "empty": 0}
    keys = _OF_A_WORD if first and first[0][0].by_word else _COLUMNS[task.name]
    most = min(top or 0, math.inf if task.name == "choice" else len(task.labels))
    # A set of labels need not hold the likeliest one, so that is listed too.
    ranks = range(1 if task.name == "multilabel" else 2, int(most) + 1)
    ranked = [f"{name}_{rank}" for rank in ranks for name in ("predicted", "score")]
    added = [*[*keys][:2], *ranked, *[*keys][2:]]

    @functools.cache
    def renamed(names: tuple[str, ...]) -> list[str]:
        """`predicted` is always the model's, so an input column of that name gives way."""
        return [free(name, names) if name.lower() in added else name for name in names]

    @functools.cache
    def free(name: str, taken: tuple[str, ...]) -> str:
        new = f"input_{name}"
        while new in taken:
            new = f"input_{new}"
        log.info("The input's column %s is written as %s.", name, new)
        return new

    def answer(record: Record) -> Record:
        found = dict.fromkeys(added) | {name: record.get(key) for name, key in keys.items()}
        for rank, one in enumerate(record.get("top", ()), 1):
            if rank in ranks:
                found |= {f"predicted_{rank}": one["label"], f"score_{rank}": one["score"]}
        return found

    def rows(batch: Batch, records: list[Record]) -> Iterator[Record]:
        for row, record in zip(batch.rows, records, strict=True):
            names = renamed(tuple(row))
            if batch.by_word and record["words"]:
                for *cells, tag, score in zip(
                    *row.values(), record["tags"], record["scores"], strict=True
                ):
                    yield dict(zip(names, cells, strict=True)) | {"predicted": tag, "score": score}
            else:
                counts["empty"] += record["score"] is None
                yield dict(zip(names, row.values(), strict=True)) | answer(record)

    def tables() -> Iterator[Rows]:
        for batch, records in itertools.chain(first, batches):
            found = list(rows(batch, records))
            counts["rows"] += len(found)
            yield Rows(
                found, dict(zip(renamed(tuple(batch.types)), batch.types.values(), strict=True))
            )

    columns = write_table(out, tables(), added, overwrite=overwrite)
    return {"out": str(out), **counts, "columns": columns}
