import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxemb.nn import losses
from jaxemb.nn.dropout import dropout
from jaxemb.nn.linear import matmul, product
from jaxemb.nn.losses import softplus


@pytest.mark.parametrize(("inner", "outer"), [(2, 7), (7, 2)])
def test_a_products_gradients_are_the_textbooks_whichever_factor_is_copied(
    inner, outer, either_form
):
    rng = np.random.default_rng(0)
    shapes = (3, 5, inner), (3, inner, outer), (3, 5, outer)
    left, right, change = (rng.normal(size=shape).astype("f") for shape in shapes)
    found, pull_back = jax.vjp(jax.jit(lambda *both: matmul(*both)), left, right)
    expected = (left @ right, change @ right.mT, left.mT @ change)
    chex.assert_trees_all_close((found, *pull_back(change)), expected, atol=1e-5)


def test_mixed_precision_rounds_the_factors_of_a_product_and_of_its_gradients():
    rng = np.random.default_rng(0)
    given = [rng.normal(size=shape).astype("f") for shape in ((2, 3, 5), (4, 5), (2, 3, 4))]
    found, pull_back = jax.vjp(lambda *f: product("...i,oi->...o", *f, jnp.bfloat16), *given[:2])
    left, right, change = (array.astype(jnp.bfloat16).astype("f") for array in given)
    expected = (left @ right.T, change @ right, change.reshape(6, 4).T @ left.reshape(6, 5))
    chex.assert_trees_all_close((found, *pull_back(given[2])), expected, atol=1e-5)


@pytest.mark.parametrize("at_once", [11 * 8, 10**6], ids=["in chunks", "whole"])
def test_the_loss_of_a_linear_output_and_its_gradients_agree_with_optax(at_once, monkeypatch):
    monkeypatch.setattr(losses, "_LOGITS_AT_ONCE", at_once)
    rng = np.random.default_rng(0)
    states, table = (rng.normal(size=shape).astype("f") for shape in ((3, 7, 4), (11, 4)))
    targets, weights = rng.integers(11, size=(3, 7)), rng.integers(3, size=(3, 7)) / 2

    def plain(states, table):
        each = optax.softmax_cross_entropy_with_integer_labels(states @ table.T, targets)
        return 0.3 * (weights * each).sum()

    def ours(states, table):
        return 0.3 * losses.linear_cross_entropy(states, table, targets, weights, jnp.float32)

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(states, table) for f in (ours, plain))
    chex.assert_trees_all_close(found, expected, atol=1e-5)
    assert jax.jit(ours)(states, table) == pytest.approx(float(expected[0]), rel=1e-5)
    assert ("scan" in str(jax.make_jaxpr(ours)(states, table))) == (at_once < 21 * 11)


def test_dropout_drops_its_share_independently_and_keeps_the_mean(either_form):
    drop = jax.jit(lambda key: dropout(key, jnp.ones((512, 512)), 0.25))
    first, second = (np.asarray(drop(jax.random.key(seed))) for seed in (0, 1))
    assert np.unique(first) == pytest.approx([0, 4 / 3]) and first.mean() == pytest.approx(
        1, abs=0.005
    )
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.008


@pytest.mark.parametrize("x", [-500.0, -20.0, -1.5, 0.0, 0.3, 20.0, 500.0])
def test_softplus_and_its_slope_hold_far_from_zero(x):
    value, slope = jax.value_and_grad(softplus)(jnp.float32(x))
    assert value == pytest.approx(math.log1p(math.exp(x)), abs=2e-7)
    assert slope == pytest.approx(1 / (1 + math.exp(-x)), abs=2e-7)
