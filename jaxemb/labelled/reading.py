"""Recognises a task's file by its content, or takes its examples from Python."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxemb.errors import JaxembError
from jaxemb.files.reading import Decoding, PathLike, display_name, read_blocks
from jaxemb.files.writing import local_path
from jaxemb.labelled import conll, names, tables
from jaxemb.labelled.copa import copa_table
from jaxemb.labelled.examples import Examples, Wanted
from jaxemb.labelled.headers import with_header
from jaxemb.labelled.rows import examples_of_table
from jaxemb.labelled.tables import Table

ExamplesLike = PathLike | Iterable[Any]


def read_examples(given: ExamplesLike, wanted: Wanted, encoding: str = "utf-8") -> Examples:
    if not isinstance(given, str | os.PathLike):
        return _of_table(tables.table_of_items("the given data", _items(given), "item"), wanted)
    path = local_path(given)
    if isinstance(given, str) and " " in given and not os.path.lexists(path):
        raise JaxembError(f"There is no file {given[:200]!r}. In Python, one text goes in a list.")
    name = display_name(path)
    # Answers are counted in characters, of which U+FEFF is one.
    decoding = Decoding(encoding, wanted.lenient, exact=wanted.task == "qa")
    text = re.sub("(?m)^\ufeff", "", "".join(read_blocks(path, decoding)))
    if table := _structured(name, text, path):
        return _of_table(table, wanted)
    columns = conll.split_columns(text) if wanted.task == "tag" else None
    if columns and columns.sentences and conll.has_a_word_a_line(columns, wanted):
        return conll.examples_of_columns(name, columns, wanted)
    return _of_table(_plain_table(name, text, path, wanted), wanted)


def _items(given: Any) -> Iterable[Any]:
    if hasattr(given, "columns") and hasattr(given, "to_dict"):  # pandas would yield the names.
        return given.to_dict("records")
    if isinstance(given, bytes) or not isinstance(given, Iterable):
        raise JaxembError(f"Examples are a file or a list, not {type(given).__name__}.")
    return [given] if isinstance(given, Mapping) else given


def _structured(name: str, text: str, path: Path) -> Table | None:
    if re.match(r"\s*<(\?xml|!DOCTYPE|copa)", text):
        return copa_table(name, text)
    certain = bool({".json", ".jsonl"} & {*map(str.lower, path.suffixes[-2:])})
    if re.match(r'\s*[\[{"]' if certain else r"\s*[\[{]", text):
        return tables.json_table(name, text, certain=certain)
    return None


def _plain_table(name: str, text: str, path: Path, wanted: Wanted) -> Table:
    is_csv = ".csv" in map(str.lower, path.suffixes[-2:])
    delimiter = tables.find_delimiter(text) or ("," if is_csv else None)
    lines = tables.table_of_lines(name, text)
    table = tables.delimited_table(name, text, delimiter) if delimiter else lines
    one_text = wanted.task == "tag" or (wanted.task == "classify" and wanted.texts < 2)
    if wanted.labelled or wanted.text_columns or not one_text or delimiter in (None, "\t"):
        return table
    # A text on each line may have a comma on each line too.
    cells = [cell.strip() for row in table.rows for cell in row.cells]
    has_labels = sum(cell in wanted.labels for cell in cells) >= len(table.rows) / 2
    has_header = not names.known(wanted.task).isdisjoint(map(names.plain, cells[: table.width]))
    return table if is_csv or has_labels or has_header else lines


def _of_table(table: Table, wanted: Wanted) -> Examples:
    table = with_header(table, wanted) if table.rows else table
    if table.rows:
        return examples_of_table(table, wanted)
    if wanted.labelled or not table.in_order:
        raise JaxembError(f"{table.name} has no examples.")
    return Examples(table.name, [])
