"""A model's words and their vectors. One that reads spellings has vectors for other words too."""

import functools
import itertools
from collections.abc import Callable, Iterable

import numpy as np
import regex
from jaxtyping import Bool, Float

from jaxemb.errors import JaxembError
from jaxemb.inference.embedding import Embedder, embed_batches
from jaxemb.progress import Meter
from jaxemb.vectors.table import VectorTable, folded_rows

_WHOLE_WORD = regex.compile(r"\w[\w'.-]*")


class Lexicon:
    def __init__(
        self, listed: VectorTable, speller: Callable[[], Embedder | None] = lambda: None
    ) -> None:
        """If the vectors of `listed` have no columns, they are worked out when first needed."""
        self.listed, self._speller = listed, speller

    @functools.cached_property
    def table(self) -> VectorTable:
        table = self.listed if self.listed.dim else self._spelt(self.listed.words)
        table.vectors.setflags(write=False)  # Queries keep the vectors' lengths.
        return table

    def to_search(self) -> VectorTable:
        if not self.listed.words:
            raise JaxembError(
                "The model has no list of words. Put one in its folder as vocab.txt, a word a line."
            )
        return self.table

    def to_look_up(self, words: list[str]) -> VectorTable:
        """A table that has these words, if the model can give them vectors."""
        if not all(isinstance(word, str) for word in words):
            return self.listed  # Which refuses them.
        if self.listed.dim and None not in map(self.listed.find, words):
            return self.table
        return self._spelt(words)

    def to_score(self, words: Iterable[str]) -> VectorTable:
        """Likewise, but for folded words, and without those whose characters it never learnt."""
        if not (self.listed.ngrams or self.has_pieces):
            return self._spelt(words, only_known=True)
        rows, distinct = folded_rows(self.listed.words), list(dict.fromkeys(words))
        listed = [self.listed.words[rows[word]] if word in rows else word for word in distinct]
        vectors, known = self.look_up(listed)
        return VectorTable(list(itertools.compress(distinct, known)), vectors[known])

    @property
    def has_pieces(self) -> bool:
        return bool(self.listed.tokenizer and self.listed.tokenizer.subwords)

    def look_up(self, words: list[str]) -> tuple[Float[np.ndarray, "N D"], Bool[np.ndarray, " N"]]:
        """As the table's, but a word that is cut into known pieces is their mean."""
        vectors, known = self.table.look_up(words)
        if (tokenizer := self.listed.tokenizer) and (subwords := tokenizer.subwords):
            unknown = subwords.unknown_id is not None and subwords.labels[subwords.unknown_id]
            for place in np.flatnonzero(~known):
                pieces, found = self.table.look_up(cut := tokenizer.split(words[place]))
                if cut and found.all() and unknown not in cut:
                    vectors[place], known[place] = pieces.mean(axis=0), True
        return vectors, known

    def with_words(self, words: list[str]) -> VectorTable:
        """Those of `words` that it can look up."""
        vectors, known = self.look_up(words)
        kept = list(itertools.compress(words, known))
        return VectorTable(kept, vectors[known], self.listed.tokenizer)

    def whole_words(self) -> list[str]:
        """Those of the listed words that are neither pieces, special tokens nor punctuation."""
        return list(filter(_WHOLE_WORD.fullmatch, self.listed.words))

    def _spelt(self, words: Iterable[str], *, only_known: bool = False) -> VectorTable:
        if not (embedder := self._speller()):
            return self.table
        distinct, found, done = list(dict.fromkeys(words)), [], 0
        with Meter("embedding", total=len(distinct)) as meter:
            for batch in embed_batches(embedder, zip(distinct), None, -1):
                found.append(batch)
                if done := done + len(batch.words):
                    meter.update(done, f"{done:,} words")
        vectors = np.concatenate([batch.vectors for batch in found])
        if only_known:
            known = np.concatenate([batch.known for batch in found])
            distinct, vectors = list(itertools.compress(distinct, known)), vectors[known]
        return VectorTable(distinct, vectors, self.listed.tokenizer)
