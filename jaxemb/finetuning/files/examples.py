"""What every reader gives, what it is asked for, and how it treats a bad row."""

import logging
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxemb.errors import JaxembError, excerpt, plural
from jaxemb.io.records import is_missing
from jaxemb.task import Task, plain_tag
from jaxemb.tokenizers.words import fold, get_tokenizer

Raw = TypeVar("Raw")

WITH_LABELS = ("classify", "multilabel", "entail", "tag")

log = logging.getLogger(__name__)


class Answer(NamedTuple):
    text: str
    start: int | None = None  # As the file has it, which may be wrong.


class Example(NamedTuple):
    """One row, sentence or question. The `target` is None where labels are not read.

    An empty row among those to predict has no texts.

    task        texts                       target
    classify    a text or a pair            a label
    multilabel  a text or a pair            its labels, sorted
    entail      a pair                      a label
    similarity  a pair                      a score
    choice      the context, each option    the right option's index
    tag         the words                   a tag for each
    qa          the question, the context   the answers, or none if it has none
    embed       a query, a positive, and    None
                any hard negatives
                or a pair                   a rating
                or a text                   a class
    """

    texts: tuple[str, ...]
    target: Any = None
    raw: str | None = None  # The text that the words to tag were cut from.
    id: str | None = None  # A question's, or any example's if it is `Wanted.located`.
    place: str | None = None  # Such as "line 7", likewise.

    def size(self) -> int:
        """For batches of them."""
        return 16 + sum(map(len, self.texts))


class Examples(NamedTuple):
    """`text_columns` and `label_column` are set if they are worth telling a later reading."""

    name: str
    items: list[Example]
    option_names: tuple[str, ...] = ()  # How the labels of a choice count: 0, 1 or A and so on.
    text_columns: str = ""
    label_column: str = ""
    label_names: tuple[str, ...] = ()  # What its numbers stand for.
    has_lists: bool = False  # Whether its labels came in lists, and so need no splitting.
    rows: Sequence[dict[str, list[str]]] = ()  # The columns of CoNLL's sentences, if to predict.


class Wanted(NamedTuple):
    """The task and the user's flags, and then what the model learnt from its training file."""

    task: str
    labelled: bool = True
    text_columns: str | None = None
    label_column: str | None = None
    header: bool | None = None
    lenient: bool = False
    data_dir: str | None = None
    label_separator: str | None = None
    label_names: str | None = None
    first_option: int | None = None
    located: bool = False  # Whether each example is to have its id and its place.

    labels: tuple[str, ...] = ()
    texts: int = 0  # In an example, or 0 if either one or two will do.
    usual_text_columns: str = ""
    usual_label_column: str = ""
    usual_label_names: tuple[str, ...] = ()
    split: Callable[[str], list[str]] = str.split

    @classmethod
    def by(cls, task: str, settings: object, **more: Any) -> "Wanted":
        """With those of the user's settings that have the names of its fields."""
        flags: Any = {name: value for name, value in vars(settings).items() if name in cls._fields}
        return cls(**flags | {"task": task} | more)

    def as_learnt(self, task: Task) -> "Wanted":
        """For a later file, which is read as the training file was."""
        return self._replace(
            labels=task.labels,
            texts=task.texts,
            usual_text_columns=task.text_columns,
            usual_label_column=task.label_column,
            usual_label_names=task.label_names,
            label_separator=self.label_separator or task.label_separator or None,
            split=get_tokenizer(task.tokenizer).split,
        )


class BadRow(Exception):
    """Its message completes "line 7 ...". `place` is set where a row has lines of its own."""

    def __init__(self, problem: str, place: str | None = None) -> None:
        super().__init__(problem)
        self.place = place

    @classmethod
    def of_width(cls, found: int, usual: int, place: str | None = None) -> "BadRow":
        return cls(f"has {plural(found, 'column')} where the others have {usual}", place)


def collect(
    name: str, rows: Iterable[tuple[str, Raw]], convert: Callable[[Raw], Example], wanted: Wanted
) -> list[Example]:
    """Converts each row, which comes with its place. A bad one is refused, or else counted."""
    found, faults = [], []
    for place, row in rows:
        try:
            found.append(convert(row))
        except BadRow as error:
            faults.append(f"{name}, {error.place or place} {error}")
    if faults and not (wanted.lenient and found):
        more = f", and {len(faults) - 1:,} more are bad" if faults[1:] else ""
        skip = ", or pass --lenient to skip bad rows" if found else ""
        raise JaxembError(f"{faults[0]}{more}. Fix the file{skip}.")
    if faults:
        total = f"{len(faults) + len(found):,}"
        log.warning("Skipped %s of %s rows as bad. %s.", f"{len(faults):,}", total, faults[0])
    return found


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes)


def text_of(cell: Any, what: str, *, required: bool = True) -> str:
    """A cell as text. A number is its digits, as it would be in a table."""
    if isinstance(cell, bool | np.bool_):
        return str(cell).lower()
    if not isinstance(cell, str) and (is_missing(cell) or isinstance(cell, numbers.Real)):
        cell = "" if is_missing(cell) else str(cell).removesuffix(".0")
    if not isinstance(cell, str):
        raise BadRow(f"has {excerpt(repr(cell))} for its {what}, which is not text")
    if required and not cell.strip():
        raise BadRow(f"has no {what}")
    try:
        cell.encode()
    except UnicodeEncodeError:
        raise BadRow(f"has half of a surrogate pair in its {what}") from None
    return str(cell)


def meaning(label: str) -> float | str:
    """The same for `1` and `1.0`, for `True` and `true`, and for either encoding of `é`."""
    return fold(label.casefold()) if (number := number_in(label)) is None else number


def tags_as_learnt(tags: Iterable[str], wanted: Wanted) -> tuple[str, ...]:
    def learnt(tag: str) -> str:
        return next((label for label in wanted.labels if plain_tag(label) == plain_tag(tag)), tag)

    return tuple(tag if tag in wanted.labels else learnt(tag) for tag in tags)


def number_in(cell: Any) -> float | None:
    """A finite number, which may have a decimal comma."""
    try:
        number = float(str(cell).replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
