"""Reads a vector file of any format, recognised by content, and writes one by name."""

import functools
import io
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from jaxemb.errors import check_choice
from jaxemb.files.reading import Decoding, decode_blocks, display_name, open_bytes, split_lines
from jaxemb.files.writing import atomic_file, reporting_write_errors
from jaxemb.vectors import array_formats, binary_format, fasttext, text_format
from jaxemb.vectors.names import FORMATS
from jaxemb.vectors.projector import write_projector
from jaxemb.vectors.rows import check_finite
from jaxemb.vectors.table import VectorTable

_FILE_WRITERS: dict[str, Callable[[VectorTable, IO[bytes]], None]] = {
    "word2vec": functools.partial(text_format.write_text, header=True),
    "word2vec-binary": binary_format.write_binary,
    "glove": functools.partial(text_format.write_text, header=False),
    "npz": array_formats.write_npz,
    "safetensors": array_formats.write_safetensors,
}


def read_vectors(path: Path, decoding: Decoding) -> tuple[VectorTable, str]:
    """Returns the table and the name of the file's format."""
    name = display_name(path)
    with open_bytes(path) as stream:
        head = stream.peek(1 << 16)[: 1 << 16]
        if array_formats.is_npz(head):
            return _read_seekable(array_formats.read_npz, stream, path), "npz"
        if array_formats.is_safetensors(head):
            return _read_seekable(array_formats.read_safetensors, stream, path), "safetensors"
        if fasttext.is_fasttext(head):
            read = functools.partial(fasttext.read_fasttext, decoding=decoding)
            return _read_seekable(read, stream, path), "fasttext"
        if binary_format.is_binary(head):
            return binary_format.read_binary(stream, name, decoding), "word2vec-binary"
        return text_format.read_text(split_lines(decode_blocks(stream, name, decoding)), name)


def _read_seekable(
    read: Callable[[Path, str], VectorTable], stream: io.BufferedReader, path: Path
) -> VectorTable:
    """Hands `read` a plain file: the user's own, or a copy if that is compressed or a pipe."""
    if isinstance(stream.raw, io.FileIO) and path.is_file():
        return read(path, display_name(path))
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "vectors")
        with reporting_write_errors(copy), copy.open("wb") as file:
            shutil.copyfileobj(stream, file)
        return read(copy, display_name(path))


def write_vectors(table: VectorTable, path: Path, format: str, *, overwrite: bool = False) -> None:
    check_choice("format", format, FORMATS)
    check_finite("The table", table.words, table.vectors)
    if format == "projector":
        write_projector(table, path, overwrite=overwrite)
    else:
        with atomic_file(path, overwrite=overwrite) as file:
            _FILE_WRITERS[format](table, file)
