"""The .bin files of word2vec and of fastText."""

import logging
import mmap
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxemb.errors import JaxembError, excerpt, plural
from jaxemb.io.reading import BLOCK_SIZE, FASTTEXT_MAGIC, Decoding
from jaxemb.vectors.table import LONGEST_NGRAM, Ngrams, VectorTable
from jaxemb.vectors.text_format import MAX_DIM, check_dim, check_row_count

_HEADER = re.compile(rb" *([0-9]{1,19}) +([0-9]{1,9}) *\r?\n")
_TEXT_ROW = re.compile(rb"\s*[^\r\n]*[ \t][-+]?[0-9][-+.,eE0-9]*[ \t]*(\r|\n|\Z)")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_MAX_KEY_BYTES = 1 << 16

_NEWEST_VERSION, _SUPERVISED = 12, 3
_ENTRY = re.compile(rb"([^\0]{0,65536})\0(.{8})[\0\1]", re.DOTALL)  # A word, its count and type.
_LINE_END = b"</s>"
_USUAL_INVALID_SHARE = 0.01

log = logging.getLogger(__name__)


def is_word2vec(head: bytes) -> bool:
    """Whether a file that starts with `head` has a header and then something other than text."""
    if not (header := _HEADER.match(head)):
        return False
    body = head[header.end() :]
    if _TEXT_ROW.match(body):
        # Raw floats can pass for one short row of text, but not for long.
        return len(_CONTROL.findall(body)) > len(body) // 100
    return bool(_CONTROL.search(body)) or "\ufffd" in body.decode(errors="replace")[:-1]


def read_word2vec(stream: IO[bytes], name: str, decoding: Decoding) -> VectorTable:
    """A `rows dim` line, then each key, a space and `dim` float32 values."""
    promised, dim = map(int, stream.readline().split())
    check_dim(name, dim)
    words: list[str] = []
    invalid_row, data = 0, bytearray()  # It grows with what is there, whatever the header claims.
    for row, (key, values) in enumerate(_records(stream, name, promised, 4 * dim), 1):
        try:
            words.append(key.decode(decoding.encoding))
        except UnicodeError:
            if not decoding.lenient:
                raise decoding.refusal(f"{name}, row {row}: {key[:60]!r}") from None
            words.append(key.decode(decoding.encoding, "backslashreplace"))
            invalid_row = invalid_row or row
        data += values
    if invalid_row:
        log.warning("%s, row %d has invalid bytes, which are kept as escapes.", name, invalid_row)
    check_row_count(name, promised, words)
    return VectorTable(words, np.frombuffer(data, "<f4").reshape(-1, dim))


def _records(
    stream: IO[bytes], name: str, promised: int, size: int
) -> Iterator[tuple[bytes, bytes]]:
    buffer, start, rows = b"", 0, 0
    while block := stream.read(BLOCK_SIZE):
        buffer, start = buffer[start:] + block, 0
        while 0 <= (space := buffer.find(b" ", start)) < len(buffer) - size:
            # The C tool writes a newline after each vector, and gensim does not.
            yield buffer[start:space].lstrip(b"\n"), buffer[space + 1 : space + 1 + size]
            start, rows = space + 1 + size, rows + 1
        if len(buffer) - start > _MAX_KEY_BYTES + size:
            raise JaxembError(f"{name} is damaged: the key of row {rows + 1:,} never ends.")
    if buffer[start:].strip():
        raise JaxembError(
            f"{name} is cut off or damaged inside row {rows + 1:,}: its header promises "
            f"{promised:,} rows, and it has {rows:,} whole ones."
        )


def write_word2vec(table: VectorTable, file: IO[bytes]) -> None:
    if len(longest := max(table.words, key=len, default="")) > _MAX_KEY_BYTES // 8:
        raise JaxembError(f"{excerpt(longest)} is too long for this format. Use safetensors.")
    file.write(f"{len(table.words)} {table.dim}\n".encode())
    for key, vector in zip(table.words, table.vectors.astype("<f4", copy=False), strict=True):
        file.write(key.encode() + b" " + vector.tobytes() + b"\n")


def read_fasttext(path: Path, name: str, decoding: Decoding) -> VectorTable:
    """Settings, words, then a row for each word and each bucket of n-grams, which stay on disk."""
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def take(layout: str) -> tuple[Any, ...]:
        try:
            return struct.unpack(layout, data.read(struct.calcsize(layout)))
        except struct.error:
            raise _damaged(name, "it ends early") from None

    has_version = data[:4] == FASTTEXT_MAGIC
    version = take("<2i")[1] if has_version else 0
    if version > _NEWEST_VERSION:
        raise JaxembError(f"{name} has fastText's format {version}. Use its .vec file instead.")
    dim, *_, model, buckets, shortest, longest, _, _ = take("<12id")
    entries, size, _, _ = take("<3iq")
    pruned = take("<q")[0] if has_version else -1
    if not (1 <= dim <= MAX_DIM and 1 <= size <= entries and buckets >= 0):
        raise _damaged(name, f"it claims {size:,} words of {dim:,} values")
    keys, counts = _dictionary(data, entries, size, name)
    if has_version and (pruned >= 0 or take("<?")[0]):
        raise JaxembError(f"{name} is a quantised fastText model. Give the .bin that it came from.")
    rows, columns = take("<2q")
    if (rows, columns) != (size + buckets, dim) or len(data) - data.tell() < 4 * rows * dim:
        raise _damaged(name, f"it lacks its {size + buckets:,} rows of {dim} values")
    if longest > LONGEST_NGRAM:
        raise JaxembError(f"{name} has n-grams of {longest}, and the limit is {LONGEST_NGRAM}.")

    matrix = np.frombuffer(data, "<f4", rows * dim, data.tell()).reshape(rows, dim)
    vectors, ngrams = matrix[:size].copy(), None
    # The first classifiers recorded lengths of n-grams that they never used.
    if buckets and longest >= max(shortest, 1) and (version, model) != (11, _SUPERVISED):
        ngrams = Ngrams(max(shortest, 1), longest, matrix[size:])
        as_stored = [key.decode(errors="surrogateescape") for key in keys]
        for some, sums, numbers in ngrams.sums(as_stored):
            vectors[some] = (vectors[some] + sums) / (1 + numbers[:, None])
        if version == _NEWEST_VERSION and _LINE_END in keys:  # It has no n-grams there.
            vectors[keys.index(_LINE_END)] = matrix[keys.index(_LINE_END)]
    return VectorTable(_decoded(keys, name, decoding), vectors, counts=counts, ngrams=ngrams)


def _dictionary(data: mmap.mmap, entries: int, size: int, name: str) -> tuple[list[bytes], Any]:
    """The `size` words and their counts. A classifier's labels are the entries after them."""
    keys, counts, offset = [], [], data.tell()
    for found in range(entries):
        if not (entry := _ENTRY.match(data, offset)):
            raise _damaged(name, f"it has {found:,} of its {entries:,} words")
        keys.append(entry[1])
        counts.append(entry[2])
        offset = entry.end()
    data.seek(offset)
    return keys[:size], np.frombuffer(b"".join(counts), "<i8", size)


def _decoded(keys: list[bytes], name: str, decoding: Decoding) -> list[str]:
    """fastText never decodes its text, so a model of the web has a few broken words."""
    words = [key.decode(decoding.encoding, "backslashreplace") for key in keys]
    escaped = (row for row, word in enumerate(words) if "\\x" in word)
    if invalid := [row for row in escaped if b"\\x" not in keys[row]]:
        place = f"{name}, word {invalid[0] + 1}"
        if len(invalid) > _USUAL_INVALID_SHARE * len(words) and not decoding.lenient:
            raise decoding.refusal(f"{place}: {keys[invalid[0]][:60]!r}")
        log.warning(
            "Kept invalid bytes as escapes in %s, first at %s.", plural(len(invalid), "word"), place
        )
    return words


def _damaged(name: str, cause: str) -> JaxembError:
    return JaxembError(f"{name} is a cut-off or damaged fastText model: {cause}.")
