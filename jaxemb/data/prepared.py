"""Reads a corpus that `prepare` has tokenised, in a folder here or on a bucket.

prepared.json       what follows, and how it was made. It is written last
tokenizer/          as in a run, with every word of the corpus
tokens.bin          the ids. The one after the last word's stands for any word left out
text/N.jsonl.zst    the passages, for a model that cuts them another way
"""

import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int

from jaxemb.data.corpus import (
    ID,
    LINE_END,
    Corpus,
    CorpusSummary,
    Ids,
    LocalIds,
    holds,
    renumbering,
    stored_ids,
)
from jaxemb.data.passages import Passage
from jaxemb.errors import JaxembError, gist
from jaxemb.io import buckets, gcs
from jaxemb.io.paths import PREPARED, cache, check_inside, local_path
from jaxemb.io.reading import open_bytes
from jaxemb.io.writing import reporting_write_errors
from jaxemb.tokenizers.vocabulary import Vocabulary

FORMAT = 1
SHARD_CHARACTERS = 1 << 24
TOKENS, TOKENIZER, TEXT = "tokens.bin", "tokenizer", "text"

_KEPT_BLOCK, _PASSING_BLOCK, _LONGEST_REQUEST = 1 << 18, 1 << 10, 1 << 22  # In ids.
_REQUESTS_AT_ONCE = 32


@dataclass(frozen=True)
class PreparedCorpus:
    name: str
    model: str | None  # The one whose subwords these are. None for words, which several share.
    settings: dict[str, Any]  # Those that decided the tokens.
    summary: CorpusSummary
    shards: int
    has_raw_text: bool

    @classmethod
    def at(cls, name: str) -> Self | None:
        """None if `name` is anything else."""
        stored = None
        if buckets.is_url(name):
            name = gcs.checked(name)
            stored = None if re.search(r"[*?\[]", name) else gcs.read(f"{name}/{PREPARED}")
        elif not buckets.is_remote(name) and os.path.isfile(file := local_path(name) / PREPARED):  # noqa: PTH113
            check_inside(file.parent, file.parent.rglob("*"))
            name, stored = os.fspath(file.parent), file.read_bytes()
        if not stored or b'"library": "jaxemb"' not in stored:
            return None
        try:
            about = json.loads(stored)
            if (format := about["format"]) != FORMAT:
                raise JaxembError(f"{name} has format {format}. Upgrade jaxemb to read it.")
            settings, summary = dict(about["settings"]), CorpusSummary(**about["summary"])
            shards, has_raw_text = int(about["shards"]), bool(about["has_raw_text"])
            return cls(name, about["model"], settings, summary, shards, has_raw_text)
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
            raise JaxembError(f"{name}/{PREPARED} is damaged ({gist(error)}).") from None

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(buckets.readable_path(f"{self.name}/{TOKENIZER}"))

    def passages(self) -> Iterator[Passage]:
        """With open seams."""
        for number in range(self.shards):
            file = buckets.readable_path(f"{self.name}/{shard_name(number)}")
            yield from read_shard(file)
            buckets.release(file)

    def ids(self) -> Ids:
        name = f"{self.name}/{TOKENS}"
        if buckets.is_url(name):
            if (file := gcs.find(name)) and file.size == self.summary.ids * ID.itemsize:
                return RemoteIds(file)
        elif holds(Path(name), self.summary):
            return LocalIds(Path(name).absolute())
        raise JaxembError(f"{name} is missing or cut off. Copy it again, or prepare it again.")

    def corpus(self, path: Path, vocabulary: Vocabulary, summary: CorpusSummary) -> Corpus:
        """Its ids stay where they are. Those of words become `vocabulary`'s as they are read."""
        ids = self.ids()
        if not self.model:
            own = self.vocabulary
            ids = _Renumbered(ids, renumbering(own.ids, len(own) + 1, stored_ids(vocabulary)))
        return Corpus(path, vocabulary, summary, prepared=self.name, prepared_ids=ids)


def shard_name(number: int) -> str:
    return f"{TEXT}/{number:05}.jsonl.zst"


def read_shard(file: Path) -> Iterator[Passage]:
    with open_bytes(file) as stream:
        try:
            yield from map(json.loads, stream)
        except json.JSONDecodeError as error:
            raise JaxembError(f"{file} is damaged ({gist(error)}). Prepare it again.") from None


class RemoteIds:
    """Asks for ranges as they are needed. They are kept if all would fit in half the free disk."""

    def __init__(self, file: gcs.Object) -> None:
        self._file, self._size = file, file.size // ID.itemsize
        with reporting_write_errors(folder := cache()):
            folder.mkdir(parents=True, exist_ok=True)
            has_room = file.size < shutil.disk_usage(folder).free / 2
            self._copy = tempfile.TemporaryFile(dir=folder) if has_room else None  # noqa: SIM115
        self._block = _KEPT_BLOCK if self._copy else _PASSING_BLOCK
        self._is_kept = np.zeros(-(-self._size // _KEPT_BLOCK), bool)
        if self._copy:
            self._copy.truncate(file.size)

    def read(self, start: int, count: int) -> np.ndarray:
        first = start // self._block
        blocks = np.arange(first, -(-(start + count) // self._block))
        if self._copy:
            return np.array(self._kept(blocks)[start : start + count])
        return self._fetch(blocks)[start - first * self._block :][:count]

    def take(self, positions: np.ndarray) -> np.ndarray:
        positions = positions.clip(0, self._size - 1)
        own = positions // self._block
        if self._copy:
            return self._kept(own.ravel()).take(positions)
        blocks, which = np.unique(own, return_inverse=True)
        return self._fetch(blocks)[which.reshape(own.shape) * self._block + positions % self._block]

    def spans(self, starts: np.ndarray, length: int) -> np.ndarray:
        positions = starts[:, None] + np.arange(length)
        return np.where(positions < self._size, self.take(positions), LINE_END).astype(ID)

    def _kept(self, blocks: np.ndarray) -> np.ndarray:
        """The whole file, in which at least these blocks are filled."""
        assert self._copy
        missing = np.unique(blocks[~self._is_kept[blocks]])
        for some in np.split(missing, range(_REQUESTS_AT_ONCE, len(missing), _REQUESTS_AT_ONCE)):
            found = self._fetch(some)
            with reporting_write_errors(cache()):
                for number, block in enumerate(some.tolist()):
                    data = found[number * self._block :][: self._block].data
                    os.pwrite(self._copy.fileno(), data, block * self._block * ID.itemsize)
            self._is_kept[some] = True
        return np.asarray(np.memmap(self._copy, ID, mode="r"))

    def _fetch(self, blocks: np.ndarray) -> np.ndarray:
        """The ids of some blocks, which are in order. Neighbours share a request."""
        starts = blocks * self._block
        is_first = (np.diff(blocks, prepend=-2) > 1) | (starts % _LONGEST_REQUEST == 0)
        runs = np.split(starts * ID.itemsize, np.flatnonzero(is_first))[1:]
        ranges = (range(run[0], run[-1] + self._block * ID.itemsize) for run in runs)
        return np.frombuffer(b"".join(gcs.read_ranges(self._file, ranges, _REQUESTS_AT_ONCE)), ID)


class _Renumbered(NamedTuple):
    ids: Ids
    table: Int[np.ndarray, " V"]

    def read(self, start: int, count: int) -> np.ndarray:
        return self.table.take(self.ids.read(start, count))

    def take(self, positions: np.ndarray) -> np.ndarray:
        return self.table.take(self.ids.take(positions))

    def spans(self, starts: np.ndarray, length: int) -> np.ndarray:
        return self.table.take(self.ids.spans(starts, length))
