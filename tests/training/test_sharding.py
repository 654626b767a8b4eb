"""A state of which each device holds a shard."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxemb
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import Hardware
from jaxemb.runs.checkpoints import restore_params
from jaxemb.runs.directory import Run
from jaxemb.training.config import DenseConfig, SparseConfig
from jaxemb.training.dense_learner import dense, dense_adamw
from jaxemb.training.learner import Steps
from jaxemb.training.sharding import Placement, Sharding, count_shards
from jaxemb.training.sparse_defaults import StepSizes, accelerator_batch, with_shards
from tests.helpers import topic_lines

INPUTS = np.random.default_rng(0).normal(size=(3, 8, 3)).astype(np.float32)


def init_of(width):
    shapes = {"up": (3, width), "down": (width, 3), "odd": (3, 3), "bias": (3,)}
    rng = np.random.default_rng(1)
    values = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    return lambda key: jax.tree.map(jnp.asarray, values)


def loss(params, batch, key):
    outputs = jnp.tanh(batch @ params["up"]) @ params["down"] @ params["odd"] + params["bias"][None]
    return {"loss": (jnp.sum((outputs - batch) ** 2), jnp.float32(len(batch)))}


@pytest.mark.parametrize(("width", "shards", "limit"), [(8, 4, 1e9), (8, 4, 0.5), (6, 2, 0.5)])
def test_shards_follow_the_whole_gradient_also_in_groups_of_devices(width, shards, limit):
    expected = (init := init_of(width))(None)
    for batch in INPUTS:  # SGD, since Adam would hide a gradient that is summed twice.
        gradient = jax.grad(lambda p, x=batch: loss(p, x, None)["loss"][0] / 8)(expected)
        scale = 0.05 * min(1, limit / np.sqrt(sum(np.sum(g**2) for g in gradient.values())))
        expected = {name: expected[name] - scale * gradient[name] for name in expected}

    assert count_shards(init(None), 4) == shards
    sharding = Sharding(init(None), shards, 4)
    optimizer = optax.chain(sharding.clip_by_global_norm(limit), optax.sgd(0.05))
    learner = dense(init, loss, optimizer, accumulate=2, sharding=sharding)
    placement = Placement(learner, jax.devices())
    step = parallel.data_parallel(learner.advance, jax.devices(), placement.device_axes)
    state = placement.as_local(placement.first_state(0, {}))
    state, _ = step(state, {}, parallel.deal(INPUTS, 4), Steps(*np.int32([0, 3])))

    assert state.params["up"].addressable_shards[0].data.size == 3 * width // shards
    chex.assert_trees_all_close(placement.whole_params(state), expected, atol=1e-5)
    chex.assert_trees_all_close(
        jax.device_get(placement.as_global(state).params), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("platform", "memory", "asked", "shards"),
    [
        ("tpu", 1000, None, 4),
        ("tpu", 4000, None, 1),
        ("tpu", 1000, False, 1),
        ("cpu", 1000, None, 1),
    ],
)
def test_a_state_is_split_unasked_only_where_it_crowds_an_accelerator(
    platform, memory, asked, shards
):
    config, hardware = DenseConfig(split_state=asked), Hardware(platform, 4, memory)
    assert dense_adamw(config, hardware, init_of(8), loss, steps=1).shards == shards


def test_a_run_split_over_four_devices_resumes_with_two(corpus_file, tmp_path, stop_after):
    def train(name, **changes):
        settings = {"preset": "tiny", "steps": 20, "batch_size": 32, "checkpoint_every": 10}
        jaxemb.train("nnlm", corpus_file, out=tmp_path / name, **settings | changes)
        return restore_params(Run(tmp_path / name))

    stop_after(10)
    with pytest.raises(KeyboardInterrupt):
        train("moved", devices=4, split_state=True)
    moved = train("moved", devices=2, split_state=True)
    chex.assert_trees_all_close(moved, train("plain", devices=1), atol=1e-4)


ODD_WORDS = [*topic_lines(300), "cat0 odd"]  # 41, which no number of devices divides.


@pytest.mark.parametrize("model", ["word2vec", "glove"])
def test_sharded_tables_equal_whole_ones_and_resume_with_any_devices(model, tmp_path, stop_after):
    def train(name, **changes):
        settings = {"preset": "tiny", "steps": 30, "batch_size": 384, "checkpoint_every": 10}
        made = jaxemb.train(model, ODD_WORDS, out=tmp_path / name, **settings | changes)
        return made, restore_params(Run(tmp_path / name))

    for step, devices in ((10, 4), (20, 3)):
        stop_after(step)
        with pytest.raises(KeyboardInterrupt):
            train("moved", devices=devices, split_state=True)
        assert len(jaxemb.load(tmp_path / "moved").vectors) == 41
    (moved, params), (plain, expected) = (
        train("moved", devices=1, split_state=True),
        train("plain", devices=1),
    )
    chex.assert_trees_all_close(params, expected, atol=1e-5)
    assert moved.info()["parameters"] == plain.info()["parameters"]


def test_sharded_tables_start_from_a_parents_rows_and_keep_them_frozen(finished_run):
    settings = {"init": finished_run, "freeze": True, "min_count": 1, "steps": 5, "batch_size": 64}
    sharded, whole = (
        jaxemb.train("word2vec", ODD_WORDS, **settings, devices=n, split_state=n > 1)
        for n in (4, 1)
    )
    np.testing.assert_array_equal(sharded.vectors[:40], jaxemb.load(finished_run).vectors)
    np.testing.assert_allclose(sharded["odd"], whole["odd"], atol=1e-6)


@pytest.mark.parametrize(
    ("hardware", "settings", "is_sharded"),
    [
        (Hardware("gpu", 8, 2999), {}, True),
        (Hardware("gpu", 8, 3001), {}, False),
        (Hardware("gpu", 1, 2999), {}, False),
        (Hardware("cpu", 8, 2999), {}, False),
        (Hardware("gpu", 8, 2999), {"local_steps": 5}, False),
    ],
)
def test_tables_are_sharded_unasked_only_where_rounds_would_not_fit(hardware, settings, is_sharded):
    config = with_shards(SparseConfig(**settings), hardware, state_bytes=1000)
    assert config.split_state is is_sharded


@pytest.mark.parametrize(
    ("devices", "examples", "expected"),
    [
        (1, 10**9, (1600, False)),
        (1, 10**5, (100, False)),
        (8, 10**9, (1600, False)),
        (8, 160_000, (160, False)),  # No device takes a larger batch than one alone would.
        (8, 64_000, (8, True)),  # Between them, the 64 that one would take.
    ],
)
def test_a_short_run_takes_small_batches_and_a_shorter_one_no_rounds(devices, examples, expected):
    pace = StepSizes(batch=1600, min_steps=1000, min_steps_apart=100)
    assert accelerator_batch(SparseConfig(), Hardware("gpu", devices), pace, examples) == expected


@pytest.mark.parametrize("other", [{"local_steps": 2}, {"subwords": True}])
def test_what_needs_whole_tables_is_refused_with_shards(other):
    with pytest.raises(jaxemb.JaxembError, match="cannot be used with --split-state"):
        jaxemb.train("word2vec", ODD_WORDS, split_state=True, **other)
