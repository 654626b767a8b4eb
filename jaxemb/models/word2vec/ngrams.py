"""Training with character n-grams: a word's vector is the mean of its own and its n-grams'.

fastText gathers and moves some twenty rows for each token. Here the steps move the means alone,
as in plain word2vec. After each round, a word's change goes to its n-grams, and theirs comes back
to all the words that have them.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32
from scipy.sparse import csr_array

from jaxemb.distributed.parallel import AXIS
from jaxemb.models.word2vec.config import Word2VecConfig
from jaxemb.nn.sparse import SparseMatrix, count_runs, groups_of
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, Parent
from jaxemb.vectors.table import Ngrams, VectorTable, hash_ngrams

MOST_WORDS = 1.0  # The most words' worth of change that an n-gram takes in a round.
# The n-grams' changes are scaled down, so a word's own is too, or it would learn in their place.
OWN_SHARE = 0.5
CURVATURE = 0.35  # About the sum of the sigmoid's slopes over one prediction's terms.
# A word starts as the mean of many random rows would. Its own row learns too slowly to shed more.
FIRST_SCALE = 0.1
_KNOTS = (0, 1 / 256, 1 / 64, 1 / 16, 1 / 4, 1)
_TYPICAL = 2048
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

    `loads` has the weight of the terms that move each word in a round, and `typical` are words in
    proportion to it. Each device sees to a part of the n-grams, so both matrices have a first axis
    for the devices.
    """

    to_ngrams: tuple[Any, ...]
    to_words: tuple[Any, ...]
    own_shares: Float[Any, " V"]
    loads: Float[Any, " V"]
    typical: Int[Any, " S"]

    @classmethod
    def of(cls, spellings: Spellings, loads: Float[np.ndarray, " V"], devices: int) -> "Sharing":
        weights = spellings.uses * np.bincount(spellings.rows)[None, :]
        shares = 1 / (1 + weights.sum(axis=1))
        size = math.ceil(weights.shape[1] / devices)
        parts = [slice(n * size, (n + 1) * size) for n in range(devices)]
        to_ngrams = _stacked([spellings.uses.tocsc()[:, part].T for part in parts])
        to_words = _stacked([(weights * shares[:, None]).tocsc()[:, part] for part in parts])
        own_shares = (OWN_SHARE * shares).astype(np.float32)
        typical = loads.cumsum().searchsorted((np.arange(_TYPICAL) + 0.5) / _TYPICAL * loads.sum())
        return cls(to_ngrams, to_words, own_shares, loads.astype(np.float32), typical.astype("i4"))

    def share(
        self,
        before: Float[Array, "V D"],
        after: Float[Array, "V D"],
        ngrams: Float[Array, "G D"],
        outputs: Float[Array, "S D"],
        rate: Array,
    ) -> tuple[Float[Array, "V D"], Float[Array, "G D"]]:
        """The words' and the n-grams' vectors after a round that moved the words alone.

        As in fastText, an n-gram takes the whole change of each of its words. But all of those
        were made from one stale point, and would overshoot where the loss curves. Along an axis on
        which the typical `outputs` have the mean square c, a word has gone the share
        1 - exp(-CURVATURE * rate * load * c) of its way. It counts there as so much of a word, and
        the sum is scaled down to MOST_WORDS of them. Most axes are so flat that they keep it all.

        That is an estimate, so a move m is also scaled by at most sum(|d|^2) / |m|^2, which leaves
        the mean of changes d that all swing the same way.
        """
        squares, axes = jnp.linalg.eigh(outputs.T @ outputs / len(outputs))
        # The shares are found at a few values of c, and interpolated for the axes.
        knots = jnp.maximum(squares[-1], _TINY**0.5) * jnp.asarray(_KNOTS, squares.dtype)
        units = jnp.eye(len(knots), dtype=squares.dtype)[1:]
        interpolate = jax.vmap(jnp.interp, (None, None, 0))(squares, knots, units)
        progress = -jnp.expm1(-CURVATURE * rate * self.loads[:, None] * knots[None, 1:])

        changes, dim = after - before, before.shape[1]
        columns = jnp.column_stack([changes @ axes, progress, jnp.sum(changes**2, axis=1)])
        device, size = jax.lax.axis_index(AXIS), math.ceil(len(ngrams) / jax.lax.axis_size(AXIS))
        to_ngrams, to_words = jax.tree.map(lambda each: jnp.asarray(each)[device], self[:2])
        found = SparseMatrix(*to_ngrams).add_product(
            jnp.zeros((size, columns.shape[1]), ngrams.dtype), columns
        )
        moves = found[:, :dim] / jnp.maximum(1, found[:, dim:-1] @ interpolate / MOST_WORDS)
        alike = jnp.sum(moves**2, axis=1, keepdims=True) / (found[:, -1:] + _TINY)
        moves = moves / jnp.maximum(1, alike) @ axes.T
        shared = jax.lax.psum(
            SparseMatrix(*to_words).add_product(jnp.zeros_like(before), moves), AXIS
        )
        ngrams += jax.lax.all_gather(moves, AXIS, tiled=True)[: len(ngrams)]
        return before + self.own_shares[:, None] * changes + shared, ngrams


def _stacked(matrices: list[Any]) -> tuple[Any, ...]:
    """The arrays of a SparseMatrix for each."""
    shape = groups_of(max(map(count_runs, matrices)))
    return tuple(
        map(np.stack, zip(*(SparseMatrix.of(one, shape) for one in matrices), strict=True))
    )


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
