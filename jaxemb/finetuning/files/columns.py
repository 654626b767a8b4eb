"""Which columns hold the texts and the label: by the user's flags, by name, or by content."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxemb.errors import JaxembError, excerpt, plural
from jaxemb.finetuning.files import names
from jaxemb.finetuning.files.examples import Wanted, is_list, meaning, number_in
from jaxemb.finetuning.files.tables import Table
from jaxemb.io.records import is_missing
from jaxemb.io.tables import plain_name

_SAMPLE = 2000
_PROSE_BYTES = 12  # A column of texts has more in a cell, on average.
_MARKS: dict[object, bool] = {1: True, "true": True, "yes": True, "x": True}
_MARKS |= {0: False, "false": False, "no": False, "": False}

log = logging.getLogger(__name__)


class Columns(NamedTuple):
    """Indices of cells. A choice's `sequels`, such as its question, follow its context."""

    texts: list[int]
    label: int | None
    sequels: Sequence[int] = ()
    remembered: tuple[str, str] = ("", "")  # As flags, if the names do not tell.


def choose_columns(table: Table, wanted: Wanted) -> Columns:
    # Numbers from the training file say nothing of a file that names its columns.
    is_named = bool(_named_texts(table, wanted, None)[0])
    usual = [
        "" if is_named and flag.replace(",", "").isdecimal() else flag
        for flag in (wanted.usual_text_columns, wanted.usual_label_column)
    ]
    texts = _flagged(table, "--text-columns", wanted.text_columns, usual[0])
    labels = _flagged(table, "--label-column", wanted.label_column, usual[1])
    label = labels[0] if labels else _named_label(table, wanted)
    is_told, sequels = bool(texts and (labels or not wanted.labelled)), list[int]()
    if by_name := not texts:
        texts, sequels = _named_texts(table, wanted, label)
    if not texts or (wanted.labelled and label is None):
        by_name = by_name and not table.header
        texts, label = _by_content(table, wanted, texts, label)
    if len(texts) not in _counts(wanted) or label in texts:
        raise _refusal(table, wanted)
    if not is_told and not table.in_order:
        say_if_some_are_left(
            table, [texts[0], *sequels, *texts[1:]], label, reads_label=wanted.labelled
        )
    remembered = (
        "" if by_name else _spelt(table, texts),
        _spelt(table, [label]) if label is not None and (labels or table.header) else "",
    )
    return Columns(texts, label if wanted.labelled else None, sequels, remembered)


def one_hot_columns(table: Table, wanted: Wanted) -> list[int]:
    """Those that --label-column lists, or else all that only mark rows, if none is named."""
    given = [*filter(None, (wanted.label_column or wanted.usual_label_column).split(","))]
    if given[1:] and not table.header:
        raise JaxembError(f"{table.name} needs a header, to name the labels of --label-column.")
    if given[1:]:
        return _flagged(table, "--label-column", ",".join(given), "")

    def marks_rows(column: int) -> bool:
        """A few other values are faults, and do not make it something else."""
        marks = [mark_in(row.cells[column]) for row in table.rows if row.cells[column:]]
        return marks.count(None) < len(marks) / 2 and (True in marks or None not in marks)

    plain = list(map(plain_name, table.header))
    marking = [n for n, name in enumerate(plain) if name not in names.IDS and marks_rows(n)]
    has_own = any(name in names.SURE_LABEL and n not in marking for n, name in enumerate(plain))
    return marking if marking[1:] and not (given or has_own) else []


def mark_in(cell: Any) -> bool | None:
    """Whether a one-hot cell is set. None if it is no such cell."""
    return False if is_missing(cell) else _MARKS.get(meaning(str(cell).strip()))


def _counts(wanted: Wanted) -> Sequence[int]:
    """How many columns of text an example may have."""
    return [wanted.texts] if wanted.texts else names.NEEDS[wanted.task].counts


def _flagged(table: Table, flag: str, given: str | None, usual: str) -> list[int]:
    """The columns that a flag lists, or else those of training, if they are all there."""
    header, width = table.header, table.width
    if given:
        return [names.flagged_column(table.name, header, width, flag, x) for x in given.split(",")]
    found: list[Any] = [names.column_named(header, width, x.strip()) for x in usual.split(",")]
    return found if usual and None not in found else []


def _named_label(table: Table, wanted: Wanted) -> int | None:
    candidates = names.NEEDS[wanted.task].label_names
    is_sure = names.matching(table.header, names.SURE_LABEL)
    if wanted.labelled and candidates is names.LABEL and not is_sure:
        rivals = [name for name in table.header if plain_name(name) in candidates]
        if rivals[1:]:
            raise JaxembError(
                f"{table.name} has several columns that could be its labels: "
                f"{excerpt(', '.join(rivals))}. Choose one with --label-column."
            )
    return names.find(table.header, candidates)


def _named_texts(table: Table, wanted: Wanted, label: int | None) -> tuple[list[int], list[int]]:
    """The texts, and a choice's sequels."""
    plain = list(map(plain_name, table.header))

    def first(candidates: Sequence[str]) -> list[int]:
        return [index for index in names.matching(plain, candidates) if index != label][:1]

    def fitting(pattern: re.Pattern[str]) -> list[int]:
        return [index for index, name in enumerate(plain) if pattern.fullmatch(name)]

    if wanted.task == "tag":
        return first(names.WORDS), []
    context, question = first(names.CONTEXT), first(names.QUESTION)
    if wanted.task == "qa":
        return question + context if question and context else [], []
    if wanted.task == "choice":
        options = first(names.OPTIONS) or fitting(names.OPTION)
        stems = (context or fitting(names.STORY)) + question
        return (stems[:1] + options, stems[1:]) if stems and options else ([], [])
    pairs = (first([a]) + first([b]) for a, b in names.PAIRS)
    found = [*(pair for pair in pairs if len(pair) == 2), first(names.TEXT)]
    if found[1:] and {1, 2} <= {*_counts(wanted)} and found[-1] and found[-1][0] not in found[0]:
        if plain[found[-1][0]] != "text":  # One text and a pair both have their usual names.
            raise _refusal(table, wanted)
        return found[-1], []
    return next((texts for texts in found if len(texts) in _counts(wanted)), []), []


def sampled_columns(table: Table) -> dict[int, list[str]]:
    """The cells of some whole rows."""
    width = table.width
    rows = [row.cells for row in table.rows if len(row.cells) >= width]
    rows = rows[:: 1 + len(rows) // _SAMPLE]
    return {index: [str(row[index]).strip() for row in rows] for index in range(width)}


def _by_content(
    table: Table, wanted: Wanted, texts: list[int], label: int | None
) -> tuple[list[int], int | None]:
    width, counts = table.width, _counts(wanted)
    if table.in_order and not texts and label is None:
        has_label = wanted.labelled or _ends_with_labels(table, wanted)
        return list(range(width - has_label)), width - 1 if has_label else None
    cells = sampled_columns(table)
    if not cells.get(0) or (wanted.task in ("tag", "qa") and table.header):
        raise _refusal(table, wanted)
    if width == 4 and set(cells[1]) <= {"0", "1"} and max(map(len, cells[2])) <= 2 and not texts:
        return [3], 1 if label is None else label  # CoLA: a source, a label, a mark, a sentence.
    free = [index for index in cells if index not in (*texts, label) and any(cells[index])]
    if table.header:
        free = [index for index in free if plain_name(table.header[index]) not in names.IDS[1:]]
    if len(free) > (0 if texts else min(counts)) + (wanted.labelled and label is None):
        free = [index for index in free if not is_id(table, index, cells[index])]
    if label is None and (wanted.labelled or len(free) > min(counts)):
        label = _label_among({index: cells[index] for index in free}, wanted, has_texts=bool(texts))
    if not texts:
        texts = [index for index in free if index != label]
        if len(texts) > min(counts) and wanted.task != "choice":
            texts = [index for index in texts if is_prose(cells[index])]
    if wanted.labelled and label is None:
        raise _refusal(table, wanted)
    return texts, label


def _ends_with_labels(table: Table, wanted: Wanted) -> bool:
    """For Python's rows that are to be predicted, which may be those of training."""
    if wanted.task in ("tag", "qa"):
        return table.width - 1 == max(_counts(wanted))
    lasts = [row.cells[-1] for row in table.rows if row.cells]
    are_labels = sum(
        not isinstance(cell, str) or cell in wanted.labels or number_in(cell) is not None
        for cell in lasts
        if not is_list(cell) or wanted.task == "multilabel"
    )
    has_room = table.width - 1 in _counts(wanted)
    if wanted.task == "choice":  # Its options may be numbers, and must be at least two.
        firsts = [row.cells[1] for row in table.rows if row.cells[1:]]
        has_texts = any(number_in(cell) is None for cell in firsts)
        has_room = has_room and has_texts and (table.width > 3 or any(map(is_list, firsts)))
    return has_room and are_labels >= len(lasts) / 2


def is_id(table: Table, index: int, cells: list[str]) -> bool:
    if table.header and plain_name(table.header[index]) in names.IDS:
        return True
    return len(set(cells)) == len(cells) > 2 and all(map(str.isdecimal, cells))


def _size(cells: list[str]) -> float:
    return len("".join(cells).encode(errors="replace")) / len(cells)


def is_prose(cells: list[str]) -> bool:
    has_words = any(" " in cell or not cell.isascii() for cell in cells)
    return has_words and _size(cells) > _PROSE_BYTES and len(set(cells)) > len(cells) / 20


def _label_among(columns: dict[int, list[str]], wanted: Wanted, *, has_texts: bool) -> int | None:
    """The one column that can be the label. None if there are several, or none."""

    def mostly(cells: list[str], test: Callable[[str], object]) -> bool:
        return sum(bool(test(cell)) for cell in cells) >= len(cells) / 2

    if wanted.task == "similarity":
        found = [n for n in columns if mostly(columns[n], lambda c: number_in(c) is not None)]
        fractional = [n for n in found if not all(map(str.isdecimal, columns[n]))]
        found = fractional or found
    elif wanted.task == "qa":
        found = list(columns)[2:]
    else:
        found = [n for n in columns if mostly(columns[n], wanted.labels.__contains__)]
        if not found and (learnt := {*map(meaning, wanted.labels)}):
            found = [n for n in columns if mostly(columns[n], lambda c: meaning(c) in learnt)]
    if not found and wanted.labelled and wanted.task != "similarity":
        found = [n for n in columns if not is_prose(columns[n])]
        needed = 1 if has_texts else min(_counts(wanted)) + 1
        if wanted.task == "choice" or len(columns) <= needed:
            by_variety = sorted(columns, key=lambda n: _size(columns[n]) * len(set(columns[n])))
            found = by_variety[:1]
    return found[0] if len(found) == 1 else None


def say_if_some_are_left(
    table: Table, texts: list[int], label: int | None, *, reads_label: bool = True
) -> None:
    left = set(range(table.width)) - {*texts, label}
    if table.header:
        left = {index for index in left if plain_name(table.header[index]) not in names.ASIDE}
    if left:
        is_read = reads_label and label is not None
        of_label = f", and the label from {_spelt(table, [label or 0])}" if is_read else ""
        log.info(
            "%s: the text is read from column %s%s.", table.name, _spelt(table, texts), of_label
        )


def _spelt(table: Table, indices: Sequence[int]) -> str:
    """As a flag would give them."""
    usable = [name if name and "," not in name else "" for name in table.header]
    return ",".join((usable and usable[index]) or str(index + 1) for index in indices)


def _refusal(table: Table, wanted: Wanted) -> JaxembError:
    needs = names.NEEDS[wanted.task]
    texts = {1: "a text", 2: "a pair of texts"}.get(wanted.texts, needs.texts)
    needed = f"{texts}, and {needs.label}" if wanted.labelled else texts
    if table.header:
        has = f"the columns {excerpt(', '.join(table.header), 200)}"
    else:
        first = ", ".join(excerpt(str(cell), 20) for cell in table.rows[0].cells[:8])
        has = f"{plural(table.width, 'column')} ({table.rows[0].place}: {first})"
    flags = "--text-columns" + " and --label-column" * wanted.labelled
    if wanted.task == "classify" and wanted.labelled and one_hot_columns(table, wanted):
        flags += ". A column for each label needs --task multilabel"
    return JaxembError(
        f"{table.name} has {has}, and --task {wanted.task} needs {needed}. Check the task, or "
        f"choose the columns by name or number with {flags}."
    )
