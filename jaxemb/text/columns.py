"""Reads one column of a CSV or TSV file as texts, a row at a time."""

import csv
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxemb.errors import JaxembError, excerpt
from jaxemb.files.delimited import MOST_TITLES, plain_name, splitter
from jaxemb.files.paths import suffixes
from jaxemb.files.reading import display_name

_USUAL_FIELD = "text"
_LONGEST_HEADER = 10_000

log = logging.getLogger(__name__)


class Column(NamedTuple):
    header: int  # Its line, from 1.
    delimiter: str
    place: int
    width: int


def find_column(file: Path, start: str, field: str) -> Column | None:
    """The one that a header names `field`, or None if the file is to be read line by line."""
    is_table = bool({".csv", ".tsv"} & suffixes(file))
    lines = start.split("\n", MOST_TITLES + 1)[: MOST_TITLES + 1]
    # Prose has commas, and may have "text" between two of them.
    delimiters = "\t;," if is_table or field != _USUAL_FIELD else "\t"
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            names = list(map(plain_name, splitter(delimiter)(line[:_LONGEST_HEADER])))
            if plain_name(field) in names and (is_table or names[1:]):
                return Column(number, delimiter, names.index(plain_name(field)), len(names))
    if is_table:
        lack = f"{file} has no column {field!r} in {excerpt(lines[0])}"
        if field != _USUAL_FIELD:
            raise JaxembError(f"{lack}. Choose one with --text-field.")
        log.warning("%s, so whole lines are read. --text-field chooses a column.", lack)
    return None


def column_values(
    lines: Iterable[str], file: Path, column: Column, *, lenient: bool
) -> Iterator[tuple[str, str]]:
    """Each row's cell, and words that say where it stands. Empty rows are passed over."""
    name, skipped = display_name(file), 0
    if column.header > 1:
        log.warning("%s has its header on line %d, and all above is left out.", name, column.header)
    for number, cells in _rows(itertools.islice(lines, column.header, None), file, column):
        if any(map(str.strip, cells[column.width :])):
            if not lenient:
                raise JaxembError(
                    f"{name}, line {number} has more cells than its header. Put quotation marks "
                    f"around a text that holds {column.delimiter!r}."
                )
            skipped += 1
        elif any(map(str.strip, cells)):
            yield "".join(cells[column.place : column.place + 1]).strip(), f"{name}, line {number}"
    if skipped:
        log.warning("%s: %d rows with too many cells were skipped.", name, skipped)


def _rows(lines: Iterable[str], file: Path, column: Column) -> Iterator[tuple[int, list[str]]]:
    # Many TSV files quote nothing, so a row is a line.
    if column.delimiter == "\t" and ".csv" not in suffixes(file):
        yield from enumerate(map(splitter("\t"), lines), column.header + 1)
        return
    csv.field_size_limit(2**31 - 1)
    ended = (f"{line}\n" for line in lines)
    reader = csv.reader(ended, delimiter=column.delimiter, strict=True, skipinitialspace=True)
    number = column.header + 1
    try:
        for cells in reader:
            yield number, cells
            number = column.header + reader.line_num + 1
    except csv.Error as error:
        raise JaxembError(
            f"{display_name(file)}, line {number} is not valid CSV: {error}."
        ) from None
