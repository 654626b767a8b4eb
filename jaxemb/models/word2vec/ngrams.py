"""Training with character n-grams: a word's vector is the mean of its own and its n-grams'.

fastText gathers and moves some twenty rows for each token. Here the steps move the means alone,
as in plain word2vec. After each round, a word's change goes to its n-grams, and theirs comes back
to all the words that have them.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32
from scipy.sparse import csr_array

from jaxemb.models.word2vec.config import Word2VecConfig
from jaxemb.nn.sparse import SparseMatrix
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, Parent
from jaxemb.vectors.table import Ngrams, VectorTable, hash_ngrams

MOST_WORDS = 1.4  # The most words' worth of change that an n-gram takes in a round.
# The n-grams' changes are scaled down, so a word's own is too, or it would learn in their place.
OWN_SHARE = 0.5
_TINY = 1e-30

log = logging.getLogger(__name__)


class Spellings(NamedTuple):
    """A vocabulary's n-grams. Those that are in the same words learn alike, and share a row.

    `uses[word, row]` is how often each of the row's n-grams is in the word.
    """

    lengths: tuple[int, int]
    keys: UInt32[np.ndarray, " K"]
    rows: Int[np.ndarray, " K"]
    uses: Any

    @classmethod
    def of(cls, words: Sequence[str], shortest: int, longest: int) -> "Spellings":
        owners, hashes = hash_ngrams(words, shortest, longest)
        keys, numbers = np.unique(hashes, return_inverse=True)
        marks = np.zeros(len(keys), np.uint64)  # A sum of random numbers stands for a set of words.
        np.add.at(marks, numbers, np.random.PCG64(0).random_raw(len(words))[owners])
        _, firsts, rows = np.unique(marks, return_index=True, return_inverse=True)
        entries = (np.ones(len(owners), np.float32), (owners, numbers))
        uses = csr_array(entries, (len(words), len(keys)))[:, firsts]
        return cls((shortest, longest), keys, rows.astype(np.int32), uses)

    def with_vectors(self, vectors: Float[np.ndarray, "G D"]) -> Ngrams:
        return Ngrams(*self.lengths, vectors, self.keys, self.rows)


def spellings_for(config: Word2VecConfig, vocabulary: Vocabulary) -> Spellings | None:
    if not (config.subwords and config.min_ngram and config.max_ngram):
        return None
    return Spellings.of(vocabulary.words, config.min_ngram, config.max_ngram)


class Sharing(NamedTuple):
    """What carries changes from words to n-grams and back.

    `loads` has the weight of the terms that move each word in a round.
    """

    to_ngrams: SparseMatrix
    to_words: SparseMatrix
    own_shares: Float[Any, " V"]
    loads: Float[Any, " V"]

    @classmethod
    def of(cls, spellings: Spellings, loads: Float[np.ndarray, " V"]) -> "Sharing":
        weights = spellings.uses * np.bincount(spellings.rows)[None, :]
        shares = 1 / (1 + weights.sum(axis=1))
        to_ngrams, to_words = map(SparseMatrix.of, (spellings.uses.T, weights * shares[:, None]))
        own_shares = (OWN_SHARE * shares).astype(np.float32)
        return cls(to_ngrams, to_words, own_shares, loads.astype(np.float32))

    def share(
        self,
        before: Float[Array, "V D"],
        after: Float[Array, "V D"],
        ngrams: Float[Array, "G D"],
        rate: Array,
    ) -> tuple[Float[Array, "V D"], Float[Array, "G D"]]:
        """The words' and the n-grams' vectors after a round that moved the words alone.

        As in fastText, an n-gram takes the whole change of each of its words. But all of those
        were made from one stale point, and would overshoot. A word that has gone the share
        1 - exp(-rate * load) of its way counts as so much of a word, and the sum is scaled down
        to MOST_WORDS of them. That rests on a guess, so it is also scaled by at most
        sum(|d|^2) / |sum(d)|^2, which leaves the mean of changes d that all swing the same way.
        """
        changes, progress = after - before, -jnp.expm1(-rate * self.loads)
        columns = jnp.column_stack([changes, progress, jnp.sum(changes**2, axis=1)])
        zeros = jnp.zeros((len(ngrams), columns.shape[1]), ngrams.dtype)
        found = self.to_ngrams.add_product(zeros, columns)
        sums, words, squares = found[:, :-2], found[:, -2:-1], found[:, -1:]
        alike = jnp.sum(sums**2, axis=1, keepdims=True) / (squares + _TINY)
        moves = sums / jnp.maximum(1, jnp.maximum(words / MOST_WORDS, alike))
        own = before + self.own_shares[:, None] * changes
        return self.to_words.add_product(own, moves), ngrams + moves


def warm_start(config: Word2VecConfig, parent: Parent, vocabulary: Vocabulary) -> Params:
    table, run = parent.table, parent.trained
    start = {"inputs": table.vectors}
    # New counts give a new Huffman tree, in which the old nodes' weights mean nothing.
    if run and not (config.hierarchical_softmax or run.config.hierarchical_softmax):
        start["outputs"] = run.params["outputs"]
    else:
        log.info(
            "Only the words' vectors carry over from %s. The output weights are new.", config.init
        )
    if spellings := spellings_for(config, vocabulary):
        start["ngrams"] = _first_ngrams(spellings, table)
    if table.ngrams:
        new = table.ngrams.spell(vocabulary.words[len(table.words) :])[0]
        start["inputs"] = np.concatenate([table.vectors, new])
    return start


def _first_ngrams(spellings: Spellings, table: VectorTable) -> Float[np.ndarray, "G D"]:
    """A row is the mean of its n-grams' earlier vectors, or without any, of its words'."""
    if not table.ngrams:
        uses = spellings.uses[: len(table.words)].T
        return uses @ table.vectors / np.maximum(uses.sum(axis=1), 1)[:, None]
    known = (earlier := table.ngrams.rows_of(spellings.keys)) >= 0
    sizes = np.bincount(spellings.rows).astype(np.float32)
    entries = (1 / sizes[spellings.rows[known]], (spellings.rows[known], earlier[known]))
    return csr_array(entries, (len(sizes), len(table.ngrams.vectors))) @ table.ngrams.vectors
