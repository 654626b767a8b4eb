import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxemb import NNLM, sampled_softmax_loss
from jaxemb.models.nnlm.objective import nnlm_loss
from jaxemb.nn.losses import Sampler
from tests import oracles

CONTEXTS = jnp.array([[0, 6], [3, 3], [5, 1]])


def random_params(module):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(module.init, jax.random.key(0), CONTEXTS)["params"]
    return jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)


class NetworkTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_agrees_with_the_paper_in_every_form(self):
        for hidden, direct, tie in itertools.product([3, 4], [False, True], [False, True]):
            module = NNLM(
                vocab_size=7, dim=3, window=2, hidden=hidden, direct=direct, tie=tie, dropout=0.5
            )
            params = random_params(module)
            assert ("connections" in params, "outputs" in params) == (direct, not tie)
            expected = [oracles.nnlm_logits(params, context) for context in CONTEXTS.tolist()]
            actual = self.variant(module.apply)({"params": params}, CONTEXTS)
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_bfloat16_keeps_weights_and_logits_in_float32():
    exact, rough = (
        NNLM(vocab_size=7, dim=3, window=2, hidden=4, direct=True, dtype=t)
        for t in (jnp.float32, jnp.bfloat16)
    )
    variables = {"params": random_params(rough)}
    logits = rough.apply(variables, CONTEXTS)
    weights = jax.tree.leaves(rough.init(jax.random.key(0), CONTEXTS))
    assert {array.dtype.name for array in [logits, *weights]} == {"float32"}
    assert 1e-4 < np.abs(logits - exact.apply(variables, CONTEXTS)).max() < 0.05


def test_dropout_drops_its_share_and_keeps_the_mean():
    module = NNLM(vocab_size=7, dim=3, window=2, hidden=3, direct=True, dropout=0.25)
    variables, contexts = {"params": random_params(module)}, jnp.tile(CONTEXTS[0], (4001, 1))
    whole = module.apply(variables, CONTEXTS[0], method="features")
    rngs = {"dropout": jax.random.key(0)}
    thinned = module.apply(variables, contexts, deterministic=False, rngs=rngs, method="features")
    np.testing.assert_allclose((thinned == 0).mean(axis=0), 0.25, atol=0.03)
    np.testing.assert_allclose(thinned.mean(axis=0)[3:], whole[3:], rtol=0.05)


class SampledSoftmaxTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_agrees_with_a_plain_loop_whether_or_not_the_target_is_drawn(self):
        logits = np.random.default_rng(0).normal(size=(2, 6))
        targets, words, chances = np.array([4, 1]), np.array([0, 1, 5]), np.array([1, 0.5, 0.1])
        expected = []
        for row, target in zip(logits, targets, strict=True):
            others = [
                row[w] - np.log(c) for w, c in zip(words, chances, strict=True) if w != target
            ]
            expected.append(oracles.cross_entropy([row[target], *others], 0))
        given = (
            logits[[0, 1], targets],
            logits[:, words],
            np.log(chances),
            targets[:, None] == words,
        )
        actual = self.variant(sampled_softmax_loss)(*map(jnp.asarray, given))
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(("words", "size"), [(200, 20), (200, 199), (2, 1), (3_000_000, 8192)])
def test_the_samplers_chances_add_up_to_its_size(words, size):
    counts = np.append(10**9 // np.arange(1, words) ** 2, 0)
    sampler = Sampler.from_counts(counts, size)
    lengths = np.diff(sampler.ends, prepend=0)
    assert lengths.min() >= 1 and lengths.max() <= sampler.unit
    assert lengths.sum() == size * sampler.unit


def test_samples_have_no_repeats_and_the_stated_chances():
    counts = 10_000 // np.arange(1, 201)
    sampler = Sampler.from_counts(counts, 30)
    words, log_chances = jax.vmap(sampler.draw)(jax.random.split(jax.random.key(0), 20_000))
    chances = np.exp(sampler.log_chances)
    assert (np.diff(words, axis=1) > 0).all()
    np.testing.assert_array_equal(log_chances, sampler.log_chances[words])
    np.testing.assert_allclose(np.bincount(words.ravel()) / 20_000, chances, atol=0.015)
    weights = (counts + 1) ** 0.75
    np.testing.assert_allclose(chances, np.minimum(1, weights * chances[-1] / weights[-1]), 1e-3)


@pytest.mark.parametrize("tie", [False, True])
def test_the_sampled_denominator_is_the_exact_one_on_average(tie):
    module = NNLM(vocab_size=7, dim=3, window=2, hidden=4, direct=True, tie=tie)
    params, sampler = random_params(module), Sampler.from_counts(np.arange(7, 0, -1) ** 2, 3)
    ngrams, real = jnp.column_stack([CONTEXTS, jnp.array([2, 0, 6])]), jnp.arange(3) == 0

    def loss(key, sampler):
        return nnlm_loss(
            module, params, ngrams, loss_mask=real, sampling=sampler and (sampler, key)
        )

    keys = jax.random.split(jax.random.key(0), 20_000)
    sampled, count = jax.vmap(loss, (0, None))(keys, sampler)
    exact = oracles.cross_entropy(oracles.nnlm_logits(params, [0, 6]), 2)
    assert loss(keys[0], None) == (pytest.approx(exact, rel=1e-5), 1)
    assert np.log(np.exp(sampled).mean()) == pytest.approx(exact, abs=0.02)
    assert sampled.std() > 0.05 and (count == 1).all()
