"""Our npz and safetensors files, which hold any word exactly and remember the tokenizer.

Both have `vectors` [V, D], `words`, and where known `counts` [V]. `about` is a JSON object with
the format's version and the tokenizer's name: an array in npz, and metadata in safetensors. A model
of n-grams adds their lengths to it, and the arrays `ngram_vectors`, `ngram_keys` and `ngram_rows`.
"""

import json
import math
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxemb.errors import JaxembError, excerpt
from jaxemb.tokenizers.words import stored_tokenizer
from jaxemb.vectors.ngrams import LONGEST_NGRAM, Ngrams
from jaxemb.vectors.rows import checked_table
from jaxemb.vectors.table import VectorTable

FORMAT = 1

_KEYS = ("vectors", "words", "counts", "about", "ngram_vectors", "ngram_keys", "ngram_rows")
_MAPPED_BYTES = 1 << 26  # Our own tables of this size are left on disk, and not checked again.
_PADDED_WORDS = 1 << 30  # Characters, of four bytes each.
_ZIP_HEADER = 30
# An extra field of no meaning, after which the first array of an npz file starts at byte 128.
_ALIGNING_FIELD = b"\xff\xff\x3f\0" + bytes(63)


def is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"  # The top half of the header's length, then the header.


def write_npz(table: VectorTable, file: IO[bytes]) -> None:
    if cut := next((word for word in table.words if word.endswith("\0")), None):
        raise JaxembError(f"npz cannot hold the word {excerpt(cut)}. Use --format safetensors.")
    if len(longest := max(table.words, key=len, default="")) * len(table.words) > _PADDED_WORDS:
        raise JaxembError(
            f"npz pads every word to the longest, and {excerpt(longest)} has {len(longest):,} "
            "characters. Use --format safetensors."
        )
    arrays: dict[str, Any] = _numbers(table) | {"words": np.array(table.words)}
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in (arrays | {"about": np.array(_about(table))}).items():
            entry = zipfile.ZipInfo(f"{key}.npy")
            entry.extra = _ALIGNING_FIELD * (key == "vectors")
            with archive.open(entry, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def write_safetensors(table: VectorTable, file: IO[bytes]) -> None:
    # safetensors has no strings, and its metadata is too small for a large vocabulary.
    words = np.frombuffer(json.dumps(table.words, ensure_ascii=False).encode(), np.uint8)
    file.write(safetensors.numpy.save(_numbers(table) | {"words": words}, {"about": _about(table)}))


def _numbers(table: VectorTable) -> dict[str, np.ndarray]:
    arrays = {"vectors": table.vectors, "counts": table.counts}
    if ngrams := table.ngrams:
        arrays |= {f"ngram_{name}": getattr(ngrams, name) for name in ("vectors", "keys", "rows")}
    return {key: np.ascontiguousarray(array) for key, array in arrays.items() if array is not None}


def _about(table: VectorTable) -> str:
    about: dict[str, Any] = {"format": FORMAT, "tokenizer": None}
    if (tokenizer := table.tokenizer) and not tokenizer.subwords:
        about |= tokenizer.as_json()
    about |= {"ngrams": [table.ngrams.shortest, table.ngrams.longest]} if table.ngrams else {}
    return json.dumps(about)


def read_npz(path: Path, name: str) -> VectorTable:
    try:
        with np.load(path, allow_pickle=False) as archive:
            _check_names(name, archive.files)
            mapped = _mapped_in_npz(path, archive.zip) if "about" in archive.files else {}
            arrays = mapped | {key: archive[key] for key in {*_KEYS} & {*archive.files} - {*mapped}}
        return _table(name, arrays, arrays["words"].tolist(), str(arrays.get("about", "{}")))
    except JaxembError:
        raise
    except Exception as error:  # zipfile and NumPy report damage with a dozen types.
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
            about = (file.metadata() or {}).get("about", "{}")
            mapped = _mapped_in_safetensors(path) if "format" in about else {}
            others = {*_KEYS} & {*file.keys()} - {*mapped}
            arrays = mapped | {key: file.get_tensor(key) for key in others}
        return _table(name, arrays, json.loads(arrays["words"].tobytes()), about)
    except JaxembError:
        raise
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise JaxembError(f"{name} is a cut-off or damaged safetensors file ({error}).") from None


def _mapped_in_npz(path: Path, archive: Any) -> dict[str, np.ndarray]:
    entry = archive.infolist()[0]
    is_plain = (entry.filename, entry.compress_type) == ("vectors.npy", zipfile.ZIP_STORED)
    if not is_plain or entry.file_size < _MAPPED_BYTES:
        return {}
    with path.open("rb") as file:
        file.seek(_ZIP_HEADER + sum(struct.unpack("<26x2H", file.read(_ZIP_HEADER))))
        np.lib.format.read_magic(file)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
        if by_column or dtype != "<f4" or file.tell() % dtype.itemsize:
            return {}
        return {"vectors": np.memmap(path, dtype, "r", file.tell(), shape)}


def _mapped_in_safetensors(path: Path) -> dict[str, np.ndarray]:
    """The library has checked the header, but it would copy the arrays."""
    with path.open("rb") as file:
        header, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    return {
        key: np.memmap(path, "<f4", "r", start + entry["data_offsets"][0], tuple(entry["shape"]))
        for key in ("vectors", "ngram_vectors")
        if (entry := header.get(key))
        and entry["dtype"] == "F32"
        and 4 * math.prod(entry["shape"]) >= _MAPPED_BYTES
    }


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
    if not isinstance(words, list) or {*map(type, words)} - {str}:
        raise JaxembError(f"{name}: 'words' is not a list of strings.")
    tokenizer = stored_tokenizer(about) if about.get("tokenizer") else None
    counts = counts if counts is not None and counts.shape == (len(words),) else None
    ngrams = _ngrams(name, arrays, *about["ngrams"]) if "ngrams" in about else None
    if isinstance(vectors, np.memmap) and len(words) == len(vectors):
        return VectorTable(words, np.asarray(vectors), tokenizer, counts, ngrams)
    vectors = vectors.astype(np.float32, copy=False)
    return checked_table(name, words, vectors, tokenizer=tokenizer, counts=counts, ngrams=ngrams)


def _ngrams(name: str, arrays: Mapping[str, np.ndarray], shortest: int, longest: int) -> Ngrams:
    vectors, keys, rows = (arrays.get(f"ngram_{key}") for key in ("vectors", "keys", "rows"))
    fits = vectors is not None and len(vectors) and vectors.shape[1:] == arrays["vectors"].shape[1:]
    if fits and vectors is not None and keys is not None:
        fits = (
            rows is not None and rows.dtype.kind == "i" and rows.shape == keys.shape == (keys.size,)
        )
        fits = fits and rows is not None and 0 <= rows.min() <= rows.max() < len(vectors)
    if vectors is None or not fits or not 1 <= shortest <= longest <= LONGEST_NGRAM:
        raise JaxembError(f"{name} is damaged: its n-grams do not fit together.")
    return Ngrams(int(shortest), int(longest), np.asarray(vectors, np.float32), keys, rows)
