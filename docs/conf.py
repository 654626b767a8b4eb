"""Sphinx's settings. The source folder is the repository's, so links work there as on the site."""

import shutil
import sys
from pathlib import Path
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert

from jaxemb.version import __version__

CONTENTS = {
    "Start": "tutorial",
    "How to": "training vectors search classifier finetuning sentence-embeddings transformers "
    "compare notebooks polysemy scaling launching adding-a-model migrating",
    "Models": "word2vec glove nnlm elmo gpt bert retriever",
    "Reference": "reference/cli reference/python files faults benchmarks",
    "Project": "design survey ../CONTRIBUTING ../CHANGELOG ../README.zh",
}

sys.path.append(str(Path(__file__).with_name("reference")))

project, release, root_doc = "jaxemb", __version__, "README"
include_patterns = ["*.md", "docs/**"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "generated"]
default_role, smartquotes = "code", False  # Or the two hyphens of a flag would become a dash.
myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 3
autodoc_member_order, autodoc_typehints = "bysource", "none"
autodoc_inherit_docstrings, napoleon_use_ivar, napoleon_attr_annotations = False, True, False

html_theme, html_title, html_math_renderer = "furo", "jaxemb", "mathml"
html_copy_source = html_show_copyright = html_show_sphinx = False


def _add_contents(app: Any, name: str, source: list[str]) -> None:
    for caption, pages in CONTENTS.items() if name == root_doc else ():
        listed = "\n".join(f"docs/{page}".replace("docs/../", "") for page in pages.split())
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n{listed}\n```\n"


def _write_mathml(writer: Any, node: nodes.Element) -> None:
    """Browsers draw MathML themselves, where MathJax would come from the network."""
    is_block = isinstance(node, nodes.math_block)
    markup = convert(node.astext(), display="block" if is_block else "inline")
    writer.body.append(f'<div class="math-wrapper"><p>{markup}</p></div>' if is_block else markup)
    raise nodes.SkipNode


def _copy_front_page(app: Any, error: Exception | None) -> None:
    if not error:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Any) -> None:
    app.add_html_math_renderer("mathml", (_write_mathml, None), (_write_mathml, None))
    app.connect("source-read", _add_contents)
    app.connect("build-finished", _copy_front_page)
