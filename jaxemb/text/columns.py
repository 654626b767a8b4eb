"""Reads one column of a CSV or TSV file as texts, a row at a time."""

import csv
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxemb.errors import JaxembError, excerpt
from jaxemb.files.delimited import MOST_TITLES, plain_name, splitter
from jaxemb.files.paths import TABLES, suffixes
from jaxemb.files.reading import display_name

_USUAL_FIELD = "text"
_LONGEST_HEADER = 10_000
_SAMPLE = 30  # Lines.

log = logging.getLogger(__name__)


class Column(NamedTuple):
    header: int  # Its line, from 1.
    delimiter: str
    place: int
    width: int


def find_column(file: Path, start: str, field: str) -> Column | None:
    """The one that a header names `field`, or None if the file is to be read line by line."""
    is_table = bool(TABLES & suffixes(file))
    lines = [line[:_LONGEST_HEADER] for line in start.split("\n", _SAMPLE)[:_SAMPLE]]
    # Prose has commas, and may have "text" between two of them.
    delimiters = "\t;," if is_table or field != _USUAL_FIELD else "\t"
    for number, line in enumerate(lines[: MOST_TITLES + 1], 1):
        for delimiter in [mark for mark in delimiters if mark in line] or "\t":
            names = list(map(plain_name, splitter(delimiter)(line)))
            if plain_name(field) in names and (
                is_table or _is_even(names, lines[number:], delimiter)
            ):
                return Column(number, delimiter, names.index(plain_name(field)), len(names))
    if is_table:
        lack = f"{file} has no column {field!r} in {excerpt(lines[0])}"
        if field != _USUAL_FIELD:
            raise JaxembError(f"{lack}. Choose one with --text-field.")
        log.warning("%s, so whole lines are read. --text-field chooses a column.", lack)
    return None


def _is_even(names: list[str], below: list[str], delimiter: str) -> bool:
    """Whether nearly all the lines have a cell for each of several names."""
    widths = [len(splitter(delimiter)(line)) for line in below if line.strip()]
    return sum(map(bool, names)) > 1 and widths.count(len(names)) > 0.75 * len(widths)


def column_values(
    lines: Iterable[str], file: Path, column: Column, *, lenient: bool, keep_empty: bool
) -> Iterator[tuple[str, str]]:
    """Each row's cell, and words that say where it stands."""
    name, skipped = display_name(file), 0
    if column.header > 1:
        log.warning("%s has its header on line %d, and all above is left out.", name, column.header)
    below = itertools.islice(lines, column.header, None)
    for number, cells in _rows(below, file, column, lenient):
        if any(map(str.strip, cells[column.width :])):
            if not lenient:
                raise JaxembError(
                    f"{name}, line {number} has more cells than its header. Put quotation marks "
                    f"around a text that holds {column.delimiter!r}."
                )
            skipped += 1
        elif keep_empty or any(map(str.strip, cells)):
            yield "".join(cells[column.place : column.place + 1]).strip(), f"{name}, line {number}"
    if skipped:
        log.warning("%s: %d rows with too many cells were skipped.", name, skipped)


def _rows(
    lines: Iterable[str], file: Path, column: Column, lenient: bool
) -> Iterator[tuple[int, list[str]]]:
    # Many TSV files quote nothing, so a row is a line.
    if column.delimiter == "\t" and ".csv" not in suffixes(file):
        yield from enumerate(map(splitter("\t"), lines), column.header + 1)
        return
    csv.field_size_limit(2**31 - 1)
    ended = (f"{line}\n" for line in lines)
    reader = csv.reader(
        ended, delimiter=column.delimiter, strict=not lenient, skipinitialspace=True
    )
    number = column.header + 1
    try:
        for cells in reader:
            yield number, cells
            number = column.header + reader.line_num + 1
    except csv.Error as error:
        raise JaxembError(
            f"{display_name(file)}, line {number} is not valid CSV: {error}. For a corpus, "
            "--lenient reads it as it stands."
        ) from None
