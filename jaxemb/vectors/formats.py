"""Reads a vector file of any format, recognised by content, and writes one by name.

What holds for every format is here: a table's rows are checked, and its keys are made fit to write.
"""

import itertools
import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxemb.errors import JaxembError, check_choice, excerpt, plural
from jaxemb.io.reading import FASTTEXT, Decoding, Entry, is_npz, only_entry
from jaxemb.io.tables import table_lines
from jaxemb.io.writing import atomic_file, atomic_folder
from jaxemb.vectors import array_formats, binary_formats, text_format
from jaxemb.vectors.options import FORMATS
from jaxemb.vectors.table import VectorTable

_ARRAY_WRITERS = {"npz": array_formats.write_npz, "safetensors": array_formats.write_safetensors}
_ENDS_A_KEY = re.compile(r"[ \t\n\r\f\v\0\ufeff]|\A\Z")
# The projector has no quoting, skips blank lines and reads a first line with a tab as a header.
_BREAKS_A_LABEL = re.compile(r"[\t\n\r]|\A[\s\ufeff]*\Z")
_PROJECTOR_FILE = "projector_config.pbtxt"
_PROJECTOR_CONFIG = b"""\
embeddings {
  tensor_name: "vectors"
  tensor_path: "vectors.tsv"
  metadata_path: "metadata.tsv"
}
"""

log = logging.getLogger(__name__)


def read_vectors(path: Path, decoding: Decoding) -> tuple[VectorTable, str]:
    """Returns the table and the name of the file's format."""
    with only_entry(path) as entry:
        table, format = _read(entry, decoding)
    return checked_table(table, entry.name), format


def write_vectors(
    table: VectorTable, path: Path, format: str, *, dtype: str = "float32", overwrite: bool = False
) -> None:
    """Only npz and safetensors take another `dtype`."""
    check_choice("format", format, FORMATS)
    _check_finite(table, "The table")
    if format == "projector":
        _write_projector(table, path, overwrite=overwrite)
        return
    with atomic_file(path, overwrite=overwrite) as file:
        if format in _ARRAY_WRITERS:
            _ARRAY_WRITERS[format](table, file, dtype)
            return
        table = replace(table, words=_escaped(table.words, _ENDS_A_KEY, "_"))
        if format == "word2vec-binary":
            binary_formats.write_word2vec(table, file)
        else:
            text_format.write_text(table, file, header=format == "word2vec")


def _read(entry: Entry, decoding: Decoding) -> tuple[VectorTable, str]:
    head, name = entry.head(1 << 16), entry.name
    if is_npz(head):
        with entry.on_disk() as path:
            return array_formats.read_npz(path, name), "npz"
    if head[4:9] == b"\0\0\0\0{":  # The top half of the header's length, then the header.
        with entry.on_disk() as path:
            return array_formats.read_safetensors(path, name), "safetensors"
    if re.match(FASTTEXT, head, re.DOTALL):
        with entry.on_disk() as path:
            return binary_formats.read_fasttext(path, name, decoding), "fasttext"
    if binary_formats.is_word2vec(head):
        return binary_formats.read_word2vec(entry.stream, name, decoding), "word2vec-binary"
    return text_format.read_text(table_lines(entry, decoding), name)


def checked_table(table: VectorTable, name: str) -> VectorTable:
    """Of repeated words the first is kept."""
    words, vectors, counts = table.words, table.vectors, table.counts
    if len(words) != len(vectors):
        raise JaxembError(f"{name} has {len(words):,} words but {len(vectors):,} vectors.")
    if isinstance(vectors, np.memmap):  # A large table that we wrote. A check would read it all.
        return replace(table, vectors=np.asarray(vectors))
    if not vectors.size:
        raise JaxembError(f"{name} holds no vectors.")
    _check_finite(table, name)
    if len(set(words)) == len(words):
        return table
    first_rows: dict[str, int] = {}
    keep = np.array([first_rows.setdefault(word, row) == row for row, word in enumerate(words)])
    log.warning(
        "%s repeats an earlier word, such as %s, in %s. The first vector of each is used.",
        *(name, excerpt(words[keep.argmin()]), plural((~keep).sum(), "row")),
    )
    counts = None if counts is None else counts[keep]
    return replace(table, words=list(first_rows), vectors=vectors[keep], counts=counts)


def _check_finite(table: VectorTable, name: str) -> None:
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(table.vectors.sum(axis=1, dtype=np.float64))
    if not finite.all():
        row = int(finite.argmin())
        raise JaxembError(
            f"{name}, row {row + 1} ({excerpt(table.words[row])}) holds NaN or infinity, as do "
            f"{(~finite).sum() - 1:,} more rows. The training that made it probably diverged."
        )


def _write_projector(table: VectorTable, path: Path, *, overwrite: bool) -> None:
    def visible(blank: re.Match[str]) -> str:
        return "".join(f"<U+{ord(character):04X}>" for character in blank[0]) or "<empty>"

    if table.dim < 2:
        raise JaxembError("The projector needs vectors of at least two values.")
    labels = _escaped(table.words, _BREAKS_A_LABEL, visible)
    rows = text_format.format_rows(table.vectors, "\t")
    with atomic_folder(path, _PROJECTOR_FILE, overwrite=overwrite) as folder:
        for name, lines in (("metadata.tsv", labels), ("vectors.tsv", rows)):
            with (folder / name).open("wb") as file:
                file.writelines(f"{line}\n".encode() for line in lines)
        (folder / _PROJECTOR_FILE).write_bytes(_PROJECTOR_CONFIG)


def _escaped(words: list[str], unfit: re.Pattern[str], by: str | Callable[..., str]) -> list[str]:
    """Replaces what a format cannot hold, as in `new_york`. Distinct words stay distinct."""
    if not (rows := [row for row, word in enumerate(words) if unfit.search(word)]):
        return words
    escaped, taken = list(words), set(words)
    for row in rows:
        base = unfit.sub(by, words[row])
        numbered = (f"{base}_{number}" for number in itertools.count(2))
        escaped[row] = next(key for key in itertools.chain([base], numbered) if key not in taken)
        taken.add(escaped[row])
    log.warning(
        "This format cannot hold the white space in %s, so it is escaped: %s becomes %s. "
        "The npz and safetensors formats keep words as they are.",
        *(plural(len(rows), "word"), excerpt(words[rows[0]]), excerpt(escaped[rows[0]])),
    )
    return escaped
