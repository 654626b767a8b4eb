"""Reads a benchmark file as rows of fields, whichever separator it was saved with."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jaxemb.errors import JaxembError, excerpt
from jaxemb.files.delimited import MOST_TITLES, plain_name, splitter
from jaxemb.files.reading import Decoding, read_lines

_SAMPLE_LINES = 200

log = logging.getLogger(__name__)


class Row(NamedTuple):
    number: int
    line: str
    fields: list[str]

    def refusal(self, path: Path, expected: str) -> JaxembError:
        return JaxembError(
            f"{path}, line {self.number}: expected {expected}, not {excerpt(self.line)}."
        )

    def names(self) -> list[str]:
        return list(map(plain_name, self.fields))


def read_rows(path: Path, decoding: Decoding, *, columns: int) -> list[Row]:
    """Every line that holds something, split so that most have at least `columns` fields."""
    lines = [(number, line) for number, line in enumerate(read_lines(path, decoding), 1)]
    sample = [line for _, line in lines if line.strip()][:_SAMPLE_LINES]

    def filled_rows(split: Callable[[str], list[str]]) -> int:
        return sum(len(list(filter(None, split(line)))) >= columns for line in sample)

    splitters = [splitter("\t"), splitter(";"), splitter(","), splitter("|"), str.split]
    # A title has spaces in it too, so an explicit separator wins unless it is far behind.
    enough = max(map(filled_rows, splitters)) / 2
    split = next(split for split in splitters if filled_rows(split) >= enough)
    rows = (Row(number, line, split(line)) for number, line in lines)
    return [row for row in rows if any(row.fields)]


def warn_of_titles(path: Path, titles: list[Row]) -> None:
    """A line above the data may be a title, or a damaged first row. Only the user can tell."""
    if len(titles) > MOST_TITLES:
        raise titles[MOST_TITLES].refusal(path, "the data to have begun")
    for row in titles:
        if len(row.fields) > 1:
            log.warning(
                "%s, line %d is taken for a title: %s.", path, row.number, excerpt(row.line)
            )
