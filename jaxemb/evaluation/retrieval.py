"""Retrieval on a folder in BEIR's layout, with the measures of trec_eval."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxemb.data.beir import check_known, read_judged
from jaxemb.data.documents import read_documents
from jaxemb.evaluation.scores import Compared, Measure, Outcomes, Score, judge
from jaxemb.io.reading import Decoding
from jaxemb.progress import Meter
from jaxemb.retrieval.bm25 import BM25, write_bm25
from jaxemb.retrieval.collection import Collection
from jaxemb.retrieval.columns import Columns
from jaxemb.retrieval.dense import Dense, Encoder, write_dense
from jaxemb.retrieval.ranking import rank

METRICS = ("ndcg@10", "recall@100", "mrr@10")

_DEPTH, _LONGEST_TIE, _QUERIES_AT_ONCE = 100, 10_000, 256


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
        corpus, self._queries, self._judged = read_judged(name, decoding, text_field)
        documents = read_documents(corpus, decoding, text_field=text_field)
        self._collection = stored = Collection.write(Columns(), documents, str(corpus))
        named = {id_: None for grades in self._judged.values() for id_ in grades}
        present = named.keys() & map(stored.id, range(len(stored)))
        unknown = [id_ for id_ in named if id_ not in present]
        check_known(unknown, len(named), "documents", corpus, "They count as not found.")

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
            dense = Dense(columns, dim, encoder.weight(self._collection))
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
