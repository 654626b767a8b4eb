import functools

import chex
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import optax
import pytest

from jaxemb import GloVe, glove_loss
from jaxemb.distributed import parallel
from jaxemb.models.glove.config import GloVeConfig
from jaxemb.models.glove.data import Segments
from jaxemb.models.glove.spec import learner
from jaxemb.training.learner import State, Steps
from tests import oracles
from tests.helpers import under_shard_map

RNG = np.random.default_rng(0)
PAIRS = (*RNG.normal(size=(2, 5, 3)), *RNG.normal(size=(2, 5)), np.array([0, 0.5, 7, 100, 4000]))


class GloveLossTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_agrees_with_the_paper_on_both_sides_of_the_cap(self):
        for options in ({}, {"x_max": 10.0, "alpha": 0.5}, {"alpha": 0.0}):
            expected = [oracles.glove_pair(*pair, **options) for pair in zip(*PAIRS, strict=True)]
            actual = self.variant(functools.partial(glove_loss, **options))(
                *map(jnp.asarray, PAIRS)
            )
            np.testing.assert_allclose(actual, expected, rtol=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_padding_has_no_gradient_under_vmap(self):
        each = self.variant(jax.vmap(jax.grad(glove_loss, range(5))))(*map(jnp.asarray, PAIRS))
        for gradient in each:
            assert not gradient[0].any() and gradient[1:].all() and jnp.isfinite(gradient).all()


@pytest.fixture(autouse=True)
def _a_steady_rate(monkeypatch):
    monkeypatch.setattr("jaxemb.models.glove.spec._WARMUP_STEPS", 1)
    monkeypatch.setattr("jaxemb.models.glove.spec._WARMUP_PAIRS", 1)


def all_of(counts, symmetric):
    """One step that holds the whole of X, a segment for each row."""
    rows = counts if symmetric else np.concatenate([counts, counts.T])
    partners = np.tile(np.arange(len(counts), dtype=np.int32), (len(rows), 1))
    return Segments(np.arange(len(rows), dtype=np.int32)[None], partners[None], rows[None])


@pytest.mark.parametrize("devices", [1, 4])
def test_training_is_dense_adagrad_on_the_modules_loss(devices):
    """The counts are small enough that no row meets the bound on its rate."""
    rng = np.random.default_rng(0)
    counts = np.float32(rng.uniform(0.1, 2, (8, 8)) * (rng.random((8, 8)) < 0.6))
    counts += counts.T
    config = GloVeConfig(batch_size=2**21, dim=3, x_max=1000, learning_rate=1.5)
    params = {"rows": rng.normal(0, 0.5, (8, 8)).astype(np.float32)}
    made = learner(config, 8, symmetric=True, steps=10**6)
    first = np.asarray(made.init(jax.random.key(0)).opt_state["rows"])
    assert first.tolist() == [[4, 4, 4, 1] * 2] * 8
    batches = jax.tree.map(lambda part: part.repeat(3, axis=0), all_of(counts, True))
    advance = parallel.data_parallel(made.advance, jax.devices()[:devices])
    state = State(params, {"rows": first})
    actual, sums = advance(
        state, made.constants, parallel.deal(batches, devices), Steps(*np.int32([0, 3]))
    )

    def loss(params):
        pairs = (*jnp.indices((8, 8)), jnp.asarray(counts))
        return (
            GloVe(vocab_size=8, dim=3, x_max=1000.0)
            .apply({"params": params}, *pairs, method="loss")
            .sum()
        )

    adagrad, total = optax.adagrad(3.0, eps=0), 0
    opt_state = optax.tree.set(adagrad.init(params), sum_of_squares={"rows": first})
    for _ in range(3):
        value, gradients = jax.value_and_grad(lambda params: loss(params) / 2)(params)
        updates, opt_state = adagrad.update(gradients, opt_state)
        params, total = optax.apply_updates(params, updates), total + 2 * float(value)
    assert np.abs(params["rows"] - state.params["rows"]).max() > 0.1
    chex.assert_trees_all_close(actual.params, params, atol=1e-5)
    assert sums["loss"] == (pytest.approx(total, rel=1e-5), 3 * np.count_nonzero(counts))


def test_one_sided_counts_give_the_gradient_of_their_own_loss():
    rng = np.random.default_rng(0)
    counts, rows = np.float32(rng.uniform(0.1, 2, (8, 8))), np.float32(rng.normal(size=(8, 8)))
    made = learner(GloVeConfig(batch_size=2**21, dim=3, x_max=100), 8, symmetric=False, steps=10**6)
    state = State({"rows": rows}, {"rows": np.full((8, 8), 9e6, np.float32)})  # SGD at 1e-3.
    trained, sums = under_shard_map(made, 1)(
        state, made.constants, all_of(counts, False), Steps(*np.int32([0, 1]))
    )

    def loss(rows):
        pairs = np.ndindex(8, 8)
        parts = (
            (rows[i, :3], rows[j, 4:7], rows[i, 3], rows[j, 7], counts[i, j]) for i, j in pairs
        )
        return sum(oracles.glove_pair(*pair) for pair in parts)

    exact = np.float64(rows)
    slopes = [(loss(exact + 1e-6 * d.reshape(8, 8)) - loss(exact)) / 1e-6 for d in np.eye(64)]
    moved = (rows - trained.params["rows"]).ravel() / 1e-3
    np.testing.assert_allclose(moved, np.divide(slopes, 2), atol=2e-3)
    assert sums["loss"] == (pytest.approx(loss(exact), rel=1e-5), 64)


@pytest.mark.parametrize("devices", [1, 4])
def test_the_compiled_step_is_sparse(devices):
    made = learner(GloVeConfig(batch_size=2**21, dim=8), 1_000_000, symmetric=True, steps=10)
    state = jax.eval_shape(made.init, jax.random.key(0))
    arguments = (
        state,
        made.constants,
        all_of(np.ones((8, 8), np.float32), True),
        Steps(*np.int32([0, 1])),
    )
    compiled = under_shard_map(made, devices).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * 4 * state.params["rows"].size


def test_biases_with_a_last_axis_are_refused(monkeypatch):
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)  # As outside the tests.
    with pytest.raises(ValueError, match="no last axis"):
        glove_loss(*jnp.ones((2, 3, 4)), *jnp.ones((2, 3, 1)), jnp.ones(3))
