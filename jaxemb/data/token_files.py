"""Reads parts of a file of token ids, on this machine or on a bucket."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Int

from jaxemb.data.counting import ID, LINE_END
from jaxemb.io import gcs
from jaxemb.io.paths import cache
from jaxemb.io.writing import reporting_write_errors

_KEPT_BLOCK, _PASSING_BLOCK, _LONGEST_REQUEST = 1 << 18, 1 << 10, 1 << 22  # In ids.
_REQUESTS_AT_ONCE = 32


class Ids(Protocol):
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
        blocks, places = np.unique(own, return_inverse=True)
        return self._fetch(blocks)[
            places.reshape(own.shape) * self._block + positions % self._block
        ]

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
        is_first = (np.diff(blocks, prepend=-2) > 1) | (
            blocks * self._block % _LONGEST_REQUEST == 0
        )
        runs = np.split(blocks * self._block * ID.itemsize, np.flatnonzero(is_first))[1:]
        ranges = (range(run[0], run[-1] + self._block * ID.itemsize) for run in runs)
        return np.frombuffer(b"".join(gcs.read_ranges(self._file, ranges, _REQUESTS_AT_ONCE)), ID)


class Renumbered(NamedTuple):
    """Each id is looked up in `table`, whose last entry is LINE_END."""

    ids: Ids
    table: Int[np.ndarray, " V"]

    def read(self, start: int, count: int) -> np.ndarray:
        return self.table.take(self.ids.read(start, count))

    def take(self, positions: np.ndarray) -> np.ndarray:
        return self.table.take(self.ids.take(positions))

    def spans(self, starts: np.ndarray, length: int) -> np.ndarray:
        return self.table.take(self.ids.spans(starts, length))
