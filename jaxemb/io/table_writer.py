"""Writes rows as CSV, TSV, JSON Lines or Parquet, a batch at a time.

A later row may bring a new column, or another type, so the batches wait on disk until the header or
the schema is known.
"""

import codecs
import csv
import datetime
import io
import json
import math
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxemb.errors import JaxembError
from jaxemb.io.paths import COMPRESSED_SUFFIXES
from jaxemb.io.records import is_missing
from jaxemb.io.writing import atomic_file, check_free

SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]\s*\S|[\t\r]")
_NUMBER = re.compile(r"\s*[-+](\d[\d,]*\.?\d*|\.\d+)([eE][-+]?\d+)?%?\s*")


class Rows(NamedTuple):
    """`types` are Arrow's, for the columns whose type is known."""

    records: list[dict[str, Any]]
    types: Mapping[str, Any] = {}

    def columns(self) -> dict[str, list[Any]]:
        names = dict.fromkeys(name for record in self.records for name in record)
        return {name: [record.get(name) for record in self.records] for name in names}


def check_table_path(path: Path, *, overwrite: bool) -> None:
    check_free(path, overwrite=overwrite)
    if _suffix(path) not in SUFFIXES:
        raise JaxembError(f"The name of {path} must end in one of {', '.join(SUFFIXES)}.")


def write_table(
    path: Path, batches: Iterable[Rows], last: Sequence[str], *, overwrite: bool
) -> list[str]:
    """Returns the columns' names, in the order of their first use, but with `last` at the end."""
    check_table_path(path, overwrite=overwrite)
    with atomic_file(path, overwrite=overwrite) as file:
        if (suffix := _suffix(path)) == ".jsonl":
            return _write_json_lines(file, batches, last)
        with tempfile.TemporaryFile(dir=path.parent) as spool:
            if suffix == ".parquet":
                return _write_parquet(file, spool, batches, last)
            return _write_delimited(file, spool, batches, last, "," if suffix == ".csv" else "\t")


def _suffix(path: Path) -> str:
    plain = Path(path.stem) if path.suffix in COMPRESSED_SUFFIXES else path
    return plain.suffix.lower()


def _ordered(names: Iterable[str], last: Sequence[str]) -> list[str]:
    return [*(name for name in names if name not in last), *last]


def _plain(value: Any) -> Any:
    """As strict JSON can hold it."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple | set):
        return list(map(_plain, value))
    if is_missing(value):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def _text(value: Any) -> str | None:
    if (value := _plain(value)) is None or isinstance(value, str):
        return value and value.encode(errors="backslashreplace").decode()
    return _text(json.dumps(value, ensure_ascii=False))


def _inert(value: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    text = _text(value) or ""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_json_lines(file: IO[bytes], batches: Iterable[Rows], last: Sequence[str]) -> list[str]:
    names: dict[str, Any] = {}
    for batch in batches:
        for record in batch.records:
            names |= record
            file.write(f"{_text(record)}\n".encode())
    return _ordered(names, last)


def _write_delimited(
    file: IO[bytes], spool: IO[bytes], batches: Iterable[Rows], last: Sequence[str], separator: str
) -> list[str]:
    seen, is_ascii = dict[str, None](), True
    for batch in batches:
        columns = {name: list(map(_inert, cells)) for name, cells in batch.columns().items()}
        line = json.dumps([len(batch.records), columns], ensure_ascii=False)
        spool.write(f"{line}\n".encode(errors="backslashreplace"))
        seen, is_ascii = seen | dict.fromkeys(columns), is_ascii and line.isascii()

    def write(rows: Iterable[Iterable[str]]) -> None:
        csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
        file.write(text.getvalue().encode())

    # Without the mark, Excel reads UTF-8 in the machine's own code page.
    file.write(b"" if is_ascii else codecs.BOM_UTF8)
    write([map(_inert, names := _ordered(seen, last))])
    spool.seek(0)
    for size, columns in map(json.loads, spool):
        write(zip(*(columns.get(name, [""] * size) for name in names), strict=True))
    return names


def _write_parquet(
    file: IO[bytes], spool: IO[bytes], batches: Iterable[Rows], last: Sequence[str]
) -> list[str]:
    import pyarrow as pa
    import pyarrow.parquet

    def array(cells: list[Any], type_: Any) -> Any:
        """Cells that have no one type that Parquet can store become text."""
        if type_ != pa.string():
            try:
                found = pa.array(cells, type_, from_pandas=type_ is None)
                if "struct<>" not in str(found.type):
                    return found
            except (pa.ArrowException, TypeError, ValueError, OverflowError):
                pass
        return pa.array(map(_text, cells), pa.string())

    def common(*types: Any) -> Any:
        try:
            schemas = [pa.schema([("cell", type_)]) for type_ in types]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except pa.ArrowException:
            return pa.string()

    def column(table: Any, name: str, type_: Any) -> Any:
        if name not in table.column_names:
            return pa.nulls(len(table), type_)
        return table[name] if table[name].type == type_ else array(table[name].to_pylist(), type_)

    types, sizes = dict[str, Any](), []
    for batch in batches:
        table = pa.table({n: array(own, batch.types.get(n)) for n, own in batch.columns().items()})
        types |= {
            one.name: common(one.type, types.get(one.name, pa.null())) for one in table.schema
        }
        with pa.ipc.new_stream(held := io.BytesIO(), table.schema) as stream:
            stream.write_table(table)
        sizes.append(spool.write(held.getbuffer()))
    schema = pa.schema([(name, types.get(name, pa.null())) for name in _ordered(types, last)])
    spool.seek(0)
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for size in sizes:
            table = pa.ipc.open_stream(spool.read(size)).read_all()
            writer.write_table(
                pa.table([column(table, x.name, x.type) for x in schema], schema=schema)
            )
    return schema.names
