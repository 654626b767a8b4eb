import numpy as np
import pytest
from gensim.models import KeyedVectors

import jaxemb
from jaxemb import JaxembError, UnknownWordError
from jaxemb.inference import embedding


@pytest.fixture(scope="module")
def model(finished_run):
    return jaxemb.load(finished_run)


@pytest.fixture
def cased(tmp_path):
    (tmp_path / "v.txt").write_text("Apple 1 0\napple 0 1\npie 0 3\n苹果 2 2\n喜欢 4 0\nnil 0 0\n")
    return jaxemb.load(tmp_path / "v.txt")


def test_queries_agree_with_gensim(model):
    peer = KeyedVectors(model.dim)
    peer.add_vectors(model.words, model.vectors)
    for ours, theirs in [
        (model.neighbors("cat3", top=7), peer.most_similar("cat3", topn=7)),
        (
            model.analogy("cat0", "cat5", "tea0", top=7),
            peer.most_similar(["cat5", "tea0"], ["cat0"], 7),
        ),
    ]:
        assert [n.word for n in ours] == [word for word, _ in theirs]
        np.testing.assert_allclose([n.score for n in ours], [s for _, s in theirs], atol=1e-6)
    assert model.similarity("cat0", "sky1") == pytest.approx(
        peer.similarity("cat0", "sky1"), abs=1e-6
    )
    assert len(model.neighbors("cat3", top=10**9)) == len(model) - 1


def test_a_run_looks_words_up_through_its_own_tokenizer(model):
    assert "CAT0" in model and "dog" not in model and 3 not in model
    np.testing.assert_array_equal(model["Cat0"], model.vectors[model.words.index("cat0")])
    assert (model.info()["model"], model.info()["parameters"]) == ("word2vec", 2 * 40 * 32)


@pytest.mark.parametrize(
    ("word", "near"), [("aple", "'apple'"), ("PIE", "'pie'"), ("平果", "'苹果'")]
)
def test_an_unknown_word_gets_near_spellings(cased, word, near):
    with pytest.raises(UnknownWordError, match=f"Near spellings: {near}") as error:
        cased.neighbors(word)
    assert isinstance(error.value, KeyError)


def test_sorting_the_words_cannot_mislabel_the_vectors(cased):
    cased.words.sort(reverse=True)
    assert cased["pie"].tolist() == [0, 3]


def test_a_zero_vector_is_never_given_a_made_up_cosine(cased):
    assert np.isnan(cased.similarity("nil", "pie"))
    with pytest.raises(JaxembError, match="zero"):
        cased.neighbors("nil")


def test_similarity_takes_texts_but_not_pieces_of_a_misspelling(cased):
    assert cased.similarity("Apple pie", "喜欢苹果") == pytest.approx(0.6)
    with pytest.raises(UnknownWordError):
        cased.similarity("apple-pye", "pie")


def test_embed_prefers_a_word_as_written_and_leaves_unknown_words_out(cased, caplog):
    texts = ["Apple PIE!", "", "Apples是苹果", ["pie", "Apple pie"]]
    np.testing.assert_array_equal(cased.embed(texts), [[0.5, 1.5], [0, 0], [2, 2], [0, 3]])
    assert "4 of 8 words have no vector" in caplog.text
    words = cased.embed(texts, pool="word")
    assert [len(text) for text in words] == [3, 0, 3, 2]
    np.testing.assert_array_equal(words[0], [[1, 0], [0, 3], [0, 0]])
    assert cased.embed(texts, layer="all").shape == (4, 1, 2)
    assert cased.embed([]).shape == (0, 2)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("pie", {}, "list of texts"),
        ([3], {}, "A text is"),
        (["pie"], {"pool": "cls"}, "BERT"),
        (["pie"], {"pool": "maen"}, "Did you mean mean"),
        (["pie"], {"layer": 1}, "no --layer 1"),
    ],
)
def test_embed_explains_what_it_cannot_do(cased, texts, options, message):
    with pytest.raises(JaxembError, match=message):
        cased.embed(texts, **options)


def test_a_file_embeds_in_batches_with_rows_and_lines_aligned(model, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "_BATCH_CHARACTERS", 10)
    texts = ["Cat0, tea1", "", "sky2\u2028dog", "car3"]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    model.embed_file(tmp_path / "in.txt", tmp_path / "mean.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "mean.npz")["embeddings"], model.embed(texts))

    model.embed_file(
        tmp_path / "in.txt", tmp_path / "word.npz", pool="word", tokenizer="whitespace"
    )
    stored = np.load(tmp_path / "word.npz")
    assert stored["words"].tolist() == ["Cat0,", "tea1", "sky2", "dog", "car3"]
    assert stored["lengths"].tolist() == [2, 0, 2, 1]
    assert stored["known"].tolist() == [False, True, True, False, True]
    np.testing.assert_array_equal(stored["embeddings"][4], model["car3"])


def test_json_lines_are_embedded_by_their_field_and_long_words_are_cut(finished_run, tmp_path):
    (path := tmp_path / "texts").write_text(f'{{"body": "cat0 {"x" * 999}"}}\n{{"body": ["a b"]}}')
    jaxemb.load(finished_run).embed_file(path, tmp_path / "x.npz", pool="word", text_field="body")
    assert np.load(tmp_path / "x.npz")["words"].tolist() == ["cat0", "x" * 100, "a b"]


def test_a_model_is_made_of_given_vectors():
    model = jaxemb.Model.from_vectors(["a", "b", "c"], [[1, 0], [2, 0], [0, 1]])
    assert model.neighbors("a", 1) == [("b", 1)] and model.embed(["a c"]).tolist() == [[0.5, 0.5]]
    with pytest.raises(JaxembError, match=r"2 words, and vectors of shape \(3, 2\)"):
        jaxemb.Model.from_vectors(["a", "b"], model.vectors)


def test_other_parameters_give_another_model_and_leave_this_one(finished_run):
    before = (model := jaxemb.load(finished_run)).vectors.copy()
    params = model.flax()[1]["params"]
    np.testing.assert_array_equal(model.with_params(params | {"inputs": -before}).vectors, -before)
    np.testing.assert_array_equal(model.vectors, before)
    with pytest.raises(JaxembError, match="names and shapes"):
        model.with_params({"inputs": before})
