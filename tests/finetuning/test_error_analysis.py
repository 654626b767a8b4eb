import numpy as np
import pytest
from seqeval.metrics import classification_report
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

import jaxemb
from jaxemb.evaluation.report.mistakes_page import write_page
from jaxemb.finetuning.error_analysis import analyse
from jaxemb.finetuning.files.examples import Example, Examples
from jaxemb.task import Task
from tests.evaluation.test_report import TRAPS
from tests.finetuning import made_up
from tests.helpers import browser_page


def analysed(task, truth, records, text="text {}".format):
    words = (("w",) * len(x) if task.name == "tag" else (text(n),) for n, x in enumerate(truth))
    items = [Example(*pair, place="line 1") for pair in zip(words, truth, strict=True)]
    return analyse(task, Examples("file", items), records)


def check_labels(found, names, expected):
    rows = {row["label"]: row for row in found["labels"]}
    for key, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        np.testing.assert_allclose([rows[name][key] or 0 for name in names], values)
    assert [row["f1"] for row in found["labels"]] == sorted(row["f1"] for row in found["labels"])


def confusions(found):
    return {(one["truth"], one["predicted"]): one["count"] for one in found["confusions"]}


def off_diagonal(truth, said, names):
    counts = np.ndenumerate(confusion_matrix(truth, said, labels=names))
    return {(names[a], names[b]): count for (a, b), count in counts if a != b and count}


def test_classes_are_counted_as_by_scikit_learn():
    rng, names = np.random.default_rng(0), list("abcde")
    truth, scores = rng.choice(names[:4], 400), rng.uniform(size=400).round(1)
    said = np.where((rng.random(400) < scores) & (truth != "a"), truth, rng.choice(names[1:], 400))
    records = [{"label": str(x), "score": float(y)} for x, y in zip(said, scores, strict=True)]
    found = analysed(Task("classify"), truth.tolist(), records)
    check_labels(found, names, precision_recall_fscore_support(truth, said, zero_division=0))
    assert confusions(found) == off_diagonal(truth, said, names)
    assert [one["score"] for one in found["mistakes"]] == sorted(scores[truth != said])[::-1]
    for row in found["abstention"]:
        kept = scores >= row["threshold"]
        assert (row["coverage"], row["accuracy"]) == (kept.mean(), (truth == said)[kept].mean())
    assert found["abstention"][-1]["accuracy"] > found["accuracy"] + 0.1


def test_sets_of_labels_are_counted_as_by_scikit_learn():
    truth, said = [["a", "b"], ["a"], [], ["c"], ["b"]], [["b", "a"], ["b", "c"], ["a"], [], ["b"]]
    found = analysed(Task("multilabel"), truth, [{"labels": x, "score": 0.5} for x in said])
    sides = map(MultiLabelBinarizer(classes=list("abc")).fit_transform, (truth, said))
    check_labels(found, "abc", precision_recall_fscore_support(*sides, zero_division=0))
    assert confusions(found) == {("a", "b"): 1, ("a", "c"): 1, (None, "a"): 1, ("c", None): 1}
    assert found["accuracy"] == 0.4 and "(none) -> a" in repr(found)


def test_entities_are_counted_as_by_seqeval_and_tags_as_by_scikit_learn():
    rng, names = np.random.default_rng(0), ["O", "B-X", "I-X", "B-Y", "I-Y"]
    truth = rng.choice(names, (60, 5))
    said = np.where(rng.random(truth.shape) < 0.8, truth, rng.choice(names, truth.shape))
    records = [{"tags": tags, "scores": [0.5] * 5} for tags in said.tolist()]
    found = analysed(Task("tag", entities=True), truth.tolist(), records)
    report = classification_report(truth.tolist(), said.tolist(), output_dict=True)
    check_labels(found, "XY", np.transpose([[*report[name].values()] for name in "XY"]))
    assert confusions(found) == off_diagonal(truth.ravel(), said.ravel(), names)
    assert all(one["text"].count("[w]") == 1 for one in found["mistakes"])


def test_the_command_names_each_mistake_and_takes_a_new_label(tuned_run, ask, cli, tmp_path):
    rows = "ticket_id,text,label\nT1,cat2 cat3,CAT\nT2,tea2 tea3,CAR\nT3,car2 car3,BUS\n"
    (tmp_path / "a.csv").write_text(rows)
    found = ask("errors", run := tuned_run("word2vec", "classify"), "a.csv", "--html", "a.html")
    assert found["examples"] == 3 and confusions(found) == {("CAR", "TEA"): 1, ("BUS", "CAR"): 1}
    assert {(x["place"], x["id"]) for x in found["mistakes"]} == {
        ("line 3", "T2"),
        ("line 4", "T3"),
    }
    status, out, err = cli("errors", run, "a.csv")
    assert not status and "line 3, id T2: CAR -> TEA" in out and "not among the model's" in err
    assert "--overwrite" in cli("errors", run, "a.csv", "--html", "a.html")[2]
    (tmp_path / "a.csv").write_text(f"{rows}T4,cat2,\n")
    assert "line 5 has no label" in cli("errors", run, "a.csv")[2]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["multilabel", "choice", "tag", "qa"])
def test_every_task_agrees_with_its_scores(tuned_run, task, tmp_path):
    model = jaxemb.load(tuned_run("word2vec", task))
    found = model.errors(made_up.arguments(task)["dev"], html=tmp_path / "a.html")
    scores = {row["metric"]: row["score"] for row in model.summary["dev"]}
    assert found["accuracy"] == pytest.approx(scores.get("accuracy", scores.get("exact_match")))
    assert repr(found) and found["ece"] < 0.15


@pytest.mark.slow
def test_a_cell_of_the_page_opens_its_examples_and_text_stays_text(tmp_path):
    records = [{"label": label, "score": 0.9} for label in TRAPS[::-1]]
    found = analysed(Task("classify"), TRAPS, records, TRAPS.__getitem__)
    write_page(found, tmp_path / "a.html", overwrite=False)
    with browser_page() as (page, events):
        page.goto(address := (tmp_path / "a.html").as_uri())
        assert page.locator("#matrix a").count() == 4 and page.locator("#pair-1").is_hidden()
        page.locator("#matrix a").nth(1).click()
        page.locator("#pair-1").wait_for()
        assert page.locator("#pair-1 td").all_text_contents()[:3] == [TRAPS[1], TRAPS[1], TRAPS[3]]
        assert page.locator("img, script").count() == 0
        assert [getattr(event, "url", event) for event in events] == [address]
