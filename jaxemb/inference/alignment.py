"""Which tokens make each word, and which window of a long text speaks for each token."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.errors import check_string
from jaxemb.inference.embedding import Segmented, Text, given_words
from jaxemb.tokenizers.words import Tokenizer


class Spelt(NamedTuple):
    """A text as the tokenizer gets it, and the characters [start, stop) of each of its words."""

    text: str
    words: list[str]
    spans: Int[np.ndarray, "W 2"]


def spell(text: Text, tokenizer: Tokenizer) -> Spelt:
    """Words that are given are joined by spaces."""
    text = Segmented(text, tokenizer.split(text)) if isinstance(text, str) else text
    if isinstance(text, Segmented):
        words, text, starts, stop = text.words, text.text, [], 0
        for word in words:
            starts.append(start := text.index(word, stop))
            stop = start + len(word)
    else:
        words = given_words(text)
        text, starts = " ".join(words), np.cumsum([0, *(len(w) + 1 for w in words)])[:-1].tolist()
    check_string(text, "A text")
    first = np.array(starts, int)
    return Spelt(text, words, np.column_stack([first, first + np.fromiter(map(len, words), int)]))


def tokens_of_words(
    words: Int[np.ndarray, "W 2"], tokens: Int[np.ndarray, "N 2"]
) -> Int[np.ndarray, "W 2"]:
    """The tokens [first, stop) that share a character with each word."""
    first = tokens[:, 1].searchsorted(words[:, 0], side="right")
    stop = np.maximum(first, tokens[:, 0].searchsorted(words[:, 1]))
    return np.column_stack([first, np.where(words[:, 0] < words[:, 1], stop, first)])


class Window(NamedTuple):
    """The tokens that the model reads together, and those of them whose states are used."""

    read: range
    used: range


def windows(tokens: int, room: int, *, causal: bool) -> Iterator[Window]:
    """Neighbours overlap by a quarter. A token is used where it has the most context."""
    last, step = max(0, tokens - room), max(1, room * 3 // 4)
    starts, used_to = [*range(0, last, step), last], 0
    for start, following in zip(starts, [*starts[1:], None], strict=True):
        stop = min(start + room, tokens)
        used = range(used_to, stop if causal or following is None else (following + stop) // 2)
        yield Window(range(start, stop), used)
        used_to = used.stop
