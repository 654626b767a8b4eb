"""Delimited text as people save it. Every reader finds its separator, cells and header here."""

import collections
import csv
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.errors import JaxembError, excerpt
from jaxemb.io.archives import Entry, only_entry
from jaxemb.io.reading import Decoding, decode_blocks, split_lines
from jaxemb.io.records import content_of, is_arrow

MOST_TITLES = 8  # Lines above the data that any reader passes over.
SEPARATORS, SPACES, ONE_COLUMN = "\t;,|", " ", "\x1f"
YEAR = re.compile(r"(19|20)\d\d")  # A title may end in one, which is no value.

_SAMPLE, _LONGEST_CELL = 1 << 16, 1 << 27  # Characters.
_STATED = re.compile(r"sep=(.)$", re.MULTILINE)  # Excel's.
# Between tabs, a quotation mark with a space after it is a token.
_QUOTED = re.compile(r'(?<![^\t\n]) *"(?! )(?:[^"]++|"")*+(?:" *(?![^\t\n])|\Z)')
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")

log = logging.getLogger(__name__)


class Row(NamedTuple):
    place: str
    cells: list[Any]
    fault: str | None = None  # It completes "line 7 ...".
    is_bare: bool = False  # Its one cell did not come in a list.

    @property
    def is_filled(self) -> bool:
        return any(map(str.strip, self.cells))

    @property
    def line(self) -> str:
        return " ".join(self.cells).strip()

    def trimmed(self) -> "Row":
        """Without spaces around its cells, or empty cells at its end."""
        cells = [cell.strip() for cell in self.cells]
        while cells and not cells[-1]:
            cells.pop()
        return self._replace(cells=cells)

    def refusal(self, name: object, expected: str) -> JaxembError:
        return JaxembError(f"{name}, {self.place}: expected {expected}, not {excerpt(self.line)}.")


def plain_name(name: object) -> str:
    """`Sentence 1` and `sentence_1` are both the column `sentence1`."""
    return re.sub(r"[\W_]", "", str(name)).lower()


def find_separator(
    start: str,
    fits: Callable[[list[str]], object] = lambda cells: len(cells) > 1,
    *,
    among: str = SEPARATORS,
    least: float = 0.5,
) -> str | None:
    """The one that cuts most rows, and at `least` that share, into equally many cells that fit."""
    if stated := _STATED.match(start):
        return stated[1]

    def share(separator: str) -> float:
        rows = split_rows((sample := start[:_SAMPLE]).split("\n"), separator, sample)
        filled = [row.cells for row in rows if row.is_filled]
        widths = collections.Counter(map(len, filter(fits, filled)))
        return max(widths.values(), default=0) / max(1, len(filled))

    shares = {one: found for one in among if (found := share(one)) and found >= least}
    best = max(shares, key=shares.__getitem__, default=None)
    # Prose has commas, but hardly tabs.
    return "\t" if best and 2 * shares.get("\t", 0) >= shares[best] else best


def split_rows(lines: Iterable[str], separator: str, start: str) -> Iterator[Row]:
    """A row for each line, or for several where a quoted cell holds line ends.

    Between tabs, quotation marks are text unless all in `start` stand where a CSV writer puts them.
    """
    quotes = spans_lines = True
    if separator == "\t":
        quotes = has_only_csv_quotes(start)
        is_even = len({line.count("\t") for line in start.split("\n") if line.strip()}) == 1
        spans_lines = '"' in start and not (is_even and "\t" in start)
    csv.field_size_limit(_LONGEST_CELL)
    source, again = enumerate(lines, 1), collections.deque[tuple[int, str]]()

    def following() -> tuple[int, str] | None:
        return again.popleft() if again else next(source, None)

    def quoted_row(place: str, line: str) -> Row:
        taken: list[tuple[int, str]] = []

        def continued() -> Iterator[str]:
            yield f"{line}\n"
            while spans_lines and (more := following()):
                taken.append(more)
                yield f"{more[1]}\n"

        try:
            return Row(place, _cells(continued(), separator))
        except csv.Error as error:
            again.extendleft(reversed(taken))
            is_open = spans_lines and "end of data" in str(error)
        try:
            tight = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', line)
            return Row(place, _cells([tight], separator))
        except csv.Error:  # A lone quotation mark is text.
            *others, last = line.split(separator)
            is_cut_off = is_open and others and last.startswith('"')
            return Row(place, [*others, last], "leaves a quotation open" if is_cut_off else None)

    for number, line in iter(following, None):
        if number == 1 and _STATED.match(line):
            continue
        if separator != SPACES and quotes and '"' in line:
            yield quoted_row(f"line {number}", line)
        else:
            yield Row(f"line {number}", line.split(None if separator == SPACES else separator))


def has_only_csv_quotes(text: str) -> bool:
    """For text with tabs between its cells."""
    return '"' not in _QUOTED.sub("", text)


def _cells(lines: Iterable[str], separator: str) -> list[str]:
    return next(csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True))


def find_header(rows: Sequence[Row], is_header: Callable[[list[str]], object]) -> int | None:
    """Which of the first rows it is. `is_header` is given a row's plain names."""
    top = enumerate(rows[: MOST_TITLES + 1])
    return next((n for n, row in top if is_header(list(map(plain_name, row.cells)))), None)


def pass_over(name: object, titles: Sequence[Row]) -> None:
    """A line above the data may be a title, or a damaged first row. Only the user can tell."""
    if len(titles) > MOST_TITLES:
        raise titles[MOST_TITLES].refusal(name, "the data to have begun")
    for row in titles:
        log.warning("%s, %s is taken for a title: %s.", name, row.place, excerpt(row.line))


def check_commas(name: object, separator: str | None, numbers: Iterable[str]) -> None:
    """Semicolons go with decimal commas, and so does any comma that cannot mark thousands."""
    found = [number.strip() for number in numbers if "," in number]
    if found and separator != ";" and all(map(_THOUSANDS.fullmatch, found)):
        raise JaxembError(
            f"{name} has the number {found[0]}, whose comma may be a decimal comma or a thousands "
            "separator. Save its numbers with a decimal point, and without such separators."
        )


def table_lines(entry: Entry, decoding: Decoding) -> Iterator[str]:
    """Its lines. Parquet and Arrow give a header and rows between tabs, with lists spread out."""
    if not is_arrow(entry):
        yield from split_lines(decode_blocks(entry, decoding))
        return
    for number, (_, record) in enumerate(content_of(entry, decoding).records or ()):
        cells: dict[str, Any] = {}
        for name, cell in record.items():
            is_list = isinstance(cell, list)
            cells |= {f"{name}{n}": one for n, one in enumerate(cell)} if is_list else {name: cell}
        if not number:
            yield "\t".join(cells)
        yield "\t".join("" if cell is None else str(cell) for cell in cells.values())


def rows_of(text: str, fits: Callable[[list[str]], object], among: str) -> tuple[list[Row], str]:
    """The filled and trimmed rows of a small file, and its separator."""
    separator = find_separator(text, fits, among=among, least=0) or among[-1]
    rows = split_rows(text.split("\n"), separator, text)
    return [row.trimmed() for row in rows if row.is_filled], separator


def read_rows(path: Path, decoding: Decoding, *, columns: int) -> tuple[list[Row], str]:
    """Those of a benchmark, most of which have at least so many `columns`."""
    with only_entry(path) as entry:
        text = "\n".join(table_lines(entry, decoding))
    return rows_of(text, lambda cells: sum(map(bool, cells)) >= columns, SEPARATORS + SPACES)
