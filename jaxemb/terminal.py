"""Users' text in aligned columns, for a terminal or a notebook."""

import re
import shutil
import unicodedata
from collections.abc import Sequence

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_NARROWEST_TEXT = 40
_DOTS = "..."


def harmless(line: str) -> str:
    """Spells out control characters, so that a word from a file cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], line)


def width(text: str) -> int:
    """In columns: a Chinese character takes two, and a combining mark none."""
    if text.isascii():
        return len(text)
    drawn = (c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in drawn)


def padded(cells: Sequence[str], *, right: bool) -> list[str]:
    cells = list(map(harmless, cells))
    most = max(map(width, cells), default=0)
    gaps = (" " * (most - width(cell)) for cell in cells)
    return [gap + cell if right else cell + gap for cell, gap in zip(cells, gaps, strict=True)]


def shortened(text: str, *, indent: int = 0) -> str:
    """On what is left of one line of the terminal."""
    return _cut(harmless(" ".join(text.split())), _room(indent))


def around(text: str, start: int, end: int, *, indent: int = 0) -> str:
    """`text[start:end]`, with as much on either side as fits on the line."""
    parts = text[:start].lstrip(), text[start:end], text[end:].rstrip()
    before, word, after = (harmless(re.sub(r"\s+", " ", part)) for part in parts)
    room = max(_room(indent) - width(word), 2 * len(_DOTS))
    before = _cut(before[::-1], max(room // 2, room - width(after)))[::-1]
    return before + word + _cut(after, room - width(before))


def _room(indent: int) -> int:
    return max(_NARROWEST_TEXT, shutil.get_terminal_size((120, 0)).columns - indent)


def _cut(line: str, room: int) -> str:
    if width(line) <= room:
        return line
    line = line[: room - len(_DOTS)]
    while width(line) > room - len(_DOTS):
        line = line[:-1]
    return line + _DOTS


def table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """`align` has < or > for each column."""
    each = zip(zip(*rows, strict=True), align, strict=False)
    columns = [padded(column, right=side == ">") for column, side in each]
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
