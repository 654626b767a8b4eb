"""Draws a word's uses as an SVG picture, on the two axes along which they differ most."""

import itertools
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from jaxtyping import Float

from jaxemb.errors import JaxembError
from jaxemb.inference.senses import Sense, by_group, in_context
from jaxemb.io.writing import atomic_file, check_free
from jaxemb.vectors.table import principal_plane

_WIDTH, _HEIGHT, _MARGIN, _LINE = 720, 400, 24, 20
_EXAMPLES = 3
_REACH, _WIDE_REACH, _HOVER_REACH = 42, 21, 200  # Characters on either side of the word.
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000", "#999")
_NOT_XML = re.compile("[\x00-\x1f\ufffe\uffff]")
_WIDE = re.compile("[\u2e80-\uffef]")


def check_drawable(path: Path, *, overwrite: bool) -> None:
    check_free(path, overwrite=overwrite)
    if path.suffix.lower() != ".svg":
        raise JaxembError(f"--plot draws SVG, so give a name that ends in .svg, not {path.name}.")


def draw(
    senses: list[Sense], vectors: Float[np.ndarray, "N D"], path: Path, *, overwrite: bool
) -> None:
    """A dot for each use, and under them each group's most typical sentences."""
    svg = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg"})
    _add(svg, "rect", width="100%", height="100%", fill="white")
    for sense, (x, y) in zip(senses, _positions(vectors).round(1), strict=True):
        dot = _add(svg, "circle", cx=x, cy=y, r=5, fill=_colour(sense), opacity=0.75)
        _add(dot, "title", "".join(in_context(sense, _HOVER_REACH)))
    lines = itertools.count(_HEIGHT + _LINE, _LINE)
    for number, members in enumerate(by_group(senses)):
        heading = f"Group {number}: {len(members):,} of {len(senses):,}"
        _add(svg, "text", heading, x=_MARGIN, y=next(lines), fill=_colour(members[0]))
        for sense in members[:_EXAMPLES]:
            _add_example(svg, sense, next(lines))
    height = next(lines)
    svg.attrib |= {"width": str(_WIDTH), "height": str(height), "font-size": "13"}
    svg.attrib |= {"viewBox": f"0 0 {_WIDTH} {height}", "font-spec": "sans-serif"}
    with atomic_file(path, overwrite=overwrite) as file:
        file.write(ElementTree.tostring(svg, "utf-8") + b"\n")


def _positions(vectors: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N 2"]:
    """The first two principal components, on one scale, in pixels."""
    points = principal_plane(vectors)
    points -= (points.max(axis=0) + points.min(axis=0)) / 2
    middle = np.array([_WIDTH, _HEIGHT]) / 2
    # The floor keeps mere rounding from being spread over the page.
    return middle + points * ((middle - _MARGIN) / np.maximum(points.max(axis=0), 1e-3)).min()


def _add_example(svg: ElementTree.Element, sense: Sense, y: int) -> None:
    reach = _WIDE_REACH if _WIDE.search(sense["sentence"]) else _REACH
    before, word, after = in_context(sense, reach)
    line = _add(svg, "text", before, x=_MARGIN + _LINE, y=y, fill="#333")
    _add(line, "tspan", word, fill=_colour(sense), font_weight="bold").tail = _plain(after)


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", **attributes: Any
) -> ElementTree.Element:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    child = ElementTree.SubElement(parent, tag, named)
    child.text = _plain(text)
    return child


def _plain(text: str) -> str:
    return _NOT_XML.sub(" ", text)


def _colour(sense: Sense) -> str:
    return _COLOURS[sense["group"] % len(_COLOURS)]
