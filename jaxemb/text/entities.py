"""The spans that a sentence's tags mark."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

_PREFIXED = re.compile(r"([BIMESLU])(?:[-_](.+))?", re.IGNORECASE)
_OUTSIDE = ("O", "o", "0")
_OPENING, _CLOSING = "BSU", "ESLU"


class Entity(NamedTuple):
    type: str
    start: int
    end: int  # One past its last word.


def entities(tags: Sequence[str]) -> list[Entity]:
    """From BIO, BMES, BIOES, BILOU or bare types. A tag that carries on nothing opens a span."""
    found: list[Entity] = []
    is_open = False
    for place, tag in enumerate(tags):
        if tag in _OUTSIDE:
            is_open = False
            continue
        prefix, kind = match.groups("") if (match := _PREFIXED.fullmatch(tag)) else ("I", tag)
        prefix = prefix.upper()
        if is_open and prefix not in _OPENING and found[-1].type == kind:
            found[-1] = found[-1]._replace(end=place + 1)
        else:
            found.append(Entity(kind, place, place + 1))
        is_open = prefix not in _CLOSING
    return found


def marks_spans(tags: Collection[str]) -> bool:
    """Whether all have the prefixes of such a scheme."""
    are_prefixed = all(tag in _OUTSIDE or _PREFIXED.fullmatch(tag) for tag in tags)
    return are_prefixed and any(tag[0] in "BIbi" for tag in tags)


def plain_tag(tag: str) -> str:
    """The same for `B-PER` and `b_per`, and for `O` and `0`."""
    return "o" if tag in _OUTSIDE else tag.casefold().replace("_", "-")
