"""Opens a user's file as a stream of bytes: decompressed, and an archive a member at a time."""

import bz2
import contextlib
import fnmatch
import functools
import gzip
import io
import itertools
import lzma
import os
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from jaxemb.errors import JaxembError, excerpt, gist
from jaxemb.io.paths import is_clutter, suffix_of
from jaxemb.io.writing import reporting_write_errors

STDIN = Path("-")
BLOCK_SIZE = 1 << 20

# Text packs some five times, and any file may unpack to the second figure.
_MOST_GROWTH, _ALWAYS_ALLOWED = 200, 1 << 28
_ABOUT = re.compile(r"(^|/)(README|LICEN[CS]E)(\.md|\.txt)?$")
_DAMAGE = (OSError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, RuntimeError)


def _zstd(stream: Any) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(pa.PythonFile(stream, "r"), "zstd")


_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](?:1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd,
}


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


def display_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def archive_of(path: Path) -> Path | None:
    """In `glove.zip/glove.50d.txt`, the file that has the member."""
    return next(filter(os.path.isfile, path.parents), None)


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
    def __init__(self, packed: Any, name: str, spend: Callable[[int], object]) -> None:
        self._packed, self._name, self._spend = packed, name, spend

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _reporting_damage(self._name):
            data = self._packed.read(len(buffer))
        self._spend(len(data))
        buffer[: len(data)] = data
        return len(data)


def _decompressed(stream: Any, name: str, allowance: Allowance) -> io.BufferedReader:
    for magic, decompress in _DECOMPRESSORS.items():
        if re.match(magic, stream.peek(16)):
            unpacking = _Unpacking(decompress(stream), name, allowance.spend)
            return io.BufferedReader(unpacking, BLOCK_SIZE)
    return stream


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file, or standard input, and decompresses it if its first bytes call for that."""
    with contextlib.ExitStack() as stack:
        with _reporting_damage(name := display_name(path)):
            stream: Any = sys.stdin.buffer
            if path != STDIN:
                stream = stack.enter_context(io.BufferedReader(io.FileIO(path), BLOCK_SIZE))
            stream = _decompressed(stream, name, Allowance(path))
        yield stream


def entries(path: Path) -> Generator[Entry]:
    """The file, or else the members of a zip or tar archive: all, or those that `path` names."""
    file = archive_of(path) or path
    pattern, found = path.relative_to(file).as_posix(), 0
    with open_bytes(file) as stream:
        whole, allowance = (
            Entry(display_name(file), suffix_of(file.name), stream, file),
            Allowance(file),
        )
        if not (members := _members(whole)) and file == path:
            yield whole
            return
        for member, opened in members or ():
            is_matched = pattern == "." or fnmatch.fnmatchcase(f"{member}/", f"{pattern}/*")
            is_aside = _ABOUT.search(member) or any(map(is_clutter, PurePath(member).parts))
            if pattern == member or (is_matched and not is_aside):
                with _reporting_damage(name := f"{whole.name}/{member}"):
                    inner = io.BufferedReader(_Unpacking(opened(), name, int), BLOCK_SIZE)
                found += 1
                yield Entry(name, suffix_of(member), _decompressed(inner, name, allowance), file)
    if not found:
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


def _members(whole: Entry) -> Iterator[tuple[str, Callable[[], Any]]] | None:
    """Each regular file's name and a way to open it. None if this is no archive."""
    if (head := whole.head()).startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return None if identify(head) or is_npz(head) else _in_zip(whole)
    return _in_tar(whole) if re.match(rb"ustar[\x00 ]", head[257:]) else None


def _in_zip(whole: Entry) -> Iterator[tuple[str, Callable[[], Any]]]:
    with whole.on_disk() as path, _reporting_damage(whole.name), zipfile.ZipFile(path) as archive:
        Allowance(whole.path).spend(sum(member.file_size for member in archive.infolist()))
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            if member.filename and not member.is_dir():
                yield member.filename, functools.partial(archive.open, member)


def _in_tar(whole: Entry) -> Iterator[tuple[str, Callable[[], Any]]]:
    allowance = Allowance(whole.path)
    with _reporting_damage(whole.name), tarfile.open(fileobj=whole.stream, mode="r|") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            allowance.spend(member.size)
            yield member.name.removeprefix("./"), functools.partial(archive.extractfile, member)
        while whole.stream.read(BLOCK_SIZE):  # A compressor's checksum comes last.
            pass


FASTTEXT_MAGIC = b"\xba\x16\x4f\x2f"
# Early files have no magic number. They open with six small int32 settings, then the loss and the
# model, each a number from 1 to 3.
FASTTEXT = FASTTEXT_MAGIC + rb"|(?:...\x00){6}(?:[\x01-\x03]\x00\x00\x00){2}"
ARROW = rb"PAR1\x15|ARROW1\x00|\xff\xff\xff\xff...\x00"

_SIGNATURES = {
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


def identify(head: bytes) -> str | None:
    """Words that complete "this file is ...", if `head` starts a known foreign format."""
    for signature, description in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return description
    return None


def is_npz(head: bytes) -> bool:
    # A zip file's first member has its name at byte 30, and the name's length at byte 26.
    name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return head.startswith(b"PK\x03\x04") and name.endswith(b".npy")
