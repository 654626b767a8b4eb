"""Distilled tables, and the other libraries that take our models."""

import copy
import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import jaxemb
from jaxemb import JaxembError
from jaxemb.tokenizers.words import get_tokenizer
from jaxemb.vectors.formats import write_vectors
from jaxemb.vectors.table import VectorTable, unit
from tests.helpers import topic_lines


def test_a_word_is_its_mean_over_its_contexts(bert_folder, peers, ask, tmp_path):
    lines = ["The river bank", "the bank", "", "bank the bank 东", "the river", "muddy bank"]
    (tmp_path / "corpus.txt").write_text("\n".join(lines))
    model, tokenizer = peers.load(bert_folder)

    def states(line):
        return peers.states(model, tokenizer(line).input_ids)[1:-1, 2]

    flags = ("--corpus=corpus.txt", "--layer=2", "--contexts=3")
    assert ask("export", bert_folder, "a.npz", *flags)["vocab_size"] == 4
    table = jaxemb.load("a.npz")
    assert table.words == ["bank", "the", "river", "muddy"]
    uses = [
        states(lines[0])[2],
        states(lines[1])[1],
        *states(lines[3])[[0, 2]],
        states(lines[5])[5],
    ]
    np.testing.assert_allclose(table["bank"], np.mean(uses, axis=0), atol=1e-4)
    np.testing.assert_allclose(table["muddy"], states(lines[5])[:5].mean(axis=0), atol=1e-4)

    ask("export", bert_folder, "b.npz", *flags, "--contexts=1", "--max-vocab=1")
    np.testing.assert_allclose(jaxemb.load("b.npz").vectors, uses[:1], atol=1e-4)
    assert ask("export", bert_folder, "d.npz", "--layer=2", "--max-vocab=2")["vocab_size"] == 2
    ask("export", bert_folder, "c.npz", "--layer=2")
    alone = jaxemb.load("c.npz")
    assert {"river", "苹"} <= {*alone} and not {"[CLS]", "##a", ","} & {*alone}
    np.testing.assert_allclose(alone["river"], states("river")[0], atol=1e-4)


def test_gpt_and_elmo_are_distilled_too(gpt_folder, data, tmp_path):
    for number, source in enumerate((gpt_folder, data / "elmo")):
        model, out = jaxemb.load(source), tmp_path / f"{number}.txt"
        table = jaxemb.load(model.export(out, corpus=[["a", "bank"], "the bank " * 60], layer=-1))
        [words] = model.embed(["\n a bank"], pool="word")
        assert table.words == ["bank", "the", "a"]
        np.testing.assert_allclose(table["a"], words[0], atol=1e-4)


def test_options_that_would_do_nothing_are_refused(finished_run, bert_folder, tmp_path):
    for source, options, message in (
        (finished_run, {"corpus": ["a"]}, "This is a table"),
        (bert_folder, {"format": "hf", "layer": 1}, "distils nothing"),
        (bert_folder, {"tokens": True, "layer": 1}, "takes no other option"),
        (bert_folder, {"min_count": 2}, "Without --corpus"),
        (bert_folder, {"corpus": ["a b"], "min_count": 2}, "reaches --min-count 2"),
    ):
        with pytest.raises(JaxembError, match=message):
            jaxemb.load(source).export(tmp_path / "a.txt", **options)


@pytest.fixture
def encode(peers):
    library = pytest.importorskip("sentence_transformers")
    return lambda folder, texts: library.SentenceTransformer(str(folder), device="cpu").encode(
        texts
    )


def test_sentence_transformers_loads_a_transformer(
    bert_folder, gpt_folder, peers, encode, tmp_path
):
    for number, folder in enumerate((bert_folder, gpt_folder)):
        model = jaxemb.load(folder)
        out = model.export(tmp_path / str(number), "sentence-transformers")
        np.testing.assert_allclose(encode(out, peers.TEXTS), model.embed(peers.TEXTS), atol=1e-4)


def test_sentence_transformers_loads_a_table_with_its_phrases_and_chinese(encode, tmp_path):
    words = ["new", "york", "new_york", "苹果", "我", "喜欢", "don't", "3.14", "'s", "king", ","]
    phrases = (frozenset({("new", "york")}),)
    tokenizer = dataclasses.replace(get_tokenizer("words"), phrases=phrases)
    vectors = np.random.default_rng(0).normal(size=(len(words), 5)).astype(np.float32)
    write_vectors(VectorTable(words, vectors, tokenizer), tmp_path / "a.npz", "npz")
    model = jaxemb.load(tmp_path / "a.npz")
    texts = ["New  York, new", "我喜欢苹果", "Don’t 3.14 king's", "renew york king"]
    theirs = encode(model.export(tmp_path / "out", "sentence-transformers"), texts)
    np.testing.assert_allclose(theirs[:3], model.embed(texts[:3]), atol=1e-6)
    np.testing.assert_allclose(unit(theirs), unit(model.embed(texts)), atol=1e-6)


def test_spacy_takes_the_text_format(finished_run, tmp_path):
    spacy = pytest.importorskip("spacy")
    file = (model := jaxemb.load(finished_run)).export(tmp_path / "vectors.txt.gz")
    words = [sys.executable, "-m", "spacy", "init", "vectors", "en", file, tmp_path / "out"]
    subprocess.run(words, check=True, capture_output=True)
    np.testing.assert_array_equal(spacy.load(tmp_path / "out").vocab["cat1"].vector, model["cat1"])


def test_the_vectorizer_works_in_a_search_over_pipelines(finished_run):
    texts, model = topic_lines(60, seed=5), jaxemb.load(finished_run)
    pipeline = make_pipeline(jaxemb.Vectorizer("not there"), LogisticRegression())
    search = GridSearchCV(pipeline, {"vectorizer__source": [str(finished_run), model]}, cv=2)
    search.fit(np.array(texts), [text[:3] for text in texts])
    assert search.cv_results_["mean_test_score"].tolist() == [1, 1]
    assert search.predict(["tea1 tea2"]).tolist() == ["tea"]

    vectorizer = clone(jaxemb.Vectorizer(finished_run))
    columns = ColumnTransformer([("text", vectorizer, [1])])
    found = columns.fit_transform(np.array([[0, "cat1 sky2"]], object))
    np.testing.assert_array_equal(found, model.embed(["cat1 sky2"]))
    assert len(columns.get_feature_names_out()) == 32
    frame = clone(vectorizer).set_output(transform="pandas").fit_transform(["cat1"])
    assert frame.columns[-1] == "vector31"
    assert "_loaded" not in vars(copy.deepcopy(vectorizer.fit(texts)))
    with pytest.raises(JaxembError, match="one vector a text"):
        vectorizer.set_params(pool="word").transform(texts)
