import itertools

import chex
import jax
import numpy as np
import pytest

from jaxemb.distributed.parallel import Hardware
from jaxemb.models.word2vec import data as feed_module
from jaxemb.models.word2vec.config import Word2VecConfig
from jaxemb.models.word2vec.data import PADDING, BlockFeed, keep_probabilities
from jaxemb.models.word2vec.objective import expected_window
from tests.helpers import make_corpus, topic_lines


@pytest.fixture(params=["one chunk", "many chunks"])
def corpus(request, tmp_path, monkeypatch):
    if request.param == "many chunks":
        monkeypatch.setattr(feed_module, "_SPAN", 64)
        monkeypatch.setattr(feed_module, "_MOST_IDS_IN_A_CHUNK", 64 * 50)
    return make_corpus(tmp_path, topic_lines())


def feed_for(corpus, devices=1, hosts=1, host=0, **settings):
    config = Word2VecConfig(**{"batch_size": 80, "sample": 0, "streams": 1} | settings)
    return BlockFeed(corpus, config, Hardware("cpu", devices, hosts=hosts, host=host))


def counts_in(blocks):
    return np.bincount(blocks.tokens[blocks.lines != PADDING])


@pytest.mark.parametrize("streams", [1, 5])
def test_without_subsampling_each_epoch_holds_every_token_once(corpus, streams):
    feed = feed_for(corpus, streams=streams)
    size = feed.steps_per_epoch
    first, second = feed.batches(range(size)), feed.batches(range(size, 2 * size))
    np.testing.assert_array_equal(counts_in(first), corpus.vocabulary.counts)
    np.testing.assert_array_equal(counts_in(second), corpus.vocabulary.counts)
    assert (first.tokens != second.tokens).mean() > 0.5


def test_subsampling_keeps_each_words_share(corpus):
    feed, counts = feed_for(corpus, sample=0.002), corpus.vocabulary.counts
    kept = counts_in(feed.batches(range(20 * feed.steps_per_epoch)))
    np.testing.assert_allclose(kept / 20 / counts, keep_probabilities(counts, 0.002), rtol=0.08)


def test_context_never_crosses_a_line(corpus):
    feed = feed_for(corpus, sample=0.002)
    blocks = feed.batches(range(feed.steps_per_epoch))
    topics = np.array([word[:3] for word in corpus.vocabulary.words])[blocks.tokens]
    together = (blocks.lines[..., 1:] == blocks.lines[..., :-1]) & (blocks.lines[..., 1:] >= 0)
    assert together.mean() > 0.5
    assert (topics[..., 1:] == topics[..., :-1])[together].all()


def test_a_step_is_the_same_however_it_is_reached(corpus):
    whole = feed_for(corpus, mode="cbow").batches(range(700))
    later = feed_for(corpus, mode="cbow").batches(range(223, 611))
    chex.assert_trees_all_equal(tuple(later), tuple(field[223:611] for field in whole))
    assert set(whole.radii.ravel()) == {1, 2, 3, 4, 5}


def test_more_devices_add_only_padding(corpus):
    alone, shared = (feed_for(corpus, devices).batches(range(9)) for devices in (1, 4))
    assert shared.tokens.shape[1] == 8
    chex.assert_trees_all_equal(tuple(alone), tuple(field[:, :5] for field in shared))
    assert (shared.lines[:, 5:] == PADDING).all()


@pytest.mark.parametrize(("streams", "hosts"), [(1, 2), (5, 4), (5, 2)])
def test_the_hosts_shares_make_up_the_batch(corpus, streams, hosts):
    whole = feed_for(corpus, 4, streams=streams).batches(range(60))
    shares = [
        feed_for(corpus, 4, hosts, n, streams=streams).batches(range(60)) for n in range(hosts)
    ]
    chex.assert_trees_all_equal(whole, jax.tree.map(lambda *parts: np.hstack(parts), *shares))


def test_window_weights_make_up_for_the_pairs_that_blocks_cut():
    weights = expected_window(16, 5)
    for distance in range(1, 8):
        # Over all 16 places where a block's edge may fall, a pair gets its reference weight.
        inside = [weights[i, i + distance] for i in range(16) if i + distance < 16]
        reached = [radius >= distance for radius in range(1, 6)]
        assert sum(inside) / 16 == pytest.approx(np.mean(reached))


@pytest.mark.parametrize("window", [1, 5, 6, 15, 256])
def test_a_block_is_longer_than_a_window(window):
    weights = expected_window(feed_module.block_length(window), window)
    assert len(list(itertools.takewhile(bool, weights[0, 1:]))) == window
