"""--text-field as one string, in which commas part the names of several fields."""

import csv
import functools
import io
from collections.abc import Sequence

from jaxemb.errors import JaxembError, excerpt

Fields = str | Sequence[str]


def as_one(fields: Fields | None) -> str | None:
    """A name that holds a comma is quoted, as in a CSV header."""
    if fields is None or isinstance(fields, str):
        return fields
    if not (isinstance(fields, Sequence) and fields and all(isinstance(x, str) for x in fields)):
        raise JaxembError(
            f"--text-field must be a name or a list of names, not {excerpt(repr(fields))}."
        )
    csv.writer(line := io.StringIO(), lineterminator="").writerow(fields)
    return line.getvalue() if fields[1:] else fields[0]


@functools.lru_cache(64)
def names_in(field: str | None) -> tuple[str, ...]:
    if not field or "," not in field:
        return (field,) if field else ()
    names = next(csv.reader(io.StringIO(field, newline=""), skipinitialspace=True))
    return tuple(dict.fromkeys(filter(None, map(str.strip, names)))) or (field,)


def are_several(field: str | None) -> bool:
    return bool(field) and names_in(field) != (field,)
