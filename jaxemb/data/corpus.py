"""A corpus as one file of token ids, which is read by memory map.

The file holds int32 ids. For a word-level model, LINE_END follows every line, so two in a row end a
document, and UNKNOWN stands for each word outside the vocabulary. If the vocabulary keeps such
words as rare ones, the ids below UNKNOWN count down through them.
"""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Int

from jaxemb.errors import JaxembError
from jaxemb.io.writing import reporting_write_errors
from jaxemb.tokenizers.vocabulary import LINE_END_WORD, UNKNOWN_WORD, Vocabulary

ID = np.dtype("<i4")
LINE_END, UNKNOWN = -1, -2
ID_BITS = 24  # A model of subwords may use the bits of a stored id above these.
ID_MASK = (1 << ID_BITS) - 1

_IDS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class CorpusSummary:
    """What was read. `digest` identifies the tokens, whatever files they came from."""

    tokens: int
    lines: int | None  # A model of subwords does not count them.
    ids: int  # The tokens and the line ends.
    digest: str
    unknown: int = 0  # The tokens outside the vocabulary.


@dataclass(frozen=True)
class Corpus:
    """Tokenised text, as a stream of ids on disk. `jaxemb.data.prepare` makes one.

    Attributes:
        path: The file of ids.
        vocabulary: The tokenizer, with `words`, `counts` and `ids`, a dict from word to id.
        summary: Has the numbers of `tokens` and of `unknown` ones, and that of `ids`, which counts
            the line ends too.
        counts: The file of co-occurrences, once a model has counted them.
        index: Whatever else a model has derived from the ids.
        moves_to: Where `path` goes once a run has started.
        prepared: The folder that has the ids, if they are not in `path`.
        prepared_ids: What reads them from that folder.

    Example:
        >>> corpus = jaxemb.data.prepare(["the cat saw the dog"], min_count=1)
        >>> corpus.summary.tokens, corpus.vocabulary.ids["the"]
        (5, 0)
    """

    path: Path
    vocabulary: Vocabulary
    summary: CorpusSummary
    counts: Path | None = None
    index: Any = None
    moves_to: Path | None = None
    prepared: str | None = None
    prepared_ids: "Ids | None" = None

    @property
    def ids(self) -> "Ids":
        """:meta private:"""
        return self.prepared_ids or LocalIds(self.path, self.moves_to)

    def take(self, positions: Int[np.ndarray, "*N"]) -> Int[np.ndarray, "*N"]:
        """The ids at some positions. Before the corpus's start they are LINE_END.

        :meta private:
        """
        return np.where(positions < 0, LINE_END, self.ids.take(positions))

    def on_ring(self, starts: Int[np.ndarray, "*B"], length: int) -> Int[np.ndarray, "*B T"]:
        """`length` ids from each start. After the corpus's end comes its beginning.

        :meta private:
        """
        return self.take((starts[..., None] + np.arange(length)) % self.summary.ids)

    def blocks(self, size: int = 0) -> Iterator[Int[np.ndarray, " N"]]:
        """Reads all the stored ids in order. `as_tokens` turns them into the vocabulary's.

        Args:
            size: How many to read at a time, or 0 for a default.

        Returns:
            An iterator over integer arrays [size], of which the last may be shorter.

        Example:
            >>> corpus = jaxemb.data.prepare(["the cat saw the dog"], min_count=1)
            >>> [len(ids) for ids in corpus.blocks(4)]
            [4, 2]
        """
        size = size or _IDS_AT_ONCE * (32 if self.prepared else 1)  # A request takes a while.
        for start in range(0, self.summary.ids, size):
            yield self.ids.read(start, min(size, self.summary.ids - start))

    def as_words(self, ids: Int[np.ndarray, "*N"]) -> Int[np.ndarray, "*N"]:
        """Puts the markers' own ids in place of UNKNOWN and LINE_END.

        :meta private:
        """
        unknown, end = (self.vocabulary.ids[word] for word in (UNKNOWN_WORD, LINE_END_WORD))
        return np.where(ids <= UNKNOWN, unknown, np.where(ids == LINE_END, end, ids))

    def as_tokens(self, ids: Int[np.ndarray, "*N"]) -> Int[np.ndarray, "*N"]:
        """Turns stored ids, which have marks for line ends and rare words, into the vocabulary's.

        Args:
            ids: Stored ids in any shape, from `blocks` or `padded_windows`.

        Returns:
            The rows of `vocabulary.words`, in the same shape.

        Example:
            >>> corpus = jaxemb.data.prepare(["the cat the"], min_count=2)
            >>> [corpus.vocabulary.words[id_] for id_ in corpus.as_tokens(next(corpus.blocks()))]
            ['the', '<unk>', 'the', '</s>']
        """
        if self.summary.lines is None:
            return ids & ID_MASK
        if not {UNKNOWN_WORD, LINE_END_WORD} <= self.vocabulary.ids.keys():
            raise JaxembError("The vocabulary has no <unk> and </s>. Set the config's has_markers.")
        return self.as_words(ids)

    def with_markers(self) -> "Corpus":
        """The corpus as a language model sees it, with a word for every id.

        :meta private:
        """
        line_ends = self.summary.ids - self.summary.tokens
        vocabulary = self.vocabulary.with_markers(unknown=self.summary.unknown, line_ends=line_ends)
        return dataclasses.replace(self, vocabulary=vocabulary)

    def has_two_words_on_a_line(self) -> bool:
        """:meta private:"""
        before = np.array([LINE_END])
        for ids in self.blocks():
            ids = np.concatenate([before, ids[ids != UNKNOWN]])
            if ((ids[1:] != LINE_END) & (ids[:-1] != LINE_END)).any():
                return True
            before = ids[-1:]
        return False


class Ids(Protocol):
    """A file of ids, on this machine or on a bucket."""

    def read(self, start: int, count: int) -> Int[np.ndarray, " count"]: ...

    def take(self, positions: Int[np.ndarray, "*N"]) -> Int[np.ndarray, "*N"]:
        """A position outside the file gives the nearest id."""

    def spans(self, starts: Int[np.ndarray, " S"], length: int) -> Int[np.ndarray, "S length"]:
        """`length` ids from each start. Past the file's end they are LINE_END."""


class LocalIds(NamedTuple):
    """Those in a file, which may later be renamed to `moves_to`."""

    file: Path
    moves_to: Path | None = None

    @property
    def path(self) -> Path:
        return self.moves_to if self.moves_to and not self.file.exists() else self.file

    def read(self, start: int, count: int) -> np.ndarray:
        return np.asarray(np.memmap(self.path, ID, "r", start * ID.itemsize, count))

    def take(self, positions: np.ndarray) -> np.ndarray:
        # A map lasts for one call only, so that pages once read do not stay resident.
        return np.asarray(np.memmap(self.path, ID, mode="r")).take(positions, mode="clip")

    def spans(self, starts: np.ndarray, length: int) -> np.ndarray:
        spans = np.full((len(starts), length), LINE_END, ID)
        # Through a map, each span would make up to 2 MB around it resident.
        with self.path.open("rb", buffering=0) as file:
            for span, start in zip(spans, starts.tolist(), strict=True):
                file.seek(start * ID.itemsize)
                file.readinto(span.data)
        return spans


def write_ids(path: Path, blocks: Iterable[Int[np.ndarray, " N"]], digest: Any = None) -> int:
    """Writes a new file, and gives the number of its ids. They are also fed to `digest`."""
    path.unlink(missing_ok=True)
    count = 0
    for ids in blocks:
        # Only the write is guarded, so that an error in the user's own iterable stays theirs.
        with reporting_write_errors(path), path.open("ab") as file:
            file.write(ids.astype(ID, copy=False).data)
        if digest:
            digest.update(ids.data)
        count += len(ids)
    return count


def read_ids(path: Path, size: int = 0) -> Iterator[Int[np.ndarray, " N"]]:
    """Those in a file, `size` at a time. The caller may overwrite what it has been given."""
    with path.open("rb") as file:
        while block := file.read((size or _IDS_AT_ONCE) * ID.itemsize):
            yield np.frombuffer(block, ID)


def holds(path: Path, summary: CorpusSummary) -> bool:
    """Whether the file of ids that `summary` describes is there and whole."""
    return path.is_file() and path.stat().st_size == summary.ids * ID.itemsize


def stored_ids(vocabulary: Vocabulary) -> dict[str, int]:
    """What the file has for each word, a rare one too."""
    rare = {word: UNKNOWN - n for n, word in enumerate(vocabulary.rare, 1)}
    return vocabulary.ids | rare if rare else vocabulary.ids


def renumbering(
    old: Mapping[str, int], size: int, new: Mapping[str, int], other: int = UNKNOWN
) -> Int[np.ndarray, " V"]:
    """For each of `size` old ids, its word's new id, or else `other`. LINE_END looks itself up."""
    table = np.full(size + 1, other, ID)
    found = map(new.get, old, itertools.repeat(other))
    table[np.fromiter(old.values(), np.int64)] = np.fromiter(found, ID)
    table[LINE_END] = LINE_END
    return table


def renumber(path: Path, old: Mapping[str, int], size: int, vocabulary: Vocabulary) -> None:
    """Rewrites a file of `old` ids, which are below `size`, with those of `vocabulary`."""
    table = renumbering(old, size, stored_ids(vocabulary))
    # Plain writes, since a full disk kills a process that writes through a memory map.
    with reporting_write_errors(path), path.open("r+b") as file:
        for ids in read_ids(path):
            file.write(table.take(ids).data)
        file.flush()
        os.fsync(file.fileno())
