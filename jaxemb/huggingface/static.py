"""The static folders of model2vec and sentence-transformers. Reading one needs no JAX."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from jaxemb.errors import JaxembError
from jaxemb.huggingface import sentences
from jaxemb.huggingface.sentences import ABOUT, STATIC
from jaxemb.huggingface.settings import CONFIG, MODULES, ConfigFile
from jaxemb.huggingface.tensors import WEIGHTS, open_tensors
from jaxemb.io import hub
from jaxemb.io.paths import check_inside
from jaxemb.io.writing import atomic_folder, write_json
from jaxemb.tokenizers.files import WHOLE, read_bare
from jaxemb.tokenizers.subwords import Subwords
from jaxemb.tokenizers.words import (
    PHRASE_JOINT,
    Tokenizer,
    has_chinese,
    stored_tokenizer,
    subword_tokenizer,
)
from jaxemb.trained import StaticModel
from jaxemb.vectors.compression import stored_as
from jaxemb.vectors.formats import checked_table
from jaxemb.vectors.table import VectorTable

_MODEL2VEC = "model2vec"
_TENSOR, _MODEL2VEC_TENSOR = "embedding.weight", "embeddings"
_MODEL2VEC_KEYS = {"normalize", "apply_pca", "embedding_dtype"}  # Its config may name no type.
_MODEL2VEC_LIMIT = 512
_OURS = "jaxemb"  # Among the tensors' metadata, which neither library keeps when it saves.

_UNKNOWN = "<no vector>"
_LETTER = r"[\w&&[^\p{Han}]]"
# What our tokenizers of these names find, as near as one expression comes.
_WORD_PATTERNS = {
    "words": rf"</?(?:unk|s)>|{_LETTER}(?:{_LETTER}|(?<=\d)[.,](?=\d)|'(?!s\b)(?={_LETTER}))*"
    r"|'s\b|\S",
    "whitespace": r"\S+",
    "chars": r"\S",
}

log = logging.getLogger(__name__)


def is_static(folder: Path) -> bool:
    check_inside(folder, [folder / MODULES, folder / CONFIG])
    if listed := sentences.modules(folder):
        return listed[0][0] == STATIC
    stored = ConfigFile(folder / CONFIG, optional=True).values
    unnamed = _MODEL2VEC if _MODEL2VEC_KEYS & stored.keys() else None
    return bool(stored.get("model_type", unnamed) == _MODEL2VEC)


def read_static(source: str | Path) -> tuple[VectorTable, StaticModel | None, str]:
    """Its table, how it embeds a text, and its format. A table that we wrote is itself again."""
    patterns = [CONFIG, WHOLE, WEIGHTS, *sentences.PATTERNS]
    if isinstance(folder := source, Path):
        sentences.check_links(folder, [*patterns, "*.safetensors*"])
    else:
        folder = hub.fetch(folder, patterns)
    listed = sentences.modules(folder)
    inner = listed[0][1] if listed else folder
    vectors, is_model2vec = _read_vectors(inner)
    subwords = read_bare(inner / WHOLE)
    if len(subwords) > len(vectors):
        raise JaxembError(
            f"{inner}: the tokenizer has {len(subwords):,} tokens, and the table only "
            f"{len(vectors):,} rows. They are not of one model."
        )
    vectors, cutting = vectors[: len(subwords)], subwords.backend.truncation or {}
    subwords.backend.no_truncation()
    about = ConfigFile(folder / ABOUT, optional=True)
    model = StaticModel(subwords, vectors, prompts=sentences.read_prompts(about))
    if is_model2vec and (inner / CONFIG).exists():
        model, format = _as_model2vec(model, ConfigFile(inner / CONFIG)), _MODEL2VEC
    else:
        format, side = "sentence-transformers", cutting.get("direction", "right")
        model = model._replace(normalizes=len(listed) > 1, truncation_side=side)
        model = model._replace(
            max_tokens=cutting.get("max_length"), dim=about.get("truncate_dim", 0) or None
        )
    is_plain = not (model.normalizes or model.dim or any(model.prompts.texts.values()))
    if is_plain and (table := _own_table(inner / WEIGHTS, model)):
        return checked_table(table, str(source)), None, format
    return checked_table(table_of(model), str(source)), model, format


def write_static(
    source: VectorTable | StaticModel,
    path: Path,
    *,
    for_model2vec: bool,
    dtype: str,
    overwrite: bool,
) -> None:
    """Either library opens either layout. They differ in the tensor's name and the settings' file.

    An unknown word is a row of zeros. model2vec leaves it out, and in sentence-transformers it
    shortens a text's vector and does not turn it.
    """
    model, ours = (source, None) if isinstance(source, StaticModel) else _model_of(source)
    vectors, backend = model.vectors, tokenizers.Tokenizer.from_str(model.subwords.backend.to_str())
    if model.skips_unknown and (unknown := model.subwords.unknown_id) is not None:
        vectors = np.where(np.arange(len(vectors))[:, None] == unknown, np.float32(0), vectors)
    if model.max_tokens:
        backend.enable_truncation(model.max_tokens, direction=model.truncation_side)
    settings: dict[str, Any] = {"normalize": model.normalizes, "max_length": model.max_tokens}
    about: dict[str, Any] = {"prompts": model.prompts.texts}
    about["default_prompt_name"] = model.prompts.default or None
    about |= {"truncate_dim": model.dim} if model.dim else {}
    if for_model2vec and (model.dim or any(model.prompts.texts.values())):
        log.warning("model2vec uses no prompts and no truncate_dim, so its vectors will differ.")
    if not for_model2vec and (path / CONFIG).exists():
        raise JaxembError(
            f"{path} holds another model's {CONFIG}, which would change this one. "
            "Remove it, or choose another folder."
        )
    values, scales = stored_as(vectors, dtype)
    weights = {_MODEL2VEC_TENSOR if for_model2vec else _TENSOR: values}
    weights |= {} if scales is None else {"weights": scales}  # model2vec multiplies rows by these.
    listed = {STATIC: ""} | ({"Normalize": "1_Normalize"} if model.normalizes else {})
    with atomic_folder(path, MODULES, overwrite=overwrite) as folder:
        (folder / MODULES).write_bytes(sentences.module_list(**listed))
        (folder / WHOLE).write_bytes(backend.to_str().encode())
        (folder / WEIGHTS).write_bytes(safetensors.numpy.save(weights, ours))
        write_json(folder / ABOUT, about | settings)
        if for_model2vec:
            named = {"model_type": _MODEL2VEC, "architectures": ["StaticModel"]}
            write_json(
                folder / CONFIG,
                named | settings | {"hidden_dim": vectors.shape[1], "embedding_dtype": dtype},
            )


def _read_vectors(folder: Path) -> tuple[np.ndarray, bool]:
    """A row for each id, and whether the tensor has model2vec's name.

    model2vec may map several ids to one row, and give each a weight. Its int8 has no scale.
    """
    with open_tensors(folder, integers=True) as readers:
        name = _TENSOR if _TENSOR in readers else _MODEL2VEC_TENSOR
        if name not in readers or (vectors := readers[name]()).ndim != 2:
            raise JaxembError(f"{folder} has no dense table named {_TENSOR} or {name}.")
        mapping, weights = (readers[n]() if n in readers else None for n in ("mapping", "weights"))
    if mapping is not None:
        if mapping.ndim != 1 or not ((mapping >= 0) & (mapping < len(vectors))).all():
            raise JaxembError(f"{folder}: the tensor mapping names rows that the table lacks.")
        vectors = vectors[mapping.astype(np.int64)]
    if weights is not None:
        if weights.shape != (len(vectors),):
            raise JaxembError(f"{folder}: the tensor weights should have one for each token.")
        vectors = vectors * weights[:, None]
    return vectors, name == _MODEL2VEC_TENSOR


def _as_model2vec(model: StaticModel, stored: ConfigFile) -> StaticModel:
    """It cuts a text by characters first, to what so many tokens of the median length would be."""
    model = model._replace(normalizes=stored.get("normalize", False), skips_unknown=True)
    if stored.values.get("max_length", _MODEL2VEC_LIMIT) is None:
        return model
    if (limit := stored.get("max_length", _MODEL2VEC_LIMIT)) < 1:
        raise stored.unsupported("max_length", limit, "1 or more, or null")
    median = int(np.median([len(token) for token in model.subwords.tokens if token is not None]))
    return model._replace(max_tokens=limit, max_characters=limit * median)


def table_of(model: StaticModel) -> VectorTable:
    """Without the unknown token, unless that has a part in a text's vector."""
    words, vectors, unknown = model.subwords.labels, model.vectors, model.subwords.unknown_id
    if unknown is not None and (model.skips_unknown or not vectors[unknown].any()):
        words, vectors = words[:unknown] + words[unknown + 1 :], np.delete(vectors, unknown, 0)
    return VectorTable(words, vectors, subword_tokenizer(model.subwords))


def _own_table(file: Path, model: StaticModel) -> VectorTable | None:
    if not file.exists():  # It is in shards.
        return None
    with safetensors.safe_open(file, "numpy") as opened:
        if not (record := (opened.metadata() or {}).get(_OURS)):
            return None
    try:
        tokenizer = stored_tokenizer(about) if (about := json.loads(record)) else None
    except (ValueError, KeyError, TypeError, AttributeError):  # Also a tokenizer of the user's own.
        return None
    phrases = {key: word for word, key in _phrase_keys(tokenizer).items()} if tokenizer else {}
    words = [phrases.get(key, key) for key in model.subwords.labels[:-1]]
    return VectorTable(words, model.vectors[:-1], tokenizer)


def _model_of(table: VectorTable) -> tuple[StaticModel, dict[str, str] | None]:
    """Also the metadata by which `_own_table` knows it."""
    ours = table.text_tokenizer
    if ours.subwords:
        return _of_pieces(table, ours.subwords), None
    phrases, rows = _phrase_keys(ours), dict[str, int]()
    for row, word in enumerate(table.words):
        rows.setdefault(phrases.get(word, word), row)
    rows.pop(_UNKNOWN, None)
    whole = {key for word, key in phrases.items() if word in table.rows}
    if ours.compounds:
        whole |= {key for key in rows if not key.isalnum() and len(ours.split(key)) > 1}
    backend = _word_tokenizer(list(rows), whole, ours, knows_case=table.tokenizer is not None)
    vectors = np.pad(table.vectors[list(rows.values())], ((0, 1), (0, 0)))
    record = json.dumps(table.tokenizer and table.tokenizer.as_json())
    return StaticModel(Subwords(backend, {}), vectors), {_OURS: record}


def _of_pieces(table: VectorTable, subwords: Subwords) -> StaticModel:
    if table.text_tokenizer.phrases:
        raise JaxembError(
            "This table joins pieces into phrases, which a static folder cannot find. "
            "Train it without --phrases."
        )
    rows = np.array([table.rows.get(label, -1) for label in subwords.labels])
    vectors = np.where(rows[:, None] < 0, np.float32(0), table.vectors[rows])
    backend = tokenizers.Tokenizer.from_str(subwords.backend.to_str())
    if isinstance(backend.decoder, decoders.ByteLevel):  # A table reads a space before each word.
        spaces = normalizers.Replace(tokenizers.Regex(r"\s+"), " ")
        steps = [spaces, normalizers.Strip(), normalizers.Prepend(" "), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return StaticModel(Subwords(backend, subwords.specials), vectors)


def _phrase_keys(ours: Tokenizer) -> dict[str, str]:
    """Each phrase as running text has it."""
    phrases = (PHRASE_JOINT.join(pair) for pairs in ours.phrases for pair in pairs)
    return {word: ours.join(word.split(PHRASE_JOINT)) for word in phrases}


def _word_tokenizer(
    keys: list[str], phrases: set[str], ours: Tokenizer, *, knows_case: bool
) -> tokenizers.Tokenizer:
    rows = {key: row for row, key in enumerate([*keys, _UNKNOWN])}
    backend = tokenizers.Tokenizer(models.WordLevel(rows, unk_token=_UNKNOWN))
    pattern = tokenizers.Regex(_WORD_PATTERNS.get(ours.name, _WORD_PATTERNS["words"]))
    backend.pre_tokenizer = pre_tokenizers.Split(pattern, "removed", invert=True)
    steps: list[normalizers.Normalizer] = [normalizers.Replace(tokenizers.Regex(r"\s+"), " ")]
    is_cased = not knows_case and any(re.search("[A-Z][a-z]", key) for key in keys)
    if ours.name == "words" and not is_cased:
        steps += [normalizers.NFC(), normalizers.Lowercase(), normalizers.Replace("’", "'")]
    backend.normalizer = normalizers.Sequence(steps)
    # Added tokens are found first, the longest at each place. That also segments Chinese.
    segments = ours.name == "words"
    found_first = [
        tokenizers.AddedToken(key, single_word=not has_chinese(key), normalized=True)
        for key in keys
        if key in phrases or (segments and len(key) > 1 and has_chinese(key))
    ]
    backend.add_tokens(found_first)
    return backend
