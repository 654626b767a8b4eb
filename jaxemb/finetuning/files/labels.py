"""Labels as files write them: several in a cell, one in each column, by number, or misspelt."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from jaxemb.errors import JaxembError, excerpt
from jaxemb.finetuning.files import names
from jaxemb.finetuning.files.examples import BadRow, Examples, Wanted, meaning, text_of
from jaxemb.finetuning.files.tables import Table, is_list
from jaxemb.io.records import is_missing, unprinted
from jaxemb.io.tables import plain_name
from jaxemb.tokenizers.words import fold

WITH_LABELS = ("classify", "multilabel", "entail", "tag")

_SEPARATORS, _WHOLE = ",;|", "none"
_LOOSE = " /+"  # These may part labels too, but many a single label has them.
_MARKS: dict[object, bool] = {1: True, "true": True, "yes": True, "x": True}
_MARKS |= {0: False, "false": False, "no": False, "": False}

log = logging.getLogger(__name__)


def listed_labels(cell: Any) -> list[str]:
    """Those of a list, which may be printed, or else the cell's one text, if it is not empty."""
    found = cell if is_list(cell) else unprinted(cell)
    if not is_list(found):
        return list(filter(None, [text_of(cell, "label", required=False).strip()]))
    return [text_of(one, "label").strip() for one in found]


def only_label(cell: Any) -> str:
    if len(found := listed_labels(cell)) > 1:
        raise BadRow("has several labels, which need --task multilabel")
    return text_of("".join(found), "label")


def _mark(cell: Any) -> bool | None:
    return False if is_missing(cell) else _MARKS.get(meaning(str(cell).strip()))


def one_hot_columns(table: Table, wanted: Wanted) -> list[int]:
    """Those that --label-column lists, or else all that only mark rows, if none is named."""
    plain = list(map(plain_name, table.names or ()))
    given = [
        plain_name(name)
        for name in (wanted.label_column or wanted.usual_label_column).split(",")
        if name
    ]
    if given[1:]:
        numbers = [str(n) for n in range(1, len(plain) + 1)]
        if absent := [name for name in given if name not in plain + numbers]:
            raise JaxembError(
                f"{table.name} has no column {excerpt(absent[0])} for --label-column."
            )
        return [plain.index(name) if name in plain else int(name) - 1 for name in given]

    def marks_rows(column: int) -> bool:
        """A few other values are faults, and do not make it something else."""
        marks = [_mark(row.cells[column]) for row in table.rows if row.cells[column:]]
        return marks.count(None) < len(marks) / 2 and (True in marks or None not in marks)

    marking = [n for n, name in enumerate(plain) if name not in names.IDS and marks_rows(n)]
    has_own = any(name in names.SURE_LABEL and n not in marking for n, name in enumerate(plain))
    return marking if marking[1:] and not (given or has_own) else []


def with_label_lists(table: Table, columns: list[int]) -> Table:
    """The first of some one-hot columns lists the names of those that are marked."""
    header = table.names or []

    def listed(cells: list[Any]) -> list[Any]:
        if len(cells) < len(header):  # To be named as bad.
            return cells
        if unclear := [n for n in columns if _mark(cells[n]) is None]:
            found = f"{excerpt(str(cells[unclear[0]]))} under {excerpt(header[unclear[0]])}"
            raise JaxembError(f"{table.name} has {found}, where a label is marked by 0 or 1.")
        labels = [header[n] for n in columns if _mark(cells[n])]
        kept = ["" if n in columns else cell for n, cell in enumerate(cells)]
        return [*kept[: columns[0]], labels, *kept[columns[0] + 1 :]]

    rows = [row._replace(cells=listed(row.cells)) if row.cells else row for row in table.rows]
    others = ["" if n in columns else name for n, name in enumerate(header)]
    return table._replace(rows=rows, names=others)


def with_final_labels(examples: Examples, wanted: Wanted) -> Examples:
    """Parts them, names numbered ones, and spells each as the model or most of the file does."""
    if not wanted.labelled or wanted.task not in WITH_LABELS:
        return examples
    has_several, name = wanted.task in ("multilabel", "tag"), examples.name
    cells = Counter(
        x for one in examples.items for x in (one.target if has_several else [one.target])
    )
    parts = _parting(name, cells, wanted, examples.has_lists)
    given = [one.strip() for one in wanted.label_names.split(",")] if wanted.label_names else ()
    by_number = tuple(given or examples.label_names or wanted.usual_label_names)
    named = {cell: [_named(name, part, by_number) for part in parts(cell)] for cell in cells}
    counts = Counter[str]()
    for cell, labels in named.items():
        counts.update(dict.fromkeys(labels, cells[cell]))
    spelling = (
        {label: label for label in counts}
        if wanted.task == "tag"
        else _spellings(name, counts, wanted)
    )
    final = {cell: [spelling[label] for label in labels] for cell, labels in named.items()}

    def target(own: Any) -> Any:
        if not has_several:
            return final[own][0]
        found = tuple(label for cell in own for label in final[cell])
        return found if wanted.task == "tag" else tuple(sorted(set(found)))

    items = [one._replace(target=target(one.target)) for one in examples.items]
    return examples._replace(items=items, label_names=by_number)


def _parting(
    name: str, cells: Iterable[str], wanted: Wanted, has_lists: bool
) -> Callable[[str], list[str]]:
    def take_tokens(separator: str) -> Callable[[str], list[str]]:
        return lambda cell: [part for one in cell.split(separator) if (part := one.strip())]

    new = [cell for cell in cells if cell not in wanted.labels]
    chosen = wanted.label_separator
    if wanted.task == "multilabel" and chosen not in (None, _WHOLE):
        return take_tokens(chosen or "")
    if wanted.task == "tag" or chosen or has_lists:
        return lambda cell: [cell]
    present = [one for one in _SEPARATORS if any(one in cell for cell in new)]
    if wanted.task != "multilabel":
        listing = [_overlap(new, take_tokens(x)) for x in present] + [
            _reordered(new, take_tokens(x)) for x in _LOOSE
        ]
        if example := not wanted.labels and next(filter(None, listing), None):
            raise JaxembError(
                f"{name} has labels such as {excerpt(example)}, which list several. Pass --task "
                f"multilabel, or --label-separator {_WHOLE} if each is one class."
            )
    elif present[1:] or (
        not present and (present := [x for x in _LOOSE if _overlap(new, take_tokens(x))])
    ):
        doubt = " or ".join(map(repr, present))
        raise JaxembError(
            f"In {name}, {doubt} may part the labels of a cell. Give --label-separator, which may "
            f"be {_WHOLE}."
        )
    elif present:
        return lambda cell: [cell] if cell in wanted.labels else take_tokens(present[0])(cell)
    return lambda cell: [cell]


def _reordered(cells: list[str], parts: Callable[[str], list[str]]) -> str | None:
    """A cell that lists another's labels in another order."""
    orders = {tuple(parts(cell)): cell for cell in cells}
    sets = Counter(map(frozenset, orders))
    return next(
        (cell for own, cell in orders.items() if own[1:] and sets[frozenset(own)] > 1), None
    )


def _overlap(cells: list[str], parts: Callable[[str], list[str]]) -> str | None:
    """A cell that lists another's labels: in another order, or with more."""
    sets = {frozenset(parts(cell)): cell for cell in cells}
    for own, cell in sets.items():
        if len(own) > 1 and any(own - {one} in sets or frozenset([one]) in sets for one in own):
            return cell
    return _reordered(cells, parts)


def _named(name: str, label: str, by_number: tuple[str, ...]) -> str:
    if not (by_number and label.isdecimal()) or label in by_number:
        return label
    if len(label) > 9 or int(label) >= len(by_number):
        raise JaxembError(
            f"{name} has the label {excerpt(label)}, and there are only {len(by_number)} names, "
            "which count from 0. Check --label-names."
        )
    return by_number[int(label)]


def _spellings(name: str, counts: Counter[str], wanted: Wanted) -> dict[str, str]:
    """`Good` and `good` are one label, as are 1 and 1.0. `A` and `a`, or 1.1 and 1.10, are two."""
    if wanted.labels:
        learnt = {meaning(label): label for label in reversed(wanted.labels)}
        return {x: x if x in wanted.labels else learnt.get(meaning(x), x) for x in counts}
    firsts: dict[str, str] = {}

    def plain(label: str) -> str:
        return (
            label if label.isalpha() and not label[1:] else re.sub(r"(?<=\d)\.0$", "", fold(label))
        )

    found = {label: firsts.setdefault(plain(label), label) for label, _ in counts.most_common()}
    if other := next((label for label in found if found[label] != label), None):
        log.info(
            "%s: labels such as %s and %s are one.", name, excerpt(other), excerpt(found[other])
        )
    return found
