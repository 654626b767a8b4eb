"""A log directory for TensorBoard's embedding projector."""

import re
from pathlib import Path

from jaxemb.errors import JaxembError
from jaxemb.files.writing import atomic_folder
from jaxemb.vectors.rows import escape_keys
from jaxemb.vectors.table import VectorTable
from jaxemb.vectors.text_format import format_rows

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
