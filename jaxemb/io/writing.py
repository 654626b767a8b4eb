"""Outputs appear whole or not at all: each is written under a temporary name, then renamed."""

import bz2
import contextlib
import errno
import functools
import gzip
import io
import json
import lzma
import os
import shutil
import signal
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from jaxemb.errors import JaxembError
from jaxemb.io.paths import check_inside

PARTIAL_SUFFIX = ".partial"


class _ForwardGzip(gzip.GzipFile):
    """gzip claims that it can seek, and then fails when a writer such as zipfile goes back."""

    def seek(self, offset: int, whence: int = 0) -> int:
        raise io.UnsupportedOperation("seek")


_COMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    # No name or time in the header, so that equal content gives equal bytes.
    ".gz": lambda file: _ForwardGzip("", "wb", 6, file, mtime=0),
    ".bz2": functools.partial(bz2.open, mode="wb"),
    ".xz": functools.partial(lzma.open, mode="wb"),
}


@contextlib.contextmanager
def atomic_file(path: Path, *, overwrite: bool = False, raw: bool = False) -> Iterator[IO[bytes]]:
    """Opens a file that becomes `path` on success. Unless `raw`, .gz, .bz2 or .xz compresses."""
    check_free(path, overwrite=overwrite)
    partial = _partial_name(path)
    with reporting_write_errors(path), _tidy_on_termination():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                suffix = "" if raw else path.suffix
                with _COMPRESSORS.get(suffix, contextlib.nullcontext)(file) as stream:
                    yield stream
                file.flush()
                os.fsync(file.fileno())
            check_free(path, overwrite=overwrite)  # Another command may have finished first.
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(path: Path, mark: str, *, overwrite: bool = False) -> Iterator[Path]:
    """Yields a folder whose files move into `path` on success. Other files there are kept.

    The file `mark`, without which nothing loads, is absent while old and new ones are mixed.
    """
    if path.exists() and not path.is_dir():
        raise JaxembError(f"{path} is a file. Give the name of a folder.")
    existed = path.exists()
    # Staging inside a folder that exists keeps the renames on its file system.
    partial = _partial_name(path / "files" if existed else path)
    with reporting_write_errors(path), _tidy_on_termination():
        try:
            partial.mkdir(parents=True)
            yield partial
            if not existed:
                partial.rename(path)
                return
            files = sorted(filter(Path.is_file, partial.rglob("*")), key=(partial / mark).__eq__)
            moves = {file: path / file.relative_to(partial) for file in files}
            for target in moves.values():
                check_free(target, overwrite=overwrite)
            check_inside(path, {target.parent for target in moves.values()})
            (path / mark).unlink(missing_ok=True)
            for file, target in moves.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def write_json(path: Path, value: Any, *, indent: int | None = 2) -> None:
    """Replaces one of our own JSON files."""
    text = json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n"
    with atomic_file(path, overwrite=True) as file:
        # A file name that is not UTF-8 holds surrogates, and JSON has an escape for those.
        file.write(text.encode(errors="backslashreplace"))


@contextlib.contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    """Turns a full disk, a read-only folder and the like into a message that names `path`."""
    try:
        yield
    except OSError as error:
        raise JaxembError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Fix that or choose another place, then run the command again."
        ) from None


def check_free(path: Path, *, overwrite: bool) -> None:
    """Raises unless a file may be written at `path`."""
    if path == Path("-"):
        raise JaxembError("Outputs cannot go to standard output. Give the name of a file.")
    if path.is_dir():
        raise JaxembError(f"{path} is a folder. Give the name of a file.")
    if path.exists() and not path.is_file():
        raise JaxembError(f"{path} is a device or a pipe. Give the name of a regular file.")
    if path.exists() and not overwrite:
        raise JaxembError(f"{path} exists. Pass --overwrite to replace it.")


def check_room(folder: Path, size: int) -> None:
    """Raises OSError if the disk, or the user's quota on it, cannot take `size` more bytes."""
    if not hasattr(os, "posix_fallocate"):
        return
    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            os.posix_fallocate(probe.fileno(), 0, size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # Else it cannot tell.
                raise


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


class _Terminated(BaseException):
    pass


@contextlib.contextmanager
def _tidy_on_termination() -> Iterator[None]:
    """Lets `finally` run before SIGTERM ends the process, unless the program handles that."""

    def stop(number: int, frame: object) -> None:
        raise _Terminated

    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
