"""How models and results show in a terminal and a notebook."""

import json
import pickle
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import jaxemb
from jaxemb import terminal
from tests.stored.make import HERE

MARKUP = "<b>&amp;</b>"
WORDS = {"ice": [1, 0], "冰块": [1, 0.1], MARKUP: [1, 1], "\x1b[2J": [0, 1], "melts": [-1, 2]}
TEXTS = [f"ice {MARKUP}", f"ice {MARKUP}", "melts", "ice\n\x1b[2J melts"]


def page_text(thing):
    """The pieces of text that a browser would show."""
    parser, pieces = HTMLParser(), []
    parser.handle_data = pieces.append
    parser.feed(thing._repr_html_())
    return [piece.strip() for piece in pieces]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    (folder / "pairs.tsv").write_text("ice\t冰块\t9\nice\tmelts\t1\n冰块\tmelts\t4\n", "utf-8")
    jaxemb.Model.from_vectors(WORDS, [*WORDS.values()]).export(folder / "v.txt")
    return folder


@pytest.fixture(scope="module")
def results(folder):
    model, pairs = jaxemb.load(folder / "v.txt"), folder / "pairs.tsv"
    records = folder / "documents.jsonl"
    ids = ["文档", "a", "b", "c"]
    lines = (json.dumps({"id": id_, "text": text}) for id_, text in zip(ids, TEXTS, strict=True))
    records.write_text("\n".join(lines))
    index = jaxemb.index(model, records, out=folder / "index")
    return {
        "neighbors": model.neighbors("ice"),
        "analogy": model.analogy("冰块", "ice", "melts"),
        "odd_one_out": model.odd_one_out(WORDS),
        "hits": index.search("ice"),
        "groups": index.duplicates(),
        "compare": jaxemb.compare({MARKUP: model, "中文": model}, similarity=pairs),
        "evaluate": model.evaluate(similarity=pairs),
    }


def test_results_stay_plain_data(results):
    for found in results.values():
        plain = dict(found) if isinstance(found, dict) else list(found)
        assert plain and found == plain and json.dumps(found) == json.dumps(plain)
        assert pd.DataFrame(found).equals(pd.DataFrame(plain))
        assert repr(pickle.loads(pickle.dumps(found))) == repr(found) != repr(plain)


def test_users_text_stays_text(results):
    for name, found in results.items():
        assert "\x1b" not in repr(found) + found._repr_html_()
        assert name == "evaluate" or any(MARKUP in piece for piece in page_text(found)), name


def test_neighbours_are_a_table(results):
    assert str(results["neighbors"]).splitlines()[:2] == ["  score  word", " 0.9950  冰块"]
    assert page_text(results["neighbors"])[:4] == ["score", "word", "0.9950", "冰块"]


def test_columns_align_after_chinese_text(results):
    lines = repr(results["hits"]).splitlines()[1:]
    assert any("文档" in line for line in lines)
    assert len({terminal.width(line.partition("ice")[0]) for line in lines if "ice" in line}) == 1


def test_scores_print_as_the_commands_do(folder, cli, monkeypatch):
    vectors, pairs = str(folder / "v.txt"), str(folder / "pairs.tsv")
    scores = jaxemb.load(vectors).evaluate(similarity=pairs)
    assert cli("evaluate", vectors, "--similarity", pairs)[1] == f"{scores}\n"
    assert page_text(scores)[4:] == ["spearman", "1.0000", "3/3", pairs]
    about = {"parameters": 10, "words_per_second": 1000}  # A speed differs from run to run.
    monkeypatch.setattr("jaxemb.api.compare._about", lambda *_: about)
    found = jaxemb.compare([vectors], similarity=pairs)
    assert cli("compare", vectors, "--similarity", pairs)[1] == f"{found}\n"
    assert {vectors, "3 of 3", "1,000"} <= {*page_text(found)}


def test_an_empty_or_altered_result_shows_as_plain_data(folder):
    found = jaxemb.load(folder / "v.txt").neighbors("ice")
    found.append("mine")
    assert repr(found) == repr(list(found)) and found._repr_html_() is None
    found.clear()
    assert repr(found) == "[]" and found._repr_html_() is None


def test_a_long_result_shows_its_start():
    model = jaxemb.Model.from_vectors(map(str, range(99)), [[1, n] for n in range(99)])
    lines = repr(model.neighbors("0", top=70)).splitlines()
    assert len(lines) == 52 and lines[-1] == "These are the first 50 of 70."


@pytest.mark.parametrize(
    ("run", "facts"),
    [
        ("tuned-bert", {"task": "classify", "labels": "other, pet", "validation f1": "0.3333"}),
        ("glove", {"parameters": "234", "training": "finished at step 20, after 1.4 seconds"}),
        ("stopped-nnlm", {"model": "nnlm", "training": "not finished"}),
    ],
)
def test_a_model_tells_what_it_is(run, facts):
    model, shown = jaxemb.load(HERE / "format-1" / run), []
    model._repr_pretty_(SimpleNamespace(text=shown.append), False)
    first, *lines = shown[0].splitlines()
    assert first == repr(model)
    cells = page_text(model)
    for name, value in facts.items():
        assert cells[cells.index(name) + 1] == value
        assert f"{name} {value}".split() in map(str.split, lines)


def test_an_index_tells_what_it_holds(folder, results):
    cells = page_text(jaxemb.load_index(folder / "index"))
    assert cells[cells.index("documents") + 1] == "4"
    assert Path(cells[cells.index("folder") + 1]) == folder / "index"
