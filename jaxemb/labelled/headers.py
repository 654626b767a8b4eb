"""Finds the header of a table in text, if it has one, and any title above that."""

import logging
import re
from pathlib import Path

from jaxemb.errors import excerpt
from jaxemb.files.delimited import MOST_TITLES, plain_name
from jaxemb.files.paths import TABLES, suffixes
from jaxemb.labelled import names
from jaxemb.labelled.examples import Wanted, number_in
from jaxemb.labelled.tables import Row, Table

_NAME = re.compile(r"[^\W\d][\w#-]{0,29}( [\w#-]{1,20}){0,2}|")

log = logging.getLogger(__name__)


def with_header(table: Table, wanted: Wanted) -> Table:
    """The table's rows of data, with the names of their columns where it gives them."""
    if not table.is_text:
        return table
    width = max(len(_trimmed(row.cells)) for row in table.rows)
    rows = [row._replace(cells=row.cells[:width]) for row in table.rows]
    table = table._replace(rows=rows)
    # In a file with a text on each line, the first text may just be "Comment".
    is_list = table.width == 1 and not TABLES & suffixes(Path(table.name))
    titles = _count_titles(table, wanted, is_list)
    if wanted.header is False or titles > min(MOST_TITLES, len(rows) - 1):
        return table
    head = _trimmed([cell.strip() for cell in rows[titles].cells])
    below = [row for row in rows[titles + 1 :] if row.cells != rows[titles].cells]
    is_known = wanted.header or _has_known_name(head, rows[titles + 1 :], wanted)
    if not (is_known or _stands_out(head, below)):
        if not (is_list or wanted.labelled) and _are_names_above_prose(head, below):
            place = f"{table.name}, {rows[0].place}"
            log.warning("%s is read as data. If it is a header, pass --header.", place)
        return table
    if not is_known or (is_list and not wanted.header):
        log.warning(
            "%s, %s is taken for a header: %s. If it is data, pass --no-header.",
            *(table.name, rows[titles].place, excerpt(", ".join(head))),
        )
    for row in rows[:titles]:
        log.warning(
            "%s, %s is taken for a title: %s.", table.name, row.place, excerpt(row.cells[0])
        )
    if repeats := len(rows) - titles - 1 - len(below):
        log.warning("%s repeats its header, so %d more lines are skipped.", table.name, repeats)
    return table._replace(rows=below, names=head)


def _count_titles(table: Table, wanted: Wanted, is_list: bool) -> int:
    """All that stands above a row of known names, or else the first rows that are nearly empty."""
    rows, known = table.rows, names.known(wanted.task) if table.width > 1 else {*names.WORDS}
    for number, row in enumerate(rows[: MOST_TITLES + 1] if wanted.header or not is_list else ()):
        if len(known & {plain_name(cell) for cell in row.cells}) >= min(2, table.width):
            return number
        if table.width == 1 and row.cells[0].strip().isalpha():  # A lone word is no title.
            break
    titles = 0
    while table.width > 1 and titles < len(rows) and _is_title(rows[titles], table.width):
        titles += 1
    return titles


def _are_names_above_prose(head: list[str], below: list[Row]) -> bool:
    spaces = max((cell.count(" ") for cell in head), default=0)
    longer = sum(any(cell.strip().count(" ") > spaces for cell in row.cells) for row in below)
    return spaces < 2 and all(map(_NAME.fullmatch, head)) and longer > len(below) / 2


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    return cells


def _is_title(row: Row, width: int) -> bool:
    return len(_trimmed(row.cells)) == 1 or len(row.cells) < width / 2


def _column(rows: list[Row], index: int) -> list[str]:
    return [row.cells[index].strip() for row in rows if index < len(row.cells)]


def _has_known_name(head: list[str], below: list[Row], wanted: Wanted) -> bool:
    """A label may be spelt like a column's name, such as `question`, but then it comes again."""
    given = [wanted.text_columns, wanted.label_column]
    given += [wanted.usual_text_columns, wanted.usual_label_column]
    listed = {plain_name(name) for flag in given if flag for name in flag.split(",")}
    known = names.known(wanted.task) if head[1:] else {*names.WORDS}
    known |= {name for name in listed if name and not name.isdecimal()}
    found = [
        index
        for index, cell in enumerate(head)
        if plain_name(cell) in known and cell not in wanted.labels and cell[-1] not in ".!?。"
    ]
    if len(found) > 1 or len(head) == 1:  # Files that were joined repeat their header.
        below = [row for row in below if _trimmed([cell.strip() for cell in row.cells]) != head]
    elif not all(len(cell) <= 60 and number_in(cell) is None for cell in head):
        return False
    return any(head[index] not in _column(below, index) for index in found)


def _stands_out(head: list[str], below: list[Row]) -> bool:
    """Names that we do not know: one stands over numbers, or over labels that it is not among."""
    if len(head) < 2 or not below or not all(map(_NAME.fullmatch, head)):
        return False
    columns = [_column(below, index) for index in range(len(head))]
    if any(cell in column for cell, column in zip(head, columns, strict=True) if cell):
        return False
    return any(
        None not in map(number_in, column) or len(set(column)) <= len(column) / 4
        for column in columns
        if column
    )
