from collections import Counter

import pytest

from jaxemb import JaxembError
from jaxemb.finetuning.config import FinetuneConfig
from jaxemb.finetuning.files.reading import read_task
from tests.finetuning import made_up


def split(task, rows, seed=0):
    data = read_task(FinetuneConfig(task=task, seed=seed), rows, None)
    return data.training.items, data.dev.items


def texts(items):
    return {" ".join(text.lower().split()) for one in items for text in one.texts}


def test_each_class_gives_its_share_and_a_lone_example_is_trained_on():
    sizes = {"a": 1000, "b": 300, "c": 40, "d": 1}
    rows = [(f"text {label} {n}", label) for label, size in sizes.items() for n in range(size)]
    training, dev = split("classify", rows)
    held = Counter(one.target for one in dev)
    assert all(abs(held[label] - size / 10) <= 1 for label, size in sizes.items())
    assert sorted(one[:2] for one in training + dev) == sorted(((t,), x) for t, x in rows)
    assert not held["d"] and dev == split("classify", rows)[1] != split("classify", rows, 1)[1]


def test_a_text_stays_on_one_side_whatever_its_case_spacing_and_label():
    rows = [(form.format(n), x) for n in range(200) for form, x in (("a {}", "p"), ("A  {}", "q"))]
    training, dev = split("classify", rows)
    assert len(dev) == 80 and not texts(training) & texts(dev)


def test_pairs_that_share_a_text_stay_together_and_ratings_are_spread():
    rows = [(f"a {n // 3}", f"b {n // 2}", n / 100) for n in range(1200)]
    training, dev = split("similarity", rows)
    assert not texts(training) & texts(dev)
    assert sum(one.target for one in dev) / len(dev) == pytest.approx(6, abs=0.3)


def test_pairs_that_all_hang_together_are_parted_by_their_varied_side(caplog):
    rows = [(f"a {n}", f"about {x}", "yes" if n % 2 else "no") for n in range(99) for x in "pq"]
    with caplog.at_level("INFO", "jaxemb"):
        training, dev = split("entail", rows)
    assert texts(training) & texts(dev) == {"about p", "about q"}
    assert "No first text is in both sets" in caplog.text


def test_small_classes_to_embed_are_held_out_whole():
    training, dev = split("embed", [(f"text {n}", f"class {n // 2}") for n in range(200)])
    assert len(dev) == 40 and not {one.target for one in dev} & {one.target for one in training}


@pytest.mark.parametrize("task", made_up.MAKERS)
def test_every_task_can_hold_some_out(task):
    training, dev = split(task, made_up.examples(task, 200, 0))
    assert 30 <= len(dev) <= 50 and len(training) + len(dev) == 200
    assert not {one.texts for one in training} & {one.texts for one in dev}


@pytest.mark.parametrize(
    "rows", [[("a", "x"), ("b", "y")] * 50, [*zip("abcd", "xyxy", strict=True)]]
)
def test_too_few_different_examples_are_refused(rows):
    with pytest.raises(JaxembError, match="give --dev"):
        split("classify", rows)
