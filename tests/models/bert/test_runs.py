import functools

import jax
import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.models.bert.data import Pairs
from jaxemb.models.bert.objective import Alphabet, bert_loss, mask_batch
from tests.helpers import read_metrics, topic_lines

pytestmark = pytest.mark.slow


def documents(count, seed):
    """Each keeps to one topic, which helps with both tasks."""
    lines = topic_lines(count, seed=seed)
    return [part for line in lines for part in (line[:29], line[30:], "")]


@pytest.fixture(scope="module")
def run(made_once):
    settings = {"devices": 1, "layers": 1, "dim": 32, "context": 16, "steps": 1500, "dropout": 0}
    settings |= {"valid_every": 500, "batch_size": 32, "whole_words": True}
    settings |= {"valid": documents(200, 1), "preset": "tiny"}
    return made_once(
        "bert", lambda out: jaxemb.train("bert", documents(2000, 0), out=out, **settings)
    )


@pytest.mark.thorough
def test_both_tasks_are_learnt_and_logged(run):
    model = jaxemb.load(run)
    rows = {row["metric"]: row["score"] for row in model.evaluate(masked=documents(200, 1))}
    assert rows["masked_loss"] < rows["unigram_baseline"] - 1
    assert rows["next_sentence_accuracy"] > 0.75  # At best 7/8: a random pair may share its topic.
    assert {name: model.summary[f"valid_{name}"] for name in rows} == pytest.approx(rows, rel=1e-4)
    last = read_metrics(run, "epoch")[-1]
    assert last["loss"] == pytest.approx(last["masked_loss"] + last["next_sentence_loss"])
    assert last["random_pairs"] == pytest.approx(0.5, abs=0.05) and last["masked_accuracy"] > 0.2


def test_each_mask_is_filled_from_its_own_surroundings(run):
    text = "cat1 [MASK] cat2 " + "cat0 " * 20 + "sky0 " * 20 + "sky1 [MASK]"
    first, second = jaxemb.load(run).fill_mask(text, top=1)
    assert (first[0].token, second[0].token) == ("cat0", "sky0")
    with pytest.raises(JaxembError, match="has no mask"):
        jaxemb.load(run).fill_mask("cat1 [mask]")


def test_its_export_does_the_same_in_transformers(peers, run, tmp_path):
    model = jaxemb.load(run)
    theirs, tokenizer = peers.load(model.export(tmp_path, "hf"), "AutoModelForPreTraining")
    logits = peers.run(theirs, [tokenizer("Tea1 [MASK]").input_ids]).prediction_logits
    [[filler]] = model.fill_mask("Tea1 [MASK]", top=1)
    assert filler.score == pytest.approx(float(logits[0, 2].softmax(-1).max()), rel=1e-4)


def test_the_loss_is_that_of_transformers_from_the_masked_positions_alone(peers, bert_folder):
    trained = (ours := jaxemb.load(bert_folder))._weights.trained
    config, (module, variables) = trained.config, ours.flax()
    alphabet = Alphabet.of(trained.vocabulary.subwords, config.rows)
    tokens = np.random.default_rng(0).integers(len(ours), size=(3, 40))
    lengths, labels, segments = np.array([40, 17, 0]), np.array([1, 0, 1]), np.ones((3, 40), int)
    batch = Pairs(tokens, segments, tokens > 0, lengths, labels > 0, lengths)
    keys = jax.random.split(jax.random.key(0), 3)
    sums = jax.jit(functools.partial(bert_loss, module))
    arguments = (variables["params"], mask_batch(config, alphabet, batch, keys))
    found = sums(*arguments)
    assert f"x40x{config.rows}x" not in (code := sums.lower(*arguments).as_text())
    assert f"3x6x{config.rows}x" in code

    masked, real = mask_batch(config, alphabet, batch, keys), np.arange(40) < lengths[:, None]
    targets, used = np.full((3, 40), -100), np.asarray(masked.loss_mask)
    targets[used.nonzero()[0], masked.positions[used]] = masked.targets[used]
    assert (targets[targets >= 0] > 4).all() and (targets[~real] < 0).all()  # No special, no pad.
    inputs = {"attention_mask": real, "token_type_ids": segments, "next_sentence_label": labels}
    inputs = {name: value[:2] for name, value in (inputs | {"labels": targets}).items()}
    theirs = peers.run(
        peers.load(bert_folder, "AutoModelForPreTraining")[0], masked.inputs[:2], **inputs
    )
    loss = sum(np.divide(*found[name]) for name in ("masked_loss", "next_sentence_loss"))
    assert loss == pytest.approx(float(theirs.loss), rel=1e-5)


def test_init_gives_a_model_without_heads_new_ones(peers, tmp_path, caplog):
    parent = peers.save_bert(tmp_path / "parent", "BertModel")
    settings = {
        "init": parent,
        "steps": 2,
        "devices": 1,
        "learning_rate": 1e-7,
        "next_sentence": False,
    }
    model = jaxemb.train("bert", ["The river. A bank.", ""] * 9, remat=True, **settings)
    assert model.summary["new_parts"] == ["masked_head", "next_sentence"]
    assert "start afresh: masked_head" in caplog.text
    texts = ["the bank"]
    np.testing.assert_allclose(model.embed(texts), jaxemb.load(parent).embed(texts), atol=1e-4)
    assert len(model.fill_mask("the [MASK]", top=1000)[0]) == len(model)  # And no spare row.
    config = (model.export(tmp_path / "out", "hf") / "config.json").read_text()
    assert "BertForMaskedLM" in config and peers.load(tmp_path / "out", "AutoModelForMaskedLM")
