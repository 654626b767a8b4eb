"""`duplicates`, against scikit-learn's cosines and a plain loop."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics.pairwise import cosine_similarity

import jaxemb
from jaxemb import JaxembError
from jaxemb.retrieval import dense, duplicates, word_sets
from tests.helpers import manual_blocks
from tests.stored.make import HERE

WORDS = [f"w{n}" for n in range(2000)]
CHINESE = ["北京大学", "的", "图书馆", "今天", "开门", "南京", "天气", "。"]


def table_of(offset):
    words = [*WORDS, *CHINESE]
    vectors = np.random.default_rng(0).normal(size=(len(words), 64)) + offset
    return jaxemb.Model.from_vectors(words, vectors)


@pytest.fixture(scope="module")
def table():
    return table_of(0)


def random_texts(count, length, seed=0):
    return list(map(" ".join, np.random.default_rng(seed).choice(WORDS, (count, length))))


def edited_texts(count):
    """Half are edits of earlier ones, which may be edits too. Some words are unknown."""
    rng, texts = np.random.default_rng(1), random_texts(count // 2, 14)
    while len(texts) < count:
        words = texts[rng.integers(len(texts))].split()
        for at in rng.integers(14, size=rng.integers(4)):
            words[at] = rng.choice([f"w{rng.integers(2000)}", f"x{rng.integers(5)}"])
        texts.append(" ".join(words))
    return rng.permutation(texts).tolist()


def all_scores(model, texts, shared=0.0):
    scores, sets = cosine_similarity(model.embed(texts)), [{*text.split()} for text in texts]
    for i, j in zip(*np.nonzero(scores > 0.5), strict=True):
        size, unknown = len(sets[i]) + len(sets[j]), sum(w[0] == "x" for w in sets[i] ^ sets[j])
        scores[i, j] *= (1 - unknown / size) * (2 * len(sets[i] & sets[j]) / size >= shared)
    return scores


def plain_loop(scores, threshold):
    groups = {}
    for n, row in enumerate(scores):
        best = max(groups, key=row.__getitem__, default=None)
        groups.setdefault(n if best is None or row[best] < threshold else best, []).append(n)
    return {tuple(own): scores[own[0], own].min() for own in groups.values() if own[1:]}


def numbered(groups):
    return {tuple(map(int, group.ids)): group.score for group in groups}


def found(*arguments, **options):
    return sorted(numbered(jaxemb.duplicates(*arguments, **options)))


@pytest.mark.parametrize(("offset", "threshold"), [(0, 0.7), (0, 0.9), (0, None), (1, None)])
def test_a_small_collection_gets_the_exact_answer(offset, threshold, monkeypatch):
    monkeypatch.setattr(word_sets, "_BATCH_CHARACTERS", 3000)
    monkeypatch.setattr(word_sets, "_REMEMBERED_WORDS", 500)
    model, texts = table_of(offset), edited_texts(300)
    groups = jaxemb.duplicates(model, texts, threshold=threshold)
    expected = plain_loop(all_scores(model, texts, 0 if threshold else 0.8), threshold or 0.9)
    assert len(expected) > 40 and numbered(groups) == pytest.approx(expected, abs=1e-5)
    assert [group.score for group in groups] == sorted(numbered(groups).values(), reverse=True)
    assert all(group.texts == [texts[int(id_)] for id_ in group.ids] for group in groups)


def test_cells_find_nearly_all_and_nothing_else(table, monkeypatch):
    monkeypatch.setattr(duplicates, "_MOST_IN_A_CELL", 500)
    scores = all_scores(table, texts := edited_texts(1200))
    groups = numbered(jaxemb.duplicates(table, texts, threshold=0.8))
    members = [n for own in groups for n in own]
    assert len(members) == len({*members})
    for own, score in groups.items():
        assert score >= 0.8 and score == pytest.approx(scores[own[0], own].min(), abs=1e-5)
    exact = plain_loop(scores, 0.8)
    assert len(exact.keys() & groups.keys()) > 0.97 * len(exact)


@pytest.mark.parametrize("most", [40, 1000])
def test_small_steps_do_not_chain_unlike_texts(table, most, monkeypatch):
    monkeypatch.setattr(duplicates, "_MOST_IN_A_CELL", most)
    cosines = cosine_similarity(
        table.embed(texts := [" ".join(WORDS[n:][:30]) for n in range(200)])
    )
    groups = found(table, texts, threshold=0.9)
    assert all(cosines[own[0], own].min() >= 0.9 for own in groups)
    assert sum(map(len, groups)) > 190 and max(map(len, groups)) < 10


def test_many_copies_are_one_group_and_are_embedded_once(table, monkeypatch):
    embedded, write = [], dense.write_vectors

    def counting(columns, passages, encoder):
        embedded.extend(passages)
        return write(columns, embedded, encoder)

    monkeypatch.setattr(duplicates, "write_vectors", counting)
    assert found(table, ["w1 w2", "w3", " w1\tw2\n"] * 3000) == [
        tuple(n for n in range(9000) if n % 3 != 1),
        tuple(range(1, 9000, 3)),
    ]
    assert embedded == ["w1 w2", "w3"]


def test_variants_that_overflow_a_cell_are_one_group(table, monkeypatch):
    monkeypatch.setattr(duplicates, "_MOST_IN_A_CELL", 50)
    texts = [f"{' '.join(WORDS[:30])} x{n}" for n in range(300)]
    assert found(table, texts + random_texts(50, 9)) == [tuple(range(300))]


def test_texts_without_a_vector_match_their_copies_alone(table, caplog):
    texts = ["yak", "", "gnu", "w1", "yak", None, "  ", "?", "!"]
    assert numbered(jaxemb.duplicates(table, texts, threshold=0.1)) == {(0, 4): 1, (1, 5, 6): 1}
    assert "4 of the 5 distinct texts" in caplog.text
    assert found(table, ["yak", "gnu"]) == found(table, ["w1"]) == []


def test_unknown_words_count_unless_both_texts_have_them(table):
    texts = ["w1 yak", "w1 gnu", "W1, Yak!", "w1 天安门", "w1 长城"]
    assert numbered(jaxemb.duplicates(table, texts, threshold=1)) == {(0, 2): 1}
    assert jaxemb.duplicates(table, texts[:2], threshold=0.4)[0].score == pytest.approx(0.5)


def test_chinese(table):
    texts = ["北京大学的图书馆今天开门。", "南京今天的天气。", "今天北京大学的图书馆开门。"]
    [group] = jaxemb.duplicates(table, texts)
    assert group.ids == ["0", "2"]
    assert group.score == pytest.approx(cosine_similarity(table.embed(texts))[0, 2], abs=1e-5)


def test_long_documents_are_compared_whole(monkeypatch):
    monkeypatch.setattr(dense, "_VALUES_AT_ONCE", 400)
    a, b, c, d = (" ".join(WORDS[n : n + 450]) + "\n\n" for n in range(0, 1800, 450))
    texts = [a + b + c, a + d, "w1", a + b + c.replace("w1000 ", ""), a]
    assert found(table_of(1), texts) == found(table_of(0), texts, threshold=0.9) == [(0, 3)]


@pytest.mark.parametrize(("offset", "expected"), [(0, [(30, 31)]), (1, [])])
def test_a_sentence_model_is_trusted_unless_its_vectors_are_alike(offset, expected, monkeypatch):
    vectors = table_of(offset).vectors[:2000].copy()
    vectors[1] = vectors[0]
    model = jaxemb.Model.from_vectors(WORDS, vectors)
    encoder = model._encoder()._replace(is_sentence_model=True)
    monkeypatch.setattr(model, "_encoder", lambda: encoder)
    assert found(model, [*random_texts(30, 20), "w0", "w1"]) == expected


@pytest.mark.parametrize(
    "name", ["word2vec", *(pytest.param(x, marks=pytest.mark.slow) for x in ("elmo", "bert"))]
)
def test_a_run_gives_its_cosines(name):
    model, texts = jaxemb.load(HERE / "format-1" / name), ["the cat sat", "the dog sat"]
    [group] = jaxemb.duplicates(model, texts, threshold=0.01)
    assert group.score == pytest.approx(cosine_similarity(model.embed(texts))[0, 1], abs=1e-4)
    assert found(model, ["the cat 龘", "the cat 龖"], threshold=0.9999) == []


def test_an_index_gives_the_same_and_embeds_nothing(table, tmp_path, monkeypatch):
    texts = ["", "yak", *edited_texts(100), "yak", *2 * random_texts(1, 1500), " ".join(WORDS)]
    texts.append(" ".join(WORDS[1:]))
    index = jaxemb.index(table, texts, out=tmp_path / "i")
    expected = jaxemb.duplicates(table, texts)
    loose = jaxemb.duplicates(table, texts, threshold=0.6)
    monkeypatch.delattr(duplicates, "write_vectors")
    assert index.duplicates() == jaxemb.duplicates(tmp_path / "i") == expected
    assert jaxemb.duplicates(index, threshold=0.6) == loose != expected
    with pytest.raises(JaxembError, match="Leave out CORPUS"):
        jaxemb.duplicates(index, texts)
    shutil.rmtree(tmp_path / "i")
    with pytest.raises(JaxembError, match="Open it again"):
        index.duplicates()


def test_a_pandas_column_is_numbered_by_position(table):
    assert found(table, pd.Series(["w1", np.nan, "w2", "w1"], index=[9, 7, 5, 3])) == [(0, 3)]


@pytest.mark.parametrize("threshold", [0, -1, 90, float("nan"), "0.9"])
def test_a_threshold_must_be_a_cosine(table, threshold):
    with pytest.raises(JaxembError, match="--threshold is a cosine"):
        jaxemb.duplicates(table, ["w1"], threshold=threshold)


def test_the_command_line(cli, ask, table):
    table.export("table.npz")
    rows = [("a\x1b[2J", "w1", "w2"), ("b", "", "w3"), *((f"c{n}", "", "w1 w2") for n in range(11))]
    records = (json.dumps({"key": key, "title": title, "body": body}) for key, title, body in rows)
    Path("d.jsonl").write_text("\n".join(records))
    given = "table.npz", "d.jsonl", "--id-field", "key", "--text-field", "body"
    expected = [{"ids": [key for key, *_ in rows if key != "b"], "score": 1}]
    ask("index", *given, "--out", "i")
    assert ask("duplicates", *given) == ask("duplicates", "i", "--threshold", 0.5) == expected
    out = cli("duplicates", "i")[1]
    assert "1.000  12 texts" in out and "w1 w2" in out and "2 more" in out and "\x1b" not in out
    status, _, err = cli("duplicates", "table.npz")
    assert status == 2 and "CORPUS" in err


def test_the_manuals_example_drops_the_copies(table):
    frame = pd.DataFrame({"text": ["w1", "w2", "w1", "w3"]}, index=[3, 2, 1, 0])
    [example] = (one for one in manual_blocks("notebooks.md", "python") if "duplicates" in one)
    exec(example, names := {"jaxemb": jaxemb, "frame": frame, "model": table})
    assert names["frame"]["text"].tolist() == ["w1", "w2", "w3"]
