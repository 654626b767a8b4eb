"""The page of `errors`: one HTML file without a script, whose text is escaped as it is written."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, tostring

from jaxemb.evaluation.report.mistakes import (
    ErrorAnalysis,
    abstention_cells,
    label_cells,
    named,
    where,
)
from jaxemb.evaluation.report.page import asset, policy_hash
from jaxemb.io.writing import atomic_file
from jaxemb.terminal import harmless, width

Row = Mapping[str, Any]

_SUREST, _BEHIND_A_PAIR, _IN_THE_MATRIX, _LONGEST_TEXT, _LONGEST_LABEL = 25, 100, 24, 600, 34
_CELL, _CHARACTER, _PLOT = 24, 7, 240  # Pixels.


def write_page(found: ErrorAnalysis, path: Path, *, overwrite: bool) -> None:
    style = asset("report.css") + asset("mistakes.css")
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag(
            "meta",
            http_equiv="Content-Security-Policy",
            content=f"default-src 'none'; style-src {policy_hash(style)}",
        ),
        _tag("title", "jaxemb: errors"),
        sheet := _tag("style"),
    )
    sheet.text = style
    body = _tag(
        "body",
        _tag("h1", "What the model gets wrong"),
        _tag("p", found.headline()),
        *_sections(found),
    )
    markup = tostring(_tag("html", head, body, lang="en"), "unicode", method="html")
    page = f"<!doctype html>\n{markup}\n"
    with atomic_file(path, overwrite=overwrite) as file:
        file.write(page.encode(errors="backslashreplace"))


def _sections(found: ErrorAnalysis) -> Iterable[Element]:
    if confusions := found["confusions"]:
        note = "Rows are true labels, and columns predicted ones. Click a cell for its examples."
        if (
            len({one[side] for one in confusions for side in ("truth", "predicted")})
            > _IN_THE_MATRIX
        ):
            note += " Only the most confused labels are drawn. The last section has every pair."
        yield _section(
            "Confusion matrix, without the right answers",
            note,
            _tag("div", _matrix(confusions), class_="wide"),
        )
    if mistakes := found["mistakes"]:
        note = "The model is sure of these, so the file's label may be the one that is wrong."
        yield _section("The most confident mistakes", note, _examples(mistakes[:_SUREST]))
    left = _table(
        ("Left to a person", "Threshold", "Accuracy of the rest"),
        map(abstention_cells, found["abstention"]),
    )
    note = "Calibrated scores lie on the diagonal. A larger dot stands for more predictions."
    yield _section(
        "How far to trust a score",
        note,
        _tag("div", _reliability(found["reliability"]), left, class_="beside"),
    )
    if labels := found["labels"]:
        rows = ((cells[-1], *cells[:-1]) for cells in map(label_cells, labels))
        table = _table(("Label", "F1", "Precision", "Recall", "Support"), rows)
        yield _section("Labels", "The worst first.", _tag("div", table, class_="labels"))
    if confusions:
        behind = defaultdict[tuple[Any, ...], list[Row]](list)
        for one in mistakes:
            for pair in one["confusions"]:
                behind[tuple(pair)].append(one)
        pairs = (_pair(n, x, behind[x["truth"], x["predicted"]]) for n, x in enumerate(confusions))
        yield _section("Confusions", "As truth → predicted. Open one for its examples.", *pairs)


def _pair(number: int, confusion: Row, mistakes: list[Row]) -> Element:
    """A browser opens it when a link leads to its table."""
    title = _tag("summary", _tag("b", f"{confusion['count']:,}"), _arrow(confusion))
    examples = _tag("div", _examples(mistakes[:_BEHIND_A_PAIR]), id=f"pair-{number}")
    if more := mistakes[_BEHIND_A_PAIR:]:
        examples.append(_tag("small", f"--json has the other {len(more):,}."))
    return _tag("details", title, examples)


def _examples(mistakes: Sequence[Row]) -> Element:
    rows = (
        (
            _cut(one["text"], _LONGEST_TEXT),
            named(one["truth"]),
            named(one["predicted"]),
            f"{one['score']:.3f}",
            where(one),
        )
        for one in mistakes
    )
    return _tag(
        "div",
        _table(("Text", "Truth", "Predicted", "Score", "Where"), rows),
        class_="examples wide",
    )


def _matrix(confusions: Sequence[Row]) -> Element:
    """Of the labels in the commonest confusions. The diagonal is left empty."""
    in_order = (one[side] for one in confusions for side in ("truth", "predicted"))
    labels = list(dict.fromkeys(in_order))[:_IN_THE_MATRIX]
    margin = 24 + _CHARACTER * max(width(_cut(named(label), _LONGEST_LABEL)) for label in labels)
    at = {label: margin + _CELL * n for n, label in enumerate(labels)}
    end, middle, most = margin + _CELL * len(labels), _CELL // 2, confusions[0]["count"]
    plot = _tag(
        "svg",
        width=end + margin // 2,
        height=end + 1,
        id="matrix",
        role="group",
        aria_label="Confusion matrix",
    )
    for label, start in at.items():
        name, centre = _cut(named(label), _LONGEST_LABEL), start + middle
        plot.append(_tag("text", name, x=margin - 6, y=centre + 4, text_anchor="end"))
        plot.append(
            _tag("text", name, transform=f"translate({centre + 4} {margin - 6}) rotate(-60)")
        )
        lines = f"M{margin} {start}H{end}v{_CELL}H{margin}M{start} {margin}V{end}h{_CELL}V{margin}"
        plot.append(_tag("path", d=lines, class_="axis"))
    for number, one in enumerate(confusions):
        if one["truth"] in at and one["predicted"] in at:
            x, y, shade = at[one["predicted"]], at[one["truth"]], 0.1 + 0.5 * one["count"] / most
            cell = _tag(
                "rect", x=x, y=y, width=_CELL, height=_CELL, fill_opacity=shade, class_="cell"
            )
            count = one["count"] if one["count"] < 1000 else f"{one['count'] // 1000}k"
            count = _tag("text", str(count), x=x + middle, y=y + middle + 4, text_anchor="middle")
            plot.append(_tag("a", _tag("title", _arrow(one)), cell, count, href=f"#pair-{number}"))
    return plot


def _reliability(bins: Sequence[Row]) -> Element:
    side, most = _PLOT, max(one["size"] for one in bins)
    plot = _tag(
        "svg",
        _tag("path", d=f"M0 0H{side}V{side}H0zM0 {side}L{side} 0", class_="axis"),
        _tag("text", "score", x=side / 2, y=side + 16, text_anchor="middle"),
        _tag(
            "text",
            "accuracy",
            transform=f"translate(-8 {side / 2}) rotate(-90)",
            text_anchor="middle",
        ),
        *(
            _tag("text", end, x=x, y=y)
            for end, x, y in (("0", -12, side + 14), ("1", side - 4, side + 16), ("1", -14, 6))
        ),
        viewBox=f"-24 -12 {side + 36} {side + 36}",
        width=side + 36,
        role="img",
        aria_label="Reliability diagram",
    )
    for one in bins:
        x, y = side * one["confidence"], side * (1 - one["accuracy"])
        about = _tag(
            "title",
            "{size:,} predictions, score {confidence:.2f}, accuracy {accuracy:.2f}".format_map(one),
        )
        plot.append(
            _tag("circle", about, cx=x, cy=y, r=max(1.5, 10 * math.sqrt(one["size"] / most)))
        )
    return plot


def _section(title: str, note: str, *parts: Element) -> Element:
    return _tag("section", _tag("h2", title), _tag("p", note), *parts)


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> Element:
    top = _tag("tr", *(_tag("th", name) for name in heading))
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag("table", _tag("thead", top), _tag("tbody", *body))


def _arrow(row: Row) -> str:
    return f"{named(row['truth'])} → {named(row['predicted'])}"


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _tag(tag: str, /, *children: Element | str, **attributes: object) -> Element:
    """`text_anchor` is the attribute text-anchor, and `class_` is class."""
    names = {key: key.rstrip("_").replace("_", "-") for key in attributes}
    element = Element(tag, {names[key]: str(value) for key, value in attributes.items()})
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif text := "\n".join(map(harmless, child.split("\n"))):
            setattr(*(element[-1], "tail") if len(element) else (element, "text"), text)
    return element
