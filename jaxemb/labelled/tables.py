"""Rows of cells, from delimited text, JSON or Python."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxemb.errors import JaxembError
from jaxemb.files.json_text import Damaged, value_or_damage

_SAMPLE = 1 << 16  # Characters.

log = logging.getLogger(__name__)


class Row(NamedTuple):
    place: str
    cells: list[Any]
    fault: str | None = None
    is_bare: bool = False  # Its one cell did not come in a list.


class Table(NamedTuple):
    """Without `names`, the cells of Python's rows are `in_order`: the texts, then the label."""

    name: str
    rows: list[Row]
    names: list[str] | None = None
    in_order: bool = False
    is_text: bool = False  # Then its first rows may be a title and a header.

    @property
    def width(self) -> int:
        if self.names is not None:
            return len(self.names)
        return Counter(len(row.cells) for row in self.rows).most_common(1)[0][0]


def find_delimiter(text: str) -> str | None:
    """The one that cuts most lines into equally many cells. Prose has commas, but hardly tabs."""
    shares = {}
    for delimiter in "\t;,|":
        rows = _split(text[:_SAMPLE], delimiter, quoted=delimiter != "\t")[0]
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        shares[delimiter] = max(widths.values(), default=0) / max(1, len(rows))
    best = "\t" if shares["\t"] >= 0.5 else max(shares, key=shares.__getitem__)
    return best if shares[best] >= 0.5 else None


def delimited_table(name: str, text: str, delimiter: str) -> Table:
    """In a TSV file, quotation marks are text unless each stands where a CSV writer puts one."""
    rows, has_bare_quotes = _split(text, delimiter, quoted=True)
    if delimiter == "\t" and '"' in text:
        plain = _split(text, delimiter, quoted=False)[0]
        swallows_rows = len(rows) < len(plain) and len({len(row.cells) for row in plain}) == 1
        rows = plain if has_bare_quotes or swallows_rows else rows
    _warn_of_swallowed_rows(name, rows, delimiter)
    return Table(name, rows, is_text=True)


def _warn_of_swallowed_rows(name: str, rows: list[Row], delimiter: str) -> None:
    """Two stray quotation marks make one cell of all between them, and that is valid CSV."""
    firsts, lasts = ({row.cells[at] for row in rows} - {""} for at in (0, -1))
    for row in rows:
        for before, _, after in (cell.partition("\n") for cell in row.cells):
            ends_a_row = delimiter in before and before.rpartition(delimiter)[2] in lasts
            if after and (ends_a_row or after.partition(delimiter)[0] in firsts):
                problem = "opens a quotation that seems to take in the next rows"
                log.warning("%s, %s %s. They are read as one text.", name, row.place, problem)
                return


def table_of_lines(name: str, text: str) -> Table:
    lines = enumerate(text.split("\n"), 1)
    return Table(
        name, [Row(f"line {n}", [line]) for n, line in lines if line.strip()], is_text=True
    )


def _split(text: str, delimiter: str, *, quoted: bool) -> tuple[list[Row], bool]:
    """The rows that hold something, and whether a cell has a quotation mark without being quoted.

    The csv module would fail on such a cell, or silently join rows.
    """
    end = re.escape(delimiter) + r"\n"
    in_quotes = rf' *"((?:[^"]++|"")*+)" *(?=[{end}])' if quoted else "(?!)()"
    rows, cells, first, line, has_bare_quotes = [], [], 1, 1, False
    for inner, bare, ending in re.findall(rf"(?:{in_quotes}|([^{end}]*))([{end}])", text + "\n"):
        cells.append(bare or inner.replace('""', '"'))
        line += inner.count("\n")
        has_bare_quotes |= '"' in bare
        if ending == "\n":
            if any(map(str.strip, cells)):
                rows.append(Row(f"line {first}", cells))
            cells, first, line = [], line + 1, line + 1
    return rows, has_bare_quotes


def json_table(name: str, text: str, *, certain: bool, by_line: bool) -> Table | None:
    """One document, or JSON Lines. Unless its name is `certain`, other text gives None.

    A lone line of words is one sentence if the name says `by_line`, and otherwise a list of texts.
    """
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = [value_or_damage(line) for _, line in lines[:2]]
    if any(isinstance(one, dict | list) or (certain and isinstance(one, str)) for one in first):
        whole = value_or_damage(text)
        are_words = isinstance(whole, list) and {*map(type, whole)} == {str}
        if isinstance(whole, Damaged) or (by_line and are_words):
            return table_of_placed(
                name, ((f"line {number}", value_or_damage(line)) for number, line in lines)
            )
    elif isinstance(whole := value_or_damage(text), Damaged):
        if certain or re.match(r'\s*(\[\s*)?\{\s*"', text):
            raise JaxembError(f"{name} {whole.problem}.")
        return None
    return table_of_items(name, whole if isinstance(whole, list) else [whole], "record")


def table_of_items(name: str, items: Iterable[Any], noun: str) -> Table:
    return table_of_placed(
        name, ((f"{noun} {number}", item) for number, item in enumerate(items, 1))
    )


def table_of_placed(name: str, placed: Iterable[tuple[str, Any]]) -> Table:
    items = list(placed)
    is_wrapped = len(items) == 1 and len(_records_in(items[0][1], "data")) > 0
    if is_wrapped or any(_has_questions(item) for _, item in items):
        items = [question for place, item in items for question in _questions(place, item)]
    keys = list({key: 0 for _, item in items if isinstance(item, Mapping) for key in item})

    def row(place: str, item: Any) -> Row:
        if isinstance(item, Damaged):
            return Row(place, [], item.problem)
        if not keys:
            return Row(place, list(item)) if is_list(item) else Row(place, [item], is_bare=True)
        if isinstance(item, Mapping):
            return Row(place, [item.get(key) for key in keys])
        return Row(place, [], "is not a record with named fields, as the others are")

    rows = [row(*item) for item in items]
    return Table(name, rows, list(map(str, keys))) if keys else Table(name, rows, in_order=True)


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


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes)
