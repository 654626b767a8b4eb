"""Vectors on a plane: a word's uses on their principal axes as SVG, and a map of words by t-SNE."""

import itertools
import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from jaxtyping import Float

from jaxemb.errors import JaxembError
from jaxemb.inference.senses import Sense, by_group, in_context
from jaxemb.io.writing import atomic_file, check_free
from jaxemb.vectors.table import principal_plane, unit

_WIDTH, _HEIGHT, _MARGIN, _LINE = 720, 400, 24, 20
_EXAMPLES = 3
_REACH, _WIDE_REACH, _HOVER_REACH = 42, 21, 200  # Characters on either side of the word.
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000", "#999")
_NOT_XML = re.compile("[\x00-\x1f\ufffe\uffff]")
_WIDE = re.compile("[\u2e80-\uffef]")

_PERPLEXITY = 20
_STEPS, _EARLY_STEPS, _EXAGGERATION = 400, 100, 12
_BISECTIONS = 30


def check_drawable(path: Path, *, overwrite: bool) -> None:
    check_free(path, overwrite=overwrite)
    if path.suffix.lower() != ".svg":
        raise JaxembError(f"--plot draws SVG, so give a name that ends in .svg, not {path.name}.")


def draw_senses(
    senses: list[Sense], vectors: Float[np.ndarray, "N D"], path: Path, *, overwrite: bool
) -> None:
    """A dot for each use, and under them each group's most typical sentences."""
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg"})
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
    svg.attrib |= {"viewBox": f"0 0 {_WIDTH} {height}", "font-family": "sans-serif"}
    with atomic_file(path, overwrite=overwrite) as file:
        file.write(tostring(svg, "utf-8") + b"\n")


def tsne(vectors: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N 2"]:
    """Exact t-SNE (van der Maaten and Hinton 2008). It takes memory for every pair."""
    vectors = unit(vectors - vectors.mean(axis=0))
    points = principal_plane(vectors).astype(np.float32)
    if len(points) < 5 or not points.any():
        return points
    wanted, step_size = _affinities(vectors), max(len(points) / _EXAGGERATION, 10)
    points, velocity = points * (1e-4 / points.std()), np.zeros_like(points)
    for step in range(_STEPS):
        pull, momentum = (_EXAGGERATION, 0.5) if step < _EARLY_STEPS else (1, 0.9)
        kernel = 1 / (1 + _squared_distances(points))
        np.fill_diagonal(kernel, 0)
        forces = (pull * wanted - kernel / kernel.sum()) * kernel
        gradient = 4 * (forces.sum(axis=1, keepdims=True) * points - forces @ points)
        velocity = momentum * velocity - step_size / pull**0.5 * gradient
        points = points + velocity
    return points


def _positions(vectors: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N 2"]:
    """The first two principal components, on one scale, in pixels."""
    points = principal_plane(vectors)
    points -= (points.max(axis=0) + points.min(axis=0)) / 2
    middle = np.array([_WIDTH, _HEIGHT]) / 2
    # The floor keeps mere rounding from being spread over the page.
    return middle + points * ((middle - _MARGIN) / np.maximum(points.max(axis=0), 1e-3)).min()


def _add_example(svg: Element, sense: Sense, y: int) -> None:
    reach = _WIDE_REACH if _WIDE.search(sense["sentence"]) else _REACH
    before, word, after = in_context(sense, reach)
    line = _add(svg, "text", before, x=_MARGIN + _LINE, y=y, fill="#333")
    bold = _add(line, "tspan", word, fill=_colour(sense), font_weight="bold")
    bold.tail = _NOT_XML.sub(" ", after)


def _add(parent: Element, tag: str, text: str = "", **attributes: Any) -> Element:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    child = SubElement(parent, tag, named)
    child.text = _NOT_XML.sub(" ", text)
    return child


def _colour(sense: Sense) -> str:
    return _COLOURS[sense["group"] % len(_COLOURS)]


def _affinities(vectors: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N N"]:
    """Each point's Gaussian is as wide as gives it about so many neighbours."""
    size, distances = len(vectors), _squared_distances(vectors)
    np.fill_diagonal(distances, 1e6)
    distances -= distances.min(axis=1, keepdims=True)
    entropy = np.log(min(_PERPLEXITY, (size - 1) / 3))
    low, high = (np.full((size, 1), bound, np.float32) for bound in (-5, 15))
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        energies = np.minimum(np.exp(middle) * distances, 50)  # Tiny floats are slow.
        total = (shares := np.exp(-energies)).sum(axis=1, keepdims=True)
        too_wide = np.log(total) + np.sum(shares * energies, 1, keepdims=True) / total > entropy
        low, high = np.where(too_wide, middle, low), np.where(too_wide, high, middle)
    shares /= total
    return (shares + shares.T) / (2 * size)


def _squared_distances(points: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N N"]:
    squares = np.vecdot(points, points)
    return np.maximum(squares[:, None] + squares[None] - 2 * points @ points.T, 0)
