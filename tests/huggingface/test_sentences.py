import json

import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from tests.helpers import edit_json


@pytest.fixture(scope="module")
def library(peers):
    return pytest.importorskip("sentence_transformers")


def save(library, bert_folder, out, mode):
    from sentence_transformers.sentence_transformer import modules

    pooling = modules.Pooling(24, pooling_mode=mode)
    after = [modules.Dense(pooling.get_embedding_dimension(), 5), modules.Normalize()]
    body = modules.Transformer(str(bert_folder), max_seq_length=12)
    model = library.SentenceTransformer(modules=[body, pooling, *after], device="cpu")
    model.save(str(out), create_model_card=False)
    return model


@pytest.mark.parametrize(
    "mode", ["cls", ("max", "lasttoken", "mean"), ("mean_sqrt_len_tokens", "weightedmean")]
)
def test_a_model_keeps_its_pooling_and_limit(peers, library, bert_folder, tmp_path, mode, caplog):
    texts = [*peers.TEXTS, ""]
    expected = save(library, bert_folder, tmp_path / "in", mode).encode(texts)
    ours = jaxemb.load(tmp_path / "in")
    np.testing.assert_allclose(ours.embed(texts), expected, atol=1e-5)
    assert "Truncated 3 texts to the model's limit of 12" in caplog.text
    assert ours.embed(texts, pool="word")[0].shape == (9, 24)

    out = ours.export(tmp_path / "out", "hf")
    again = library.SentenceTransformer(str(out), device="cpu").encode(texts)
    np.testing.assert_allclose([again, jaxemb.load(out).embed(texts)], [expected] * 2, atol=1e-5)


def test_minilm_gives_the_vectors_that_it_gives_there(peers, library):
    texts = [*peers.TEXTS, "a long text " * 100]
    expected = library.SentenceTransformer(peers.MINILM, device="cpu").encode(texts)
    ours = jaxemb.load(f"hf:{peers.MINILM}")
    np.testing.assert_allclose(ours.embed(texts, pool="mean"), expected, atol=1e-5)


def test_an_unknown_module_is_refused_by_name(library, bert_folder, tmp_path):
    save(library, bert_folder, tmp_path, "mean")
    listed = json.loads((path := tmp_path / "modules.json").read_text())
    path.write_text(json.dumps([*listed, {"type": "their.LSTM", "path": "4"}]))
    with pytest.raises(JaxembError, match="LSTM"):
        jaxemb.load(tmp_path)


ABOUT, SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
PROMPT = {ABOUT: {"prompts": {"query": "the river: "}, "default_prompt_name": "query"}}
CHANGES = {
    "truncate_dim": {ABOUT: {"truncate_dim": 3}},
    "truncation_side": {"tokenizer_config.json": {"truncation_side": "left"}},
    "max_length": {SETTINGS: {"processing_kwargs": {"text": {"max_length": 6}}}},
    "no frame": {SETTINGS: {"processing_kwargs": {"text": {"add_special_tokens": False}}}},
    "prompt": PROMPT,
    "unpooled prompt": PROMPT | {"1_Pooling/config.json": {"include_prompt": False}},
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_folders_settings_are_followed_and_exported(peers, library, bert_folder, tmp_path, name):
    plain = save(library, bert_folder, tmp_path / "in", ("cls", "weightedmean")).encode(peers.TEXTS)
    for file, changes in CHANGES[name].items():
        edit_json(tmp_path / "in" / file, **changes)
    ours = jaxemb.load(tmp_path / "in")
    found = ours.embed(peers.TEXTS)
    assert found.shape != plain.shape or not np.allclose(found, plain, atol=1e-3)
    for folder in (tmp_path / "in", ours.export(tmp_path / "out", "sentence-transformers")):
        expected = library.SentenceTransformer(str(folder), device="cpu").encode(peers.TEXTS)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_further_pretraining_keeps_the_pooling_and_the_limit(peers, library, bert_folder, tmp_path):
    expected = save(library, bert_folder, tmp_path / "in", "max").encode(peers.TEXTS)
    still = {"steps": 1, "learning_rate": 1e-9, "devices": 1, "context": 16}
    jaxemb.train("bert", peers.TEXTS * 4, init=tmp_path / "in", out=tmp_path / "run", **still)
    out = (ours := jaxemb.load(tmp_path / "run")).export(tmp_path / "out", "sentence-transformers")
    theirs = library.SentenceTransformer(str(out), device="cpu").encode(peers.TEXTS)
    np.testing.assert_allclose([ours.embed(peers.TEXTS), theirs], [expected] * 2, atol=1e-5)
