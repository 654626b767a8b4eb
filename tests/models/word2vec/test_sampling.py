import math

import numpy as np
import pytest
from scipy import stats

from jaxemb.models.word2vec.data import Noise, keep_probabilities
from jaxemb.models.word2vec.objective import huffman_paths
from tests import oracles


def test_keep_probabilities_are_the_c_tools():
    counts = np.array([9000, 990, 10])
    expected = [(math.sqrt(c / 100) + 1) * 100 / c for c in (9000, 990)] + [1]
    np.testing.assert_allclose(keep_probabilities(counts, 0.01), expected)
    np.testing.assert_array_equal(keep_probabilities(counts, 0), 1)


def test_noise_follows_counts_to_the_three_quarters():
    counts = 5000 // np.arange(1, 61)
    draws = Noise.from_counts(counts).draw(np.random.default_rng(0), (400_000,))
    expected = len(draws) * counts**0.75 / (counts**0.75).sum()
    assert stats.chisquare(np.bincount(draws), expected).pvalue > 0.01


@pytest.mark.parametrize(
    "counts", [[1, 1], [5] * 9, 1000 // np.arange(1, 200), 2 ** np.arange(44, 0, -1)]
)
def test_huffman_codes_are_optimal_and_define_a_distribution(counts):
    counts = np.array(counts)
    nodes, signs = huffman_paths(counts)
    assert (signs != 0).sum(axis=1) @ counts == oracles.huffman_cost(counts.tolist())
    assert set(nodes.ravel()) == set(range(len(counts) - 1))

    scores = np.random.default_rng(0).normal(size=len(counts) - 1)
    each_turn = np.where(signs != 0, 1 / (1 + np.exp(-signs * scores[nodes])), 1)
    assert each_turn.prod(axis=1).sum() == pytest.approx(1)
