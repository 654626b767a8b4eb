"""Delimited text as people save it: its separator, cells and header, and the column of texts."""

import collections
import csv
import itertools
import logging
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.errors import JaxembError, excerpt
from jaxemb.io.fields import are_several, names_in
from jaxemb.io.paths import TABLES
from jaxemb.io.reading import Decoding, Entry, decode_blocks, only_entry, split_lines
from jaxemb.io.records import Content, Damaged, Records, content_of, is_arrow, unprinted

MOST_TITLES = 8  # Lines above the data that any reader passes over.
SEPARATORS, SPACES, ONE_COLUMN = "\t;,|", " ", "\x1f"
YEAR = re.compile(r"(19|20)\d\d")  # A title may end in one, which is no value.
# The likeliest first.
TEXT_NAMES = (
    *("text", "sentence", "texta", "review", "reviewtext", "content", "tweet", "comment"),
    *("commenttext", "document", "body", "message", "utterance", "phrase", "question", "query"),
    *("input", "文本", "内容", "评论", "句子"),
)

_CORPUS_NAMES = {*TEXT_NAMES, "abstract", "article", "paragraph", "passage", "tokens", "正文"}
_PROSE = {".txt", ".text", ".md"}
_SAMPLED_ROWS = 30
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
    record: Mapping[Any, Any] | None = None  # The one that its cells were taken from.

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
    quotes, spans_lines, tabs = True, True, set[int]()
    if separator == "\t":
        quotes = has_only_csv_quotes(start)
        tabs = {line.count("\t") for line in start.split("\n") if line.strip()}
        spans_lines = '"' in start and not (len(tabs) == 1 and "\t" in start)
    csv.field_size_limit(_LONGEST_CELL)
    source, again = enumerate(lines, 1), collections.deque[tuple[int, str]]()

    def following() -> tuple[int, str] | None:
        return again.popleft() if again else next(source, None)

    def is_broken(line: str) -> bool:
        """Past the start, a cell may be the first to hold a line end, and leaves too few tabs."""
        ahead = [*filter(None, [following()])]
        again.extendleft(ahead)
        pair = (text for text in (line, *(text for _, text in ahead)) if text.strip())
        return any(text.count("\t") < min(tabs, default=0) for text in pair)

    def quoted_row(place: str, line: str) -> Row:
        taken: list[tuple[int, str]] = []
        may_span = spans_lines or is_broken(line)

        def continued() -> Iterator[str]:
            yield f"{line}\n"
            while may_span and (more := following()):
                taken.append(more)
                yield f"{more[1]}\n"

        try:
            return Row(place, _cells(continued(), separator))
        except csv.Error as error:
            again.extendleft(reversed(taken))
            is_open = may_span and "end of data" in str(error)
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


def find_header(rows: Sequence[Row], is_header: Callable[[list[str]], object]) -> int | None:
    """Which of the first rows it is. `is_header` is given a row's plain names."""
    top = enumerate(rows[: MOST_TITLES + 1])
    return next((n for n, row in top if is_header(list(map(plain_name, row.cells)))), None)


def pass_over(name: object, titles: Sequence[Row]) -> None:
    """A line above the data may be a title, or a damaged first row. Only the user can tell."""
    if len(titles) > MOST_TITLES:
        raise titles[MOST_TITLES].refusal(name, "the data to have begun")
    for row in titles:
        log.warning(
            "%s, %s looks like a title, and is skipped: %s.", name, row.place, excerpt(row.line)
        )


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


def text_field_among(names: Sequence[str], field: str | None, place: str) -> str:
    """The one that `field` names. Without that, `text`, or else the only one of a usual name."""
    return text_fields_among(names, field, place)[0]


def text_fields_among(names: Sequence[str], field: str | None, place: str) -> list[str]:
    """Likewise, but of several that are named, all that are there."""
    if not (found := text_fields(names, field)) or (found[1:] and not field):
        raise no_field(names, field, place)
    return found


def text_column(
    entry: Entry, content: Content, field: str | None, *, whole_rows: bool = False
) -> Records | None:
    """A corpus's texts, with None for an empty row. None if the file is not a table.

    The suffix says whether it is, or else `field` and a header that has the text's name.
    With several fields, or with `whole_rows` and a header, it gives records of all their cells.
    """
    start, is_table = content.start, entry.suffix in TABLES
    if entry.suffix in _PROSE and not field:
        return None
    even = find_separator(start, least=0.5 if is_table else 0.75)
    if not (even or is_table):
        return None
    separator = even or ("," if entry.suffix == ".csv" else "\t")
    sampled = split_rows(start.split("\n"), separator, start)
    top = list(itertools.islice((row for row in sampled if row.is_filled), _SAMPLED_ROWS))
    header = _text_header(top, field, is_even=bool(even))
    numbered = [str(number) for number in range(1, 1 + len(top[-1].cells))] if even and top else []
    if header is not None and (is_table or top[header].cells[1:]):
        names = top[header].cells
        chosen = text_fields_among(names, field, entry.name)
        pass_over(entry.name, top[:header])
    elif not is_table:
        return None
    elif field and {*names_in(field)} <= {*numbered}:
        names, chosen = numbered, list(names_in(field))
    elif not field and _is_prose(top, is_even=bool(even)):
        names = chosen = ["text"]
    else:
        more = " Without a header, give its number. For rows of tokens, pass --token-separator."
        raise no_field(top[0].cells if top else [], field, entry.name, more)
    columns, width = {name: names.index(name) for name in chosen}, len(names)
    keeps_cells = are_several(field) or (whole_rows and header is not None)
    rows = split_rows(split_lines(content.blocks), separator if width > 1 else ONE_COLUMN, start)
    if header is not None:
        next(row for row in rows if row.place == top[header].place)

    def record(row: Row) -> object:
        text = _text_in(row, columns[chosen[0]], width, separator)
        if not keeps_cells or not isinstance(text, str | list):
            return text
        cells = (cell.strip() for cell in itertools.chain(row.cells, itertools.repeat("")))
        more = {name: _text_in(row, columns[name], width, separator) for name in chosen[1:]}
        return dict(zip(names, cells, strict=False)) | {chosen[0]: text} | more

    return ((row.place, record(row)) for row in rows)


def _cells(lines: Iterable[str], separator: str) -> list[str]:
    return next(csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True))


def text_fields(names: Sequence[str], field: str | None) -> list[str]:
    """Those that `field` may mean. One name may hold commas too."""
    if are_several(field) and field not in names:
        each = [text_fields(names, one) if one != field else [] for one in names_in(field)]
        if found := list(dict.fromkeys(itertools.chain.from_iterable(each))):
            return found
    wanted = field or "text"
    alike = [name for name in names if plain_name(name) == plain_name(wanted)]
    usual = [name for name in names if plain_name(name) in _CORPUS_NAMES and not field]
    return [wanted] if wanted in names else alike[:1] or usual


def no_field(names: Sequence[str], field: str | None, place: str, more: str = "") -> JaxembError:
    listed = ", ".join(excerpt(str(name), 30) for name in names[:12])
    return JaxembError(
        f"{place} has no field or column {field or 'text'!r}. "
        f"Choose one with --text-field: {listed}.{more}"
    )


def _text_header(top: list[Row], field: str | None, *, is_even: bool) -> int | None:
    """A usual name counts only down to the first full row. Below that it is data."""
    width = statistics.mode([len(row.cells) for row in top] or [1])
    full = next((n for n, row in enumerate(top) if len(row.trimmed().cells) >= width), 0)
    for least in (2, 1) if is_even else (1,):
        for last, name in ((MOST_TITLES, field or "text"), (min(full, MOST_TITLES), field)):
            for number, row in enumerate(top[: last + 1]):
                if len(row.cells) >= least and _heads(row.cells, name):
                    return number
    return None


def _heads(cells: list[str], field: str | None) -> bool:
    """Where columns are given by number, one of those numbers in a row is no header."""
    wanted = names_in(field)
    least = len(wanted) if wanted and all(map(str.isdecimal, wanted)) else 1
    return len(text_fields(cells, field)) >= least


def _is_prose(rows: list[Row], *, is_even: bool) -> bool:
    """A sentence on each line, in which a space follows a comma, as in no CSV writer's."""
    rests = (cell for row in rows for cell in row.cells[1:])
    tight = [cell for cell in rests if not re.match(r" |\d{3}\D", cell)]
    if is_even:
        return len({len(row.cells) for row in rows}) > 1 and not tight
    return sum(cell[:1].isascii() for cell in tight) <= len(rows) / 2


def _text_in(row: Row, column: int, width: int, separator: str) -> object:
    """Its text, or the tokens that were printed there."""
    if row.fault or any(map(str.strip, row.cells[width:])):
        advice = f"Put quotation marks around a text that holds {separator!r}"
        return Damaged(row.fault or f"has more cells than its header. {advice}")
    tokens = unprinted(text := "".join(row.cells[column : column + 1]).strip())
    is_list = isinstance(tokens, list) and {*map(type, tokens)} <= {str, int}
    return (tokens if is_list else text) if row.is_filled else None
