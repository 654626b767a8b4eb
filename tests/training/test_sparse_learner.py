import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxemb.distributed import parallel
from jaxemb.models.word2vec.config import Word2VecConfig
from jaxemb.models.word2vec.data import Blocks
from jaxemb.models.word2vec.spec import learner
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.training import sparse_learner
from jaxemb.training.learner import State, Steps
from jaxemb.training.rules import RowGradients, adagrad, rowwise_adagrad, sgd
from tests.helpers import under_shard_map
from tests.models.word2vec.dense import batch_loss


def bounded_sgd(table, ids, gradients, loads, rate):
    return sgd(lambda step: rate).update(table, None, RowGradients(ids, gradients, loads), 0)[0]


class BoundedSgdTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_agrees_with_a_plain_loop_on_both_sides_of_the_bound(self):
        rng = np.random.default_rng(0)
        table, gradients = rng.normal(size=(5, 3)), rng.normal(size=(4, 3))
        ids, loads, rate = np.array([1, 4, 1, 0]), np.array([100.0, 2.0, 300.0, 0.0]), 0.05
        expected = table.copy()
        for row, gradient in zip(ids, gradients, strict=True):
            expected[row] -= gradient * rate / max(1, 0.3 * rate * loads[ids == row].sum())
        arguments = map(jnp.asarray, (table, ids, gradients, loads, rate))
        np.testing.assert_allclose(self.variant(bounded_sgd)(*arguments), expected, rtol=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_bounds_a_hot_row_at_the_end_of_a_large_vocabulary(self):
        ids, ones = jnp.array([99_999] * 10 + [7]), jnp.ones((11, 1))
        table = self.variant(bounded_sgd)(jnp.zeros((100_000, 1)), ids, ones, ones[:, 0], 1.0)
        np.testing.assert_allclose(table[jnp.array([99_999, 7]), 0], [-10 / 3, -1], rtol=1e-6)


class AdaGradTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_agrees_with_a_plain_loop_on_both_sides_of_the_bound(self):
        rng = np.random.default_rng(0)
        table, gradients = rng.normal(size=(5, 2)), rng.normal(size=(4, 2))
        ids, loads, first = np.array([1, 4, 1, 0]), np.array([3.0, 0.5, 4.0, 0.0]), [400.0, 1.0]
        expected, totals = table.copy(), np.tile(first, (5, 1))
        for row, gradient in zip(ids, gradients, strict=True):
            totals[row] += gradient**2
        for row, gradient in zip(ids, gradients, strict=True):
            expected[row] -= gradient / np.maximum(
                np.sqrt(totals[row]) / 2, loads[ids == row].sum()
            )
        rule, table = adagrad(lambda step: step / 4, np.array(first)), jnp.asarray(table)
        rows = RowGradients(*map(jnp.asarray, (ids, gradients, loads)))
        actual = self.variant(rule.update)(table, rule.init(table), rows, 8)
        chex.assert_trees_all_close(actual, (expected, totals), rtol=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_rowwise_form_divides_by_a_rows_mean_square(self):
        table, *steps = np.random.default_rng(0).normal(size=(3, 4, 3))
        rule, ids = rowwise_adagrad(0.5), jnp.array([2, 0, 3, 1])
        state, expected, squares = (jnp.asarray(table), rule.init(jnp.asarray(table))), table, 0
        for gradients in steps:
            rows = RowGradients(ids, jnp.asarray(gradients)[ids], jnp.zeros(4))
            state = self.variant(rule.update)(*state, rows, 0)
            squares += (gradients**2).mean(axis=1, keepdims=True)
            expected = expected - 0.5 * gradients / np.sqrt(squares)
        chex.assert_trees_all_close(state, (expected, squares), rtol=1e-5)


class MergeTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_unlike_changes_add_up_and_like_ones_do_not(self):
        before = jnp.ones((3, 4))
        unlike, like, none = np.eye(4), np.tile([2.0, 0, 0, 0], (4, 1)), np.zeros((4, 4))
        after = before[None] + np.stack([unlike, like, none], axis=1)
        merge = self.variant(
            jax.vmap(sparse_learner.merge_changes, (None, 0), axis_name=parallel.AXIS)
        )
        expected = [[1, 1, 1, 1], [2 * sparse_learner.OVERSHOOT, 0, 0, 0], [0, 0, 0, 0]]
        np.testing.assert_allclose(merge(before, after)[0] - before, expected, rtol=1e-6)


def test_merging_in_slices_equals_merging_at_once(monkeypatch):
    monkeypatch.setattr(
        sparse_learner, "_CPU_VALUES_AT_ONCE", 12
    )  # Slices of 4 rows, which 10 do not fill.
    before = jax.random.normal(jax.random.key(0), (10, 3))
    after = 2 * before[None] + jax.random.normal(jax.random.key(1), (4, 10, 3))
    at_once, in_slices = (
        jax.vmap(merge, (None, 0), axis_name=parallel.AXIS)(before, after)
        for merge in (sparse_learner.merge_changes, sparse_learner.merge_tables)
    )
    chex.assert_trees_all_close(in_slices, at_once, rtol=1e-6)


NO_TOTALS = {"inputs": None, "outputs": None}


def setting_up(vocabulary=50, steps=6, local_steps=1, **settings):
    rng = np.random.default_rng(0)
    settings = {"learning_rate": 0.05, "dtype": "float32"} | settings
    config = Word2VecConfig(dim=8, epochs=1, batch_size=64, sample=0, **settings)
    words = Vocabulary(None, [*map(str, range(vocabulary))], np.ones(vocabulary, int))
    made = learner(config, words, steps=steps, local_steps=local_steps)
    tokens, noise = rng.integers(vocabulary, size=(2, steps, 4, 16), dtype=np.int32)
    tables = rng.normal(0, 0.3, (2, vocabulary, 8)).astype(np.float32)
    blocks = Blocks(tokens, np.zeros_like(tokens), noise, tokens[..., :0])
    return made, State({"inputs": tables[0], "outputs": tables[1]}, NO_TOTALS), blocks


def advance_on(devices, made, state, blocks, steps):
    advance = parallel.data_parallel(made.advance, jax.devices()[:devices])
    return advance(
        state, made.constants, parallel.deal(blocks, devices), Steps(*np.int32([0, steps]))
    )


@pytest.mark.parametrize("devices", [1, 4])
def test_equals_dense_sgd_with_a_falling_rate(devices, either_form):
    rate = 1e-3  # Too low for any row to meet the bound.
    made, state, blocks = setting_up(learning_rate=rate)
    params, total = state.params, 0
    gradient = jax.jit(jax.value_and_grad(batch_loss, has_aux=True))
    for step in range(5):
        (loss, _), gradients = gradient(params, Blocks(*(field[step] for field in blocks)))
        dense = optax.sgd(rate * (1 - step / 6 * (1 - 1e-4)))
        params = optax.apply_updates(params, dense.update(gradients, dense.init(params))[0])
        total += loss

    trained, sums = advance_on(devices, made, state, blocks, steps=5)
    assert np.abs(params["inputs"] - state.params["inputs"]).max() > 1e-3
    chex.assert_trees_all_close(trained.params, params, atol=1e-6)
    np.testing.assert_allclose(sums["loss"][0], total, rtol=1e-5)


def test_a_round_is_each_device_alone_and_then_one_merge():
    made, state, blocks = setting_up(local_steps=6)
    shares = [Blocks(*(field[:, [device]] for field in blocks)) for device in range(4)]
    alone = [advance_on(1, made, state, share, 6)[0].params["inputs"] for share in shares]
    merge = jax.vmap(sparse_learner.merge_changes, (None, 0), axis_name=parallel.AXIS)
    expected = merge(jnp.asarray(state.params["inputs"]), jnp.stack(alone))[0]
    together = advance_on(4, made, state, blocks, 6)[0].params["inputs"]
    for copy in together.addressable_shards:
        np.testing.assert_allclose(copy.data, expected, atol=1e-6)


@pytest.mark.parametrize("steps", [2, 4])
def test_an_accelerators_padding_of_steps_and_of_rounds_changes_nothing(steps, monkeypatch):
    def trained():
        made, state, blocks = setting_up(local_steps=3)
        return advance_on(4, made, state, blocks, steps)

    expected = trained()
    monkeypatch.setenv(parallel.EMULATE, "h100-4")
    chex.assert_trees_all_close(trained(), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("local_steps", [1, 3])
def test_shard_map_gives_what_pmap_gives(local_steps):
    made, state, blocks = setting_up(local_steps=local_steps)
    actual = under_shard_map(made, 4)(state, made.constants, blocks, Steps(*np.int32([0, 6])))
    chex.assert_trees_all_equal(actual, advance_on(4, made, state, blocks, 6))


@pytest.mark.parametrize(("devices", "local_steps", "copies"), [(1, 1, 0), (4, 1, 0), (4, 3, 1)])
def test_the_compiled_step_is_sparse(devices, local_steps, copies):
    made, state, blocks = setting_up(vocabulary=1_000_000, local_steps=local_steps)
    steps = Steps(*np.int32([0, 6]))
    compiled = under_shard_map(made, devices).lower(state, made.constants, blocks, steps).compile()
    tables = sum(table.nbytes for table in state.params.values())
    assert compiled.memory_analysis().temp_size_in_bytes < (copies + 0.2) * tables
    # Local steps exchange no rows, so no device repeats another's scatter.
    gathers = re.search(r"\ball-gather(-start)?\(", compiled.as_text())
    assert bool(gathers) == (devices > 1 and local_steps == 1)
