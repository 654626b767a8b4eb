"""Where a text's words lie, which tokens make each, and which window of a long text reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.errors import JaxembError, check_string, excerpt
from jaxemb.io.records import token_of
from jaxemb.tokenizers.words import Tokenizer


@dataclass(frozen=True)
class Segmented:
    """Raw text whose words are already chosen, for a model that also reads what is between them."""

    text: str
    words: list[str]


Text = str | Sequence[str] | Segmented  # Raw text, or words that are taken as they are.


class Use(NamedTuple):
    """A word in its context. It is `text[start:stop]`."""

    text: str
    start: int
    stop: int


class WordSpans(NamedTuple):
    """A text as the tokenizer gets it, and the characters [start, stop) of each of its words."""

    text: str
    words: list[str]
    spans: Int[np.ndarray, "W 2"]


class Window(NamedTuple):
    """The tokens that the model reads together, and those of them whose states are used."""

    read: range
    used: range


def given_words(text: Text) -> list[str]:
    """The words of a text that is not raw."""
    if isinstance(text, Segmented):
        return text.words
    if isinstance(text, Sequence | np.ndarray) and not isinstance(text, bytes):
        words = list(map(token_of, text))
        if all(isinstance(word, str) for word in words):
            return words
    raise JaxembError(f"A text is a string or a list of words, not {excerpt(repr(text))}.")


def locate_words(text: Text, tokenizer: Tokenizer) -> WordSpans:
    """Words that are given without their text are joined by spaces."""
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
    first, lengths = np.array(starts, int), np.fromiter(map(len, words), int)
    return WordSpans(text, words, np.column_stack([first, first + lengths]))


def tokens_of_words(
    words: Int[np.ndarray, "W 2"], tokens: Int[np.ndarray, "N 2"]
) -> Int[np.ndarray, "W 2"]:
    """The tokens [first, stop) that share a character with each word."""
    first = tokens[:, 1].searchsorted(words[:, 0], side="right")
    stop = np.maximum(first, tokens[:, 0].searchsorted(words[:, 1]))
    return np.column_stack([first, np.where(words[:, 0] < words[:, 1], stop, first)])


def windows(tokens: int, room: int, *, causal: bool) -> Iterator[Window]:
    """Neighbours overlap by a quarter. A token is used where it has the most context."""
    last, step = max(0, tokens - room), max(1, room * 3 // 4)
    starts, used_to = [*range(0, last, step), last], 0
    for start, following in zip(starts, [*starts[1:], None], strict=True):
        stop = min(start + room, tokens)
        used = range(used_to, stop if causal or following is None else (following + stop) // 2)
        yield Window(range(start, stop), used)
        used_to = used.stop
