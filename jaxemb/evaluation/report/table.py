"""What the terminal's table of scores and the report's share. Importing it needs no NumPy."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

_KINDS = {"wic": "word in context", "valid": "matching halves"}
_SPLITS = ("train", "dev", "valid", "test")  # Such a file is known by its folder.

Rows = Mapping[str, Sequence[Mapping[str, Any]]]


def headings(rows: Rows) -> list[list[str]]:
    """For each measure: its file, what is measured, and on how many items."""
    found = []
    for column in zip(*rows.values(), strict=True):
        first, covered = column[0], {row["covered"] for row in column} - {0}
        kind, path = _KINDS.get(first["kind"], first["kind"]), PurePath(first["file"])
        name = path.name.partition(".")[0] or path.name
        name = str(path.parent.name / PurePath(name)) if name in _SPLITS else name
        kind = f"{first['mode']} search" if "mode" in first else kind
        what = kind if kind == first["metric"] else f"{kind}, {first['metric']}"
        total = max(row["total"] for row in column)
        items = f"{max(covered, default=0):,} of {total:,}" if len(covered) < 2 else "own items"
        found.append([name, what, items])
    return found


def notes(rows: Rows) -> list[str]:
    found = []
    for (name, *_), column in zip(headings(rows), zip(*rows.values(), strict=True), strict=True):
        by_note: dict[str, list[str]] = {}
        for source, row in zip(rows, column, strict=True):
            by_note.setdefault(row["note"], []).append(source)
        for note, who in by_note.items():
            whose = "" if len(who) == len(rows) else f", {', '.join(who)}"
            found += [f"{name}{whose}: {note}."] if note else []
    return list(dict.fromkeys(found))
