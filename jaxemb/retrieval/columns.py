"""Flat arrays that grow on disk, a file each, and are read by memory map."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from jaxemb.io.writing import reporting_write_errors


class Columns:
    """Without a folder, it has a temporary one for as long as it lives."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or Path(tempfile.mkdtemp(prefix="jaxemb-"))
        if not folder:
            weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def append(self, name: str, values: Any, dtype: str) -> None:
        with reporting_write_errors(self.folder), self._path(name).open("ab") as file:
            file.write(np.ascontiguousarray(values, dtype).ravel().data)

    def read(self, name: str, dtype: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A part has a map of its own, so its pages leave the process when it is dropped."""
        size = np.dtype(dtype).itemsize
        length = self._path(name).stat().st_size // size
        if (count := min(length, length if stop is None else stop) - start) <= 0:
            return np.zeros(0, dtype)
        return np.asarray(np.memmap(self._path(name), dtype, "r", start * size, (count,)))

    def remove(self, name: str) -> None:
        self._path(name).unlink()

    def sync(self) -> None:
        for path in filter(Path.is_file, self.folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.bin"
