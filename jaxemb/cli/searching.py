"""The commands `index` and `search`."""

from typing import Any

import jaxemb
from jaxemb.cli import arguments, display
from jaxemb.cli.arguments import Result, argument, command, number
from jaxemb.config import DATA_DIR_HELP
from jaxemb.io.paths import Name
from jaxemb.retrieval.options import MODES


@command(
    "make a collection of documents searchable",
    *arguments.SOURCE,
    argument("corpus", "CORPUS", "as for train; each record, row or line is a document", nargs="+"),
    argument("--out", "INDEX", "a new folder", required=True),
    arguments.TEXT_FIELD,
    argument("--id-field", "NAME", "default: _id or id, or else a document's number from 0"),
    argument("--encoding", "NAME", "that of CORPUS", default="utf-8"),
    argument("--data-dir", "NAME", DATA_DIR_HELP),
    arguments.switch("--lenient", "keep invalid bytes as escapes, and skip and count bad records"),
    arguments.DTYPE,
    arguments.OVERWRITE,
    arguments.QUIET,
)
def index(source: str, corpus: list[str], **options: Any) -> Result:
    given = Name(corpus[0]) if len(corpus) == 1 else list(map(Name, corpus))
    about = {"out": options["out"]} | jaxemb.index(source, given, **options).info()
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


COMMANDS = index, search
