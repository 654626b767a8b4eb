"""A corpus as running text, for tokenizers to which white space matters."""

import contextlib
import functools
import io
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import regex

from jaxemb.batching import batches_by_size
from jaxemb.files.writing import reporting_write_errors
from jaxemb.text.passages import DOCUMENT_END, Passage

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
