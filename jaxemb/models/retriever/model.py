"""A word's vector is a weight by its frequency, times the sum of its own row and its stems' rows.

A text is the sum of its words. Random rows already rank much as TF-IDF does, and training adds the
synonyms. The result is a plain table, which any tool that takes the mean of words can use.
"""

from typing import Any

import numpy as np
import regex
from jaxtyping import Float
from scipy.sparse import csr_array

from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import has_chinese

_STEM_LENGTHS = (5, 7)
_USUAL_DOCUMENT = 100  # In words.
_PUNCTUATION, _OF_PUNCTUATION = regex.compile(r"\p{P}+"), 0.02


def features_of(vocabulary: Vocabulary) -> Any:
    """The sparse matrix [V, F] that makes the words' vectors of the rows. Their own come first."""
    tokenizer, size = vocabulary.tokenizer, len(vocabulary)

    def stems_of(word: str) -> list[str]:
        """A term such as `il-6` shares those of its parts, and of its spelling without marks."""
        if word.isalnum() or not tokenizer.compounds or len(parts := tokenizer.split(word)) < 2:
            return _stems_of(word)
        names = [part for part in parts if part[0].isalnum()]
        return [
            stem for name in dict.fromkeys([*names, "".join(names)]) for stem in _stems_of(name)
        ]

    each = list(map(stems_of, vocabulary.words))
    ids: dict[str, int] = {}
    shared = [ids.setdefault(stem, size + len(ids)) for stems in each for stem in stems]
    words = np.append(np.arange(size), np.arange(size).repeat(list(map(len, each))))
    entries = word_weights(vocabulary)[words], (words, np.array([*range(size), *shared]))
    return csr_array(entries, (size, size + len(ids)))


def word_weights(vocabulary: Vocabulary) -> Float[np.ndarray, " V"]:
    """The square root of the IDF that each word would have in documents of a usual length.

    Punctuation hardly counts. A question mark is rare in documents, and ends every query.
    """
    uses = _USUAL_DOCUMENT * np.maximum(vocabulary.counts, 1) / max(vocabulary.counts.sum(), 1)
    are_marks = [bool(_PUNCTUATION.fullmatch(word)) for word in vocabulary.words]
    return (np.sqrt(np.log1p(1 / uses)) * np.where(are_marks, _OF_PUNCTUATION, 1)).astype("f4")


def _stems_of(word: str) -> list[str]:
    """Its first letters, or in Chinese its characters and their pairs. An id shares none."""
    if has_chinese(word):
        return [*word, *(word[n : n + 2] for n in range(len(word) - 1))]
    if not word.isalpha():
        return [f"{length}={word}" for length in _STEM_LENGTHS]
    singular = word.removesuffix("s") if len(word) > 3 else word
    return [f"{length}:{singular[:length]}" for length in _STEM_LENGTHS]
