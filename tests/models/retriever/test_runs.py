import json

import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.vectors.table import unit
from tests.helpers import topic_lines, topic_purity

SMALL = {"preset": "tiny", "devices": 1}


def test_it_learns_words_that_go_together_from_titles_and_texts(cli, ask, tmp_path):
    records = [
        {"_id": f"d{n}", "title": f"{line[:3]}title", "text": line}
        for n, line in enumerate(topic_lines(200))
    ]
    (tmp_path / "corpus.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = ("--preset=tiny", "--devices=1", "--batch-size=60000")
    ask("train", "retriever", "corpus.jsonl", "--out", "run", *flags)
    model = jaxemb.load("run")
    assert model.info()["config"]["batch_size"] == 200
    assert "skytitle" in model and topic_purity(model) > 0.95
    ask("index", "run", "corpus.jsonl", "--out", "index")
    assert {hit["text"][:3] for hit in ask("search", "index", "tea9", "--mode=dense")} == {"tea"}


def test_a_warm_start_keeps_the_old_words_directions_and_adds_new_ones(finished_run):
    old, lines = jaxemb.load(finished_run), [f"{line} kitten" for line in topic_lines(200)]
    new = jaxemb.train("retriever", lines, init=finished_run, learning_rate=1e-9, steps=1, **SMALL)
    assert new.words == [*old.words, "kitten"] and new["kitten"].any()
    np.testing.assert_allclose(unit(new[old.words]), unit(old.vectors), atol=1e-5)


def test_a_little_new_text_hardly_moves_an_earlier_retriever():
    old = jaxemb.train("retriever", topic_lines(400), steps=5, **SMALL)
    new = jaxemb.train("retriever", topic_lines(40, seed=1), init=old, steps=20, **SMALL)
    assert (unit(new[old.words]) * unit(old.vectors)).sum(axis=1).min() > 0.99


@pytest.mark.parametrize("lines", [["one long document"], ["a", "b", "c d"]])
def test_it_needs_two_documents(lines):
    with pytest.raises(JaxembError, match="needs at least two"):
        jaxemb.train("retriever", lines, **SMALL)


@pytest.mark.slow
@pytest.mark.thorough
def test_on_real_abstracts_training_beats_the_random_rows(data, optimised):
    folder, settings = data / "retrieval/scifact", {"dim": 128, "devices": 1}
    before, after = (
        jaxemb.train("retriever", folder / "corpus.jsonl.gz", **settings, **more).evaluate(
            retrieval=folder
        )[0]["score"]
        for more in ({"steps": 1, "learning_rate": 1e-9}, {"steps": 50})
    )
    assert after > max(0.5, before + 0.05)
