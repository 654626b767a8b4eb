import jax.numpy as jnp
import numpy as np
import pytest

from jaxemb.nn.sparse import SparseMatrix, count_runs, groups_of


@pytest.mark.parametrize("devices", [1, 4])
def test_the_product_is_the_dense_one(either_form, devices):
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(90, 70)) * (rng.random((90, 70)) < np.linspace(0, 1, 90)[:, None])
    table, start = rng.normal(size=(70, 3)), rng.normal(size=(90, 3))
    matrix = SparseMatrix.of(dense, groups_of(count_runs(dense), devices))
    assert len(matrix.rows) % devices == 0
    found = matrix.add_product(jnp.asarray(start), jnp.asarray(table))
    np.testing.assert_allclose(found, start + dense @ table, atol=1e-4)
