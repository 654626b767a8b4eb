"""The file of counts, laid out as training reads it: a header, then segments.

A segment is up to 32 entries of one row of X, padded with count 0. A row's entries are dealt to its
segments in turn, so each has common partners and rare ones. Neighbouring segments are shuffled.

Where X is not symmetric, its transpose follows as rows V to 2V - 1.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from jaxemb.data.corpus import LocalIds
from jaxemb.errors import JaxembError
from jaxemb.io.writing import atomic_file
from jaxemb.models.glove.cooccurrence import Rows
from jaxemb.training.streams import OnDisk

LENGTH = 32
SEGMENT = np.dtype([("row", "<i4"), ("partners", "<i4", LENGTH), ("counts", "<f4", LENGTH)])
SPAN = 128  # Segments that are read together.

_OPAQUE = np.dtype(f"V{SEGMENT.itemsize}")  # Moved whole, and not field by field.
_MAGIC = b"jaxemb counts 1\n"
# The magic, then V, the segments, the non-zero counts, symmetry, and the CRC-32 of the
# segments followed by those four.
_HEADER = struct.Struct("<16s5Q")
_SPANS_AT_ONCE = 16  # So few stay in the cache until their segments are picked out.
_BLOCK = 1 << 14  # Segments that are shuffled together.


class DamagedCounts(JaxembError):
    """A file of counts that is missing, cut off or changed."""


@dataclass(frozen=True)
class Counts:
    path: Path
    vocab_size: int
    segments: int
    pairs: int
    symmetric: bool
    checksum: int

    @classmethod
    def open(cls, path: Path) -> "Counts":
        try:
            with path.open("rb") as file:
                magic, words, segments, pairs, symmetric, checksum = _HEADER.unpack(
                    file.read(_HEADER.size)
                )
            size = path.stat().st_size
        except OSError as error:
            raise DamagedCounts(f"Cannot read {path}: {error.strerror}.") from None
        except struct.error:
            raise DamagedCounts(f"{path} is cut off within its header.") from None
        if magic != _MAGIC:
            raise DamagedCounts(f"{path} is not a file of counts that this version can read.")
        if size != (whole := _HEADER.size + segments * SEGMENT.itemsize):
            fault = "cut off" if size < whole else "damaged"
            raise DamagedCounts(f"{path} is {fault}: it has {size:,} bytes, not {whole:,}.")
        return cls(path, words, segments, pairs, bool(symmetric), checksum)

    def blocks(self) -> Iterator[np.ndarray]:
        """Every segment. After the last, this raises if any was damaged."""
        checksum = 0
        with self.path.open("rb") as file:
            file.seek(_HEADER.size)
            while block := file.read(_BLOCK * SEGMENT.itemsize):
                checksum = zlib.crc32(block, checksum)
                yield np.frombuffer(block, SEGMENT)
        sizes = (self.vocab_size, self.segments, self.pairs, self.symmetric)
        if _with_sizes(checksum, sizes) != self.checksum:
            raise DamagedCounts(f"{self.path} is damaged: its checksum is wrong.")

    def verify(self) -> None:
        for _ in self.blocks():
            pass

    def on_disk(self) -> OnDisk:
        """A row for each segment: its row of X, its partners, and the bits of its counts."""
        return OnDisk(LocalIds(self.path), (self.segments, 1 + 2 * LENGTH), _HEADER.size // 4)

    def take(self, indices: Int[np.ndarray, "*N"]) -> np.ndarray:
        """Reads the spans that hold some segments. A memory map would make far more resident."""
        order = indices.argsort(axis=None)
        spans, within = np.divmod(indices.take(order), SPAN)
        is_first = np.diff(spans, prepend=-1) > 0
        firsts, slots = np.flatnonzero(is_first), (is_first.cumsum() - 1) % _SPANS_AT_ONCE
        found = np.empty((indices.size, SEGMENT.itemsize), np.uint8)
        buffer = np.empty((_SPANS_AT_ONCE, SPAN, SEGMENT.itemsize), np.uint8)
        with self.path.open("rb", buffering=0) as file:
            for group in range(0, len(firsts), _SPANS_AT_ONCE):
                starts, later = np.split(firsts[group:], [_SPANS_AT_ONCE])
                for span, target in zip(spans[starts].tolist(), buffer, strict=False):
                    file.seek(_HEADER.size + span * target.size)
                    file.readinto(target.data)
                held = slice(starts[0], later[0] if len(later) else None)
                found[order[held]] = buffer[slots[held], within[held]]
        return found.view(SEGMENT).reshape(indices.shape)

    def rows(self, words: Sequence[int]) -> Float[np.ndarray, "I V"]:
        """Some rows of X, found in one pass over the file."""
        found = np.concatenate([block[np.isin(block["row"], words)] for block in self.blocks()])
        rows = np.zeros((len(words), self.vocab_size))
        for row, word in zip(rows, words, strict=True):
            own = found[found["row"] == word]
            np.add.at(row, own["partners"], own["counts"])
        return rows


def write_counts(path: Path, rows: Iterable[Rows], *, vocab_size: int, symmetric: bool) -> None:
    """The bytes do not depend on how the `rows` are grouped."""
    segments = entries = checksum = 0
    rng = np.random.default_rng(0)
    with atomic_file(path, overwrite=True) as file:
        file.write(bytes(_HEADER.size))
        for block in _regroup(map(_segments, rows), _BLOCK):
            data = block.view(_OPAQUE)[rng.permutation(len(block))].tobytes()
            file.write(data)
            segments += len(block)
            entries += int(np.count_nonzero(block["counts"]))
            checksum = zlib.crc32(data, checksum)
        sizes = (vocab_size, segments, entries if symmetric else entries // 2, symmetric)
        file.seek(0)
        file.write(_HEADER.pack(_MAGIC, *sizes, _with_sizes(checksum, sizes)))


def _with_sizes(checksum: int, sizes: tuple[int, ...]) -> int:
    return zlib.crc32(struct.pack("<4Q", *sizes), checksum)


def _segments(rows: Rows) -> np.ndarray:
    starts, lengths = rows.values.indptr[:-1], np.diff(rows.values.indptr)
    each = -(-lengths // LENGTH)
    owners = np.repeat(np.arange(len(lengths), dtype=np.int32), each)
    turns = np.arange(len(owners), dtype=np.int32) - np.repeat(each.cumsum() - each, each)
    indices = turns[:, None] + each[owners, None] * np.arange(LENGTH, dtype=np.int32)
    real = indices < lengths[owners, None]
    indices += starts[owners, None]
    segments = np.empty(len(owners), SEGMENT)
    segments["row"] = owners + rows.first
    segments["partners"] = rows.values.indices.take(indices, mode="clip") * real
    segments["counts"] = rows.values.data.take(indices, mode="clip") * real
    return segments


def _regroup(arrays: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """The same items in blocks of `size`, then the rest. The blocks share one buffer."""
    block, filled = np.empty(size, SEGMENT), 0
    for array in arrays:
        while len(array):
            taken = min(len(array), size - filled)
            block[filled : filled + taken], array = array[:taken], array[taken:]
            if not (filled := (filled + taken) % size):
                yield block
    if filled:
        yield block[:filled]
