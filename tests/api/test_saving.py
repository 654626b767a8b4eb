"""A notebook's habits: saving a model, unit vectors, and a matrix of similarities."""

import gc
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize

import jaxemb
from jaxemb import JaxembError, Model
from tests.helpers import snapshot, topic_lines
from tests.stored.make import HERE

TEXTS = ["cat1 cat2", "tea1", "sky1 car3 zzz", ""]
STORED = HERE / "format-1"


def check_same(model, folder):
    again = jaxemb.load(folder)
    assert again.words == model.words
    np.testing.assert_allclose(again.embed(TEXTS), model.embed(TEXTS), atol=1e-6)
    return again


def test_a_run_in_memory_outlives_its_variable(tmp_path):
    model = jaxemb.train("word2vec", topic_lines(), preset="tiny", devices=1)
    vectors, summary = model.vectors, model.summary
    model.save(tmp_path / "a")
    del model
    gc.collect()
    again = jaxemb.load(tmp_path / "a")
    assert (again.vectors == vectors).all() and again.summary == summary and again.flax()


def test_a_tuned_run_keeps_its_head(tmp_path):
    model = jaxemb.load(STORED / "tuned-word2vec")
    assert check_same(model, model.save(tmp_path)).predict(TEXTS) == model.predict(TEXTS)


def test_a_run_on_a_bucket_comes_whole(bucket, corpus_file, tmp_path):
    model = jaxemb.train("word2vec", corpus_file, out=bucket, preset="tiny", devices=1)
    assert check_same(model, model.save(tmp_path / "a")).flax()


@pytest.mark.parametrize("name", ["nnlm", "gpt", "elmo"])
def test_parameters_of_ones_own_are_kept(name, tmp_path):
    model = jaxemb.load(STORED / name)
    model = model.with_params(jax.tree.map(lambda x: x * 0.5, model.flax()[1]["params"]))
    assert check_same(model, model.save(tmp_path)).info()["model"] == name


def test_tables_and_published_models_are_kept(finished_run, bert_folder, tmp_path):
    run = jaxemb.load(finished_run)
    run.export(tmp_path / "static", "model2vec")
    made = Model.from_vectors(run.vocabulary, run.vectors[::-1])
    for n, model in enumerate([made, jaxemb.load(bert_folder), jaxemb.load(tmp_path / "static")]):
        check_same(model, model.save(tmp_path / str(n)))


def test_only_a_model_of_the_same_kind_is_replaced_and_only_when_asked(run_copy, tmp_path):
    model, before = jaxemb.load(STORED / "word2vec"), snapshot(run_copy)
    table, old = Model.from_vectors(["a"], [[1.0]]), jaxemb.load(run_copy)
    for saving, message in (
        (lambda: model.save(run_copy), "overwrite=True"),
        (lambda: model.save(tmp_path, overwrite=True), "other files"),
        (lambda: table.save(run_copy, overwrite=True), "other files"),
        (lambda: old.save(run_copy / "checkpoints" / "a"), "part of the run"),
    ):
        with pytest.raises(JaxembError, match=message):
            saving()
    assert old.save(run_copy) and snapshot(run_copy) == before
    shutil.copy(__file__, notes := run_copy / "notes.txt")
    again = check_same(model, model.save(run_copy, overwrite=True))
    np.testing.assert_equal(*(jax.device_get(one.flax()[1]) for one in (again, model)))
    assert notes.exists()
    with pytest.raises(JaxembError, match="trained anew"):
        old.save(tmp_path / "b")


def test_unit_vectors_and_the_matrix_are_scikit_learns(finished_run, cli, tmp_path):
    model = jaxemb.load(finished_run)
    vectors = model.embed(TEXTS)
    np.testing.assert_allclose(model.embed(TEXTS, normalize=True), normalize(vectors), atol=1e-6)
    (tmp_path / "a.txt").write_text("\n".join([*TEXTS, ""]))
    cli("embed", finished_run, "a.txt", "--out", "a.npz", "--normalize")
    np.testing.assert_allclose(np.load("a.npz")["embeddings"], normalize(vectors), atol=1e-6)
    expected = cosine_similarity(vectors, vectors[:2])
    for a, b in (
        (TEXTS, iter(TEXTS[:2])),
        (pd.Series([*TEXTS[:3], None]), vectors[:2]),
        ([np.nan, *TEXTS], TEXTS[:2]),
    ):
        np.testing.assert_allclose(model.similarity(a, b)[-4:], expected, atol=1e-6)
    np.testing.assert_allclose(model.similarity(TEXTS[1], TEXTS), expected[:, 1], atol=1e-6)
    assert model.similarity(*TEXTS[:2]) == pytest.approx(expected[0, 1], abs=1e-6)
    np.testing.assert_allclose(model.similarity(list(vectors), TEXTS[:2]), expected, atol=1e-6)
    assert model.similarity([], TEXTS).shape == (0, 4)
