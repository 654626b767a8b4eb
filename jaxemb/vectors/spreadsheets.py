"""What a spreadsheet or a person adds to a text file of vectors: separators, titles and names."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator

from jaxemb.errors import excerpt
from jaxemb.files.delimited import MOST_TITLES, plain_name, splitter

HEADER = re.compile(r" *([0-9]{1,19}) +([0-9]{1,9})")
NUMBER = re.compile(
    r"[-+]?([0-9]++[.,]?[0-9]*+|[.,][0-9]++)(e[-+]?[0-9]++)?|[-+]?(nan|inf)", re.IGNORECASE
)
SAMPLE = 50

_NO_VALUES = {"id", "idx", "index", "no", "rank", "count", "freq", "frequency", "序号", "词频"}
# Excel quotes a cell between tabs if it holds a quotation mark or a comma.
_QUOTED_WORD = re.compile(r'"((?=[^\t]*(?:""|[,;])[^\t]*"\t)(?:[^"\t]|"")++)"(?=\t)')

Rows = Iterator[tuple[int, str]]  # Lines, with their numbers.

log = logging.getLogger(__name__)


def plain_rows(lines: Iterable[str], name: str) -> Rows:
    """The lines from the header or the first vector on, with spaces between their fields."""
    start = list(itertools.islice(lines := iter(lines), SAMPLE))
    has_tabs = any(line.rstrip().count("\t") > 1 for line in start)
    # Only ASCII spaces and tabs separate fields. GloVe's own keys hold no-break spaces.
    numbered: Rows = enumerate(itertools.chain(start, lines), 1)
    if has_tabs:
        numbered = _without_other_columns(
            ((n, _unquoted(line)) for n, line in numbered), start, name
        )
    rows = _filled((number, line.replace("\t", " ")) for number, line in numbered)
    head = list(itertools.islice(rows, SAMPLE))
    if delimiter := _delimiter([line for _, line in head]):
        split = splitter(delimiter)
        rows = ((n, "\t".join(split(line))) for n, line in itertools.chain(head, rows))
        rows = _without_other_columns(rows, ["\t".join(split(line)) for _, line in head], name)
        rows = _filled((number, line.replace("\t", " ")) for number, line in rows)
        head = list(itertools.islice(rows, SAMPLE))
    is_delimited = has_tabs or bool(delimiter)
    titles = list(itertools.takewhile(lambda row: _is_title(row[1], is_delimited), head))
    if len(titles) > min(MOST_TITLES, len(head) - 1):
        titles = []
    for number, line in titles:
        log.warning("%s, line %d is taken for a title: %s.", name, number, excerpt(line))
    rows = itertools.chain(head := head[len(titles) :], rows)
    if titles and _has_row_numbers(titles[-1][1], [line for _, line in head]):
        return ((number, line.partition(" ")[2]) for number, line in rows)
    return rows


def _unquoted(line: str) -> str:
    quoted = line.startswith('"') and _QUOTED_WORD.match(line)
    return quoted[1].replace('""', '"') + line[quoted.end() :] if quoted else line


def _without_other_columns(rows: Rows, start: list[str], name: str) -> Rows:
    """Drops those that a header calls an id or a count. Cells stand between tabs."""
    sample = [line.rstrip().split("\t") for line in start if line.strip()] or [[]]
    is_number = [bool(NUMBER.fullmatch(cell.strip())) for cell in sample[-1]]
    if all(is_number):  # Then the ids are the keys.
        return rows
    for cells in sample[: MOST_TITLES + 1]:
        named = (n for n, cell in enumerate(cells) if plain_name(cell) in _NO_VALUES)
        # The words' own column may be called an index, and "count" may be one of them.
        if others := {n for n in named if is_number[n : n + 1] == [True]}:
            left_out = ", ".join(excerpt(cells[n]) for n in sorted(others))
            log.warning("%s: the column %s is left out of the vectors.", name, left_out)
            kept = ((n, enumerate(line.split("\t"))) for n, line in rows)
            return ((n, "\t".join(c for at, c in row if at not in others)) for n, row in kept)
    return rows


def numbers_at_end(line: str) -> int:
    return _numbers_at_end(list(filter(None, line.split(" "))))


def _numbers_at_end(fields: list[str]) -> int:
    return len(list(itertools.takewhile(NUMBER.fullmatch, reversed(fields[1:]))))


def _filled(rows: Iterable[tuple[int, str]]) -> Rows:
    return ((number, kept) for number, line in rows if (kept := line.rstrip(" ")))


def _delimiter(lines: list[str]) -> str | None:
    """Spaces win if they give vectors, since a comma may then be a decimal one."""

    def fits(rows: Iterable[list[str]]) -> int:
        return sum(_numbers_at_end(fields) > 1 for fields in rows)

    with_spaces = fits(list(filter(None, line.split(" "))) for line in lines)
    if 2 * with_spaces >= len(lines):
        return None
    return next((mark for mark in ";," if fits(map(splitter(mark), lines)) > with_spaces), None)


def _is_title(line: str, is_delimited: bool) -> bool:
    """A title may end in a year. pandas names its columns 0, 1, 2, and its index not at all."""
    fields = line.split(" ")
    names = fields[len(fields) - (count := _numbers_at_end(fields)) :]
    from_0, from_1 = (count > 1 and names == [*map(str, range(n, count + n))] for n in (0, 1))
    if (is_delimited and (from_0 or from_1)) or (from_0 and not fields[0]):
        return True
    if HEADER.fullmatch(line):
        return False
    return not numbers_at_end(line) or bool(re.search(r"[^\d\s] +(19|20)\d\d$", line))


def _has_row_numbers(names: str, lines: list[str]) -> bool:
    """Whether a column without a name has whole numbers, and the words are in the next."""
    has_words = len(names.split()) > min(map(numbers_at_end, lines))
    return names.startswith(" ") and has_words and all(re.match("[0-9]+ ", line) for line in lines)
