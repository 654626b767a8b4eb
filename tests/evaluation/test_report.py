"""The report in a real browser, and its map."""

import re

import numpy as np
import pytest
from sklearn.manifold import trustworthiness

import jaxemb
from jaxemb.evaluation.report.plots import tsne
from tests.evaluation.test_retrieval import beir
from tests.helpers import browser_page, saved_table

TRAPS = [
    "</script><script>alert(1)</script>",
    "<img/src=x/onerror=alert(1)>",
    "<!--",
    "$data",
    "苹果",
]


@pytest.mark.slow
def test_every_part_shows_and_answers_and_words_stay_text(finished_run, bert_folder, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(6, 4))
    traps = saved_table(tmp_path / "a.npz", [*TRAPS, "cat1"], vectors)
    (pairs := tmp_path / "<i>.txt").write_text(
        "cat1 cat2 9\ncat1 sky1 1\ncar1 car2 8\ntea1 sky2 2\n"
    )
    (uses := tmp_path / "uses.txt").write_text("the <b>river</b> bank\n苹果 bank\nthe bank\n")
    sources = {"word2vec": finished_run, TRAPS[0]: traps, "BERT": bert_folder}
    shown = {"sense_word": "bank", "sense_file": uses, "sentence": "the river 苹果"}
    shown["retrieval"] = beir(tmp_path / "mine")
    rows = jaxemb.compare(sources, similarity=pairs, report=tmp_path / "r.html", **shown)

    with browser_page() as (page, events):

        def texts(selector):
            return page.locator(selector).all_text_contents()

        page.goto((tmp_path / "r.html").as_uri())
        cells = texts("#scores tbody td:nth-child(2)")
        assert (
            cells[0].startswith(f"{rows['word2vec'][0]['score']:.3f}") and cells[1:] == ["n/a"] * 3
        )
        assert texts("#scores tbody th")[1].startswith(TRAPS[0]) and "<i>" in texts("thead")[0]
        baseline = texts("#scores tbody tr:last-child > *")
        assert baseline[0] == "BM25baseline" and baseline[-2:] == ["", ""]
        assert baseline[2].startswith(f"{rows['BM25'][1]['score']:.3f}")

        page.fill("#neighbours input", " CAT1")
        expected = [n.word for n in jaxemb.load(finished_run).neighbors("cat1")]
        assert texts("#neighbours article:nth-child(1) button") == expected
        assert sorted(texts("#neighbours article:nth-child(2) button")) == sorted(TRAPS)
        page.get_by_role("button", name="苹果").click()
        assert page.input_value("#neighbours input") == "苹果"
        assert "does not have this word" in texts("#neighbours article")[0]
        page.fill("#neighbours input", "ca")
        assert not texts("#neighbours article") and "such as ca" in texts("#neighbours .hint")[0]

        assert page.locator("#map circle").count() == 40
        page.locator("#map text").first.click()
        assert texts("#map text.chosen") == [page.input_value("#neighbours input")]
        page.get_by_role("button", name="Zoom in").click(click_count=3)
        assert page.locator("#map circle").count() < 40
        page.select_option("#map select", index=1)
        assert page.locator("#map circle").count() == 6

        assert (
            "the <b>river</b> bank" in texts("#senses li") and texts("#senses li b") == ["bank"] * 3
        )
        assert texts("#curves h3") == ["word2vec"]
        page.locator("#attention .cell").nth(1 * 6 + 3).click()
        [said] = texts("#attention small")
        layer, head, share = map(int, re.findall(r"\d+", said))
        weights = jaxemb.load(bert_folder).attention(shown["sentence"]).weights
        assert share == pytest.approx(100 * weights[layer - 1, head - 1, 1, 3], abs=1)
        assert re.findall("“(.*?)”", said) == ["the", "苹"]
        assert [getattr(event, "url", event) for event in events] == [page.url]
        assert page.locator("img, i").count() == 0


def test_the_map_keeps_neighbours_near():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(12, 30)).repeat(15, axis=0) + rng.normal(0, 0.6, (180, 30))
    assert trustworthiness(vectors, tsne(vectors), metric="cosine") > 0.97
    for few in (vectors[:1], vectors[:5], np.ones((9, 3)), vectors[:, :1]):
        assert np.isfinite(tsne(few)).all()
