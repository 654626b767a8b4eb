"""`finetune --task embed`."""

import json

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score

import jaxemb
from jaxemb import JaxembError
from jaxemb.vectors.table import unit
from tests.helpers import edit_json, read_metrics

GROUPS = {"cat": 0, "car": 1, "tea": 0, "sky": 1}  # Only training can tell these.
STILL = {"task": "embed", "steps": 1, "learning_rate": 1e-9, "devices": 1}


def texts(topics, seed):
    rng = np.random.default_rng(seed)
    return [" ".join(f"{t}{n}" for n in rng.integers(6, size=rng.integers(3, 7))) for t in topics]


def rated(count, seed):
    first, second = np.random.default_rng(seed).choice([*GROUPS], (2, count))
    ratings = [float(GROUPS[a] == GROUPS[b]) for a, b in zip(first, second, strict=True)]
    return list(zip(texts(first, seed), texts(second, seed + 1), ratings, strict=True))


def triples(count, seed=0):
    topics = [*GROUPS] * (count // 4 + 1)
    sides = (texts(topics[n : n + count], seed + n) for n in range(3))
    return list(zip(*sides, strict=True))


def cosines(model, first, second, width=None, prompts=(None, None)):
    a, b = (
        model.embed(t, prompt=p)[:, :width] for t, p in zip((first, second), prompts, strict=True)
    )
    return unit(a) @ unit(b).T


def ranking_loss(model, rows, **options):
    queries, *documents = zip(*rows, strict=True)
    found = cosines(model, queries, [text for column in documents for text in column], **options)
    return -log_softmax(20 * found, axis=1).diagonal().mean()


def first_loss(model, rows, **settings):
    tuned = jaxemb.finetune(model, train=rows, dev=rows, batch_size=len(rows), **STILL | settings)
    return tuned.summary["loss"]


@pytest.mark.parametrize(
    "name",
    ["word2vec", "bert", *(pytest.param(n, marks=pytest.mark.slow) for n in ("gpt", "elmo"))],
)
def test_the_loss_is_that_of_the_vectors_that_embed_gives(source, name):
    model, rows = jaxemb.load(source(name)), triples(6)
    expected = np.mean([ranking_loss(model, rows, width=width) for width in (None, 8)])
    assert first_loss(model, rows, matryoshka_dims="8", dropout=0) == pytest.approx(expected, 1e-3)


def test_rated_pairs_take_cosent_and_are_scored_by_spearman(source):
    model, rows = jaxemb.load(source("word2vec")), rated(12, 0)
    first, second, ratings = map(np.array, zip(*rows, strict=True))
    found = cosines(model, first.tolist(), second.tolist()).diagonal()
    gaps = (found[:, None] - found)[ratings[:, None] < ratings]
    tuned = jaxemb.finetune(model, train=rows, dev=rows, scale=5, **STILL)
    assert tuned.summary["loss"] == pytest.approx(logsumexp([0, *5 * gaps]), rel=1e-4)
    assert tuned.summary["dev"][0]["score"] == pytest.approx(spearmanr(found, ratings)[0])


def test_another_answer_to_the_same_query_is_no_negative(source):
    model, [(q, a, b), (r, c, _)] = jaxemb.load(source("word2vec")), triples(2)
    each = [(q, [a, c]), (q, [b, c]), (r, [c, a, b])]
    expected = np.mean([-log_softmax(20 * cosines(model, [x], own)[0])[0] for x, own in each])
    assert first_loss(model, [(q, a), (q, b), (r, c)]) == pytest.approx(expected, abs=1e-4)


def test_texts_of_a_class_are_ranked_among_the_others(source):
    model, classes = jaxemb.load(source("word2vec")), np.array(["x", "y", "z"] * 4)
    rows = list(zip(lines := texts([*GROUPS] * 3, 0), classes.tolist(), strict=True))
    others = ~np.eye(12, dtype=bool)
    sides = (classes[:, None] == classes)[others], cosines(model, lines, lines)[others]
    expected = ndcg_score(*(side.reshape(12, 11) for side in sides), k=10)
    [row, _] = jaxemb.finetune(model, train=rows, dev=rows, **STILL).summary["dev"]
    assert (row["metric"], row["score"]) == ("ndcg@10", pytest.approx(expected))


@pytest.mark.slow
def test_devices_and_the_gradient_cache_change_nothing(source):
    """Every query meets all the batch's documents, however the batch is divided."""
    rows, settings = triples(22), {"epochs": 3, "batch_size": 14, "learning_rate": 1e-3}
    plain, split = (
        jaxemb.finetune(source("bert"), task="embed", train=rows, dev=rows, **settings, **how)
        for how in ({"devices": 1, "accumulate": 1}, {"devices": 4, "accumulate": 2})
    )
    assert split.summary["loss"] == pytest.approx(plain.summary["loss"], rel=1e-4)
    before, after = (model.embed(rows[0]) for model in (jaxemb.load(source("bert")), plain))
    assert np.abs(after - before).max() > 0.01
    np.testing.assert_allclose(split.embed(rows[0]), after, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["word2vec", "bert", "gpt", "elmo"])
def test_every_kind_of_model_learns_and_keeps_what_it_learnt(source, name, tmp_path, stop_after):
    arguments = {"task": "embed", "train": rated(128, 0), "dev": rated(40, 5), "out": tmp_path}
    arguments |= {"epochs": 20, "batch_size": 32, "learning_rate": 0.02, "devices": 1}
    stop_after(40)
    with pytest.raises(KeyboardInterrupt):
        jaxemb.finetune(source(name), checkpoint_every=40, **arguments)
    [score, _] = jaxemb.finetune(source(name), **arguments).summary["dev"]
    assert read_metrics(tmp_path, "valid")[0]["spearman"] < 0.6 and score["score"] > 0.8
    first, second, ratings = zip(*arguments["dev"], strict=True)
    found = cosines(model := jaxemb.load(tmp_path), first, second).diagonal()
    assert spearmanr(found, ratings)[0] == pytest.approx(score["score"], abs=1e-3)
    with pytest.raises(JaxembError, match="embed"):
        model.predict(["cat1"])


@pytest.mark.slow
@pytest.mark.parametrize("pools_prompt", [True, False])
def test_a_sentence_model_keeps_its_pooling_and_prompts_and_exports(
    peers, bert_folder, tmp_path, pools_prompt
):
    library = pytest.importorskip("sentence_transformers")
    from tests.huggingface.test_sentences import ABOUT, save

    save(library, bert_folder, folder := tmp_path / "in", ("cls", "max", "weightedmean"))
    edit_json(folder / ABOUT, prompts={"query": "the ", "document": "bank river "})
    edit_json(folder / "1_Pooling/config.json", include_prompt=pools_prompt)
    rows = [("a b", "c the d"), ("river", "e, f g h i j k l m n o p q"), ("苹果", "x y")]
    expected = ranking_loss(jaxemb.load(folder), rows, prompts=("query", "document"))
    settings = STILL | {"steps": 5, "learning_rate": 1e-2, "valid_every": 5}
    tuned = jaxemb.finetune(folder, train=rows, dev=rows, out=tmp_path / "run", **settings)
    assert read_metrics(tmp_path / "run", "step")[0]["loss"] == pytest.approx(expected, rel=1e-3)
    found = tuned.embed(peers.TEXTS, prompt="query")
    assert np.abs(found - jaxemb.load(folder).embed(peers.TEXTS, prompt="query")).max() > 0.01
    out = tuned.export(tmp_path / "out", "sentence-transformers", dim=3)
    theirs = library.SentenceTransformer(str(out), device="cpu").encode_query(peers.TEXTS)
    np.testing.assert_allclose(theirs, found[:, :3], atol=1e-5)


def test_a_beir_folder_trains_a_table_whose_first_values_stand_alone(source, ask, tmp_path):
    (tmp_path / "beir/qrels").mkdir(parents=True)
    for name, column in zip(("queries", "corpus"), zip(*triples(8), strict=True), strict=False):
        records = (json.dumps({"_id": f"{name}{n}", "text": t}) for n, t in enumerate(column))
        (tmp_path / f"beir/{name}.jsonl").write_text("\n".join(records))
    judged = "".join(f"queries{n}\tcorpus{n}\t1\n" for n in range(8))
    (tmp_path / "beir/qrels/train.tsv").write_text(judged)
    flags = "--task embed --train beir:train --dev beir:train --matryoshka-dims 8 --devices 1"
    rows = ask("finetune", source("word2vec"), *flags.split(), "--out", "run", "--epochs", 60)
    assert [row["metric"] for row in rows] == ["ndcg@10", "mrr@10", "ndcg@10_8"]
    before, after = (
        ask("evaluate", model, "--retrieval", "beir:train")[0]["score"]
        for model in (source("word2vec"), "run")
    )
    assert after == pytest.approx(rows[0]["score"]) and after > before + 0.2
    ask("export", "run", "narrow.npz", "--dim", 8)
    np.testing.assert_array_equal(
        jaxemb.load("narrow.npz").vectors, jaxemb.load("run").vectors[:, :8]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": True}, "nothing to train"),
        ({"batch_size": 1}, "raise --batch-size"),
        ({"matryoshka_dims": "64"}, "64"),
        ({"matryoshka_dims": "half"}, "comma-separated dimensions"),
        ({"train": [{"query": q, "positive": "tea1"} for q in "ab"]}, "two different second texts"),
        ({"train": [("cat1", "tea1", 1), ("cat2", "tea2", 1)]}, "remove that column"),
    ],
)
def test_a_mistake_is_refused(source, settings, message):
    with pytest.raises(JaxembError, match=message):
        jaxemb.finetune(
            source("word2vec"), **STILL | {"train": triples(4), "dev": triples(4)} | settings
        )
