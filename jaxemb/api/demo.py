"""A first run that needs no download: it learns from the docstrings of the installed libraries."""

import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxemb.api.compare import compare
from jaxemb.api.index import Hit, index, load_index
from jaxemb.api.model import Model
from jaxemb.api.train import train
from jaxemb.io.paths import PathLike, local_path
from jaxemb.io.writing import atomic_file

PACKAGES = ("numpy", "scipy", "jax")
SHOWN_WORDS = ("rows", "largest", "left", "integer", "sine", "three")
SHOWN_QUERY = "how do I find the eigenvalues of a symmetric matrix?"

_DOCSTRING = re.compile(r'"""(.*?)"""', re.DOTALL)
_WORD = re.compile(r"(?<![\w\\])[A-Za-z]{2,}(?!\w)")
_PLURALS, _EXAMPLES, _SHORTEST_EXAMPLE = 30, 600, 100


class Demo(NamedTuple):
    model: Model
    vectors: Path
    report: Path

    @property
    def index_folder(self) -> Path:
        return self.report.with_name("index")

    def search(self, query: str, top: int = 10) -> list[Hit]:
        """Finds paragraphs of the docstrings."""
        return load_index(self.index_folder).search(query, top)


def demo(out: PathLike = "jaxemb-demo", *, overwrite: bool = False) -> Demo:
    """Trains word2vec and GloVe on the docstrings of NumPy, SciPy and JAX, with no download.

    Args:
        out: The run directory of word2vec. It also gets a run of GloVe, two benchmarks, a report
            that compares the two, and a search index of the text.
        overwrite: Whether to make them all again.

    Returns:
        A `Demo` tuple with the `model`, and the paths of its `vectors` and of the `report`. Its
        `search(query, top=10)` searches the index, which is in its `index_folder`.

    Example:
        >>> made = jaxemb.demo("jaxemb-demo")
        >>> made.report.name
        'report.html'
    """
    folder = local_path(out)
    by_package = {package: list(_paragraphs(package)) for package in PACKAGES}
    text = [paragraph for paragraphs in by_package.values() for paragraph in paragraphs]
    word2vec = train("word2vec", iter(text), out=folder, overwrite=overwrite, dim=64, epochs=15)
    glove = train("glove", iter(text), out=folder / "glove", overwrite=overwrite, dim=64, epochs=10)
    made = Demo(word2vec, folder / "vectors.txt", folder / "report.html")
    if overwrite or not made.vectors.exists():
        word2vec.export(made.vectors, overwrite=overwrite)
    if overwrite or not made.report.exists():
        compare(
            {"word2vec": word2vec, "GloVe": glove},
            analogy=_written(folder / "plurals.txt", _plurals(word2vec)),
            task_data=_written(folder / "which-library.tsv", _labelled(by_package)),
            report=made.report,
            overwrite=overwrite,
        )
    if overwrite or not made.index_folder.exists():
        long = (one for one in dict.fromkeys(text) if len(one) >= _SHORTEST_EXAMPLE)
        index(word2vec, long, out=made.index_folder, overwrite=overwrite)
    return made


def write_docstrings(path: PathLike) -> Path:
    """Writes the demo's text as a corpus, with a paragraph on each line."""
    paragraphs = (text for package in PACKAGES for text in _paragraphs(package) if text)
    return _written(local_path(path), paragraphs)


def _plurals(model: Model) -> Iterator[str]:
    """Analogies such as row : rows :: column : columns."""
    common = set(model.words[:2000])
    stems = [word for word in model.words if len(word) > 3 and f"{word}s" in common][:_PLURALS]
    return (f"{a} {a}s {b} {b}s" for a in stems for b in stems if a != b)


def _labelled(by_package: dict[str, list[str]]) -> Iterator[str]:
    yield "text\tlabel"
    for package, paragraphs in by_package.items():
        long = [text for text in dict.fromkeys(paragraphs) if len(text) >= _SHORTEST_EXAMPLE]
        yield from (f"{text}\t{package}" for text in long[:: 1 + len(long) // _EXAMPLES])


def _written(path: Path, lines: Iterator[str]) -> Path:
    with atomic_file(path, overwrite=True) as file:
        file.write("".join(f"{line}\n" for line in lines).encode())
    return path


def _paragraphs(package: str) -> Iterator[str]:
    """The words of each paragraph of prose. The sources are read as text, never imported."""
    for file in _source_files(package):
        for docstring in _DOCSTRING.findall(file.read_text("utf-8", errors="replace")):
            for paragraph in re.split(r"\n\s*\n", docstring):
                if ">>>" not in paragraph:
                    yield " ".join(_WORD.findall(paragraph))


def _source_files(package: str) -> Iterator[Path]:
    spec = importlib.util.find_spec(package)
    for root in map(Path, (spec and spec.submodule_search_locations) or ()):
        files = sorted(root.rglob("*.py"))
        yield from (file for file in files if "tests" not in file.relative_to(root).parts)
