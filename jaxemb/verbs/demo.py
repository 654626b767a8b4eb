"""A first run that needs no download: it learns from the docstrings of the installed libraries."""

import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

from jaxemb.files.reading import PathLike
from jaxemb.verbs.model import Model
from jaxemb.verbs.train import train

PACKAGES = ("numpy", "scipy", "jax")
SHOWN_WORDS = ("rows", "largest", "left", "integer", "sine", "three")

_DOCSTRING = re.compile(r'"""(.*?)"""', re.DOTALL)
_WORD = re.compile(r"(?<![\w\\])[A-Za-z]{2,}(?!\w)")


def train_demo(out: PathLike, *, overwrite: bool = False) -> Model:
    return train("word2vec", _paragraphs(), out=out, overwrite=overwrite, dim=64, epochs=15)


def _paragraphs() -> Iterator[str]:
    """The words of each paragraph of prose. The sources are read as text, never imported."""
    for file in _source_files():
        for docstring in _DOCSTRING.findall(file.read_text("utf-8", errors="replace")):
            for paragraph in re.split(r"\n\s*\n", docstring):
                if ">>>" not in paragraph:
                    yield " ".join(_WORD.findall(paragraph))


def _source_files() -> Iterator[Path]:
    for package in PACKAGES:
        spec = importlib.util.find_spec(package)
        for root in map(Path, (spec and spec.submodule_search_locations) or ()):
            files = sorted(root.rglob("*.py"))
            yield from (file for file in files if "tests" not in file.relative_to(root).parts)
