"""Results that show as tables, in a terminal or a notebook, and stay plain lists and dicts."""

import html
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from jaxemb import terminal

Cells = Sequence[Sequence[str]]

_Row = TypeVar("_Row")
_MOST_ROWS = 50
# What a result raises once its owner has put other things in it. It then shows as plain data.
_ALTERED = (AttributeError, LookupError, TypeError, ValueError)


def html_table(rows: Cells, align: str, *, headings: int = 1, notes: Sequence[str] = ()) -> str:
    """`align` has < or > for each column. Every cell stays text, even between dollar signs."""

    def text(cell: str) -> str:
        return html.escape(terminal.harmless(cell))

    def line(cells: Sequence[str], tag: str) -> str:
        sides = ("right" if side == ">" else "left" for side in align)
        each = zip(cells, sides, strict=True)
        return "".join(f'<{tag} style="text-align: {s}">{text(c)}</{tag}>' for c, s in each)

    body = "".join(
        f"<tr>{line(r, 'th' if n < headings else 'td')}</tr>" for n, r in enumerate(rows)
    )
    below = "".join(f"<p>{text(note)}</p>" for note in notes)
    return f'<div class="tex2jax_ignore mathjax_ignore"><table>{body}</table>{below}</div>'


class Tabular:
    """Goes before `list` or `dict` among the bases, and changes only how they are shown."""

    def _lines(self) -> list[str]:
        raise NotImplementedError

    def _html(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        try:
            return "\n".join(map(terminal.harmless, self._lines())) if self else super().__repr__()
        except _ALTERED:
            return super().__repr__()

    def _repr_html_(self) -> str | None:
        try:
            return self._html() if self else None
        except _ALTERED:
            return None


class Listing(Tabular, list[_Row]):
    """A list with a row of the table for each of its first items."""

    _columns: ClassVar[dict[str, str]]  # Each heading, with < or >.

    def _cells(self, item: _Row) -> Sequence[str]:
        raise NotImplementedError

    def _table(self) -> tuple[Cells, str]:
        rows = [list(self._columns), *map(self._cells, self[:_MOST_ROWS])]
        return rows, "".join(self._columns.values())

    def _notes(self) -> list[str]:
        return [f"These are the first {_MOST_ROWS} of {len(self):,}."] * (len(self) > _MOST_ROWS)

    def _lines(self) -> list[str]:
        return [*terminal.table(*self._table()), *self._notes()]

    def _html(self) -> str:
        return html_table(*self._table(), notes=self._notes())


class Described:
    """A notebook shows its `_facts`, while `repr` stays one line."""

    def _facts(self) -> dict[str, str]:
        raise NotImplementedError

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        lines = terminal.table(list(self._facts().items()), "<<")
        printer.text("\n  ".join([repr(self), *lines]))

    def _repr_html_(self) -> str:
        return html_table([(f"jaxemb.{type(self).__name__}", ""), *self._facts().items()], "<<")


def first_few(names: Sequence[object], most: int) -> str:
    more = f" and {len(names) - most:,} more" * (len(names) > most)
    return ", ".join(map(str, names[:most])) + more
