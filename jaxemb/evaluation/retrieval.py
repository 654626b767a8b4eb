"""Retrieval on a folder in BEIR's layout, with the measures of trec_eval."""

import functools
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxemb.data.documents import read_documents
from jaxemb.errors import JaxembError, excerpt
from jaxemb.evaluation.scores import Compared, Measure, Outcomes, Score, judge
from jaxemb.io.buckets import readable_path
from jaxemb.io.paths import plain_or_compressed, visible_files
from jaxemb.io.reading import Decoding
from jaxemb.io.tables import read_rows
from jaxemb.progress import Meter
from jaxemb.retrieval.bm25 import BM25, write_bm25
from jaxemb.retrieval.collection import Collection
from jaxemb.retrieval.columns import Columns
from jaxemb.retrieval.dense import Dense, Encoder, write_dense
from jaxemb.retrieval.ranking import rank

METRICS = ("ndcg@10", "recall@100", "mrr@10")

_DEPTH, _LONGEST_TIE, _QUERIES_AT_ONCE = 100, 10_000, 256
_GRADE = re.compile(r"[-+]?\d{1,9}(\.0*)?")
_LAYOUT = "--retrieval takes a folder with corpus.jsonl, queries.jsonl and qrels/test.tsv."

Judgements = dict[str, dict[str, int]]  # By query and then by document, how relevant it is.

log = logging.getLogger(__name__)


def measures(ranking: Sequence[str], grades: Mapping[str, int]) -> tuple[float, float, float]:
    """One query's METRICS. A grade is its own gain, and one above 0 is relevant."""

    def dcg(gains: Sequence[int]) -> float:
        return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains[:10], 1))

    if not (ideal := sorted((grade for grade in grades.values() if grade > 0), reverse=True)):
        return 0.0, 0.0, 0.0
    gains = [max(0, grades.get(id_, 0)) for id_ in ranking[:_DEPTH]]
    reciprocal = next((1 / rank for rank, gain in enumerate(gains[:10], 1) if gain), 0.0)
    return dcg(gains) / dcg(ideal), sum(map(bool, gains)) / len(ideal), reciprocal


class Retrieval:
    """FOLDER[:SPLIT], read and checked. Each judged query counts, also if nothing is found."""

    def __init__(self, name: str, decoding: Decoding, text_field: str | None = None) -> None:
        self.name = name
        folder, split = split_of(name)
        corpus, queries = (_file(folder, f"{stem}.jsonl") for stem in ("corpus", "queries"))
        judged = read_judgements(qrels := _file(folder, f"qrels/{split}.tsv"), decoding)
        self._queries = _judged_queries(queries, judged, decoding)
        self._judged = {query: judged[query] for query in self._queries}
        documents = read_documents(corpus, decoding, text_field=text_field)
        self._collection = stored = Collection.write(Columns(), documents, str(corpus))
        named = {id_: None for grades in self._judged.values() for id_ in grades}
        present = named.keys() & map(stored.id, range(len(stored)))
        unknown = [id_ for id_ in named if id_ not in present]
        _check_known(unknown, len(named), "documents", corpus, "They count as not found.")
        if not any(grade > 0 for grades in self._judged.values() for grade in grades.values()):
            raise JaxembError(f"{qrels} marks no document as relevant, by a score above 0.")

    def score(self, encoder: Encoder, mode: str) -> list[Score]:
        total, found = len(self._queries), self._outcomes(encoder, mode)
        return [
            Score(
                file=self.name,
                metric=metric,
                score=float(outcomes.mean()),
                covered=total,
                total=total,
                mode=mode,
            )
            for metric, outcomes in zip(METRICS, found, strict=True)
        ]

    def compare(
        self, encoders: Mapping[str, Encoder], mode: str, baseline: str
    ) -> list[dict[str, Compared]]:
        """A column for each metric, with BM25 under the name `baseline`."""
        found = {name: self._outcomes(encoder, mode) for name, encoder in encoders.items()}
        found[baseline], columns = self._outcomes(None, "bm25"), []
        for number, metric in enumerate(METRICS):
            measure = Measure("retrieval", self.name, len(self._queries), metric=metric)
            columns.append(judge(measure, {name: own[number] for name, own in found.items()}))
            for name, row in columns[-1].items():
                row["mode"] = "bm25" if name == baseline else mode
        return columns

    @functools.cached_property
    def _bm25(self) -> BM25:
        write_bm25(self._collection.columns, self._collection.passages("keywords"))
        return BM25(self._collection.columns, len(self._collection.owners))

    def _outcomes(self, encoder: Encoder | None, mode: str) -> list[Outcomes]:
        texts, bm25 = list(self._queries.values()), None if mode == "dense" else self._bm25
        dense, vectors, found = None, [], []
        if encoder and mode != "bm25":
            dim = write_dense(columns := Columns(), self._collection.passages("embedding"), encoder)
            dense = Dense(columns, dim)
            for start in range(0, len(texts), _QUERIES_AT_ONCE):
                vectors += list(encoder.queries(texts[start : start + _QUERIES_AT_ONCE]))
        with Meter("searching", total=len(texts)) as meter:
            for n, (query, text) in enumerate(self._queries.items()):
                ranking = self._ranking(query, bm25 and (bm25, text), dense and (dense, vectors[n]))
                found.append(measures(ranking if text.strip() else [], self._judged[query]))
                meter.update(n + 1, f"{n + 1:,} queries")
        return list(np.array(found).T)

    def _ranking(self, query: str, *by: Any) -> list[str]:
        """trec_eval puts equal scores in falling order of id, so a tie is followed to its end."""
        for depth in (2 * _DEPTH, _LONGEST_TIE):
            ranked = rank(self._collection, depth, *by)
            if len(ranked) < depth or ranked[-1].score < ranked[_DEPTH].score:
                break
        scored = [(score, self._collection.id(one), one) for one, _, score in ranked]
        ordered = sorted(scored, reverse=True)
        return [id_ for _, id_, document in ordered if not self._is_query(query, id_, document)]

    def _is_query(self, query: str, id_: str, document: int) -> bool:
        """ArguAna and Quora hold their queries as documents, which BEIR leaves out of rankings."""
        if id_ != query or id_ in self._judged[query]:
            return False
        return self._queries[query].strip() in self._collection.text(document)


def split_of(name: str) -> tuple[Path, str]:
    """The folder and the split in FOLDER[:SPLIT]."""
    named = None if os.path.exists(name) else re.fullmatch(r"(.+):([\w.-]+)", name)  # noqa: PTH110
    folder = readable_path(named[1] if named else name)
    if not folder.is_dir():
        raise JaxembError(f"{folder} is not a folder. {_LAYOUT}")
    return folder, named[2] if named else "test"


def read_judgements(path: Path, decoding: Decoding) -> Judgements:
    """Lines of query, document and grade, or TREC's, with one more column after the query."""
    judged: Judgements = {}
    for number, row in enumerate(read_rows(path, decoding, columns=3)[0]):
        if len(row.cells) not in (3, 4) or not _GRADE.fullmatch(row.cells[-1]):
            if number or not re.search("[a-zA-Z]", row.cells[-1]):  # The first may be a header.
                raise row.refusal(path, "a query's id, a document's id and a whole number")
            continue
        query, document, grade = row.cells[0], row.cells[-2], int(float(row.cells[-1]))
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
    _check_known(unknown, len(judged), "queries", path, "They are left out.")
    if empty := sum(not text.strip() for text in queries.values()):
        log.warning("%s: %d of the judged queries are empty, and score 0.", path, empty)
    return queries


def _check_known(unknown: list[str], total: int, what: str, path: Path, outcome: str) -> None:
    if unknown:
        fault = f"judged {what} are not in {path}, such as {excerpt(unknown[0])}."
        if len(unknown) == total:
            raise JaxembError(f"The {fault} Check that the files use the same ids.")
        log.warning("%s of the %s %s %s", f"{len(unknown):,}", f"{total:,}", fault, outcome)
