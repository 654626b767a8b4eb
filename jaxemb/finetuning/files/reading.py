"""Reads a task's examples from a file, a data set or Python."""

import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.batching import batches_by_size
from jaxemb.data import tfds
from jaxemb.data.beir import has_split, is_beir
from jaxemb.data.sources import files_named
from jaxemb.errors import JaxembError, plural
from jaxemb.finetuning.config import TASKS, FinetuneConfig
from jaxemb.finetuning.files.conll import read_conll
from jaxemb.finetuning.files.examples import Examples, Wanted, is_list
from jaxemb.finetuning.files.labels import check_labels, task_of, with_final_labels
from jaxemb.finetuning.files.pairs import (
    embed_task,
    pairs_of_beir,
    pairs_of_table,
    with_final_classes,
)
from jaxemb.finetuning.files.rows import examples_of_table
from jaxemb.finetuning.files.splitting import hold_out
from jaxemb.finetuning.files.tables import (
    Table,
    continued,
    table_of_copa,
    table_of_records,
    table_of_text,
)
from jaxemb.io.buckets import is_remote, readable_path
from jaxemb.io.paths import PathLike, archive_of
from jaxemb.io.reading import Decoding, Entry, entries, only_entry, split_lines
from jaxemb.io.records import Records, class_names, content_of, numbered
from jaxemb.task import Task

ExamplesLike = PathLike | Iterable[Any]

# Of a file to predict, so much is read to learn its layout. The rest is streamed.
_RECORDS_AT_FIRST, _CHARACTERS_AT_FIRST, _LINES_AT_FIRST = 4096, 1 << 22, 16

log = logging.getLogger(__name__)


class TaskData(NamedTuple):
    task: Task
    training: Examples
    dev: Examples
    is_split: bool = False  # Whether `dev` was held out of the training file.


def read_task(config: FinetuneConfig, train: ExamplesLike, dev: ExamplesLike | None) -> TaskData:
    if not config.task:
        raise JaxembError(f"Give --task, one of: {', '.join(TASKS)}.")
    wanted = Wanted.by(config.task, config)
    training = read_examples(train, wanted, config.encoding, tfds.TRAINING)
    if config.task == "embed":
        if dev is None:
            training, held_out = hold_out(config.task, training, config.seed)
        else:
            held_out = read_examples(dev, wanted, config.encoding)
        task, training = embed_task(training, held_out, config.seed)
        task = dataclasses.replace(task, scale=config.scale, matryoshka_dims=config.widths)
        return TaskData(task, training, held_out, dev is None)
    task = task_of(config.task, training)
    task = dataclasses.replace(task, label_separator=config.label_separator or "")
    if dev is None:
        return TaskData(task, *hold_out(config.task, training, config.seed), is_split=True)
    held_out = read_examples(dev, wanted.as_learnt(task), config.encoding)
    check_labels(task, held_out)
    return TaskData(task, training, held_out)


def read_examples(
    given: ExamplesLike, wanted: Wanted, encoding: str = "utf-8", split: str = tfds.HELD_OUT
) -> Examples:
    """Labelled ones. `split` is that of a TFDS data set or a BEIR folder whose name gives none."""
    of_table = pairs_of_table if wanted.task == "embed" else examples_of_table
    parts = [
        of_table(part, wanted) if isinstance(part, Table) else part
        for part in read_parts(given, wanted, encoding, split)
    ]
    found = parts[0]._replace(items=[one for part in parts for one in part.items])
    if parts[1:] and wanted.located:
        items = [x._replace(place=f"{part.name}, {x.place}") for part in parts for x in part.items]
        found = found._replace(items=items)
    if isinstance(given, str | os.PathLike) and (parts[1:] or is_remote(given)):
        found = found._replace(name=os.fspath(given))
    return (with_final_classes if wanted.task == "embed" else with_final_labels)(found, wanted)


def read_parts(
    given: ExamplesLike, wanted: Wanted, encoding: str, split: str = tfds.HELD_OUT
) -> Iterator[Table | Examples]:
    """One for each file. A table to predict must be read to its end before the next."""
    if not isinstance(given, str | os.PathLike):
        table = _of_records("the given data", numbered(_items(given, wanted), "item"), wanted)
        is_named = wanted.task in ("tag", "multilabel", "embed")
        yield table._replace(class_names=class_names(is_named and getattr(given, "features", None)))
    elif tfds.is_name(given):
        yield _data_set_table(os.fspath(given), split, wanted)
    elif wanted.task == "embed" and is_beir(name := os.fspath(given)):
        name = name if split != tfds.TRAINING or has_split(name) else f"{name}:train"
        yield pairs_of_beir(name, Decoding(encoding, wanted.lenient))
    else:
        # Answers are counted in characters, of which U+FEFF is one.
        decoding = Decoding(encoding, wanted.lenient, exact=wanted.task == "qa")
        yield from (_of_entry(entry, wanted, decoding) for entry in _shards(given))


def _of_records(name: str, records: Records, wanted: Wanted) -> Table:
    return table_of_records(name, records, None if wanted.labelled else _RECORDS_AT_FIRST)


def _shards(given: PathLike) -> Iterator[Entry]:
    """One file, or those of a glob or of a folder of shards. An archive may hold other splits."""
    path = readable_path(given)
    is_glob = bool(re.search(r"[*?\[]", path.name)) and not os.path.lexists(path)
    if is_glob or os.path.isdir(path):  # noqa: PTH112
        files = files_named(os.fspath(path))
        stems = {(file.parent, re.sub(r"\d+-of-\d+-\w+|\d+", "", file.name)) for file in files}
        if not is_glob and len(stems) > 1:
            raise JaxembError(
                f"{given} is a folder, and its files are not the numbered shards of one table. "
                f"Give a file, or a glob such as {Path(path, 'train*')}."
            )
        yield from itertools.chain.from_iterable(map(entries, files))
        return
    if isinstance(given, str) and given != "-" and not (os.path.lexists(path) or archive_of(path)):
        raise JaxembError(f"There is no file {given[:200]!r}. In Python, one text goes in a list.")
    with only_entry(path) as entry:
        yield entry


def _of_entry(entry: Entry, wanted: Wanted, decoding: Decoding) -> Table | Examples:
    if (content := content_of(entry, decoding)).records:
        table = _of_records(entry.name, content.records, wanted)
        return table._replace(class_names=content.class_names, types=content.types)
    # A byte-order mark may open each of several files that were joined.
    lines = (line.removeprefix("\ufeff") + "\n" for line in split_lines(content.blocks))
    blocks = map("".join, batches_by_size(lines, len, _CHARACTERS_AT_FIRST))
    start, *later = [*itertools.islice(blocks, 2)] or [""]
    is_copa = re.match(r"\s*<(\?xml|!DOCTYPE|copa)", start)
    streams = later and not (wanted.labelled or is_copa) and start.count("\n") > _LINES_AT_FIRST
    streams = streams and not (wanted.task == "tag" and read_conll(entry, start, wanted))
    if streams and (table := table_of_text(entry, start, wanted)).rows:
        return continued(table, start, itertools.chain(later, blocks), wanted)
    text = "".join([start, *later, *blocks])
    if is_copa:
        return table_of_copa(entry.name, text)
    if wanted.task == "tag" and (found := read_conll(entry, text, wanted)):
        return found
    return table_of_text(entry, text, wanted)


def _data_set_table(name: str, split: str, wanted: Wanted) -> Table:
    found = tfds.find(name, wanted.data_dir, split)
    # A choice's label is an index among its options, and SNLI's -1 a pair without agreement.
    no_class = "-" if wanted.task in ("entail", "embed") else None
    records = list(found.records(name_classes=wanted.task != "choice", no_class=no_class))
    # TFDS makes an empty record of the blank line that ends a CoNLL file.
    kept = [record for record in records if any(value != [] for value in record.values())]
    if len(kept) < len(records):
        log.warning(
            "Skipped %s of %s.", plural(len(records) - len(kept), "empty record"), found.name
        )
    return table_of_records(found.name, numbered(kept, "record"))


def _items(given: Any, wanted: Wanted) -> Iterable[Any]:
    if hasattr(given, "columns") and hasattr(given, "to_dict"):  # pandas would yield the names.
        index = {*getattr(getattr(given, "index", None), "names", ())} - {None, *given.columns}
        if index and wanted.located:  # A named index holds ids.
            given = given.reset_index([name for name in given.index.names if name in index])
        return given.to_dict("records")
    if isinstance(given, bytes) or not isinstance(given, Iterable):
        raise JaxembError(f"Examples are a file or a list, not {type(given).__name__}.")
    if not isinstance(given, Mapping):
        return given
    columns = list(given.values())
    if "data" in given or not all(is_list(c) and len(c) == len(columns[0]) for c in columns):
        return [given]
    if wanted.task == "tag" and not any(is_list(cell) for c in columns for cell in c):
        return [given]
    return [dict(zip(given, row, strict=True)) for row in zip(*columns, strict=True)]
