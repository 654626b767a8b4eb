import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxemb
from jaxemb.models.elmo.config import ELMoConfig
from jaxemb.models.elmo.data import WindowMaker
from jaxemb.models.elmo.encoder import FILLER, spell
from jaxemb.models.elmo.model import ELMo
from jaxemb.models.elmo.objective import predicting_features
from jaxemb.nn import lstm
from jaxemb.nn.convolution import strongest
from tests.helpers import make_corpus
from tests.models.elmo import oracle

SMALL = ELMoConfig(dim=8, cells=6, filters="1:3,3:4", char_dim=3, word_length=8, highways=1)
SENTENCES = [["a", "", "unbelievable", "苹果树", "end"], ["hello"], []]


def random_params(module, scale=0.8):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(module.initial_params, jax.random.key(0))
    return jax.tree.map(lambda leaf: rng.normal(0, scale, leaf.shape).astype("f"), shapes)


@pytest.mark.parametrize(
    ("backend", "changes"),
    [
        ("cpu", {"cell_clip": 0.7, "projection_clip": 0.5}),
        ("gpu", {"cell_clip": 0, "projection_clip": 0, "skip": False, "activation": "tanh"}),
    ],
)
def test_the_module_agrees_with_plain_loops_and_pads_with_zeros(backend, changes, monkeypatch):
    monkeypatch.setenv("JAXEMB_EMULATE", "h100-1" * (backend == "gpu"))
    config = dataclasses.replace(SMALL, **changes)
    params = random_params(module := ELMo.from_config(config, 5))
    found = np.asarray(jax.jit(module.apply)({"params": params}, *module.spell(SENTENCES)))
    assert found.shape == (3, 5, 3, 8)
    for row, words in zip(found, SENTENCES, strict=True):
        expected = oracle.layers(params, config, words)
        np.testing.assert_allclose(row[: len(words)], expected, atol=1e-4)
        assert not row[len(words) :].any()


def test_the_lstms_gradient_is_that_of_its_equations():
    rng, rule = np.random.default_rng(0), lstm.Rule(0.8, 0.6, jnp.float32)
    shapes = ((3, 20), (3, 20), (20,), (5, 3), (6, 2, 3), (2, 5), (2, 3), (6, 2, 3))
    *weights, inputs, cell, output, wanted = (rng.normal(size=s).astype("f") for s in shapes)
    resets = np.arange(12).reshape(6, 2) % 5 == 4

    def plain(weights, inputs, start):
        def step(memory, given):
            c, h = (part * ~given[1][:, None] for part in memory)
            gates = given[0] @ weights.inputs + h @ weights.recurrent + weights.bias[None]
            i, j, f, o = jnp.split(gates, 4, axis=1)
            c = jnp.clip(jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(j), -0.8, 0.8)
            h = jnp.clip((jax.nn.sigmoid(o) * jnp.tanh(c)) @ weights.projection, -0.6, 0.6)
            return (c, h), h

        return (jax.lax.scan(step, tuple(start), (inputs, resets))[1] * wanted).sum()

    def ours(weights, inputs, start):
        return (lstm.recur(rule, weights, inputs, jnp.asarray(resets), start).output * wanted).sum()

    given = (lstm.Weights(*weights), inputs, lstm.Memory(cell, output))
    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*given) for f in (ours, plain))
    chex.assert_trees_all_close(found, expected, atol=1e-5)


def test_the_filters_gradient_is_that_of_a_maximum_even_where_places_tie(either_form):
    rng = np.random.default_rng(0)
    widths, letters = np.array([1, 3, 2, 3, 1]), rng.integers(3, size=(7, 6))
    table, kernel = (rng.normal(size=shape).astype("f") for shape in ((3, 4), (3, 4, 5)))

    def plain(inputs, kernel):
        def best(f, width):
            places = range(inputs.shape[1] - width + 1)
            each = [
                (inputs[:, p : p + width] * kernel[None, :width, :, f]).sum((1, 2)) for p in places
            ]
            return jnp.stack(each).max(axis=0)

        return jnp.stack([best(*pair) for pair in enumerate(widths)], axis=1)

    def ours(inputs, kernel):
        return strongest(inputs, kernel * (np.arange(3)[:, None, None] < widths), widths, 99)

    def with_gradient(pool):
        return jax.jit(jax.value_and_grad(lambda t, k: jnp.sin(pool(t[letters], k)).sum(), (0, 1)))

    found, expected = (with_gradient(pool)(table, kernel) for pool in (ours, plain))
    chex.assert_trees_all_close(found, expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["characters", "words"])
def test_neither_direction_sees_the_word_that_it_predicts_nor_another_line(kind, tmp_path):
    corpus = make_corpus(tmp_path, ["a b c", "d e f g"]).with_markers()
    module = ELMo.from_config(dataclasses.replace(SMALL, encoder=kind), len(corpus.vocabulary))
    batch = WindowMaker(module, corpus, parts=1, rows=1, width=9).of_spans([range(9)])
    features = jax.jit(functools.partial(predicting_features, module, random_params(module, 0.4)))
    places = np.arange(10)  # In: </s> a b c </s> d e f g </s>.
    for place, line in [(p, places[:5]) for p in (1, 2, 3)] + [(p, places[4:]) for p in (5, 8)]:
        slots = np.where(places == place, batch.slots[0, 6], batch.slots)
        moved = features(batch._replace(slots=slots), None) != features(batch, None)
        ahead, back = np.asarray(moved).any(axis=(1, 3))
        assert places[1:][ahead].tolist() == line[line > place].tolist()
        assert places[:-1][back].tolist() == line[line < place].tolist()


def test_short_and_long_words_reach_their_places_even_in_a_batch_with_unusually_many(tmp_path):
    lines = ["a b ninebytes tenletters"] * 500 + [" ".join(f"{'x' * n}é" for n in range(30))]
    corpus = make_corpus(tmp_path, lines).with_markers()
    module = ELMo.from_config(dataclasses.replace(SMALL, word_length=24), len(corpus.vocabulary))
    maker = WindowMaker(module, corpus, parts=2, rows=1, width=30)
    batch = maker.of_spans([range(1, 4), range(2500, 2530)])
    for part, words in enumerate([lines[0].split(), ["<S>", *lines[-1].split()]]):
        short, long = (forms[part] for forms in batch.distinct)
        assert (short.shape[1], long.shape[1]) == (14, 24) and (short[:, -3:] == FILLER).all()
        forms = np.concatenate([np.pad(short, ((0, 0), (0, 10)), constant_values=FILLER), long])
        np.testing.assert_array_equal(forms[batch.slots[part, : len(words)]], spell(words, 24))


class TestScalarMix(chex.TestCase):
    LAYERS = np.random.default_rng(0).normal(size=(2, 4, 3, 5)).astype("f")

    @chex.variants(with_jit=True, without_jit=True)
    def test_it_is_gamma_times_a_softmax_weighted_sum(self):
        params = {"weights": np.log(np.float32([1, 3, 4])), "gamma": np.float32(2)}
        for normalize in (False, True):
            layers = self.LAYERS
            found = self.variant(jaxemb.ScalarMix(normalize=normalize).apply)(
                {"params": params}, layers
            )
            if normalize:
                layers = (layers - layers.mean(3, keepdims=True)) / layers.std(3, keepdims=True)
            expected = 2 * np.average(layers, axis=2, weights=[1, 3, 4])
            np.testing.assert_allclose(found, expected, atol=2e-4)

    def test_it_starts_as_the_mean(self):
        found, _ = jaxemb.ScalarMix().init_with_output(jax.random.key(0), self.LAYERS)
        np.testing.assert_allclose(found, self.LAYERS.mean(axis=2), atol=1e-6)


def test_the_papers_preset_has_the_published_size():
    module = ELMo.from_config(ELMoConfig(**ELMoConfig.presets["paper"]), 1)
    assert module == jaxemb.ELMo(vocab_size=1, dropout=0.1, dtype=module.dtype)
    shapes = jax.eval_shape(module.initial_params, jax.random.key(0))
    assert round(sum(leaf.size for leaf in jax.tree.leaves(shapes)) / 1e6, 1) == 93.6


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"dim": 7}, "two directions"), ({"filters": "3x4"}, "1:32"), ({"word_length": 4}, "width 5")],
)
def test_impossible_shapes_are_refused(settings, message):
    with pytest.raises(jaxemb.JaxembError, match=message):
        ELMoConfig(**settings)
