"""What `evaluate` and `compare` return: plain data that prints as the command's table."""

from typing import Any

from jaxemb.evaluation.report import table
from jaxemb.evaluation.scores import Compared, Score
from jaxemb.results import Tabular, html_table


class Scores(Tabular, list[Score]):
    """A row for each file and metric."""

    def _lines(self) -> list[str]:
        return table.scores(self)

    def _html(self) -> str:
        return html_table(table.score_cells(self), "<>><")


class Comparison(Tabular, dict[str, list[Compared]]):
    """Each source's rows, in one order. `about` has its size and speed, as does each row."""

    about: dict[str, dict[str, Any]]

    def _lines(self) -> list[str]:
        return table.comparison(self, self.about)

    def _html(self) -> str:
        columns = table.comparison_columns(self, self.about)
        rows = [row for row in zip(*columns, strict=True) if any(row)]
        align, notes = "<".ljust(len(columns), ">"), table.comparison_notes(self)
        return html_table(rows, align, headings=len(rows) - len(self), notes=notes)
