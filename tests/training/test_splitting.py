"""A state of which each device holds a piece."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxemb
from jaxemb import parallel
from jaxemb.contracts import Hardware, Steps
from jaxemb.storage.checkpoints import restore_params
from jaxemb.storage.run import Run
from jaxemb.training.config import DenseConfig
from jaxemb.training.dense import adamw_learner, dense, with_compute_type
from jaxemb.training.placement import Placement
from jaxemb.training.splitting import Split, count_pieces

INPUTS = np.random.default_rng(0).normal(size=(3, 8, 3)).astype(np.float32)


def init_of(width):
    shapes = {"up": (3, width), "down": (width, 3), "odd": (3, 3), "bias": (3,)}
    rng = np.random.default_rng(1)
    values = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    return lambda key: jax.tree.map(jnp.asarray, values)


def loss(params, constants, batch, keys):
    outputs = jnp.tanh(batch @ params["up"]) @ params["down"] @ params["odd"] + params["bias"][None]
    return {"loss": (jnp.sum((outputs - batch) ** 2), jnp.float32(len(batch)))}


@pytest.mark.parametrize(("width", "pieces", "limit"), [(8, 4, 1e9), (8, 4, 0.5), (6, 2, 0.5)])
def test_pieces_follow_the_whole_gradient_also_in_groups_of_devices(width, pieces, limit):
    expected = (init := init_of(width))(None)
    for batch in INPUTS:  # SGD, since Adam would hide a gradient that is summed twice.
        gradient = jax.grad(lambda p, x=batch: loss(p, (), x, None)["loss"][0] / 8)(expected)
        scale = 0.05 * min(1, limit / np.sqrt(sum(np.sum(g**2) for g in gradient.values())))
        expected = {name: expected[name] - scale * gradient[name] for name in expected}

    assert count_pieces(init(None), 4) == pieces
    split = Split(init(None), pieces, 4, lambda params: params)
    optimizer = optax.chain(split.clip_by_global_norm(limit), optax.sgd(0.05))
    learner = dense(init, loss, optimizer, seed=0, accumulate=2, split=split)
    placement = Placement(learner, jax.devices())
    step = parallel.data_parallel(learner.advance, jax.devices(), placement.device_axes)
    state = placement.as_local(placement.first_state(0, {}))
    state, _ = step(state, (), parallel.deal(INPUTS, 4), Steps(*np.int32([0, 3])))

    assert state.params["up"].addressable_shards[0].data.size == 3 * width // pieces
    chex.assert_trees_all_close(placement.whole_params(state), expected, atol=1e-5)
    chex.assert_trees_all_close(
        jax.device_get(placement.as_global(state).params), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("platform", "memory", "asked", "pieces"),
    [
        ("tpu", 1000, None, 4),
        ("tpu", 4000, None, 1),
        ("tpu", 1000, False, 1),
        ("cpu", 1000, None, 1),
    ],
)
def test_a_state_is_split_unasked_only_where_it_crowds_an_accelerator(
    platform, memory, asked, pieces
):
    config, hardware = DenseConfig(split_state=asked), Hardware(platform, 4, memory)
    assert adamw_learner(config, hardware, init_of(8), loss, steps=1).pieces == pieces


@pytest.mark.parametrize(
    ("fast", "asked", "used"),
    [(True, None, "bfloat16"), (False, None, "float32"), (True, "float32", "float32")],
)
def test_products_are_in_bfloat16_where_that_is_faster(fast, asked, used):
    hardware = Hardware("gpu", 1, has_bfloat16=fast)
    assert with_compute_type(DenseConfig(dtype=asked), hardware).dtype == used


def test_a_run_split_over_four_devices_carries_on_with_two(corpus_file, tmp_path, stop_after):
    def train(name, **changes):
        settings = {"preset": "tiny", "steps": 20, "batch_size": 32, "checkpoint_every": 10}
        jaxemb.train("nnlm", corpus_file, out=tmp_path / name, **settings | changes)
        return restore_params(Run(tmp_path / name))

    stop_after(10)
    with pytest.raises(KeyboardInterrupt):
        train("moved", devices=4, split_state=True)
    moved = train("moved", devices=2, split_state=True)
    chex.assert_trees_all_close(moved, train("plain", devices=1), atol=1e-4)
