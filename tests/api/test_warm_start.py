"""--init for the models that have one vector for each word. Pitfalls 24 and 25."""

import collections
import logging

import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.models.word2vec import data
from jaxemb.models.word2vec.objective import huffman_paths
from jaxemb.runs.checkpoints import restore_params
from jaxemb.runs.directory import Run
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.vectors.table import unit
from tests.helpers import topic_lines

# Kittens are new, and stand where the first cat stood. There is no tea.
NEW = [line.replace("cat0", "kitten") for line in topic_lines(600, seed=1) if "tea" not in line]
STILL = {"steps": 1, "learning_rate": 1e-9, "devices": 1}


def test_ids_stay_and_counts_merge_and_the_samplers_use_the_sums(
    finished_run, tmp_path, monkeypatch
):
    used, keep, noise = [], data.keep_probabilities, data.Noise.from_counts
    monkeypatch.setattr(data, "keep_probabilities", lambda c, t: used.append(c) or keep(c, t))
    monkeypatch.setattr(data.Noise, "from_counts", lambda c, e: used.append(c) or noise(c, e))
    old = jaxemb.load(finished_run)
    model = jaxemb.train("word2vec", NEW, out=tmp_path, init=finished_run, **STILL)
    assert model.words == [*old.words, "kitten"] and model.dim == 32
    new = collections.Counter(" ".join(NEW).split())
    merged = new + collections.Counter(" ".join(topic_lines()).split())
    for counts in (Vocabulary.load(tmp_path / "tokenizer").counts, *used):
        assert counts.tolist() == [merged[word] for word in model]
    assert len(used) >= 2
    share = pytest.approx(1 - new["kitten"] / new.total())
    overlap = {"old_words": 40, "old_words_seen": 29, "new_words": 1, "share_of_tokens": share}
    assert model.summary["init"] == overlap
    before, after = (restore_params(Run(run)) for run in (finished_run, tmp_path))
    for name in ("inputs", "outputs"):
        np.testing.assert_allclose(after[name][:40], before[name], atol=1e-6)


def test_token_lists_keep_the_tokenizer_and_a_full_vocabulary_is_reported(finished_run, caplog):
    lines = [["cat1", "dog", "cat2", "dog"]] * 9
    model = jaxemb.train("word2vec", lines, init=finished_run, max_vocab=9, sample=0, **STILL)
    assert "CAT1" in model and len(model) == 40 and model.summary["init"]["share_of_tokens"] == 0.5
    assert "leaves no room" in caplog.text


def test_a_new_huffman_tree_gets_new_nodes(finished_run, tmp_path):
    jaxemb.train(
        "word2vec", NEW, out=tmp_path, init=finished_run, hierarchical_softmax=True, **STILL
    )
    assert np.abs(restore_params(Run(tmp_path))["outputs"]).max() < 1e-6
    depths = np.abs(huffman_paths(np.array([1, 8, 2, 4, 1])).signs).sum(axis=1)
    assert depths.tolist() == [4, 1, 3, 2, 4]
    assert huffman_paths(np.array([0] * 64 + [9])).nodes.shape[1] <= 7


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("word2vec", {"devices": 2}),
        ("word2vec", {"devices": 1, "subwords": True}),
        ("glove", {"devices": 1}),
        ("nnlm", {"devices": 1, "hidden": 32, "batch_size": 64}),
    ],
)
def test_frozen_rows_keep_their_bits_while_new_words_learn(
    finished_run, tmp_path, caplog, name, settings
):
    caplog.set_level(logging.INFO, "jaxemb")
    old = jaxemb.load(finished_run)
    file = old.export(tmp_path / "vectors.txt")
    model = jaxemb.train(name, NEW, init=file, freeze=True, preset="tiny", **settings)
    assert model.vectors[:40].tobytes() == old.vectors.tobytes()
    assert {n.word[:3] for n in model.neighbors("kitten", 3)} == {"cat"}
    assert "29 of its 40 words are in the corpus" in caplog.text
    assert ("start afresh" if name == "nnlm" else "Only the words' vectors carry") in caplog.text


@pytest.mark.parametrize("name", ["glove", "nnlm"])
def test_a_run_of_the_same_model_hands_down_all_its_weights(name, tmp_path):
    runs = tmp_path / "old", tmp_path / "new"
    old = jaxemb.train(name, topic_lines(100), out=runs[0], preset="tiny", steps=20, devices=1)
    new = jaxemb.train(name, NEW, out=runs[1], init=runs[0], **STILL)
    assert new.words == [*old.words, "kitten"]
    np.testing.assert_allclose(new.vectors[:-1], old.vectors, atol=1e-5)
    if name == "nnlm":
        before, after = (restore_params(Run(run))["layer"]["kernel"] for run in runs)
        np.testing.assert_allclose(after, before, atol=1e-5)


@pytest.mark.slow
def test_it_resumes_exactly_without_its_source(finished_run, tmp_path, stop_after):
    file = jaxemb.load(finished_run).export(tmp_path / "vectors.bin")
    settings = {"init": file, "epochs": 2, "devices": 1, "checkpoint_every": 50}
    whole = jaxemb.train("word2vec", NEW, **settings)
    stop_after(50)
    with pytest.raises(KeyboardInterrupt):
        jaxemb.train("word2vec", NEW, out=tmp_path / "run", **settings)
    file.unlink()
    resumed = jaxemb.train("word2vec", NEW, out=tmp_path / "run", **settings)
    assert resumed.vectors.tobytes() == whole.vectors.tobytes()
    assert resumed.summary["init"] == whole.summary["init"]


def test_mistakes_are_named(finished_run, bert_folder):
    for settings, message in (
        ({"freeze": True}, "--freeze keeps the vectors of --init"),
        ({"init": finished_run, "dim": 7}, "with --dim 32"),
        ({"init": finished_run, "dim": 100}, "with --dim 32"),
        ({"init": finished_run, "min_ngram": 2}, "need --subwords"),
        ({"init": bert_folder}, "distils a table"),
    ):
        with pytest.raises(JaxembError, match=message):
            jaxemb.train("word2vec", NEW, **settings)


def test_a_preset_keeps_the_shape_that_a_vector_file_does_not_bring(finished_run):
    config = jaxemb.train("nnlm", NEW, init=finished_run, preset="paper", **STILL).info()["config"]
    assert (config["dim"], config["hidden"], config["tie"]) == (32, 100, False)


def cosines(old, new):
    return np.vecdot(unit(old.vectors), unit(new.vectors[: len(old)]))


@pytest.mark.parametrize("name", ["word2vec", "glove"])
def test_an_update_keeps_what_its_source_knew_and_learns_new_words(name, tmp_path):
    """The new text mixes two topics, which would pull them together."""
    old = jaxemb.train(name, topic_lines(), out=tmp_path, preset="tiny", devices=1)
    new = [line.replace("car1", "sky1").replace("sky2", "car2") for line in NEW]
    kept, full = (
        jaxemb.train(name, new, init=tmp_path, devices=1, init_rate=rate) for rate in (None, 1)
    )
    assert np.quantile(cosines(old, kept), 0.25) > 0.9 > np.quantile(cosines(old, full), 0.25)
    assert {n.word[:3] for n in kept.neighbors("kitten", 3)} == {"cat"}


def test_a_source_is_compared_by_its_content(finished_run, tmp_path):
    file = jaxemb.load(finished_run).export(tmp_path / "a.bin")
    settings = {"out": tmp_path / "run"} | STILL
    jaxemb.train("word2vec", NEW, init=file, **settings)
    assert jaxemb.train("word2vec", NEW, init=file.rename(tmp_path / "b.bin"), **settings).summary
    file.write_text("cat1 1 2\n")
    with pytest.raises(JaxembError, match="other content for --init"):
        jaxemb.train("word2vec", NEW, init=file, **settings)


def test_a_tokenizer_is_compared_by_its_content(tmp_path):
    (file := tmp_path / "vocab.txt").write_text("[UNK]\ncat\ncar\n##1\n##2\n")
    settings = {"out": tmp_path / "run", "tokenizer": file} | STILL
    jaxemb.train("word2vec", NEW, **settings)
    file.write_text("[UNK]\ncat\ncar\n##1\n##3\n")
    with pytest.raises(JaxembError, match="other content for --tokenizer"):
        jaxemb.train("word2vec", NEW, **settings)


@pytest.mark.slow
def test_gpt_parts_documents_as_its_source_did(gpt_folder):
    for settings, expected in (({}, "files"), ({"documents": "blank-lines"}, "blank-lines")):
        model = jaxemb.train("gpt", NEW[:20], init=gpt_folder, **STILL | settings)
        assert model.info()["config"]["documents"] == expected
