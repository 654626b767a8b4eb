"""The commands `index`, `search` and `duplicates`."""

from typing import Any

import jaxemb
from jaxemb.cli import arguments, display
from jaxemb.cli.arguments import Result, argument, command, number
from jaxemb.cli.calls import records
from jaxemb.config import DATA_DIR_HELP, LENIENT_HELP
from jaxemb.errors import plural
from jaxemb.io.paths import Name
from jaxemb.retrieval.options import MODES, THRESHOLD

_SHOWN_OF_A_GROUP = 10
_DOCUMENTS_HELP = "the documents, one in each line, row or record, in any format that train reads"
_READING = (
    arguments.TEXT_FIELD,
    argument(
        "--id-field",
        "FIELD",
        "the field or column with each document's id, which must be unique (default: _id or id, "
        "or else the document's number from 0)",
    ),
    argument("--encoding", "ENCODING", "text encoding of CORPUS (default: utf-8)", default="utf-8"),
    argument("--data-dir", "DIR", DATA_DIR_HELP),
    arguments.switch("--lenient", LENIENT_HELP),
)


@command(
    "build a search index of a collection of documents",
    *arguments.SOURCE,
    argument("corpus", "CORPUS", _DOCUMENTS_HELP, nargs="+"),
    argument("--out", "INDEX", "new folder for the index", required=True),
    *_READING,
    arguments.DTYPE,
    arguments.OVERWRITE,
    arguments.QUIET,
    examples=("jaxemb index runs/retriever articles.jsonl --out articles.index",),
)
def index(source: str, corpus: list[str], **options: Any) -> Result:
    about = {"out": options["out"]} | jaxemb.index(source, _named(corpus), **options).info()
    counts = f"{plural(about['documents'], 'document')}, {plural(about['passages'], 'passage')}"
    return about, [f"{about['out']}: {counts} x {about['dim']}"]


@command(
    "search an index, by meaning and by keywords",
    argument("index", "INDEX", "a folder that `jaxemb index` wrote"),
    argument("query", "QUERY", "keywords or a question", nargs="+"),
    number("--top", "K", 10, "number of documents to list"),
    argument(
        "--mode",
        None,
        "rank by embeddings (dense), keywords (bm25) or both (hybrid) (default: hybrid)",
        choices=MODES,
        default="hybrid",
    ),
    examples=('jaxemb search articles.index "how do vaccines work" --top 5',),
)
def search(index: str, query: list[str], **options: Any) -> Result:
    found = jaxemb.load_index(index).search(" ".join(query), **options)
    return records(found), display.hits(found)


@command(
    "find duplicate and near-duplicate documents",
    *arguments.SOURCE,
    argument(
        "corpus", "CORPUS", f"{_DOCUMENTS_HELP}; leave it out if SOURCE is an index", nargs="*"
    ),
    argument(
        "--threshold",
        "X",
        f"lowest cosine similarity of two duplicates (default: {THRESHOLD}, and unless a sentence "
        "model reads both texts whole, they must also share most of their words)",
        type=float,
    ),
    *_READING,
    arguments.QUIET,
    examples=(
        "jaxemb duplicates runs/w2v articles.jsonl",
        "jaxemb duplicates articles.index --threshold 0.95",
    ),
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
    shown = display.labelled(ids[:most], [text.strip() or "(blank)" for text in texts[:most]], 2)
    more = [f"and {len(ids) - most:,} more, which --json lists"] if ids[most:] else []
    return [f"{score:.3f}  {len(ids):,} texts", *(f"  {line}" for line in shown + more), ""]


def _named(corpus: list[str]) -> Name | list[Name]:
    return Name(corpus[0]) if len(corpus) == 1 else list(map(Name, corpus))


COMMANDS = index, search, duplicates
