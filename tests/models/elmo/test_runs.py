import numpy as np
import pytest

import jaxemb
from jaxemb.distributed import parallel
from jaxemb.models.elmo.config import ELMoConfig
from jaxemb.runs.checkpoints import restore_params
from jaxemb.runs.directory import Run
from jaxemb.tokenizers.vocabulary import Vocabulary, unigram_loss
from tests.helpers import topic_lines
from tests.models.elmo import oracle

SHAPE = {"word_length": 10, "filters": "2:16,4:16", "highways": 0, "layers": 1}


def with_bank(lines):
    """`bank` has two meanings: it is a word of two topics."""
    return [line.replace("cat1", "bank").replace("car1", "bank") for line in lines]


@pytest.fixture(scope="module")
def run(made_once):
    lines = [*with_bank(topic_lines()), "a rarity"]
    settings = {"preset": "tiny", "min_count": 2, "negative": 16, "devices": 1} | SHAPE
    return made_once("elmo", lambda out: jaxemb.train("elmo", lines, out=out, **settings))


@pytest.fixture(scope="module")
def model(run):
    return jaxemb.load(run)


@pytest.fixture(scope="module")
def stored(run, model):
    return restore_params(Run(run)), ELMoConfig(**model.info()["config"])


def test_each_directions_perplexity_is_exact_and_beats_word_frequencies(run, model, stored):
    lines = [*with_bank(topic_lines(12, seed=1)), "", "tea0 " * 20 + "unheard"]
    [row] = model.evaluate(perplexity=lines)
    ids, split = {word: n for n, word in enumerate(model.words)}, [line.split() for line in lines]
    expected = {way: oracle.perplexity(*stored, ids, way, split) for way in ("forward", "backward")}
    assert {s["section"]: s["score"] for s in row["sections"]} == pytest.approx(expected, rel=1e-4)
    assert row["score"] == pytest.approx(np.prod([*expected.values()]) ** 0.5, rel=1e-4)
    assert (row["covered"], row["total"]) == (12 * 13 + 22, 12 * 13 + 23)
    assert row["score"] < 16 < np.exp(unigram_loss(Vocabulary.load(Run(run).tokenizer).counts))


def test_a_text_has_the_same_vectors_alone_and_among_others(model, stored):
    odd = ["", "a-word-of-far-more-than-ten-bytes", "苹果树苹果", "Cat0"]
    texts = [["hello"], ["cat0", "cat2"] * 20, [], odd, *(line.split() for line in topic_lines(30))]
    together = model.embed(texts, pool="word", layer="all")
    for words, found in zip(texts[:6], together, strict=False):
        expected = oracle.layers(*stored, [word.lower() for word in words])
        np.testing.assert_allclose(found, expected, atol=2e-5)
    means = model.embed(texts)
    np.testing.assert_allclose(means[1], together[1][:, -1].mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(means[0], model.embed(["hello"])[0], atol=1e-5)
    assert not means[2].any()


def test_many_texts_go_to_every_device_and_come_back_in_order(model, stored, monkeypatch):
    used, place = [], parallel.one_for_each
    monkeypatch.setattr(
        parallel, "one_for_each", lambda tree, on: used.append(on) or place(tree, on)
    )
    texts = [line.split()[: n % 9] for n, line in enumerate(topic_lines(200))]
    words, means = model.embed(texts, pool="word"), model.embed(texts)
    assert list(map(len, used)) == [4, 4]
    for n in range(1, 200, 18):
        np.testing.assert_allclose(words[n], oracle.layers(*stored, texts[n])[:, -1], atol=2e-5)
    expected = [found.sum(axis=0) / max(len(found), 1) for found in words]
    np.testing.assert_allclose(means, expected, atol=1e-5)


def test_an_export_embeds_as_the_run_does_with_no_edits(run, model, cli):
    status, _, err = cli("export", run, "folder", "--format", "elmo")
    assert status == 0 and "AllenNLP needs --word-length 50" in err
    texts, exported = ["Cat0, an extraordinarily long word", ["", "bank"]], jaxemb.load("folder")
    np.testing.assert_array_equal(exported.embed(texts), model.embed(texts))
    assert exported.neighbors("cat0", 1)[0].word == model.neighbors("cat0", 1)[0].word


def test_a_word_outside_the_vocabulary_has_a_vector(model, tmp_path):
    assert "cat00" not in model
    np.testing.assert_allclose(model["cat00"], model.embed(["cat00"])[0], atol=1e-5)
    assert model.neighbors("cat00", 1)[0].word in model
    (pairs := tmp_path / "pairs.txt").write_text("cat00 cat0 9\ncat00 sky0 1\ncat0 苹果 1\n")
    assert model.evaluate(similarity=pairs)[0]["covered"] == 2


@pytest.mark.slow
@pytest.mark.thorough
def test_text_in_a_script_that_was_never_learnt_is_reported(model, caplog):
    model.embed(["cat00 苹果"])
    assert "1 of 2 words have characters that the model was not trained on" in caplog.text


def test_context_tells_the_two_banks_apart(model):
    lines = [line for line in topic_lines(120, seed=2) if "cat1" in line or "car1" in line]
    found = model.senses("bank", with_bank(lines), groups=2)
    agree = np.mean([sense["group"] == ("cat1" in lines[sense["index"]]) for sense in found])
    assert len(found) == len(lines) and max(agree, 1 - agree) > 0.9


@pytest.mark.slow
def test_plain_word_embeddings_train_and_embed(tmp_path, caplog):
    settings = {"encoder": "words", "layers": 1, "steps": 100, "devices": 1}
    model = jaxemb.train("elmo", topic_lines(), out=tmp_path / "run", preset="tiny", **settings)
    assert model.summary["loss"] < 3
    first, second, known = model.embed([["unheard"], ["of"], ["cat0"]])
    assert (first == second).all() and (first != known).any()
    assert "2 of 3 words are outside the vocabulary" in caplog.text
    with pytest.raises(jaxemb.UnknownWordError):
        model["unheard"]
    with pytest.raises(jaxemb.JaxembError, match="--encoder words"):
        model.export(tmp_path / "folder", "elmo")
    assert not (tmp_path / "folder").exists()
