"""The result of `errors`, and its lines for a terminal."""

from collections.abc import Mapping
from typing import Any

from jaxemb import terminal

Pair = tuple[str | None, str | None]  # The true label and the predicted one.


class ErrorAnalysis(dict[str, Any]):
    """What a fine-tuned model gets wrong: a dict that prints as a short report.

    A prediction is an example's answer, or in tagging one word's tag. The keys are:

    - `examples`, `predictions`: how many there are.
    - `accuracy`, `confidence`, `ece`: the share of predictions that are right, their mean score,
      and the expected calibration error over 15 bins, which `reliability` lists.
    - `labels`: each `label` with its `precision`, `recall`, `f1` and `support`, the worst first.
    - `confusions`: every confused pair as `truth`, `predicted` and `count`, the commonest first.
    - `mistakes`: every wrong prediction with its `place`, `text`, `truth`, `predicted` and
      `score`, the most confident first.
    - `abstention`: the `coverage` and `accuracy` of the predictions whose score reaches each
      `threshold`.

    Example:
        >>> found = classifier.errors("test.tsv")
        >>> worst = found["labels"][0]
    """

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def headline(self) -> str:
        unit = "words' tags" if self["task"] == "tag" else "predictions"
        scores = (
            "Accuracy {accuracy:.3f}, mean score {confidence:.3f}, calibration error {ece:.3f}."
        )
        wrong = f"{len(self['mistakes']):,} of {self['predictions']:,} {unit} are wrong"
        return f"{wrong} in {self['file']}.\n{scores.format_map(self)}"

    def lines(self, top: int = 10) -> list[str]:
        """The first `top` rows of each part."""
        parts = [self.headline().rsplit("\n", 1)]
        if labels := self["labels"]:
            rows = [
                ("f1", "precision", "recall", "support", "label"),
                *map(label_cells, labels[:top]),
            ]
            parts.append(
                [_heading("Labels, the worst first", labels, top), *terminal.table(rows, ">>>><")]
            )
        if confusions := self["confusions"]:
            rows = [(f"{one['count']:,}", arrow(one)) for one in confusions[:top]]
            heading = _heading("Confusions, as truth -> predicted", confusions, top)
            parts.append([heading, *terminal.table(rows, "><")])
        if mistakes := self["mistakes"]:
            parts.append(
                [_heading("The most confident mistakes, often wrong labels", mistakes, top)]
            )
            for one in mistakes[:top]:
                parts[-1].append(
                    terminal.shortened(f"{one['score']:.3f} {where(one)}: {arrow(one)}")
                )
                parts[-1].append(f"      {terminal.shortened(one['text'], indent=6)}")
        rows = [
            ("left", "threshold", "accuracy of the rest"),
            *map(abstention_cells, self["abstention"]),
        ]
        parts.append(
            [
                "If predictions with a score under a threshold are left to a person",
                *terminal.table(rows, ">>>"),
            ]
        )
        return [terminal.harmless(line) for part in parts for line in ("", *part)][1:]


def label_cells(row: Mapping[str, Any]) -> tuple[str, ...]:
    shares = (
        "-" if row[key] is None else f"{row[key]:.3f}" for key in ("f1", "precision", "recall")
    )
    return *shares, f"{row['support']:,}", row["label"]


def abstention_cells(row: Mapping[str, Any]) -> tuple[str, ...]:
    threshold = f"{row['threshold']:.4f}" if row["coverage"] < 1 else "-"
    return f"{1 - row['coverage']:.0%}", threshold, f"{row['accuracy']:.3f}"


def named(labels: str | list[str] | None) -> str:
    return (", ".join(labels) if isinstance(labels, list) else labels) or "(none)"


def arrow(row: Mapping[str, Any]) -> str:
    return f"{named(row['truth'])} -> {named(row['predicted'])}"


def where(mistake: Mapping[str, Any]) -> str:
    return mistake["place"] + (f", id {mistake['id']}" if "id" in mistake else "")


def _heading(title: str, rows: list[Any], top: int) -> str:
    return f"{title} ({top:,} of {len(rows):,})" if len(rows) > top else title
