"""The contrastive losses, against those of sentence-transformers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxemb.nn.contrastive import cosent, info_nce, normalize

QUERIES, POSITIVES, NEGATIVES = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("f4")


@pytest.fixture(scope="module")
def theirs(peers):
    """The loss of that name, from vectors."""
    losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")

    def theirs(name, columns, labels=None):
        tensors = list(map(peers.torch.tensor, columns))
        labels = labels if labels is None else peers.torch.tensor(labels)
        return float(getattr(losses, name)(None, 7).compute_loss_from_embeddings(tensors, labels))

    return theirs


def test_info_nce_is_the_multiple_negatives_ranking_loss(theirs):
    documents = jnp.vstack([POSITIVES, NEGATIVES, QUERIES])  # The last five are masked.
    found = info_nce(jnp.array(QUERIES), documents, jnp.arange(5), jnp.arange(15)[None] < 10, 7)
    expected = theirs("MultipleNegativesRankingLoss", [QUERIES, POSITIVES, NEGATIVES])
    assert found.mean() == pytest.approx(expected, rel=1e-5)


def test_cosent_is_theirs_with_ties_and_padding(theirs):
    ratings = np.array([1, 3, 3, 0.5, 9], "f4")
    cosines = jnp.sum(normalize(jnp.array(QUERIES)) * normalize(jnp.array(POSITIVES)), axis=1)
    expected = theirs("CoSENTLoss", [QUERIES[:4], POSITIVES[:4]], ratings[:4])
    assert cosent(cosines, jnp.array(ratings), jnp.arange(5) < 4, 7) == pytest.approx(expected)
    assert cosent(cosines, jnp.ones(5), jnp.ones(5, bool), 7) == 0


class NormalizeTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_vector_of_zeros_stays_one_and_gets_no_gradient(self):
        vectors = jnp.array([[3.0, 4], [0, 0]])
        np.testing.assert_allclose(self.variant(normalize)(vectors), [[0.6, 0.8], [0, 0]], 1e-6)
        gradient = self.variant(jax.grad(lambda x: normalize(x)[:, 0].sum()))(vectors)
        np.testing.assert_allclose(gradient, [[16 / 125, -12 / 125], [0, 0]], 1e-5)
