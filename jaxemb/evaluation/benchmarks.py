"""The files that `evaluate` is given. All are read before any is scored, to fail fast."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.errors import JaxembError
from jaxemb.evaluation.analogy import Question, read_questions, right_answers, score_analogies
from jaxemb.evaluation.scores import Score
from jaxemb.evaluation.similarity import Pair, read_pairs, score_similarity
from jaxemb.evaluation.wic import Exam, files_in, read_wic, with_training
from jaxemb.inference.lexicon import Lexicon
from jaxemb.io.buckets import readable_path
from jaxemb.io.reading import Decoding, PathLike
from jaxemb.tokenizers.words import fold
from jaxemb.vectors.table import VectorTable

Files = PathLike | Iterable[PathLike]

log = logging.getLogger(__name__)


class Benchmarks(NamedTuple):
    similarity: list[tuple[str, list[Pair]]]
    analogy: list[tuple[str, list[Question]]]
    wic: list[Exam]


def read_benchmarks(
    similarity: Files, analogy: Files, wic: Files, wic_train: PathLike | None, decoding: Decoding
) -> Benchmarks:
    found = Benchmarks(
        [(name, read_pairs(path, decoding)) for name, path in _named(similarity)],
        [(name, read_questions(path, decoding)) for name, path in _named(analogy)],
        [_wic_task(name, path, wic_train, decoding) for name, path in _named(wic)],
    )
    if wic_train is not None and not found.wic:
        raise JaxembError("--wic-train chooses the threshold for --wic, so give that too.")
    return found


def score_words(lexicon: Lexicon, files: Benchmarks, restrict: int) -> list[Score]:
    rows = []
    for name, pairs in files.similarity:
        rows.append(score_similarity(table_for(lexicon, pairs), pairs, name))
    for name, asked in files.analogy:
        correct = right_answers(lexicon.to_search(), asked, restrict or None)
        rows.append(score_analogies(asked, correct, name))
    for row in rows:
        if not row["covered"]:
            log.warning(
                "The model has the words of no item in %s. Check its columns and language.",
                row["file"],
            )
    return rows


def table_for(lexicon: Lexicon, pairs: list[Pair]) -> VectorTable:
    return lexicon.to_score(fold(word) for pair in pairs for word in pair[:2])


def each_task_file(given: Any) -> list[Any]:
    """One file, several, or examples that are in no file."""
    if given is None or isinstance(given, str | os.PathLike):
        return [] if given is None else [given]
    if not isinstance(given, list | tuple | Iterator):
        return [given]
    given = list(given)
    return given if all(isinstance(one, str | os.PathLike) for one in given) else [given]


def _named(files: Files) -> list[tuple[str, Path]]:
    listed = [files] if isinstance(files, str | os.PathLike) else files
    return [(os.fspath(file), readable_path(file)) for file in listed]


def _wic_task(name: str, path: Path, training: PathLike | None, decoding: Decoding) -> Exam:
    if path.is_dir():
        path, own = files_in(path)
        name, training = str(path), own if training is None else training
    task = Exam(name, read_wic(path, decoding))
    if training is None:
        return task
    return with_training(task, os.fspath(training), read_wic(readable_path(training), decoding))
