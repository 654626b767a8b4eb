"""Reads plain text, records, tables and Python iterables as one kind of stream."""

import contextlib
import enum
import functools
import io
import itertools
import logging
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from html import unescape
from pathlib import Path
from typing import Any, NamedTuple

import regex

from jaxemb.batching import batches_by_size
from jaxemb.data.columns import column_of, text_field_among
from jaxemb.errors import JaxembError, check_string, excerpt
from jaxemb.io.archives import BLOCK_SIZE, Entry, entries
from jaxemb.io.reading import Decoding, split_lines
from jaxemb.io.records import Content, Damaged, Records, content_of, is_missing, numbered, token_of
from jaxemb.io.tables import split_rows
from jaxemb.io.writing import reporting_write_errors
from jaxemb.tokenizers.words import separated_by

# Text that ends between tokens, with `\n` after each line; or one line's ready-made tokens.
Passage = str | list[str]

DOCUMENT_END = "\0"  # No source lets a NUL through.

_ADDED_LINE_END, _SEAM = "\0n", "\0s"
_WIKI_START, _WIKI_END = re.compile(r'\s*<doc id="[^\n]*>[ \t]*$', re.MULTILINE), "</doc>"
_LAST_SPACE = regex.compile(r"\s", regex.REVERSE)
_LAST_PUNCTUATION = regex.compile(r"[\p{P}--['’.,．_/]]", regex.REVERSE | regex.VERSION1)

log = logging.getLogger(__name__)


class Seams(enum.Enum):
    """What follows each file, JSON record and row of a table."""

    BLANK_LINE = enum.auto()
    LINE_END = enum.auto()  # Unless it has one, so that the lines are exactly those given.
    DOCUMENT_END = enum.auto()  # And no line end, so that the text is exactly that given.
    OPEN = enum.auto()  # Marks from which `with_seams` makes any of the others.


class Layout(NamedTuple):
    """How files are read."""

    decoding: Decoding
    text_field: str | None = None
    seams: Seams = Seams.BLANK_LINE
    token_separator: str | None = None


def file_passages(file: Path, layout: Layout, one_of_many: bool) -> Iterator[Passage]:
    for entry in entries(file):
        content, records = _opened(entry, layout)
        if records:
            for place, value in texts_of(records, entry.name, layout):
                yield from () if value is None else record_passages(value, place, layout.seams)
        elif not content.start:
            if one_of_many:
                log.warning("%s is empty and was skipped.", entry.name)
        elif layout.seams is Seams.DOCUMENT_END:
            yield from itertools.chain(content.blocks, [DOCUMENT_END])
        elif layout.seams is Seams.OPEN:
            yield from itertools.chain(_whole_tokens(content.blocks, _ADDED_LINE_END), [_SEAM])
        else:
            yield from _whole_tokens(content.blocks)
            if layout.seams is Seams.BLANK_LINE:
                yield "\n"


def file_texts(file: Path, decoding: Decoding, text_field: str | None) -> Iterator[Passage]:
    """Each line, a blank one too, or the text of each record or row. None is skipped."""
    layout = Layout(decoding, text_field)
    for entry in entries(file):
        content, records = _opened(entry, layout)
        if not records:
            yield from split_lines(content.blocks)
            continue
        for place, value in texts_of(records, entry.name, Layout(Decoding(), text_field)):
            yield _checked(value or "", place)


def _opened(entry: Entry, layout: Layout) -> tuple[Content, Records | None]:
    """Without records, no block of its text has been read."""

    def columns(names: list[str]) -> list[str]:
        return [text_field_among(names, layout.text_field, entry.name)]

    content = content_of(entry, layout.decoding, columns)
    if content.records or not content.start:
        return content, content.records
    if _WIKI_START.match(content.start):
        return content, _articles(split_lines(content.blocks))
    if (separator := layout.token_separator) and not layout.text_field:
        rows = split_rows(split_lines(content.blocks), separator, content.start)
        return content, ((row.place, [cell.strip() for cell in row.cells]) for row in rows)
    return content, column_of(entry, content, layout.text_field)


def _articles(lines: Iterable[str]) -> Records:
    """WikiExtractor's. Its tags delimit them, so a blank line within one does not."""
    runs = itertools.groupby(
        lines, lambda line: line.strip() == _WIKI_END or bool(_WIKI_START.match(line))
    )
    texts = ("\n".join(filter(str.strip, run)) for is_tag, run in runs if not is_tag)
    return numbered(map(unescape, filter(None, texts)), "document")


def texts_of(records: Records, name: str, layout: Layout) -> Records:
    """Each one's text or tokens, which for a record with fields are in one of them."""
    field, skipped, missing, lenient = None, 0, 0, layout.decoding.lenient
    split = layout.token_separator and separated_by(layout.token_separator).split
    for place, value in records:
        place = f"{name}, {place}"
        if isinstance(value, Mapping):
            try:
                if field not in value:  # Once one is found, no other name will do.
                    field = text_field_among(list(value), field or layout.text_field, place)
            except JaxembError:
                if not lenient:
                    raise
                skipped += 1
                continue
            value = value[field]
            missing += value is None
            value = "" if value is None else value
        if isinstance(value, Damaged):
            if not lenient:
                raise JaxembError(f"{place} {value.problem}. In a corpus, --lenient skips it.")
            skipped += 1
            continue
        if not isinstance(value, str | list | None) and is_missing(value):
            value, missing = "", missing + 1
        yield place, split(value) if split and isinstance(value, str) else value
    if skipped:
        log.warning("%s: %s bad records were skipped.", name, f"{skipped:,}")
    if missing:
        log.warning("%s: %s texts are missing, and count as empty.", name, f"{missing:,}")


def given_texts(items: Iterable[Any], name: str, layout: Layout) -> Records:
    """As `texts_of`, for Python's, where None is a missing text too."""
    marked = (float("nan") if item is None else item for item in items)
    return texts_of(numbered(marked, "item"), name, layout)


def between_tokens(text: str) -> Iterable[str]:
    """A long text in blocks."""
    if len(text) <= BLOCK_SIZE:
        return [text]
    return _whole_tokens(text[n : n + BLOCK_SIZE] for n in range(0, len(text), BLOCK_SIZE))


def _whole_tokens(blocks: Iterable[str], end: str = "\n") -> Iterator[str]:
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
        yield carry + end


def record_passages(value: Any, place: str, seams: Seams) -> Iterator[Passage]:
    *parts, last = _line_passages(value, place)
    yield from parts
    if seams is Seams.DOCUMENT_END:
        yield (last.removesuffix("\n") if isinstance(last, str) else " ".join(last)) + DOCUMENT_END
        return
    if seams is Seams.OPEN:
        yield from [last[:-1] + _ADDED_LINE_END if isinstance(last, str) else last, _SEAM]
        return
    yield last
    if seams is Seams.BLANK_LINE:
        yield "\n" if isinstance(value, str) else []  # A blank line of the same kind.


def with_seams(passages: Iterable[Passage], seams: Seams) -> Iterator[Passage]:
    """Of passages that were read with Seams.OPEN."""
    line_end, seam = {
        Seams.BLANK_LINE: ("\n", "\n"),
        Seams.LINE_END: ("\n", ""),
        Seams.DOCUMENT_END: ("", DOCUMENT_END),
        Seams.OPEN: (_ADDED_LINE_END, _SEAM),
    }[seams]
    for passage in passages:
        if isinstance(passage, list):
            yield passage
        elif text := passage.replace(_ADDED_LINE_END, line_end).replace(_SEAM, seam):
            yield text


def iterable_passages(items: Iterable[Any], layout: Layout) -> Iterator[Passage]:
    """A record is a document, as in a file, and any other item is a line."""
    first, items = list(itertools.islice(items := iter(items), 1)), items
    are_records = any(isinstance(item, Mapping) for item in first)
    for place, value in given_texts(itertools.chain(first, items), "The corpus", layout):
        yield from (
            record_passages(value, place, layout.seams)
            if are_records
            else _line_passages(value, place)
        )


def _line_passages(value: Any, place: str) -> Iterable[Passage]:
    if isinstance(value := _checked(value, place), list):
        return [[token.replace("\0", " ") for token in value if token]]
    return between_tokens(value.replace("\r\n", "\n").removesuffix("\n").replace("\0", " ") + "\n")


def _checked(value: Any, place: str) -> Passage:
    """A string, or a list of tokens, which may be ids."""
    if isinstance(value, str):
        check_string(value, place)
        return value
    if isinstance(value, Iterable) and not isinstance(value, Mapping | bytes):
        tokens = value.tolist() if hasattr(value, "tolist") else list(value)
        if {*map(type, tokens)} - {str}:
            tokens = [str(one) if isinstance(one, str) else token_of(one) for one in tokens]
        if not {*map(type, tokens)} - {str}:
            check_string("".join(tokens), place)
            return tokens
    raise JaxembError(
        f"{place} is {excerpt(repr(value))}, not a string or a list of strings or ids."
    )


_CHUNK = 1 << 13
_LONGEST_CHUNK = 1 << 16
_BATCH = 1 << 19
_BLANK_LINES = re.compile(rf"\n\s*[\n{DOCUMENT_END}]")
# A tokenizer never joins a visible character to white space that follows it.
_CUTS = [regex.compile(rf"(?<=\S){space}", regex.REVERSE) for space in (r"[^\S\n]*\n", r"\s")]


def chunks(passages: Iterable[Passage], *, blank_lines_end: bool) -> Iterator[str]:
    """Yields DOCUMENT_END alone, and text in short pieces that can be tokenised separately."""
    for piece in _cut(_as_text(passages)):
        marked = _BLANK_LINES.sub(DOCUMENT_END, piece) if blank_lines_end else piece
        yield from filter(None, re.split(f"({DOCUMENT_END})", marked))


def chunk_batches(passages: Iterable[Passage], *, blank_lines_end: bool) -> Iterator[list[str]]:
    return batches_by_size(chunks(passages, blank_lines_end=blank_lines_end), len, _BATCH)


def _as_text(passages: Iterable[Passage]) -> Iterator[str]:
    texts = (part if isinstance(part, str) else " ".join(part) + "\n" for part in passages)
    return map("".join, batches_by_size(texts, len, _LONGEST_CHUNK))


def _cut(texts: Iterable[str]) -> Iterator[str]:
    """The cuts depend on the text alone, and not on the blocks that it came in."""
    rest = ""
    for text in texts:
        rest, start = rest + text, 0
        while len(rest) - start > _LONGEST_CHUNK:
            found = (
                pattern.search(rest, start + 1, start + reach)
                for reach in (_CHUNK, _LONGEST_CHUNK)
                for pattern in _CUTS
            )
            stop = next((cut.start() for cut in found if cut), start + _LONGEST_CHUNK)
            yield rest[start:stop]
            start = stop
        rest = rest[start:]
    yield rest


class Spool(NamedTuple):
    """Text that can be read again, though it came from a pipe."""

    passages: Callable[[], Iterator[str]]
    size: int  # In bytes.
    has_words: bool


@contextlib.contextmanager
def spooled(passages: Iterable[Passage], folder: Path) -> Iterator[Spool]:
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        has_words = False
        for piece in _as_text(passages):
            has_words = has_words or bool(piece.replace(DOCUMENT_END, "").strip())
            with reporting_write_errors(folder):  # An error in the user's iterable stays theirs.
                _write_all(file, piece.encode())

        def read() -> Iterator[str]:
            file.seek(0)
            with open(file.fileno(), encoding="utf-8", newline="", closefd=False) as text:
                yield from _cut(iter(functools.partial(text.read, _LONGEST_CHUNK), ""))

        yield Spool(read, file.tell(), has_words)


def _write_all(file: io.RawIOBase, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]
