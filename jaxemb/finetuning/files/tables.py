"""Rows of cells under a header, from delimited text, records or Python."""

import itertools
import logging
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from xml.parsers import expat

from jaxemb.errors import JaxembError, excerpt, plural
from jaxemb.finetuning.files import names
from jaxemb.finetuning.files.examples import Wanted, is_list, number_in
from jaxemb.io import tables
from jaxemb.io.paths import TABLES
from jaxemb.io.reading import Entry, split_lines
from jaxemb.io.records import Damaged, numbered
from jaxemb.io.tables import MOST_TITLES, Row, find_header, pass_over, plain_name

_NAME = re.compile(r"[^\W\d][\w#-]{0,29}( [\w#-]{1,20}){0,2}|")

log = logging.getLogger(__name__)


class Table(NamedTuple):
    """Without a `header`, the cells of Python's rows are `in_order`: the texts, then the label."""

    name: str
    rows: list[Row]
    header: Sequence[str] = ()
    in_order: bool = False
    separator: str | None = None  # That of a table in text.
    class_names: Mapping[str, list[str]] = {}  # By column, what its numbers stand for.
    types: Mapping[str, Any] = {}  # By column, Arrow's.
    rest: Iterable[Row] = ()  # The later rows of a long file to predict, which are still unread.

    @property
    def filled_rows(self) -> list[Row]:
        """Without the empty lines that keep their place among texts to predict."""
        return [row for row in self.rows if row.cells or not self.separator]

    @property
    def width(self) -> int:
        return len(self.header) or statistics.mode(len(row.cells) for row in self.filled_rows)


def table_of_records(
    name: str, placed: Iterable[tuple[str, Any]], most: int | None = None
) -> Table:
    """Each record comes after words that say where it stands. At `most` so many are read now."""
    later: Iterator[tuple[str, Any]] = iter(placed)
    items = list(itertools.islice(later, most))
    is_wrapped = len(items) == 1 and len(_records_in(items[0][1], "data")) > 0
    if is_wrapped or any(_has_questions(item) for _, item in items):
        items = [question for place, item in items for question in _questions(place, item)]
        later = (question for place, item in later for question in _questions(place, item))
    keys = list({key: 0 for _, item in items if isinstance(item, Mapping) for key in item})

    def row(place: str, item: Any) -> Row:
        if isinstance(item, Damaged):
            return Row(place, [], item.problem)
        if not keys:
            return Row(place, list(item)) if is_list(item) else Row(place, [item], is_bare=True)
        if isinstance(item, Mapping):
            return Row(place, [item.get(key) for key in keys], record=item)
        return Row(place, [], "is not a record with named fields, as the others are")

    rows, rest = [row(*item) for item in items], itertools.starmap(row, later)
    return Table(name, rows, list(map(str, keys)), in_order=not keys, rest=rest)


def table_of_copa(name: str, text: str) -> Table:
    """expat tells each item's line, and opens no file that the document names."""
    parser = expat.ParserCreate()
    items: list[tuple[str, dict[str, str]]] = []
    inside: list[str] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        if tag == "item":
            items.append((f"line {parser.CurrentLineNumber}", dict(attributes)))
        inside.append("premise" if tag == "p" else tag)

    def add(characters: str) -> None:
        if inside[-2:-1] == ["item"]:
            cells = items[-1][1]
            cells[inside[-1]] = cells.get(inside[-1], "") + characters

    parser.StartElementHandler, parser.CharacterDataHandler = start, add
    parser.EndElementHandler = lambda tag: inside.pop()
    try:
        parser.Parse(text.lstrip(), True)
    except expat.ExpatError as error:
        raise JaxembError(f"{name} is not valid XML ({error}).") from None
    return table_of_records(name, items)


def table_of_text(entry: Entry, text: str, wanted: Wanted) -> Table:
    """Its rows of data, and its header if it has one.

    Among texts to predict, an empty row stays, without cells, so that the records line up.
    """
    table = _split(entry, text, wanted)
    if not (filled := [row for row in table.rows if row.is_filled]):
        return table._replace(rows=[])
    width = max(len(row.trimmed().cells) for row in filled)
    filled = [row._replace(cells=row.cells[:width]) if row.cells[width:] else row for row in filled]
    found = _with_header(table._replace(rows=filled), wanted, entry.suffix in TABLES)
    if wanted.labelled or (wanted.task == "tag" and found.width > 1) or not found.rows:
        return found
    kept, rows = {row.place: row for row in found.rows}, list[Row]()
    for row in table.rows:
        if row.place in kept or not row.is_filled:
            rows.append(kept.get(row.place, Row(row.place, [])))
        elif not any(one.cells for one in rows):  # A title or the header.
            rows.clear()
    while found.width > 1 and not rows[-1].cells:
        rows.pop()
    return found._replace(rows=rows)


def continued(table: Table, start: str, later: Iterable[str], wanted: Wanted) -> Table:
    """A table that was read from the `start` of a file to predict, with its `later` blocks too."""
    # The last rows may be cut off within a quoted cell, so the file is split again from the top.
    kept = table.rows[: len(table.rows) // 2 + 1]
    rows = _rows(itertools.chain([start], later), table.separator or tables.ONE_COLUMN, start)
    next(row for row in rows if row.place == kept[-1].place)
    is_wide = table.width > 1

    def rest() -> Iterator[Row]:
        blanks: list[Row] = []
        for row in rows:
            if not row.is_filled:
                blanks += [] if is_wide and wanted.task == "tag" else [Row(row.place, [])]
            elif is_wide and row.trimmed().cells == table.header:
                log.warning("%s, %s repeats the header, and is skipped.", table.name, row.place)
            else:
                yield from (*blanks, row)
                blanks.clear()
        yield from () if is_wide else blanks

    return table._replace(rows=kept, rest=rest())


def _records_in(item: Any, key: str) -> list[Mapping[str, Any]]:
    inner: Any = item.get(key) if isinstance(item, Mapping) else None
    return [one for one in inner if isinstance(one, Mapping)] if is_list(inner) else []


def _has_questions(item: Any) -> bool:
    inner = _records_in(item, "data") + _records_in(item, "paragraphs")
    return bool(_records_in(item, "qas")) or any(map(_has_questions, inner))


def _questions(place: str, item: Any, context: Any = None) -> Iterator[tuple[str, Any]]:
    """SQuAD nests questions in paragraphs, and those in articles. Any other item stands alone."""
    if not isinstance(item, Mapping):
        yield place, item
        return
    for key, noun in (("data", "article"), ("paragraphs", "paragraph"), ("qas", "question")):
        inner: Any = item.get(key)
        if is_list(inner) and all(isinstance(one, Mapping) for one in inner):
            outer = "" if key == "data" else f"{place}, "
            for number, one in enumerate(inner, 1):
                yield from _questions(f"{outer}{noun} {number}", one, item.get("context"))
            return
    yield place, item if context is None else {"context": context, **item}


def _split(entry: Entry, text: str, wanted: Wanted) -> Table:
    if separator := tables.find_separator(text) or ("," if entry.suffix == ".csv" else None):
        rows = list(_rows([text], separator, text))
        filled = [row for row in rows if row.is_filled]
        _warn_of_swallowed_rows(entry.name, filled, separator)
        if separator == "\t" or not _are_bare_texts(filled, entry.suffix, wanted):
            return Table(entry.name, rows, separator=separator)
    return Table(entry.name, [*_rows([text], tables.ONE_COLUMN, "")], separator=tables.ONE_COLUMN)


def _rows(blocks: Iterable[str], separator: str, start: str) -> Iterator[Row]:
    if separator == tables.ONE_COLUMN:
        return (Row(place, [line]) for place, line in numbered(split_lines(blocks), "line"))
    return tables.split_rows(split_lines(blocks), separator, start)


def _are_bare_texts(rows: list[Row], suffix: str, wanted: Wanted) -> bool:
    """A text to predict on each line may have a comma on each line too."""
    takes_one = 1 in names.NEEDS[wanted.task].counts and wanted.texts < 2
    if wanted.labelled or wanted.text_columns or not takes_one or not rows:
        return False
    labels = sum(cell.strip() in wanted.labels for row in rows for cell in row.cells)
    known, top = names.known(wanted.task), rows if suffix in TABLES else rows[:1]
    has_header = find_header(top, lambda cells: cells[1:] and known & {*cells}) is not None
    is_even = len({len(row.cells) for row in rows}) == 1
    is_prose = all(row.cells[-1].startswith(" ") and not row.cells[0].isdecimal() for row in rows)
    is_csv = is_even and suffix == ".csv" and not (is_prose and rows[0].cells[1:])
    return not (labels >= len(rows) / 2 or has_header or is_csv)


def _warn_of_swallowed_rows(name: str, rows: list[Row], separator: str) -> None:
    """Two stray quotation marks make one cell of all between them, and that is valid CSV.

    Such a cell has a line that ends, or a later one that starts, with another row's label.
    """
    firsts, lasts = (Counter(row.cells[at] for row in rows if row.cells[1:]) for at in (0, -1))
    for row in rows:
        for before, after in (cell.split("\n")[:2] for cell in row.cells if "\n" in cell):
            _, ends, last = before.rpartition(separator)
            first, starts, _ = after.partition(separator)
            if (ends and last and lasts[last]) or (starts and first and firsts[first] > 1):
                problem = "opens a quotation that seems to take in the next rows"
                log.warning("%s, %s %s. They are read as one text.", name, row.place, problem)
                return


def _with_header(table: Table, wanted: Wanted, is_table: bool) -> Table:
    """Sets the header apart, and drops any titles above it. The suffix says if it `is_table`."""
    rows = table.rows
    if wanted.header is False or (table.width == 1 and not (is_table or wanted.header)):
        return table
    if (titles := _count_titles(table, wanted)) > min(MOST_TITLES, len(rows) - 1):
        return table
    head = rows[titles].trimmed().cells
    may_repeat = wanted.labelled or table.width > 1  # A lone text to predict may be any word.
    below = [x for x in rows[titles + 1 :] if not (may_repeat and x.cells == rows[titles].cells)]
    is_known = wanted.header or _has_known_name(head, rows[titles + 1 :], wanted)
    # Pairs of texts have no column of labels for a name to stand out from.
    is_above_pairs = wanted.task == "embed" and head[1:] and _are_names_above_prose(head, below)
    if not (is_known or is_above_pairs or _stands_out(head, below)):
        if not wanted.labelled and _are_names_above_prose(head, below):
            place = f"{table.name}, {rows[0].place}"
            log.warning("%s is read as data. If it is a header, pass --header.", place)
        if table.width < 3:  # A text that lacks its label looks like a title.
            return table
        pass_over(table.name, rows[:titles])
        return table._replace(rows=rows[titles:])
    if not is_known:
        log.warning(
            "%s, %s is read as a header: %s. If it is data, pass --no-header.",
            *(table.name, rows[titles].place, excerpt(", ".join(head))),
        )
    above = [row for row in rows[:titles] if _is_like(row, below, len(head))]
    pass_over(table.name, [row for row in rows[:titles] if row not in above])
    if repeats := len(rows) - titles - 1 - len(below):
        log.warning("%s repeats its header. Skipped %s.", table.name, plural(repeats, "more line"))
    return table._replace(rows=above + below, header=head)


def _is_like(row: Row, below: list[Row], width: int) -> bool:
    """Sorting a sheet leaves rows above its header. Each has a label of the others, or a score."""
    cells = row.trimmed().cells

    def fits(cell: str, column: list[str]) -> bool:
        is_score = number_in(cell) is not None and not tables.YEAR.fullmatch(cell)
        return cell in column or (is_score and None not in map(number_in, column))

    is_full = len(cells) == width > 1 and all(cells)
    return is_full and any(fits(cell, _column(below, n)) for n, cell in enumerate(cells))


def _count_titles(table: Table, wanted: Wanted) -> int:
    """All that stands above a row of known names, or else the first rows that are nearly empty."""
    rows, width = table.rows, table.width
    known = names.known(wanted.task) if width > 1 else {*names.WORDS}
    if width == 1:  # A lone word is no title.
        words = (n for n, row in enumerate(rows[:MOST_TITLES]) if row.line.isalpha())
        rows = rows[: next(words, MOST_TITLES) + 1]
    header = find_header(rows, lambda cells: len(known & {*cells}) >= min(2, width))
    if header is not None:
        return header

    def is_title(row: Row) -> bool:
        return width > 1 and (len(row.trimmed().cells) == 1 or len(row.cells) < width / 2)

    return len(list(itertools.takewhile(is_title, rows)))


def _are_names_above_prose(head: list[str], below: list[Row]) -> bool:
    spaces = max((cell.count(" ") for cell in head), default=0)
    longer = sum(any(cell.strip().count(" ") > spaces for cell in row.cells) for row in below)
    return spaces < 2 and all(map(_NAME.fullmatch, head)) and longer > len(below) / 2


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
        below = [row for row in below if row.trimmed().cells != head]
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
