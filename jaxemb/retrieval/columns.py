"""Flat arrays that grow on disk, a file each, and are read by memory map."""

import contextlib
import itertools
import os
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxemb.io.writing import reporting_write_errors


class Columns:
    """Without a folder, its files are nameless, and go with it however the process ends."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._nameless = folder, dict[str, IO[bytes]]()

    def append(self, name: str, values: Any, dtype: str) -> None:
        place = self._folder or Path(tempfile.gettempdir())
        with reporting_write_errors(place), self._open(name, "ab") as file:
            file.seek(0, os.SEEK_END)
            file.write(np.ascontiguousarray(values, dtype).ravel().data)
            file.flush()

    def read(self, name: str, dtype: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A part has a map of its own, so its pages leave the process when it is dropped."""
        size = np.dtype(dtype).itemsize
        with self._open(name, "rb") as file:
            length = file.seek(0, os.SEEK_END) // size
            if (count := min(length, length if stop is None else stop) - start) <= 0:
                return np.zeros(0, dtype)
            return np.asarray(np.memmap(file, dtype, "r", start * size, (count,)))

    def gather(self, name: str, dtype: str, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Scattered parts, end to end. A map would bring the pages around each into the process."""
        size = np.dtype(dtype).itemsize
        lengths, offsets = (size * (stops - starts)).tolist(), (size * starts).tolist()
        with self._open(name, "rb") as file:
            parts = map(os.pread, itertools.repeat(file.fileno()), lengths, offsets)
            return np.frombuffer(b"".join(parts), dtype)

    def _open(self, name: str, mode: str) -> contextlib.AbstractContextManager[IO[Any]]:
        if self._folder:
            return (self._folder / f"{name}.bin").open(mode)
        if name not in self._nameless:
            self._nameless[name] = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._nameless[name].close)
        return contextlib.nullcontext(self._nameless[name])
