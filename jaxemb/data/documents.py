"""Reads a CORPUS as a collection, in which each record, row or line is a document with an id."""

import itertools
import logging
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxemb.data import tfds
from jaxemb.data.passages import Layout, checked_text, field_named, file_content, title_of
from jaxemb.data.prepared import PreparedCorpus
from jaxemb.data.sources import CorpusLike, open_source, peek
from jaxemb.errors import JaxembError, check_string, excerpt, plural
from jaxemb.io import buckets
from jaxemb.io.fields import Fields
from jaxemb.io.paths import Name
from jaxemb.io.reading import Decoding, entries, split_lines
from jaxemb.io.records import Damaged, Records, is_missing, numbered
from jaxemb.io.tables import text_field_among

log = logging.getLogger(__name__)


class Document(NamedTuple):
    id: str
    text: str  # After its title, if it has one.


def read_documents(
    corpus: CorpusLike,
    decoding: Decoding,
    *,
    text_field: Fields | None = None,
    id_field: str | None = None,
    data_dir: str | None = None,
) -> Iterator[Document]:
    """Finds every input before any is read.

    A record without an id has its number from 0, for which blank and skipped ones count too.
    """
    layout = Layout.of(decoding, text_field, as_documents=True)
    items, are_names = peek(corpus)
    if are_names:
        parts = [_records_of(os.fspath(name), layout, data_dir) for name in items]
    else:
        parts = [_within("The collection", numbered(items, "item"))]
    documents = _documents(itertools.chain.from_iterable(parts), layout, id_field)
    return layout.checked(documents, "The collection")


def _records_of(name: str, layout: Layout, data_dir: str | None) -> Records:
    if tfds.is_name(name):
        return _within(name, numbered(tfds.find(name, data_dir, tfds.TRAINING).records(), "record"))
    if PreparedCorpus.at(name):
        raise JaxembError(f"{name} holds tokens, not documents. Give the text that it was made of.")
    source = open_source([Name(name)], layout.decoding)

    def read() -> Records:
        for file in source.files:
            if file in source.remote:
                buckets.download(source.remote[file], file)
            for entry in entries(file):
                content = file_content(entry, layout)
                lines = numbered(split_lines(content.blocks), "line")
                yield from _within(entry.name, content.records or lines)
            buckets.release(file)

    return read()


def _within(name: str, records: Records) -> Records:
    return ((f"{name}, {place}", record) for place, record in records)


def _documents(records: Records, layout: Layout, id_field: str | None) -> Iterator[Document]:
    skipped = 0
    for number, (place, record) in enumerate(records):
        try:
            id_, text = _id_and_text(record, place, layout, id_field)
        except JaxembError:
            if not layout.decoding.lenient:
                raise
            skipped += 1
        else:
            if id_ is None and not number and isinstance(record, Mapping):
                log.info("There is no id field, so documents are numbered from 0. See --id-field.")
            yield Document(str(number) if id_ is None else id_, text)
    if skipped:
        log.warning("Skipped %s.", plural(skipped, "bad record"))


def _id_and_text(
    record: Any, place: str, layout: Layout, id_field: str | None
) -> tuple[str | None, str]:
    if isinstance(record, Damaged):
        raise JaxembError(f"{place} {record.problem}. In a corpus, --lenient skips it.")
    if not isinstance(record, Mapping):
        if id_field and record is not None:
            raise JaxembError(f"{place} has no fields, so leave out --id-field.")
        return None, _text(record, place)
    field = layout.text_field or "text"
    if not (layout.several or field in record):
        field = text_field_among(list(record), layout.text_field, place)
    body = layout.several.text_of(record, place) if layout.several else record[field]
    id_name = field_named(tuple(record), id_field or "_id")
    if id_field and not id_name:
        listed = ", ".join(excerpt(str(name), 30) for name in list(record)[:12])
        raise JaxembError(f"{place} has no field {id_field!r}. Give --id-field one of: {listed}.")
    parts = (_text(part, place) for part in (title_of(record, field, place), body))
    text = " ".join(filter(None, parts))
    return _id(record[id_name], place) if id_name else None, text


def _text(value: Any, place: str) -> str:
    if not isinstance(value, str) and is_missing(value):
        return ""
    text = checked_text(value, place)
    return (text if isinstance(text, str) else " ".join(text)).replace("\0", " ")


def _id(value: Any, place: str) -> str:
    if isinstance(value, float) and value.is_integer():  # pandas widens a column of integers.
        value = int(value)
    if is_missing(value) or not isinstance(value, str | numbers.Real) or value == "":
        raise JaxembError(
            f"{place} has the id {excerpt(str(value))}. Give each document a string or a number, "
            "or choose another field with --id-field."
        )
    check_string(id_ := str(value), place)
    return id_
