"""How close a pair of texts is, where its file says so in words or by a numbered class."""

import logging
import math
import statistics
from typing import Any

from jaxemb.errors import JaxembError
from jaxemb.finetuning.files import names
from jaxemb.finetuning.files.examples import Examples, Wanted
from jaxemb.finetuning.files.rows import without_undecided
from jaxemb.finetuning.files.tables import Table
from jaxemb.io.tables import plain_name

# A pair is the closer, the more its first text implies its second.
_ALIKE = ("true", "yes", "duplicate", "equivalent", "paraphrase", "relevant", "similar")
_RATINGS = {"entailment": 2, "neutral": 1, "contradiction": 0, "notentailment": 0}
_RATINGS |= dict.fromkeys(_ALIKE, 1) | {f"not{word}": 0 for word in _ALIKE}
_RATINGS |= dict.fromkeys(("false", "no", "irrelevant", "dissimilar"), 0)
_SAMPLED_PAIRS, _STANDARD_ERRORS = 2000, 3

log = logging.getLogger(__name__)


def are_ratings_in_words(cells: list[str]) -> bool:
    return bool(said := {*map(plain_name, cells)} - {""}) and said <= _RATINGS.keys()


def with_ratings(table: Table, label: int, wanted: Wanted) -> Table:
    """The table with numbers in that column, of which the highest is the closest."""

    def said(cells: list[Any]) -> str:
        return "".join(map(str, cells[label : label + 1])).strip().removesuffix(".0")

    found, name = {said(row.cells) for row in table.filled_rows}, "".join(table.header[label:][:1])
    listed = wanted.label_names.split(",") if wanted.label_names else table.class_names.get(name)
    by_number = {str(number): word for number, word in enumerate(listed or ())}
    by_number = by_number if found - {"-1"} <= by_number.keys() else {}
    if not are_ratings_in_words([by_number.get(one, one) for one in found - {"-1"}]):
        is_nli = names.matching(table.header, ["premise"]) or found - {"-1"} == {"0", "1", "2"}
        if is_nli and plain_name(name) in names.SURE_LABEL and found <= {"-1", "0", "1", "2"}:
            raise JaxembError(
                f"The labels in {table.name} may be numbered classes, and in most NLI data 0 is "
                "the closest. Name them, as in --label-names entailment,neutral,contradiction. "
                "If they are ratings, call that column score."
            )
        return table

    def rated(cells: list[Any]) -> list[Any]:
        rating = _RATINGS.get(plain_name(by_number.get(said(cells), said(cells))))
        return [*cells[:label], rating, *cells[label + 1 :]] if cells[label:] else cells

    rows = without_undecided(table, label).rows
    return table._replace(rows=[row._replace(cells=rated(row.cells)) for row in rows])


def warn_if_reversed(examples: Examples) -> None:
    """Pairs that are rated closer nearly always share more of their letters."""
    pairs = examples.items[:: 1 + len(examples.items) // _SAMPLED_PAIRS]
    overlaps, ratings = [], [one.target for one in pairs]
    for one in pairs:
        a, b = ({text[n : n + 4] for n in range(len(text))} for text in map(str.lower, one.texts))
        overlaps.append(len(a & b) / min(len(a), len(b)))
    if len({*overlaps}) > 1 and len({*ratings}) > 1:
        correlation = statistics.correlation(overlaps, ratings)
        if correlation * math.sqrt(len(pairs)) < -_STANDARD_ERRORS:
            log.warning(
                "In %s, the pairs with the higher ratings look less alike. If 0 means the closest, "
                "name the labels from 0, as in --label-names entailment,not_entailment.",
                examples.name,
            )
