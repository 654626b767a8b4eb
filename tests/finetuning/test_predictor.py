"""What a tuned model takes and gives, and the memory that it holds."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import jaxemb
from jaxemb.finetuning.files.examples import Wanted
from jaxemb.finetuning.files.reading import read_examples
from tests.finetuning import made_up
from tests.helpers import saved_table, topic_lines


def test_predict_gives_a_record_for_each_line(tuned_run, cli, tmp_path):
    run = tuned_run("word2vec", "classify")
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


def test_a_frame_is_task_data(tuned_run):
    dev, tuned = (
        made_up.arguments("classify")["dev"],
        jaxemb.load(tuned_run("word2vec", "classify")),
    )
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


@pytest.mark.slow
@pytest.mark.thorough
def test_encoded_examples_are_kept_as_arrays(tuned_run):
    model = jaxemb.load(tuned_run("bert", "classify"))._predictor._task_model()
    rows = [(line[:45], "CAT") for line in topic_lines(30_000)]
    examples = read_examples(rows, Wanted("classify"))
    assert peak_bytes(lambda: model.encode(examples, training=True)) < 12 * 45 * len(rows)
