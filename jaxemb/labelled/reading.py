"""Recognises a task's file by its content, or takes its examples from Python."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxemb.errors import JaxembError
from jaxemb.files.buckets import is_url, readable_path
from jaxemb.files.delimited import plain_name
from jaxemb.files.paths import JSON_LINES, suffixes
from jaxemb.files.reading import Decoding, PathLike, display_name, read_blocks
from jaxemb.labelled import conll, names, tables
from jaxemb.labelled.copa import copa_table
from jaxemb.labelled.examples import Examples, Wanted
from jaxemb.labelled.headers import with_header
from jaxemb.labelled.rows import examples_of_table
from jaxemb.labelled.tables import Table
from jaxemb.text import tfds

ExamplesLike = PathLike | Iterable[Any]

log = logging.getLogger(__name__)


def read_examples(
    given: ExamplesLike, wanted: Wanted, encoding: str = "utf-8", split: str = tfds.HELD_OUT
) -> Examples:
    """`split` is that of a TFDS data set whose name gives none."""
    if not isinstance(given, str | os.PathLike):
        items = _items(given, wanted)
        return _of_table(tables.table_of_items("the given data", items, "item"), wanted)
    if tfds.is_name(given):
        return _of_data_set(tfds.find(os.fspath(given), wanted.data_dir, split), wanted)
    path = readable_path(given)
    if isinstance(given, str) and given != "-" and not os.path.lexists(path):
        raise JaxembError(f"There is no file {given[:200]!r}. In Python, one text goes in a list.")
    name = os.fspath(given) if is_url(given) else display_name(path)
    # Answers are counted in characters, of which U+FEFF is one.
    decoding = Decoding(encoding, wanted.lenient, exact=wanted.task == "qa")
    # Excel's `sep=;` may open a file, and a byte-order mark each of several that were joined.
    text = re.sub("(?m)^\ufeff|\\Asep=.$", "", "".join(read_blocks(path, decoding)))
    if table := _structured(name, text, path):
        return _of_table(table, wanted)
    if wanted.task == "tag" and (columns := _word_columns(text, path, wanted)):
        return conll.examples_of_columns(name, columns, wanted)
    table = _plain_table(name, text, path, wanted)
    blank = re.compile(r'\s*+("")?\s*' if table.rows and table.width == 1 else r"[\s;,|]*")
    empty = sum(bool(blank.fullmatch(line)) for line in text.strip().split("\n"))
    if empty and not wanted.labelled and table.rows:
        log.warning("%s has %s empty lines, which get no prediction.", name, f"{empty:,}")
    return _of_table(table, wanted)


def _of_data_set(found: tfds.DataSet, wanted: Wanted) -> Examples:
    # A choice's label is a place among its options, and SNLI's -1 a pair without agreement.
    no_class = "-" if wanted.task == "entail" else None
    records = list(found.records(name_classes=wanted.task != "choice", no_class=no_class))
    # TFDS makes an empty record of the blank line that ends a CoNLL file.
    kept = [record for record in records if any(value != [] for value in record.values())]
    if len(kept) < len(records):
        log.warning("Skipped %d empty records of %s.", len(records) - len(kept), found.name)
    return _of_table(tables.table_of_items(found.name, kept, "record"), wanted)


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


def _is_csv(path: Path) -> bool:
    return ".csv" in suffixes(path)


def _word_columns(text: str, path: Path, wanted: Wanted) -> conll.Columns | None:
    if columns := conll.slashed_columns(text, wanted):
        return columns
    comma = tables.find_delimiter(text) or "\t"
    header = map(plain_name, text.lstrip().partition("\n")[0].split(comma))
    is_csv = comma != "\t" and (_is_csv(path) or len(names.known("tag") & {*header}) > 1)
    columns = conll.split_columns(text, comma if is_csv else None)
    return columns if conll.has_a_word_a_line(columns, wanted) else None


def _structured(name: str, text: str, path: Path) -> Table | None:
    if re.match(r"\s*<(\?xml|!DOCTYPE|copa)", text):
        return copa_table(name, text)
    by_line = bool(JSON_LINES & suffixes(path))
    certain = by_line or ".json" in suffixes(path)
    if re.match(r'\s*(.*\n)?[\[{"]' if certain else r"\s*[\[{]", text):
        return tables.json_table(name, text, certain=certain, by_line=by_line)
    return None


def _plain_table(name: str, text: str, path: Path, wanted: Wanted) -> Table:
    delimiter = tables.find_delimiter(text) or ("," if _is_csv(path) else None)
    lines = tables.table_of_lines(name, text)
    table = tables.delimited_table(name, text, delimiter) if delimiter else lines
    one_text = wanted.task == "tag" or (wanted.task == "classify" and wanted.texts < 2)
    if wanted.labelled or wanted.text_columns or not one_text or delimiter in (None, "\t"):
        return table
    if not table.rows:
        return lines
    # A text on each line may have a comma on each line too.
    cells = [cell.strip() for row in table.rows for cell in row.cells]
    has_labels = sum(cell in wanted.labels for cell in cells) >= len(table.rows) / 2
    first = table.rows[0].cells
    has_header = first[1:] and not names.known(wanted.task).isdisjoint(map(plain_name, first))
    is_even = all(len(row.cells) == len(first) for row in table.rows)
    is_prose = all(
        row.cells[-1].startswith(" ") and not row.cells[0].isdecimal() for row in table.rows
    )
    is_csv = is_even and _is_csv(path) and not (is_prose and first[1:])
    return table if has_labels or has_header or is_csv else lines


def _of_table(table: Table, wanted: Wanted) -> Examples:
    table = with_header(table, wanted) if table.rows else table
    if table.rows:
        return examples_of_table(table, wanted)
    if wanted.labelled or not table.in_order:
        raise JaxembError(f"{table.name} has no examples.")
    return Examples(table.name, [])
