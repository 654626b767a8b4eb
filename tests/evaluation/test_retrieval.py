"""`--retrieval` against pytrec_eval, and `--sts` against SciPy."""

import gzip
import itertools
import json
import re

import numpy as np
import pytest
import pytrec_eval
from scipy.spatial.distance import cosine
from scipy.stats import spearmanr

import jaxemb
from jaxemb import JaxembError
from tests.helpers import topic_lines

# Short texts, so that many tie.
DOCUMENTS = {f"d{n}": line[: 5 * (1 + n % 5)] for n, line in enumerate(topic_lines(400))}
QUERIES = {f"q{n}": line[:14] for n, line in enumerate(topic_lines(24, seed=1))} | {"q24": "yak"}
rng = np.random.default_rng(0)
JUDGED = {
    query: {
        id_: int(rng.integers(-1, 4))
        for id_, text in DOCUMENTS.items()
        if rng.random() < (0.3 if text[:3] == words[:3] else 0.02)
    }
    for query, words in QUERIES.items()
}
JUDGED |= {"q0": JUDGED["q0"] | {"absent": 2}, "q1": {"d0": 0}}


def beir(folder, documents=DOCUMENTS, queries=QUERIES, judged=JUDGED, split="test"):
    def lines(texts):
        return "".join(json.dumps({"_id": k, "text": v}) + "\n" for k, v in texts.items())

    (folder / "qrels").mkdir(parents=True, exist_ok=True)
    (folder / "corpus.jsonl.gz").write_bytes(gzip.compress(lines(documents).encode()))
    (folder / "queries.jsonl").write_text(lines(queries))
    rows = (f"{q}\t{d}\t{grade}\n" for q, own in judged.items() for d, grade in own.items())
    (folder / f"qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(rows))
    return folder


@pytest.fixture(scope="module")
def model(finished_run):
    return jaxemb.load(finished_run)


@pytest.mark.parametrize("mode", ["dense", "hybrid", "bm25"])
def test_the_scores_are_trec_evals_of_what_search_finds(mode, model, tmp_path, caplog):
    folder = beir(tmp_path / "c", judged=JUDGED | {"unasked": {"d0": 1}}, split="dev")
    index = jaxemb.index(model, folder / "corpus.jsonl.gz", out=tmp_path / "index")
    run = {q: {h.id: h.score for h in index.search(x, 400, mode=mode)} for q, x in QUERIES.items()}
    peer = pytrec_eval.RelevanceEvaluator(JUDGED, {"ndcg_cut.10", "recall.100", "recip_rank"})
    each = [
        (one["ndcg_cut_10"], one["recall_100"], one["recip_rank"] * (one["recip_rank"] >= 0.1))
        for one in peer.evaluate(run).values()
    ]
    rows = model.evaluate(retrieval=f"{folder}:dev", mode=None if mode == "dense" else mode)
    assert [(row["metric"], row["total"], row["mode"]) for row in rows] == [
        (metric, 25, mode) for metric in ("ndcg@10", "recall@100", "mrr@10")
    ]
    assert [row["score"] for row in rows] == pytest.approx(np.sum(each, axis=0) / 25, abs=1e-9)
    assert re.search("1 of the 26 judged queries .*'unasked'", caplog.text)
    assert re.search(r"1 of the \d+ judged documents .*'absent'", caplog.text)


def test_a_query_does_not_find_itself_but_finds_a_document_of_its_id(model, tmp_path):
    documents, queries = {"1": "cat1", "2": "cat1 cat2", "3": "sky1"}, {"1": "cat1", "3": "cat1"}
    folder = beir(tmp_path, documents, queries, {"1": {"2": 1}, "3": {"2": 1}})
    assert model.evaluate(retrieval=folder, mode="bm25")[2]["score"] == (1 + 1 / 2) / 2


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"judged": {"q0": {"0": 1}}}, "judged documents are not in .* same ids"),
        ({"judged": {"0": {"d0": 1}}}, "judged queries are not in .* same ids"),
        ({"judged": {"q0": {"d0": 0}}}, "no document as relevant"),
        ({"judged": {"q0": {"d0": 0.5}}}, "line 2: expected .* a whole number"),
        ({"judged": {"q0": {"d0": 1, "d0 ": 2}}}, "a second, different score"),
        ({"judged": {}}, "has no line"),
        ({"split": "train"}, r"no qrels/test\.tsv\. Choose from: .*:train"),
    ],
)
def test_a_bad_folder_is_refused(files, said, model, tmp_path):
    with pytest.raises(JaxembError, match=said):
        model.evaluate(retrieval=beir(tmp_path, **files))


@pytest.fixture
def rated(tmp_path):
    texts = list(DOCUMENTS.values())[2::5]
    pairs = [
        (a, b, n % 3 + 2 * (a[:3] == b[:3])) for n, (a, b) in enumerate(itertools.pairwise(texts))
    ]
    lines = (f"{a},{b},{rating}\n" for a, b, rating in [*pairs, ("a yak", "cat1 cat2", 1)])
    (tmp_path / "sts.csv").write_text("".join(lines))
    return tmp_path / "sts.csv", pairs


def test_sts_is_scipys_spearman(model, finished_run, rated, ask, cli):
    file, pairs = rated
    cosines = [1 - cosine(*model.embed([a, b]).astype(float)) for a, b, _ in pairs]
    [row] = ask("evaluate", finished_run, "--sts", file)
    assert row["score"] == pytest.approx(spearmanr(cosines, [p[2] for p in pairs])[0], abs=1e-4)
    assert (row["metric"], row["covered"], row["total"]) == ("spearman", 79, 80)
    status, _, err = cli("evaluate", finished_run, "--sts", file, "--mode", "bm25")
    assert status == 2 and "--mode is for --retrieval" in err


def test_compare_has_intervals_and_bm25(model, finished_run, rated, tmp_path, cli):
    given = {"retrieval": beir(tmp_path / "mine"), "sts": rated[0]}
    flat = jaxemb.Model.from_vectors(model.words, np.ones((len(model), 2)))
    found = jaxemb.compare({"w2v": model, "flat": flat}, **given)
    assert list(found) == ["w2v", "flat", "BM25"] and found["BM25"][0]["score"] is None
    assert [r["score"] for r in found["w2v"]] == [r["score"] for r in model.evaluate(**given)]
    keywords = model.evaluate(retrieval=given["retrieval"], mode="bm25")
    for row, alone in zip(found["BM25"][1:], keywords, strict=True):
        assert row["interval"][0] < row["score"] == alone["score"] < row["interval"][1]
    assert found["flat"][2]["standing"] == "behind"
    status, out, _ = cli("compare", finished_run, "--retrieval", "mine")
    assert status == 0 and "dense search, ndcg@10" in out and re.search(r"\nBM25 +0\.\d+ \[", out)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("scifact", 0.66), ("csl", 0.98)])
def test_bm25_on_english_and_chinese(name, least, model, data):
    assert model.evaluate(retrieval=data / "retrieval" / name, mode="bm25")[0]["score"] > least
