"""The dense learner, on a regression whose examples have uneven numbers of targets."""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxemb.distributed import parallel
from jaxemb.training.config import DenseConfig
from jaxemb.training.dense_learner import adamw, dense, schedule
from jaxemb.training.learner import Steps

LENGTHS = np.array([[11, 101, 0, 3, 50, 1, 0, 7], [0] * 8, [1, 0, 0, 0, 0, 0, 0, 99]])
TARGETS = np.random.default_rng(0).normal(3, 1, (3, 8, 101)).astype(np.float32)
REAL = np.arange(101) < LENGTHS[..., None]


def squares(params, batch, keys):
    targets, real = batch
    return {"loss": (jnp.sum(real * (params["mean"] - targets) ** 2), real.sum())}


def advance(loss, devices, accumulate, *, seed=0, first=0, steps=3):
    # SGD, since Adam would hide a gradient that is summed twice.
    learner = dense(
        lambda key: {"mean": jnp.zeros(())},
        loss,
        optax.sgd(0.1),
        accumulate=accumulate,
        example_keys=True,
    )
    step = parallel.data_parallel(learner.advance, jax.devices()[:devices])
    batches = parallel.deal((TARGETS, REAL), devices)
    return step(
        learner.init(jax.random.key(0)),
        {},
        batches,
        Steps(*np.int32([first, steps]), np.uint32(seed)),
    )


@pytest.mark.parametrize(("devices", "accumulate"), [(1, 1), (1, 4), (4, 1), (4, 2)])
def test_any_split_gives_the_gradient_of_one_joint_batch(devices, accumulate):
    mean = total = 0.0
    for targets, real in zip(TARGETS, REAL, strict=True):
        errors = [mean - float(target) for target in targets[real]]
        total += sum(error**2 for error in errors)
        mean -= 0.1 * 2 * sum(errors) / max(len(errors), 1)  # The second step has no targets.
    state, sums = advance(squares, devices, accumulate)
    assert state.params["mean"] == pytest.approx(mean, rel=1e-5)
    assert sums["loss"] == (pytest.approx(total, rel=1e-5), LENGTHS.sum())


@pytest.mark.parametrize(("devices", "accumulate"), [(1, 1), (4, 2)])
def test_each_term_of_a_loss_is_divided_by_its_own_count(devices, accumulate):
    def two_terms(params, batch, keys):
        rows = batch[1].any(axis=1)
        by_row = (jnp.sum(rows * params["mean"]), rows.sum())
        by_token = squares(params, batch, keys)["loss"]
        return {"token_loss": by_token, "row_loss": by_row, "row_accuracy": by_row}

    mean = 0.0
    for targets, real in zip(TARGETS[::2], REAL[::2], strict=True):
        mean -= 0.1 * (2 * np.mean(mean - targets[real]) + 1)
    assert advance(two_terms, devices, accumulate)[0].params["mean"] == pytest.approx(mean, 1e-5)


def test_an_accelerators_padding_of_steps_changes_nothing(monkeypatch):
    expected = advance(squares, 4, 2, steps=1)
    monkeypatch.setenv(parallel.EMULATE, "h100-4")
    chex.assert_trees_all_close(advance(squares, 4, 2, steps=1), expected, rtol=1e-6)


def test_randomness_follows_seed_step_and_example_but_not_the_split():
    def draws(params, batch, keys):
        each = jax.vmap(jax.random.uniform)(keys.examples) + jax.random.uniform(keys.shared)
        return {"loss": (each @ batch[0][:, 0], jnp.ones(()))}

    def total(*split, **options):
        return float(advance(draws, *split, **options)[1]["loss"][0])

    whole = pytest.approx(total(1, 1), rel=1e-5)
    assert total(4, 2) == whole
    assert total(1, 1, seed=1) != whole and total(1, 1, first=3) != whole


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("linear", lambda done: 1 - done),
        ("cosine", lambda done: (1 + math.cos(math.pi * done)) / 2),
        ("constant", lambda done: 1),
    ],
)
@pytest.mark.parametrize("rising", [0, 3])
def test_the_rate_rises_and_then_follows_its_schedule(kind, shape, rising):
    rates = schedule(DenseConfig(learning_rate=2, schedule=kind, warmup=rising / 12), 12)
    expected = [2 * (step + 1) / (rising + 1) for step in range(rising)]
    expected += [2 * shape(step / (12 - rising)) for step in range(12 - rising)]
    np.testing.assert_allclose([rates(step) for step in range(12)], expected, rtol=1e-5)


@pytest.mark.parametrize(("limit", "kept"), [(1.0, 0.2), (10.0, 1), (0, 1)])
def test_gradients_are_clipped_together_and_only_matrices_decay(limit, kept):
    config = DenseConfig(learning_rate=0.5, warmup=0, weight_decay=0.1, clip_norm=limit)
    optimizer, params = adamw(config, 10), {"matrix": jnp.ones((1, 1)), "bias": jnp.ones(1)}
    gradients = {"matrix": jnp.full((1, 1), 3.0), "bias": jnp.full(1, 4.0)}
    updates, state = optimizer.update(gradients, optimizer.init(params), params)
    seen = jax.tree.map(lambda moment: moment / 0.1, optax.tree.get(state, "mu"))
    chex.assert_trees_all_close(seen, jax.tree.map(lambda g: g * kept, gradients), rtol=1e-5)
    assert (updates["matrix"].item(), updates["bias"].item()) == pytest.approx((-0.55, -0.5), 1e-4)
