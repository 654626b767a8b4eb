"""Analogies: how often d is the word nearest to b - a + c (Mikolov et al. 2013, section 4)."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Outcomes, Score
from jaxemb.inference.words import Lexicon
from jaxemb.io.reading import Decoding
from jaxemb.io.tables import Row, find_header, pass_over, plain_name, read_rows
from jaxemb.tokenizers.words import fold
from jaxemb.vectors.table import folded_rows, unit

_HEADERS = (
    ("word1", "word2", "word3", "target"),
    ("word1", "word2", "word3", "word4"),
    ("a", "b", "c", "d"),
)
_SECTION_COLUMNS = ("type", "section", "category", "relation")
_SECTION_LINE = re.compile(r'[\s"]*:\s*(.*?)[\s",;]*')
_EXPECTED = "four words (more columns need a header with word1, word2, word3 and target)"
_SCORES_AT_ONCE = 1 << 24


class Question(NamedTuple):
    section: str
    words: tuple[str, ...]


def score_analogies(
    lexicon: Lexicon, questions: list[Question], file: str, restrict: int | None
) -> tuple[Score, Outcomes]:
    """Also whether each is right. Only the first `restrict` words are asked about, or answers."""
    table = lexicon.to_search()
    rows = folded_rows(words := table.words[:restrict])
    ids = np.array([[rows.get(fold(word), -1) for word in q.words] for q in questions])
    covered, right = ids.min(axis=1) >= 0, np.full(len(questions), np.nan)
    spellings = np.array([rows[fold(word)] for word in words])
    right[covered] = _answer(unit(table.vectors[:restrict]), spellings, ids[covered])

    def tally(outcomes: Outcomes) -> Any:
        count = int((~np.isnan(outcomes)).sum())
        score = float(np.nansum(outcomes) / count) if count else None
        return {"score": score, "covered": count, "total": len(outcomes)}

    sections = np.array([question.section for question in questions])
    names = filter(None, dict.fromkeys(sections.tolist()))
    row = {"file": file, "metric": "accuracy"} | tally(right)
    row["sections"] = [{"section": name} | tally(right[sections == name]) for name in names]
    return row, right


def read_questions(path: Path, decoding: Decoding) -> list[Question]:
    """Reads `: section` lines with `a b c d` under them, or a table with named columns."""
    rows, _ = read_rows(path, decoding, columns=4)
    if (header := find_header(rows, _word_columns)) is None:
        questions = _sectioned_questions(path, rows)
    else:
        names = list(map(plain_name, rows[header].cells))
        above = [row for row in rows[:header] if len(row.cells) == len(names) and all(row.cells)]
        questions = [_named_question(path, row, names) for row in above + rows[header + 1 :]]
    if not questions:
        raise JaxembError(f"{path} is not an analogy file: no line has {_EXPECTED}.")
    return questions


def _word_columns(names: list[str]) -> tuple[str, ...]:
    # `a b c d` may as well be a question, so it is a header only among other columns.
    headers = _HEADERS if len(names) > 4 else _HEADERS[:2]
    return next((header for header in headers if set(header) <= set(names)), ())


def _named_question(path: Path, row: Row, names: list[str]) -> Question:
    record, columns = dict(zip(names, row.cells, strict=False)), _word_columns(names)
    if not all(words := tuple(record.get(name, "") for name in columns)):
        raise row.refusal(path, f"a word under each of {', '.join(columns)}")
    return Question(next((record[name] for name in _SECTION_COLUMNS if name in record), ""), words)


def _sectioned_questions(path: Path, rows: list[Row]) -> list[Question]:
    questions, titles, section = list[Question](), list[Row](), ""
    first = next((n for n, row in enumerate(rows[:3]) if _SECTION_LINE.fullmatch(row.line)), 0)
    for number, row in enumerate(rows):
        if row.cells[0] == "#" or row.cells[0].startswith("# "):
            continue
        # Above the first section, a title shows by its capital, which a question's c has too.
        is_title = (
            number < first and row.line[0].isupper() and not "".join(row.cells[2:3]).istitle()
        )
        if heading := _SECTION_LINE.fullmatch(row.line):
            section = heading[1]
        elif not questions and row.cells == ["A", "B", "C", "D"]:
            continue
        elif len(row.cells) == 4 and all(row.cells) and not is_title:
            questions.append(Question(section, tuple(row.cells)))
        elif not row.line.startswith("#"):
            if questions or section:
                raise row.refusal(path, _EXPECTED)
            titles.append(row)
    if questions:
        pass_over(path, titles)
    return questions


def _answer(
    vectors: Float[np.ndarray, "V D"], spellings: Int[np.ndarray, " V"], ids: Int[np.ndarray, "Q 4"]
) -> Bool[np.ndarray, " Q"]:
    """Whether each question is answered. `spellings` joins the rows that differ only in case."""
    right = np.zeros(len(ids), bool)
    variants = np.flatnonzero(spellings != np.arange(len(spellings)))
    size = max(1, _SCORES_AT_ONCE // len(vectors))
    for start in range(0, len(ids), size):
        a, b, c, d = ids[start : start + size].T
        scores = (vectors[b] - vectors[a] + vectors[c]) @ vectors.T
        for given in (a, b, c):
            scores[np.arange(len(given)), given] = -np.inf
            question, variant = np.nonzero(given[:, None] == spellings[variants])
            scores[question, variants[variant]] = -np.inf
        best = scores.argmax(axis=1)
        answered = np.isfinite(scores[np.arange(len(best)), best])
        right[start : start + size] = answered & (spellings[best] == d)
    return right
