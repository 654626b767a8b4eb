"""Labels in sets, by number and in doubt."""

import json

import pandas as pd
import pytest

from jaxemb import JaxembError
from jaxemb.finetuning.files.examples import Wanted
from jaxemb.finetuning.files.labels import task_of
from tests.data.test_formats import by_arrow, saved
from tests.finetuning.made_up import read_examples

SETS = [("take grab", ("food", "shop")), ("run walk", ("sport",)), ("sit still", ())]
LISTS = [{"text": text, "labels": list(labels[::-1])} for text, labels in SETS]
MARKS = [{"text": t} | {x: int(x in own) for x in ("food", "shop", "sport")} for t, own in SETS]


@pytest.fixture
def read(tmp_path):
    def read(content, task, name="file.csv", **flags):
        return read_examples(saved(tmp_path, name, content), Wanted(task, **flags))

    return read


def delimited(separator):
    rows = [{"text": text, "label": separator.join(labels)} for text, labels in SETS]
    return pd.DataFrame(rows).to_csv(index=False)


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, LISTS)), {}),
        ("a.parquet", by_arrow("parquet", LISTS), {}),
        ("a.csv", pd.DataFrame(LISTS).to_csv(), {}),
        *(("a.csv", delimited(separator), {}) for separator in (",", "; ", "|")),
        ("a.csv", delimited(" "), {"label_separator": " "}),
        ("a.csv", pd.DataFrame(MARKS).to_csv(), {}),
        ("a.csv", pd.DataFrame(MARKS).replace({0: False, 1: True}).to_csv(sep=";"), {}),
        ("a.csv", pd.DataFrame(MARKS).assign(old=1).to_csv(), {"label_column": "food,shop,sport"}),
        ("a.parquet", by_arrow("parquet", MARKS), {}),
        ("a.txt", "__label__shop __label__food take grab\n__label__sport run walk\nsit still", {}),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_sets_of_labels_in_any_layout(read, tmp_path, name, content, flags):
    found = read(content, "multilabel", name, **flags)
    assert [(*one.texts, one.target) for one in found.items] == SETS
    unlabelled = Wanted("multilabel", False).as_learnt(task_of("multilabel", found))
    again = read_examples(tmp_path / name, unlabelled)
    assert [one.texts for one in again.items] == [one.texts for one in found.items]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\na,"food,shop"\nb,sport\nc,"shop,food"'),
        ("a.csv", "text,label\na,food|shop\nb,food\n"),
        ("a.csv", pd.DataFrame(LISTS[:2]).to_csv()),
        ("a.csv", pd.DataFrame(MARKS).to_csv()),
        ("a.txt", "__label__a __label__b take grab\n__label__a run\n"),
    ],
)
def test_classify_sends_sets_of_labels_to_multilabel(read, name, content):
    with pytest.raises(JaxembError, match="--task multilabel"):
        read(content, "classify", name)


def test_a_class_may_have_a_comma(read):
    towns = 'text,label\na,"Salem, OR"\nb,"Bend, OR"\n'
    assert read(towns, "classify").items[0].target == "Salem, OR"
    answers = 'text,label\na,"yes, please"\nb,yes\n'
    assert read(answers, "classify", label_separator="none").items[0].target == "yes, please"
    with pytest.raises(JaxembError, match="--label-separator"):
        read("text,label\na,food shop\nb,food\n", "multilabel")


def test_text_wins_over_a_pair_and_another_name_is_a_doubt(read):
    table = "text,question,answer,label\nthe text,why so,just so,a\n"
    assert read(table, "classify").items[0].texts == ("the text",)
    with pytest.raises(JaxembError, match="--text-columns"):
        read(table.replace("text,q", "review,q"), "classify")


def test_options_that_may_count_from_0_or_1_need_the_flag(read):
    table = "context,choice1,choice2,choice3,label\nc,x,y,z,1\nd,x,y,z,2\n"
    with pytest.raises(JaxembError, match="--first-option"):
        read(table, "choice")
    for flags, first in (
        ({"first_option": 0}, 1),
        ({"first_option": 1}, 0),
        ({"labels": ("1",)}, 0),
    ):
        assert [one.target for one in read(table, "choice", **flags).items] == [first, first + 1]


def test_outer_and_nested_entities_need_the_flag(read):
    tagged = "Acme\tB-ORG\tO\nOslo\tI-ORG\tB-LOC\n\nOslo\tB-LOC\tO\n"
    for content in (tagged, "Acme\tB-ORG\tO\nOslo\tB-ORG\tB-LOC\n"):
        with pytest.raises(JaxembError, match=r"Columns 2 and 3 .*--label-column"):
            read(content, "tag", "a.conll")
    assert read(tagged, "tag", "a.conll", label_column="2").items[0].target == ("B-ORG", "I-ORG")
    chunked = "Acme NNP B-NP B-ORG\nsank VBD B-VP O\n"
    assert read(chunked, "tag", "a.conll").items[0].target == ("B-ORG", "O")


def test_numbered_tags_take_their_names_from_the_data_set_or_the_flag(read):
    rows, names = [{"tokens": ["Ada", "L", "left"], "ner_tags": [1, 2, 0]}], ["O", "B-PER", "I-PER"]
    feature = {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "Sequence"}
    about = {"huggingface": json.dumps({"info": {"features": {"ner_tags": feature}}})}
    task = task_of("tag", found := read(by_arrow("parquet", rows, about), "tag", "a.parquet"))
    assert found.items[0].target == ("B-PER", "I-PER", "O") and task.entities
    for wanted in (Wanted("tag", label_names=",".join(names)), Wanted("tag").as_learnt(task)):
        assert read_examples(rows, wanted).items == found.items
    with pytest.raises(JaxembError, match="only 2 names"):
        read_examples(rows, Wanted("tag", label_names="O,B-PER"))


def test_a_row_that_sorting_left_above_the_header_counts(read):
    found = read("awful,bad\ntext,label\nvery dull,bad\nvery fine,good\n", "classify")
    assert [one.texts[0] for one in found.items] == ["awful", "very dull", "very fine"]


def test_banking77s_cells_with_line_ends_give_no_warning(data, caplog):
    for name, count in (("train.csv.gz", 10_003), ("test.csv", 3080)):
        found = read_examples(data / "tasks/banking77" / name, Wanted("classify"))
        assert len(found.items) == count and not caplog.text


@pytest.mark.parametrize("mark", " /+")
def test_labels_that_are_one_set_in_two_orders_are_no_classes(read, mark):
    with pytest.raises(JaxembError, match="--task multilabel"):
        read(f"text,label\na,food{mark}shop\nb,shop{mark}food\n", "classify")
    assert len(read(f"text,label\na,very{mark}good\nb,good\n", "classify").items) == 2


@pytest.mark.parametrize("second", ["text_b", "text2", "hypothesis"])
def test_text_may_be_the_first_of_a_pair(read, second):
    assert read(f"text,{second},label\na,b,x\n", "classify").items[0].texts == ("a", "b")


def test_one_hot_columns_need_a_header_for_their_names(read):
    with pytest.raises(JaxembError, match="needs a header"):
        read("a fine film,1,0\na dull film,0,1\n", "multilabel", label_column="2,3")
