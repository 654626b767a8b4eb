import math
from pathlib import Path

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


@pytest.mark.parametrize("exponent", [0.75, 1, 0, -0.5])
def test_noise_follows_a_power_of_the_counts(exponent):
    counts = 5000 // np.arange(1, 61)
    draws = Noise.from_counts(counts, exponent).draw(np.random.default_rng(0), (400_000,))
    expected = len(draws) * counts**exponent / (counts**exponent).sum()
    assert stats.chisquare(np.bincount(draws), expected).pvalue > 0.01


def test_training_takes_the_exponent_which_is_three_quarters_by_default(cli, monkeypatch):
    used, noise = [], Noise.from_counts
    monkeypatch.setattr(Noise, "from_counts", lambda c, e: used.append(e) or noise(c, e))
    Path("items.txt").write_text("a b c d\n" * 20)
    for out, flags in {"usual": (), "rare": ("--ns-exponent", -0.5)}.items():
        cli("train", "word2vec", "items.txt", "--out", out, "--steps=1", "--devices=1", *flags)
    assert [*dict.fromkeys(used)] == [0.75, -0.5]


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
