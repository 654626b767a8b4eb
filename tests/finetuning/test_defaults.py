"""What a classifier starts from, how rare labels count, and what predictions keep to."""

import itertools
import json
import re
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.utils.class_weight import compute_class_weight

import jaxemb
from jaxemb.finetuning import probe
from jaxemb.finetuning.files.examples import Wanted
from jaxemb.finetuning.files.reading import read_examples
from jaxemb.finetuning.files.summary import class_weights, task_of
from jaxemb.finetuning.metrics import mean_of, micro_f1
from jaxemb.finetuning.tasks.tags import likeliest_valid
from jaxemb.finetuning.tasks.texts import LABELS
from jaxemb.task import Task, scheme_of
from tests.finetuning import made_up
from tests.helpers import read_metrics, saved_table, topic_lines

STILL = {"steps": 1, "learning_rate": 1e-9, "devices": 1, "encoder_dim": 4}


@pytest.mark.parametrize("several", [False, True])
def test_the_probe_is_scikit_learns_logistic_regression(several):
    rng, weights = np.random.default_rng(0), (1.0, 3.0, 0.5)
    inputs = rng.normal(0, probe.SPREAD, (90, 16)).astype(np.float32)
    noisy = inputs[:, :3] + rng.normal(0, 0.2, (90, 3))
    targets = noisy > 0 if several else noisy.argmax(axis=1)
    task = Task("classify", labels=(*"abc",), class_weights=weights)
    _, (matrix, bias), *_ = probe.regressions(task, inputs, targets)

    def peer(truth, emphasis):
        model = LogisticRegression(C=3, class_weight=dict(enumerate(emphasis)), tol=1e-8)
        return model.fit(inputs, truth).predict_proba(inputs)

    if several:
        expected = np.transpose([peer(targets[:, n], (1, weights[n]))[:, 1] for n in range(3)])
        found = expit(inputs @ matrix.T + bias)
    else:
        expected, found = peer(targets, weights), softmax(inputs @ matrix.T + bias, axis=1)
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("model", ["word2vec", "elmo", "gpt", "bert"])
def test_a_classifier_starts_as_good_as_a_linear_model_on_its_vectors(source, model, tmp_path):
    lesson, frozen = made_up.lesson("classify", epochs=None) | STILL, jaxemb.load(source(model))
    (texts, labels), (dev, truth) = (zip(*lesson[side], strict=True) for side in ("train", "dev"))
    peer = LogisticRegression().fit(frozen.embed(texts), labels).score(frozen.embed(dev), truth)
    jaxemb.finetune(frozen, out=tmp_path, **lesson | {"steps": 3})
    first = read_metrics(tmp_path, "valid")[0]
    assert first["step"] == 1 and first["accuracy"] >= max(peer, 0.9)


def test_a_rare_class_counts_by_macro_f1_and_may_be_weighed():
    rows = [("a", "common")] * 19 + [("b", "rare")]
    uneven, even = (read_examples(some, Wanted("classify")) for some in (rows, rows[-2:]))
    task = task_of("classify", uneven)
    assert (LABELS.goal(task), LABELS.goal(task_of("classify", even))) == ("f1", "accuracy")
    weights = class_weights(task, uneven)
    peer = compute_class_weight("balanced", classes=np.array(task.labels), y=[y for _, y in rows])
    assert weights == pytest.approx(peer)
    weighed = Task("classify", labels=task.labels, class_weights=weights)
    total, _ = LABELS.loss(weighed, jnp.zeros((2, 1, 2)), jnp.ones((2, 1), int), jnp.arange(2))
    assert total == pytest.approx(sum(peer) * np.log(2))


def test_the_scores_of_sets_of_labels_are_scikit_learns():
    marks = np.random.default_rng(0).random((2, 40, 4)) < 0.3
    micro, sections = micro_f1(*([{*np.array([*"abcd"])[row]} for row in side] for side in marks))
    assert [micro, mean_of(sections)] == pytest.approx(
        [f1_score(*marks, average=average) for average in ("micro", "macro")]
    )


SCHEMES = {
    "IOB2": ("O B-a I-a B-b I-b", r"(O |B-a (I-a )*|B-b (I-b )*)*"),
    "IOB1": ("O I-a B-a I-b", r"(O |I-a (.-a )*|I-b )*"),
    "BIOES": ("O B-a M-a E-a S-a S-b", r"(O |B-a (M-a )*E-a |S-. )*"),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_tags_are_the_best_sequence_that_the_training_files_scheme_allows(scheme):
    tags, pattern = SCHEMES[scheme][0].split(), SCHEMES[scheme][1]
    every = itertools.product(range(len(tags)), repeat=4)
    valid = [path for path in every if re.fullmatch(pattern, "".join(f"{tags[n]} " for n in path))]
    assert scheme_of([tags[n] for n in path] for path in valid) == scheme
    task = Task("tag", labels=tags, scheme=scheme)
    for logits in np.random.default_rng(0).normal(size=(20, 4, len(tags))):
        best = max(valid, key=lambda path: logits[range(4), path].sum())
        assert likeliest_valid(task, logits) == list(best)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_table_is_tuned_with_its_phrases_and_n_grams(tmp_path, freeze):
    lines = [f"{line} New York" for line in topic_lines(100)]
    settings = {"preset": "tiny", "steps": 30, "devices": 1, "subwords": True, "phrases": True}
    table = jaxemb.train("word2vec", lines, **settings)
    lesson = made_up.lesson("classify", epochs=None, freeze=freeze) | STILL
    lesson["train"].append(("cat77 in new york", "CAT"))
    jaxemb.finetune(table, out=tmp_path, **lesson)
    tuned, texts = jaxemb.load(tmp_path), ["cat77 New York", "tea99 sky1"]
    model = tuned._predictor._task_model()
    examples = read_examples(texts, Wanted("classify", labelled=False))
    inputs = model.freeze(model.encode(examples)).inputs
    expected = table[["cat77", "new_york", "tea99", "sky1"]]
    np.testing.assert_allclose(inputs.vectors[inputs.tokens], expected, atol=1e-6)
    np.testing.assert_allclose(tuned.embed(texts), table.embed(texts), atol=1e-6)


def test_predict_gives_a_record_for_each_line(taught, cli, tmp_path):
    run = taught("word2vec", "classify")
    for name, text in (
        ("a.txt", "cat2\n\ntea2"),
        ("a.csv", "Hi\n\nid,text\n1,cat2\n,\n3,tea2\n\n"),
    ):
        (tmp_path / name).write_text(text)
        labels = [record["label"] for record in json.loads(cli("predict", run, name, "--json")[1])]
        assert labels == ["CAT", None, "TEA"]
        assert [line[-3:] for line in cli("predict", run, name)[1].splitlines()] == [
            "CAT",
            "",
            "TEA",
        ]


def test_a_frame_is_task_data(taught):
    dev, tuned = made_up.lesson("classify")["dev"], jaxemb.load(taught("word2vec", "classify"))
    frame = pd.DataFrame(dev, columns=["text", "label"])
    assert tuned.evaluate(task_data=frame) == tuned.summary["dev"]
    [[row]] = jaxemb.compare([tuned], task_data=frame).values()
    assert row["score"] > 0.9


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_one_long_line_holds_no_vector_for_each_word(tmp_path):
    model = jaxemb.load(saved_table(tmp_path / "v.npz", ["cat1"], np.ones((1, 256))))
    words = 500_000
    assert peak_bytes(lambda: model.embed(["cat1 " * words])) < 0.4 * words * 4 * model.dim


def test_encoded_examples_are_kept_as_arrays(taught):
    model = jaxemb.load(taught("bert", "classify"))._predictor._task_model()
    rows = [(line[:45], "CAT") for line in topic_lines(30_000)]
    examples = read_examples(rows, Wanted("classify"))
    assert peak_bytes(lambda: model.encode(examples, training=True)) < 12 * 45 * len(rows)


def test_an_export_has_the_dropout_that_it_was_trained_with(source, tmp_path):
    settings = json.loads(
        (jaxemb.load(source("bert")).export(tmp_path, "hf") / "config.json").read_text()
    )
    assert settings["hidden_dropout_prob"] == settings["attention_probs_dropout_prob"] == 0
