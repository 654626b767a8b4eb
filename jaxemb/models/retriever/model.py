"""A word's vector is a weight by its frequency, times the sum of its own row and its stems' rows.

A text is the sum of its words. Random rows already rank much as TF-IDF does, and training adds the
synonyms. The result is a plain table, which any tool that takes the mean of words can use.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxemb.tokenizers.words import has_chinese, is_mostly_chinese

_STEM_LENGTHS = (5, 7)
_MOST_CHARACTERS = 4
_USUAL_DOCUMENT = 100  # In words.


def word_vectors(
    own: Float[Any, "V D"], stems: Float[Any, "V P D"], weights: Float[Any, " V"]
) -> Float[Any, "V D"]:
    return weights[:, None] * (own + stems.sum(axis=1))


def word_weights(counts: Int[np.ndarray, " V"]) -> Float[np.ndarray, " V"]:
    """The square root of the IDF that each word would have in documents of a usual length."""
    uses = _USUAL_DOCUMENT * np.maximum(counts, 1) / max(counts.sum(), 1)
    return np.sqrt(np.log1p(1 / uses)).astype(np.float32)


def stem_ids(words: Sequence[str]) -> Int[np.ndarray, "V P"]:
    """A word's stems are its first letters, or in Chinese its characters, repeated if need be.

    Any other token, such as a number or an id, shares none.
    """
    width = _MOST_CHARACTERS if is_mostly_chinese(list(words)) else len(_STEM_LENGTHS)
    ids: dict[str, int] = {}

    def stems(word: str) -> list[str]:
        if has_chinese(word):
            return list(word)
        if not word.isalpha():
            return [word]
        singular = word.removesuffix("s") if len(word) > 3 else word
        return [f"{length}:{singular[:length]}" for length in _STEM_LENGTHS]

    each = ((stems(word) * width)[:width] for word in words)
    return np.array([[ids.setdefault(stem, len(ids)) for stem in own] for own in each], np.int32)
