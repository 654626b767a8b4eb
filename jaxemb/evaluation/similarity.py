"""Word similarity: Spearman's rho between cosines and people's ratings of word pairs."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemb.errors import JaxembError
from jaxemb.evaluation.labels import spearman
from jaxemb.evaluation.scores import Score, folded_rows
from jaxemb.evaluation.tables import Row, read_rows, warn_of_titles
from jaxemb.files.reading import Decoding
from jaxemb.text.tokenizers import fold
from jaxemb.vectors.table import VectorTable, unit

_RATING = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,2})?")
_COLUMN_NAMES = (
    re.compile(r"(word|w|term)[1a]"),
    re.compile(r"(word|w|term)[2b]"),
    re.compile(r"sim(ilarity|lex999)?(score)?|score|rating|relatedness|human(mean)?|mean|gold"),
)
_EXPECTED = "two words and a rating (more columns need a header with word1, word2 and score)"


class Pair(NamedTuple):
    first: str
    second: str
    rating: float


def read_pairs(path: Path, decoding: Decoding) -> list[Pair]:
    """Reads word, word, rating. Comments, and a title or header above the pairs, are skipped."""
    pairs: list[Pair] = []
    titles: list[Row] = []
    columns = None
    for row in read_rows(path, decoding, columns=3):
        if named := _named_columns(row):
            if not columns and len(pairs) == 1:  # A title, such as "Ratings, Smith, 2024".
                pairs.clear()
            columns, titles = named, []
        elif pair := _pair(row, columns):
            pairs.append(pair)
        elif not row.line.lstrip(' "').startswith("#"):
            if pairs or columns:
                raise row.refusal(path, _EXPECTED)
            titles.append(row)
    if not pairs:
        raise JaxembError(f"{path} is not a similarity file: no line has {_EXPECTED}.")
    warn_of_titles(path, titles)
    return pairs


def _named_columns(row: Row) -> list[int] | None:
    names = row.names()
    found = [
        next((column for column, name in enumerate(names) if pattern.fullmatch(name)), -1)
        for pattern in _COLUMN_NAMES
    ]
    return None if -1 in found else found


def _pair(row: Row, columns: list[int] | None) -> Pair | None:
    if columns is None:
        fields = list(itertools.dropwhile(lambda field: not field, row.fields))
    else:
        fields = [row.fields[column] for column in columns if column < len(row.fields)]
    if len(fields) != 3 or not all(fields) or not _RATING.fullmatch(fields[2]):
        return None
    if fields[0] == "#" or fields[0].startswith("# "):
        return None
    return Pair(fields[0], fields[1], float(fields[2].replace(",", ".")))


def pair_cosines(table: VectorTable, pairs: list[Pair]) -> Float[np.ndarray, " N"]:
    """NaN for a pair that is not covered."""
    rows = folded_rows(table.words)
    ids = np.array([[rows.get(fold(word), -1) for word in pair[:2]] for pair in pairs])
    covered, cosines = ids.min(axis=1) >= 0, np.full(len(pairs), np.nan)
    first, second = unit(table.vectors[ids[covered].T])
    is_same = (first == second).all(axis=1) & first.any(axis=1)  # Ties, whatever the rounding.
    cosines[covered] = np.where(is_same, 1, np.vecdot(first, second))
    return cosines


def score_similarity(table: VectorTable, pairs: list[Pair], file: str) -> Score:
    covered = ~np.isnan(cosines := pair_cosines(table, pairs))
    ratings = [pair.rating for pair in itertools.compress(pairs, covered)]
    score = spearman(cosines[covered].tolist(), ratings)
    return Score(file=file, metric="spearman", score=score, covered=len(ratings), total=len(pairs))
