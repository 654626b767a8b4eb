"""Analogies: how often d is the word nearest to b - a + c (Mikolov et al. 2013, section 4)."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Score, SectionScore, folded_rows
from jaxemb.evaluation.tables import Row, read_rows, warn_of_titles
from jaxemb.files.reading import Decoding
from jaxemb.text.tokenizers import fold
from jaxemb.vectors.table import VectorTable, unit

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


def read_questions(path: Path, decoding: Decoding) -> list[Question]:
    """Reads `: section` lines with `a b c d` under them, or a table with named columns."""
    rows = read_rows(path, decoding, columns=4)
    for position, row in enumerate(rows[:10]):
        # `a b c d` may as well be a question, so it is a header only among other columns.
        headers = _HEADERS if len(row.fields) > 4 else _HEADERS[:2]
        if header := next((names for names in headers if set(names) <= set(row.names())), None):
            questions = _named_questions(path, row, header, rows[position + 1 :])
            break
    else:
        questions = _sectioned_questions(path, rows)
    if not questions:
        raise JaxembError(f"{path} is not an analogy file: no line has {_EXPECTED}.")
    return questions


def _named_questions(
    path: Path, header: Row, word_columns: tuple[str, ...], rows: list[Row]
) -> list[Question]:
    names = header.names()
    questions = []
    for row in rows:
        record = dict(zip(names, row.fields, strict=False))
        words = tuple(record.get(name, "") for name in word_columns)
        if not all(words):
            raise row.refusal(path, f"a word under each of {', '.join(word_columns)}")
        section = next((record[name] for name in _SECTION_COLUMNS if name in record), "")
        questions.append(Question(section, words))
    return questions


def _sectioned_questions(path: Path, rows: list[Row]) -> list[Question]:
    questions: list[Question] = []
    titles: list[Row] = []
    section = ""
    # Four words above an early first section are a title.
    first = next((n for n, row in enumerate(rows[:3]) if _SECTION_LINE.fullmatch(row.line)), 0)
    for number, row in enumerate(rows):
        if row.fields[0] == "#" or row.fields[0].startswith("# "):
            continue
        if heading := _SECTION_LINE.fullmatch(row.line):
            section = heading[1]
        elif not questions and row.fields == ["A", "B", "C", "D"]:
            continue
        elif len(row.fields) == 4 and all(row.fields) and number >= first:
            questions.append(Question(section, tuple(row.fields)))
        elif not row.line.startswith("#"):
            if questions or section:
                raise row.refusal(path, _EXPECTED)
            titles.append(row)
    if questions:
        warn_of_titles(path, titles)
    return questions


def right_answers(
    table: VectorTable, questions: list[Question], restrict: int | None
) -> Float[np.ndarray, " Q"]:
    """1 or 0, or NaN unless the four words are among the first `restrict`, as the answers are."""
    words = table.words[:restrict]
    rows = folded_rows(words)
    ids = np.array([[rows.get(fold(word), -1) for word in q.words] for q in questions])
    covered = ids.min(axis=1) >= 0
    correct = np.full(len(questions), np.nan)
    spellings = np.array([rows[fold(word)] for word in words])
    correct[covered] = _answer(unit(table.vectors[:restrict]), spellings, ids[covered])
    return correct


def score_analogies(
    questions: list[Question], correct: Float[np.ndarray, " Q"], file: str
) -> Score:
    covered = ~np.isnan(correct)

    def tally(section: str, chosen: Bool[np.ndarray, " Q"]) -> SectionScore:
        count = int(covered[chosen].sum())
        score = float(np.nansum(correct[chosen]) / count) if count else None
        return SectionScore(section=section, score=score, covered=count, total=int(chosen.sum()))

    sections = np.array([question.section for question in questions])
    whole = tally("", np.ones(len(questions), bool))
    return Score(
        file=file,
        metric="accuracy",
        score=whole["score"],
        covered=whole["covered"],
        total=whole["total"],
        sections=[
            tally(name, sections == name) for name in dict.fromkeys(sections.tolist()) if name
        ],
    )


def _answer(
    vectors: Float[np.ndarray, "V D"], spellings: Int[np.ndarray, " V"], ids: Int[np.ndarray, "Q 4"]
) -> Bool[np.ndarray, " Q"]:
    """Whether each question is answered. `spellings` joins the rows that differ only in case."""
    correct = np.zeros(len(ids), bool)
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
        correct[start : start + size] = answered & (spellings[best] == d)
    return correct
