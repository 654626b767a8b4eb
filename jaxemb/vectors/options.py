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
        None, "keep this many values: by PCA, or the first of a Matryoshka model's", minimum=1
    )
    dtype: str = setting(
        "float32", "the type of a table's values", choices=("float32", "float16", "int8")
    )


@dataclass(frozen=True, kw_only=True)
class DistilOptions(Settings):
    """How `export` makes a table of a contextual model."""

    layer: int | None = setting(
        None, "the layer to take (default: 1, or for model2vec a sentence model's last)"
    )
    contexts: int = setting(
        10, "uses of each word of --corpus to average at least; 0 embeds it alone", minimum=0
    )
    min_count: int = setting(1, "leave out words of --corpus that are rarer than this", minimum=0)
    max_vocab: int | None = setting(
        None, "keep only this many words (default: all, or 50,000 of --corpus)", minimum=1
    )
    tokens: bool = setting(False, "write the table of tokens that enters the model instead")
    text_field: str | None = setting(None, TEXT_FIELD_HELP)
    encoding: str = setting("utf-8", "the corpus's text encoding")
    data_dir: str | None = setting(None, DATA_DIR_HELP)


def format_for(path: Path, known: Iterable[str] = FORMATS) -> str:
    """The format that a file's name suggests, as in `vectors.bin` or `vectors.txt.gz`."""
    plain = path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path
    if plain.suffix.lower() not in _BY_SUFFIX:
        raise JaxembError(f"The name {path} suggests no format. Give --format: {', '.join(known)}.")
    return _BY_SUFFIX[plain.suffix.lower()]
