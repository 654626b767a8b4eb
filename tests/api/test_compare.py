import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxemb
from experiments import six_models
from jaxemb import JaxembError, models
from jaxemb.cli.main import parse_args
from jaxemb.finetuning import probes
from jaxemb.vectors.table import unit
from tests.helpers import saved_table, topic_lines

WORDS = [f"w{n}" for n in range(40)]


@pytest.fixture
def tables(tmp_path):
    """`true` gives the ratings. `part` is it with noise and fewer words, and `zh` has none."""
    rng = np.random.default_rng(0)
    true = rng.normal(size=(40, 6))
    part = true[:30] + rng.normal(size=(30, 6))
    saved_table(tmp_path / "true.npz", WORDS, true)
    saved_table(tmp_path / "part.npz", WORDS[:30], part)
    saved_table(tmp_path / "zh.npz", ["苹果", "香蕉"], true[:2])
    pairs = np.array([rng.choice(40, 2, replace=False) for _ in range(200)])
    ratings = np.vecdot(*unit(true)[pairs.T]) + rng.normal(0, 0.1, 200)
    lines = [f"w{a} w{b} {r:.4f}\n" for (a, b), r in zip(pairs, ratings, strict=True)]
    (tmp_path / "pairs.txt").write_text("".join(lines))
    (tmp_path / "shared.txt").write_text("".join(np.array(lines)[pairs.max(axis=1) < 30]))
    model = jaxemb.load(tmp_path / "true.npz")
    asked = [rng.choice(WORDS, 3, replace=False).tolist() for _ in range(100)]
    questions = [" ".join([*words, model.analogy(*words)[0].word]) for words in asked]
    (tmp_path / "questions.txt").write_text("\n".join(questions))


def test_scores_are_evaluates_on_the_shared_items_and_never_a_false_zero(tables, ask, cli):
    words = ("true.npz", "part.npz", "zh.npz", "--similarity=pairs.txt", "--analogy=questions.txt")
    found = ask("compare", *words, "--perplexity=pairs.txt")
    for name in words[:2]:
        [expected], row = ask("evaluate", name, "--similarity=shared.txt"), found[name][0]
        assert (row["score"], row["covered"]) == (expected["score"], expected["total"])
        assert row["interval"][0] < row["score"] < row["interval"][1] and row["total"] == 200
    (_, true, _), (_, part, _), chinese = found.values()
    [alone] = ask("evaluate", "part.npz", words[-1])
    assert (true["score"], true["own_covered"], true["covered"]) == (1, 100, alone["covered"])
    assert (part["score"], part["standing"], true["standing"]) == (alone["score"], "behind", "best")
    assert [(row["score"], row["interval"]) for row in chinese] == [(None, None)] * 3
    assert true["about"]["parameters"] == 240 and true["about"]["words_per_second"] > 0

    lines = cli("compare", *words)[1].splitlines()
    assert lines[5].split()[:3] == ["zh.npz", "n/a", "n/a"] and "1.000 [1.000, 1.000]*" in lines[3]
    assert "pairs, zh.npz: covers none of the items." in lines


def test_ridge_is_scikit_learns_and_chooses_its_penalty():
    rng = np.random.default_rng(0)
    features, asked = rng.normal(size=(2, 50, 30)) * np.arange(1, 31)
    wanted = features[:, :2] + rng.normal(size=(50, 2))
    expected = make_pipeline(StandardScaler(), Ridge(alpha=5)).fit(features, wanted).predict(asked)
    np.testing.assert_allclose(probes.ridge(features, wanted, asked, np.array([0.1])), expected)
    assert np.abs(probes.ridge(features, asked[:, :1], asked) - asked[:, 0].mean()).max() < 1
    np.testing.assert_allclose(
        probes.ridge(features, features[:, :1], asked), asked[:, :1], atol=0.01
    )


def test_the_probe_tells_signal_from_noise_and_repeats_leak_nothing(finished_run, tmp_path):
    model, rng = jaxemb.load(finished_run), np.random.default_rng(0)
    noise = saved_table(tmp_path / "noise.npz", model.words, rng.normal(size=(40, 2)))
    texts = sorted(topic_lines(120, seed=3))
    topics = [(text, text[:3]) for text in texts] + [("cat1 东 西", "cat")]
    [good], [bad] = jaxemb.compare([model, noise], task_data=topics).values()
    assert (good["score"], good["covered"], good["total"], bad["standing"]) == (
        1,
        120,
        121,
        "behind",
    )
    with pytest.raises(JaxembError, match="Every example"):
        jaxemb.compare([model], task_data=[(text, "same") for text in texts])
    coins = [(text, str(rng.integers(2))) for text in texts] * 4
    [[row]] = jaxemb.compare([model], task_data=coins).values()
    assert row["covered"] == 120 and 0.3 < row["score"] < 0.7
    pairs = [
        (a, b, float(a[:3] == b[:3])) for a, b in zip(texts, rng.permutation(texts), strict=True)
    ]
    [[row]] = jaxemb.compare([model], task_data=pairs, task="similarity").values()
    assert row["metric"] == "spearman" and row["score"] > 0.7


@pytest.mark.slow
def test_contextual_measures(bert_folder, gpt_folder, finished_run, data, tmp_path):
    (text := tmp_path / "text.txt").write_text("the river bank was muddy\n" * 3)
    for name in ("data", "gold"):
        first = (data / f"eval/wic/dev.{name}.txt").read_text().splitlines(keepends=True)[:30]
        (tmp_path / f"dev.{name}.txt").write_text("".join(first))
    wic = tmp_path / "dev.data.txt"
    found = jaxemb.compare([bert_folder, gpt_folder, finished_run], wic=wic, perplexity=text)
    bert, gpt, table = found.values()
    expected = jaxemb.load(gpt_folder).evaluate(wic=wic, perplexity=text)
    assert [row["score"] for row in gpt] == [row["score"] for row in expected]
    assert bert[0]["covered"] == 30 and table[0]["note"] == "covers none of the items"
    assert (bert[1]["score"], bert[1]["note"]) == (None, "cannot predict the next token")


def test_a_model_of_subwords_covers_the_words_that_it_can_spell(bert_folder, tmp_path):
    bert, words = jaxemb.load(bert_folder), ["the", "cat", "dog", "cow", "东"]
    means = [
        bert[pieces].mean(axis=0)
        for pieces in (["the"], *([w[0], f"##{w[1]}", f"##{w[2]}"] for w in words[1:4]))
    ]
    table = saved_table(tmp_path / "a.npz", words, [*means, -means[0]])
    (pairs := tmp_path / "pairs.txt").write_text("the cat 1\ncat dog 2\ndog cow 3\ncow 东 4")
    (asked := tmp_path / "asked.txt").write_text("the cat dog cow\nthe cat dog 东")
    ours, theirs = jaxemb.compare([bert, table], similarity=pairs, analogy=asked).values()
    assert [row["own_covered"] for row in ours + theirs] == [3, 1, 4, 2]
    assert (ours[0]["score"], ours[1]["score"]) == (theirs[0]["score"], 1)
    asked.write_text("the river bank a")
    ours, theirs = jaxemb.compare([bert, table], analogy=asked).values()
    assert (ours[0]["covered"], theirs[0]["score"]) == (1, None)
    ours = jaxemb.compare([bert, table], similarity=pairs)["1: bert"]
    assert bert.evaluate(similarity=pairs)[0]["score"] == ours[0]["score"]


def test_mistakes_are_named_before_any_work(tables, cli):
    for words, message in (
        (["true.npz", "true.npz"], "given twice"),
        (["nope", "--report=pairs.txt"], "exists"),
        (["nope", "--report=a.pdf"], "writes HTML"),
        (["nope", "--sense-word=bank", "--report=a.html"], "go together"),
        (["nope", "--sentence=a"], "are for --report"),
    ):
        status, _, error = cli("compare", *words)
        assert status == 2 and message in error


def test_the_experiment_trains_the_surveys_models_and_compares_them():
    words = six_models.commands(["a.txt", "--out", "o", "--preset", "tiny", "--analogy", "q.txt"])
    *training, comparing = map(parse_args, words)
    assert {args.model for args in training} == {*models.names()} - {"retriever"}
    assert comparing.source == [args.out for args in training]
    assert (comparing.analogy, comparing.report) == (["q.txt"], "o/report.html")
