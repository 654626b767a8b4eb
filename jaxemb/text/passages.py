"""Reads plain text, JSON Lines, tables and Python iterables as one kind of stream."""

import enum
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import regex

from jaxemb.errors import JaxembError, check_string, excerpt
from jaxemb.files.json_text import objects_of_lines
from jaxemb.files.paths import JSON_LINES, suffixes
from jaxemb.files.reading import BLOCK_SIZE, Decoding, display_name, read_blocks, split_lines
from jaxemb.text.columns import column_values, find_column

# Text that ends between tokens, with `\n` after each line; or one line's ready-made tokens.
Passage = str | list[str]

DOCUMENT_END = "\0"  # No source lets a NUL through.

_JSON_RECORD = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')
_JSON_DOCUMENT = re.compile(r'\s*(\[\s*[\[{"]|\{[ \t]*\n)')
_LAST_SPACE = regex.compile(r"\s", regex.REVERSE)
_LAST_PUNCTUATION = regex.compile(r"[\p{P}--['’.,．_/]]", regex.REVERSE | regex.VERSION1)

log = logging.getLogger(__name__)


class Seams(enum.Enum):
    """What follows each file, JSON record and row of a table."""

    BLANK_LINE = enum.auto()
    LINE_END = enum.auto()  # Unless it has one, so that the lines are exactly those given.
    DOCUMENT_END = enum.auto()  # And no line end, so that the text is exactly that given.


class Layout(NamedTuple):
    """How files are read."""

    decoding: Decoding
    text_field: str
    seams: Seams


def file_passages(file: Path, layout: Layout, one_of_many: bool) -> Iterator[Passage]:
    name = display_name(file)
    blocks = read_blocks(file, layout.decoding)
    first = next(blocks, "")
    if not first:
        if one_of_many:
            log.warning("%s is empty and was skipped.", name)
        return
    blocks = itertools.chain([first], blocks)
    if records := _records(
        file, first, split_lines(blocks), layout.text_field, layout.decoding.lenient
    ):
        yield from (part for record in records for part in record_passages(*record, layout.seams))
    elif layout.seams is Seams.DOCUMENT_END:
        yield from itertools.chain(blocks, [DOCUMENT_END])
    else:
        yield from _whole_tokens(blocks)
        if layout.seams is Seams.BLANK_LINE:
            yield "\n"


def file_texts(file: Path, decoding: Decoding, text_field: str) -> Iterator[Passage]:
    """Each line, a blank one too, or the text of each JSON record or row. None is skipped."""
    first = next(blocks := read_blocks(file, decoding), "")
    lines = split_lines(itertools.chain([first], blocks))
    if not (records := _records(file, first, lines, text_field, lenient=False, keep_empty=True)):
        yield from lines
        return
    for value, place in records:
        [checked, *_] = _line_passages(value, place)
        yield value if isinstance(checked, str) else list(value)


def _records(
    file: Path,
    start: str,
    lines: Iterable[str],
    text_field: str,
    lenient: bool,
    keep_empty: bool = False,
) -> Iterator[tuple[Any, str]] | None:
    """Each text with its place, or None for plain text, of which no line is then read."""
    if _is_json_lines(file, start):
        return _json_values(lines, display_name(file), text_field, lenient)
    column = find_column(file, start, text_field)
    return column and column_values(lines, file, column, lenient=lenient, keep_empty=keep_empty)


def _is_json_lines(file: Path, start: str) -> bool:
    if ".json" in suffixes(file) and _JSON_DOCUMENT.match(start):
        raise JaxembError(f"{file} is one JSON document. Save it as JSON Lines, a record a line.")
    return bool(_JSON_RECORD.match(start) or JSON_LINES & suffixes(file))


def _whole_tokens(blocks: Iterable[str]) -> Iterator[str]:
    """Moves the blocks' edges to between tokens, and ends the text with a line end."""
    carry, last = "", ""
    for block in filter(None, blocks):
        text, last = carry + block, block[-1]
        # Unsegmented Chinese may run for megabytes without a space.
        edge = _LAST_SPACE.search(text)
        if len(text) - (edge.end() if edge else 0) > BLOCK_SIZE:
            edge = _LAST_PUNCTUATION.search(text)
        cut = edge.end() if edge else 0
        if len(text) - cut > BLOCK_SIZE:
            cut = len(text)
        yield text[:cut]
        carry = text[cut:]
    if last != "\n":
        yield carry + "\n"


def _json_values(
    lines: Iterable[str], name: str, text_field: str, lenient: bool
) -> Iterator[tuple[Any, str]]:
    """Each record's field, and words that say where it stands."""
    skipped = 0
    for place, record in objects_of_lines(lines, name):
        if text_field not in record:
            alike = [key for key in record if key.strip().lower() == text_field.lower()]
            record |= {text_field: record[alike[0]]} if len(alike) == 1 else {}
        if lenient and record.get(text_field) is None:
            skipped += 1
            continue
        if record.get(text_field, "") is None:
            raise JaxembError(
                f"{place}: {text_field!r} is null. In a corpus, --lenient skips such records."
            )
        if text_field not in record:
            raise JaxembError(
                f"{place} has no field {text_field!r}. "
                f"Choose one with --text-field: {', '.join(map(excerpt, list(record)[:12]))}."
            )
        yield record[text_field], f"{place}, field {text_field!r}"
    if skipped:
        log.warning("%s: %d records without %r were skipped.", name, skipped, text_field)


def record_passages(value: Any, place: str, seams: Seams) -> Iterator[Passage]:
    *parts, last = _line_passages(value, place)
    yield from parts
    if seams is Seams.DOCUMENT_END:
        yield (last.removesuffix("\n") if isinstance(last, str) else " ".join(last)) + DOCUMENT_END
        return
    yield last
    if seams is Seams.BLANK_LINE:
        yield "\n" if isinstance(value, str) else []  # A blank line of the same kind.


def iterable_passages(items: Iterable[Any]) -> Iterator[Passage]:
    for number, item in enumerate(items, 1):
        yield from _line_passages(item, f"Item {number} of the corpus")


def _line_passages(value: Any, place: str) -> Iterator[Passage]:
    """Checks a string or a list of tokens that came from JSON or from Python."""
    if isinstance(value, str):
        check_string(value, place)
        text = value.replace("\r\n", "\n").removesuffix("\n").replace("\0", " ")
        if len(text) <= BLOCK_SIZE:
            yield text + "\n"
        else:
            starts = range(0, len(text), BLOCK_SIZE)
            yield from _whole_tokens(text[start : start + BLOCK_SIZE] for start in starts)
        return
    if isinstance(value, Iterable) and not isinstance(value, Mapping | bytes):
        tokens = list(value)
        if all(isinstance(token, str) for token in tokens):
            check_string("".join(tokens), place)
            yield [str(token).replace("\0", " ") for token in tokens if token]
            return
    raise JaxembError(f"{place} is {excerpt(repr(value))}, not a string or a list of strings.")
