"""Vectors as text: the files of word2vec and GloVe, fastText's .vec, and tables such as CSV.

A table is first reduced to the lines that the others have: a word and its numbers.
"""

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
from jaxemb.vectors.table import VectorTable

MAX_DIM = 65_536

_HEADER = re.compile(r" *([0-9]{1,19}) +([0-9]{1,9})")
_NUMBER = re.compile(r"(?i)[-+]?(([0-9]++[.,]?[0-9]*+|[.,][0-9]++)(e[-+]?[0-9]++)?|nan|inf)")
_FRACTION = re.compile(r"(?i)[-+]?[0-9]+[.,][0-9]+(e[-+]?[0-9]+)?")
_WHOLE = re.compile(r"\d+(\.0)?")  # pandas saves the ids of a column with a gap as fractions.
_SAMPLE = 50  # The rows by which a file's layout is judged.
_SMALL_FILE = 16  # In batches. For so few, importing Arrow would take longer than it saves.

# Names of columns, as `tables.plain_name` spells them.
_KEYS = {"", "word", "token", "key", "term"}
_ROW_NUMBERS = {"", "unnamed0", "indexlevel0"}
_NO_VALUES = {"id", "idx", "index", "no", "rank", "count", "freq", "frequency", "序号", "词频"}

Line = tuple[str, str]  # Where it is, and its fields with spaces between.
Rows = tuple[Iterable[str], Float[np.ndarray, "N D"]]

log = logging.getLogger(__name__)


def read_text(lines: Iterable[str], name: str) -> tuple[VectorTable, str]:
    """Returns the table, and `word2vec` if the file has a header or `glove` if not."""
    rows, separator = _plain_lines(lines, name)
    if not (head := list(itertools.islice(rows, _SAMPLE))):
        raise JaxembError(f"{name} is empty.")
    if header := _HEADER.fullmatch(head[0][1]):
        head = head[1:]
    dim = _width(name, [line for _, line in head], int(header[2]) if header else None)

    words: list[str] = []
    data, has_commas = bytearray(), False
    batches = batches_by_size(itertools.chain(head, rows), lambda row: len(row[1]), BLOCK_SIZE)
    first = ((batch, None) for batch in itertools.islice(batches, _SMALL_FILE))
    rest = map_ahead(lambda batch: (batch, _quick_rows(batch, dim)), batches)
    for batch, parsed in itertools.chain(first, rest):
        if not parsed:
            keys, values = zip(*(_split_row(name, *row, dim) for row in batch), strict=True)
            if not has_commas and (has_commas := any("," in row for row in values)):
                check_commas(name, separator, " ".join(values).split(" "))
            parsed = keys, _parse_values(name, batch, values)
        words += parsed[0]
        data += parsed[1].data
    if header:
        check_row_count(name, int(header[1]), words)
    table = VectorTable(words, np.frombuffer(data, np.float32).reshape(-1, dim))
    return table, "word2vec" if header else "glove"


def write_text(table: VectorTable, file: IO[bytes], *, header: bool) -> None:
    if header:
        file.write(f"{len(table.words)} {table.dim}\n".encode())
    elif table.dim < 2:
        raise JaxembError(
            "Vectors of one value need a header to be recognised. Use --format word2vec."
        )
    for key, values in zip(table.words, format_rows(table.vectors, " "), strict=True):
        file.write(f"{key} {values}\n".encode())


def format_rows(vectors: Float[np.ndarray, "V D"], separator: str) -> Iterator[str]:
    """Each row as text, with the nine digits that always bring a float32 back exactly."""
    template = separator.join(["%.9g"] * vectors.shape[1])
    return (template % tuple(row.tolist()) for row in vectors)


def check_dim(name: str, dim: int) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise JaxembError(f"{name} claims vectors of {dim:,} values; the limit is {MAX_DIM:,}.")


def check_row_count(name: str, promised: int, words: list[str]) -> None:
    # GloVe's header does not count the <unk> row that it appends.
    if len(words) != promised and words[promised:] != ["<unk>"]:
        cause = "is cut off" if len(words) < promised else "has been added to"
        raise JaxembError(
            f"{name} {cause}: its header promises {promised:,} rows, and it has {len(words):,}."
        )


def _width(name: str, lines: list[str], stated: int | None) -> int:
    """That of the vectors: what a header states, or else what most of the first lines have."""
    usual = statistics.mode(map(_numbers_at_end, lines)) if lines else 0
    dim = usual if stated is None else stated
    if usual > dim:  # Otherwise the first values would pass for part of each key.
        raise JaxembError(f"{name}: its header says {dim} values, but a row has {usual} values.")
    # A list of counts or of rated pairs would otherwise pass for vectors of one value.
    if dim < (2 if stated is None else 1):
        raise JaxembError(
            f"{name} is not a vector file: its lines are not a word and then numbers. "
            "If it is a corpus, give it to `jaxemb train`."
        )
    check_dim(name, dim)
    if len(lines) > 1 and all(_FRACTION.fullmatch(line.partition(" ")[0]) for line in lines):
        raise JaxembError(f"{name} has numbers but no words: a row must start with its word.")
    return dim


def _quick_rows(batch: list[Line], dim: int) -> Rows | None:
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
    if len(fields) <= dim or any(map(_FRACTION.fullmatch, extra)):
        raise JaxembError(
            f"{name}, {place} ({excerpt(''.join(fields[:1]))}) has {len(fields[1:])} values, "
            f"but the file's vectors have {dim}. The file is cut off or damaged."
        )
    if extra and _NUMBER.fullmatch(extra[-1]):
        log.warning("%s, %s: the number %s is taken for part of the word.", name, place, extra[-1])
    return " ".join(fields[:-dim]), " ".join(fields[-dim:])


def _parse_values(name: str, batch: list[Line], values: Iterable[str]) -> Float[np.ndarray, "N D"]:
    values = [row.replace(",", ".") for row in values]
    try:
        return np.loadtxt(values, np.float32, delimiter=" ", comments=None, ndmin=2)
    except ValueError:
        place, field = next(
            (place, field)
            for (place, _), row in zip(batch, values, strict=True)
            for field in row.split(" ")
            if not _NUMBER.fullmatch(field)
        )
        raise JaxembError(f"{name}, {place}: {excerpt(field)} is not a number.") from None


def _plain_lines(lines: Iterable[str], name: str) -> tuple[Iterator[Line], str]:
    """From word2vec's header or the first vector on, without titles, names or other columns."""
    rows, separator = _filled_rows(iter(lines))
    head = list(itertools.islice(rows, _SAMPLE))
    titles = list(itertools.takewhile(lambda row: _is_title(row, head[-1]), head))
    titles = titles if len(titles) <= min(tables.MOST_TITLES, len(head) - 1) else []
    head, keys, left_out = head[len(titles) :], [0], list[int]()
    # The columns' names are in the title with most distinct cells, or between spaces in the last.
    header = max(reversed(titles), key=lambda row: len({*_cells(row)}), default=None)
    header = header if header and header.cells[1:] else next(reversed(titles), None)
    names = _cells(header) if header else []
    if data := [cells for cells in map(_cells, head) if len(cells) == len(names)]:
        keys, left_out = _keys_and_others(name, names, data)
        titles = [row for row in titles if row is not header]
    tables.pass_over(name, titles)

    def line(row: Row) -> Line:
        cells = row.cells
        if left_out or keys != [0]:
            cells, others = _cells(row), {*keys, *left_out}
            values = (cell for n, cell in enumerate(cells) if n not in others)
            key = " ".join(cells[n] for n in keys if n < len(cells))
            cells = [key.removesuffix(".0") if _WHOLE.fullmatch(key) else key, *values]
        return row.place, " ".join(cells).rstrip(" ")

    return map(line, itertools.chain(head, rows)), separator


def _filled_rows(lines: Iterator[str]) -> tuple[Iterator[Row], str]:
    """Also gives the separator. If that is the space, a row's one cell is its whole line."""
    start = list(itertools.islice(lines, _SAMPLE))
    sample, lines = "\n".join(start), itertools.chain(start, lines)
    found = tables.find_separator(sample, lambda row: _numbers(row)[1:], among="\t;, ", least=0)
    rows: Iterator[Row]
    if (separator := found or tables.SPACES) == tables.SPACES:
        # Only ASCII spaces and tabs separate fields. GloVe's own keys hold no-break spaces.
        rows = (Row(f"line {n}", [line.replace("\t", " ")]) for n, line in enumerate(lines, 1))
    else:
        rows = tables.split_rows(lines, separator, sample)
    return (row for row in rows if any(cell.strip(" ") for cell in row.cells)), separator


def _cells(row: Row) -> list[str]:
    return row.trimmed().cells if row.cells[1:] else row.cells[0].rstrip(" ").split(" ")


def _numbers(cells: Iterable[str]) -> list[str]:
    return list(filter(_NUMBER.fullmatch, map(str.strip, cells)))


def _numbers_at_end(line: str) -> int:
    fields = list(filter(None, line.split(" ")))
    return len(list(itertools.takewhile(_NUMBER.fullmatch, reversed(fields[1:]))))


def _numbers_its_columns(row: Row, data: Row) -> bool:
    """pandas names its columns 0, 1, 2, and its index not at all."""
    numbers, has_separator = _numbers(cells := _cells(row)), bool(row.cells[1:])
    numbers = numbers[1:] if numbers[:2] == ["0", "0"] else numbers  # Keys joined to a table.
    ways = ([*map(str, range(n, len(numbers) + n))] for n in range(1 + has_separator))
    if len(numbers) < 2 or numbers not in ways:
        return False
    has_fractions = not all(map(str.isdecimal, _numbers(_cells(data))))
    return cells[0].lower() in _KEYS or len(numbers) > 4 or (has_separator and has_fractions)


def _is_title(row: Row, data: Row) -> bool:
    """Whether it is a title or the columns' names. `data` is a later row."""
    line, numbers = " ".join(row.cells).rstrip(" "), _numbers(_cells(row))
    if _numbers_its_columns(row, data):
        return True
    if _HEADER.fullmatch(line):
        return False
    if not _numbers_at_end(line):
        return len(numbers) < 2 or not row.cells[1:]
    return bool(re.search(rf"[^\d\s] +{tables.YEAR.pattern}$", line))


def _keys_and_others(
    name: str, names: list[str], rows: list[list[str]]
) -> tuple[list[int], list[int]]:
    """Under a header, the columns of the key, and those that hold neither it nor values."""
    columns, plain = list(zip(*rows, strict=True)), list(map(tables.plain_name, names))
    # The values may be a series of columns, such as 0, 1, 2 or d1, d2, d3.
    stems = [re.sub(r"\d+$", "#", one.strip()) for one in names]
    stem = statistics.mode([one for one in stems if one.endswith("#")] or [""])
    series = [n for n, one in enumerate(stems) if one == stem and stem]
    series = series if series[1:] else []
    shares = [len(_numbers(cells)) / len(cells) for cells in columns]
    texts = [n for n, share in enumerate(shares) if share < (0.5 if n in series else 0.9)]
    is_whole = [all(map(_WHOLE.fullmatch, cells)) for cells in columns]
    fractions = {n for n in range(len(names)) if not (n in texts or is_whole[n])}
    # Without a column of text, the keys may be whole numbers that only fractions follow.
    after_index = int(plain[0] in {*_ROW_NUMBERS, "index"})
    rest = {*range(after_index + 1, len(names))}
    has_ids = not texts and fractions == rest and len(rest) > 1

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
    notes = [n for n in texts[1:] if n > first_value]  # They are no part of the key.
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
