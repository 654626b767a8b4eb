"""Arrow's arrays to and from plain buffers. Its own conversions would import pandas.

Arrow itself is slow to import, so each function does that when it is first needed.
"""

from typing import Any

import numpy as np
from jaxtyping import Int, UInt8


def pool() -> Any:
    """Arrow's own pool of memory would keep its peak for the rest of the process."""
    import pyarrow as pa

    return pa.system_memory_pool()


def array(type_: Any, length: int, *buffers: Any) -> Any:
    import pyarrow as pa

    return pa.Array.from_buffers(type_, length, [None, *map(pa.py_buffer, buffers)])


def strings(encoded: list[bytes]) -> Any:
    import pyarrow as pa

    bounds = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return array(pa.large_string(), len(encoded), bounds, b"".join(encoded))


def numbers(values: Any, dtype: Any) -> np.ndarray:
    return np.frombuffer(values.buffers()[1], dtype, len(values))


def contents(values: Any) -> tuple[Int[np.ndarray, " bounds"], UInt8[np.ndarray, " bytes"]]:
    """Where each of some large strings begins and ends, and all their bytes."""
    _, offsets, data = values.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(values) + 1)
    return bounds, np.frombuffer(data or b"", np.uint8, bounds[-1])
