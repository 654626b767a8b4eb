"""Makes up queries, as in the inverse cloze task (Lee, Chang and Toutanova 2019).

A query is a run of a passage's words, which is usually taken out of the passage. A step's queries
and passages are the rows of one sparse matrix, with a column for each feature that they use.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csr_array

from jaxemb.batching import round_up
from jaxemb.data.batches import NOTHING, Batches, Shuffle
from jaxemb.data.corpus import LINE_END, Corpus
from jaxemb.distributed.parallel import Hardware
from jaxemb.errors import JaxembError
from jaxemb.models.retriever.config import ResolvedRetriever
from jaxemb.nn.sparse import SparseMatrix, count_runs, groups_of

LONGEST_PASSAGE = 512  # In tokens, which is about what `index` makes of a long document.
TAKEN_OUT = 0.8  # The other queries stay in their passages, and teach that equal words match.

_SAMPLED_STEPS, _SPARE = 4, 1.04


class Passages(NamedTuple):
    """Where each lies among the corpus's ids."""

    starts: Int[np.ndarray, " N"]
    lengths: Int[np.ndarray, " N"]


class Pairs(NamedTuple):
    """One step, of which each device gets a part of every array.

    The rows of `weights` are the B queries and then their passages. Its columns are `features`.
    """

    features: Int[Any, " U"]
    weights: SparseMatrix
    transposed: SparseMatrix
    real: Bool[Any, " B"]


def find_passages(corpus: Corpus) -> Passages:
    """Each line of at least two tokens. A long one is cut into equal parts."""
    found, done = [np.array([-1])], 0
    for ids in corpus.blocks():
        found.append(done + np.flatnonzero(ids == LINE_END))
        done += len(ids)
    ends = np.concatenate([*found, [done]])
    starts, lengths = ends[:-1] + 1, np.diff(ends) - 1
    parts = np.where(lengths > 1, -(-lengths // LONGEST_PASSAGE), 0)
    if parts.sum() < 2:
        raise JaxembError(
            "A retriever learns to tell documents apart, so it needs at least two, each of two "
            "words or more. In a text file, put a document on each line."
        )
    lines, numbers = _owners_and_places(parts)
    first, stop = ((numbers + n) * lengths[lines] // parts[lines] for n in (0, 1))
    return Passages(starts[lines] + first, stop - first)


def draw_counts(
    corpus: Corpus, passages: Passages, config: ResolvedRetriever, rng: np.random.Generator
) -> Any:
    """The counts [2B, V] of a query from each passage, and of what is left of that."""
    (starts, lengths), size, most = passages, len(passages.starts), config.query_length
    wanted = rng.integers(math.ceil(most / 4), most + 1, size)
    query_lengths = np.minimum(wanted, lengths // 2)
    firsts = rng.integers(lengths - query_lengths + 1)
    owners, places = _owners_and_places(lengths)
    ids = corpus.take(starts[owners] + places)

    in_query = (places >= firsts[owners]) & (places < (firsts + query_lengths)[owners])
    is_taken = in_query & (rng.random(size) < TAKEN_OUT)[owners]
    in_passage = ~is_taken & (rng.random(len(ids), np.float32) >= config.dropout)
    in_query, in_passage = in_query & (ids >= 0), in_passage & (ids >= 0)
    rows = np.concatenate([owners[in_query], size + owners[in_passage]])
    entries = np.ones(len(rows), np.float32), (rows, np.append(ids[in_query], ids[in_passage]))
    return csr_array(entries, (2 * size, len(corpus.vocabulary)))


def batches(
    corpus: Corpus, features: Any, config: ResolvedRetriever, hardware: Hardware
) -> Batches:
    """The devices change nothing in them but the padding. `features` are those of each word."""
    every, devices = corpus.index, hardware.devices
    shuffle = Shuffle(len(every.starts), batch_size=config.batch_size, seed=config.seed)
    size = round_up(config.batch_size, devices)

    def draw(step: int, count: int) -> tuple[np.ndarray, Any, Any]:
        """Of the step's first `count` passages: the features, the weights and their transpose."""
        [chosen] = shuffle.indices(range(step, step + 1))
        chosen = chosen[chosen != NOTHING][:count]
        rng = np.random.default_rng([config.seed, 3, step])
        found = draw_counts(corpus, Passages(*(a[chosen] for a in every)), config, rng) @ features
        is_used = np.bincount(found.indices, minlength=features.shape[1]) > 0
        used, columns = np.flatnonzero(is_used), is_used.cumsum()[found.indices] - 1
        lengths = np.pad(np.diff(found.indptr).reshape(2, -1), ((0, 0), (0, size - len(chosen))))
        bounds = np.append(0, lengths.cumsum())  # With empty rows to fill the batch.
        weights = csr_array((found.data, columns, bounds), (2 * size, len(used)))
        return used, weights, weights.T.tocsr()

    def sizes(used: np.ndarray, *matrices: Any) -> np.ndarray:
        return np.array([len(used), *map(count_runs, matrices)])

    sampled = [sizes(*draw(step, size)) for step in range(_SAMPLED_STEPS)]
    room = np.ceil(_SPARE * np.max(sampled, axis=0)).astype(int) + LONGEST_PASSAGE
    shapes = [groups_of(runs, devices) for runs in room[1:]]

    def pairs(step: int) -> Pairs:
        count = config.batch_size
        while (sizes(*(found := draw(step, count))) > room).any():  # Rarely, some must sit out.
            count = count * 9 // 10
        used, weights, _ = found
        used = np.pad(used, (0, round_up(room[0], devices) - len(used))).astype(np.int32)
        real = (np.diff(weights.indptr).reshape(2, size) > 0).all(axis=0)
        return Pairs._make([used, *map(SparseMatrix.of, found[1:], shapes), real])

    def read(steps: range) -> Pairs:
        return jax.tree.map(lambda *arrays: hardware.own(np.stack(arrays)), *map(pairs, steps))

    return Batches(read, shuffle.steps_per_epoch, corpus.summary.tokens / shuffle.steps_per_epoch)


def _owners_and_places(sizes: Int[np.ndarray, " N"]) -> tuple[np.ndarray, np.ndarray]:
    """For things of these sizes laid end to end, whose each place is, and its number within it."""
    owners = np.arange(len(sizes)).repeat(sizes)
    return owners, np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners]
