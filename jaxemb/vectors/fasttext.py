"""fastText's .bin models: settings, a dictionary, then a row for each word and n-gram bucket."""

import logging
import mmap
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from jaxemb.errors import JaxembError
from jaxemb.files.reading import Decoding
from jaxemb.files.signatures import FASTTEXT, FASTTEXT_MAGIC
from jaxemb.vectors.ngrams import LONGEST_NGRAM, Ngrams
from jaxemb.vectors.rows import MAX_DIM, checked_table
from jaxemb.vectors.table import VectorTable

_NEWEST_VERSION, _SUPERVISED = 12, 3
_ENTRY = re.compile(rb"([^\0]{0,65536})\0(.{8})[\0\1]", re.DOTALL)  # A word, its count and kind.
_LINE_END = b"</s>"
_USUAL_INVALID_SHARE = 0.01

log = logging.getLogger(__name__)


def is_fasttext(head: bytes) -> bool:
    return bool(re.match(FASTTEXT, head, re.DOTALL))


def read_fasttext(path: Path, name: str, decoding: Decoding) -> VectorTable:
    """The n-grams stay on disk, and are read by memory map."""
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        return _read(data, name, decoding)
    except struct.error:
        raise _damaged(name, "it ends early") from None


def _read(data: mmap.mmap, name: str, decoding: Decoding) -> VectorTable:
    def take(layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", data.read(struct.calcsize(f"<{layout}")))

    has_version = data[:4] == FASTTEXT_MAGIC
    version = take("2i")[1] if has_version else 0
    if version > _NEWEST_VERSION:
        raise JaxembError(f"{name} has fastText's format {version}. Use its .vec file instead.")
    dim, *_, kind, buckets, shortest, longest, _, _ = take("12id")
    entries, size, _, _ = take("3iq")
    pruned = take("q")[0] if has_version else -1
    if not (1 <= dim <= MAX_DIM and 1 <= size <= entries and buckets >= 0):
        raise _damaged(name, f"it claims {size:,} words of {dim:,} values")
    spelt, counts = _dictionary(data, entries, name)
    if has_version and (pruned >= 0 or take("?")[0]):
        raise JaxembError(f"{name} is a quantised fastText model. Give the .bin that it came from.")
    rows, columns = take("2q")
    if (rows, columns) != (size + buckets, dim) or len(data) - data.tell() < 4 * rows * dim:
        raise _damaged(name, f"it lacks its {size + buckets:,} rows of {dim} values")
    if longest > LONGEST_NGRAM:
        raise JaxembError(f"{name} has n-grams of {longest}, and the limit is {LONGEST_NGRAM}.")

    matrix = np.frombuffer(data, "<f4", rows * dim, data.tell()).reshape(rows, dim)
    vectors, ngrams = matrix[:size].copy(), None
    # The first classifiers recorded lengths of n-grams that they never used.
    if buckets and longest >= max(shortest, 1) and (version, kind) != (11, _SUPERVISED):
        ngrams = Ngrams(max(shortest, 1), longest, matrix[size:])
        as_stored = [word.decode(errors="surrogateescape") for word in spelt[:size]]
        for some, sums, numbers in ngrams.sums(as_stored):
            vectors[some] = (vectors[some] + sums) / (1 + numbers[:, None])
        if version == _NEWEST_VERSION and _LINE_END in spelt[:size]:  # It has no n-grams there.
            vectors[spelt.index(_LINE_END)] = matrix[spelt.index(_LINE_END)]
    words = _decoded(spelt[:size], name, decoding)
    return checked_table(name, words, vectors, counts=counts[:size], ngrams=ngrams)


def _dictionary(data: mmap.mmap, entries: int, name: str) -> tuple[list[bytes], np.ndarray]:
    """The words, and after them a classifier's labels."""
    words: list[bytes] = []
    counts, place = [], data.tell()
    for _ in range(entries):
        if not (entry := _ENTRY.match(data, place)):
            raise _damaged(name, f"it has {len(words):,} of its {entries:,} words")
        words.append(entry[1])
        counts.append(entry[2])
        place = entry.end()
    data.seek(place)
    return words, np.frombuffer(b"".join(counts), "<i8")


def _decoded(spelt: list[bytes], name: str, decoding: Decoding) -> list[str]:
    """fastText never decodes its text, so a model of the web has a few broken words."""
    words = [word.decode(decoding.encoding, "backslashreplace") for word in spelt]
    escaped = (row for row, word in enumerate(words) if "\\x" in word)
    if invalid := [row for row in escaped if b"\\x" not in spelt[row]]:
        place = f"{name}, word {invalid[0] + 1}"
        if len(invalid) > _USUAL_INVALID_SHARE * len(words) and not decoding.lenient:
            raise decoding.refusal(f"{place}: {spelt[invalid[0]][:60]!r}")
        log.warning("%s and %d more have invalid bytes, kept as escapes.", place, len(invalid) - 1)
    return words


def _damaged(name: str, cause: str) -> JaxembError:
    return JaxembError(f"{name} is a cut-off or damaged fastText model: {cause}.")
