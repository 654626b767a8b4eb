"""What readers of files that a spreadsheet may have saved have in common."""

import csv
import re
from collections.abc import Callable

MOST_TITLES = 8  # Lines above the data that any reader passes over.


def plain_name(name: object) -> str:
    """`Sentence 1` and `sentence_1` are both the column `sentence1`."""
    return re.sub(r"[\W_]", "", str(name)).lower()


def splitter(delimiter: str) -> Callable[[str], list[str]]:
    def split(line: str) -> list[str]:
        try:
            fields = next(
                csv.reader([line], delimiter=delimiter, strict=True, skipinitialspace=True)
            )
        except csv.Error:  # A lone quotation mark is a word.
            fields = line.split(delimiter)
        while fields and not fields[-1].strip():
            fields.pop()
        return [field.strip() for field in fields]

    return split
