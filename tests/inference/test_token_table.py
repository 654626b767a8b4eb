"""Text vectors from a table: SIF, and a transformer's tokens distilled."""

import numpy as np
import pytest
from sklearn.decomposition import PCA

import jaxemb
from jaxemb import JaxembError
from jaxemb.inference import token_table
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import get_tokenizer


def test_sif_weighs_words_by_their_rarity_and_removes_the_common_direction():
    vectors, shares = np.random.default_rng(0).normal(size=(3, 4)), np.array([0.9, 0.099, 0.001])
    vocabulary = Vocabulary(get_tokenizer("words"), ["the", "big", "otter"], np.array([900, 99, 1]))
    weighted = vectors * (1e-3 / (1e-3 + shares))[:, None]
    mean, common = weighted[[0, 2, 0]].mean(axis=0), shares @ weighted
    expected = mean - common * (common @ mean) / (common @ common)
    model = jaxemb.Model.from_vectors(vocabulary, vectors)
    found = model.embed(["The otter, the", "big", "unheard"], pool="sif")
    np.testing.assert_allclose(found[[0, 2]], [expected, np.zeros(4)], atol=1e-6)


def test_with_equal_frequencies_the_table_is_pca_half_whitened():
    vectors = np.random.default_rng(0).normal(3, np.arange(1, 7), (50, 6)).astype("f4")
    peer, weight = PCA(3), 7e-4 / (7e-4 + 1 / 50)
    expected = weight * peer.fit_transform(vectors)
    expected /= (peer.explained_variance_ / peer.explained_variance_[0]) ** 0.25
    found = token_table.weighted_table(vectors, np.full(50, 1 / 50), 3)
    np.testing.assert_allclose(np.abs(found), np.abs(expected), atol=1e-4)


@pytest.mark.parametrize("kind", ["bert", pytest.param("gpt", marks=pytest.mark.slow)])
def test_a_distilled_table_gives_the_same_vectors_in_model2vec(peers, request, tmp_path, kind):
    library = pytest.importorskip("model2vec")
    teacher = jaxemb.load(request.getfixturevalue(f"{kind}_folder"))
    out = teacher.export(tmp_path / "out", "model2vec", dim=8)
    found = jaxemb.load(out).embed(peers.TEXTS[:3])
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, rtol=1e-5)
    theirs = library.StaticModel.from_pretrained(out).encode(peers.TEXTS[:3])
    np.testing.assert_allclose(found, theirs, atol=1e-5)
    with pytest.raises(JaxembError, match="--pool sif is for a table"):
        teacher.embed(["a"], pool="sif")


def test_each_token_goes_through_the_teacher_alone_and_a_corpus_tells_its_frequency(
    peers, bert_folder, tmp_path, monkeypatch
):
    given, weighted = [], token_table.weighted_table
    monkeypatch.setattr(token_table, "weighted_table", lambda *a: given.append(a) or weighted(*a))
    corpus = ["the river " * 5000] * 10
    jaxemb.load(bert_folder).export(tmp_path / "out", "model2vec", corpus=corpus, layer=2)
    [(vectors, shares, _)], (model, tokenizer) = given, peers.load(bert_folder)
    ids = tokenizer("river").input_ids
    np.testing.assert_allclose(vectors[ids[1]], peers.states(model, ids)[1, 2], atol=1e-4)
    assert shares.sum() == pytest.approx(1) and 0.25 < shares[ids[1]] < 0.3
