"""The names and settings that `export` and the queries take. Importing them needs no NumPy."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from jaxemb.config import DATA_DIR_HELP, TEXT_FIELD_HELP, Settings, setting
from jaxemb.errors import JaxembError
from jaxemb.io.paths import COMPRESSED_SUFFIXES

FORMATS = ("word2vec", "word2vec-binary", "glove", "npz", "safetensors", "projector")
HF, SENTENCES = "hf", "sentence-transformers"  # Not tables.
MODEL2VEC = "model2vec"
METHODS = ("add", "mul")  # Of joining several words in a query.

_BY_SUFFIX = {".txt": "word2vec", ".vec": "word2vec", ".bin": "word2vec-binary"}
_BY_SUFFIX |= {".npz": "npz", ".safetensors": "safetensors"}


@dataclass(frozen=True, kw_only=True)
class SizeOptions(Settings):
    """How `export` makes vectors smaller."""

    dim: int | None = setting(
        None,
        "reduce the embedding dimension to N, by PCA, or by truncation for a Matryoshka model or "
        "a whole transformer",
        minimum=1,
    )
    dtype: str = setting(
        "float32",
        "float16 halves the size of static vectors, and int8 quantises them to a quarter; for "
        "npz, safetensors and model2vec, and float16 for sentence-transformers too",
        choices=("float32", "float16", "int8"),
    )


@dataclass(frozen=True, kw_only=True)
class DistilOptions(Settings):
    """How `export` makes a table of a contextual model."""

    layer: int | None = setting(
        None,
        "the layer to take vectors from; higher ones reflect more context (default: 1, or the "
        "last for a sentence model exported to model2vec)",
    )
    contexts: int = setting(
        10,
        "average each word over at least N occurrences in --corpus, if it has so many; 0 embeds "
        "it without context",
        minimum=0,
    )
    min_count: int = setting(
        1, "leave out words that occur fewer than N times in --corpus", minimum=0
    )
    max_vocab: int | None = setting(
        None,
        "maximum vocabulary size (default: all the model's words, or 50,000 from --corpus)",
        minimum=1,
    )
    tokens: bool = setting(
        False, "write the model's input token embeddings, subwords included, without distilling"
    )
    text_field: str | None = setting(None, TEXT_FIELD_HELP)
    encoding: str = setting("utf-8", "text encoding of --corpus")
    data_dir: str | None = setting(None, DATA_DIR_HELP)


def format_for(path: Path, known: Iterable[str] = FORMATS) -> str:
    """The format that a file's name suggests, as in `vectors.bin` or `vectors.txt.gz`."""
    plain = path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path
    if plain.suffix.lower() not in _BY_SUFFIX:
        raise JaxembError(f"The name {path} suggests no format. Give --format: {', '.join(known)}.")
    return _BY_SUFFIX[plain.suffix.lower()]
