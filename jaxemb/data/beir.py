"""Reads the queries and judgements of a folder in BEIR's layout."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxemb.data.documents import read_documents
from jaxemb.errors import JaxembError, excerpt
from jaxemb.io.buckets import readable_path
from jaxemb.io.paths import plain_or_compressed, visible_files
from jaxemb.io.reading import Decoding
from jaxemb.io.tables import plain_name, read_rows

_GRADE = re.compile(r"[-+]?\d{1,9}(\.0*)?")
_WIDENED = re.compile(r"(-?\d+)\.0+")
_ROLES = [
    *map(re.compile, ("q(uery)?id", "(corpus|doc|document|passage|p)id", "score|rel.*|label"))
]
_SPLIT = re.compile(r".+:[\w.-]+")
_LAYOUT = "A folder in BEIR's layout has corpus.jsonl, queries.jsonl and qrels/test.tsv."

Judgements = dict[str, dict[str, int]]  # By query and then by document, how relevant it is.

log = logging.getLogger(__name__)


def read_judged(
    name: str, decoding: Decoding, text_field: str | None = None
) -> tuple[Path, dict[str, str], Judgements]:
    """Of FOLDER[:SPLIT]: the file of documents, the judged queries' texts and their judgements."""
    folder, split = _folder_and_split(name)
    if not folder.is_dir():
        raise JaxembError(f"{folder} is not a folder. {_LAYOUT}")
    corpus, file = (_file(folder, f"{stem}.jsonl") for stem in ("corpus", "queries"))
    judged = read_judgements(qrels := _file(folder, f"qrels/{split}.tsv"), decoding)
    documents = (id_ for grades in judged.values() for id_ in grades)
    meant = (
        _whole_numbers(judged, file, decoding),
        _whole_numbers(documents, corpus, decoding, text_field),
    )
    if any(meant):
        judged = read_judgements(qrels, decoding, meant)
    queries = _judged_queries(file, judged, decoding)
    if not any(grade > 0 for query in queries for grade in judged[query].values()):
        raise JaxembError(f"{qrels} marks no document as relevant, by a score above 0.")
    return corpus, queries, {query: judged[query] for query in queries}


def is_beir(name: str) -> bool:
    return os.path.isdir(_folder_and_split(name)[0] / "qrels")  # noqa: PTH112


def has_split(name: str) -> bool:
    return not os.path.exists(name) and bool(_SPLIT.fullmatch(name))  # noqa: PTH110


def _folder_and_split(name: str) -> tuple[Path, str]:
    folder, split = name.rsplit(":", 1) if has_split(name) else (name, "test")
    return readable_path(folder), split


def _whole_numbers(
    ids: Iterable[str], path: Path, decoding: Decoding, text_field: str | None = None
) -> dict[str, str]:
    """A spreadsheet may save the id 970012 as 970012.0, unless that is itself an id in `path`."""
    meant = {id_: match[1] for id_ in ids if (match := _WIDENED.fullmatch(id_))}
    for id_, _ in read_documents(path, decoding, text_field=text_field) if meant else ():
        meant.pop(id_, None)
    return meant


def read_judgements(
    path: Path, decoding: Decoding, meant: tuple[Mapping[str, str], Mapping[str, str]] = ({}, {})
) -> Judgements:
    """Lines of query, document and grade, or TREC's, with one more column after the query.

    `meant` gives the right spelling of some ids of queries, and of documents.
    """
    judged: Judgements = {}
    rows = read_rows(path, decoding, columns=3)[0]
    header = list(map(plain_name, rows[0].cells)) if rows else []
    named = [n for role in _ROLES for n, name in enumerate(header) if role.fullmatch(name)]
    for number, row in enumerate(rows):
        if len(named) == 3 and len(row.cells) == len(header):
            row = row._replace(cells=[row.cells[n] for n in named])
        if len(row.cells) not in (3, 4) or not _GRADE.fullmatch(row.cells[-1]):
            if number or not re.search("[a-zA-Z]", row.cells[-1]):  # The first may be a header.
                raise row.refusal(path, "a query's id, a document's id and a whole number")
            continue
        query, document, grade = row.cells[0], row.cells[-2], int(float(row.cells[-1]))
        query, document = meant[0].get(query, query), meant[1].get(document, document)
        if judged.setdefault(query, {}).setdefault(document, grade) != grade:
            raise JaxembError(
                f"{path}, {row.place} gives {excerpt(document)} a second, different score for the "
                f"query {excerpt(query)}. Keep one."
            )
    if not judged:
        raise JaxembError(f"{path} has no line with a query's id, a document's id and a score.")
    return judged


def _file(folder: Path, name: str) -> Path:
    if found := plain_or_compressed(folder / name):
        return found
    splits = [file.name.partition(".tsv")[0] for file in visible_files(folder, "qrels/*.tsv*")]
    if splits and name.startswith("qrels"):
        choices = ", ".join(f"{folder}:{split}" for split in splits)
        raise JaxembError(f"{folder} has no {name}. Choose from: {choices}.")
    raise JaxembError(f"{folder} has no {name}. {_LAYOUT}")


def _judged_queries(path: Path, judged: Judgements, decoding: Decoding) -> dict[str, str]:
    queries: dict[str, str] = {}
    for id_, text in read_documents(path, decoding):
        if id_ in judged and queries.setdefault(id_, text) != text:
            raise JaxembError(f"The id {excerpt(id_)} is repeated in {path}. Give each its own.")
    unknown = [query for query in judged if query not in queries]
    check_known(unknown, len(judged), "queries", path, "They are left out.")
    if empty := sum(not text.strip() for text in queries.values()):
        log.warning("%s lacks the text of %d of the judged queries. Each scores 0.", path, empty)
    return queries


def check_known(unknown: list[str], total: int, what: str, path: Path, outcome: str) -> None:
    if unknown:
        fault = f"judged {what} are not in {path}, such as {excerpt(unknown[0])}."
        if len(unknown) == total:
            raise JaxembError(f"The {fault} Check that the files use the same ids.")
        log.warning("%s of the %s %s %s", f"{len(unknown):,}", f"{total:,}", fault, outcome)
