import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.pallas import tpu

import jaxemb
from jaxemb import models
from jaxemb.nn import fused_attention
from jaxemb.nn.attention import Lengths, Packing, attend, segment_ids_of
from jaxemb.nn.fused_attention import attend_fused, attend_on_gpu, attend_on_tpu
from jaxemb.nn.losses import cross_entropy


def inputs(length, width):
    queries, *seen = np.random.default_rng(0).normal(size=(3, 1, 2, length, width)).astype("f")
    return queries, *seen, (np.arange(length) * 3 // length)[None]


def by_hand(queries, keys, values, segment_ids, causal):
    found = np.zeros_like(queries)
    for place, group in enumerate(segment_ids[0]):
        others = [
            n for n, g in enumerate(segment_ids[0]) if g == group and (n <= place or not causal)
        ]
        for head, query in enumerate(queries[0, :, place]):
            weights = np.exp(keys[0, head, others] @ query / np.sqrt(len(query)))
            found[0, head, place] = weights @ values[0, head, others] / weights.sum()
    return found


@pytest.mark.parametrize("causal", [True, False])
def test_attention_agrees_with_a_loop(causal):
    found = jax.jit(functools.partial(attend, causal=causal))(*inputs(10, 8))
    np.testing.assert_allclose(found, by_hand(*inputs(10, 8), causal), atol=1e-5)


# The third text is empty, and the second row has padding between its two.
PACKED = np.array([[2, 2, 2, 2, 2, 0], [4, 4, 0, 1, 1, 1]])
MASKS = [Lengths(np.array([4, 0])), Packing(PACKED, np.array([9, 0, 0, 6]), np.array([3, 5, 0, 2]))]


@pytest.mark.parametrize(
    ("mask", "causal"), [*zip(MASKS * 2, (False, False, True, True), strict=True)]
)
def test_lengths_stand_for_a_mask_whatever_a_kernel_leaves_past_them(
    mask, causal, monkeypatch, emulating
):
    """cuDNN needs a GPU, so its call is checked with the reference that JAX has for it."""

    def careless(*heads, reference=jax.nn.dot_product_attention, **options):
        is_text = (jnp.arange(6)[None] < options["query_seq_lengths"][:, None])[..., None, None]
        spoil = lambda array: jnp.where(is_text, array, jnp.nan)  # noqa: E731

        @jax.custom_gradient
        def kernel(*heads):
            found, pull_back = jax.vjp(functools.partial(reference, **options), *heads)
            return spoil(found), lambda change: tuple(map(spoil, pull_back(change)))

        return kernel(*heads)

    monkeypatch.setattr(jax.nn, "dot_product_attention", careless)
    *heads, wanted = np.random.default_rng(0).normal(size=(4, 2, 2, 6, 8)).astype("f")
    segment_ids = np.asarray(segment_ids_of(mask, 6))

    def with_gradients(kernel, mask):
        def both_ways(*heads):
            def text(q, k, v):
                return kernel(q, k, v, mask, causal=causal) * (segment_ids > 0)[:, None, :, None]

            found, pull_back = jax.vjp(text, *heads)
            return found, pull_back(wanted)

        return jax.jit(both_ways)(*heads)

    chex.assert_trees_all_close(
        with_gradients(attend_on_gpu, mask), with_gradients(attend, segment_ids), atol=1e-5
    )


def refusing(*heads, **options):
    raise RuntimeError("cuDNN not found.")


def unmasked(queries, keys, values, mask, causal):
    return attend(queries, keys, values, None, causal=causal)


def without_a_gradient(queries, keys, values, mask, causal):
    return attend(jax.lax.stop_gradient(queries), keys, values, mask, causal=causal)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (attend_on_gpu, None),
        (refusing, "failed (cuDNN not found), so plain attention is used"),
        (unmasked, "differs from the plain form"),
        (without_a_gradient, "differs from the plain form"),
    ],
)
def test_a_kernel_is_checked_once_and_left_if_it_is_wrong(
    kernel, message, monkeypatch, caplog, emulating
):
    lengths = []

    def counted(queries, *rest, **options):
        lengths.append(queries.shape[2])
        return kernel(queries, *rest, **options)

    monkeypatch.setattr(fused_attention, "attend_on_gpu", counted)
    heads = jax.tree.map(lambda array: array.astype(jnp.bfloat16), inputs(10, 8)[:3])
    for _ in range(2):
        found = jax.jit(lambda *h: attend_fused(*h, Lengths(np.array([4])), causal=False))(*heads)
    np.testing.assert_allclose(
        found[:, :, :4].astype("f"), by_hand(*inputs(10, 8), False)[:, :, :4], atol=0.03
    )
    assert lengths == ([512] if message else [512, 10, 10])
    assert [message in line for line in caplog.messages] == [True] * bool(message)


def test_the_tpu_kernel_agrees_when_interpreted_and_its_gradient_lowers():
    arguments, kernel = inputs(512, 64), functools.partial(attend_on_tpu, causal=True)
    with jax.numpy_rank_promotion("allow"):
        gradient = jax.jit(jax.grad(lambda *a: kernel(*a).sum())).trace(*arguments)
        assert "tpu_custom_call" in gradient.lower(lowering_platforms=("tpu",)).as_text()
        with tpu.force_tpu_interpret_mode():
            found = kernel(*jax.device_put(arguments))
    np.testing.assert_allclose(found, by_hand(*arguments, True), atol=1e-4)


def test_cross_entropy_and_its_gradient_agree_with_optax():
    logits, targets = jax.random.normal(jax.random.key(0), (3, 5)), jnp.array([4, 0, 2])
    found = [
        jax.value_and_grad(lambda x, loss=loss: loss(x, targets) @ jnp.arange(3.0))(logits)
        for loss in (cross_entropy, optax.softmax_cross_entropy_with_integer_labels)
    ]
    chex.assert_trees_all_close(*found, atol=1e-6)


def test_remat_changes_no_gradient_and_bfloat16_little():
    module = jaxemb.GPT(
        vocab_size=50, dim=16, layers=1, heads=2, dropout=0.2, attention_dropout=0.2
    )
    tokens, keys = jnp.arange(12).reshape(2, 6), jax.random.split(jax.random.key(0), 2)
    variables = jax.jit(module.init)(jax.random.key(1), tokens)

    def gradient(keys=keys, **changes):
        def loss(variables):
            logits = module.clone(**changes).apply(variables, tokens, keys=keys)
            return cross_entropy(logits, tokens + 1).mean()

        return jax.jit(jax.grad(loss))(variables)["params"]["tokens"]

    plain = gradient()
    np.testing.assert_allclose(gradient(remat=True), plain, atol=1e-6)
    np.testing.assert_allclose(gradient(longest_sum=7), plain, atol=1e-6)
    assert 0 < np.abs(gradient(dtype=jnp.bfloat16) - plain).max() < 0.05 * np.abs(plain).max()
    assert np.abs(gradient(keys=None) - plain).max() > 0.1 * np.abs(plain).max()


@pytest.mark.parametrize(
    ("model", "preset", "published"),
    [
        ("gpt", "small", 124_439_808),
        ("gpt", "xl", 1_557_611_200),
        ("gpt", "gpt1", 116_534_784),
        ("bert", "base", 110_106_428),
        ("bert", "large", 336_226_108),
    ],
)
def test_presets_have_the_published_sizes(model, preset, published):
    settings = dict(models.config_type(model).presets[preset])
    shape = {name: settings[name] for name in ("dim", "layers", "pre_norm") if name in settings}
    module = getattr(jaxemb, model.upper())(
        vocab_size=settings["max_vocab"],
        **shape,
        heads=settings["dim"] // 64,
        positions=settings["context"],
    )
    shapes = jax.eval_shape(module.initial_params, jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == published


def test_the_tpu_kernel_asks_for_the_highest_precision_only_of_float32_both_ways():
    *qkv, segment_ids = inputs(512, 64)

    def total(*heads):
        return attend_on_tpu(*heads, segment_ids, causal=True).sum()

    def traced(dtype):
        heads = jax.tree.map(lambda array: array.astype(dtype), qkv)
        with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
            return str(jax.make_jaxpr(jax.grad(total))(*heads))

    assert "HIGHEST" in traced(jnp.float32) and "HIGHEST" not in traced(jnp.bfloat16)
