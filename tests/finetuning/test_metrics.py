import numpy as np
import pytest
import scipy.stats
import seqeval.metrics
import sklearn.metrics

from jaxemb.evaluation.scores import pearson, spearman
from jaxemb.finetuning import metrics
from jaxemb.finetuning.metrics import answer_scores
from jaxemb.task import entities


def test_accuracy_and_f1_are_scikit_learns():
    rng = np.random.default_rng(0)
    truth, said = rng.choice([*"abcd"], 200).tolist(), rng.choice([*"abce"], 200).tolist()
    mean, sections = metrics.macro_f1(truth, said)
    assert metrics.accuracy(truth, said) == sklearn.metrics.accuracy_score(truth, said)
    assert mean == pytest.approx(sklearn.metrics.f1_score(truth, said, average="macro"))
    each = sklearn.metrics.f1_score(truth, said, average=None)
    assert [section["score"] for section in sections] == pytest.approx(each)


def test_correlations_are_scipys_with_ties_and_undefined_for_a_constant():
    first, noise = np.random.default_rng(0).integers(6, size=(2, 100)).astype(float)
    sides = first.tolist(), (first**2 + 3 * noise).tolist()
    assert pearson(*sides) == pytest.approx(scipy.stats.pearsonr(*sides).statistic)
    assert spearman(*sides) == pytest.approx(scipy.stats.spearmanr(*sides).statistic)
    assert spearman([1, 2], [3, 3]) is pearson([1], [3]) is None


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entity_f1_is_seqevals_even_on_tags_that_break_the_scheme(prefixes):
    rng = np.random.default_rng(0)
    tags = ["O", "O", *(f"{p}-{kind}" for p in prefixes for kind in ("LOC", "creative-work"))]
    truth = rng.choice(tags, (100, 9))
    said = np.where(rng.random(truth.shape) < 0.3, rng.choice(tags, truth.shape), truth)
    sides = truth.tolist(), said.tolist()
    score, sections = metrics.entity_f1(*sides)
    assert score == pytest.approx(seqeval.metrics.f1_score(*sides))
    each = seqeval.metrics.f1_score(*sides, average=None)
    assert [section["score"] for section in sections] == pytest.approx(each)


@pytest.mark.parametrize("tags", ["B-A M-A E-A O S-B", "B-A I-A L-A O U-B", "A A A O B-B"])
def test_every_scheme_marks_the_same_spans(tags):
    assert entities(tags.split()) == [("A", 0, 3), ("B", 4, 5)]


@pytest.mark.parametrize(
    ("said", "accepted", "expected"),
    [
        ("The  Eiffel Tower.", ["Paris", "eiffel tower"], (True, 1)),
        ("a tower, a tower", ["the Eiffel Tower"], (False, 0.5)),  # 1 of 2 words, both ways.
        ("in 1,000 years", ["1000"], (False, 0.5)),  # Precision 1/3, and recall 1.
        ("theatre", ["atre"], (False, 0)),
        ("", ["tower"], (False, 0)),
        ("", [], (True, 1)),
        ("tower", [], (False, 0)),
    ],
)
def test_english_answers_are_scored_by_squads_rules(said, accepted, expected):
    assert answer_scores(said, accepted, "In English") == expected


def test_chinese_answers_are_scored_by_character_against_the_nearest():
    context = "他于1998年在北京大学读书。"
    assert answer_scores("《北京大学》", ["清华", "北京大学"], context) == (True, 1)
    assert answer_scores("北京", ["清华", "北京大学"], context) == (False, pytest.approx(2 / 3))
    assert answer_scores("1998年", ["1998"], context) == (False, pytest.approx(2 / 3))


def test_the_scores_of_sets_of_labels_are_scikit_learns():
    marks = np.random.default_rng(0).random((2, 40, 4)) < 0.3
    micro, sections = metrics.micro_f1(
        *([{*np.array([*"abcd"])[row]} for row in side] for side in marks)
    )
    assert [micro, metrics.mean_of(sections)] == pytest.approx(
        [sklearn.metrics.f1_score(*marks, average=average) for average in ("micro", "macro")]
    )
