"""The retriever's words, made-up queries and loss, against plain loops and dense arrays."""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxemb
from jaxemb.distributed.parallel import AXIS, Hardware
from jaxemb.models.retriever import data
from jaxemb.models.retriever.config import RetrieverConfig
from jaxemb.models.retriever.model import features_of, word_weights
from jaxemb.models.retriever.objective import retriever_losses
from jaxemb.models.retriever.spec import SPEC
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import get_tokenizer
from tests.helpers import topic_lines


def vocabulary_of(counts):
    return Vocabulary(get_tokenizer("words"), list(counts), np.array([*counts.values()]))


def prepared(lines, devices=1, **settings):
    config, hardware = RetrieverConfig(**settings), Hardware("cpu", devices, 1e10, False)
    corpus = SPEC.prepare(config, jaxemb.data.prepare(iter(lines), min_count=1), None)
    return corpus, SPEC.resolve(config, corpus, hardware), hardware


def test_a_words_weight_is_the_root_of_its_idf_in_a_hundred_words():
    weights = word_weights(vocabulary_of({"the": 989, "otter": 1, "?": 10}))
    expected = [math.log(1 + 1 / 98.9) ** 0.5, math.log(11) ** 0.5, 0.02 * math.log(2) ** 0.5]
    np.testing.assert_allclose(weights, expected, rtol=1e-6)


def test_words_share_rows_by_their_stems_and_characters_but_ids_share_none():
    words = [
        "cell",
        "cells",
        "infect",
        "infection",
        "infections",
        "大学",
        "大学生",
        "学校",
        "abcde1",
        "abcde2",
    ]
    used = features_of(vocabulary_of(dict.fromkeys(words, 1))).toarray() > 0
    shared = np.triu(used.astype(int) @ used.T, 1)
    assert {(words[a], words[b]): shared[a, b] for a, b in np.argwhere(shared)} == {
        ("cell", "cells"): 2,
        ("infect", "infection"): 1,
        ("infect", "infections"): 1,
        ("infection", "infections"): 2,
        ("大学", "大学生"): 3,
        ("大学", "学校"): 1,
        ("大学生", "学校"): 1,
    }


def test_a_long_line_is_cut_into_equal_passages_and_a_word_alone_is_none():
    corpus, _, _ = prepared(["a b c", "alone", " ".join(["x"] * 1100 + ["end"])])
    assert corpus.index.lengths.tolist() == [3, 367, 367, 367]
    last = corpus.take(corpus.index.starts + corpus.index.lengths - 1)
    assert [corpus.vocabulary.words[id_] for id_ in last] == ["c", "x", "x", "end"]


def test_a_query_is_a_run_of_its_passage_and_is_usually_taken_out():
    words = [f"w{n}" for n in range(100)]
    corpus, config, _ = prepared([" ".join(words)] * 2000, query_length=8, dropout=0.25)
    counts = data.draw_counts(corpus, corpus.index, config, np.random.default_rng(0)).toarray()
    queries, passages = np.split(counts[:, list(map(corpus.vocabulary.words.index, words))] > 0, 2)
    assert {*queries.sum(axis=1)} == {*range(2, 9)} and queries.any(axis=0).all()
    assert all(np.ptp(np.flatnonzero(query)) + 1 == query.sum() for query in queries)
    assert passages[~queries].mean() == pytest.approx(0.75, abs=0.01)
    assert passages[queries].mean() == pytest.approx(0.2 * 0.75, abs=0.03)


@pytest.mark.parametrize("devices", [1, 4])
def test_the_loss_and_its_gradient_are_those_of_dense_arrays(devices, monkeypatch):
    drawn, draw = [], data.draw_counts
    monkeypatch.setattr(data, "draw_counts", lambda *a: drawn.append(draw(*a)) or drawn[-1])
    corpus, config, hardware = prepared(topic_lines(10), devices, dropout=0)
    features = features_of(corpus.vocabulary)
    pairs = data.batches(corpus, features, config, hardware).read(range(1))
    pairs = jax.tree.map(lambda array: np.stack(np.split(array[0], devices)), pairs)
    table = jax.random.normal(jax.random.key(0), (features.shape[1], 6))

    def ours(table):
        each = jax.vmap(lambda own: retriever_losses(table[own.features], own, 10), axis_name=AXIS)
        return each(pairs).sum()

    def plain(table):
        texts = (drawn[-1] @ features).toarray() @ table
        queries, passages = jnp.split(texts / jnp.linalg.norm(texts, axis=1, keepdims=True), 2)
        return optax.softmax_cross_entropy(10 * queries @ passages.T, jnp.eye(10)).sum()

    found, expected = (jax.jit(jax.value_and_grad(loss))(table) for loss in (ours, plain))
    chex.assert_trees_all_close(found, expected, atol=1e-4)
