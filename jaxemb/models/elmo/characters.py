"""A word as the ids of its UTF-8 bytes, in the scheme of the published ELMo."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

SENTENCE_START, SENTENCE_END, WORD_START, WORD_END, FILLER = range(256, 261)
CHARACTERS = 261
# The two words of one character that stand before and after a sentence.
ENDS = {"<S>": SENTENCE_START, "</S>": SENTENCE_END}


def spell(words: Sequence[str], length: int) -> Int[np.ndarray, "N length"]:
    """Each word between its two marks, cut or filled to `length`."""
    room = length - 2
    encoded = [b"?" if word in ENDS else word.encode()[:room] for word in words]
    sizes = np.fromiter(map(len, encoded), np.int32, len(encoded))
    ids = np.full((len(encoded), length), FILLER, np.int16)
    ids[:, 1:-1][np.arange(room) < sizes[:, None]] = np.frombuffer(b"".join(encoded), np.uint8)
    ids[:, 0], ids[np.arange(len(encoded)), sizes + 1] = WORD_START, WORD_END
    ids[:, 1] = [ENDS.get(w, first) for w, first in zip(words, ids[:, 1].tolist(), strict=True)]
    return ids


def columns_needed(ids: Int[np.ndarray, "N length"], widest: int) -> int:
    """Windows of filler alone are all alike, so the CNN's maximum needs only one of them."""
    return min(ids.shape[1], int((ids != FILLER).any(axis=0).sum()) + widest)
