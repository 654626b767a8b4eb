"""`index` and `search`, against bm25s, SciPy and plain loops."""

import json
import shutil
from pathlib import Path

import bm25s
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import zscore

import jaxemb
from jaxemb import JaxembError
from jaxemb.retrieval import bm25, collection, dense
from jaxemb.retrieval.collection import split_text
from jaxemb.tokenizers.vocabulary import Vocabulary
from tests.helpers import edit_json, snapshot, topic_lines
from tests.stored.make import HERE, LINES

TEXTS = [line[: 5 * (1 + n % 12)] for n, line in enumerate(topic_lines(300))]
QUERY = "cat3 sky1 cat3"


@pytest.fixture(scope="module")
def table():
    words = [*sorted({*" ".join(TEXTS).split()}), "otter"]
    return jaxemb.Model.from_vectors(words, np.random.default_rng(0).normal(size=(len(words), 16)))


@pytest.fixture
def build(table, tmp_path):
    return lambda corpus, **options: jaxemb.index(table, corpus, out=tmp_path / "index", **options)


def scores(index, query, mode, missing=0.0):
    found = {int(hit.id): hit.score for hit in index.search(query, len(index), mode=mode)}
    assert list(found.values()) == sorted(found.values(), reverse=True)
    return np.array([found.get(n, missing) for n in range(len(index))])


def ids(index, query, mode="bm25", top=10):
    return [hit.id for hit in index.search(query, top, mode=mode)]


def cosines(model, query, texts):
    return 1 - cdist(model.embed([query]), model.embed(texts), "cosine")[0]


def test_each_mode_gives_its_formula_over_many_segments(build, table, monkeypatch):
    monkeypatch.setattr(bm25, "_SEGMENT_CHARACTERS", 1000)
    monkeypatch.setattr(bm25, "_POSTINGS_AT_ONCE", 100)
    monkeypatch.setattr(collection, "_BATCH_CHARACTERS", 3000)
    monkeypatch.setattr(collection, "_PASSAGES_AT_ONCE", 7)
    index, peer = build(TEXTS), bm25s.BM25(k1=1.2, b=0.75, method="lucene")
    peer.index([text.split() for text in TEXTS], show_progress=False)
    by_words, by_vectors = peer.get_scores(QUERY.split()), cosines(table, QUERY, TEXTS)
    both = zscore(by_words) + 0.15 * zscore(by_vectors)
    for mode, expected in {"bm25": by_words, "dense": by_vectors, "hybrid": both}.items():
        np.testing.assert_allclose(scores(index, QUERY, mode), expected, atol=1e-4)
        assert ids(index, QUERY, mode, 5) == ids(index, QUERY, mode, 300)[:5]
    assert len(ids(index, QUERY, top=300)) == np.count_nonzero(by_words)
    assert index.search(QUERY) == index.search(QUERY, 10, mode="hybrid")
    assert all(hit.text == TEXTS[int(hit.id)] for hit in index.search(QUERY, 300))


def test_a_scan_in_int8_gives_the_best_their_exact_cosines(build, table, monkeypatch):
    for name, value in {"_EXACT_VALUES": 0, "_RESCORED": 20, "_VALUES_AT_ONCE": 100}.items():
        monkeypatch.setattr(dense, name, value)
    found = scores(build([*TEXTS, "unheard"]), QUERY, "dense", np.nan)
    errors = np.abs(found[:-1] - (exact := cosines(table, QUERY, TEXTS)))
    assert errors[np.argsort(-exact)[:10]].max() < 1e-6 < errors.max() < 0.01
    assert np.isnan(found[-1])


def test_terms_are_stems_and_chinese_words_whatever_the_model(build):
    index = build(["The Otters swam.", "to be or not", "北京大学的图书馆", "南京的天气", "the end"])
    assert ids(index, "the OTTER!") == ["0"] and ids(index, "not to be") == ["1"]
    assert ids(index, "大学") == ["2"] and ids(index, "南京") == ["3", "2"]


def test_a_long_document_ranks_by_its_best_passage(build):
    filler = "".join(f"{text}. " for text in TEXTS * 3)
    index = build([long := filler + "An otter, an otter. " * 150 + filler, *TEXTS])
    assert index.info()["passages"] > len(index) + 10
    for mode in ("bm25", "dense", "hybrid"):
        [hit] = index.search("otter", 1, mode=mode)
        assert hit.text == long and "otter" in hit.passage and len(hit.passage) <= 3000
    assert len({*ids(build([filler * 3, *TEXTS], overwrite=True), filler[:2000], top=3)}) == 3


@pytest.mark.parametrize(
    ("text", "end"),
    [("One two three. " * 99, ". "), ("春天来了，花开了。" * 99, "。"), ("x" * 999, "x")],
)
def test_splitting_loses_nothing_and_keeps_sentences_whole(text, end):
    parts = split_text(text, len, 120)
    assert "".join(parts) == text and all(50 < len(x) <= 120 and x.endswith(end) for x in parts)


def test_queries_and_documents_without_known_words(build, caplog):
    index = build(["cat0 cat1", "", "zebra", "cat0 cat1", "sky0"])
    assert len(index) == 5 and ids(index, "cat0 cat1", "dense") == ["0", "3", "4"]
    assert ids(index, "zebra", "hybrid") == ["2"] and ids(index, "cat0 zebra", "hybrid")[0] == "2"
    plain = scores(index, "cat0", "bm25")[[0, 2, 3, 4]], scores(index, "cat0", "dense")[[0, 3, 4]]
    both = np.delete(zscore(plain[0]), 1) + 0.15 * zscore(plain[1])
    np.testing.assert_allclose(scores(index, "cat0", "hybrid"), np.insert(both, 1, [0, 0]), 1e-4)
    assert ids(index, "zebra", "dense") == ids(index, "yak ?", "hybrid") == []
    assert "no word of 'yak ?' is known to the model or in the documents" in caplog.text
    for query, options, said in [
        (" \n", {}, "query is empty"),
        (["cat0"], {}, "must be a string"),
        ("cat0", {"top": 0}, "at least 1"),
        ("cat0", {"mode": "sparse"}, "Unknown mode"),
    ]:
        with pytest.raises(JaxembError, match=said):
            index.search(query, **options)


@pytest.mark.parametrize("name", ["d.jsonl.gz", "d.csv", "d.parquet", "list"])
def test_ids_and_titles_in_each_kind_of_file(name, build, tmp_path):
    columns = {"ID": [7, 9], "key": ["a", "b"], "Title": ["Otter, a", None], "body": ["x\ny", "z"]}
    frame, corpus = pd.DataFrame(columns), tmp_path / name
    if name == "list":
        corpus = frame.to_dict("records")
    elif "json" in name:
        frame.to_json(corpus, orient="records", lines=True)
    else:
        getattr(frame, f"to_{corpus.suffix[1:]}")(corpus)
    found = build(corpus).search("otter z", mode="bm25")
    assert {hit.id: hit.text for hit in found} == {"7": "Otter, a x\ny", "9": "z"}
    assert ids(build(corpus, id_field="key", overwrite=True), "z") == ["b"]


@pytest.mark.parametrize(
    ("corpus", "options", "said"),
    [
        ([{"id": n, "text": "a"} for n in (1, 2, "1")], {}, "'1' is repeated.* 1 and 3"),
        ([{"id": None, "text": "a"}], {}, "item 1 has the id 'None'"),
        ([{"url": "u", "text": "a"}], {"id_field": "key"}, "no field 'key'.*'url'"),
        (["a b"], {"id_field": "key"}, "has no fields"),
        ([" \n", "\n"], {}, "no text"),
    ],
)
def test_a_bad_collection_leaves_nothing_behind(corpus, options, said, build, tmp_path):
    with pytest.raises(JaxembError, match=said):
        build(corpus, **options)
    assert not list(tmp_path.iterdir())


def test_an_index_is_replaced_only_on_request_and_only_by_a_whole_one(build, table, tmp_path):
    build(TEXTS)
    before = snapshot(tmp_path)
    with pytest.raises(JaxembError, match="--overwrite"):
        build(["otter"])
    with pytest.raises(JaxembError, match="repeated"):
        build([{"id": 1, "text": "a"}] * 2, overwrite=True)
    with pytest.raises(JaxembError, match="is no index"):
        jaxemb.index(table, TEXTS, out=tmp_path, overwrite=True)
    assert snapshot(tmp_path) == before
    (tmp_path / "new.txt").write_text("otter\n")
    assert len(build(tmp_path, overwrite=True)) == 1  # The old index is not read as text.
    assert len(snapshot(tmp_path / "index")) == len(before)


def test_damage_is_named(build, tmp_path):
    build(TEXTS)
    [postings] = (folder := tmp_path / "index").glob("*/postings.bin")
    postings.write_bytes(b"\x7f" * postings.stat().st_size)
    with pytest.raises(JaxembError, match="is damaged"):
        jaxemb.load_index(folder).search(QUERY)
    postings.write_bytes(b"")
    with pytest.raises(JaxembError, match=r"postings\.bin is missing or has another length"):
        jaxemb.load_index(folder)
    edit_json(folder / "jaxemb-index.json", format=2)
    with pytest.raises(JaxembError, match="Upgrade"):
        jaxemb.load_index(folder)
    with pytest.raises(JaxembError, match="is not an index"):
        jaxemb.load_index(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        *("word2vec", "glove", "nnlm"),
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("elmo", "gpt", "tuned-bert")),
    ],
)
def test_an_index_holds_its_model_and_can_be_moved(name, tmp_path):
    run, texts = shutil.copytree(HERE / "format-1" / name, tmp_path / "run"), LINES[:4]
    expected = cosines(jaxemb.load(run), "The cats", texts)
    jaxemb.index(run, texts, out=tmp_path / "index")
    shutil.rmtree(run)
    index = jaxemb.load_index((tmp_path / "index").rename(tmp_path / "moved"))
    np.testing.assert_allclose(scores(index, "The cats", "dense"), expected, atol=1e-4)


def test_a_table_of_subwords_keeps_its_tokenizer(tmp_path):
    vocabulary = Vocabulary.load(HERE / "format-1/bert/tokenizer")
    vectors = np.random.default_rng(0).normal(size=(len(vocabulary), 8))
    model = jaxemb.Model.from_vectors(vocabulary, vectors)
    found = scores(jaxemb.index(model, LINES[:4], out=tmp_path / "i"), "catmat", "dense")
    np.testing.assert_allclose(found, cosines(model, "catmat", LINES[:4]), atol=1e-5)


@pytest.mark.slow
def test_a_model_with_a_limit_reads_a_passage_to_its_end(tmp_path, caplog):
    jaxemb.load(HERE / "format-1/bert").export(tmp_path / "st", "sentence-transformers")
    start = "the dog sat. " * 60
    index = jaxemb.index(tmp_path / "st", [start, start + "cat " * 200], out=tmp_path / "i")
    first, second = index.search("cat cat cat cat", mode="dense")
    assert first.id == "1" and first.score > second.score + 1e-3 and "cut" not in caplog.text


def test_the_command_line(cli, ask, finished_run):
    records = [{"_id": "a\x1b[2J", "text": "cat1\n\x1b[0m"}, {"_id": "b", "text": "sky1"}]
    Path("d.jsonl").write_text("\n".join([*map(json.dumps, records), "{"]))
    status, _, err = cli("index", finished_run, "d.jsonl", "--out", "i")
    assert status == 2 and "d.jsonl, line 3" in err
    made = ask("index", finished_run, "d.jsonl", "--out", "i", "--lenient")
    assert (made["documents"], made["dim"]) == (2, jaxemb.load(finished_run).dim)
    [hit] = ask("search", "i", "sky2", "--top", 1)
    assert hit.keys() == {"id", "score", "text", "passage"} and hit["id"] == "b"
    assert ask("search", "i", "sky2", "--mode", "bm25") == []
    status, out, _ = cli("search", "i", "cat1", "cat2")
    assert status == 0 and "\x1b" not in out and len(out.splitlines()) == 2


def test_the_vectors_weigh_more_among_longer_passages(build):
    index = build([text * 9 for text in TEXTS])
    words, vectors, both = (scores(index, QUERY, mode) for mode in ("bm25", "dense", "hybrid"))
    np.testing.assert_allclose(both, zscore(words) + 0.25 * zscore(vectors), atol=1e-4)


def test_of_a_beir_folder_only_the_corpus_is_read(build, tmp_path):
    (tmp_path / "beir/qrels").mkdir(parents=True)
    for name in ("corpus", "queries"):
        (tmp_path / f"beir/{name}.jsonl").write_text(json.dumps({"_id": name, "text": "otter"}))
    assert ids(build(tmp_path / "beir"), "otter") == ["corpus"]
