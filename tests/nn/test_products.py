import math

import chex
import jax
import numpy as np
import pytest

from jaxemb.nn.losses import softplus
from jaxemb.nn.products import matmul


@pytest.mark.parametrize(("inner", "outer"), [(2, 7), (7, 2)])
def test_a_products_gradients_are_the_textbooks_whichever_factor_is_copied(inner, outer):
    rng = np.random.default_rng(0)
    shapes = (3, 5, inner), (3, inner, outer), (3, 5, outer)
    left, right, change = (rng.normal(size=shape).astype("f") for shape in shapes)
    product, pull_back = jax.vjp(jax.jit(matmul), left, right)
    expected = (left @ right, change @ right.mT, left.mT @ change)
    chex.assert_trees_all_close((product, *pull_back(change)), expected, atol=1e-5)


@pytest.mark.parametrize("x", [-500.0, -20.0, -1.5, 0.0, 0.3, 20.0, 500.0])
def test_softplus_and_its_slope_hold_far_from_zero(x):
    value, slope = jax.value_and_grad(softplus)(x)
    assert value == pytest.approx(math.log1p(math.exp(x)), abs=2e-7)
    assert slope == pytest.approx(1 / (1 + math.exp(-x)), abs=2e-7)
