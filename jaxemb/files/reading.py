"""The one place where users' files are decompressed and decoded."""

import bz2
import codecs
import contextlib
import dataclasses
import gzip
import io
import json
import logging
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxemb.errors import JaxembError
from jaxemb.files.signatures import identify

PathLike = str | os.PathLike[str]

STDIN = Path("-")
BLOCK_SIZE = 1 << 20
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](?:1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_UNDECODED = re.compile("[\udc80-\udcff]")
# Distinct characters beyond ASCII. Fewer of GB18030's may be valid UTF-8 by chance.
_PROOF_OF_UTF8 = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decoding:
    """How bytes become text. A byte-order mark overrides `encoding`, as does clear UTF-8.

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


def display_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def visible_files(folder: Path, *patterns: str) -> list[Path]:
    """Those that match, in order, without hidden ones such as macOS leaves beside each copy."""
    found = {file for pattern in patterns for file in folder.glob(pattern)}
    return sorted(file for file in found if file.is_file() and not file.name.startswith("."))


def plain_or_compressed(path: Path) -> Path | None:
    named = (path.with_name(path.name + suffix) for suffix in ("", *COMPRESSED_SUFFIXES))
    return next(filter(Path.exists, named), None)


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file, or standard input, and decompresses it if its content calls for that."""
    name = display_name(path)
    with contextlib.ExitStack() as stack:
        try:
            stream: Any = sys.stdin.buffer if path == STDIN else stack.enter_context(_open(path))
            for magic, decompress in _DECOMPRESSORS.items():
                if re.match(magic, stream.peek(16)):
                    stream = stack.enter_context(io.BufferedReader(decompress(stream), BLOCK_SIZE))
                    break
            yield stream
        except EOFError:
            raise JaxembError(f"{name} is a cut-off archive. Download or copy it again.") from None
        except (OSError, zlib.error, lzma.LZMAError) as error:
            # gzip and bz2 report damage as an OSError that has no error number.
            if reason := getattr(error, "strerror", None):
                raise JaxembError(f"Cannot read {name}: {reason}.") from None
            raise JaxembError(f"{name} is a damaged archive ({error}). Copy it again.") from None


def _open(path: Path) -> io.BufferedReader:
    return io.BufferedReader(io.FileIO(path), BLOCK_SIZE)


def decode_blocks(stream: io.BufferedReader, name: str, decoding: Decoding) -> Iterator[str]:
    """Yields the stream's text in blocks of bounded size, with every line end as `\\n`."""
    head = stream.peek(512)[:512]
    if foreign := identify(head):
        raise JaxembError(f"{name} is {foreign}.")
    if head.startswith(UTF16_MARKS):
        decoding = dataclasses.replace(decoding, encoding="utf-16")
    elif codecs.lookup(decoding.encoding).name != "utf-8" and _is_clearly_utf8(
        stream.peek(BLOCK_SIZE)
    ):
        log.info("%s is read as UTF-8, which it is, and not as %s.", name, decoding.encoding)
        decoding = dataclasses.replace(decoding, encoding="utf-8")
    newline = None if decoding.any_line_end else "\n"
    text = io.TextIOWrapper(stream, decoding.encoding, errors="surrogateescape", newline=newline)
    line, warned = 1, False
    try:
        while block := text.read(BLOCK_SIZE):
            if "\0" in block:
                remedy = f"pass {decoding.flag} utf-16-le" if decoding.flag else "save it as UTF-8"
                raise JaxembError(
                    f"{name} is a binary file, not text: line {line + _lines_before(block, 0)} "
                    f"holds a NUL byte. If it is UTF-16, {remedy}."
                )
            if bad := _first_undecoded(block):
                place = f"{name}, line {line + _lines_before(block, ord(bad))}"
                if not decoding.lenient:
                    raise decoding.refusal(place)
                if not warned:
                    log.warning("%s has invalid bytes, which are kept as escapes.", place)
                block, warned = _UNDECODED.sub(_escape, block), True
            line += block.count("\n")
            # Files joined with `cat` have byte-order marks in the middle too.
            yield block if decoding.exact else block.replace("\ufeff", "")
    except UnicodeError as error:
        raise JaxembError(
            f"{name} is not valid {decoding.encoding} at or after line {line} ({error})."
        ) from None
    finally:
        if not stream.closed:
            text.detach()  # The stream is the caller's to close.


def _is_clearly_utf8(start: bytes) -> bool:
    """One flag serves all of a command's files, and cp1252 would misread the others silently."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return start.startswith(codecs.BOM_UTF8)
    return text[:1] == "\ufeff" or sum(not one.isascii() for one in {*text}) >= _PROOF_OF_UTF8


def _first_undecoded(block: str) -> str | None:
    try:
        block.encode()  # Several times faster than a search for surrogates.
    except UnicodeEncodeError as error:
        return block[error.start]
    return None


def _lines_before(block: str, code_point: int) -> int:
    return block.count("\n", 0, block.index(chr(code_point)))


def _escape(byte: re.Match[str]) -> str:
    return f"\\x{ord(byte[0]) & 0xFF:02x}"


def read_blocks(path: Path, decoding: Decoding) -> Iterator[str]:
    """Yields a file's text in blocks of bounded size."""
    with open_bytes(path) as stream:
        yield from decode_blocks(stream, display_name(path), decoding)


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
