"""Turns each form of CORPUS into one stream of passages."""

import glob
import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from jaxemb.errors import JaxembError, excerpt
from jaxemb.files.reading import (
    BLOCK_SIZE,
    STDIN,
    Decoding,
    PathLike,
    display_name,
    read_blocks,
    split_lines,
)
from jaxemb.files.writing import local_path

CorpusLike = PathLike | Iterable[PathLike] | Iterable[str | Sequence[str]]
# Text that ends between tokens, with `\n` after each line; or one line's ready-made tokens.
Passage = str | list[str]

_JSON_RECORD = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')
_JSON_DOCUMENT = re.compile(r'\s*(\[\s*[\[{"]|\{[ \t]*\n)')
_FILE_NAME = re.compile(r"\S+\.(txt|text|jsonl?|gz|bz2|xz)|\S*/\S*\*\S*")
_PATH_SAMPLE = 1000
_LAST_SPACE = regex.compile(r"\s", regex.REVERSE)
_LAST_PUNCTUATION = regex.compile(r"[\p{P}--['’.,．_/]]", regex.REVERSE | regex.VERSION1)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A corpus that has been found but not read. `passages` can be consumed once.

    `stamp` changes when the files do. It is None where only reading can tell, as for a pipe.
    """

    name: str
    passages: Iterator[Passage]
    stamp: list[list[Any]] | None = None


def open_source(
    corpus: CorpusLike, decoding: Decoding, *, text_field: str = "text", skip: Path | None = None
) -> Source:
    """Finds every input before any is read. Folders are searched without entering `skip`."""
    if isinstance(corpus, str | os.PathLike):
        corpus = [local_path(corpus)]
    if not isinstance(corpus, Iterable) or isinstance(corpus, bytes | Mapping):
        raise JaxembError(
            "A corpus is a path, a list of paths, or an iterable of strings or token lists, "
            f"not {type(corpus).__name__}."
        )
    items: Iterator[Any] = iter(corpus)
    # Path.glob() gives a generator, so its first item has to show what it holds.
    head_is_all = isinstance(corpus, list | tuple)
    head = list(itertools.islice(items, None if head_is_all else 1))
    if not _are_paths(head, whole=head_is_all):
        return Source("the given texts", _iterable_passages(itertools.chain(head, items)))

    patterns = [local_path(item) for item in itertools.chain(head, items)]
    files = [file for pattern in patterns for file in _expand(pattern, skip)]
    name = display_name(patterns[0]) + (f" and {len(patterns) - 1} more" if patterns[1:] else "")
    passages = (passage for file in files for passage in _read(file, decoding, text_field, files))
    return Source(name, passages, _stamp(files))


def _are_paths(items: list[Any], *, whole: bool) -> bool:
    """Whether items name files or are text. One mistyped name must not turn the rest into text."""
    sample = items[:_PATH_SAMPLE]
    if any(isinstance(item, os.PathLike) for item in sample):
        return True
    if not sample or not all(isinstance(item, str) and "\n" not in item for item in sample):
        return False
    if 2 * sum(map(os.path.isfile, sample)) >= len(sample):
        return True
    return whole and all(_FILE_NAME.fullmatch(item) or os.path.lexists(item) for item in sample)


def _expand(pattern: Path, skip: Path | None) -> list[Path]:
    name = str(pattern)
    if name.startswith("tfds:"):
        raise JaxembError(f"{pattern}: this version reads no TFDS data. Save the text to a file.")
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


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").exists() and (folder / "tokenizer").exists()


def _files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif not _is_run(path):  # An earlier run that lies beside the text is not text.
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and child.name not in ("__MACOSX", "Thumbs.db"):
                yield from _files_under(child)


def _stamp(files: list[Path]) -> list[list[Any]] | None:
    if not all(file != STDIN and file.is_file() for file in files):
        return None
    stats = [(file.resolve(), file.stat()) for file in files]
    return [[str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for file, stat in stats]


def _read(file: Path, decoding: Decoding, text_field: str, files: list[Path]) -> Iterator[Passage]:
    name = display_name(file)
    blocks = read_blocks(file, decoding)
    first = next(blocks, "")
    if not first:
        if len(files) > 1:
            log.warning("%s is empty and was skipped.", name)
        return
    blocks = itertools.chain([first], blocks)
    if ".json" in file.suffixes and _JSON_DOCUMENT.match(first):
        raise JaxembError(f"{name} is one JSON document. Save it as JSON Lines, a record a line.")
    if _JSON_RECORD.match(first) or {".jsonl", ".ndjson"} & set(file.suffixes):
        yield from _json_passages(split_lines(blocks), name, text_field, decoding.lenient)
    else:
        yield from _document(blocks)


def _document(blocks: Iterable[str]) -> Iterator[str]:
    """Moves the blocks' edges to between tokens, and ends the text with a blank line."""
    carry, last = "", ""
    for block in filter(None, blocks):
        text, last = carry + block, block[-1]
        # Unsegmented Chinese may run for megabytes without a space.
        edge = _LAST_SPACE.search(text)
        if len(text) - (edge.end() if edge else 0) > BLOCK_SIZE:
            edge = _LAST_PUNCTUATION.search(text)
        cut = edge.end() if edge else 0
        if len(text) - cut > BLOCK_SIZE:
            cut = len(text)
        yield text[:cut]
        carry = text[cut:]
    yield carry + ("\n" if last == "\n" else "\n\n")


def _json_passages(
    lines: Iterable[str], name: str, text_field: str, lenient: bool
) -> Iterator[Passage]:
    skipped = 0
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place = f"{name}, line {number}"
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is nested too deeply")
            raise JaxembError(f"{place} is not valid JSON: {reason}.") from None
        if not isinstance(record, dict):
            raise JaxembError(f"{place} is not a JSON object: {excerpt(line)}.")
        if lenient and record.get(text_field) is None:
            skipped += 1
            continue
        if record.get(text_field, "") is None:
            raise JaxembError(
                f"{place}: {text_field!r} is null. Pass --lenient to skip such records."
            )
        if text_field not in record:
            raise JaxembError(
                f"{place} has no field {text_field!r}. "
                f"Choose one with --text-field: {', '.join(map(excerpt, list(record)[:12]))}."
            )
        text = record[text_field]
        yield from _line_passages(text, f"{place}, field {text_field!r}")
        yield "\n" if isinstance(text, str) else []  # A blank line of the same kind.
    if skipped:
        log.warning("%s: %d records without %r were skipped.", name, skipped, text_field)


def _iterable_passages(items: Iterable[Any]) -> Iterator[Passage]:
    for number, item in enumerate(items, 1):
        yield from _line_passages(item, f"Item {number} of the corpus")


def _line_passages(value: Any, place: str) -> Iterator[Passage]:
    """Checks a string or a list of tokens that came from JSON or from Python."""
    if isinstance(value, str):
        _check_text(value, place)
        text = value.replace("\r\n", "\n").removesuffix("\n").replace("\0", " ")
        if len(text) <= BLOCK_SIZE:
            yield text + "\n"
        else:
            yield from _document(text[i : i + BLOCK_SIZE] for i in range(0, len(text), BLOCK_SIZE))
        return
    if isinstance(value, Iterable) and not isinstance(value, Mapping | bytes):
        tokens = list(value)
        if all(isinstance(token, str) for token in tokens):
            _check_text("".join(tokens), place)
            yield [str(token) for token in tokens if token]
            return
    raise JaxembError(f"{place} is {excerpt(repr(value))}, not a string or a list of strings.")


def _check_text(text: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise JaxembError(
            f"{place} holds half of a surrogate pair, {text[error.start]!r}, which is not text."
        ) from None
