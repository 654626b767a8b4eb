"""A run of `finetune`: its folder, its devices and its command line."""

import dataclasses
import json
import shutil

import chex
import jax
import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError, models
from jaxemb.finetuning import packing
from jaxemb.finetuning.config import FinetuneConfig, resolve
from jaxemb.finetuning.files.examples import Wanted
from jaxemb.task import Task
from tests.finetuning import made_up
from tests.finetuning.made_up import read_examples
from tests.helpers import read_metrics, snapshot, topic_lines


def weights(model):
    trained = model._predictor._trained
    return trained.params | trained.head.params


def test_a_stopped_run_resumes_exactly(source, tuned_run, tmp_path, stop_after, caplog):
    arguments = made_up.arguments("classify", checkpoint_every=100)
    stop_after(100)
    with pytest.raises(KeyboardInterrupt):
        jaxemb.finetune(source("bert"), out=tmp_path, **arguments)
    assert jaxemb.load(tmp_path).summary is None and "has not finished" in caplog.text
    resumed = jaxemb.finetune(source("bert"), out=tmp_path, **arguments)
    chex.assert_trees_all_equal(
        weights(resumed), weights(jaxemb.load(tuned_run("bert", "classify")))
    )


def test_a_finished_run_is_kept_and_another_command_is_refused(source, tuned_run, tmp_path):
    out, arguments = tmp_path / "run", made_up.arguments("classify")
    before = snapshot(shutil.copytree(tuned_run("bert", "classify"), out))
    assert jaxemb.finetune(source("bert"), out=out, **arguments).summary["examples"] == 160
    for model, change, difference in (
        (source("bert"), {"learning_rate": 0.1}, "--learning-rate"),
        (source("bert"), {"dev": arguments["dev"][1:]}, "for --dev"),
        (source("word2vec"), {}, "for SOURCE"),
        (out, {"overwrite": True}, "the same run"),
        (jaxemb.load(out), {"overwrite": True}, "the same run"),
    ):
        with pytest.raises(JaxembError, match=difference):
            jaxemb.finetune(model, out=out, **arguments | change)
    with pytest.raises(JaxembError):
        jaxemb.train("word2vec", ["a b c"] * 9, out=out)
    assert snapshot(out) == before


def test_the_best_checkpoint_is_the_one_kept(source, tmp_path):
    """The dev labels are wrong, so that learning makes the score fall."""
    wrong = {"CAT": "CAR", "CAR": "TEA", "TEA": "CAT"}
    arguments = made_up.arguments("classify", valid_every=2, patience=8, linear_probe=False)
    arguments["dev"] = [(text, wrong[label]) for text, label in arguments["dev"]]
    summary = jaxemb.finetune(source("word2vec"), out=tmp_path, **arguments).summary
    scores = {record["step"]: record["accuracy"] for record in read_metrics(tmp_path, "valid")}
    assert scores[summary["best_step"]] == max(scores.values()) > scores[summary["steps"]]
    first_best = min(step for step, score in scores.items() if score == max(scores.values()))
    assert summary["steps"] == first_best + 16  # A tie moves the best step, and tries patience.
    again = jaxemb.load(tmp_path).evaluate(task_data=arguments["dev"])
    assert again == summary["dev"] and again[0]["score"] == max(scores.values())


@pytest.mark.slow
def test_four_devices_give_the_result_of_one_though_the_examples_do_not_divide(source):
    examples = made_up.examples("tag", 10, seed=0)
    arguments = made_up.arguments(
        "tag", train=examples, dev=examples, epochs=3, batch_size=8, dropout=0
    )
    one, four = (jaxemb.finetune(source("bert"), **arguments | {"devices": n}) for n in (1, 4))
    assert (four.summary["devices"], four.summary["dev"]) == (4, one.summary["dev"])
    assert four.summary["loss"] == pytest.approx(one.summary["loss"], rel=1e-4)
    for a, b in zip(one.predict(examples), four.predict(examples), strict=True):
        assert a["tags"] == b["tags"] and a["scores"] == pytest.approx(b["scores"], abs=1e-4)
    assert len(four.predict(examples)) == 10


@pytest.mark.parametrize(("model", "task"), [("bert", "qa"), ("gpt", "choice")])
@pytest.mark.slow
@pytest.mark.thorough
def test_training_in_buckets_gives_the_same_result(source, monkeypatch, model, task):
    arguments = made_up.arguments(task, epochs=1, dropout=0, devices=1, accumulate=2)
    plain = jaxemb.finetune(source(model), **arguments)
    monkeypatch.setattr(packing, "in_rows", packing.in_buckets)
    bucketed = jaxemb.finetune(source(model), **arguments)
    assert bucketed.summary["loss"] == pytest.approx(plain.summary["loss"], rel=1e-4)


def test_texts_of_other_lengths_compile_nothing_new(tuned_run, caplog):
    tagger = jaxemb.load(tuned_run("bert", "tag"))
    tagger.predict([["the"] * 3])
    with jax.log_compiles():
        tagger.predict([["the"] * 5, ["the"] * 2])
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("model", "task"), [("bert", "entail"), ("gpt", "tag"), ("word2vec", "tag")]
)
def test_a_frozen_model_stays_as_it_was_while_its_head_learns(source, tmp_path, model, task):
    arguments, original = made_up.arguments(task, freeze=True), jaxemb.load(source(model))
    summary = jaxemb.finetune(original, out=tmp_path, **arguments).summary
    tuned, losses = jaxemb.load(tmp_path), [r["loss"] for r in read_metrics(tmp_path, "epoch")]
    assert losses[-1] < losses[0] and tuned.evaluate(task_data=arguments["dev"]) == summary["dev"]
    if model == "word2vec":
        assert all((tuned[word] == original[word]).all() for word in original)
    else:
        before, after = original._weights.trained.params, weights(tuned)
        for name in before.keys() & after.keys() - {"pooler"}:
            own = after[name][: len(before[name])] if name == "tokens" else after[name]
            chex.assert_trees_all_equal(before[name], own)


def test_a_head_goes_on_learning_if_it_has_the_files_labels(tuned_run):
    arguments = made_up.arguments("classify", learning_rate=1e-9)
    arguments["train"] = [row for row in arguments["train"] if row[1] != "CAR"]
    tuned = jaxemb.finetune(tuned_run("bert", "classify"), **arguments | {"epochs": 1})
    assert tuned.info()["labels"] == ["CAR", "CAT", "TEA"] and tuned.summary["dev"][0]["score"] == 1


@pytest.mark.slow
def test_from_a_vector_file_on_the_command_line(cli, ask, tmp_path):
    (tmp_path / "v.txt").write_text("good 1 0\nbad 0 1\nfilm 1 1\n")
    (tmp_path / "t.tsv").write_text("a good film\t好\nbad film\t差\nsuperb\t好\n" * 8)
    (tmp_path / "new.txt").write_text("Superb!\nBad, bad film\n")
    files = ("--train", "t.tsv", "--dev", "t.tsv", "--out", "run")
    rows = ask("finetune", "v.txt", "--task", "classify", *files, "--devices", 1, "--epochs", 10)
    assert [(row["metric"], row["score"], row["total"]) for row in rows] == [
        ("accuracy", 1, 24),
        ("f1", 1, 24),
    ]
    (tmp_path / "v.txt").unlink()  # The run holds all that it needs.
    assert ask("evaluate", "run", "--task-data", "t.tsv") == rows
    records = ask("predict", "run", "new.txt")
    assert [record["label"] for record in records] == ["好", "差"]
    assert sum(records[0]["probabilities"].values()) == pytest.approx(1)
    assert cli("predict", "run", "new.txt")[1].splitlines()[1].endswith("差")
    tuned = jaxemb.load(tmp_path / "run")
    assert "superb" in tuned and not np.array_equal(tuned["good"], [1, 0])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task classify --train bad.tsv", "bad.tsv, line 3"),
        ("--train t.tsv", "Give --task"),
        ("--task similarity --train t.tsv", "needs a pair of texts"),
        ("--task classify --train t.tsv --lm-weight 1", "--lm-weight is for a GPT"),
        ("--task classify --train t.tsv --max-length 25", "has 24 positions"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(cli, source, tmp_path, flags, message):
    (tmp_path / "t.tsv").write_text("cat1 cat2\tyes\ntea1 tea2\tno\n")
    (tmp_path / "bad.tsv").write_text("cat1 cat2\tyes\ntea1 tea2\tno\nsky1\n")
    words = ("finetune", source("bert"), *flags.split(), "--dev", "t.tsv", "--out", "run")
    status, _, err = cli(*words)
    assert status == 2 and message in err and not (tmp_path / "run").exists()


def test_a_model_without_a_head_cannot_predict(source):
    with pytest.raises(JaxembError, match="no such head"):
        jaxemb.load(source("word2vec")).predict(["cat1"])


@pytest.mark.parametrize(
    ("settings", "learning_rate"),
    [({"dim": 128}, 3e-4), ({"dim": 768}, 2e-5)],
    ids=["tiny", "base"],
)
def test_the_defaults_suit_the_model_and_the_file(source, settings, learning_rate):
    trained = jaxemb.load(source("bert"))._weights.trained
    trained = trained._replace(config=dataclasses.replace(trained.config, **settings))
    backbone = models.spec_of("bert").backbone(trained, Task("classify"), FinetuneConfig())
    config = FinetuneConfig(task="classify", dtype="float32", max_length=24)
    small, large = (resolve(config, backbone.recipe, n, 872, 1) for n in (500, 67_349))
    assert (small.epochs, small.batch_size, small.valid_every, large.batch_size) == (19, 16, 64, 32)
    assert small.learning_rate == pytest.approx(learning_rate, rel=0.05)
    is_narrow = trained.config.dim < 768
    assert (large.epochs, large.valid_every) == ((1, 211) if is_narrow else (2, 421))
    assert resolve(config, backbone.recipe, 67_349, 10_000, 1).valid_every == 2105


@pytest.mark.parametrize("freeze", [False, True])
def test_a_table_is_tuned_with_its_phrases_and_n_grams(tmp_path, freeze):
    lines = [f"{line} New York" for line in topic_lines(100)]
    settings = {"preset": "tiny", "steps": 30, "devices": 1, "subwords": True, "phrases": True}
    table = jaxemb.train("word2vec", lines, **settings)
    arguments = made_up.arguments("classify", epochs=None, freeze=freeze) | made_up.STILL
    arguments["train"].append(("cat77 in new york", "CAT"))
    jaxemb.finetune(table, out=tmp_path, **arguments)
    tuned, texts = jaxemb.load(tmp_path), ["cat77 New York", "tea99 sky1"]
    model = tuned._predictor._task_model()
    examples = read_examples(texts, Wanted("classify", labelled=False))
    inputs = model.freeze(model.encode(examples)).inputs
    expected = table[["cat77", "new_york", "tea99", "sky1"]]
    np.testing.assert_allclose(inputs.vectors[inputs.tokens], expected, atol=1e-6)
    np.testing.assert_allclose(tuned.embed(texts), table.embed(texts), atol=1e-6)


def test_an_export_has_the_dropout_that_it_was_trained_with(source, tmp_path):
    settings = json.loads(
        (jaxemb.load(source("bert")).export(tmp_path, "hf") / "config.json").read_text()
    )
    assert settings["hidden_dropout_prob"] == settings["attention_probs_dropout_prob"] == 0


def test_a_new_term_gets_a_vector_although_its_hyphen_is_known():
    vocabulary = jaxemb.data.prepare(["the well - known level"], min_count=1).vocabulary
    table = jaxemb.Model.from_vectors(vocabulary, np.eye(len(vocabulary)))
    rows = [(f"the {term} level", term) for term in ("TNF-α", "IFN-γ")] * 5
    tuned = jaxemb.finetune(table, task="classify", train=rows, dev=rows, **made_up.STILL)
    assert tuned.words[len(table) :] == ["tnf-α", "ifn-γ"]
