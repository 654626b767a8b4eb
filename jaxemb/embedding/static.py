"""A table of vectors as an embedder: it has one layer and ignores context."""

import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from jaxemb.embedding.pooling import Embedded, Layer, Text, check_pool, given_words, layer_index
from jaxemb.text.phrases import join_words
from jaxemb.text.tokenizers import get_tokenizer
from jaxemb.vectors.table import VectorTable

log = logging.getLogger(__name__)


class StaticEmbedder:
    """A word that not even its n-grams know is a zero vector, and means leave it out."""

    def __init__(self, table: VectorTable, tokenizer_name: str | None = None) -> None:
        """Cuts raw text with the named tokenizer, or else the table's own, or else `words`."""
        own = None if tokenizer_name else table.tokenizer
        self._table, self._tokenizer = table, own or get_tokenizer(tokenizer_name or "words")

    def __call__(self, texts: Sequence[Text], pool: str | None, layer: Layer) -> Embedded:
        check_pool(pool, has_cls=False)
        split = [self.split(text) if isinstance(text, str) else given_words(text) for text in texts]
        words = [word for text in split for word in text]
        vectors, known = self._table.look_up(words)
        lengths = np.array([len(text) for text in split], np.int64)
        if pool != "word":
            vectors = _means(vectors, known, lengths)
        every = layer_index(layer, 1) is None
        return Embedded(vectors[:, None] if every else vectors, words, lengths, known)

    def split(self, text: str) -> list[str]:
        # A file of vectors may be cased, so a word as written comes before its normal form.
        tokens, rows = self._tokenizer.split(text), self._table.rows
        words = [token if token in rows else self._tokenizer.normalize(token) for token in tokens]
        return (
            join_words(words, self._tokenizer.phrases, rows) if self._tokenizer.phrases else words
        )

    def warn(self, known: Bool[np.ndarray, " words"], cut: int) -> None:
        unknown, total = int((~known).sum()), len(known)
        if unknown > total / 4:
            log.warning(
                "%d of %d words have no vector: they are zeros, and means leave them out. "
                "Check that the text's language and --tokenizer suit the model.",
                *(unknown, total),
            )


def _means(vectors: np.ndarray, known: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    means = np.zeros((len(lengths), vectors.shape[1]), np.float32)
    stops = lengths.cumsum()
    for text, (start, stop) in enumerate(zip(stops - lengths, stops, strict=True)):
        if count := known[start:stop].sum():
            means[text] = vectors[start:stop].sum(axis=0, dtype=np.float64) / count
    return means
