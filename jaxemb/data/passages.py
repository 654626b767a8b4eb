"""Reads plain text, records, tables and Python iterables as one stream of passages.

A word-level model takes them as they come. For a subword tokenizer they are cut into chunks.
"""

import contextlib
import enum
import functools
import itertools
import logging
import math
import numbers
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from html import unescape
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import regex

from jaxemb.batching import batches_by_size
from jaxemb.errors import JaxembError, check_string, excerpt, plural
from jaxemb.io.fields import Fields, are_several, as_one, names_in
from jaxemb.io.paths import display_name
from jaxemb.io.reading import BLOCK_SIZE, Decoding, Entry, entries, split_lines
from jaxemb.io.records import Content, Damaged, Records, content_of, is_missing, numbered, token_of
from jaxemb.io.tables import (
    no_field,
    plain_name,
    split_rows,
    text_column,
    text_field_among,
    text_fields,
    text_fields_among,
)
from jaxemb.io.writing import reporting_write_errors
from jaxemb.tokenizers.words import separated_by

# Text that ends between tokens, with `\n` after each line; or one line's ready-made tokens.
Passage = str | list[str]

Item = TypeVar("Item")

DOCUMENT_END = "\0"  # No source lets a NUL through.

_CHUNK, _LONGEST_CHUNK, _CHUNK_BATCH = 1 << 13, 1 << 16, 1 << 19  # In characters.
_WIKI_START, _WIKI_END = re.compile(r'\s*<doc id="[^\n]*>[ \t]*$', re.MULTILINE), "</doc>"
_BLANK_LINES = re.compile(rf"\n\s*[\n{DOCUMENT_END}]")
_LAST_SPACE = regex.compile(r"\s", regex.REVERSE)
_LAST_PUNCTUATION = regex.compile(
    r"[\p{P}--['’.,．_/&#＃\-\u2010\u2011－]]", regex.REVERSE | regex.VERSION1
)
# A tokenizer never joins a visible character to white space that follows it.
_CUTS = [regex.compile(rf"(?<=\S){space}", regex.REVERSE) for space in (r"[^\S\n]*\n", r"\s")]

log = logging.getLogger(__name__)


class Seams(enum.Enum):
    """What ends the last line of each file, JSON record and row of a table, and what follows."""

    BLANK_LINE = "\n", "\n"
    LINE_END = "\n", ""  # So that the lines are exactly those given.
    DOCUMENT_END = "", DOCUMENT_END  # So that the text is exactly that given.
    OPEN = "\0n", "\0s"  # Marks from which `with_seams` makes any of the others.

    def __init__(self, line_end: str, after: str) -> None:
        self.line_end, self.after = line_end, after


class SeveralFields:
    """Joins the texts of a record's fields, in the order named. Any record may lack any of them."""

    def __init__(self, field: str) -> None:
        self._field, self._met = field, dict[Any, None]()

    def text_of(self, record: Mapping[str, Any], place: str, separator: str | None = None) -> Any:
        """NaN if all are missing. Lists of tokens stay so, unless another field has raw text."""
        self._met |= dict.fromkeys(record)
        cells = (record[name] for name in _fields_among(tuple(record), self._field))
        parts = [_cell_text(cell, place) for cell in cells if not is_missing(cell)]
        if separator:
            parts = [separated_by(separator).split(x) if isinstance(x, str) else x for x in parts]
        if not (filled := list(filter(None, parts))):
            return "" if parts else math.nan
        if all(isinstance(part, list) for part in filled):
            return list(itertools.chain.from_iterable(filled))
        return " ".join(part if isinstance(part, str) else " ".join(part) for part in filled)

    def check_all_met(self, name: str) -> None:
        """A field that no record has is a misspelling."""
        met, named = list(self._met), names_in(self._field)
        unmet = [one for one in named if not text_fields(met, one)]
        is_one_name = len(unmet) == len(named) and text_fields(met, self._field)
        if met and unmet and not is_one_name:
            raise no_field(met, unmet[0], name)


class Layout(NamedTuple):
    """How files are read."""

    decoding: Decoding
    text_field: str | None = None
    seams: Seams = Seams.BLANK_LINE
    token_separator: str | None = None
    as_documents: bool = False  # Whether a record's text is one line, after its title.
    several: SeveralFields | None = None

    @classmethod
    def of(cls, decoding: Decoding, fields: Fields | None, *rest: Any, **named: Any) -> Self:
        """For one reading of a corpus, which goes through `checked`."""
        several = SeveralFields(field) if (field := as_one(fields)) and are_several(field) else None
        return cls(decoding, field, *rest, **named)._replace(several=several)

    def checked(self, read: Iterable[Item], name: str) -> Iterator[Item]:
        yield from read
        if self.several:
            self.several.check_all_met(name)


class Spool(NamedTuple):
    """Text that can be read again, though it came from a pipe."""

    passages: Callable[[], Iterator[str]]
    size: int  # In bytes.
    has_words: bool


def file_passages(file: Path, layout: Layout, one_of_many: bool) -> Iterator[Passage]:
    for entry in entries(file):
        content = file_content(entry, layout)
        if content.records:
            for place, value in _texts(content.records, entry.name, layout):
                yield from () if value is None else record_passages(value, place, layout.seams)
        elif content.start:
            yield from _whole_tokens(content.blocks, layout.seams.line_end)
            yield from filter(None, [layout.seams.after])
        elif one_of_many:
            log.warning("%s is empty and was skipped.", entry.name)


def iterable_passages(items: Iterable[Any], layout: Layout) -> Iterator[Passage]:
    """A record is a document, as in a file, and any other item is a line."""
    first = list(itertools.islice(items := iter(items), 1))
    seams = layout.seams if first and isinstance(first[0], Mapping) else None
    for place, value in given_texts(itertools.chain(first, items), "The corpus", layout):
        yield from record_passages(value, place, seams) if seams else _line(value, place)


def record_passages(value: Any, place: str, seams: Seams) -> Iterator[Passage]:
    *parts, last = _line(value, place)
    yield from parts
    if isinstance(last, str):
        yield last[:-1] + seams.line_end
    else:
        yield " ".join(last) if seams is Seams.DOCUMENT_END else last
    if seams.after:
        # A blank line of the same type, so that a run of token lists is not broken.
        yield [] if isinstance(last, list) and seams is Seams.BLANK_LINE else seams.after


def with_seams(passages: Iterable[Passage], seams: Seams) -> Iterator[Passage]:
    """Of passages that were read with Seams.OPEN."""
    line_end, after = Seams.OPEN.value
    for passage in passages:
        if isinstance(passage, list):
            yield passage
        elif text := passage.replace(line_end, seams.line_end).replace(after, seams.after):
            yield text


def file_texts(file: Path, decoding: Decoding, text_field: Fields | None) -> Iterator[Passage]:
    """Each line, a blank one too, or the text of each record or row. Nothing is skipped."""
    layout = Layout.of(decoding, text_field)
    return layout.checked(_file_texts(file, layout), display_name(file))


def _file_texts(file: Path, layout: Layout) -> Iterator[Passage]:
    for entry in entries(file):
        content = file_content(entry, layout)
        if not content.records:
            yield from split_lines(content.blocks)
            continue
        for place, value in _texts(
            content.records, entry.name, layout._replace(decoding=Decoding())
        ):
            yield checked_text(value or "", place)


def given_texts(items: Iterable[Any], name: str, layout: Layout) -> Records:
    """The text or tokens of each of Python's items. None is a missing text."""
    marked = (math.nan if item is None else item for item in items)
    return _texts(numbered(marked, "item"), name, layout)


def between_tokens(text: str) -> Iterable[str]:
    """A long text in blocks."""
    if len(text) <= BLOCK_SIZE:
        return [text]
    return _whole_tokens((text[n : n + BLOCK_SIZE] for n in range(0, len(text), BLOCK_SIZE)), "\n")


def chunks(passages: Iterable[Passage], *, blank_lines_end: bool) -> Iterator[str]:
    """Yields DOCUMENT_END alone, and text in short pieces that can be tokenised separately."""
    for piece in _cut(_as_text(passages)):
        marked = _BLANK_LINES.sub(DOCUMENT_END, piece) if blank_lines_end else piece
        yield from filter(None, re.split(f"({DOCUMENT_END})", marked))


def chunk_batches(passages: Iterable[Passage], *, blank_lines_end: bool) -> Iterator[list[str]]:
    return batches_by_size(chunks(passages, blank_lines_end=blank_lines_end), len, _CHUNK_BATCH)


@contextlib.contextmanager
def spooled(passages: Iterable[Passage], folder: Path) -> Iterator[Spool]:
    # Unbuffered, or closing it on a full disk would raise again and hide the message.
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        has_words = False
        for piece in _as_text(passages):
            has_words = has_words or bool(piece.replace(DOCUMENT_END, "").strip())
            data = piece.encode()
            with reporting_write_errors(folder):  # An error in the user's iterable stays theirs.
                while data:
                    data = data[file.write(data) :]

        def read() -> Iterator[str]:
            file.seek(0)
            with open(file.fileno(), encoding="utf-8", newline="", closefd=False) as text:
                yield from _cut(iter(lambda: text.read(_LONGEST_CHUNK), ""))

        yield Spool(read, file.tell(), has_words)


def file_content(entry: Entry, layout: Layout) -> Content:
    """Articles and the rows of a table are records too. Only documents keep their other fields."""
    field, separator, whole_rows = layout.text_field, layout.token_separator, layout.as_documents
    columns = None if whole_rows else lambda names: text_fields_among(names, field, entry.name)
    content = content_of(entry, layout.decoding, columns)
    if content.records or not content.start:
        return content
    if _WIKI_START.match(content.start):
        return Content(_articles(split_lines(content.blocks)))
    if separator and not field:
        rows = split_rows(split_lines(content.blocks), separator, content.start)
        return Content((row.place, [cell.strip() for cell in row.cells]) for row in rows)
    return content._replace(records=text_column(entry, content, field, whole_rows=whole_rows))


def title_of(record: Mapping[str, Any], text_field: str, place: str) -> str:
    """Nothing if it has none, or if that is among the fields of its text."""
    name = field_named(names := tuple(record), "title")
    if name is None or name in _fields_among(names, text_field) or is_missing(record[name]):
        return ""
    title = _cell_text(record[name], place)
    return title if isinstance(title, str) else " ".join(title)


def _cell_text(cell: Any, place: str) -> Passage:
    return checked_text(str(cell) if isinstance(cell, numbers.Real) else cell, place)  # As 1984.


_fields_among = functools.lru_cache(64)(text_fields)


@functools.lru_cache(64)
def field_named(names: tuple[str, ...], wanted: str) -> str | None:
    alike = (name for name in names if plain_name(name) == plain_name(wanted))
    return wanted if wanted in names else next(alike, None)


def _articles(lines: Iterable[str]) -> Records:
    """WikiExtractor's. Its tags delimit them, so a blank line within one does not."""
    runs = itertools.groupby(lines, lambda x: x.strip() == _WIKI_END or bool(_WIKI_START.match(x)))
    texts = ("\n".join(filter(str.strip, run)) for is_tag, run in runs if not is_tag)
    return numbered(map(unescape, filter(None, texts)), "document")


def _texts(records: Records, name: str, layout: Layout) -> Records:
    """Each one's text or tokens, which for a record with fields are in one of them."""
    field, skipped, missing = None, 0, 0
    split = layout.token_separator and separated_by(layout.token_separator).split
    for place, value in records:
        place, title = f"{name}, {place}", ""
        try:
            if isinstance(value, Mapping):
                if layout.several:
                    field = layout.text_field
                elif field not in value:  # Once one is found, no other name will do.
                    field = text_field_among(list(value), field or layout.text_field, place)
                title = title_of(value, field or "", place) if layout.as_documents else ""
                if layout.several:
                    value = layout.several.text_of(value, place, layout.token_separator)
                else:
                    value = math.nan if (cell := value[field]) is None else cell
            if isinstance(value, Damaged):
                raise JaxembError(f"{place} {value.problem}. In a corpus, --lenient skips it.")
        except JaxembError:
            if not layout.decoding.lenient:
                raise
            skipped += 1
            continue
        if not isinstance(value, str | list | None) and is_missing(value):
            value, missing = "", missing + 1
        if layout.as_documents and isinstance(value, str) and not split:
            value = " ".join([*title.splitlines(), *value.splitlines()])
        yield place, split(value) if split and isinstance(value, str) else value
    if skipped:
        log.warning("Skipped %s of %s.", plural(skipped, "bad record"), name)
    if missing:
        log.warning("%s has %s, read as empty.", name, plural(missing, "missing text"))


def _line(value: Any, place: str) -> Iterable[Passage]:
    if isinstance(value := checked_text(value, place), list):
        return [[token.replace("\0", " ") for token in value if token]]
    return between_tokens(value.replace("\r\n", "\n").removesuffix("\n").replace("\0", " ") + "\n")


def checked_text(value: Any, place: str) -> Passage:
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
    shown = excerpt(repr(value))
    raise JaxembError(f"{place} is {shown}, not a string or a list of strings or ids.")


def _whole_tokens(blocks: Iterable[str], line_end: str) -> Iterator[str]:
    """Moves the blocks' edges to between tokens. `line_end` ends a last line that has none."""
    carry, last = "", ""
    for block in filter(None, blocks):
        text, last = carry + block, block[-1]
        # Unsegmented Chinese may run for megabytes without a space.
        edges = (pattern.search(text) for pattern in (_LAST_SPACE, _LAST_PUNCTUATION))
        cuts = (edge.end() if edge else 0 for edge in edges)
        cut = next((cut for cut in cuts if len(text) - cut <= BLOCK_SIZE), len(text))
        yield text[:cut]
        carry = text[cut:]
    if last != "\n":
        yield carry + line_end


def _as_text(passages: Iterable[Passage]) -> Iterator[str]:
    texts = (part if isinstance(part, str) else " ".join(part) + "\n" for part in passages)
    return map("".join, batches_by_size(texts, len, _LONGEST_CHUNK))


def _cut(texts: Iterable[str]) -> Iterator[str]:
    """The cuts depend on the text alone, and not on the blocks that it came in."""
    rest = ""
    for text in texts:
        rest, start = rest + text, 0
        while len(rest) - start > _LONGEST_CHUNK:
            tries = itertools.product((_CHUNK, _LONGEST_CHUNK), _CUTS)
            found = (pattern.search(rest, start + 1, start + reach) for reach, pattern in tries)
            stop = next((cut.start() for cut in found if cut), start + _LONGEST_CHUNK)
            yield rest[start:stop]
            start = stop
        rest = rest[start:]
    yield rest
