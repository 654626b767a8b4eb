"""Vectors as text, a word and its numbers on each line: word2vec, GloVe and fastText's .vec."""

import collections
import itertools
import logging
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
from jaxtyping import Float

from jaxemb.batching import batches_by_size, map_ahead
from jaxemb.errors import JaxembError, excerpt
from jaxemb.io import arrow, tables
from jaxemb.io.reading import BLOCK_SIZE
from jaxemb.io.tables import Row, check_commas
from jaxemb.vectors.rows import check_dim, check_row_count, checked_table, keys_without_spaces
from jaxemb.vectors.table import VectorTable

_FRACTION = re.compile(r"[-+]?[0-9]+[.,][0-9]+(e[-+]?[0-9]+)?", re.I)
_SMALL_FILE = 16  # In batches. For so few, importing Arrow would take longer than it saves.

Batch = list[tuple[str, str]]  # Lines, each after its place.
Rows = tuple[Iterable[str], Float[np.ndarray, "N D"]]

log = logging.getLogger(__name__)


def read_text(lines: Iterable[str], name: str) -> tuple[VectorTable, str]:
    """Returns the table, and `word2vec` if the file has a header or `glove` if not."""
    rows, separator = plain_lines(lines, name)
    head = list(itertools.islice(rows, SAMPLE))
    if not head:
        raise JaxembError(f"{name} is empty.")
    if header := HEADER.fullmatch(head[0][1]):
        head = head[1:]
    widths = collections.Counter(numbers_at_end(line) for _, line in head)
    usual = max(widths, key=widths.__getitem__, default=0)
    dim = int(header[2]) if header else usual
    if usual > dim:  # Otherwise the first values would pass for part of each key.
        raise JaxembError(f"{name}: its header says {dim} values, but a row has {usual} values.")
    # A list of counts or of rated pairs would otherwise pass for vectors of one value.
    if dim < (1 if header else 2):
        raise JaxembError(
            f"{name} is not a vector file: its lines are not a word and then numbers. "
            "If it is a corpus, give it to `jaxemb train`."
        )
    check_dim(name, dim)
    if len(head) > 1 and all(_is_fraction(line.partition(" ")[0]) for _, line in head):
        raise JaxembError(f"{name} has numbers but no words: a row must start with its word.")

    words: list[str] = []
    data, has_commas = bytearray(), False

    def any_rows(batch: Batch) -> Rows:
        nonlocal has_commas
        keys, values = zip(*(_split_row(name, *row, dim) for row in batch), strict=True)
        if not has_commas and (has_commas := any("," in row for row in values)):
            check_commas(name, separator, " ".join(values).split(" "))
        return keys, _parse_values(name, batch, values)

    batches = batches_by_size(itertools.chain(head, rows), lambda row: len(row[1]), BLOCK_SIZE)
    first = ((batch, None) for batch in itertools.islice(batches, _SMALL_FILE))
    rest = map_ahead(lambda batch: (batch, _quick_rows(batch, dim)), batches)
    for batch, plain in itertools.chain(first, rest):
        keys, values = plain or any_rows(batch)
        words += keys
        data += values.data
    if header:
        check_row_count(name, int(header[1]), words)
    table = checked_table(name, words, np.frombuffer(data, np.float32).reshape(-1, dim))
    return table, "word2vec" if header else "glove"


def _quick_rows(batch: Batch, dim: int) -> Rows | None:
    """The quick way, outside Python's lock, if every row is one word and `dim` numbers."""
    import pyarrow as pa
    import pyarrow.compute as pc

    keys, _, values = zip(*(line.partition(" ") for _, line in batch), strict=True)
    rows = arrow.strings([row.encode() for row in values])
    fields = pc.split_pattern(rows, " ", memory_pool=arrow.pool())
    if not all(keys) or (np.diff(arrow.numbers(fields.offsets, np.int32)) != dim).any():
        return None
    try:
        # By way of float64, as NumPy rounds them.
        found = pc.cast(fields.values, pa.float64(), memory_pool=arrow.pool())
    except pa.ArrowInvalid:
        return None
    with np.errstate(over="ignore"):
        return keys, arrow.numbers(found, np.float64).astype(np.float32).reshape(-1, dim)


def _is_fraction(field: str) -> bool:
    return bool(_FRACTION.fullmatch(field))


def _split_row(name: str, place: str, line: str, dim: int) -> tuple[str, str]:
    """The last `dim` fields are the vector, and all that stands before them is the key."""
    key, _, values = line.partition(" ")
    if key and values.count(" ") == dim - 1 and "  " not in line:
        return key, values
    fields = list(filter(None, line.split(" ")))
    extra = fields[1:-dim]
    if len(fields) == dim and line.startswith(" "):
        return " ", " ".join(fields)  # Chinese segmenters emit the space as a word.
    # "windows 7" is a likely key, but in "cat 0.25" a value has strayed.
    if len(fields) <= dim or any(map(_is_fraction, extra)):
        raise JaxembError(
            f"{name}, {place} ({excerpt(''.join(fields[:1]))}) has {len(fields[1:])} values, "
            f"but the file's vectors have {dim}. The file is cut off or damaged."
        )
    if extra and NUMBER.fullmatch(extra[-1]):
        log.warning("%s, %s: the number %s is taken for part of the word.", name, place, extra[-1])
    return " ".join(fields[:-dim]), " ".join(fields[-dim:])


def _parse_values(name: str, batch: Batch, values: Iterable[str]) -> Float[np.ndarray, "N D"]:
    values = [row.replace(",", ".") for row in values]
    try:
        return np.loadtxt(values, np.float32, delimiter=" ", comments=None, ndmin=2)
    except ValueError:
        place, field = next(
            (place, field)
            for (place, _), row in zip(batch, values, strict=True)
            for field in row.split(" ")
            if not NUMBER.fullmatch(field)
        )
        raise JaxembError(f"{name}, {place}: {excerpt(field)} is not a number.") from None


def format_rows(vectors: Float[np.ndarray, "V D"], separator: str) -> Iterator[str]:
    """Each row as text, with the nine digits that always bring a float32 back exactly."""
    template = separator.join(["%.9g"] * vectors.shape[1])
    return (template % tuple(row.tolist()) for row in vectors)


def write_text(table: VectorTable, file: IO[bytes], *, header: bool) -> None:
    if table.dim < 2 and not header:
        raise JaxembError(
            "Vectors of one value need a header to be recognised. Use --format word2vec."
        )
    if header:
        file.write(f"{len(table.words)} {table.dim}\n".encode())
    keys = keys_without_spaces(table.words)
    for key, values in zip(keys, format_rows(table.vectors, " "), strict=True):
        file.write(f"{key} {values}\n".encode())


HEADER = re.compile(r" *([0-9]{1,19}) +([0-9]{1,9})")
NUMBER = re.compile(
    r"[-+]?([0-9]++[.,]?[0-9]*+|[.,][0-9]++)(e[-+]?[0-9]++)?|[-+]?(nan|inf)", re.IGNORECASE
)
SAMPLE = 50

_WHOLE = re.compile(r"\d+(\.0)?")  # pandas saves the ids of a column with a gap as fractions.
_KEYS = {"", "word", "token", "key", "term"}
_ROW_NUMBERS = {"", "unnamed0", "indexlevel0"}
_NO_VALUES = {"id", "idx", "index", "no", "rank", "count", "freq", "frequency", "序号", "词频"}

Lines = Iterator[tuple[str, str]]  # Each after its place.


def plain_lines(lines: Iterable[str], name: str) -> tuple[Lines, str]:
    """From the header or the first vector on, with spaces between fields; and the separator."""
    start = list(itertools.islice(lines := iter(lines), SAMPLE))
    sample, lines = "\n".join(start), itertools.chain(start, lines)
    separator = tables.find_separator(
        sample, lambda c: len(_numbers(c)) > 1, among="\t;, ", least=0
    )
    if (separator := separator or tables.SPACES) == tables.SPACES:
        # Only ASCII spaces and tabs separate fields. GloVe's own keys hold no-break spaces.
        rows: Iterator[Row] = (
            Row(f"line {n}", [line.replace("\t", " ")]) for n, line in enumerate(lines, 1)
        )
    else:
        rows = tables.split_rows(lines, separator, sample)
    rows = (row for row in rows if any(cell.strip(" ") for cell in row.cells))
    head = list(itertools.islice(rows, SAMPLE))
    titles = list(itertools.takewhile(lambda row: _is_title(row, head[-1]), head))
    titles = titles if len(titles) <= min(tables.MOST_TITLES, len(head) - 1) else []
    rows, keys = itertools.chain(head := head[len(titles) :], rows), None
    header = max(reversed(titles), key=lambda row: len({*_cells(row)}), default=None)
    header = header if header and header.cells[1:] else next(reversed(titles), None)
    names = _cells(header) if header else []
    if data := [cells for cells in map(_cells, head) if len(cells) == len(names)]:
        keys, left_out = _keys_and_others(name, names, data)
        titles = [row for row in titles if row is not header]
    tables.pass_over(name, titles)

    def line(row: Row) -> str:
        cells = row.cells
        if keys and (left_out or keys != [0]):
            cells, others = _cells(row), {*keys, *left_out}
            values = (cell for n, cell in enumerate(cells) if n not in others)
            key = " ".join(cells[n] for n in keys if n < len(cells))
            cells = [key.removesuffix(".0") if _WHOLE.fullmatch(key) else key, *values]
        return " ".join(cells).rstrip(" ")

    return ((row.place, line(row)) for row in rows), separator


def _cells(row: Row) -> list[str]:
    return row.trimmed().cells if row.cells[1:] else row.cells[0].rstrip(" ").split(" ")


def _numbers(cells: Iterable[str]) -> list[str]:
    return list(filter(NUMBER.fullmatch, map(str.strip, cells)))


def numbers_at_end(line: str) -> int:
    fields = list(filter(None, line.split(" ")))
    return len(list(itertools.takewhile(NUMBER.fullmatch, reversed(fields[1:]))))


def _numbers_its_columns(row: Row, data: Row) -> bool:
    """pandas names its columns 0, 1, 2, and its index not at all. `data` is a later row."""
    numbers, has_separator = _numbers(cells := _cells(row)), bool(row.cells[1:])
    numbers = numbers[1:] if numbers[:2] == ["0", "0"] else numbers  # Keys joined to a table.
    ways = ([*map(str, range(n, len(numbers) + n))] for n in range(1 + has_separator))
    if len(numbers) < 2 or numbers not in ways:
        return False
    has_fractions = not all(map(str.isdecimal, _numbers(_cells(data))))
    return cells[0].lower() in _KEYS or len(numbers) > 4 or (has_separator and has_fractions)


def _is_title(row: Row, data: Row) -> bool:
    line, numbers = " ".join(row.cells).rstrip(" "), _numbers(_cells(row))
    if _numbers_its_columns(row, data):
        return True
    if HEADER.fullmatch(line):
        return False
    if not numbers_at_end(line):
        return len(numbers) < 2 or not row.cells[1:]
    return bool(re.search(rf"[^\d\s] +{tables.YEAR.pattern}$", line))


def _keys_and_others(
    name: str, names: list[str], rows: list[list[str]]
) -> tuple[list[int], list[int]]:
    """Under a header, the columns of the key, and those that hold neither it nor values."""
    columns, plain = list(zip(*rows, strict=True)), list(map(tables.plain_name, names))
    stems = [re.sub(r"\d+$", "#", one.strip()) for one in names]
    stem = statistics.mode([one for one in stems if one.endswith("#")] or [""])
    series = [n for n, one in enumerate(stems) if one == stem and stem]
    series = series if series[1:] else []  # Such as 0, 1, 2 or d1, d2, d3.
    shares = [len(_numbers(cells)) / len(cells) for cells in columns]
    texts = [n for n, share in enumerate(shares) if share < (0.5 if n in series else 0.9)]
    is_whole = [all(map(_WHOLE.fullmatch, cells)) for cells in columns]
    fractions = {n for n in range(len(names)) if not (n in texts or is_whole[n])}
    after_index = int(plain[0] in {*_ROW_NUMBERS, "index"})
    has_ids = (
        not texts and fractions == {*range(after_index + 1, len(names))} and len(fractions) > 1
    )

    def is_no_value(n: int) -> bool:
        if plain[n] in _ROW_NUMBERS | _NO_VALUES or (plain[n].endswith("id") and is_whole[n]):
            return True
        if n in series:
            return has_ids and n == after_index and all(map(str.isdecimal, columns[n]))
        if series:  # A lone column beside them is a weight or a norm.
            return n not in fractions or len(fractions - {*series}) == 1
        return not texts and (n == 0 or (n == after_index and has_ids))

    others = [n for n in range(len(names)) if n not in texts and is_no_value(n)]
    first_value = min({*range(len(names))} - {*texts, *others}, default=len(names))
    notes = [n for n in texts[1:] if n > first_value]
    texts, others = [n for n in texts if n not in notes], others + notes
    named = [n for n in others if plain[n] not in _ROW_NUMBERS]
    own = [n for n in named if plain[n] not in _NO_VALUES]
    if not texts and own[1:]:
        raise JaxembError(
            f"{name} has several columns that could be its keys: "
            f"{excerpt(', '.join(names[n] for n in own))}. Save it with one of them."
        )
    keys = texts or (own or [n for n in named if plain[n] == "id"] or named or others or [0])[:1]
    if shown := ", ".join(excerpt(names[n]) for n in named if n not in keys):
        log.warning("%s: the column %s is left out of the vectors.", name, shown)
    return keys, [n for n in others if n not in keys]
