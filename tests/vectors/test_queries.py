import copy

import jax.numpy as jnp
import numpy as np
import pytest
from gensim.models import KeyedVectors
from scipy.linalg import orthogonal_procrustes
from scipy.stats import ortho_group

import jaxemb
from jaxemb import JaxembError
from jaxemb.vectors import array_formats, queries
from jaxemb.vectors.table import unit
from tests.helpers import saved_table

WORDS = [f"w{n}" for n in range(60)]
VECTORS = np.random.default_rng(0).normal(size=(60, 8)).astype(np.float32)


@pytest.fixture
def model(tmp_path):
    return jaxemb.load(saved_table(tmp_path / "a.npz", WORDS, VECTORS))


@pytest.fixture
def peer():
    (vectors := KeyedVectors(8)).add_vectors(WORDS, VECTORS)
    return vectors


def assert_same(ours, theirs):
    assert [word for word, _ in ours] == [word for word, _ in theirs]
    np.testing.assert_allclose([s for _, s in ours], [s for _, s in theirs], rtol=1e-4)


@pytest.mark.parametrize(
    ("method", "name"), [("add", "most_similar"), ("mul", "most_similar_cosmul")]
)
def test_several_words_give_gensims_answers(model, peer, method, name):
    theirs = getattr(peer, name)
    ours = model.neighbors("w1", plus=["w2", "w3"], minus=["w4", "w5"], method=method)
    assert_same(ours, theirs(["w1", "w2", "w3"], ["w4", "w5"]))
    assert_same(model.analogy("w1", "w2", "w3", method=method), theirs(["w2", "w3"], ["w1"]))


def test_batches_and_vectors(model, peer, monkeypatch):
    monkeypatch.setattr(queries, "_SCORES_AT_ONCE", 7 * 60)
    for word, found in zip(WORDS, model.neighbors(WORDS, 3), strict=True):
        assert_same(found, peer.most_similar(word, topn=3))
    assert_same(
        model.neighbors(jnp.asarray(VECTORS[:2] + 1))[1], peer.similar_by_vector(VECTORS[1] + 1)
    )
    _, second = model.analogy(["w1", "w4"], ["w2", "w5"], ["w3", "w6"])
    assert_same(second, peer.most_similar(["w5", "w6"], ["w4"]))
    np.testing.assert_array_equal(model[np.array(["w3", "w1"])], VECTORS[[3, 1]])
    assert model.neighbors([]) == []


def test_the_odd_one_out_is_gensims(model, peer):
    ranked = [(word, score) for score, word in peer.rank_by_centrality(WORDS[:6])]
    assert_same(model.odd_one_out(WORDS[:6]), ranked[::-1])


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda model: model.neighbors("w1", minus="w1"), "vector is zero"),
        (lambda model: model.neighbors("w1", plus="nope"), "'nope' is not among"),
        (lambda model: model.neighbors(np.ones(3)), "has 8 values"),
        (lambda model: model.neighbors("w1", method="cosmul"), "Did you mean mul"),
        (lambda model: model.analogy(["w1", "w2"], "w3", "w4"), "lists of one length"),
        (lambda model: model.odd_one_out(["w1", "w2"]), "at least three"),
    ],
)
def test_mistakes_are_named(model, query, message):
    with pytest.raises(JaxembError, match=message):
        query(model)


def test_alignment_is_procrustes_and_finds_the_word_that_moved(model, tmp_path, ask):
    turned = VECTORS @ ortho_group.rvs(8, random_state=0)
    turned[7] = turned[30] + 0.01
    other = saved_table(tmp_path / "b.npz", [*WORDS[:0:-1], "new"], turned[::-1])
    expected = VECTORS @ orthogonal_procrustes(unit(VECTORS[1:]), unit(turned[1:]))[0]
    np.testing.assert_allclose(model.align(jaxemb.load(other)).vectors, expected, atol=1e-5)
    moved, still = ask("align", tmp_path / "a.npz", other, "--top=2", "--out=turned.txt")
    assert (moved["word"], moved["after"][0]) == ("w7", "w30") and still["score"] > 0.99
    np.testing.assert_allclose(jaxemb.load("turned.txt").vectors, expected, atol=1e-5)

    wider = jaxemb.load(saved_table(tmp_path / "c.npz", WORDS, np.pad(turned, ((0, 0), (0, 4)))))
    assert model.align(wider).dim == 12 and wider.moved(model, 1)[0]["word"] == "w7"
    with pytest.raises(JaxembError, match="0 words in common"):
        model.moved(jaxemb.load(saved_table(tmp_path / "d.npz", ["a", "b"], VECTORS[:2])))


def test_on_the_command_line(model, tmp_path, ask):
    source = tmp_path / "a.npz"
    found = ask("neighbors", source, "w1", "w2", "--plus=w3", "--minus=w4", "--method=mul")
    expected = model.neighbors("w2", plus="w3", minus="w4", method="mul")
    assert_same([(one["word"], one["score"]) for one in found["w2"]], expected)
    assert ask("odd-one-out", source, *WORDS[:4])[0]["word"] == model.odd_one_out(WORDS[:4])[0].word


@pytest.mark.parametrize("name", ["big.safetensors", "big.npz"])
def test_a_large_table_of_ours_stays_on_disk(model, tmp_path, monkeypatch, name):
    monkeypatch.setattr(array_formats, "_MAPPED_BYTES", 100)
    mapped = jaxemb.load(path := model.export(tmp_path / name))
    assert mapped.vectors.flags.aligned and mapped.neighbors("w1") == model.neighbors("w1")
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(VECTORS[5].tobytes()))
        file.write(np.float32("nan").tobytes())
    with pytest.raises(JaxembError, match="of 'w5' holds NaN"):
        mapped["w5"]
    with pytest.raises(JaxembError, match="NaN"):
        jaxemb.load(path).neighbors("w1")


def test_gensim_gets_a_copy_with_counts(finished_run):
    vectors = (model := jaxemb.load(finished_run)).to_gensim()
    assert_same(model.neighbors("cat1"), vectors.most_similar("cat1"))
    counts = [vectors.get_vecattr(word, "count") for word in model]
    assert sum(counts) == 1500 * 12 and counts == sorted(counts, reverse=True)
    vectors.unit_normalize_all()
    assert copy.deepcopy(model) is model and not np.allclose(vectors.vectors, model.vectors)
