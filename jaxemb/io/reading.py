"""The one place where the bytes of users' files become text."""

import codecs
import io
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxemb.errors import JaxembError
from jaxemb.io.archives import BLOCK_SIZE, Entry, identify, only_entry, open_bytes
from jaxemb.io.paths import COMPRESSED_SUFFIXES

PathLike = str | os.PathLike[str]

MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF8: "utf-8"}
MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


@dataclass(frozen=True)
class Decoding:
    """How bytes become text. Only a byte-order mark overrides `encoding`.

    With `lenient`, a byte that is not valid is kept as an escape such as `\\x97`, so that
    different words stay different. Only `exact` text keeps its byte-order marks.
    """

    encoding: str = "utf-8"
    lenient: bool = False
    exact: bool = False
    any_line_end: bool = True  # Or else a carriage return is text.
    flag: str | None = "--encoding"  # By which the user chooses it, if the format lets them.

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise JaxembError(
                f"Unknown {self.flag} {self.encoding!r}. Examples: utf-8, utf-16, and for "
                "Windows' ANSI cp1252 or gb18030."
            ) from None

    def refusal(self, place: str) -> JaxembError:
        """The error for bytes at `place` that are not valid in this encoding."""
        if not self.flag:
            return JaxembError(f"{place} is not valid {self.encoding}. Save the file as UTF-8.")
        return JaxembError(
            f"{place} is not valid {self.encoding}. Give the file's {self.flag} (such as gb18030 "
            "or cp1252), or pass --lenient to keep such bytes as escapes."
        )


def visible_files(folder: Path, *patterns: str) -> list[Path]:
    """Those that match, in order, without hidden ones such as macOS leaves beside each copy."""
    found = {file for pattern in patterns for file in folder.glob(pattern)}
    return sorted(file for file in found if file.is_file() and not file.name.startswith("."))


def plain_or_compressed(path: Path) -> Path | None:
    named = (path.with_name(path.name + suffix) for suffix in ("", *COMPRESSED_SUFFIXES))
    return next(filter(Path.exists, named), None)


def decode_blocks(entry: Entry, decoding: Decoding) -> Iterator[str]:
    """Yields its text in blocks of bounded size, with every line end as `\\n`."""
    if foreign := identify(head := entry.head()):
        raise JaxembError(f"{entry.name} is {foreign}.")
    encoding = next((MARKS[mark] for mark in MARKS if head.startswith(mark)), decoding.encoding)
    errors, line, data = "backslashreplace" if decoding.lenient else "strict", 1, b"any"
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    text = io.IncrementalNewlineDecoder(decoder, translate=decoding.any_line_end)
    while data:
        try:
            block = text.decode(data := entry.stream.read(BLOCK_SIZE), final=not data)
        except UnicodeError as error:
            line += data.count(b"\n", 0, getattr(error, "start", 0))
            raise replace(decoding, encoding=encoding).refusal(
                f"{entry.name}, line {line}"
            ) from None
        if "\0" in block:
            line += block.count("\n", 0, block.index("\0"))
            remedy = f"pass {decoding.flag} utf-16-le" if decoding.flag else "save it as UTF-8"
            raise JaxembError(
                f"{entry.name} is a binary file, not text: line {line} holds a NUL byte. "
                f"If it is UTF-16, {remedy}."
            )
        line += block.count("\n")
        # Files joined with `cat` have byte-order marks in the middle too.
        if block := block if decoding.exact else block.replace("\ufeff", ""):
            yield block


def read_blocks(path: Path, decoding: Decoding) -> Iterator[str]:
    with only_entry(path) as entry:
        yield from decode_blocks(entry, decoding)


def split_lines(blocks: Iterable[str]) -> Iterator[str]:
    """Yields lines without their ends. Only `\\n` ends one: U+2028 and the like are text."""
    pending: list[str] = []
    for block in blocks:
        *whole, rest = block.split("\n")
        if whole:
            whole[0] = "".join([*pending, whole[0]])
            pending.clear()
            yield from whole
        pending.append(rest)
    if last := "".join(pending):
        yield last


def read_lines(path: Path, decoding: Decoding) -> Iterator[str]:
    return split_lines(read_blocks(path, decoding))


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(record := read_json(path), dict):
        raise JaxembError(f"{path} is not a JSON object.")
    return record


def read_json(path: Path) -> Any:
    with open_bytes(path) as stream:
        data = stream.read()
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        what = identify(data[:512]) or f"not valid JSON ({error}). Copy or download it again"
        raise JaxembError(f"{path} is {what}.") from None
