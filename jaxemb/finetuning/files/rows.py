"""A table's rows as the examples of each task."""

import functools
import logging
import string
from collections.abc import Callable, Mapping
from typing import Any

from jaxemb.errors import JaxembError, excerpt, plural
from jaxemb.finetuning.files import names
from jaxemb.finetuning.files.columns import Columns, choose_columns, mark_in, one_hot_columns
from jaxemb.finetuning.files.examples import (
    WITH_LABELS,
    Answer,
    BadRow,
    Example,
    Examples,
    Wanted,
    collect,
    is_list,
    number_in,
    tags_as_learnt,
    text_of,
)
from jaxemb.finetuning.files.tables import Table
from jaxemb.io.records import is_missing, unprinted
from jaxemb.io.tables import Row, check_commas, plain_name

_COPA_QUESTIONS = {"cause": "What was the cause?", "effect": "What happened as a result?"}

log = logging.getLogger(__name__)


def examples_of_table(table: Table, wanted: Wanted) -> Examples:
    if not table.rows:
        raise JaxembError(f"{table.name} has no examples.")
    task = wanted.task
    table = a_sentence_a_row(table) if task == "tag" else table
    if task == "multilabel" and (one_hot := one_hot_columns(table, wanted)):
        listed = wanted._replace(label_column=str(one_hot[0] + 1))
        found = examples_of_table(_with_label_lists(table, one_hot), listed)
        return found._replace(label_column=wanted.label_column or "")
    label = (columns := choose_columns(table, wanted)).label
    assert label is not None
    table = without_undecided(table, label) if task == "entail" else table
    option_names, by_text = (
        _option_names(table, columns, wanted) if task == "choice" else ((), False)
    )
    convert = row_converter(table, columns, wanted, option_names, by_text)
    items = collect(table.name, ((row.place, row) for row in table.rows), convert, wanted)
    warn_if_swapped(Examples(table.name, items), wanted)
    found = Examples(table.name, items, option_names, *columns.remembered)
    if task == "similarity":
        check_commas(table.name, table.separator, _labels(table, label))
    if task not in WITH_LABELS:
        return found
    firsts = (row.cells[label] for row in table.rows[:100] if row.cells[label:])
    return found._replace(
        label_names=tuple(table.class_names.get(table.header[label], ())) if table.header else (),
        has_lists=any(is_list(unprinted(cell)) for cell in firsts),
    )


def row_converter(
    table: Table,
    columns: Columns,
    wanted: Wanted,
    option_names: tuple[str, ...] = (),
    by_text: bool = False,
) -> Callable[[Row], Example]:
    """A function that gives a row's example, or raises BadRow."""
    task, width = wanted.task, table.width
    convert = functools.partial(_sentence if task == "tag" else _texts, columns, wanted)
    if task == "choice":
        convert = functools.partial(_choice, columns, option_names, by_text)
    elif task == "qa":
        start = names.find(table.header, names.ANSWER_START)
        convert = functools.partial(_question, columns, start)
    id_ = names.id_column(table.header) if wanted.located or task == "qa" else None

    def checked(row: Row) -> Example:
        if row.fault:
            raise BadRow(row.fault)
        is_blank = row.is_bare and row.cells[0] is None and not wanted.labelled
        if is_blank or (table.separator and not row.cells):
            return Example(())
        needed = width if wanted.labelled else max(columns.texts) + 1
        if len(row.cells) < needed or any(str(cell).strip() for cell in row.cells[width:]):
            raise BadRow.of_width(len(row.cells), width)
        found = convert(cells := [*row.cells, *[None] * (width - len(row.cells))])
        if id_ is not None and not is_list(cell := cells[id_]):
            found = found._replace(
                id=""
                if is_missing(cell)
                else str(cell).removesuffix(".0" * isinstance(cell, float))
            )
        return found._replace(place=row.place) if wanted.located else found

    return checked


def warn_if_swapped(examples: Examples, wanted: Wanted) -> None:
    def asking(text: int) -> int:
        return sum(x.texts[text].rstrip().endswith(("?", "？")) for x in examples.items if x.texts)

    if wanted.task == "qa" and asking(1) > max(asking(0), len(examples.items) / 2):
        advice = "--text-columns takes the question first."
        log.warning("The contexts in %s look like questions. %s", examples.name, advice)


def _labels(table: Table, label: int) -> list[str]:
    return [str(row.cells[label]).strip() if row.cells[label:] else "" for row in table.rows]


def _with_label_lists(table: Table, columns: list[int]) -> Table:
    """The first of some one-hot columns lists the names of those that are marked."""
    header = table.header

    def listed(cells: list[Any]) -> list[Any]:
        if len(cells) < len(header):  # To be named as bad.
            return cells
        if unclear := [n for n in columns if mark_in(cells[n]) is None]:
            found = f"{excerpt(str(cells[unclear[0]]))} under {excerpt(header[unclear[0]])}"
            raise JaxembError(f"{table.name} has {found}, where a label is marked by 0 or 1.")
        labels = [header[n] for n in columns if mark_in(cells[n])]
        kept = ["" if n in columns else cell for n, cell in enumerate(cells)]
        return [*kept[: columns[0]], labels, *kept[columns[0] + 1 :]]

    rows = [row._replace(cells=listed(row.cells)) if row.cells else row for row in table.rows]
    others = ["" if n in columns else name for n, name in enumerate(header)]
    return table._replace(rows=rows, header=others)


def without_undecided(table: Table, label: int) -> Table:
    """SNLI and MNLI mark with - or -1 the pairs on which their annotators did not agree."""
    labels = _labels(table, label)
    mark = "-1" if {"0", "1", "2"} <= set(labels) else "-"
    if mark not in labels or "+" in labels or len(set(labels)) < 3:
        return table
    log.warning(
        "Skipped %s of the %s pairs in %s, whose label %s means that they have none.",
        *(f"{labels.count(mark):,}", f"{len(labels):,}", table.name, mark),
    )
    return table._replace(rows=[r for r, x in zip(table.rows, labels, strict=True) if x != mark])


def _texts(columns: Columns, wanted: Wanted, cells: list[Any]) -> Example:
    texts = tuple(_text(cells[index], "text", columns) for index in columns.texts)
    if columns.label is None:
        return Example(texts)
    cell = cells[columns.label]
    if wanted.task == "similarity":
        if (score := number_in(written := text_of(cell, "score"))) is None:
            raise BadRow(f"has {excerpt(written)} for its score, which is not a number")
        return Example(texts, score)
    if is_list(listed := unprinted(cell)):
        labels = [text_of(one, "label").strip() for one in listed]
    else:
        labels = [*filter(None, [text_of(cell, "label", required=False).strip()])]
    if wanted.task == "multilabel":
        return Example(texts, labels)
    if labels[1:]:
        raise BadRow("has several labels, which need --task multilabel")
    return Example(texts, text_of("".join(labels), "label"))


def _text(cell: Any, what: str, columns: Columns) -> str:
    """An empty text is a fault in labelled data. Otherwise it too gets its prediction."""
    return text_of(cell, what, required=columns.label is not None).strip()


def _options(columns: Columns, cells: list[Any]) -> list[Any]:
    options: list[Any] = []
    for cell in (cells[index] for index in columns.texts[1:] if index < len(cells)):
        cell = cell if columns.texts[2:] else unprinted(cell)
        cell = cell.get("text", list(cell.values())) if isinstance(cell, Mapping) else cell
        options += list(cell) if is_list(cell) else [cell]
    options = [one.get("text") if isinstance(one, Mapping) else one for one in options]
    while options and options[-1] in (None, ""):
        options.pop()
    return options


def _option_names(table: Table, columns: Columns, wanted: Wanted) -> tuple[tuple[str, ...], bool]:
    """The way of counting that fits the most labels: from 0, from 1, or from A.

    Also whether every label is an option's text. Then even one such as 1 is not its number.
    """
    assert columns.label is not None
    options = [_options(columns, row.cells) for row in table.rows]
    rows = list(zip(_labels(table, columns.label), options, strict=True))
    by_text = all(label in (str(one).strip() for one in own) for label, own in rows)
    most = max(map(len, options))
    numbers = tuple(map(str, range(most + 1)))
    ways = [numbers[:-1], numbers[1:], tuple(string.ascii_uppercase), tuple(string.ascii_lowercase)]
    if wanted.first_option is not None:
        del ways[1 - wanted.first_option]
    elif table.header and plain_name(table.header[columns.label]) in names.FROM_ONE:
        del ways[0]

    def fit(way: tuple[str, ...]) -> tuple[int, bool]:
        fitting = sum(_whole(label) in way[: len(own)] for label, own in rows)
        return fitting, way[:1] == wanted.labels[:1]

    best, second = sorted(ways, key=fit, reverse=True)[:2]
    if fit(best) == fit(second) and fit(best)[0] and not by_text:
        raise JaxembError(
            f"The labels in {table.name} may count its options from 0 or from 1, since none is 0 "
            "and none is the last. Pass --first-option 0 or 1."
        )
    return best[:most], by_text


def _whole(label: str) -> str:
    """pandas writes the numbers of a column with a gap as 1.0 and 2.0."""
    return label.removesuffix(".0")


def _choice(
    columns: Columns, option_names: tuple[str, ...], by_text: bool, cells: list[Any]
) -> Example:
    context = _text(cells[columns.texts[0]], "context", columns)
    for index in columns.sequels:
        more = text_of(cells[index], "question", required=False).strip()
        context = f"{context} {_COPA_QUESTIONS.get(more, more)}".strip()
    options = [_text(option, "option", columns) for option in _options(columns, cells)]
    if len(options) < 2:
        raise BadRow("has fewer than two options")
    if columns.label is None:
        return Example((context, *options))
    label, valid = text_of(cells[columns.label], "label").strip(), option_names[: len(options)]
    for way in (options, valid) if by_text else (valid, options):
        if (name := _whole(label) if way is valid else label) in way:
            return Example((context, *options), way.index(name))
    raise BadRow(f"has the label {excerpt(label)}, and its options are {', '.join(valid)}")


def _sentence(columns: Columns, wanted: Wanted, cells: list[Any]) -> Example:
    def listed(cell: Any, what: str) -> tuple[str, ...]:
        items = cell if is_list(cell) else text_of(cell, what).split()
        return tuple(text_of(item, what, required=what == "tags") for item in items)

    words = _list_or_text(cells[columns.texts[0]])
    if columns.label is None and not is_list(words):
        raw = text_of(words, "text", required=False)
        return Example(tuple(wanted.split(raw)), raw=raw)
    if columns.label is None:
        return Example(listed(words, "words"))
    words, tags = listed(words, "words"), listed(_list_or_text(cells[columns.label]), "tags")
    if len(words) != len(tags) or not words:
        raise BadRow(f"has {plural(len(words), 'word')} and {plural(len(tags), 'tag')}")
    return Example(words, tags_as_learnt(tags, wanted))


def _list_or_text(cell: Any) -> Any:
    return found if isinstance(found := unprinted(cell), list) else cell


def _question(columns: Columns, start: int | None, cells: list[Any]) -> Example:
    question = _text(cells[columns.texts[0]], "question", columns)
    # The context stays as it is, since answers are counted in its characters.
    context = text_of(cells[columns.texts[1]], "context", required=columns.label is not None)
    if columns.label is None:
        return Example((question, context))
    starts = None if start is None else unprinted(cells[start])
    answers = _answers(unprinted(cells[columns.label]), starts)
    return Example((question, context), tuple(answers))


def _answers(cell: Any, start: Any) -> list[Answer]:
    """From a text, SQuAD's list of records, or a record of lists. An empty list is no answer."""
    if isinstance(cell, Mapping):
        return _answers(cell.get("text"), cell.get("answer_start", cell.get("start")))
    if is_list(cell):
        starts = start if is_list(start) and len(start) == len(cell) else [None] * len(cell)
        return [answer for pair in zip(cell, starts, strict=True) for answer in _answers(*pair)]
    offset = number_in(start)
    return [Answer(text_of(cell, "answer"), None if offset is None else int(offset))]


def a_sentence_a_row(table: Table) -> Table:
    if table.in_order:
        return table._replace(rows=_of_python(table.rows))
    number = sentence_column(table)
    return table if number is None else table._replace(rows=_gathered(table, number))


def sentence_column(table: Table) -> int | None:
    """That which numbers the sentences, if the table has a word on each row."""
    number, word = (names.find(table.header, x) for x in (names.SENTENCE_ID, names.TOKENS))
    if word is None:
        return None
    words = (row.cells[word] for row in table.rows if row.cells[word:])
    return None if any(is_list(cell) or " " in str(cell).strip() for cell in words) else number


def _of_python(rows: list[Row]) -> list[Row]:
    """A list of strings is a sentence and not a row, and so is NLTK's list of (word, tag)."""
    are_pairs = all(is_list(cell) and len(cell) == 2 for row in rows for cell in row.cells)
    if are_pairs and any(len(row.cells) > 2 for row in rows):
        return [row._replace(cells=[[p[n] for p in row.cells] for n in (0, 1)]) for row in rows]
    return [
        row if row.is_bare or any(map(is_list, row.cells)) else row._replace(cells=[row.cells])
        for row in rows
    ]


def _gathered(table: Table, number: int) -> list[Row]:
    """A word on each row, with its sentence's number there or on the first word alone."""
    rows: list[Row] = []
    current: Any = None
    for row in table.rows:
        if row.fault or len(row.cells) != len(table.header):
            rows.append(row)  # To be named as bad.
            current = None
            continue
        stated = str(row.cells[number]).strip()
        if current is None or stated not in (current, "", "nan", "None"):
            rows.append(Row(row.place, [[] for _ in row.cells]))
            current = stated
        for column, cell in zip(rows[-1].cells, row.cells, strict=True):
            column.append(cell)
    return rows
