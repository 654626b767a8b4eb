"""Whether training helped, by --valid, and a model in memory as `init`."""

import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from tests.helpers import read_metrics, topic_lines

VALID = topic_lines(40, seed=5)
TINY = {"preset": "tiny", "devices": 1}


def test_a_table_is_scored_as_evaluate_does_and_trains_to_the_same_vectors(
    corpus_file, finished_run, tmp_path, stop_after
):
    settings = TINY | {"out": tmp_path, "checkpoint_every": 200}
    stop_after(200)
    with pytest.raises(KeyboardInterrupt):
        jaxemb.train("word2vec", corpus_file, valid=VALID, **settings)
    with pytest.raises(JaxembError, match="other held-out text"):
        jaxemb.train("word2vec", corpus_file, valid=VALID[1:], **settings)
    model = jaxemb.train("word2vec", corpus_file, valid=VALID, **settings)
    np.testing.assert_array_equal(model.vectors, jaxemb.load(finished_run).vectors)
    score, lines = model.evaluate(valid=VALID)[0]["score"], read_metrics(tmp_path, "valid")
    assert model.summary["valid_mrr"] == lines[-1]["mrr"] == score
    assert [line["epoch"] for line in lines] == [2, 4, 5] and "before" not in model.summary


def paired(shift):
    """Each line's second half has the words of the topic that is `shift` further on."""
    return [f"a{n} b{n} a{n} b{n} " + f"c{(n + shift) % 12} " * 4 for n in range(12)]


@pytest.mark.parametrize("helps", [True, False])
def test_a_run_from_a_model_in_memory_is_never_worse_than_its_start(helps, tmp_path, caplog):
    words = [f"{letter}{n}" for letter in "abc" for n in range(12)]
    vectors = np.tile(np.eye(12), (3, 1)) / 10
    vectors = np.random.default_rng(0).permutation(vectors) if helps else vectors
    start, valid = jaxemb.Model.from_vectors(words, vectors), paired(0)
    settings = {"out": tmp_path, "valid": valid, "steps": 100, "devices": 1, "init_rate": 1}
    corpus = paired(0 if helps else 1) * 50
    model = jaxemb.train("word2vec", corpus, init=start, **settings)
    before, after = (one.evaluate(valid=valid)[0]["score"] for one in (start, model))
    assert (model.summary["before"], model.summary["after"]) == ({"mrr": before}, {"mrr": after})
    assert read_metrics(tmp_path, "valid")[0]["step"] == 0
    assert ("weights that it started with" in caplog.text) != helps
    if helps:
        assert after > before + 0.3 and model.summary["best_step"] == 100
    else:
        assert read_metrics(tmp_path, "valid")[-1]["mrr"] < before
        assert model.summary["best_step"] == 0
        np.testing.assert_allclose(model.vectors, start.vectors)

    start.export(same := tmp_path / "start.npz")
    assert jaxemb.train("word2vec", corpus, init=same, **settings).summary == model.summary
    with pytest.raises(JaxembError, match="other content for --init"):
        jaxemb.train(
            "word2vec", corpus, init=jaxemb.Model.from_vectors(words, -vectors), **settings
        )
    with pytest.raises(JaxembError, match="the same run"):
        jaxemb.train("word2vec", corpus, init=model, overwrite=True, **settings)


def test_a_language_model_says_what_is_new_and_ends_with_before_and_after(
    finished_run, corpus_file, cli, tmp_path
):
    (tmp_path / "valid.txt").write_text("\n".join(VALID))
    words = ("train", "nnlm", corpus_file, "--valid=valid.txt", "--steps=20", "--devices=1")
    status, out, err = cli(*words, "--init", finished_run, "--out=first")
    first = jaxemb.load("first").summary
    assert not status and "start afresh" in err and "started from random weights" in out
    assert "{:.4f} -> {:.4f}".format(first["before"]["loss"], first["valid_loss"]) in out

    status, out, err = cli(*words, "--init=first", "--out=second", "--learning-rate=5")
    second = jaxemb.load("second")
    assert not status and "afresh" not in err and "Training did not help" in out
    assert second.summary["before"] == second.summary["after"] == pytest.approx(first["after"])
    perplexity = second.evaluate(perplexity="valid.txt")[0]["score"]
    assert perplexity == pytest.approx(first["valid_perplexity"])
