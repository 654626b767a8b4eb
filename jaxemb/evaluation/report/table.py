"""Tables of scores, for a terminal, a notebook and the report. Importing it needs no NumPy."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from jaxemb.terminal import padded

_KINDS = {"wic": "word in context", "valid": "matching halves"}
_SPLITS = ("train", "dev", "valid", "test")  # Such a file is known by its folder.

Rows = Mapping[str, Sequence[Mapping[str, Any]]]
About = Mapping[str, Mapping[str, Any]]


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


def score(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4f}"


def score_cells(rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """A heading, and then each score followed by those of its sections."""

    def cells(metric: str, row: Mapping[str, Any], name: str) -> list[str]:
        return [metric, score(row["score"]), f"{row['covered']:,}/{row['total']:,}", name]

    found = [["metric", "score", "covered", "file"]]
    for row in rows:
        found.append(cells(row["metric"], row, row["file"] + _method(row)))
        found += [cells("", part, f"  {part['section']}") for part in row.get("sections", ())]
    return found


def scores(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    width = max(10, *(len(row["metric"]) for row in rows))
    return [
        f"{metric:<{width}} {shown:>9} {covered:>15}  {name}"
        for metric, shown, covered, name in score_cells(rows)
    ]


def _method(row: Mapping[str, Any]) -> str:
    if "mode" in row:
        return f" ({row['mode']})"
    if "threshold" in row:
        return " (layer {layer}, threshold {threshold:.4f}, from {chosen_on})".format_map(row)
    return " (context {context}, stride {stride})".format_map(row) if "stride" in row else ""


def comparison_columns(rows: Rows, about: About) -> list[list[str]]:
    """Each has three lines of heading, and then a cell for each model."""

    def cell(row: Mapping[str, Any]) -> str:
        if row["score"] is None:
            return "n/a "
        spread = " [{:.3f}, {:.3f}]".format(*row["interval"]) if row["interval"] else ""
        return f"{row['score']:.3f}{spread}{'*' if row['standing'] in ('best', 'tied') else ' '}"

    columns = [["", "", "model", *rows]]
    for heading, found in zip(headings(rows), zip(*rows.values(), strict=True), strict=True):
        columns.append([*(f"{line} " for line in heading), *map(cell, found)])
    for key, name in (("parameters", "parameters"), ("words_per_second", "words/s")):
        sizes = (about[source][key] for source in rows)
        columns.append(["", "", name, *(f"{size:,}" if size else "" for size in sizes)])
    return columns


def comparison_notes(rows: Rows) -> list[str]:
    key = "Brackets are 95% intervals. * is the best, and any whose gap to it may be noise."
    return [key, *notes(rows)] if any(rows.values()) else []


def comparison(rows: Rows, about: About) -> list[str]:
    columns, below = comparison_columns(rows, about), comparison_notes(rows)
    aligned = [padded(column, right=number > 0) for number, column in enumerate(columns)]
    lines = ["  ".join(line).rstrip() for line in zip(*aligned, strict=True)]
    return [*filter(None, lines), *(["", *below] if below else [])]
