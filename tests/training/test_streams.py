"""The batches that an accelerator draws for itself, from data that stays on it."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxemb
from jaxemb import models
from jaxemb.api.plan import planned_job
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import Hardware
from jaxemb.models.glove.counts import Counts
from jaxemb.models.word2vec.data import PADDING, keep_probabilities
from jaxemb.nn.dropout import permuted
from jaxemb.training.streams import OnDisk
from tests.helpers import stored_counts, topic_lines, topic_purity

pytestmark = pytest.mark.usefixtures("emulating")


@pytest.mark.parametrize("size", [1, 2, 1000])
def test_a_permutation_has_each_place_once(size):
    found = jax.jit(permuted, static_argnums=2)(jax.random.key(0), jnp.arange(size), size)
    assert sorted(found.tolist()) == [*range(size)]


def test_every_order_is_about_as_likely_and_neighbours_part():
    keys = jax.random.split(jax.random.key(0), 6000)
    orders = jax.jit(jax.vmap(lambda key: permuted(key, jnp.arange(3), 3)))(keys)
    counts = collections.Counter(map(tuple, orders.tolist()))
    assert len(counts) == 6 and all(880 < count < 1120 for count in counts.values())
    size = 2**31 - 1
    found = np.asarray(jax.jit(permuted, static_argnums=2)(keys[0], jnp.arange(10_000), size))
    assert np.abs(np.diff(found / size)).mean() == pytest.approx(1 / 3, abs=0.01)


@pytest.fixture
def drawn(tmp_path, monkeypatch):
    """Two epochs' batches, with axes [epoch, step, example, ...], and what they are made from."""

    def drawn(model, lines, devices, **settings):
        given = {}
        module = f"jaxemb.models.{'glove.spec' if model == 'glove' else 'word2vec.device_data'}"
        monkeypatch.setattr(
            f"{module}.fed_on_device",
            lambda job, _, data, draw: given.update(data=data, draw=draw) or job,
        )
        (file := tmp_path / "corpus.txt").write_text("\n".join(lines))
        config = models.config_type(model)(min_count=1, epochs=2, dim=2, **settings)
        with planned_job(model, config, [str(file)], Hardware("gpu", devices)) as (_, job):
            data = jax.tree.map(np.array, given["data"])
            counts = model == "glove" and stored_counts(Counts.open(given["data"].file.path))
        draw = jax.vmap(given["draw"], (None, 0))
        each = parallel.on_each(draw, jax.devices()[:devices], in_axes=(None, 0))
        shares = each(data, np.tile(np.arange(job.steps), (devices, 1)))
        whole = jax.tree.map(lambda array: np.concatenate(array, axis=1), jax.device_get(shares))
        return jax.tree.map(lambda a: np.stack(np.split(a, 2)), whole), counts

    return drawn


def test_an_epoch_has_each_token_once_beside_those_of_its_own_line_on_any_devices(drawn):
    # A word that is seen once, and sorts by its place, has that place for its id.
    ends = np.random.default_rng(0).integers(1, 40, 1000).cumsum()
    line_of = ends.searchsorted(np.arange(ends[-1]), side="right")
    lines = [
        " ".join(f"w{n:05}" for n in line) for line in np.split(np.arange(ends[-1]), ends[:-1])
    ]
    settings = {"sample": 0, "batch_size": 4096, "streams": 2, "mode": "cbow", "window": 3}
    blocks, _ = drawn("word2vec", lines, 2, **settings)

    for tokens, numbers in zip(blocks.tokens, blocks.lines, strict=True):
        assert sorted(tokens[numbers != PADDING]) == [*range(ends[-1])]
        together = (numbers[..., 1:] == numbers[..., :-1]) & (numbers[..., 1:] != PADDING)
        left, right = tokens[..., :-1][together], tokens[..., 1:][together]
        assert (right == left + 1).all() and (line_of[left] == line_of[right]).all()
        assert len(left) > 0.97 * 15 / 16 * (ends[-1] - len(ends))
    assert (blocks.tokens[0] != blocks.tokens[1]).mean() > 0.5
    assert {*blocks.radii.ravel()} == {1, 2, 3}

    on_three, _ = drawn("word2vec", lines, 3, **settings)
    assert (on_three.lines[:, :, 256:] == PADDING).all()
    for expected, found in zip(blocks, on_three, strict=True):
        np.testing.assert_array_equal(found[:, :, :256], expected)


def test_tokens_are_kept_and_noise_is_drawn_in_word2vecs_proportions(drawn):
    lines = topic_lines(8000, words_per_topic=4)
    blocks, _ = drawn("word2vec", lines, 1, sample=0.01, batch_size=4096)
    counts = np.sort([*collections.Counter(" ".join(lines).split()).values()])[::-1]
    kept = np.bincount(blocks.tokens[blocks.lines != PADDING])
    np.testing.assert_allclose(kept, 2 * counts * keep_probabilities(counts, 0.01), rtol=0.04)
    noise = np.bincount(blocks.noise.ravel()) / blocks.noise.size
    np.testing.assert_allclose(noise, counts**0.75 / (counts**0.75).sum(), rtol=0.05)


@pytest.mark.parametrize("devices", [1, 3])
def test_an_epoch_has_each_count_once(drawn, devices):
    segments, expected = drawn("glove", topic_lines(300, 40), devices, batch_size=7 * 32)
    for rows, partners, counts in zip(*segments, strict=True):
        real = counts > 0
        pairs = zip(np.broadcast_to(rows[..., None], real.shape)[real], partners[real], strict=True)
        assert (
            real.sum() == len(expected) and dict(zip(pairs, counts[real], strict=True)) == expected
        )
    assert (segments.rows[0] != segments.rows[1]).mean() > 0.9


@pytest.mark.parametrize(("memory", "stays"), [(2**32, True), (2**31, False)])
def test_the_host_feeds_what_would_not_fit(corpus_file, memory, stays):
    config = models.config_type("glove")(dim=2)
    with planned_job("glove", config, [str(corpus_file)], Hardware("gpu", 1, memory)) as (_, job):
        leaves = jax.tree.leaves(job.learner.constants)
    assert any(isinstance(leaf, OnDisk) for leaf in leaves) == stays


@pytest.mark.slow
def test_a_run_that_is_fed_so_learns_and_resumes_exactly(corpus_file, tmp_path, stop_after):
    def train(name):
        settings = {"dim": 16, "epochs": 10, "batch_size": 4096, "sample": 0, "devices": 2}
        settings |= {"local_steps": 2, "checkpoint_every": 7}
        return jaxemb.train("word2vec", corpus_file, out=tmp_path / name, **settings)

    whole = train("whole")
    assert topic_purity(whole) > 0.9 and whole.info()["config"]["dtype"] == "bfloat16"
    stop_after(7)
    with pytest.raises(KeyboardInterrupt):
        train("broken")
    assert train("broken").vectors.tobytes() == whole.vectors.tobytes()
