"""Files on a bucket or the Hub, by way of copies on this machine, which can be mapped.

A copy has its object's time of change, by which it is known to be current.
"""

import contextlib
import fnmatch
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from jaxemb.errors import JaxembError
from jaxemb.io import gcs, hub
from jaxemb.io.gcs import Object
from jaxemb.io.paths import PathLike, cache, is_card, is_clutter, is_output, local_path
from jaxemb.io.writing import atomic_file

_SMALL = 1 << 20  # Such a file may change twice in a second, and is simply copied each time.
_MOST_BYTES = 10**10

_in_use: set[Path] = set()  # The copies that this process may still read.


def is_url(name: PathLike) -> bool:
    """Whether it is on a bucket."""
    return os.fspath(name).startswith(gcs.PREFIX)


def is_remote(name: PathLike) -> bool:
    return os.fspath(name).startswith((gcs.PREFIX, hub.DATA_PREFIX))


def readable_path(name: PathLike) -> Path:
    """A file or a folder on this machine, which for a URL is a copy."""
    if not is_remote(name):
        return local_path(name)
    copies = {download(file, place_for(file.url)) for file in matches(os.fspath(name))}
    place = place_for(os.fspath(name))
    for stale in {file for file in place.rglob("[!.]*") if file.is_file()} - copies:
        stale.unlink()
    return place


def matches(url: str) -> list[Object]:
    """The files that a file's name, a folder's or a glob stands for."""
    name = gcs.checked(url) if is_url(url) else url.rstrip("/")
    listing, pattern = gcs.listing if is_url(url) else hub.listing, name.split("/")

    def walk(prefix: str) -> Iterator[Object]:
        """Only folders that may hold a match are listed."""
        files, folders = listing(prefix)
        entries = dict.fromkeys(folders) | {file.url: file for file in files}
        if prefix.endswith("/") and is_output(lambda name: prefix + name in entries):
            return
        for entry in sorted(entries):
            if is_clutter((parts := entry.split("/"))[-1]) and parts[-1] not in pattern:
                continue
            if _fits(parts, pattern, is_folder=not (file := entries[entry])):
                yield from [file] if file else walk(f"{entry}/")

    fixed = re.split(r"[*?\[]", name)[0]
    is_root = fixed.count("/") <= (2 if is_url(url) else 4)
    if not (found := list(walk(fixed + "/" * is_root))):
        raise JaxembError(f"No such file or folder: {url}.")
    return [file for file in found if not is_card(file.name, (other.name for other in found))]


def place_for(url: str, purpose: str = "copies") -> Path:
    parts = url.removeprefix(gcs.PREFIX).split("/")
    if ".." in parts:
        raise JaxembError(f"{url} has .. in its name, and is not copied.")
    return cache().joinpath(purpose, *filter(None, parts))


def download(file: Object, local: Path) -> Path:
    _in_use.add(local)
    if not _is_current(local, file):
        if file.size >= _SMALL:
            _make_room(file.size)
        if is_url(file.url):
            with atomic_file(local, overwrite=True, raw=True) as copy:
                copy.writelines(gcs.blocks_of(file))
        else:
            hub.download(file.url, local)
    os.utime(local, (time.time(), file.mtime))
    return local


def release(local: Path) -> None:
    """Lets a copy that has been read make room for the next."""
    _in_use.discard(local)


def upload(local: Path, url: str) -> None:
    """Unless it is there already. Afterwards `local` counts as a current copy."""
    is_large = local.stat().st_size >= _SMALL
    if not (is_large and (old := gcs.find(url)) and _is_current(local, old)):
        gcs.upload(local, url)
        if is_large and (new := gcs.find(url)):
            os.utime(local, (new.mtime, new.mtime))


def _is_current(local: Path, file: Object) -> bool:
    if not local.is_file() or file.size < _SMALL:
        return False
    return (local.stat().st_size, local.stat().st_mtime) == (file.size, file.mtime)


def _make_room(size: int) -> None:
    """Drops the copies that were used longest ago, but none that this process has asked for."""
    ended = (result.parent for result in (cache() / "runs").rglob("result.json"))
    files = {file for folder in (cache() / "copies", *ended) for file in folder.rglob("[!.]*")}
    with contextlib.suppress(FileNotFoundError):  # Another process is making room too.
        stats = {file: file.stat() for file in files if file.is_file()}
        excess = size + sum(stat.st_size for stat in stats.values()) - _MOST_BYTES
        for file in sorted(stats.keys() - _in_use, key=lambda file: stats[file].st_atime):
            if excess > 0 and stats[file].st_size >= _SMALL:
                file.unlink()
                excess -= stats[file].st_size


def _fits(parts: list[str], pattern: list[str], *, is_folder: bool = False) -> bool:
    """Whether the name, or a folder above it, fits the pattern. For a folder, a name below may."""
    if not pattern or not parts:
        return is_folder or not pattern
    if pattern[0] == "**":
        return is_folder or _fits(parts, pattern[1:]) or _fits(parts[1:], pattern)
    is_alike = fnmatch.fnmatchcase(parts[0], pattern[0])
    return is_alike and _fits(parts[1:], pattern[1:], is_folder=is_folder)
