"""The commands `index`, `search` and `duplicates`."""

from typing import Any

import jaxemb
from jaxemb.cli import arguments, display
from jaxemb.cli.arguments import Result, argument, command, number
from jaxemb.config import DATA_DIR_HELP
from jaxemb.io.paths import Name
from jaxemb.retrieval.options import MODES, THRESHOLD

_SHOWN_OF_A_GROUP, _SHOWN_OF_A_TEXT = 10, 160  # Texts, and characters.
_DOCUMENTS_HELP = "as for train; each record, row or line is a document"
_READING = (
    arguments.TEXT_FIELD,
    argument("--id-field", "NAME", "default: _id or id, or else a document's number from 0"),
    argument("--encoding", "NAME", "that of CORPUS", default="utf-8"),
    argument("--data-dir", "NAME", DATA_DIR_HELP),
    arguments.switch("--lenient", "keep invalid bytes as escapes, and skip and count bad records"),
)


@command(
    "make a collection of documents searchable",
    *arguments.SOURCE,
    argument("corpus", "CORPUS", _DOCUMENTS_HELP, nargs="+"),
    argument("--out", "INDEX", "a new folder", required=True),
    *_READING,
    arguments.DTYPE,
    arguments.OVERWRITE,
    arguments.QUIET,
)
def index(source: str, corpus: list[str], **options: Any) -> Result:
    about = {"out": options["out"]} | jaxemb.index(source, _named(corpus), **options).info()
    return about, [
        "{out}: {documents:,} documents, {passages:,} passages x {dim}".format_map(about)
    ]


@command(
    "find the documents that answer a query",
    argument("index", "INDEX", "what `jaxemb index` wrote"),
    argument("query", "QUERY", "words or a question", nargs="+"),
    number("--top", "K", 10),
    argument(
        "--mode",
        None,
        "rank by vectors and keywords, or by one of them (default: hybrid)",
        choices=MODES,
        default="hybrid",
    ),
)
def search(index: str, query: list[str], **options: Any) -> Result:
    found = jaxemb.load_index(index).search(" ".join(query), **options)
    return [hit._asdict() for hit in found], display.hits(found)


@command(
    "group the documents that are the same, or nearly so",
    *arguments.SOURCE,
    argument("corpus", "CORPUS", f"{_DOCUMENTS_HELP}; none if SOURCE is an INDEX", nargs="*"),
    argument(
        "--threshold",
        "X",
        f"the lowest cosine similarity of a duplicate (default: {THRESHOLD}, and unless a sentence "
        "model reads both texts whole, they must share most of their words)",
        type=float,
    ),
    *_READING,
    arguments.QUIET,
)
def duplicates(source: str, corpus: list[str], **options: Any) -> Result:
    groups = jaxemb.duplicates(source, _named(corpus) if corpus else None, **options)
    lines = [line for group in groups for line in _group_lines(*group)]
    extra = sum(len(group.ids) - 1 for group in groups)
    total = f"Groups: {len(groups):,}. Keeping the first text of each would remove {extra:,}."
    data = [{"ids": group.ids, "score": group.score} for group in groups]
    return data, [*lines, total] if groups else ["Found no duplicates."]


def _group_lines(ids: list[str], score: float, texts: list[str]) -> list[str]:
    most = _SHOWN_OF_A_GROUP
    width = max(map(len, ids[:most]))
    shown = [
        f"{id_:<{width}}  {_start(text)}" for id_, text in zip(ids[:most], texts, strict=False)
    ]
    more = [f"and {len(ids) - most:,} more, which --json lists"] if ids[most:] else []
    return [f"{score:.3f}  {len(ids):,} texts", *(f"  {line}" for line in shown + more), ""]


def _start(text: str) -> str:
    line = " ".join(text.split()) or "(blank)"
    return line if len(line) <= _SHOWN_OF_A_TEXT else f"{line[:_SHOWN_OF_A_TEXT]}..."


def _named(corpus: list[str]) -> Name | list[Name]:
    return Name(corpus[0]) if len(corpus) == 1 else list(map(Name, corpus))


COMMANDS = index, search, duplicates
