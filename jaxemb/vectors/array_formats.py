"""Our npz and safetensors files, which hold any word exactly and remember the tokenizer.

Both have `vectors` [V, D], `words`, and where known `counts` [V]. `about` is a JSON object with
the format's version and the tokenizer's name: an array in npz, and metadata in safetensors. A model
of n-grams adds their lengths to it, and the arrays `ngram_vectors`, `ngram_keys` and `ngram_rows`.

Vectors in int8 are format 2. A row is multiplied by its entry in `scales` or `ngram_scales`.
"""

import json
import math
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from jaxemb.errors import JaxembError, excerpt
from jaxemb.tokenizers.words import stored_tokenizer
from jaxemb.vectors.compression import stored_as
from jaxemb.vectors.table import LONGEST_NGRAM, Ngrams, VectorTable

FORMAT, WITH_SCALES = 1, 2

_KEYS = {"vectors", "words", "counts", "about", "ngram_vectors", "ngram_keys", "ngram_rows"}
_KEYS |= {"scales", "ngram_scales"}
_MAPPED_BYTES = 1 << 26  # Our own tables of this size are left on disk, and not checked again.
_PADDED_WORDS = 1 << 30  # Characters, of four bytes each.
_ZIP_HEADER = 30
# An extra field of no meaning, after which the first array of an npz file starts at byte 128.
_ALIGNING_FIELD = b"\xff\xff\x3f\0" + bytes(63)

Arrays = dict[str, np.ndarray]


def read_npz(path: Path, name: str) -> VectorTable:
    try:
        with np.load(path, allow_pickle=False) as archive:
            keys = _our_keys(name, archive.files)
            arrays = _mapped_in_npz(path, archive.zip) if "about" in keys else {}
            arrays |= {key: archive[key] for key in keys - arrays.keys()}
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
            keys, about = _our_keys(name, file.keys()), (file.metadata() or {}).get("about", "{}")
            arrays = _mapped_in_safetensors(path) if "format" in about else {}
            arrays |= {key: file.get_tensor(key) for key in keys - arrays.keys()}
        return _table(name, arrays, json.loads(arrays["words"].tobytes()), about)
    except JaxembError:
        raise
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise JaxembError(f"{name} is a cut-off or damaged safetensors file ({error}).") from None


def write_npz(table: VectorTable, file: IO[bytes], dtype: str) -> None:
    if cut := next((word for word in table.words if word.endswith("\0")), None):
        raise JaxembError(f"npz cannot hold the word {excerpt(cut)}. Use --format safetensors.")
    if len(longest := max(table.words, key=len, default="")) * len(table.words) > _PADDED_WORDS:
        raise JaxembError(
            f"npz pads every word to the longest, and {excerpt(longest)} has {len(longest):,} "
            "characters. Use --format safetensors."
        )
    arrays, about = _contents(table, dtype)
    arrays |= {"words": np.array(table.words), "about": np.array(about)}
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            entry = zipfile.ZipInfo(f"{key}.npy")
            entry.extra = _ALIGNING_FIELD if key == "vectors" else b""
            with archive.open(entry, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def write_safetensors(table: VectorTable, file: IO[bytes], dtype: str) -> None:
    arrays, about = _contents(table, dtype)
    # safetensors has no strings, and its metadata is too small for a large vocabulary.
    arrays["words"] = np.frombuffer(json.dumps(table.words, ensure_ascii=False).encode(), np.uint8)
    file.write(safetensors.numpy.save(arrays, {"about": about}))


def _contents(table: VectorTable, dtype: str) -> tuple[Arrays, str]:
    """The arrays of numbers, and `about`."""
    arrays: dict[str, Any] = dict(
        zip(("vectors", "scales"), stored_as(table.vectors, dtype), strict=True)
    )
    arrays["counts"] = table.counts
    about: dict[str, Any] = {
        "format": WITH_SCALES if dtype == "int8" else FORMAT,
        "tokenizer": None,
    }
    if table.tokenizer and not table.tokenizer.subwords:
        about |= table.tokenizer.as_json()
    if ngrams := table.ngrams:
        arrays |= {f"ngram_{name}": getattr(ngrams, name) for name in ("keys", "rows")}
        arrays["ngram_vectors"], arrays["ngram_scales"] = stored_as(ngrams.vectors, dtype)
        about["ngrams"] = [ngrams.shortest, ngrams.longest]
    known = {key: np.ascontiguousarray(array) for key, array in arrays.items() if array is not None}
    return known, json.dumps(about)


def _our_keys(name: str, found: list[str]) -> set[str]:
    if not {"vectors", "words"} <= set(found):
        raise JaxembError(
            f"{name} is not a table of word vectors, which has the arrays 'vectors' and 'words'. "
            f"It has {', '.join(map(excerpt, found[:4])) or 'none'}{', ...' if found[4:] else ''}."
        )
    return _KEYS.intersection(found)


def _mapped_in_npz(path: Path, archive: zipfile.ZipFile) -> Arrays:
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


def _mapped_in_safetensors(path: Path) -> Arrays:
    """The library has checked the header, but it would copy the arrays."""
    with path.open("rb") as file:
        header, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    return {
        key: np.memmap(path, "<f4", "r", start + entry["data_offsets"][0], tuple(entry["shape"]))
        for key in ("vectors", "ngram_vectors")
        if (entry := header.get(key)) and entry["dtype"] == "F32"
        if 4 * math.prod(entry["shape"]) >= _MAPPED_BYTES
    }


def _table(name: str, arrays: Arrays, words: Any, about_json: str) -> VectorTable:
    about = json.loads(about_json)
    if not isinstance(about, dict) or about.get("format", FORMAT) not in (FORMAT, WITH_SCALES):
        raise JaxembError(
            f"{name} has a newer format than {WITH_SCALES}. Upgrade jaxemb to open it."
        )
    for prefix in (
        ("", "ngram_")[: 1 + ("ngrams" in about)] if about.get("format") == WITH_SCALES else ()
    ):
        codes, scales = (arrays.get(prefix + key, np.empty(0)) for key in ("vectors", "scales"))
        if codes.ndim != 2 or scales.shape != codes.shape[:1]:
            raise JaxembError(f"{name} is damaged: it lacks a scale for each row.")
        arrays[f"{prefix}vectors"] = codes * scales[:, None].astype(np.float32)
    vectors, counts = arrays["vectors"], arrays.get("counts")
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiu":
        raise JaxembError(f"{name}: 'vectors' is not a matrix of numbers.")
    if not isinstance(words, list) or {*map(type, words)} - {str}:
        raise JaxembError(f"{name}: 'words' is not a list of strings.")
    tokenizer = stored_tokenizer(about) if about.get("tokenizer") else None
    counts = counts if counts is not None and counts.shape == (len(words),) else None
    ngrams = _ngrams(name, arrays, *about["ngrams"]) if "ngrams" in about else None
    return VectorTable(words, vectors.astype(np.float32, copy=False), tokenizer, counts, ngrams)


def _ngrams(name: str, arrays: Arrays, shortest: int, longest: int) -> Ngrams:
    vectors, rows = (arrays.get(f"ngram_{key}", np.empty(0)) for key in ("vectors", "rows"))
    fits = len(vectors) and vectors.shape[1:] == arrays["vectors"].shape[1:]
    if (keys := arrays.get("ngram_keys")) is not None:
        fits = fits and rows.dtype.kind == "i" and rows.shape == keys.shape == (keys.size,)
        fits = fits and 0 <= rows.min() <= rows.max() < len(vectors)
    if not (fits and 1 <= shortest <= longest <= LONGEST_NGRAM):
        raise JaxembError(f"{name} is damaged: its n-grams do not fit together.")
    vectors = np.asarray(vectors, np.float32)
    return Ngrams(int(shortest), int(longest), vectors, keys, arrays.get("ngram_rows"))
