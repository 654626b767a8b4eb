"""A table of vectors as an embedder: it has one layer and ignores context."""

from collections.abc import Sequence

import numpy as np

from jaxemb.embedding.pooling import Embedder, Text, WordStates
from jaxemb.errors import JaxembError, excerpt
from jaxemb.text.tokenizers import get_tokenizer
from jaxemb.vectors.table import VectorTable


def static_embedder(table: VectorTable, tokenizer_name: str | None = None) -> Embedder:
    """Cuts raw text with the named tokenizer, or else the table's own, or else `words`."""
    if tokenizer_name:
        tokenizer = get_tokenizer(tokenizer_name)
    else:
        tokenizer = table.tokenizer or get_tokenizer("words")

    def words_of(text: Text) -> list[str]:
        if isinstance(text, str):
            # A file of vectors may be cased, so a word as written comes before its normal form.
            tokens = tokenizer.split(text)
            return [
                token if token in table.rows else tokenizer.normalize(token) for token in tokens
            ]
        if isinstance(text, Sequence | np.ndarray) and all(isinstance(word, str) for word in text):
            return list(text)
        raise JaxembError(f"A text is a string or a list of words, not {excerpt(repr(text))}.")

    def embed(texts: Sequence[Text]) -> WordStates:
        split = [words_of(text) for text in texts]
        words = [word for text in split for word in text]
        rows = np.array([-1 if (row := table.find(word)) is None else row for word in words], int)
        known = rows >= 0
        states = table.vectors[rows, None]
        states[~known] = 0
        return WordStates(words, np.array([len(text) for text in split], np.int64), states, known)

    return embed
