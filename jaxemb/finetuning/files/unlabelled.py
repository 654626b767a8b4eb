"""The examples to predict, a batch at a time, each beside the row that it came from."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxemb.batching import batches_by_size
from jaxemb.errors import JaxembError, plural
from jaxemb.finetuning.files.columns import Columns, choose_columns
from jaxemb.finetuning.files.examples import BadRow, Example, Examples, Wanted
from jaxemb.finetuning.files.reading import ExamplesLike, read_parts
from jaxemb.finetuning.files.rows import (
    a_sentence_a_row,
    row_converter,
    sentence_column,
    warn_if_swapped,
)
from jaxemb.finetuning.files.tables import Table
from jaxemb.io.tables import Row

# A row's record has a probability for each label, so even a short one counts for much.
_CHARACTERS_AT_ONCE, _CHARACTERS_OF_A_ROW = 1 << 22, 256

log = logging.getLogger(__name__)


class Batch(NamedTuple):
    """An example that has no texts stands for an empty row, or for a bad one.

    If the file is `by_word`, each cell of a row lists those of a sentence's words.
    """

    examples: Examples
    rows: list[dict[str, Any]]
    by_word: bool = False
    types: Mapping[str, Any] = {}  # Arrow's, by column.


def read_batches(given: ExamplesLike, wanted: Wanted, encoding: str = "utf-8") -> Iterator[Batch]:
    for part in read_parts(given, wanted, encoding):
        if isinstance(part, Table):
            yield from _of_table(part, wanted)
            continue
        for pairs in _batched(zip(part.items, part.rows, strict=True)):
            items, rows = map(list, zip(*pairs, strict=True))
            yield Batch(Examples(part.name, items), rows, by_word=True)


def _batched(pairs: Iterator[tuple[Example, Any]]) -> Iterator[list[tuple[Example, Any]]]:
    return batches_by_size(
        pairs, lambda pair: _CHARACTERS_OF_A_ROW + pair[0].size(), _CHARACTERS_AT_ONCE
    )


def _of_table(table: Table, wanted: Wanted) -> Iterator[Batch]:
    if not table.rows:
        if not table.in_order:
            raise JaxembError(f"{table.name} has no examples.")
        return
    by_word = wanted.task == "tag" and sentence_column(table) is not None
    if by_word or (wanted.task == "tag" and table.in_order):
        whole = [_filled_out(row, table) if by_word else row for row in (*table.rows, *table.rest)]
        table = a_sentence_a_row(table._replace(rows=whole, rest=()))
    columns = choose_columns(table._replace(rows=table.filled_rows), wanted)
    convert, names, faults = row_converter(table, columns, wanted), _names(table, columns), []

    def example(row: Row) -> Example:
        try:
            return convert(row)
        except BadRow as error:
            faults.append(f"{table.name}, {row.place} {error}")
        if not wanted.lenient:
            raise JaxembError(
                f"{faults[0]}. Fix that, or pass --lenient to leave bad rows without a prediction."
            )
        return Example(())

    def cells(row: Row) -> dict[str, Any]:
        if row.record is not None:
            return {str(name): cell for name, cell in row.record.items()}
        more = enumerate(row.cells[len(names) :], len(names) + 1)
        found = dict.fromkeys(names) | dict(zip(names, row.cells, strict=False))
        return found | {f"column_{number}": cell for number, cell in more if str(cell).strip()}

    rows = itertools.chain(table.rows, table.rest)
    for pairs in _batched((example(row), cells(row)) for row in rows):
        items, records = map(list, zip(*pairs, strict=True))
        warn_if_swapped(examples := Examples(table.name, items), wanted)
        yield Batch(examples, records, by_word, table.types)
    if faults:
        log.warning("There is no prediction for %s. %s.", plural(len(faults), "bad row"), faults[0])


def _filled_out(row: Row, table: Table) -> Row:
    """A word's row may lack its last cells, or have spare empty ones."""
    if row.fault or any(str(cell).strip() for cell in row.cells[table.width :]):
        return row
    return row._replace(cells=[*row.cells, *[""] * table.width][: table.width])


def _names(table: Table, columns: Columns) -> list[str]:
    """One of its own for each column."""
    if not table.header:
        texts = {index: f"text_{n}" for n, index in enumerate(columns.texts, 1)}
        texts = texts if len(texts) > 1 else dict.fromkeys(texts, "text")
        return [texts.get(index, f"column_{index + 1}") for index in range(table.width)]
    names: list[str] = []
    for name in table.header:
        others = (f"{name}_{number}" for number in itertools.count(2))
        taken = {*names, *table.header}
        names.append(next(x for x in others if x not in taken) if name in names else name)
    return names
