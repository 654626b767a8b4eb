"""Tells what a file is, and reads any records that it has: JSON, Parquet, Arrow or fastText's."""

import ast
import contextlib
import itertools
import json
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxemb.errors import JaxembError, gist
from jaxemb.io.paths import JSON_LINES, TABLES
from jaxemb.io.reading import (
    ARROW,
    BLOCK_SIZE,
    Allowance,
    Decoding,
    Entry,
    decode_blocks,
    split_lines,
)

Records = Iterator[tuple[str, Any]]  # Each after words that say where it stands.
ChooseColumns = Callable[[list[str]], list[str]]

_SAMPLED_LINES, _RECORDS_AT_ONCE = 2000, 1024
_OPENS_JSON = re.compile(r'\s*((\[\s*)?\{\s*"[^"\n]*"\s*:|\[[ \t]*\n\s*["\[]|\[+"[^\n]{65536})')
_LABEL = "__label__"
_LABELS = re.compile(rf"(?<![^\s,]){_LABEL}([^\s,]*)(?: ?,)?")
# Lists as Python and NumPy print them.
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++""")
_LIST = re.compile(rf"\[(?:\s*+(?:{_ITEM.pattern})\s*+,?+)*+\s*+\]")
_ARRAY = re.compile(rf"array\(({_LIST.pattern})(?:,\s*dtype=[^()]+)?\)")
_ESCAPES = re.compile(r"""(?:[^\\]++|\\[\\'"nrtxuU])*+""")


class Damaged(NamedTuple):
    """In place of a record. The problem completes "line 7 ..."."""

    problem: str


class Content(NamedTuple):
    """A file's `records`, or else its text in `blocks`, of which `start` is the first."""

    records: Records | None
    start: str = ""
    blocks: Iterable[str] = ()
    class_names: Mapping[str, list[str]] = {}  # By column, what its numbers stand for.
    types: Mapping[str, Any] = {}  # By column, Arrow's.


def content_of(entry: Entry, decoding: Decoding, columns: ChooseColumns | None = None) -> Content:
    """`columns` chooses those worth reading, where the format lets the rest stay on disk."""
    if is_arrow(entry):
        schema = next(batches := _arrow_batches(entry, columns))
        rows = numbered(itertools.chain.from_iterable(batches), "row")
        if binary := {field.name for field in schema if "binary" in str(field.type)}:
            rows = _decoded(rows, binary, entry.name, decoding, all_text=bool(columns))
        about = _json((schema.metadata or {}).get(b"huggingface", b"").decode(errors="replace"))
        classes = class_names(_member(_member(about, "info"), "features"))
        return Content(rows, class_names=classes, types={one.name: one.type for one in schema})
    start = next(rest := decode_blocks(entry, decoding), "")
    blocks = itertools.chain([start], rest)
    if _is_json(entry.suffix, start):
        return Content(_json_records(entry, split_lines(blocks)))
    first = start[:10_000].lstrip().partition("\n")[0]
    if first.startswith(_LABEL) or (_LABEL in first and entry.suffix not in TABLES):
        return Content((place, _fasttext(line)) for place, line in _filled(split_lines(blocks)))
    return Content(None, start, blocks)


def is_arrow(entry: Entry) -> bool:
    return bool(re.match(ARROW, entry.head(), re.DOTALL))


def numbered(items: Iterable[Any], noun: str) -> Records:
    return ((f"{noun} {number}", item) for number, item in enumerate(items, 1))


def intact(records: Records, name: str) -> Records:
    """With `name` before each place. A damaged one is refused."""
    for place, record in records:
        if isinstance(record, Damaged):
            raise JaxembError(f"{name}, {place} {record.problem}.")
        yield f"{name}, {place}", record


def class_names(features: Any) -> dict[str, list[str]]:
    """From the features of a Hugging Face data set, as objects or as JSON."""

    def names(feature: Any) -> Any:
        inner = feature[0] if isinstance(feature, list) and feature else _member(feature, "feature")
        return names(inner) if inner else _member(feature, "names")

    found = {key: names(features[key]) for key in features} if isinstance(features, Mapping) else {}
    return {key: [*map(str, some)] for key, some in found.items() if isinstance(some, list)}


def unprinted(cell: Any) -> Any:
    """A list or a record that was printed into the cell. Any other cell is left as it is."""
    if not isinstance(cell, str) or (text := cell.strip())[:1] not in ("[", "{"):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if "\\" in text and not _ESCAPES.fullmatch(text):  # Python would warn, and keep it.
        return cell
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if _LIST.fullmatch(text):  # NumPy prints no commas, and Python would join its strings.
            return list(map(ast.literal_eval, _ITEM.findall(text)))
        if isinstance(found := ast.literal_eval(_ARRAY.sub(r"\1", text)), list | dict):
            return found
    return cell


def is_missing(cell: Any) -> bool:
    """None, NaN or pandas' NA."""
    is_nan = isinstance(cell, numbers.Real) and cell != cell
    return cell is None or is_nan or type(cell).__name__ in ("NAType", "NaTType")


def token_of(item: Any) -> Any:
    """An id is a token, spelt by its digits. Anything else is left as it is."""
    return str(item) if isinstance(item, numbers.Integral) and not isinstance(item, bool) else item


def _filled(lines: Iterable[str]) -> Records:
    return (placed for placed in numbered(lines, "line") if placed[1].strip().strip("\ufeff"))


def _member(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def _fasttext(line: str) -> dict[str, Any]:
    line = line.removeprefix("\ufeff")
    text = " ".join(_LABELS.sub("", line).split())
    if line.rstrip().endswith('"') and re.search(rf'{_LABEL}\S+,"', line):  # By a CSV writer.
        text = text[1:-1].replace('""', '"')
    return {"text": text, "labels": _LABELS.findall(line)}


def _is_json(suffix: str, start: str) -> bool:
    """By its suffix, or else if no prose could look so."""
    start = start.removeprefix("\ufeff")
    if suffix in JSON_LINES or _OPENS_JSON.match(start):
        return True
    if suffix == ".json":
        return bool(re.match(r'\s*(.*\n)?[\[{"]', start))
    if not re.match(r"\s*\[" if suffix in TABLES else r'\s*[\["]', start):
        return False
    *lines, last = start.split("\n", _SAMPLED_LINES)
    is_whole = not lines or (len(lines) < _SAMPLED_LINES and len(start) < BLOCK_SIZE / 4)
    values = list(map(_json, filter(str.strip, [*lines, last] if is_whole else lines)))
    return sum(isinstance(value, list | str) for value in values) >= 0.9 * len(values)


def _json(text: str) -> Any:
    """A tab or a line end may stand unescaped in a string, and a list be as Python prints it."""
    try:
        return json.loads(text.removeprefix("\ufeff"), strict=False)
    except json.JSONDecodeError as error:
        reason = str(error) if "\n" in text else f"{error.msg}: column {error.colno}"
    except RecursionError:
        reason = "it is nested too deeply"
    except ValueError:
        reason = "a number is too long"
    found = None if "\n" in text else unprinted(text)
    return found if isinstance(found, list) else Damaged(f"is not valid JSON ({reason})")


def _json_records(entry: Entry, lines: Iterator[str]) -> Records:
    """A value on each line, or else the items of one document."""
    ahead, lines = itertools.tee(lines)
    head = [line for _, line in itertools.islice(_filled(ahead), 2)]
    del ahead  # Or every later line would be kept for it.
    first, second = [*map(_json, head), None, None][:2]
    opens_list = bool(head) and head[0].lstrip().startswith("[")
    is_flat = isinstance(first, list) and not any(isinstance(x, list | dict) for x in first)
    is_tokens = is_flat and entry.suffix in JSON_LINES
    if isinstance(first, Damaged) and (opens_list or not isinstance(second, dict)):
        if isinstance(items := _unwrapped(_json("\n".join(lines))), Damaged):
            raise JaxembError(f"{entry.name} {items.problem}.")
        yield from numbered(items if isinstance(items, list) else [items], "record")
    elif isinstance(first, str) and entry.suffix not in {*JSON_LINES, ".json"}:
        # A blank line among quoted ones keeps its place, as among any others.
        yield from numbered((_json(line) if line.strip() else None for line in lines), "line")
    elif len(head) == 1 and not is_tokens and isinstance(items := _unwrapped(first), list):
        yield from numbered(items, "record")
    else:
        yield from ((place, _json(line)) for place, line in _filled(lines))


def _unwrapped(document: Any) -> Any:
    """The records of pandas' `to_json`, in any of its layouts. Anything else is left as it is."""
    if not isinstance(document, dict) or not document:
        return document
    names, data, values = document.get("columns"), document.get("data"), [*document.values()]
    if isinstance(data, list) and data and not _member(data[0], "paragraphs"):  # SQuAD's.
        if isinstance(names, list) and all(isinstance(row, list) for row in data):
            return [dict(zip(map(str, names), row, strict=False)) for row in data]
        return data if isinstance(data[0], dict) else document
    if all(map(str.isdecimal, document)):
        return values
    if all(isinstance(one, dict) and one and all(map(str.isdecimal, one)) for one in values):
        return [{name: document[name].get(row) for name in document} for row in values[0]]
    return document


def _arrow_batches(entry: Entry, columns: ChooseColumns | None) -> Iterator[Any]:
    """The schema, and then lists of rows."""
    import pyarrow as pa
    import pyarrow.parquet

    def wanted(names: list[str]) -> list[str]:
        return columns(names) if columns else names

    magic, allowance = entry.head(4), Allowance(entry.path)
    try:
        with entry.on_disk() as path, pa.OSFile(str(path)) as file:
            if magic == b"PAR1":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                kept = wanted((schema := table.schema_arrow).names)
                batches = table.iter_batches(_RECORDS_AT_ONCE, columns=kept, use_threads=False)
            elif magic == b"ARRO":
                table = pa.ipc.open_file(file)
                kept = wanted((schema := table.schema).names)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
                kept = wanted((schema := batches.schema).names)
            yield schema
            for batch in batches:
                batch.validate(full=True)
                allowance.spend(batch.nbytes)
                for start in range(0, len(batch), _RECORDS_AT_ONCE):
                    yield batch.select(kept).slice(start, _RECORDS_AT_ONCE).to_pylist()
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise JaxembError(f"{entry.name} is a cut-off or damaged table ({gist(error)}).") from None


def _decoded(
    rows: Records, columns: set[str], name: str, decoding: Decoding, *, all_text: bool
) -> Records:
    """Text may be stored as bytes. Unless `all_text`, so may an image, which is left as it is."""

    def text(cell: Any) -> Any:
        if isinstance(cell, bytes):
            return cell.decode(decoding.encoding, decoding.errors)
        return list(map(text, cell)) if isinstance(cell, list) else cell

    for place, row in rows:
        for column in columns & row.keys():
            try:
                row[column] = text(row[column])
            except UnicodeError:
                if all_text:
                    raise decoding.refusal(f"{name}, {place}") from None
        yield place, row
