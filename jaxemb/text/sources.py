"""Finds the files or the texts that a CORPUS names."""

import glob
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxemb.errors import JaxembError, check_not_table, excerpt
from jaxemb.files import buckets
from jaxemb.files.paths import RUN_MARKS, Name, is_clutter, local_path
from jaxemb.files.reading import STDIN, Decoding, PathLike, display_name
from jaxemb.text import tfds
from jaxemb.text.passages import (
    Layout,
    Passage,
    Seams,
    file_passages,
    iterable_passages,
    record_passages,
)

CorpusLike = PathLike | Iterable[PathLike] | Iterable[str | Sequence[str]]

_FILE_NAME = re.compile(r"\S+\.(txt|text|jsonl?|gz|bz2|xz)|\S*/\S*\*\S*|(tfds:|gs://)\S+")
_PATH_SAMPLE = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A corpus that has been found but not read. `passages` can be consumed once.

    `stamp` changes when the files do. It is None where only reading can tell, as for a pipe.
    """

    name: str
    passages: Iterator[Passage]
    stamp: list[list[Any]] | None = None
    files: Sequence[Path] = ()


def open_source(
    corpus: CorpusLike,
    decoding: Decoding,
    *,
    text_field: str = "text",
    data_dir: str | None = None,
    split: str = tfds.TRAINING,
    skip: Path | None = None,
    held_out: Sequence[Path] = (),
    seams: Seams = Seams.BLANK_LINE,
) -> Source:
    """Finds every input before any is read. Folders are searched without entering `skip`.

    Files that are `held_out` are left out. `split` is that of a TFDS data set that names none.
    """
    if isinstance(corpus, str | os.PathLike):
        corpus = [Name(os.fspath(corpus))]
    if not isinstance(corpus, Iterable) or isinstance(corpus, bytes | Mapping):
        raise JaxembError(
            "A corpus is a path, a list of paths, or an iterable of strings or token lists, "
            f"not {type(corpus).__name__}."
        )
    check_not_table(corpus, "A corpus")
    items: Iterator[Any] = iter(corpus)
    # Path.glob() gives a generator, so its first item has to show what it holds.
    head_is_all = isinstance(corpus, list | tuple)
    head = list(itertools.islice(items, None if head_is_all else 1))
    if not are_paths(head, whole=head_is_all):
        return Source("the given texts", iterable_passages(itertools.chain(head, items)))

    names = [os.fspath(item) for item in itertools.chain(head, items)]
    layout = Layout(decoding, text_field, seams)
    sets = [tfds.find(name, data_dir, split) for name in names if tfds.is_name(name)]
    fields = [found.text_field(text_field) for found in sets]
    files = [file for name in names if not tfds.is_name(name) for file in _expand(name, skip)]
    files = _without(_distinct(files), held_out) if files else []
    passages = itertools.chain(
        (part for file in files for part in file_passages(file, layout, len(files) > 1)),
        *(_texts(found, field, seams) for found, field in zip(sets, fields, strict=True)),
    )
    name = _shown(names[0]) + (f" and {len(names) - 1} more" if names[1:] else "")
    stamp = None if (of_files := _stamp(files)) is None else of_files + [s.stamp for s in sets]
    return Source(name, passages, stamp, files)


def _shown(name: str) -> str:
    return name if buckets.is_url(name) or tfds.is_name(name) else display_name(local_path(name))


def _texts(found: tfds.DataSet, field: str, seams: Seams) -> Iterator[Passage]:
    for number, text in enumerate(found.texts(field), 1):
        yield from record_passages(text, f"{found.name}, record {number}", seams)


def are_paths(items: list[Any], *, whole: bool) -> bool:
    """Whether items name files or are text. One mistyped name must not turn the rest into text."""
    sample = items[:_PATH_SAMPLE]
    if any(isinstance(item, os.PathLike) for item in sample):
        return True
    if not sample or not all(isinstance(item, str) and "\n" not in item for item in sample):
        return False
    # A folder counts only with its slash, since `data` and `docs` are words too.
    found = (os.path.isfile(item) or ("/" in item and os.path.isdir(item)) for item in sample)  # noqa: PTH112, PTH113
    if 2 * sum(found) >= len(sample):
        return True
    return whole and all(_FILE_NAME.fullmatch(item) or os.path.lexists(item) for item in sample)


def _expand(given: str, skip: Path | None) -> list[Path]:
    if buckets.is_url(given):
        return buckets.fetch_matches(given)
    name = str(pattern := local_path(given))
    # Unlike Path's methods, these do not raise when a long text is given in place of a name.
    if os.path.isdir(name):  # noqa: PTH112
        matches = [pattern]
    elif pattern == STDIN or os.path.exists(name):  # noqa: PTH110
        return [pattern]
    else:
        matches = sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207
    if not matches:
        raise JaxembError(f"No such file or folder: {name if len(name) < 300 else excerpt(name)}.")
    outside_runs = (match for match in matches if not any(map(_is_run, match.parents)))
    files = dict.fromkeys(file for match in outside_runs for file in _files_under(match))
    kept = [file for file in files if not (skip and file.resolve().is_relative_to(skip.resolve()))]
    if not kept:
        raise JaxembError(f"{pattern} holds no files to read.")
    return kept


def _distinct(files: list[Path]) -> list[Path]:
    """Two names, or a link in a folder, may lead to one file."""
    firsts: dict[Path, Path] = {}
    for file in files:
        firsts.setdefault(Path(os.path.realpath(file)), file)
    if repeats := len(files) - len(firsts):
        log.warning("%d file(s) are reached more than once, and are read once.", repeats)
    return list(firsts.values())


def _without(files: list[Path], held_out: Sequence[Path]) -> list[Path]:
    """A folder or a glob of training text often takes in the held-out file too."""
    others = {file.resolve() for file in held_out}
    kept = [file for file in files if not others or file.resolve() not in others]
    if not kept:
        log.warning("The held-out text is the training text, so its loss cannot show overfitting.")
    elif len(kept) < len(files):
        log.warning("Left out of training as held-out text: %d file(s).", len(files) - len(kept))
    return kept or files


def _is_run(folder: Path) -> bool:
    return all((folder / mark).exists() for mark in RUN_MARKS)


def _files_under(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    # An earlier run that lies beside the text is not text, and a link may lead back up.
    elif not _is_run(path) and (real := path.resolve()) not in above:
        for child in sorted(path.iterdir()):
            if not is_clutter(child.name):
                yield from _files_under(child, (*above, real))


def _stamp(files: list[Path]) -> list[list[Any]] | None:
    if not all(file != STDIN and file.is_file() for file in files):
        return None

    def stamp(file: Path) -> list[Any]:
        stat = file.stat()
        if url := buckets.origin_of(file):  # The same on a new host, with a new copy.
            return [url, stat.st_size, stat.st_mtime_ns]
        return [str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]

    return list(map(stamp, files))
