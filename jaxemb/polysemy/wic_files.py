"""Reads Word-in-Context pairs in the layouts of WiC, MCL-WiC and SuperGLUE."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.errors import JaxembError, check_string, excerpt
from jaxemb.evaluation.tables import Row, warn_of_titles
from jaxemb.files import json_text
from jaxemb.files.delimited import splitter
from jaxemb.files.reading import (
    COMPRESSED_SUFFIXES,
    Decoding,
    plain_or_compressed,
    read_lines,
    visible_files,
)
from jaxemb.polysemy.uses import Use

_LABELS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
_POSITIONS = re.compile(r"([0-9]{1,9})-([0-9]{1,9})")
_JSON = re.compile(r'\s*(\[\s*[{\]]|\{\s*")')
# As a spreadsheet writes it. A quotation mark that is a token has a space after it.
_QUOTED = re.compile(r'"(?! )(?:[^"]|"")*"')
_EXPECTED = "a word, its part of speech, two positions such as 2-0 and two sentences, between tabs"


class Pair(NamedTuple):
    first: Use
    second: Use
    same: bool


class _Entry(NamedTuple):
    place: str
    first: Use
    second: Use
    label: Any = None
    id: Any = None


def files_in(folder: Path) -> tuple[Path, Path | None]:
    """A data set's file to score, and its training file if it has one."""
    files = visible_files(folder, "**/*data*", "**/*.jsonl*")
    training = [file for file in files if "train" in file.name]
    scored = [file for file in files if re.search("dev|val", file.name)] or files
    if len(scored) != 1:
        found = ", ".join(file.name for file in scored) or "no file named like dev.data.txt"
        raise JaxembError(f"{folder} has {found}. Give --wic the one file to score.")
    return scored[0], training[0] if len(training) == 1 and training != scored else None


def read_wic(path: Path, decoding: Decoding) -> list[Pair]:
    """Labels are in the file itself, or else in one beside it with `gold` for `data`."""
    lines = list(read_lines(path, decoding))
    records = _json_records(path, lines)
    entries = list(_from_rows(path, lines) if records is None else map(_from_record, records))
    if not entries:
        advice = " Give the data file, and its labels will be found." * ("gold" in path.name)
        raise JaxembError(f"{path} is not a WiC file: no line has {_EXPECTED}.{advice}")
    if any(entry.label is not None for entry in entries):
        labels = [_label(entry.label, entry.place) for entry in entries]
    else:
        labels = _read_gold(_gold_beside(path), entries, decoding)
    return [Pair(e.first, e.second, same) for e, same in zip(entries, labels, strict=True)]


def _from_rows(path: Path, lines: list[str]) -> Iterator[_Entry]:
    titles, begun, ways = [], False, (_at_tabs, splitter(";"), splitter(","))
    split = max(ways, key=lambda way: sum(bool(_positions(way(line))) for line in lines[:50]))
    for number, line in enumerate(lines, 1):
        row = Row(number, line, split(line))
        if positions := _positions(row.fields):
            place, begun = f"{path}, line {number}", True
            first, second = (_token(row.fields[2 + n], int(positions[n]), place) for n in (1, 2))
            yield _Entry(place, first, second, *row.fields[5:])
        elif any(row.fields) and not line.startswith("#"):
            if begun:
                raise row.refusal(path, _EXPECTED)
            titles.append(row)
    if begun:
        warn_of_titles(path, titles)


def _positions(fields: list[str]) -> re.Match[str] | None:
    return _POSITIONS.fullmatch(fields[2]) if len(fields) in (5, 6) else None


def _at_tabs(line: str) -> list[str]:
    return [_unquoted(field.strip()) for field in line.strip().split("\t")]


def _unquoted(field: str) -> str:
    return field[1:-1].replace('""', '"') if _QUOTED.fullmatch(field) else field


def _token(sentence: str, position: int, place: str) -> Use:
    tokens = list(re.finditer(r"\S+", sentence))
    if position >= len(tokens):
        raise JaxembError(
            f"{place}: {excerpt(sentence)} has no token {position}. The first is token 0."
        )
    return Use(sentence, *tokens[position].span())


def _json_records(path: Path, lines: list[str]) -> list[tuple[str, dict[str, Any]]] | None:
    """Those of an array or of JSON Lines, each with its place. None if the file is neither."""
    if not (start := _JSON.match(text := "\n".join(lines))):
        return None
    if not start[1].startswith("["):
        return list(json_text.objects_of_lines(lines, str(path)))
    placed = enumerate(json_text.parse(text, str(path)), 1)
    records = ((f"{path}, record {number}", record) for number, record in placed)
    return [(place, json_text.as_object(record, place)) for place, record in records]


def _from_record(placed: tuple[str, dict[str, Any]]) -> _Entry:
    place, record = placed
    label = record.get("label", record.get("tag"))
    return _Entry(place, _span(record, 1, place), _span(record, 2, place), label, record.get("id"))


def _span(record: dict[str, Any], number: int, place: str) -> Use:
    names = [f"{name}{number}" for name in ("sentence", "start", "end")]
    if missing := [name for name in names if record.get(name) is None]:
        advice = " Give the data file, and its labels will be found." * ("tag" in record)
        raise JaxembError(f"{place} has no {missing[0]}.{advice}")
    sentence, start, stop = (record[name] for name in names)
    check_string(sentence, f"{place}: {names[0]}")
    if offsets := _POSITIONS.fullmatch(f"{start}-{stop}"):
        use = Use(sentence, *map(int, offsets.groups()))
        if use.stop <= len(sentence) and sentence[use.start : use.stop].strip():
            return use
    raise JaxembError(
        f"{place}: characters {excerpt(f'{start} to {stop}')} are no word of {excerpt(sentence)}."
    )


def _gold_beside(path: Path) -> Path:
    name = path.stem if path.suffix in COMPRESSED_SUFFIXES else path.name
    before, data, after = name.rpartition("data")
    if not data:
        raise JaxembError(
            f"{path} has no labels. Add T or F to each pair, or name the file like dev.data.txt "
            "and put dev.gold.txt beside it."
        )
    if not (found := plain_or_compressed(gold := path.with_name(f"{before}gold{after}"))):
        raise JaxembError(f"{path} has no labels, and {gold.name} is not beside it.")
    return found


def _read_gold(path: Path, entries: list[_Entry], decoding: Decoding) -> list[bool]:
    """JSON records are matched by id, and lines by their order."""
    lines = list(read_lines(path, decoding))
    if (records := _json_records(path, lines)) is None:
        filled = ((f"{path}, line {n}", line) for n, line in enumerate(lines, 1) if line.strip())
        labels = [_label(line, place) for place, line in filled]
        if len(labels) != len(entries):
            raise JaxembError(f"{path} has {len(labels):,} labels for {len(entries):,} pairs.")
        return labels
    by_id = {str(r.get("id")): _label(r.get("tag", r.get("label")), place) for place, r in records}
    for entry in entries:
        if entry.id is None or str(entry.id) not in by_id:
            raise JaxembError(f"{entry.place}: {path} has no label with its id.")
    return [by_id[str(entry.id)] for entry in entries]


def _label(value: Any, place: str) -> bool:
    if (name := str(value).strip().lower()) not in _LABELS:
        found = "missing" if value is None else excerpt(str(value))
        raise JaxembError(f"{place}: the label is {found}, and should be T or F.")
    return _LABELS[name]
