"""Each model on each task, and then the same runs in transformers and on other files."""

import itertools

import numpy as np
import pytest

import jaxemb
from tests.finetuning import made_up

PREDICTED = dict.fromkeys(("classify", "entail"), "label score probabilities") | {
    "multilabel": "labels probabilities",
    "similarity": "score",
    "choice": "label score probabilities index choice",
    "tag": "words tags scores entities",
    "qa": "answer start end score",
}


def cases(*models):
    """CI leaves out entailment, which is classifying with the pairs of `similarity`."""
    return [
        pytest.param(model, task, marks=[pytest.mark.thorough] * (task == "entail"))
        for model, task in itertools.product(models, made_up.MAKERS)
    ]


# ELMo and a table share their encoder and heads, so ELMo takes one task of texts and one of tokens.
LEARNT = [*cases("gpt", "bert", "word2vec"), ("elmo", "classify"), ("elmo", "tag")]


@pytest.mark.parametrize(("model", "task"), LEARNT)
@pytest.mark.slow
def test_every_model_learns_every_task_and_keeps_it(tuned_run, model, task):
    tuned, dev = jaxemb.load(tuned_run(model, task)), made_up.arguments(task)["dev"]
    rows = tuned.evaluate(task_data=dev)
    scores = {row["metric"]: row["score"] for row in rows}
    assert [*scores.values()] == pytest.approx([row["score"] for row in tuned.summary["dev"]])
    assert rows[0]["cut"] == 0
    assert scores.get("pearson", scores.get("f1")) > 0.9
    if task == "similarity":
        errors = [said["score"] - row[2] for said, row in zip(tuned.predict(dev), dev, strict=True)]
        assert np.abs(errors).mean() < 0.5
    if model == "elmo":
        weights = tuned.info()["mix"]["weights"]
        assert sum(weights) == pytest.approx(1) and weights[0] != pytest.approx(weights[1])


def _softmax(logits):
    return logits.softmax(-1).numpy()


@pytest.mark.parametrize(("name", "task"), cases("bert", "gpt"))
@pytest.mark.slow
def test_a_tuned_model_predicts_alike_in_transformers_and_back_again(
    tuned_run, peers, tmp_path, name, task
):
    tuned, is_gpt = jaxemb.load(tuned_run(name, task)), name == "gpt"
    folder = tuned.export(tmp_path / "out", format="hf")
    heads = {"choice": "MultipleChoice", "tag": "TokenClassification", "qa": "QuestionAnswering"}
    heads["choice"] = "SequenceClassification" if is_gpt else heads["choice"]
    model, tokenizer = peers.load(
        folder, "AutoModelFor" + heads.get(task, "SequenceClassification")
    )
    # Topics that the task did not have, so that the model is unsure and small errors show.
    first, second = "sky7 cat0 tea0 car8", "car9 cat0 cat1 sky9"
    given = {
        "classify": first,
        "multilabel": first,
        "choice": {"context": first, "options": [second, first]},
        "tag": first.split(),
        "qa": {"question": first, "context": second},
    }.get(task, (first, second))
    (ours,) = tuned.predict([given])
    assert {*PREDICTED[task].split()} <= ours.keys()  # Programs rely on these.
    assert jaxemb.load(folder).predict([given])[0].keys() == ours.keys()
    for key, value in jaxemb.load(folder).predict([given])[0].items():
        assert key == "entities" or value == pytest.approx(ours[key], abs=1e-3 if is_gpt else 1e-5)

    np.testing.assert_allclose(jaxemb.load(folder).embed([first]), tuned.embed([first]), atol=1e-3)

    texts = dict.fromkeys(("classify", "multilabel"), ([first],))
    texts |= {"tag": [" " * is_gpt + first], "choice": [[first, first], [second, first]]}
    if is_gpt and task == "similarity":
        texts[task] = [[first, second], [second, first]]
    inputs = tokenizer(*texts.get(task, [first, second]), return_tensors="pt", padding=True)
    as_options = task == "choice" and not is_gpt
    out = model(**{key: x[None] if as_options else x for key, x in inputs.items()})
    if task == "similarity":
        assert ours["score"] == pytest.approx(out.logits.sum().item(), abs=1e-4)
    elif task == "multilabel":
        assert [*ours["probabilities"].values()] == pytest.approx(out.logits.sigmoid()[0], abs=1e-5)
    elif task == "qa":
        start, end = (inputs.char_to_token(0, at, 1) for at in (ours["start"], ours["end"] - 1))
        expected = _softmax(out.start_logits)[0, start] * _softmax(out.end_logits)[0, end]
        assert ours["score"] == pytest.approx(expected, abs=1e-5)
        assert is_gpt or ours["answer"] == "cat0 cat1"
    elif task == "tag":
        places = [inputs.char_to_token(0, 5 * word + 4 * is_gpt) for word in range(4)]
        tags = [model.config.label2id[tag] for tag in ours["tags"]]
        assert ours["scores"] == pytest.approx(_softmax(out.logits)[0, places, tags], abs=1e-5)
    else:
        names = "AB" if task == "choice" else model.config.id2label.values()
        expected = dict(zip(names, _softmax(out.logits.ravel()), strict=True))
        assert ours["probabilities"] == pytest.approx(expected, abs=1e-5)


def test_a_head_that_transformers_saved_predicts_as_it_does_there(peers, tmp_path):
    folder = peers.save_bert(tmp_path, "BertForTokenClassification")
    model, tokenizer = peers.load(folder, "AutoModelForTokenClassification")
    inputs = tokenizer(words := ["the", "muddy", "river", "苹果"], is_split_into_words=True)
    firsts = [inputs.word_ids().index(word) for word in range(4)]
    shares = _softmax(peers.run(model, [inputs.input_ids]).logits)[0, firsts]
    (ours,) = jaxemb.load(folder).predict([words])
    assert ours["tags"] == [f"LABEL_{n}" for n in shares.argmax(axis=1)]
    assert ours["scores"] == pytest.approx(shares.max(axis=1), abs=1e-5)


def test_labels_keep_their_meaning_in_whatever_order_a_file_has_them(tuned_run):
    tuned, dev = (
        jaxemb.load(tuned_run("word2vec", "classify")),
        made_up.arguments("classify")["dev"],
    )
    for backwards in (False, True):
        ordered = sorted(dev, key=lambda row: row[1], reverse=backwards)
        assert tuned.evaluate(task_data=ordered) == tuned.summary["dev"]
    only_tea = [row for row in dev if row[1] == "TEA"]
    assert tuned.evaluate(task_data=only_tea)[0]["score"] == 1


@pytest.mark.parametrize("model", ["gpt", "bert", "elmo", "word2vec"])
def test_every_word_gets_one_tag_however_odd_or_far_in(tuned_run, model):
    odd, long = ["7.7", "\u200b", "playing"], ["sky2", "cat0", "cat1"] * 200
    records = jaxemb.load(tuned_run(model, "tag")).predict([odd, long, [], ["tea0"]])
    assert [len(record["tags"]) for record in records] == [3, 600, 0, 1]
    assert np.mean(np.array(records[1]["tags"]) == ["O", "B-CAT", "I-CAT"] * 200) > 0.8
    assert records[3]["tags"] == ["B-TEA"]


def test_entities_in_raw_text_have_its_own_characters(tuned_run):
    (record,) = jaxemb.load(tuned_run("bert", "tag")).predict(["sky2 Cat0  cat1 tea0"])
    keys = ("type", "start_word", "end_word", "start", "end", "text")
    found = [tuple(map(one.get, keys)) for one in record["entities"]]
    assert found == [("CAT", 1, 3, 5, 15, "Cat0  cat1"), ("TEA", 3, 4, 16, 20, "tea0")]


def test_long_texts_are_cut_and_counted(tuned_run, caplog):
    rows = [("cat2 " * 600, "CAT"), ("tea2 tea3", "TEA")]
    accuracy, _ = jaxemb.load(tuned_run("bert", "classify")).evaluate(task_data=rows)
    assert (accuracy["score"], accuracy["cut"], accuracy["total"]) == (1, 1, 2)
    assert "1 of the 2 examples" in caplog.text


@pytest.mark.parametrize("model", ["gpt", "bert", "elmo", "word2vec"])
def test_an_answer_is_found_in_any_window_and_is_the_contexts_own_text(tuned_run, model):
    far = "sky2 sky3 " * 40 + "Cat0  cat1 tea2 tea3"
    contexts = [far, "where  is Café Müller 東京", " ", "\u200b"]
    questions = [{"question": "car2", "context": context} for context in contexts]
    records = jaxemb.load(tuned_run(model, "qa")).predict(questions)
    for context, record in zip(contexts, records, strict=True):
        assert record["answer"] == context[record["start"] : record["end"]]
    assert (records[0]["answer"], records[0]["start"]) == ("Cat0  cat1", 400)
    assert records[1]["answer"] and not records[2]["answer"]
