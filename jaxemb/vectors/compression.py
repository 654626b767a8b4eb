"""Smaller tables: fewer columns by PCA, and fewer bytes for a value."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int8

from jaxemb.errors import JaxembError
from jaxemb.vectors.table import VectorTable

_ROWS_AT_ONCE = 1 << 14


def principal_axes(
    vectors: Float[np.ndarray, "V D"], weights: Float[np.ndarray, " V"], dim: int
) -> tuple[Float[np.ndarray, "D dim"], Float[np.ndarray, " dim"]]:
    """The directions with the most weighted square length, and each one's. Nothing is centred."""
    moments = np.zeros((vectors.shape[1],) * 2)
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        part = vectors[(rows := slice(start, start + _ROWS_AT_ONCE))].astype(np.float64)
        moments += (part.T * weights[rows]) @ part
    values, axes = (found[..., ::-1][..., :dim] for found in np.linalg.eigh(moments))
    signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(dim)])  # Else they are arbitrary.
    return (axes * signs).astype(np.float32), values.clip(0)


def check_narrower(dim: int, width: int) -> None:
    if dim > width:
        raise JaxembError(f"--dim is {dim:,}, and the vectors have only {width:,} values.")


def narrowing(table: VectorTable, dim: int, *, is_nested: bool) -> Callable[[Any], Any]:
    """What keeps the most of its dot products in `dim` columns, above all the common words'.

    A table that `is_nested` was trained for its first columns to stand alone.
    """
    check_narrower(dim, table.dim)
    if is_nested or dim == table.dim:
        return lambda vectors: np.ascontiguousarray(vectors[:, :dim])
    axes, _ = principal_axes(table.vectors, np.sqrt(table.frequencies), dim)
    return lambda vectors: vectors @ axes


def mapped(table: VectorTable, linear: Callable[[Any], Any]) -> VectorTable:
    ngrams = table.ngrams and dataclasses.replace(
        table.ngrams, vectors=linear(table.ngrams.vectors)
    )
    return dataclasses.replace(table, vectors=linear(table.vectors), ngrams=ngrams)


def quantised(
    vectors: Float[np.ndarray, "N D"],
) -> tuple[Int8[np.ndarray, "N D"], Float[np.ndarray, " N"]]:
    """Whole numbers, and for each row the scale that they are to be multiplied by."""
    scales = np.abs(vectors).max(axis=1) / 127
    return np.rint(vectors / np.where(scales, scales, 1)[:, None]).astype(np.int8), scales


def stored_as(
    vectors: Float[np.ndarray, "N D"], dtype: str
) -> tuple[np.ndarray, np.ndarray | None]:
    """The values in that type, and any scales."""
    if dtype == "int8":
        return quantised(vectors)
    largest, limits = float(np.abs(vectors).max()) if dtype == "float16" else 1, np.finfo(dtype)
    if largest and not float(limits.smallest_normal) <= largest <= float(limits.max):
        raise JaxembError(f"float16 cannot hold values of about {largest:.0e}. Use --dtype int8.")
    return np.ascontiguousarray(vectors, dtype), None
