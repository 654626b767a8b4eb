"""JSON in users' data files. A tab or a line end may stand unescaped in a string."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxemb.errors import JaxembError, excerpt


class Damaged(NamedTuple):
    problem: str


def value_or_damage(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        reason = str(error) if "\n" in text else f"{error.msg}: column {error.colno}"
    except RecursionError:
        reason = "it is nested too deeply"
    except ValueError:
        reason = "a number is too long"
    return Damaged(f"is not valid JSON ({reason})")


def parse(text: str, place: str) -> Any:
    if isinstance(value := value_or_damage(text), Damaged):
        raise JaxembError(f"{place} {value.problem}.")
    return value


def as_object(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise JaxembError(f"{place} is not a JSON object: {excerpt(json.dumps(value))}.")
    return value


def objects_of_lines(lines: Iterable[str], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record of JSON Lines, after words that say where it stands."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            place = f"{name}, line {number}"
            yield place, as_object(parse(line, place), place)
