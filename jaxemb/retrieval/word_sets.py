"""Each text's distinct words, which tell apart some texts that their vectors do not."""

import itertools
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxemb.batching import batches_by_size
from jaxemb.inference.words import Lexicon
from jaxemb.retrieval.bm25 import WORDLIKE
from jaxemb.retrieval.columns import Columns
from jaxemb.tokenizers.words import fold, get_tokenizer

_BATCH_CHARACTERS, _OF_A_TEXT, _REMEMBERED_WORDS = 1 << 20, 20, 1 << 18
_PUNCTUATION = 0  # Its key. That of a word is a hash, and is odd if it is out of vocabulary.


class Reader(NamedTuple):
    """How a model cuts a text into words, and which of some words it has a vector for."""

    split: Callable[[str], list[str]]
    knows: Callable[[list[str]], Iterable[bool]]

    @classmethod
    def of(cls, lexicon: Lexicon) -> "Reader":
        table, tokenizer = lexicon.listed, lexicon.listed.text_tokenizer
        if subwords := lexicon.subwords:
            return cls(
                get_tokenizer("words").split,
                lambda words: (subwords.unknown_id not in ids for ids in subwords.ids(words)),
            )
        if not table.dim:  # The model reads any word by its characters.
            return cls(tokenizer.split, lambda words: [True] * len(words))
        return cls(lexicon.embedder().split, lambda words: table.look_up(words)[1].tolist())


class WordSets:
    """Kept on disk, as hashes."""

    def __init__(self, texts: Iterable[str], reader: Reader) -> None:
        self._columns, sizes, keys = Columns(), [np.zeros(1, int)], dict[str, int]()
        for batch in batches_by_size(texts, lambda x: _OF_A_TEXT + len(x), _BATCH_CHARACTERS):
            split = [{*reader.split(text)} for text in batch]
            words = list(itertools.chain.from_iterable(split))
            keys = keys if len(keys) < _REMEMBERED_WORDS else {}
            new = [word for word in {*words} if word not in keys]
            keys.update(zip(new, map(_key, new, reader.knows(new)), strict=True))
            found = np.fromiter(map(keys.__getitem__, words), np.int64, len(words))
            owners = np.arange(len(batch)).repeat(list(map(len, split)))
            pairs = np.sort((owners << 32 | found)[found != _PUNCTUATION])
            pairs = pairs[np.diff(pairs, prepend=-1) > 0]  # `The` and `the` have one key.
            self._columns.append("keys", pairs & 0xFFFFFFFF, "<u4")
            sizes.append(np.bincount(pairs >> 32, minlength=len(batch)))
        self._bounds = np.concatenate(sizes).cumsum()

    def read(self, texts: Int[np.ndarray, " N"]) -> tuple[Any, Bool[np.ndarray, " V"]]:
        """A sparse matrix with a 1 for each word of each text, and which columns are unknown."""
        from scipy.sparse import csr_array

        starts, stops = self._bounds[texts], self._bounds[texts + 1]
        keys, places = np.unique(
            self._columns.gather("keys", "<u4", starts, stops), return_inverse=True
        )
        parts = np.ones(len(places), np.float32), places, np.append(0, (stops - starts).cumsum())
        return csr_array(parts, (len(texts), len(keys))), keys % 2 == 1


def _key(word: str, is_known: bool) -> int:
    if not WORDLIKE.search(word):
        return _PUNCTUATION
    return max(2, zlib.crc32(fold(word).encode()) & ~1) + (not is_known)
