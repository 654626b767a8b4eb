"""Finds the files or the texts that a CORPUS names."""

import glob
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxemb.data import passages, tfds
from jaxemb.data.passages import Layout, Passage, Seams, with_seams
from jaxemb.data.prepared import PreparedCorpus
from jaxemb.errors import JaxembError, check_not_table, excerpt, plural
from jaxemb.io import buckets, gcs, paths
from jaxemb.io.fields import Fields
from jaxemb.io.paths import STDIN, Name, PathLike, local_path
from jaxemb.io.reading import Decoding

CorpusLike = PathLike | Iterable[PathLike] | Iterable[str | Sequence[str]]

_PATH_MARK = re.compile(r"\S[/\\]|^[/\\]|^(tfds|gs|hf):|^\S+\.[a-z][a-z0-9]{1,6}$")
_OF_DATA = re.compile(
    r"\w\.(txt|[ct]sv|jsonl?|ndjson|parquet|arrow|xml|gz|bz2|xz|zst|zip|tar|tgz|7z|rar)$", re.I
)
_OF_TEXT = re.compile(r"https?://|www\.|[<>]")
_MOST_WORDS_IN_A_PATH = 6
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
    prepared: PreparedCorpus | None = None  # If that is all of it.
    remote: Mapping[Path, gcs.Object] = field(default_factory=dict)  # `files` yet to be copied.


def open_source(
    corpus: CorpusLike,
    decoding: Decoding,
    *,
    text_field: Fields | None = None,
    token_separator: str | None = None,
    data_dir: str | None = None,
    split: str = tfds.TRAINING,
    skip: Path | None = None,
    held_out: Sequence[Path] = (),
    seams: Seams = Seams.BLANK_LINE,
    as_documents: bool = False,
) -> Source:
    """Finds every input before any is read. Folders are searched without entering `skip`.

    Files that are `held_out` are left out. `split` is that of a TFDS data set that names none.
    """
    items, are_names = peek(corpus)
    layout = Layout.of(decoding, text_field, seams, token_separator, as_documents)
    if not are_names:
        given = passages.iterable_passages(items, layout)
        return Source("the given texts", layout.checked(given, "The corpus"))

    names = list(map(os.fspath, items))
    sets = [tfds.find(name, data_dir, split) for name in names if tfds.is_name(name)]
    folders = {name: PreparedCorpus.at(name) for name in names if not tfds.is_name(name)}
    ready, remote = list(filter(None, folders.values())), dict[Path, gcs.Object]()
    plain = (name for name in names if name in folders and not folders[name])
    files = [file for name in plain for file in _expand(name, skip, remote)]
    files = _without(_distinct(files), held_out) if files else []

    def read(file: Path) -> Iterator[Passage]:
        """One remote file at a time, so that all may be larger than the disk."""
        if file in remote:
            buckets.download(remote[file], file)
        yield from passages.file_passages(file, layout, len(files) > 1)
        buckets.release(file)

    text = itertools.chain(
        itertools.chain.from_iterable(map(read, files)),
        *(with_seams(one.passages(), seams) for one in ready),
        *(one.passages(layout.text_field or "text", seams) for one in sets),
    )
    name = _shown(names[0]) + (f" and {len(names) - 1} more" if names[1:] else "")
    others = [[one.summary.digest] for one in ready] + [one.stamp for one in sets]
    stamp = None if (of_files := _stamp(files, remote)) is None else of_files + others
    prepared = ready[0] if len(names) == len(ready) == 1 else None
    return Source(name, layout.checked(text, name), stamp, files, prepared, remote)


def peek(corpus: CorpusLike) -> tuple[Iterator[Any], bool]:
    """Its items, and whether they name inputs."""
    if isinstance(corpus, str | os.PathLike):
        corpus = [Name(os.fspath(corpus))]
    if not isinstance(corpus, Iterable) or isinstance(corpus, bytes | Mapping):
        raise JaxembError(
            "A corpus is a path, or an iterable of paths, strings, token lists or records, "
            f"not {type(corpus).__name__}."
        )
    check_not_table(corpus, "A corpus")
    items: Iterator[Any] = iter(corpus)
    head = []
    for item in itertools.islice(items, _PATH_SAMPLE):
        head.append(item)
        if not (isinstance(corpus, list | tuple) or are_paths([item])):
            break  # No more of a generator is taken than it needs to tell.
    return itertools.chain(head, items), are_paths(head)


def are_paths(items: list[Any]) -> bool:
    """Strings name files if one of them is a file, or if each has the form of a path.

    Among short strings, one name of a data file is enough too.
    """
    sample = items[:_PATH_SAMPLE]
    if any(isinstance(item, os.PathLike) for item in sample):
        return True
    if not sample or not all(isinstance(item, str) and "\n" not in item for item in sample):
        return False
    if any(map(os.path.isfile, sample)) or all(map(_has_the_form_of_a_path, sample)):
        return True
    return all(map(_is_short, sample)) and any(" " not in x and _OF_DATA.search(x) for x in sample)


def files_named(name: str) -> list[Path]:
    """Those of a file's name, a folder's or a glob."""
    return _expand(name, None, {})


def _shown(name: str) -> str:
    is_local = not (buckets.is_remote(name) or tfds.is_name(name))
    return paths.display_name(local_path(name)) if is_local else name


def _is_short(item: str) -> bool:
    return len(item.split()) <= _MOST_WORDS_IN_A_PATH and not _OF_TEXT.search(item)


def _has_the_form_of_a_path(item: str) -> bool:
    has_mark = _OF_DATA.search(item) or (_is_short(item) and _PATH_MARK.search(item))
    return bool(has_mark) or os.path.lexists(item)


def _expand(given: str, skip: Path | None, remote: dict[Path, gcs.Object]) -> list[Path]:
    """A remote file gives the place for its copy, and is added to `remote`."""
    if buckets.is_remote(given):
        remote |= (found := {buckets.place_for(file.url): file for file in buckets.matches(given)})
        return list(found)
    name = str(pattern := local_path(given))
    # Unlike Path's methods, these do not raise when a long text is given in place of a name.
    if os.path.isdir(name):  # noqa: PTH112
        # In BEIR's layout, the queries and their judgements are no part of the corpus.
        of_beir = (pattern / "qrels").is_dir() and paths.plain_or_compressed(
            pattern / "corpus.jsonl"
        )
        matches = [of_beir or pattern]
    elif pattern == STDIN or os.path.exists(name) or paths.archive_of(pattern):  # noqa: PTH110
        return [pattern]
    else:
        matches = sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207
    if not matches:
        advice = " To give text in Python, end each string with a line end." * (" " in name)
        shown = name if len(name) < 300 else excerpt(name)
        raise JaxembError(f"No such file or folder: {shown}.{advice}")
    outside_runs = (match for match in matches if not any(map(_is_run, match.parents)))
    files = dict.fromkeys(file for match in outside_runs for file in _files_under(match))
    kept = [file for file in files if not (skip and file.resolve().is_relative_to(skip.resolve()))]
    if not kept:
        more = " Runs and prepared folders within it are passed over." * any(map(_is_run, matches))
        raise JaxembError(f"{pattern} holds no files to read.{more}")
    return kept


def _distinct(files: list[Path]) -> list[Path]:
    """Two names, or a link in a folder, may lead to one file."""
    firsts: dict[Path, Path] = {}
    for file in files:
        firsts.setdefault(Path(os.path.realpath(file)), file)
    if repeats := len(files) - len(firsts):
        log.warning(
            "Skipped %s: a file that is reached more than once is read once.",
            plural(repeats, "repeat"),
        )
    return list(firsts.values())


def _without(files: list[Path], held_out: Sequence[Path]) -> list[Path]:
    """A folder or a glob of training text often takes in the held-out file too."""
    others = {file.resolve() for file in held_out}
    kept = [file for file in files if not others or file.resolve() not in others]
    if not kept:
        log.warning("The held-out text is the training text, so its loss cannot show overfitting.")
    elif len(kept) < len(files):
        log.warning(
            "Left out of training as held-out text: %s.", plural(len(files) - len(kept), "file")
        )
    return kept or files


def _is_run(folder: Path) -> bool:
    return paths.is_output(lambda name: (folder / name).exists())


def _files_under(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    # An earlier run that lies beside the text is not text, and a link may lead back up.
    elif not _is_run(path) and (real := path.resolve()) not in above:
        for child in sorted(path.iterdir()):
            beside = (other.name for other in path.rglob("*"))
            if not (paths.is_clutter(child.name) or paths.is_card(child.name, beside)):
                yield from _files_under(child, (*above, real))


def _stamp(files: list[Path], remote: Mapping[Path, gcs.Object]) -> list[list[Any]] | None:
    if not all(file in remote or (file != STDIN and file.is_file()) for file in files):
        return None

    def stamp(file: Path) -> list[Any]:
        if found := remote.get(file):  # The same on a new host.
            return [found.url, found.size, found.mtime * 10**9]
        stat = file.stat()
        return [str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]

    return list(map(stamp, files))
