"""Reads a task's examples from a file, a data set or Python."""

import dataclasses
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxemb.data import tfds
from jaxemb.data.sources import files_named
from jaxemb.data.tfds import TRAINING
from jaxemb.errors import JaxembError
from jaxemb.finetuning.config import TASKS, FinetuneConfig
from jaxemb.finetuning.files import conll, names, tables
from jaxemb.finetuning.files.examples import Examples, Wanted
from jaxemb.finetuning.files.labels import with_final_labels
from jaxemb.finetuning.files.rows import examples_of_table
from jaxemb.finetuning.files.summary import check_labels, task_of, wanted_for
from jaxemb.finetuning.files.tables import Table, copa_table, with_header
from jaxemb.io.buckets import is_remote, readable_path
from jaxemb.io.paths import TABLES, PathLike, archive_of
from jaxemb.io.reading import Decoding, Entry, entries, only_entry, split_lines
from jaxemb.io.records import class_names, content_of, numbered
from jaxemb.io.tables import ONE_COLUMN, Row, find_header, find_separator, plain_name, split_rows
from jaxemb.task import Task

ExamplesLike = PathLike | Iterable[Any]

log = logging.getLogger(__name__)


def read_examples(
    given: ExamplesLike, wanted: Wanted, encoding: str = "utf-8", split: str = tfds.HELD_OUT
) -> Examples:
    """`split` is that of a TFDS data set whose name gives none."""
    if not isinstance(given, str | os.PathLike):
        table = tables.table_of_placed("the given data", numbered(_items(given, wanted), "item"))
        features = getattr(given, "features", None) if wanted.task in ("tag", "multilabel") else {}
        found = _of_table(table._replace(class_names=class_names(features)), wanted)
    elif tfds.is_name(given):
        found = _of_data_set(tfds.find(os.fspath(given), wanted.data_dir, split), wanted)
    else:
        # Answers are counted in characters, of which U+FEFF is one.
        decoding = Decoding(encoding, wanted.lenient, exact=wanted.task == "qa")
        first, *rest = (_of_entry(entry, wanted, decoding) for entry in _shards(given))
        found = first._replace(items=[one for part in (first, *rest) for one in part.items])
        found = found._replace(name=os.fspath(given)) if rest or is_remote(given) else found
    return with_final_labels(found, wanted)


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
    elif (
        isinstance(given, str) and given != "-" and not (os.path.lexists(path) or archive_of(path))
    ):
        raise JaxembError(f"There is no file {given[:200]!r}. In Python, one text goes in a list.")
    else:
        with only_entry(path) as entry:
            yield entry


def _of_entry(entry: Entry, wanted: Wanted, decoding: Decoding) -> Examples:
    if (content := content_of(entry, decoding)).records:
        table = tables.table_of_placed(entry.name, content.records)
        return _of_table(table._replace(class_names=content.class_names), wanted)
    # A byte-order mark may open each of several files that were joined.
    text = re.sub("(?m)^\ufeff", "", "".join(content.blocks))
    if re.match(r"\s*<(\?xml|!DOCTYPE|copa)", text):
        return _of_table(copa_table(entry.name, text), wanted)
    if wanted.task == "tag" and (columns := _word_columns(text, entry, wanted)):
        return conll.examples_of_columns(entry.name, columns, wanted)
    table = with_header(_plain_table(entry, text, wanted), wanted, is_table=entry.suffix in TABLES)
    return _of_table(table, wanted)


def _of_data_set(found: tfds.DataSet, wanted: Wanted) -> Examples:
    # A choice's label is a place among its options, and SNLI's -1 a pair without agreement.
    no_class = "-" if wanted.task == "entail" else None
    records = list(found.records(name_classes=wanted.task != "choice", no_class=no_class))
    # TFDS makes an empty record of the blank line that ends a CoNLL file.
    kept = [record for record in records if any(value != [] for value in record.values())]
    if len(kept) < len(records):
        log.warning("Skipped %d empty records of %s.", len(records) - len(kept), found.name)
    return _of_table(tables.table_of_placed(found.name, numbered(kept, "record")), wanted)


def _items(given: Any, wanted: Wanted) -> Iterable[Any]:
    if hasattr(given, "columns") and hasattr(given, "to_dict"):  # pandas would yield the names.
        return given.to_dict("records")
    if isinstance(given, bytes) or not isinstance(given, Iterable):
        raise JaxembError(f"Examples are a file or a list, not {type(given).__name__}.")
    if not isinstance(given, Mapping):
        return given
    columns = list(given.values())
    if "data" in given or not all(tables.is_list(c) and len(c) == len(columns[0]) for c in columns):
        return [given]
    if wanted.task == "tag" and not any(tables.is_list(cell) for c in columns for cell in c):
        return [given]
    return [dict(zip(given, row, strict=True)) for row in zip(*columns, strict=True)]


def _word_columns(text: str, entry: Entry, wanted: Wanted) -> conll.Columns | None:
    if columns := conll.slashed_columns(text, wanted):
        return columns
    comma, text = find_separator(text) or "\t", re.sub(r"\Asep=.\n", "\n", text)
    header = map(plain_name, text.lstrip().partition("\n")[0].split(comma))
    is_csv = comma != "\t" and (entry.suffix == ".csv" or len(names.known("tag") & {*header}) > 1)
    columns = conll.split_columns(text, comma if is_csv else None)
    return columns if conll.has_a_word_a_line(columns, wanted) else None


def _plain_table(entry: Entry, text: str, wanted: Wanted) -> Table:
    def lines() -> Table:
        rows = [Row(place, [line]) for place, line in numbered(split_lines([text]), "line")]
        return Table(entry.name, rows, separator=ONE_COLUMN)

    if not (separator := find_separator(text) or ("," if entry.suffix == ".csv" else None)):
        return lines()
    rows = list(split_rows(split_lines([text]), separator, text))
    table, rows = Table(entry.name, rows, separator=separator), [r for r in rows if r.is_filled]
    _warn_of_swallowed_rows(entry.name, rows, separator)
    one_text = wanted.task == "tag" or (
        wanted.task in ("classify", "multilabel") and wanted.texts < 2
    )
    if wanted.labelled or wanted.text_columns or not one_text or separator == "\t" or not rows:
        return table
    # A text on each line may have a comma on each line too.
    labels = sum(cell.strip() in wanted.labels for row in rows for cell in row.cells)
    first = rows[0].cells
    known, top = names.known(wanted.task), rows if entry.suffix in TABLES else rows[:1]
    has_header = find_header(top, lambda cells: cells[1:] and known & {*cells}) is not None
    is_even = all(len(row.cells) == len(first) for row in rows)
    is_prose = all(row.cells[-1].startswith(" ") and not row.cells[0].isdecimal() for row in rows)
    is_csv = is_even and entry.suffix == ".csv" and not (is_prose and first[1:])
    return table if labels >= len(rows) / 2 or has_header or is_csv else lines()


def _warn_of_swallowed_rows(name: str, rows: list[Row], separator: str) -> None:
    """Two stray quotation marks make one cell of all between them, and that is valid CSV.

    Such a cell has a line that ends, or a later one that starts, with another row's label.
    """
    firsts, lasts = (Counter(row.cells[at] for row in rows if row.cells[1:]) for at in (0, -1))
    for row in rows:
        for before, after in (cell.split("\n")[:2] for cell in row.cells if "\n" in cell):
            (_, ends, last), (first, starts, _) = (
                before.rpartition(separator),
                after.partition(separator),
            )
            if (ends and last and lasts[last]) or (starts and first and firsts[first] > 1):
                problem = "opens a quotation that seems to take in the next rows"
                log.warning("%s, %s %s. They are read as one text.", name, row.place, problem)
                return


def _of_table(table: Table, wanted: Wanted) -> Examples:
    if table.rows:
        return examples_of_table(table, wanted)
    if wanted.labelled or not table.in_order:
        raise JaxembError(f"{table.name} has no examples.")
    return Examples(table.name, [])


def read_task(
    config: FinetuneConfig, train: ExamplesLike, dev: ExamplesLike
) -> tuple[Task, Examples, Examples]:
    if not config.task:
        raise JaxembError(f"Give --task, one of: {', '.join(TASKS)}.")
    wanted = Wanted.by(config.task, config)
    training = read_examples(train, wanted, config.encoding, TRAINING)
    learnt = dataclasses.replace(
        task_of(config.task, training), label_separator=config.label_separator or ""
    )
    held_out = read_examples(dev, wanted_for(learnt, wanted), config.encoding)
    check_labels(learnt, held_out)
    return learnt, training, held_out
