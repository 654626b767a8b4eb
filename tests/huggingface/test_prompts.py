import shutil

import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.io import hub
from tests.helpers import edit_json

ABOUT, TEXTS = "config_sentence_transformers.json", ["the river bank", "hello"]
E5 = {"query": "query: ", "document": "passage: ", "passage": "passage: "}


@pytest.fixture
def library(peers):
    return pytest.importorskip("sentence_transformers")


@pytest.fixture
def folder(bert_folder, tmp_path):
    return jaxemb.load(bert_folder).export(tmp_path / "model", "sentence-transformers")


def test_each_prompt_gives_what_it_gives_there(library, folder, tmp_path):
    prompts = {"query": "q? ", "document": "", "passage": "the ", "topic": "bank "}
    (folder / ABOUT).write_text("{}")
    edit_json(folder / ABOUT, prompts=prompts, default_prompt_name="topic")
    ours, theirs = jaxemb.load(folder), library.SentenceTransformer(str(folder), device="cpu")
    for name, there in {
        "query": "query",
        "document": "passage",
        "topic": "topic",
        None: None,
    }.items():
        expected = theirs.encode(TEXTS, prompt_name=there)
        np.testing.assert_allclose(ours.embed(TEXTS, prompt=name), expected, atol=1e-5)

    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    ours.embed_file(tmp_path / "texts.txt", tmp_path / "out.npz", prompt="query")
    np.testing.assert_allclose(
        np.load(tmp_path / "out.npz")["embeddings"], theirs.encode_query(TEXTS), atol=1e-5
    )
    with pytest.raises(JaxembError, match=r"no prompt named 'query: '.*'topic'"):
        ours.embed(TEXTS, prompt="query: ")
    with pytest.raises(JaxembError, match="own pooling"):
        ours.embed(TEXTS, prompt="query", pool="word")


def test_a_model_without_prompts_accepts_the_two_roles_alone(bert_folder, folder):
    table = jaxemb.Model.from_vectors(["river", "hello", "query"], np.eye(3))
    for model in (table, jaxemb.load(bert_folder), jaxemb.load(folder)):
        for name in ("query", "document"):
            np.testing.assert_array_equal(model.embed(TEXTS, prompt=name), model.embed(TEXTS))
        with pytest.raises(JaxembError, match="no prompt named 'topic'"):
            model.embed(TEXTS, prompt="topic")


def test_e5_gets_its_prompts_by_its_name_and_exports_them(library, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "fetch", lambda name, patterns: folder)
    ours, plain = jaxemb.load("hf:intfloat/e5-small-v2@main"), jaxemb.load(folder)
    np.testing.assert_array_equal(ours.embed(TEXTS), plain.embed(TEXTS))
    expected = plain.embed([f"passage: {text}" for text in TEXTS])
    np.testing.assert_allclose(ours.embed(TEXTS, prompt="document"), expected, atol=1e-6)
    theirs = library.SentenceTransformer(str(ours.export(tmp_path / "out", "hf")), device="cpu")
    np.testing.assert_allclose(theirs.encode_document(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("place", "card", "is_known"),
    [
        ("models--intfloat--e5-base/snapshots/0a", "", True),
        ("copy", 'model-index:\n- name: e5-small-v2\nUse "query: " and "passage: ".', True),
        ("e5-small-v2", "", False),
        ("e5-tuned", 'model-index:\n- name: e5-tuned\nUse "query: " and "passage: ".', False),
        ("models--intfloat--multilingual-e5-large-instruct/snapshots/0a", "", False),
    ],
)
def test_a_like_name_gives_a_warning_and_no_guess(folder, tmp_path, caplog, place, card, is_known):
    (shutil.copytree(folder, tmp_path / place) / "README.md").write_text(card)
    assert jaxemb.load(tmp_path / place).info().get("prompts") == (E5 if is_known else None)
    assert ("named like E5" in caplog.text) != is_known
