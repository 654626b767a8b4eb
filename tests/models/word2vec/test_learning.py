import math

import numpy as np
import pytest

import jaxemb
from jaxemb.distributed.parallel import Hardware
from jaxemb.models.word2vec.config import Word2VecConfig
from jaxemb.models.word2vec.defaults import resolve
from jaxemb.runs.checkpoints import restore_params
from jaxemb.runs.directory import Run
from tests.helpers import read_metrics, topic_lines, topic_purity


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("hierarchical", [False, True])
@pytest.mark.parametrize("mode", ["skipgram", "cbow"])
@pytest.mark.slow
def test_every_variant_learns_the_topics(corpus_file, tmp_path, mode, hierarchical, devices):
    settings = {"mode": mode, "hierarchical_softmax": hierarchical, "devices": devices}
    model = jaxemb.train("word2vec", corpus_file, out=tmp_path, preset="tiny", **settings)
    losses = [record["loss"] for record in read_metrics(tmp_path, "epoch")]
    assert losses[-1] < losses[0]
    assert topic_purity(model) > 0.95
    assert model.summary["devices"] == devices


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(
    ("batch_size", "settings"),
    [
        (512, {"devices": 1}),
        (32_768, {"devices": 1}),
        (32_768, {"devices": 1, "mode": "cbow"}),
        (32_768, {"devices": 1, "hierarchical_softmax": True}),
        (512, {"devices": 4, "local_steps": 50}),
        (32_768, {"devices": 4, "local_steps": 2}),
    ],
)
@pytest.mark.slow
@pytest.mark.thorough
def test_twenty_word_types_stay_stable_at_any_batch_size(tmp_path, batch_size, settings):
    """Thousands of stale updates land on each row in every step."""
    lines = topic_lines(10_000, words_per_topic=5)
    model = jaxemb.train(
        "word2vec", lines, out=tmp_path, batch_size=batch_size, sample=0, epochs=4, **settings
    )
    losses = [record["loss"] for record in read_metrics(tmp_path, "step")]
    assert len(model) == 20
    assert max(losses) < 6 * math.log(2)  # That of an untrained model, with five negatives.
    assert losses[-1] < 0.9 * losses[0]
    assert np.abs(model.vectors).max() < 5
    assert topic_purity(model) > 0.95


def test_four_devices_that_share_each_step_equal_one(corpus_file):
    settings = {"preset": "tiny", "epochs": 1, "batch_size": 96, "local_steps": 1}
    one, four = (jaxemb.train("word2vec", corpus_file, devices=n, **settings) for n in (1, 4))
    assert np.abs(one.vectors).max() > 0.1
    np.testing.assert_allclose(four.vectors, one.vectors, atol=1e-4)
    assert four.summary["loss"] == pytest.approx(one.summary["loss"], rel=1e-5)


def test_a_word_at_the_end_of_one_enormous_line_is_trained(tmp_path):
    words = " ".join(topic_lines(2500)).split()[:29_000] + ["zebra", "stripe"] * 500
    jaxemb.train("word2vec", [" ".join(words)], out=tmp_path, preset="tiny", devices=1)
    model, params = jaxemb.load(tmp_path), restore_params(Run(tmp_path))
    zebra, stripe = (model.words.index(word) for word in ("zebra", "stripe"))
    # Untrained, the output row is zero. Trained, "zebra" predicts "stripe" above all others.
    assert (params["outputs"] @ params["inputs"][zebra]).argmax() in (zebra, stripe)
    assert np.linalg.norm(model["zebra"]) > 1


def test_the_first_loss_is_that_of_six_coin_tosses(tmp_path):
    lines = [" ".join(f"w{i}" for i in range(start, start + 50)) for start in range(0, 5000, 50)]
    model = jaxemb.train("word2vec", lines, min_count=1, steps=1, batch_size=256, devices=1)
    assert model.summary["loss"] == pytest.approx(6 * math.log(2), rel=2e-3)


@pytest.mark.slow
def test_real_text_gives_sensible_neighbours(data, optimised):
    model = jaxemb.train("word2vec", data / "corpora/ptb/ptb.train.txt.gz", preset="tiny")
    assert model.words.count("<unk>") == 1
    days = {"tuesday", "wednesday", "thursday", "friday"}
    assert len(days & {n.word for n in model.neighbors("monday", 8)}) >= 3


@pytest.mark.slow
def test_random_walks_that_keep_to_a_few_nodes_stay_stable(optimised):
    """Each walk is within a group of two or three nodes, so a block repeats the same pairs."""
    rng, groups = np.random.default_rng(0), [range(3 * n, 3 * n + 2 + n % 2) for n in range(300)]
    walks = [" ".join(f"n{x}" for x in rng.choice(group, 80)) for group in groups * 10]
    model = jaxemb.train("word2vec", walks, window=10, sample=0, dim=32, epochs=5, devices=1)
    assert np.linalg.norm(model.vectors, axis=1).max() < 15
    nearest = {int(node[1:]): int(model.neighbors(node, 1)[0].word[1:]) for node in model}
    assert np.mean([a // 3 == b // 3 for a, b in nearest.items()]) > 0.99


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0.05),
        ({"window": 9}, 0.05),
        ({"window": 3}, 0.075),
        ({"window": 1}, 0.1),
        ({"window": 3, "mode": "cbow"}, 0.05),
        ({"window": 3, "learning_rate": 0.05}, 0.05),
    ],
)
def test_a_narrow_window_takes_a_higher_learning_rate(settings, expected):
    corpus, hardware = jaxemb.data.prepare(topic_lines(50)), Hardware("cpu", 1, 1e10, False)
    assert resolve(Word2VecConfig(**settings), corpus, hardware).learning_rate == expected
