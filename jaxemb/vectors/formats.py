"""Reads a vector file of any format, recognised by content, and writes one by name."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO

from jaxemb.errors import JaxembError, check_choice
from jaxemb.io.reading import Decoding, Entry, is_npz, only_entry
from jaxemb.io.tables import table_lines
from jaxemb.io.writing import atomic_file, atomic_folder
from jaxemb.vectors import array_formats, binary_formats, text_format
from jaxemb.vectors.options import FORMATS
from jaxemb.vectors.rows import check_finite, escape_keys
from jaxemb.vectors.table import VectorTable
from jaxemb.vectors.text_format import format_rows

_FILE_WRITERS: dict[str, Callable[[VectorTable, IO[bytes]], None]] = {
    "word2vec": functools.partial(text_format.write_text, header=True),
    "word2vec-binary": binary_formats.write_binary,
    "glove": functools.partial(text_format.write_text, header=False),
    "npz": array_formats.write_npz,
    "safetensors": array_formats.write_safetensors,
}


def read_vectors(path: Path, decoding: Decoding) -> tuple[VectorTable, str]:
    """Returns the table and the name of the file's format."""
    with only_entry(path) as entry:
        head = entry.head(1 << 16)
        if is_npz(head):
            return _from_disk(array_formats.read_npz, entry), "npz"
        if array_formats.is_safetensors(head):
            return _from_disk(array_formats.read_safetensors, entry), "safetensors"
        if binary_formats.is_fasttext(head):
            read = functools.partial(binary_formats.read_fasttext, decoding=decoding)
            return _from_disk(read, entry), "fasttext"
        if binary_formats.is_binary(head):
            return binary_formats.read_binary(entry.stream, entry.name, decoding), "word2vec-binary"
        return text_format.read_text(table_lines(entry, decoding), entry.name)


def _from_disk(read: Callable[[Path, str], VectorTable], entry: Entry) -> VectorTable:
    with entry.on_disk() as path:
        return read(path, entry.name)


def write_vectors(table: VectorTable, path: Path, format: str, *, overwrite: bool = False) -> None:
    check_choice("format", format, FORMATS)
    check_finite("The table", table.words, table.vectors)
    if format == "projector":
        write_projector(table, path, overwrite=overwrite)
    else:
        with atomic_file(path, overwrite=overwrite) as file:
            _FILE_WRITERS[format](table, file)


_CONFIG_FILE = "projector_config.pbtxt"
_CONFIG = """\
embeddings {
  tensor_name: "vectors"
  tensor_path: "vectors.tsv"
  metadata_path: "metadata.tsv"
}
"""
# The viewer has no quoting, skips blank lines and reads a first line with a tab as a header.
_UNFIT = re.compile(r"[\t\n\r]|\A[\s\ufeff]*\Z")


def write_projector(table: VectorTable, path: Path, *, overwrite: bool) -> None:
    if table.dim < 2:
        raise JaxembError("The projector needs vectors of at least two values.")
    labels = escape_keys(table.words, _UNFIT, _visible)
    with atomic_folder(path, _CONFIG_FILE, overwrite=overwrite) as folder:
        (folder / "metadata.tsv").write_bytes("".join(f"{label}\n" for label in labels).encode())
        with (folder / "vectors.tsv").open("wb") as file:
            file.writelines(f"{row}\n".encode() for row in format_rows(table.vectors, "\t"))
        (folder / _CONFIG_FILE).write_bytes(_CONFIG.encode())


def _visible(blank: re.Match[str]) -> str:
    return "".join(f"<U+{ord(character):04X}>" for character in blank[0]) or "<empty>"
