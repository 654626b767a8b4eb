"""Each model's module, config and loss, as parts of someone else's JAX program."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxemb
from tests.helpers import saved_table
from tests.stored.make import HERE

TOKENS = np.random.default_rng(0).integers(5, 20, (2, 4, 6))
KEY = jax.random.key(0)
CONFIGS = {
    "GPT": {"dim": 8, "layers": 1, "context": 8},
    "BERT": {"dim": 8, "layers": 1, "context": 8},
    "NNLM": {"dim": 8, "hidden": 8, "window": 5},
    "ELMo": {"dim": 8, "cells": 4, "layers": 1, "encoder": "words"},
}


def made(name, **settings):
    config = getattr(jaxemb, f"{name}Config")(**CONFIGS[name] | settings)
    module = getattr(jaxemb, name).from_config(config, 20)
    if name == "NNLM":
        return module, jax.jit(module.init)(KEY, TOKENS[0, :, :5])["params"]
    return module, jax.jit(module.initial_params)(KEY)


def inputs(name, tokens):
    return {"NNLM": [tokens[:, :5]], "ELMo": [tokens, np.full(4, 6)]}.get(name, [tokens])


def batch_of(name, module, tokens):
    if name == "BERT":
        positions = np.tile([1, 4], (4, 1))
        return jaxemb.BERTBatch(tokens, positions, tokens[:, :2], positions > 1)
    return jaxemb.ELMoBatch.of(module, tokens, tokens) if name == "ELMo" else tokens


def loss_of(name, module, params, batch, key=None):
    found = getattr(jaxemb, f"{name.lower()}_loss")(module, params, batch, key)
    found = found.get("loss", found.get("masked_loss")) if isinstance(found, dict) else found
    return found[0] / found[1]


def from_logits(name, module, params, tokens):
    """The same loss from a plain call, with the logits and their targets side by side."""
    apply = functools.partial(module.apply, {"params": params})
    if name == "ELMo":
        both = np.stack([tokens, tokens[:, ::-1]])
        read = apply(both[..., :-1].ravel(), method="encode").reshape(2, 4, 5, -1)
        layers, _ = apply(read, jnp.zeros((2, 4, 5), bool), method="read")
        logits, targets = apply(layers[-1], method="logits"), both[..., 1:]
    elif name == "BERT":
        logits, targets = apply(tokens)[0][:, 4], tokens[:, 1]
    else:
        logits, targets = apply(tokens[:, :5]), tokens[:, 1:] if name == "GPT" else tokens[:, 5]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1).mean()


@pytest.mark.parametrize("name", CONFIGS)
def test_dropout_follows_flaxs_convention(name):
    module, params = made(name, dropout=0.5)

    @functools.partial(jax.jit, static_argnames="deterministic")
    def call(seed, **options):
        rngs = None if seed is None else {"dropout": jax.random.key(seed)}
        found = module.apply({"params": params}, *inputs(name, TOKENS[0]), rngs=rngs, **options)
        return jax.tree.leaves(found)[0]

    first, again, other = (call(seed, deterministic=False) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any() and (first != call(None)).any()
    with pytest.raises(Exception, match='needs PRNG for "dropout"'):
        call(None, deterministic=False)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_loss_works_under_jit_vmap_and_grad(name):
    module, params = made(name, dropout=0.5)
    loss = functools.partial(loss_of, name, module)
    batches = [batch_of(name, module, tokens) for tokens in TOKENS]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *batches)
    found = jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))(params, stacked)
    second = jax.tree.map(lambda array: array[1], found)

    plain = jax.value_and_grad(lambda params: from_logits(name, module, params, TOKENS[1]))
    expected = jax.jit(plain)(params)
    chex.assert_trees_all_close(second, expected, atol=1e-5)
    assert abs(jax.jit(loss)(params, batches[1], KEY) - second[0]) > 1e-5


@pytest.mark.parametrize("name", [*CONFIGS, "Word2Vec", "GloVe"])
def test_a_config_with_open_settings_is_a_static_argument(name):
    @functools.partial(jax.jit, static_argnums=0)
    def width(config):
        return getattr(jaxemb, name).from_config(config, 20).dim

    assert width(getattr(jaxemb, f"{name}Config")(dim=64)) == 64


@pytest.mark.parametrize("name", ["word2vec", "glove", "nnlm", "elmo", "gpt", "bert"])
def test_flax_gives_the_module_that_has_the_models_answers(name):
    module, variables = (model := jaxemb.load(HERE / "format-1" / name)).flax()
    assert type(module).__name__.lower() == name
    apply, ids = functools.partial(module.apply, variables), np.arange(len(model))
    if name == "elmo":
        found = jax.jit(apply)(*module.spell([[word] for word in model.words]))[:, 0, -1]
    elif name == "nnlm":
        found = apply(method=lambda nnlm: nnlm.words)
    elif name in ("gpt", "bert"):
        found = apply(method=lambda transformer: transformer.token_table)[ids]
    else:
        found = apply(ids)
    np.testing.assert_allclose(found, model.vectors, atol=1e-5)


def test_a_vector_file_is_an_embedding_layer(tmp_path):
    model = jaxemb.load(saved_table(tmp_path / "v.npz", ["a", "b"], [[1, 2], [3, 4]]))
    module, variables = model.flax()
    assert module.apply(variables, np.array([1])).tolist() == [[3, 4]]


def test_gloves_module_leaves_out_the_contexts_where_the_vectors_do(corpus_file):
    model = jaxemb.train("glove", corpus_file, preset="tiny", steps=2, output="word", devices=1)
    module, variables = model.flax()
    np.testing.assert_array_equal(module.apply(variables, np.arange(len(model))), model.vectors)
