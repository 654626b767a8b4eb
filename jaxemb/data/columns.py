"""Which field of a record, or column of a table, holds a corpus's text."""

import itertools
import logging
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence

from jaxemb.errors import JaxembError, excerpt
from jaxemb.io import tables
from jaxemb.io.archives import Entry
from jaxemb.io.paths import TABLES
from jaxemb.io.reading import split_lines
from jaxemb.io.records import Content, Damaged, Records, unprinted
from jaxemb.io.tables import Row, plain_name

# The likeliest first.
TEXT_NAMES = (
    *("text", "sentence", "texta", "review", "reviewtext", "content", "tweet", "comment"),
    *("commenttext", "document", "body", "message", "utterance", "phrase", "question", "query"),
    *("input", "文本", "内容", "评论", "句子"),
)
_OF_CORPORA = {*TEXT_NAMES, "abstract", "article", "paragraph", "passage", "tokens", "正文"}
_PROSE = {".txt", ".text", ".md"}
_SAMPLED_ROWS = 30

log = logging.getLogger(__name__)


def _fitting(names: Sequence[str], field: str | None) -> list[int]:
    plain = list(map(plain_name, names))
    exact = [n for n, name in enumerate(names) if name == (field or "text")]
    alike = [n for n, name in enumerate(plain) if name == plain_name(field or "text")]
    return (exact or alike)[:1] or [
        n for n, name in enumerate(plain) if name in _OF_CORPORA and not field
    ]


def text_field_among(names: Sequence[str], field: str | None, place: str) -> str:
    """The one that `field` names. Without that, `text`, or else the only one of a usual name."""
    if len(found := _fitting(names, field)) != 1:
        raise _refusal(names, field, place)
    return names[found[0]]


def _refusal(names: Sequence[str], field: str | None, place: str, more: str = "") -> JaxembError:
    listed = ", ".join(excerpt(str(name), 30) for name in names[:12])
    return JaxembError(
        f"{place} has no field or column {field or 'text'!r}. "
        f"Choose one with --text-field: {listed}.{more}"
    )


def column_of(entry: Entry, content: Content, field: str | None) -> Records | None:
    """A table's texts, with None for an empty row. None if the file is not a table.

    The suffix says whether it is, or else the flag and a header that has the text's name.
    """
    start, is_table = content.start, entry.suffix in TABLES
    if entry.suffix in _PROSE and not field:
        return None
    even = tables.find_separator(start, least=0.5 if is_table else 0.75)
    if not (even or is_table):
        return None
    separator = even or ("," if entry.suffix == ".csv" else "\t")
    sampled = tables.split_rows(start.split("\n"), separator, start)
    top = list(itertools.islice((row for row in sampled if row.is_filled), _SAMPLED_ROWS))
    header = _header(top, field, is_even=bool(even))
    if header is not None and (is_table or top[header].cells[1:]):
        names = top[header].cells
        column = names.index(text_field_among(names, field, entry.name))
        tables.pass_over(entry.name, top[:header])
    elif not is_table:
        return None
    elif even and field and field.isdecimal() and 0 < int(field) <= len(top[-1].cells):
        names, column, header = top[-1].cells, int(field) - 1, None
    elif field or not _is_prose(top, is_even=bool(even)):
        more = " Without a header, give its number. For rows of tokens, pass --token-separator."
        raise _refusal(top[0].cells if top else [], field, entry.name, more)
    else:
        names, column = [""], 0
    rows = tables.split_rows(
        split_lines(content.blocks), separator if names[1:] else tables.ONE_COLUMN, start
    )
    if header is not None:
        next(row for row in rows if row.place == top[header].place)
    return _cells(rows, column, len(names), separator)


def _header(top: list[Row], field: str | None, *, is_even: bool) -> int | None:
    """A usual name counts only down to the first full row. Below that it is data."""
    width = statistics.mode([len(row.cells) for row in top] or [1])
    full = next((n for n, row in enumerate(top) if len(row.trimmed().cells) >= width), 0)
    for least in (2, 1) if is_even else (1,):
        for rows, name in ((top, field or "text"), (top[: full + 1], field)):
            found = tables.find_header(rows, lambda c: len(c) >= least and _fitting(c, name))  # noqa: B023
            if found is not None:
                return found
    return None


def _is_prose(rows: list[Row], *, is_even: bool) -> bool:
    """A sentence on each line, in which a space follows a comma, as in no CSV writer's."""
    rests = [cell for row in rows for cell in row.cells[1:]]
    spaced = [cell.startswith(" ") or bool(re.match(r"\d{3}\D", cell)) for cell in rests]
    if is_even:
        return len({len(row.cells) for row in rows}) > 1 and all(spaced)
    tight = [
        cell for cell, one in zip(rests, spaced, strict=True) if not one and cell[:1].isascii()
    ]
    return len(tight) <= len(rows) / 2


def _cells(
    rows: Iterable[Row], column: int, width: int, separator: str
) -> Iterator[tuple[str, object]]:
    for row in rows:
        if row.fault or any(map(str.strip, row.cells[width:])):
            advice = f"Put quotation marks around a text that holds {separator!r}"
            yield row.place, Damaged(row.fault or f"has more cells than its header. {advice}")
        else:
            text = "".join(row.cells[column : column + 1]).strip()
            tokens = unprinted(text)
            is_list = isinstance(tokens, list) and {*map(type, tokens)} <= {str, int}
            yield row.place, (tokens if is_list else text) if row.is_filled else None
