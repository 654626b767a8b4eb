"""Stanford's vocabulary and co-occurrence files, which together can stand for a corpus."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.config import flag
from jaxemb.data.corpus import Corpus, CorpusSummary
from jaxemb.data.sources import Source
from jaxemb.errors import JaxembError, excerpt
from jaxemb.io import buckets
from jaxemb.io.reading import MARKS, Decoding, open_bytes, read_lines
from jaxemb.io.writing import atomic_file
from jaxemb.models.glove.config import GloVeConfig
from jaxemb.models.glove.cooccurrence import ENTRY, Rows, entries_at_once, sum_on_disk
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import get_tokenizer

_VOCABULARY_LINE = re.compile(r"[ \t]*([^ \t]+)[ \t]+([0-9]{1,18})[ \t]*")
_VOCABULARY_START = re.compile(rb"(\S+[ \t]+\d+\s*\n){2}")
_MAX_ID = 1 << 27
_VALUES = (1e-30, 1e30)  # What float32 holds, with room to spare.
_RECORDS_AT_ONCE = 1 << 18
_COMMON_WORDS = 1024
_COUNTING_SETTINGS = ("window", "min_count", "max_vocab", "tokenizer")

log = logging.getLogger(__name__)


class StanfordFiles(NamedTuple):
    records: Path
    vocabulary: Path


def find(source: Source) -> StanfordFiles | None:
    """Recognises the two files by content, in either order. None means that they are text."""
    if len(files := source.files) == 2:
        for file in source.remote.keys() & files:
            buckets.download(source.remote[file], file)
    heads = {file: _head(file) for file in files[:100] if file.is_file()}
    records = [file for file, head in heads.items() if _starts_with_record(head)]
    if len(heads) == len(files) == 2:
        for first, second in (files, files[::-1]):
            # A file that was cut off at or near its start still is no text.
            stub = not heads[first] or heads[first][2:4] == b"\0\0"
            if records == [first] or (stub and _VOCABULARY_START.match(heads[second])):
                return StanfordFiles(first, second)
    if records:
        raise JaxembError(
            f"{records[0]} holds Stanford's co-occurrence records. Give exactly two files, not "
            "pipes: that one and the vocabulary (vocab.txt) that it was counted with."
        )
    return None


def read_corpus(config: GloVeConfig, source: Source, ids: Path) -> Corpus | None:
    """A corpus with the files' vocabulary and digest, and no text."""
    if not (found := find(source)):
        return None
    if config.init or config.phrases:
        raise JaxembError("--init and --phrases need text, and these are ready-made counts.")
    vocabulary = _read_vocabulary(found.vocabulary, Decoding(config.encoding, config.lenient))
    digest = hashlib.sha256(json.dumps(vocabulary.words).encode())
    for entries in _read_entries(found, len(vocabulary), _RECORDS_AT_ONCE):
        digest.update(entries.data)
    idle = [flag(n) for n in _COUNTING_SETTINGS if getattr(config, n) != getattr(GloVeConfig, n)]
    if idle:
        log.warning("The counts are ready-made, so these have no effect: %s.", ", ".join(idle))
    with atomic_file(ids, overwrite=True):
        summary = CorpusSummary(int(vocabulary.counts.sum()), 0, 0, digest.hexdigest())
    return Corpus(ids, vocabulary, summary)


def import_rows(
    files: StanfordFiles, size: int, *, memory: int, scratch: Path
) -> tuple[Iterator[Rows], bool]:
    """The rows of X and whether it is symmetric. If not, its transpose follows."""
    at_once = min(entries_at_once(memory), _RECORDS_AT_ONCE)
    most, symmetric = _survey(files, size, at_once)

    def batches() -> Iterator[np.ndarray]:
        for entries in _read_entries(files, size, at_once):
            yield entries
            if not symmetric:
                mirrored = entries.copy()
                mirrored["row"], mirrored["column"] = entries["column"] + size, entries["row"]
                yield mirrored

    most = most[0] if symmetric else most.ravel()
    return sum_on_disk(batches(), most, width=size, memory=memory, scratch=scratch), symmetric


def _head(file: Path) -> bytes:
    with open_bytes(file) as stream:
        return stream.read(256)


def _starts_with_record(head: bytes) -> bool:
    if len(head) < ENTRY.itemsize or head.startswith(tuple(MARKS)):
        return False
    row, column, value = np.frombuffer(head, ENTRY, 1)[0]
    return 0 <= row < _MAX_ID and 0 <= column < _MAX_ID and _VALUES[0] <= value <= _VALUES[1]


def _read_vocabulary(path: Path, decoding: Decoding) -> Vocabulary:
    counts: dict[str, int] = {}
    for number, line in enumerate(read_lines(path, decoding), 1):
        if not line.strip(" \t"):
            continue
        if not (match := _VOCABULARY_LINE.fullmatch(line)):
            raise JaxembError(
                f"{path}, line {number}: expected a word and its count, as vocab_count writes "
                f"them, but found {excerpt(line)}."
            )
        if match[1] in counts:
            raise JaxembError(f"{path}, line {number} repeats the word {excerpt(match[1])}.")
        counts[match[1]] = int(match[2])
    if not counts:
        raise JaxembError(f"{path} holds no words.")
    return Vocabulary(get_tokenizer("whitespace"), list(counts), np.array(list(counts.values())))


def _read_entries(files: StanfordFiles, size: int, at_once: int) -> Iterator[np.ndarray]:
    """The checked records, with ids from 0 and without those of count 0."""
    done = kept = 0
    with open_bytes(files.records) as stream:
        while block := stream.read(at_once * ENTRY.itemsize):
            if extra := len(block) % ENTRY.itemsize:
                raise JaxembError(
                    f"{files.records} is cut off: {done + len(block) // ENTRY.itemsize:,} records "
                    f"of 16 bytes are followed by {extra} bytes. Copy or count it again."
                )
            entries = np.frombuffer(block, ENTRY)
            _check(entries, files, size, done)
            done += len(entries)
            entries = entries[entries["value"] > 0] if 0 in entries["value"] else entries.copy()
            entries["row"] -= 1
            entries["column"] -= 1
            kept += len(entries)
            yield entries
    if not kept:
        raise JaxembError(f"{files.records} holds no co-occurrences, so there is nothing to learn.")


def _check(entries: np.ndarray, files: StanfordFiles, size: int, before: int) -> None:
    rows, columns, values = (entries[name] for name in ("row", "column", "value"))
    known = (np.minimum(rows, columns) >= 1) & (np.maximum(rows, columns) <= size)
    sound = known & ((values == 0) | ((values >= _VALUES[0]) & (values <= _VALUES[1])))
    if sound.all():
        return
    bad = int(sound.argmin())
    record = f"{files.records}, record {before + bad + 1:,}"
    if known[bad]:
        raise JaxembError(f"{record} has the count {values[bad]}. The file is damaged.")
    raise JaxembError(
        f"{record} pairs the words {rows[bad]:,} and {columns[bad]:,}, but {files.vocabulary} has "
        f"words 1 to {size:,}. Give the whole vocabulary that the pairs were counted with."
    )


def _survey(files: StanfordFiles, size: int, at_once: int) -> tuple[Int[np.ndarray, "2 V"], bool]:
    """The entries in each row and each column, and whether X v equals X' v for a random v."""
    lengths, products = np.zeros((2, size), np.int64), np.zeros((2, size))
    probe = np.random.default_rng(0).uniform(1, 2, size)
    corner = np.zeros((min(size, _COMMON_WORDS),) * 2)
    for entries in _read_entries(files, size, at_once):
        ids, values = np.stack([entries["row"], entries["column"]]), entries["value"]
        for side in range(2):
            np.add.at(lengths[side], ids[side], 1)
            np.add.at(products[side], ids[side], values * probe[ids[1 - side]])
        common = ids.max(axis=0) < len(corner)
        np.add.at(corner, tuple(ids[:, common]), values[common])
    symmetric = np.allclose(products[0], products[1], rtol=1e-9, atol=0)
    # A cut usually falls between records. One-sided counts differ from their mirror images.
    mirrored = (corner > 0) & (corner.T > 0)
    if not symmetric and np.allclose(corner[mirrored], corner.T[mirrored], rtol=1e-9, atol=0):
        raise JaxembError(
            f"{files.records} is cut off: its counts are symmetric, but some pairs (i, j) lack "
            "their (j, i). Copy or count it again. (A one-sided count of very little text looks "
            "the same. Count that with -symmetric 1.)"
        )
    if (idle := np.mean(lengths.sum(axis=0) == 0)) > 0.05:
        log.warning(
            "%.0f%% of the words in %s have no record in %s. Check that the two belong together.",
            *(100 * idle, files.vocabulary, files.records),
        )
    return lengths, symmetric
