"""One use of a word in a text: finding it, and its vector from any embedder."""

import collections
import functools
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import regex
from jaxtyping import Float

from jaxemb.inference.alignment import spell
from jaxemb.inference.embedding import Embedder, Layer, Segmented, embed_batches
from jaxemb.tokenizers.words import get_tokenizer

_PART_OF_COMPOUNDS = regex.compile(r"\p{Han}{2,}")
# GPT's first state is unlike all others, and a word with no space before it is another token.
OPENING = "\n "


class Use(NamedTuple):
    """The word is `text[start:stop]`."""

    text: str
    start: int
    stop: int


class UseVector(NamedTuple):
    vector: Float[np.ndarray, "..."]  # [D], or [L, D] for all layers.
    known: bool


def find_use(word: str, text: str) -> Use | None:
    """The first place where `word` stands by itself, in any case and encoding of its accents.

    Chinese of two or more characters also counts inside one longer word, as 苹果 in 苹果公司.
    """
    forms, folded = _encodings(word), text.casefold()
    if not any(form.casefold() in folded for form in forms):
        return None
    starts, stops = spell(text, get_tokenizer("words")).spans.T
    pattern = "|".join(map(regex.escape, forms))
    for match in regex.finditer(pattern, text, regex.I | regex.F, overlapped=True):
        start, stop = match.span()
        inside = _PART_OF_COMPOUNDS.fullmatch(word) and ((starts <= start) & (stop <= stops)).any()
        if inside or (start in starts and stop in stops):
            return Use(text, start, stop)
    return None


@functools.lru_cache(maxsize=1)  # One word is sought in every line of a file.
def _encodings(word: str) -> tuple[str, ...]:
    normalized = (unicodedata.normalize(form, word) for form in ("NFC", "NFD"))
    return tuple(dict.fromkeys([word, *normalized]))


def embed_uses(embedder: Embedder, uses: Iterable[Use], layer: Layer) -> Iterator[UseVector]:
    """The mean over the words that the embedder makes of each one, in its text."""
    places: collections.deque[slice] = collections.deque()

    def segmented(use: Use) -> Segmented:
        # Cut in three, or the embedder's own words might run across the edges of this one.
        text, start, stop = use
        before, inside, after = map(embedder.split, (text[:start], text[start:stop], text[stop:]))
        places.append(slice(len(before), len(before) + len(inside)))
        return Segmented(OPENING + text, before + inside + after)

    for found in embed_batches(embedder, map(segmented, uses), "word", layer):
        for first in found.lengths.cumsum() - found.lengths:
            place = places.popleft()
            vectors, known = found.vectors[first:][place], found.known[first:][place]
            mean = vectors.sum(axis=0) / max(1, len(vectors))
            yield UseVector(mean, bool(known.size and known.all()))
