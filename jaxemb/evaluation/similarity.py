"""Spearman's rho between cosines and people's ratings, of pairs of words or of texts."""

import itertools
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Outcomes, Score, spearman
from jaxemb.inference.embedding import Embedder, embed_texts
from jaxemb.inference.words import Lexicon
from jaxemb.io.reading import Decoding
from jaxemb.io.tables import YEAR, Row, check_commas, pass_over, plain_name, read_rows
from jaxemb.tokenizers.words import fold
from jaxemb.vectors.table import folded_rows, unit

_RATING = re.compile(r"[-+]?(\d{1,30}([.,]\d*)?|[.,]\d+)([eE][-+]?\d{1,2})?")
_COLUMN_NAMES = (
    re.compile(r"(word|w|term)[1a]"),
    re.compile(r"(word|w|term)[2b]"),
    re.compile(r"sim(ilarity|lex999)?(score)?|score|rating|relatedness|human(mean)?|mean|gold"),
)
_PART_OF_SPEECH = re.compile(r"[NVAJR]|(?i:noun|verb|adj(ective)?|adv(erb)?|nn|vb|jj|rb)|[nvajr]")
_HEAD = 100  # Rows among which a header is looked for. Comments may stand above it.
_EXPECTED = (
    "two words and a rating (several columns of numbers need a header with word1, word2 and score)"
)


class Pair(NamedTuple):
    first: str
    second: str
    rating: float


def score_similarity(lexicon: Lexicon, pairs: list[Pair], file: str) -> tuple[Score, Outcomes]:
    """Also each pair's cosine."""
    table = lexicon.to_score(fold(word) for pair in pairs for word in pair[:2])
    rows = folded_rows(table.words)
    ids = np.array([[rows.get(fold(word), -1) for word in pair[:2]] for pair in pairs])
    covered, cosines = ids.min(axis=1) >= 0, np.full(len(pairs), np.nan)
    first, second = unit(table.vectors[ids[covered].T])
    is_same = (first == second).all(axis=1) & first.any(axis=1)  # Ties, whatever the rounding.
    cosines[covered] = np.where(is_same, 1, np.vecdot(first, second))
    ratings = [pair.rating for pair in itertools.compress(pairs, covered)]
    rho = spearman(cosines[covered].tolist(), ratings)
    row = Score(file=file, metric="spearman", score=rho, covered=len(ratings), total=len(pairs))
    return row, cosines


def score_sts(embedder: Embedder, pairs: list[Pair], file: str) -> tuple[Score, Outcomes]:
    """The same for pairs of texts. One is covered unless a text's vector is zero."""
    texts = [text for pair in pairs for text in pair[:2]]
    vectors = embed_texts(embedder, texts, None, -1).astype(
        np.float64
    )  # Near ties keep their order.
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.finfo(float).tiny)
    first, second = vectors[::2], vectors[1::2]
    covered = np.asarray(first.any(axis=1) & second.any(axis=1))
    cosines = np.where((first == second).all(axis=1), 1.0, np.vecdot(first, second))
    ratings = [pair.rating for pair in itertools.compress(pairs, covered)]
    rho = spearman(cosines[covered].tolist(), ratings)
    row = Score(file=file, metric="spearman", score=rho, covered=len(ratings), total=len(pairs))
    return row, np.where(covered, cosines, np.nan)


def read_pairs(path: Path, decoding: Decoding) -> list[Pair]:
    """Reads word, word, rating. Comments, and a title or header above the pairs, are skipped."""
    rows, separator = read_rows(path, decoding, columns=3)
    if rows[1:] and rows[0].line.startswith("0 1 2") and not all(map(_is_rating, rows[1].cells)):
        del rows[0]  # pandas' names for columns that have none.
    named = next(filter(None, (_named_columns(row.cells) for row in rows[:_HEAD])), None)
    columns, has_begun = named or _unnamed_columns(path, rows), False
    found, titles = list[list[str]](), list[Row]()
    for row in rows:
        if own := _named_columns(row.cells):
            columns, has_begun = own, True
        elif row.cells[0] == "#" or row.cells[0].startswith("# "):
            continue
        elif (cells := _pair(row, columns, exact=not named)) and not (
            named and not has_begun and YEAR.fullmatch(cells[2])
        ):
            found.append(cells)
        elif not row.line.startswith("#"):
            if found or has_begun:
                raise row.refusal(path, _EXPECTED)
            titles.append(row)
    if not found:
        raise JaxembError(f"{path} is not a similarity file: no line has {_EXPECTED}.")
    pass_over(path, titles)
    check_commas(path, separator, (rating for _, _, rating in found))
    return [Pair(first, second, float(rating.replace(",", "."))) for first, second, rating in found]


def _named_columns(cells: list[str]) -> list[int] | None:
    names = list(map(plain_name, cells))
    found = [
        next((column for column, name in enumerate(names) if pattern.fullmatch(name)), -1)
        for pattern in _COLUMN_NAMES
    ]
    return None if -1 in found else [*found, len(cells)]


def _unnamed_columns(path: Path, rows: list[Row]) -> list[int]:
    """The two words, the one column of numbers after them, and how many columns there are."""
    data = [row.cells for row in rows if row.cells[2:] and not row.line.startswith("#")]
    width = statistics.mode([len(cells) for cells in data] or [3])
    columns = list(zip(*(cells for cells in data if len(cells) == width), strict=True))
    filled = [n for n, column in enumerate(columns) if any(column)]
    if len(filled) <= 3:
        return [*(filled if filled[2:] else range(3)), width]
    numbers = [n for n in filled if 2 * sum(map(_is_rating, columns[n])) > len(columns[n])]
    words, ratings = [n for n in filled if n not in numbers], [n for n in numbers if n > 1]
    words = [n for n in words if not all(map(_PART_OF_SPEECH.fullmatch, columns[n]))]
    words = words or [n for n in numbers if n < 2]  # Pairs of ids.
    variety = [len(set(columns[n])) for n in words]
    is_clear = len(ratings) == 1 and words[1:] and words[1] < ratings[0]
    if is_clear and max([0, *variety[2:]]) <= 2 * min(variety[:2]):
        return [*words[:2], *ratings, width]
    raise JaxembError(f"{path} is not a similarity file: no line has {_EXPECTED}.")


def _is_rating(cell: str) -> bool:
    return bool(_RATING.fullmatch(cell))


def _pair(row: Row, columns: list[int], *, exact: bool) -> list[str] | None:
    *indices, width = columns
    cells = [row.cells[n] for n in indices if n < len(row.cells)]
    fits = len(cells) == 3 and all(cells) and not (exact and len(row.cells) > width)
    return cells if fits and _is_rating(cells[2]) else None
