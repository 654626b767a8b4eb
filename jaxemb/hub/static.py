"""A table of words as a model of sentence-transformers: a StaticEmbedding, which takes a mean."""

import logging
import re
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from jaxemb.errors import JaxembError
from jaxemb.files.writing import atomic_folder
from jaxemb.hub.sentences import MODULES, module_list
from jaxemb.hub.tensors import WEIGHTS
from jaxemb.text.subword_files import WHOLE
from jaxemb.text.tokenizers import PHRASE_JOINT, Tokenizer, has_chinese
from jaxemb.vectors.table import VectorTable

_UNKNOWN = "<no vector>"
_LETTER = r"[\w&&[^\p{Han}]]"
# What our tokenizers of these names find, as near as one expression comes.
_PATTERNS = {
    "words": rf"</?(?:unk|s)>|{_LETTER}(?:{_LETTER}|(?<=\d)[.,](?=\d)|'(?!s\b)(?={_LETTER}))*"
    r"|'s\b|\S",
    "whitespace": r"\S+",
    "chars": r"\S",
}

log = logging.getLogger(__name__)


def write_static(table: VectorTable, path: Path, *, overwrite: bool) -> None:
    """An unknown word is a row of zeros, which shortens a text's vector and does not turn it."""
    ours = table.vocabulary().tokenizer
    if ours.subwords:
        raise JaxembError(
            "The words of this table are pieces, which a StaticEmbedding cannot find."
        )
    backend = _tokenizer(table.words, ours, knows_case=table.tokenizer is not None)
    weights = {"embedding.weight": np.pad(table.vectors, ((0, 1), (0, 0)))}
    with atomic_folder(path, MODULES, overwrite=overwrite) as folder:
        (folder / MODULES).write_bytes(module_list(StaticEmbedding=""))
        (folder / WHOLE).write_bytes(backend.to_str().encode())
        (folder / WEIGHTS).write_bytes(safetensors.numpy.save(weights))


def _tokenizer(words: list[str], ours: Tokenizer, *, knows_case: bool) -> tokenizers.Tokenizer:
    phrases = {PHRASE_JOINT.join(pair) for pairs in ours.phrases for pair in pairs}
    keys = [ours.join(word.split(PHRASE_JOINT)) if word in phrases else word for word in words]
    rows = {key: row for row, key in reversed([*enumerate(keys)])} | {_UNKNOWN: len(keys)}
    backend = tokenizers.Tokenizer(models.WordLevel(rows, unk_token=_UNKNOWN))
    pattern = tokenizers.Regex(_PATTERNS.get(ours.name, _PATTERNS["words"]))
    backend.pre_tokenizer = pre_tokenizers.Split(pattern, "removed", invert=True)
    steps: list[normalizers.Normalizer] = [normalizers.Replace(tokenizers.Regex(r"\s+"), " ")]
    is_cased = not knows_case and any(re.search("[A-Z][a-z]", word) for word in words)
    if ours.name == "words" and not is_cased:
        steps += [normalizers.NFC(), normalizers.Lowercase(), normalizers.Replace("’", "'")]
    backend.normalizer = normalizers.Sequence(steps)
    # Added tokens are found first, the longest at each place. That also segments Chinese.
    segments = ours.name == "words"
    found_first = [
        tokenizers.AddedToken(key, single_word=not has_chinese(key), normalized=True)
        for word, key in zip(words, keys, strict=True)
        if word in phrases or (segments and len(key) > 1 and has_chinese(key))
    ]
    backend.add_tokens(found_first)
    return backend
