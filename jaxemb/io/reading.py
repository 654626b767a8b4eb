"""Opens a user's file: decompressed, an archive a member at a time, and decoded as text."""

import bz2
import codecs
import contextlib
import fnmatch
import functools
import gzip
import io
import itertools
import json
import lzma
import os
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.errors import JaxembError, excerpt, gist
from jaxemb.io.paths import STDIN, archive_of, display_name, is_clutter, suffix_of
from jaxemb.io.writing import reporting_write_errors

BLOCK_SIZE = 1 << 20
# An archive is streamed, so these are passed over whatever lies beside them.
_ABOUT = re.compile(r"(^|/)(README|LICEN[CS]E)(\.md|\.txt)?$")

MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF8: "utf-8"}
MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}

FASTTEXT_MAGIC = b"\xba\x16\x4f\x2f"
# Early files have no magic number. They open with six small int32 settings, then the loss and the
# model, each a number from 1 to 3.
FASTTEXT = FASTTEXT_MAGIC + rb"|(?:...\x00){6}(?:[\x01-\x03]\x00\x00\x00){2}"
ARROW = rb"PAR1\x15|ARROW1\x00|\xff\xff\xff\xff...\x00"

_FOREIGN_FORMATS = {
    rb"\x80[\x02-\x05]|\(dp\d+\n[SV]|c[\w.]+\n\w+\np\d+\n": (
        "a Python pickle, such as gensim's save() writes. Pickles can run code, so they are never "
        "opened; write the vectors with save_word2vec_format() instead"
    ),
    FASTTEXT: "a fastText .bin model",
    rb"\x93NUMPY": "a NumPy .npy array, which holds no words",
    rb"\x89HDF": "an HDF5 file",
    rb"PK\x03\x04.{26}(\[Content_Types]|_rels/|docProps/|xl/|word/|mimetype)|\xd0\xcf\x11\xe0": (
        "a workbook or an office document; save it as CSV UTF-8 or as plain text"
    ),
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive; unpack it first",
    ARROW: "a Parquet or Arrow table",
    rb"%PDF-\d": "a PDF document; save it as plain text",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image",
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the file itself",
}
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](?:1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda stream: _open_zstd(stream),
}
_DAMAGE = (OSError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, RuntimeError)
# Text packs some five times, and any file may unpack to the second figure.
_MOST_GROWTH, _ALWAYS_ALLOWED = 200, 1 << 28

_Members = Iterator[tuple[str, Callable[[], Any]]]  # Each one's name, and a way to open it.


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

    @property
    def errors(self) -> str:
        return "backslashreplace" if self.lenient else "strict"

    def refusal(self, place: str) -> JaxembError:
        """The error for bytes at `place` that are not valid in this encoding."""
        if not self.flag:
            return JaxembError(f"{place} is not valid {self.encoding}. Save the file as UTF-8.")
        return JaxembError(
            f"{place} is not valid {self.encoding}. Give the file's {self.flag} (such as gb18030 "
            "or cp1252), or pass --lenient to keep such bytes as escapes."
        )


class Entry(NamedTuple):
    """A file or an archive's member. `path` is the file on disk that has it."""

    name: str
    suffix: str
    stream: io.BufferedReader
    path: Path

    def head(self, size: int = 512) -> bytes:
        return self.stream.peek(size)[:size]

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[Path]:
        """The user's own file, or a copy if that is packed or a pipe."""
        if isinstance(self.stream.raw, io.FileIO) and self.path.is_file():
            yield self.path
            return
        with tempfile.TemporaryDirectory() as folder:
            with reporting_write_errors(copy := Path(folder, "copy")), copy.open("wb") as file:
                shutil.copyfileobj(self.stream, file)
            yield copy


class Allowance:
    """Counts what a file unpacks to. A pipe has no size to compare that with."""

    def __init__(self, path: Path) -> None:
        size = path.stat().st_size if path != STDIN and path.is_file() else sys.maxsize
        self._path, self._left = path, max(_ALWAYS_ALLOWED, _MOST_GROWTH * size)

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise JaxembError(
                f"{self._path} unpacks to over {_MOST_GROWTH} times its size, which is the limit "
                f"past {_ALWAYS_ALLOWED >> 20} MiB. If you trust it, unpack it first."
            )


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file, or standard input, and decompresses it if its first bytes call for that."""
    with contextlib.ExitStack() as stack:
        with _reporting_damage(name := display_name(path)):
            stream: Any = sys.stdin.buffer
            if path != STDIN:
                stream = stack.enter_context(path.open("rb", BLOCK_SIZE))
            stream = _decompressed(stream, name, Allowance(path))
        yield stream


def entries(path: Path) -> Generator[Entry]:
    """The file, or else the members of a zip or tar archive: all, or those that `path` names."""
    file = archive_of(path) or path
    pattern, is_found = path.relative_to(file).as_posix(), False
    with open_bytes(file) as stream:
        whole = Entry(display_name(file), suffix_of(file.name), stream, file)
        if not (members := _members(whole)) and file == path:
            yield whole
            return
        allowance = Allowance(file)
        for member, open_member in members or ():
            is_matched = pattern == "." or fnmatch.fnmatchcase(f"{member}/", f"{pattern}/*")
            is_text = not (_ABOUT.search(member) or any(map(is_clutter, Path(member).parts)))
            if pattern == member or (is_matched and is_text):
                with _reporting_damage(name := f"{whole.name}/{member}"):
                    inner = io.BufferedReader(_Unpacking(open_member(), name), BLOCK_SIZE)
                is_found = True
                yield Entry(name, suffix_of(member), _decompressed(inner, name, allowance), file)
    if not is_found:
        what = "no files to read" if file == path else f"no member {excerpt(pattern)}"
        raise JaxembError(f"{whole.name} holds {what}.")


@contextlib.contextmanager
def only_entry(path: Path) -> Iterator[Entry]:
    """For a reader of one file. Of an archive with several members, `path` must name one."""
    if os.path.isfile(archive_of(path) or path):  # noqa: PTH113
        names = [entry.name for entry in itertools.islice(entries(path), 9)]
        if names[1:]:
            raise JaxembError(f"{path} holds several files. Give one, such as: {', '.join(names)}.")
    with contextlib.closing(entries(path)) as found:
        yield next(found)


def decode_blocks(entry: Entry, decoding: Decoding) -> Iterator[str]:
    """Yields its text in blocks of bounded size, with every line end as `\\n`."""
    if foreign := identify(head := entry.head()):
        raise JaxembError(f"{entry.name} is {foreign}.")
    if mark := next(filter(head.startswith, MARKS), None):
        decoding = replace(decoding, encoding=MARKS[mark])
    codec = codecs.getincrementaldecoder(decoding.encoding)(decoding.errors)
    decoder, line = io.IncrementalNewlineDecoder(codec, translate=decoding.any_line_end), 1
    for data in itertools.chain(iter(lambda: entry.stream.read(BLOCK_SIZE), b""), [b""]):
        try:
            block = decoder.decode(data, final=not data)
        except UnicodeError as error:
            line += data.count(b"\n", 0, getattr(error, "start", 0))
            raise decoding.refusal(f"{entry.name}, line {line}") from None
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


def read_blocks(path: Path, decoding: Decoding) -> Iterator[str]:
    with only_entry(path) as entry:
        yield from decode_blocks(entry, decoding)


def read_lines(path: Path, decoding: Decoding) -> Iterator[str]:
    return split_lines(read_blocks(path, decoding))


def read_json(path: Path) -> Any:
    with open_bytes(path) as stream:
        data = stream.read()
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        what = identify(data[:512]) or f"not valid JSON ({error}). Copy or download it again"
        raise JaxembError(f"{path} is {what}.") from None


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(record := read_json(path), dict):
        raise JaxembError(f"{path} is not a JSON object.")
    return record


def identify(head: bytes) -> str | None:
    """Words that complete "this file is ...", if `head` starts a known foreign format."""
    found = (what for start, what in _FOREIGN_FORMATS.items() if re.match(start, head, re.DOTALL))
    return next(found, None)


def is_npz(head: bytes) -> bool:
    # A zip file's first member has its name at byte 30, and the name's length at byte 26.
    name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return head.startswith(b"PK\x03\x04") and name.endswith(b".npy")


@contextlib.contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise JaxembError(f"{name} is a cut-off archive. Download or copy it again.") from None
    except _DAMAGE as error:
        # gzip and bz2 report damage as an OSError that has no error number.
        if reason := getattr(error, "strerror", None):
            raise JaxembError(f"Cannot read {name}: {reason}.") from None
        raise JaxembError(f"{name} is a damaged archive ({gist(error)}). Copy it again.") from None


class _Unpacking(io.RawIOBase):
    """A stream whose damage is reported under `name`, whoever reads it."""

    def __init__(self, packed: Any, name: str, allowance: Allowance | None = None) -> None:
        self._packed, self._name, self._allowance = packed, name, allowance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _reporting_damage(self._name):
            data = self._packed.read(len(buffer))
        if self._allowance:
            self._allowance.spend(len(data))
        buffer[: len(data)] = data
        return len(data)


def _decompressed(stream: Any, name: str, allowance: Allowance) -> io.BufferedReader:
    for magic, decompress in _DECOMPRESSORS.items():
        if re.match(magic, stream.peek(16)):
            return io.BufferedReader(_Unpacking(decompress(stream), name, allowance), BLOCK_SIZE)
    return stream


def _open_zstd(stream: Any) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(pa.PythonFile(stream, "r"), "zstd")


def _members(whole: Entry) -> _Members | None:
    """The regular files in it, or None if it is no archive."""
    if (head := whole.head()).startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return None if identify(head) or is_npz(head) else _zip_members(whole)
    return _tar_members(whole) if re.match(rb"ustar[\x00 ]", head[257:]) else None


def _zip_members(whole: Entry) -> _Members:
    with whole.on_disk() as path, _reporting_damage(whole.name), zipfile.ZipFile(path) as archive:
        Allowance(whole.path).spend(sum(member.file_size for member in archive.infolist()))
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            if member.filename and not member.is_dir():
                yield member.filename, functools.partial(archive.open, member)


def _tar_members(whole: Entry) -> _Members:
    allowance = Allowance(whole.path)
    with _reporting_damage(whole.name), tarfile.open(fileobj=whole.stream, mode="r|") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            allowance.spend(member.size)
            yield member.name.removeprefix("./"), functools.partial(archive.extractfile, member)
        while whole.stream.read(BLOCK_SIZE):  # A compressor's checksum comes last.
            pass
