import json
import math
import shutil

import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.cli.main import main
from jaxemb.runs.checkpoints import restore_params
from jaxemb.runs.directory import Run
from tests import oracles
from tests.helpers import read_metrics, snapshot, topic_lines

RHYME = ["one two three four five", "red green blue", "one more time"] * 40 + ["one two odd"]


def train(corpus, out=None, **settings):
    defaults = {"preset": "tiny", "devices": 1, "dim": 8, "hidden": 16, "learning_rate": 0.02}
    return jaxemb.train("nnlm", corpus, out=out, **defaults | settings)


@pytest.fixture(scope="module")
def rhyme(tmp_path_factory):
    out = tmp_path_factory.mktemp("nnlm")
    train(RHYME, out, min_count=2, steps=300, valid=RHYME[:3], dropout=0, patience=0)
    return out


@pytest.mark.slow
def test_perplexity_scores_each_token_and_line_end_once(rhyme, tmp_path, caplog):
    """Eleven tokens, in a batch of thousands on four devices."""
    (tmp_path / "a.txt").write_text("One two zebra four five\n\n")
    (tmp_path / "b.jsonl").write_text('{"text": "red <unk>"}\n{"text": ""}')
    model = jaxemb.load(rhyme)
    [row] = model.evaluate(perplexity=tmp_path)

    params, losses = restore_params(Run(rhyme), model.summary["best_step"]), []
    for line in ("one two <unk> four five", "", "red <unk>", ""):
        ids = [model.words.index(word) for word in ["</s>"] * 3 + line.split() + ["</s>"]]
        for end in range(3, len(ids)):
            logits = oracles.nnlm_logits(params, ids[end - 3 : end])
            losses.append(oracles.cross_entropy(logits, ids[end]))
    assert row["score"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    assert (row["covered"], row["total"]) == (10, 11) and "1 of the 11 tokens" in caplog.text


def test_continues_what_it_learnt(rhyme):
    model = jaxemb.load(rhyme)
    assert model.generate("One two") == model.generate("one two", beams=3) == "three four five"
    assert model.generate("red\n", max_tokens=1) == "green"
    assert {model.generate("one", seed=seed, top_p=0.9) for seed in range(12)} == {
        "two three four five",
        "more time",
    }
    with pytest.raises(JaxembError, match="Did you mean max_tokens"):
        model.generate("one", max_token=3)


def test_markers_that_the_corpus_has_get_one_row_each(tmp_path):
    model = train(["a <unk> b </s> rare", "a b <unk>", "", "</s>"], tmp_path, min_count=2, steps=2)
    stored = json.loads((tmp_path / "tokenizer/vocabulary.json").read_text())
    counts = dict(zip(model.words, stored["counts"], strict=True))
    assert counts == {"a": 2, "b": 2, "<unk>": 3, "</s>": 6} and len(model) == 4


def test_the_best_checkpoint_is_the_one_used(tmp_path):
    text, held_out = topic_lines(15), topic_lines(30, seed=1)
    settings = {"valid": held_out, "epochs": 60, "batch_size": 32, "patience": 3, "dropout": 0}
    model = train(text, tmp_path, **settings)
    scored = [(record["loss"], record["step"]) for record in read_metrics(tmp_path, "valid")]
    assert min(scored) == scored[-4] == (model.summary["valid_loss"], model.summary["best_step"])
    assert model.summary["steps"] == scored[-1][1] and len(scored) < 60
    [row] = jaxemb.load(tmp_path).evaluate(perplexity=held_out)
    assert row["score"] == pytest.approx(math.exp(scored[-4][0]), rel=1e-5)
    best = restore_params(Run(tmp_path), scored[-4][1])["words"]
    np.testing.assert_array_equal(model.vectors, best)
    assert not np.array_equal(best, restore_params(Run(tmp_path), scored[-1][1])["words"])


@pytest.mark.slow
def test_the_best_checkpoint_outlives_divergence_and_a_stop(tmp_path, stop_after):
    settings = {"steps": 60, "learning_rate": 30, "warmup": 0.99, "valid_every": 1, "patience": 0}
    stop_after(50)
    with pytest.raises(KeyboardInterrupt):
        train(RHYME, tmp_path, valid=RHYME[:3], checkpoint_every=50, **settings)
    [halfway] = jaxemb.load(tmp_path).evaluate(perplexity=RHYME[:3])
    summary = train(RHYME, tmp_path, valid=RHYME[:3], **settings).summary
    assert summary["loss"] > 10 and summary["best_step"] < 50
    assert halfway["score"] == pytest.approx(summary["valid_perplexity"], rel=1e-4)


def test_held_out_files_are_never_trained_on(tmp_path, caplog):
    (text := tmp_path / "text").mkdir()
    for name in ("train", "valid1", "valid2"):
        (text / name).write_text(f"{name} words here and there\n" + "strange " * 9 * ("2" in name))
    words = ["train", "nnlm", text, "--valid", *text.glob("valid*"), "--out", tmp_path / "run"]
    assert main([*map(str, words), "--preset=tiny", "--steps=1", "--devices=1"]) == 0
    assert "valid1" not in (model := jaxemb.load(tmp_path / "run")) and "valid2" not in model
    train([text / "train"], valid=text / "valid2", steps=1)
    assert "71% of the tokens" in caplog.text


@pytest.mark.slow
def test_accumulation_changes_nothing_and_bfloat16_little():
    settings = {"steps": 20, "batch_size": 50, "negative": 10, "direct": True}
    plain = train(topic_lines(100), **settings)
    in_parts = train(topic_lines(100), accumulate=3, devices=2, **settings)
    rough = train(topic_lines(100), dtype="bfloat16", **settings)
    np.testing.assert_allclose(in_parts.vectors, plain.vectors, atol=1e-4)
    assert rough.summary["loss"] != plain.summary["loss"]
    assert rough.summary["loss"] == pytest.approx(plain.summary["loss"], rel=0.01)


@pytest.mark.parametrize(
    ("corpus", "settings", "message"),
    [
        (["a b c"], {"overwrite": True}, "shorter than the context: it has 3 tokens"),
        (["<unk>"] * 9, {"overwrite": True}, "only <unk> and </s>"),
        (RHYME, {"valid": [""], "overwrite": True}, "no words"),
        (RHYME, {"valid": RHYME[:2]}, "other held-out text"),
        (RHYME, {"valid": None}, "--valid was .* and is now not given"),
    ],
)
def test_a_refusal_names_its_cause_and_loses_nothing(rhyme, tmp_path, corpus, settings, message):
    before = snapshot(run := shutil.copytree(rhyme, tmp_path / "run"))
    same = {"steps": 300, "dropout": 0, "patience": 0, "min_count": 2 if corpus == RHYME else 1}
    with pytest.raises(JaxembError, match=message):
        train(corpus, run, **same | settings)
    assert snapshot(run) == before


def test_overwrite_with_other_held_out_text_starts_a_stopped_run_again(
    corpus_file, tmp_path, stop_after
):
    stop_after(5)
    with pytest.raises(KeyboardInterrupt):
        train(corpus_file, tmp_path, steps=10, checkpoint_every=5)
    model = train(corpus_file, tmp_path, steps=10, valid=corpus_file, overwrite=True)
    assert model.summary["best_step"] == 10 and Run(tmp_path).saved_steps() == [10]


def test_a_model_whose_run_was_replaced_says_so(rhyme, tmp_path):
    old = jaxemb.load(run := shutil.copytree(rhyme, tmp_path / "run"))
    train(topic_lines(10), run, steps=1, overwrite=True)
    with pytest.raises(JaxembError, match="Load it again"):
        old.generate("one")


def test_another_runs_vocabulary_is_refused(rhyme, finished_run, tmp_path):
    run = shutil.copytree(rhyme, tmp_path / "run")
    shutil.copytree(finished_run / "tokenizer", run / "tokenizer", dirs_exist_ok=True)
    with pytest.raises(JaxembError, match="vocabulary does not fit"):
        jaxemb.load(run).generate("one")


def test_a_huge_rate_ends_in_an_error(tmp_path):
    with pytest.raises(JaxembError, match="diverged"):
        train(RHYME, tmp_path, learning_rate=1e4, steps=30)
    assert not Run(tmp_path).result()


@pytest.mark.slow
@pytest.mark.thorough
def test_penn_treebank_is_scored_as_published(data, optimised):
    folder = data / "corpora/ptb"
    model = train(folder / "ptb.train.txt.gz", tokenizer="whitespace", steps=300, dim=16)
    [row] = model.evaluate(perplexity=folder / "ptb.test.txt.gz")
    assert (len(model), row["covered"], row["total"]) == (10_000, 82_430, 82_430)
    assert row["score"] < 500  # The unigram model, from which training starts, has about 640.
    [row] = model.evaluate(perplexity=data / "corpora/wikitext-2/test.txt.gz")
    assert row["total"] == 241_211 + 4_358
