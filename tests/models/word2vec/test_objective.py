import functools
import itertools
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jaxemb import Word2Vec, word2vec_loss
from jaxemb.models.word2vec import hierarchy
from jaxemb.models.word2vec.data import PADDING, Blocks
from jaxemb.models.word2vec.objective import (
    Word2VecTerms,
    block_terms,
    context_of,
    huffman_paths,
    row_loads,
)
from tests import oracles
from tests.models.word2vec.dense import batch_loss

VOCABULARY, DIM, LENGTH, WINDOW, NEGATIVE = 7, 3, 8, 3, 5
VARIANTS = list(itertools.product(("skipgram", "cbow"), (False, True)))


def example(hierarchical):
    """Two blocks with repeats, a line end, a word alone on its line, and padding."""
    rng = np.random.default_rng(0)
    lines = np.array([[0, 0, 0, 0, 0, 0, 1, 1], [4, 5, 5, 5, 5, PADDING, PADDING, PADDING]])
    blocks = Blocks(
        tokens=rng.integers(VOCABULARY, size=(2, LENGTH)),
        lines=lines,
        noise=rng.integers(VOCABULARY, size=(2, 0 if hierarchical else 6)),
        radii=rng.integers(1, WINDOW + 1, size=(2, LENGTH)),
    )
    tables = rng.normal(size=(2, VOCABULARY, DIM)).astype(np.float32)
    paths = huffman_paths(np.array([30, 12, 9, 5, 3, 2, 1])) if hierarchical else None
    return {"inputs": tables[0], "outputs": tables[1]}, blocks, paths


def by_hand(params, block, mode, paths):
    tables = (params["inputs"], params["outputs"])
    options = {"mode": mode, "window": WINDOW, "negative": NEGATIVE, "paths": paths}
    return oracles.word2vec_block(*tables, block, **options)


def gathered(params, block, mode, paths):
    ids, terms = block_terms(block, paths, window=WINDOW, negative=NEGATIVE, mode=mode)
    return jnp.asarray(params["inputs"])[block.tokens], jnp.asarray(params["outputs"])[ids], terms


def each(blocks):
    return [Blocks(*fields) for fields in zip(*blocks, strict=True)]


class LossTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(VARIANTS)
    def test_agrees_with_the_plain_loop(self, mode, hierarchical):
        params, blocks, paths = example(hierarchical)
        loss = self.variant(functools.partial(word2vec_loss, mode=mode))
        for block in each(blocks):
            expected, _ = by_hand(params, block, mode, paths)
            np.testing.assert_allclose(loss(*gathered(params, block, mode, paths)), expected, 1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_cbow_can_give_each_context_word_the_whole_gradient(self):
        inputs, outputs = jax.random.normal(jax.random.key(0), (2, 4, DIM))
        context = jnp.zeros((4, 4)).at[0, 1:].set(1)  # Token 0 is predicted from the three others.
        terms = Word2VecTerms(context, jnp.ones((4, 1)), jnp.zeros((4, 0)))

        def value_and_gradients(whole):
            loss = functools.partial(word2vec_loss, mode="cbow", whole_gradient=whole)
            return self.variant(jax.value_and_grad(loss, (0, 1)))(inputs, outputs, terms)

        value, (of_inputs, of_outputs) = value_and_gradients(False)
        self.assertGreater(np.abs(of_inputs).max(), 0.01)
        expected = (value, (3 * of_inputs, of_outputs))
        chex.assert_trees_all_close(value_and_gradients(True), expected, rtol=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(VARIANTS)
    def test_padding_adds_nothing_and_huge_scores_stay_finite(self, mode, hierarchical):
        params, blocks, paths = example(hierarchical)
        loss = self.variant(jax.value_and_grad(functools.partial(word2vec_loss, mode=mode), (0, 1)))
        block = each(blocks)[0]
        inputs, outputs, terms = gathered(params, block, mode, paths)
        chex.assert_tree_all_finite(loss(1e3 * inputs, 1e3 * outputs, terms))
        empty = block._replace(lines=np.full(LENGTH, PADDING))
        for leaf in jax.tree.leaves(loss(*gathered(params, empty, mode, paths))):
            np.testing.assert_array_equal(leaf, 0)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(("skipgram", 0.5), ("cbow", 1.0))
    def test_loads_are_the_weights_of_a_rows_terms(self, mode, weight):
        # Token 0 is predicted from token 1, through two outputs of its own and one of noise.
        context = jnp.array([[0, weight], [0, 0]])
        terms = Word2VecTerms(context, jnp.array([[1.0, -1], [1, 0]]), jnp.array([[5.0], [5]]))
        of_inputs, of_outputs = self.variant(functools.partial(row_loads, mode=mode))(terms)
        np.testing.assert_allclose(of_inputs, weight * np.array([0, 7]))
        np.testing.assert_allclose(of_outputs, weight * np.array([1, 1, 0, 0, 5]))


class TreeLossTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(1, 3, 16)
    def test_packed_paths_give_the_loss_and_gradient_of_whole_ones(self, top_nodes):
        params, blocks, paths = example(hierarchical=True)
        with mock.patch.object(hierarchy, "TOP_NODES", top_nodes):
            packed = hierarchy.PackedPaths.of(paths)
        block, room = each(blocks)[0], packed.room_for(LENGTH, np.ones(VOCABULARY))

        def loss(params):
            nodes, signs = packed.of_block(tokens := jnp.asarray(block.tokens), room)
            context = context_of(block, window=WINDOW, mode="skipgram")
            return hierarchy.tree_loss(
                params["inputs"][tokens], params["outputs"][nodes], signs, context
            )

        found, gradient = self.variant(jax.value_and_grad(loss))(jax.device_put(params))
        np.testing.assert_allclose(found, by_hand(params, block, "skipgram", paths)[0], rtol=1e-5)
        whole = jax.grad(lambda params: word2vec_loss(*gathered(params, block, "skipgram", paths)))
        chex.assert_trees_all_close(gradient, whole(params), atol=1e-5)


def test_a_block_of_rare_words_keeps_the_lowest_nodes_of_every_path():
    paths = huffman_paths(np.append(10**6 // np.arange(1, 101), np.ones(900, int)))
    packed, tokens = hierarchy.PackedPaths.of(paths), jnp.arange(992, 1000)
    nodes, signs = map(np.asarray, packed.of_block(tokens, 40))
    assert packed.lower[tokens].min() > 5
    for own, token in zip(signs[:40].T, tokens, strict=True):
        assert nodes[:40][own != 0].tolist() == paths.nodes[token, :5].tolist()


class ModuleTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(VARIANTS)
    def test_batch_loss_agrees_with_the_plain_loop(self, mode, hierarchical):
        params, blocks, paths = example(hierarchical)
        settings = {"window": WINDOW, "negative": NEGATIVE, "mode": mode}
        loss = self.variant(functools.partial(batch_loss, **settings))
        expected = np.sum([by_hand(params, block, mode, paths) for block in each(blocks)], axis=0)
        np.testing.assert_allclose(loss(params, blocks, paths), expected, rtol=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_starts_small_with_zero_outputs_and_looks_words_up(self):
        module, ids = Word2Vec(vocab_size=500, dim=100), jnp.array([[3, 499]])
        variables = module.init(jax.random.key(0), ids)
        inputs = variables["params"]["inputs"]
        np.testing.assert_allclose([inputs.min(), inputs.max()], [-0.05, 0.05], atol=1e-3)
        np.testing.assert_array_equal(variables["params"]["outputs"], np.zeros((500, 100)))
        np.testing.assert_array_equal(self.variant(module.apply)(variables, ids), inputs[ids])
