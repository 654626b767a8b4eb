"""What users' names for files mean on this machine, and where a model's files may lie."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from jaxemb.errors import JaxembError

PathLike = str | os.PathLike[str]

STDIN = Path("-")
JSON_LINES = {".jsonl", ".ndjson"}
TABLES = {".csv", ".tsv", ".tab"}
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
PREPARED = "prepared.json"
INDEX = "jaxemb-index.json"

_CLUTTER = {"__MACOSX", "Thumbs.db", "_SUCCESS", "_metadata", "_common_metadata"}
_CLUTTER |= {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


@dataclass(frozen=True)
class Name:
    """A command's argument that names an input. Path would spoil a URL, and str could be text."""

    text: str

    def __fspath__(self) -> str:
        return self.text


def local_path(path: PathLike) -> Path:
    """`path` with `~` expanded. A URL is refused, lest `gs://a` become a folder named `gs:`."""
    if not os.fspath(path):  # Path("") would be the current folder.
        raise JaxembError("A path is empty. If it comes from a variable, check that it is set.")
    if re.match(r"[a-z][a-z0-9]+://", os.fspath(path)):
        raise JaxembError(f"{path} is a URL. Give a path on this machine.")
    try:
        return Path(path).expanduser()
    except RuntimeError:  # A name such as ~draft.txt, where the rest is no user.
        return Path(path)


def display_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def archive_of(path: Path) -> Path | None:
    """In `glove.zip/glove.50d.txt`, the file that has the member."""
    return next(filter(os.path.isfile, path.parents), None)


def visible_files(folder: Path, *patterns: str) -> list[Path]:
    """Those that match, in order, without hidden ones such as macOS leaves beside each copy."""
    found = {file for pattern in patterns for file in folder.glob(pattern)}
    return sorted(file for file in found if file.is_file() and not file.name.startswith("."))


def plain_or_compressed(path: Path) -> Path | None:
    named = (path.with_name(path.name + suffix) for suffix in ("", *COMPRESSED_SUFFIXES))
    return next(filter(Path.exists, named), None)


def suffix_of(name: str) -> str:
    """The one that tells a file's format, before any of a compressor."""
    stem, suffix = os.path.splitext(name.lower())  # noqa: PTH122
    return suffix_of(stem) if suffix in (*COMPRESSED_SUFFIXES, ".zst", ".zstd") else suffix


def is_clutter(name: str) -> bool:
    """What lies beside the data in a folder, a bucket or an archive, and is read only if named."""
    return (name.startswith(".") and name != "..") or name in _CLUTTER


def is_card(name: str, beside: Iterable[str]) -> bool:
    """Beside files of records, a README describes the data set. Beside text, it may be text."""
    records = {".parquet", ".arrow", *JSON_LINES}
    return name == "README.md" and any(suffix_of(other) in records for other in beside)


def is_output(has: Callable[[str], bool]) -> bool:
    """Whether a folder that `has` these entries is a run, a prepared corpus or an index."""
    return has(INDEX) or (has("tokenizer") and (has("run.json") or has(PREPARED)))


def cache() -> Path:
    return local_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").absolute() / "jaxemb"


def check_inside(folder: Path, entries: Iterable[Path]) -> None:
    """Refuses those of a model's entries that lead out of its folder, or to a pipe or a device."""
    home = Path(os.path.realpath(folder))
    for entry in entries:
        target = Path(os.path.realpath(entry))  # Path.resolve raises on a loop of links.
        # Hugging Face's cache keeps the content of every file in a folder of blobs.
        is_cached = any(parent.name == "blobs" for parent in target.parents[:2])
        if not (target.is_relative_to(home) or is_cached):
            raise JaxembError(
                f"{entry} is a link to {target}, outside its folder, and is not followed. "
                "If you trust it, put a copy in its place, as `cp -rL` does."
            )
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise JaxembError(f"{entry} is a device or a pipe, and not a file.")
