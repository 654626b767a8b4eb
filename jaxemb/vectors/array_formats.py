"""Our npz and safetensors files, which hold any word exactly and remember the tokenizer.

Both have `vectors` [V, D], `words`, and where known `counts` [V]. `about` is a JSON object with
the format's version and the tokenizer's name: an array in npz, and metadata in safetensors.
"""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxemb.errors import JaxembError, excerpt
from jaxemb.text.tokenizers import get_tokenizer
from jaxemb.vectors.rows import checked_table
from jaxemb.vectors.table import VectorTable

FORMAT = 1


def is_npz(head: bytes) -> bool:
    # A zip file's first member has its name at byte 30, and the name's length at byte 26.
    name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return head.startswith(b"PK\x03\x04") and name.endswith(b".npy")


def is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"  # The top half of the header's length, then the header.


def write_npz(table: VectorTable, file: IO[bytes]) -> None:
    if cut := next((word for word in table.words if word.endswith("\0")), None):
        raise JaxembError(f"npz cannot hold the word {excerpt(cut)}. Use --format safetensors.")
    arrays: dict[str, Any] = _numbers(table) | {"words": np.array(table.words)}
    np.savez(file, **arrays, about=np.array(_about(table)))


def write_safetensors(table: VectorTable, file: IO[bytes]) -> None:
    # safetensors has no strings, and its metadata is too small for a large vocabulary.
    words = np.frombuffer(json.dumps(table.words, ensure_ascii=False).encode(), np.uint8)
    file.write(safetensors.numpy.save(_numbers(table) | {"words": words}, {"about": _about(table)}))


def _numbers(table: VectorTable) -> dict[str, np.ndarray]:
    counts = {} if table.counts is None else {"counts": table.counts}
    return {"vectors": np.ascontiguousarray(table.vectors), **counts}


def _about(table: VectorTable) -> str:
    built_in = table.tokenizer.name if table.tokenizer and not table.tokenizer.subwords else None
    return json.dumps({"format": FORMAT, "tokenizer": built_in})


def read_npz(path: Path, name: str) -> VectorTable:
    try:
        with np.load(path, allow_pickle=False) as archive:
            _check_names(name, archive.files)
            arrays = {key: archive[key] for key in _KEYS if key in archive.files}
        return _table(name, arrays, arrays["words"].tolist(), str(arrays.get("about", "{}")))
    except JaxembError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error):
            raise JaxembError(
                f"{name} holds pickled objects, which are never opened. "
                "Save its words as an array of strings, with dtype=str."
            ) from None
        raise JaxembError(f"{name} is a cut-off or damaged npz file ({error}).") from None


def read_safetensors(path: Path, name: str) -> VectorTable:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            _check_names(name, file.keys())
            arrays = {key: file.get_tensor(key) for key in _KEYS if key in file.keys()}  # noqa: SIM118
            about = (file.metadata() or {}).get("about", "{}")
        return _table(name, arrays, json.loads(arrays["words"].tobytes()), about)
    except JaxembError:
        raise
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise JaxembError(f"{name} is a cut-off or damaged safetensors file ({error}).") from None


_KEYS = ("vectors", "words", "counts", "about")


def _check_names(name: str, found: list[str]) -> None:
    if not {"vectors", "words"} <= set(found):
        raise JaxembError(
            f"{name} is not a table of word vectors, which has the arrays 'vectors' and 'words'. "
            f"It has {', '.join(map(excerpt, found[:4])) or 'none'}{', ...' if found[4:] else ''}."
        )


def _table(name: str, arrays: Mapping[str, np.ndarray], words: Any, about_json: str) -> VectorTable:
    about = json.loads(about_json)
    if not isinstance(about, dict) or about.get("format", FORMAT) != FORMAT:
        raise JaxembError(f"{name} has a newer format than {FORMAT}. Upgrade jaxemb to open it.")
    vectors, counts = arrays["vectors"], arrays.get("counts")
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiu":
        raise JaxembError(f"{name}: 'vectors' is not a matrix of numbers.")
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise JaxembError(f"{name}: 'words' is not a list of strings.")
    return checked_table(
        name,
        words,
        vectors.astype(np.float32, copy=False),
        tokenizer=get_tokenizer(about["tokenizer"]) if about.get("tokenizer") else None,
        counts=counts if counts is not None and counts.ndim == 1 else None,
    )
