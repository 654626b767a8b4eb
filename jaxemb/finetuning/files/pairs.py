"""The files of --task embed: texts that belong together, rated pairs, or texts with a class."""

import dataclasses
import itertools
import logging
import random
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from jaxemb.data.beir import check_known, read_judged
from jaxemb.data.documents import read_documents
from jaxemb.errors import JaxembError, excerpt, plural
from jaxemb.finetuning.files import names
from jaxemb.finetuning.files.columns import (
    is_id,
    is_prose,
    mark_in,
    sampled_columns,
    say_if_some_are_left,
)
from jaxemb.finetuning.files.examples import (
    BadRow,
    Example,
    Examples,
    Wanted,
    collect,
    is_list,
    number_in,
    text_of,
)
from jaxemb.finetuning.files.labels import with_final_labels
from jaxemb.finetuning.files.ratings import are_ratings_in_words, warn_if_reversed, with_ratings
from jaxemb.finetuning.files.rows import examples_of_table
from jaxemb.finetuning.files.tables import Table
from jaxemb.io.reading import Decoding
from jaxemb.io.records import is_missing, unprinted
from jaxemb.io.tables import Row, plain_name
from jaxemb.task import Task

_ID = re.compile(r"(.+[ _-]|q|query|doc|document|passage)ids?", re.IGNORECASE)

log = logging.getLogger(__name__)


def pairs_of_table(table: Table, wanted: Wanted) -> Examples:
    """Each file is told by its own columns, so that a dev file may be of another kind."""
    if not table.rows:
        raise JaxembError(f"{table.name} has no examples.")
    texts, label = _columns(table, wanted)
    if not (wanted.text_columns or table.in_order):
        say_if_some_are_left(table, texts, label)
    if label is None:
        return _together(table, texts, wanted)
    flags: Any = {
        "text_columns": ",".join(str(n + 1) for n in texts),
        "label_column": str(label + 1),
    }
    as_task = wanted._replace(task="similarity" if texts[1:] else "classify", **flags)
    table = with_ratings(table, label, wanted) if texts[1:] else table
    return examples_of_table(table, as_task)


def pairs_of_beir(name: str, decoding: Decoding) -> Examples:
    """Each query with each of its relevant documents, and those judged otherwise as negatives."""
    corpus, queries, judged = read_judged(name, decoding)
    named = dict.fromkeys(id_ for grades in judged.values() for id_ in grades)
    texts = {id_: text for id_, text in read_documents(corpus, decoding) if id_ in named}
    unknown = [id_ for id_ in named if id_ not in texts]
    check_known(unknown, len(named), "documents", corpus, "They are left out.")
    items: list[Example] = []
    for query, grades in judged.items():
        found = [(texts[id_], grade) for id_, grade in grades.items() if texts.get(id_, "").strip()]
        negatives = itertools.cycle([(text,) for text, grade in found if grade <= 0] or [()])
        relevant = (text for text, grade in found if grade > 0 and queries[query].strip())
        items += (Example((queries[query], text, *next(negatives))) for text in relevant)
    if not items:
        raise JaxembError(f"{name} has no query with a relevant document.")
    return Examples(name, items)


def kind_of(examples: Examples) -> str:
    target = examples.items[0].target
    return "pairs" if target is None else "classes" if isinstance(target, str) else "ratings"


def with_final_classes(examples: Examples, wanted: Wanted) -> Examples:
    kinds = {kind_of(examples._replace(items=[one])) for one in examples.items}
    if len(kinds) > 1:
        raise JaxembError(f"The files of {examples.name} mix {' and '.join(sorted(kinds))}.")
    is_classified = kinds == {"classes"}
    return (
        with_final_labels(examples, wanted._replace(task="classify")) if is_classified else examples
    )


def embed_task(training: Examples, dev: Examples, seed: int) -> tuple[Task, Examples]:
    """Also the training examples, in which a text of a class has been paired with another."""
    for examples in (training, dev):
        _check_differ(examples)
        if kind_of(examples) == "ratings":
            warn_if_reversed(examples)
    task = Task("embed", training_kind=kind_of(training), dev_kind=kind_of(dev))
    log.info("%s has %s.", training.name, _described(training))
    if task.training_kind == "classes":
        training = _paired(training, seed)
    return dataclasses.replace(task, texts=max(len(one.texts) for one in training.items)), training


def _columns(table: Table, wanted: Wanted) -> tuple[list[int], int | None]:
    """The texts, and the ratings or classes if there are any."""
    header, cells = table.header, sampled_columns(table)
    scores = names.matching(header, names.SCORE)
    scores += (n for n, name in enumerate(header) if names.RATING.search(plain_name(name)))

    def flagged(flag: str, given: str | None) -> list[int]:
        listed = given.split(",") if given else ()
        return [names.flagged_column(table.name, header, table.width, flag, x) for x in listed]

    def is_aside(n: int) -> bool:
        is_named_id = bool(header and _ID.fullmatch(header[n]))
        # A few different numbers are ratings if they are named so, or come last.
        may_count = len(cells) > 2 and n < len(cells) - 1 and n not in scores
        return is_named_id or not any(cells[n]) or (may_count and is_id(table, n, cells[n]))

    def are_numbers(n: int) -> bool:
        return 2 * sum(number_in(cell) is not None for cell in cells[n]) > len(cells[n])

    def are_labels(n: int) -> bool:
        are_few = len(set(cells[n])) <= len(cells[n]) / 2 and not is_prose(cells[n])
        return are_numbers(n) or are_few or are_ratings_in_words(cells[n])

    texts = flagged("--text-columns", wanted.text_columns) or _named_texts(header)
    free = [n for n in cells if n not in texts and not is_aside(n)]
    named = [n for n in scores if n in free]
    sure = [n for n in named if plain_name(header[n]) in names.SURE_LABEL]
    if texts[2:]:  # Whatever stands beside a triple is no label of it.
        labels = []
    elif texts[1:]:
        labels = sure or [n for n in named if are_numbers(n) or are_ratings_in_words(cells[n])]
        marking = [n for n in free if {*map(mark_in, cells[n])} == {True, False}]
        if marking and not (labels or wanted.text_columns or wanted.label_column):
            raise JaxembError(
                f"{table.name} has the column {excerpt(header[marking[0]])}, which may say whether "
                "a pair belongs together. If so, give it as --label-column. If all pairs do, give "
                "their columns as --text-columns."
            )
    else:
        labels = sure or [n for n in named if plain_name(header[n]) != "target" or are_labels(n)]
        labels = labels or [n for n in free[::-1] if are_labels(n)]
    label = next(iter(flagged("--label-column", wanted.label_column) or labels), None)
    is_guessed = not texts
    texts = texts or [n for n in free if n != label and not (label and free[2:] and are_numbers(n))]
    # Of several columns with unknown names, any might be the negative, or no text at all.
    in_doubt = is_guessed and bool(header) and len(texts) > 2
    if in_doubt or ((len(texts) < 2) if label is None else (len(texts) not in (1, 2))):
        needs, flags = names.NEEDS["embed"], "--text-columns and --label-column"
        listed = f"the columns {excerpt(', '.join(header), 200)}"
        has = listed if header else plural(table.width, "column")
        raise JaxembError(
            f"{table.name} has {has}, and --task embed "
            f"needs {needs.texts} and {needs.label}. Choose the columns with {flags}. For text "
            "without labels, see `jaxemb train retriever`."
        )
    return texts, label


def _named_texts(header: Any) -> list[int]:
    """A query and a positive with any negatives, or else a pair. None if names do not tell."""
    negatives = [n for n, name in enumerate(header) if names.NEGATIVE.fullmatch(plain_name(name))]
    pairs = (names.matching(header, pair) for pair in names.PAIRS)
    roles = names.matching(header, names.ANCHOR)[:1] + names.matching(header, names.POSITIVE)[:1]
    pair = next((found for found in (roles, *pairs) if len(found) == 2), [])
    return pair + negatives if pair else []


def _together(table: Table, columns: list[int], wanted: Wanted) -> Examples:
    """A cell may list several positives, each of which makes an example, or several negatives."""

    def listed(cell: Any, what: str) -> list[str]:
        parts = cell if is_list(cell := unprinted(cell)) else [cell]
        parts = [_with_title(part) for part in parts if not _is_nothing(part)]
        texts = (text_of(part, what, required=False) for part in parts)
        return [*filter(None, map(str.strip, texts))]

    def convert(row: Row) -> Example:
        if row.fault:
            raise BadRow(row.fault)
        if len(row.cells) <= columns[1] or any(str(c).strip() for c in row.cells[table.width :]):
            raise BadRow.of_width(len(row.cells), table.width)
        query, positive, *others = (row.cells[n] if row.cells[n:] else None for n in columns)
        if not (positives := listed(positive, "positive")):
            raise BadRow("has no second text")
        negatives = [text for cell in others for text in listed(cell, "negative")]
        return Example((text_of(query, "first text").strip(), *negatives), positives)

    rows = collect(table.name, ((row.place, row) for row in table.rows), convert, wanted)
    each = ((query, text, *rest) for (query, *rest), own, *_ in rows for text in own)
    return Examples(table.name, list(map(Example, each)))


def _with_title(cell: Any) -> Any:
    """A passage may be a record, as in DPR's and Tevatron's files."""
    is_passage = isinstance(cell, Mapping) and isinstance(cell.get("text"), str)
    return f"{cell.get('title') or ''} {cell['text']}" if is_passage else cell


def _is_nothing(cell: Any) -> bool:
    return not isinstance(cell, str) and is_missing(cell)


def _check_differ(examples: Examples) -> None:
    kind, items = kind_of(examples), examples.items
    if kind == "pairs":
        if len({text for one in items for text in one.texts[1:]}) < 2:
            raise JaxembError(f"{examples.name} needs at least two different second texts.")
    elif (count := len({one.target for one in items})) < 2:
        raise JaxembError(
            f"Every example in {examples.name} has the label {excerpt(str(items[0].target))}. If "
            "its pairs all belong together, remove that column."
        )
    elif kind == "classes" and count == len(items):
        raise JaxembError(f"No two texts in {examples.name} share a class. Check --label-column.")


def _described(examples: Examples) -> str:
    items, kind = examples.items, kind_of(examples)
    if kind == "classes":
        return f"{len(items):,} texts in {len({one.target for one in items}):,} classes"
    if kind == "ratings":
        ratings = [one.target for one in items]
        return f"{len(items):,} pairs, rated from {min(ratings):g} to the closest {max(ratings):g}"
    negatives = sum(len(one.texts) - 2 for one in items)
    return f"{len(items):,} pairs that belong together, and {negatives:,} hard negatives"


def _paired(examples: Examples, seed: int) -> Examples:
    """Each text with the next of its class, in a shuffled ring."""
    classes, rng = defaultdict[str, list[str]](list), random.Random(seed)
    for one in examples.items:
        classes[one.target].append(one.texts[0])
    for texts in classes.values():
        rng.shuffle(texts)
    rings = ((name, itertools.pairwise([*own, own[0]])) for name, own in classes.items())
    return examples._replace(items=[Example(pair, name) for name, ring in rings for pair in ring])
