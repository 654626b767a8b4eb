"""A corpus that `prepare` has tokenised, in a folder here or on a bucket.

prepared.json       what follows, and how it was made. It is written last
tokenizer/          as in a run, with every word of the corpus
tokens.bin          the ids. The one after the last word's stands for any word left out
text/N.jsonl.zst    the passages, for a model that cuts them another way
"""

import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxemb.batching import batches_by_size
from jaxemb.data.counting import ID, TokenCounter
from jaxemb.data.passages import Passage
from jaxemb.data.token_files import Ids, LocalIds, RemoteIds
from jaxemb.errors import JaxembError, gist
from jaxemb.io import buckets, gcs
from jaxemb.io.archives import BLOCK_SIZE, open_bytes
from jaxemb.io.paths import PREPARED, check_inside, local_path
from jaxemb.io.writing import reporting_write_errors
from jaxemb.tokenizers.vocabulary import Vocabulary

FORMAT = 1
SHARD_CHARACTERS = 1 << 24
TOKENS, TOKENIZER, TEXT = "tokens.bin", "tokenizer", "text"

_ENTRIES = {"settings": dict, "summary": dict, "shards": int, "has_raw_text": bool}


def shard_name(number: int) -> str:
    return f"{TEXT}/{number:05}.jsonl.zst"


def write_shard(file: Path, passages: Iterable[Passage]) -> None:
    import pyarrow as pa

    with reporting_write_errors(file), pa.CompressedOutputStream(os.fspath(file), "zstd") as stream:
        for kind, run in itertools.groupby(passages, type):
            items: Any = list(run)
            if kind is str:
                items = map("".join, batches_by_size(items, len, BLOCK_SIZE))
            stream.write("".join(json.dumps(x, ensure_ascii=False) + "\n" for x in items).encode())


def read_shard(file: Path) -> Iterator[Passage]:
    with open_bytes(file) as stream:
        try:
            yield from map(json.loads, stream)
        except json.JSONDecodeError as error:
            raise JaxembError(f"{file} is damaged ({gist(error)}). Prepare it again.") from None


@dataclass(frozen=True)
class Prepared:
    """`model` is the one whose subwords these are, or None for words, which several share.

    `settings` are those that decided the tokens, and `summary` has a CorpusSummary's fields.
    """

    name: str
    model: str | None
    settings: dict[str, Any]
    summary: dict[str, Any]
    shards: int
    has_raw_text: bool

    @classmethod
    def at(cls, name: str) -> "Prepared | None":
        """None if `name` is anything else."""
        if buckets.is_url(name):
            name = gcs.checked(name)
            stored = None if re.search(r"[*?\[]", name) else gcs.read(f"{name}/{PREPARED}")
        elif not buckets.is_remote(name) and os.path.isfile(file := local_path(name) / PREPARED):  # noqa: PTH113
            check_inside(file.parent, file.parent.rglob("*"))
            name, stored = os.fspath(file.parent), file.read_bytes()
        else:
            return None
        if not stored or b'"library": "jaxemb"' not in stored:
            return None
        try:
            about = json.loads(stored)
            if about["format"] != FORMAT:
                raise JaxembError(
                    f"{name} has format {about['format']}. Upgrade jaxemb to read it."
                )
            entries = {key: kind(about[key]) for key, kind in _ENTRIES.items()}
            return cls(name, about["model"], **entries)
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
            raise JaxembError(f"{name}/{PREPARED} is damaged ({gist(error)}).") from None

    def passages(self) -> Iterator[Passage]:
        """With open seams."""
        for number in range(self.shards):
            yield from read_shard(
                file := buckets.readable_path(f"{self.name}/{shard_name(number)}")
            )
            buckets.release(file)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(buckets.readable_path(f"{self.name}/{TOKENIZER}"))

    def counter(self) -> TokenCounter:
        """As if it had just read the words."""
        counter = TokenCounter(self.vocabulary.tokenizer)
        counter.add(self.vocabulary.words, self.vocabulary.counts)
        counter.ids.issued += 1
        counter.tokens, counter.lines = self.summary["tokens"], self.summary["lines"]
        counter.saw_raw_text = self.has_raw_text
        return counter

    def ids(self) -> Ids:
        name, size = f"{self.name}/{TOKENS}", self.summary["ids"] * ID.itemsize
        if buckets.is_url(name):
            if (file := gcs.find(name)) and file.size == size:
                return RemoteIds(file)
        elif Path(name).is_file() and Path(name).stat().st_size == size:
            return LocalIds(Path(name).absolute())
        raise JaxembError(f"{name} is missing or cut off. Copy it again, or prepare it again.")
