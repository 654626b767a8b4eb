"""DistilBERT, MPNet, RoBERTa and XLM-R, against transformers."""

import json

import jax
import numpy as np
import pytest
from scipy.special import softmax

import jaxemb
from jaxemb import JaxembError
from jaxemb.finetuning.config import FinetuneConfig
from jaxemb.finetuning.files.examples import Example, Examples
from jaxemb.finetuning.model import TaskModel
from jaxemb.finetuning.packing import in_buckets
from jaxemb.finetuning.sequences import pack
from jaxemb.models.bert.finetuning import backbone
from jaxemb.nn.attention import by_distance
from jaxemb.task import Task
from tests.helpers import edit_json

STEMS = ("DistilBert", "MPNet", "Roberta", "XLMRoberta")
FIRST, SECOND = "the river bank", "a bank, the loan"


def means(peers, folder, texts):
    model, tokenizer = peers.load(folder, "AutoModelForMaskedLM")
    return [peers.states(model, ids).mean(axis=0) for ids in tokenizer(texts).input_ids]


@pytest.mark.parametrize("stem", STEMS)
def test_it_gives_the_states_of_transformers_and_is_exported_as_it_came(peers, tmp_path, stem):
    settings = {"activation" if stem == "DistilBert" else "hidden_act": "relu"}
    folder = peers.save_relative(tmp_path / "in", stem, **settings)
    texts = [*peers.TEXTS, "the <pad> river <pad> bank ", ""]  # Padding takes no position.
    ours, expected = jaxemb.load(folder), means(peers, folder, texts)
    np.testing.assert_allclose(ours.embed(texts, layer="all"), expected, atol=1e-5)

    model, tokenizer = peers.load(folder, "AutoModelForMaskedLM")
    ids = tokenizer(text := f"the{tokenizer.mask_token} bank").input_ids
    logits = peers.run(model, [ids]).logits[0].numpy()
    [[best]] = ours.fill_mask(text, top=1)
    assert best.score == pytest.approx(
        softmax(logits[ids.index(tokenizer.mask_token_id)]).max(), abs=1e-5
    )

    again, its_tokenizer = peers.load(ours.export(tmp_path / "out", "hf"), "AutoModelForMaskedLM")
    assert type(again) is type(model)
    assert its_tokenizer(FIRST, SECOND).input_ids == tokenizer(FIRST, SECOND).input_ids
    np.testing.assert_allclose(peers.run(again, [ids]).logits[0], logits, atol=1e-6)


def test_mpnets_bias_and_attention_are_those_of_transformers(peers, tmp_path):
    folder = peers.save_relative(tmp_path, "MPNet", "Model")
    model, tokenizer = peers.load(folder)
    table = model.encoder.relative_attention_bias.weight.numpy()
    expected = model.encoder.compute_position_bias(peers.torch.zeros(1, 200, 1))[0]
    np.testing.assert_array_equal(by_distance(table, 200), expected)
    weights = model(**tokenizer(SECOND, return_tensors="pt"), output_attentions=True).attentions
    np.testing.assert_allclose(
        jaxemb.load(folder).attention(SECOND).weights, np.concatenate(weights), atol=1e-5
    )


@pytest.mark.parametrize("stem", ["MPNet", "Roberta"])
def test_older_files_that_name_no_special_tokens_are_read_alike(peers, tmp_path, stem):
    tokenizer = peers.relative_tokenizer(stem)
    folder = peers.save_relative(tmp_path, stem)
    tokenizer.backend_tokenizer.model.save(str(folder))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    subwords = jaxemb.load(folder).vocabulary.subwords
    assert subwords.backend.encode(FIRST, SECOND).ids == tokenizer(FIRST, SECOND).input_ids
    assert subwords.id("mask_token") == tokenizer.mask_token_id


def test_xlm_r_drops_trailing_space_whatever_its_file_says(peers, tmp_path):
    folder = peers.save_relative(tmp_path, "XLMRoberta")
    marks = json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"]["pretokenizers"][1]
    edit_json(folder / "tokenizer.json", pre_tokenizer=marks)
    ids = jaxemb.load(folder).vocabulary.subwords.backend.encode("the  bank ").ids
    assert ids == peers.transformers.AutoTokenizer.from_pretrained(folder)("the  bank ").input_ids


def test_in_length_buckets_each_text_keeps_its_own_positions_and_distances(peers, tmp_path):
    trained = jaxemb.load(peers.save_relative(tmp_path, "MPNet"))._weights.trained
    task = Task("tag", 40, labels=("O",))
    model = TaskModel(task, backbone(trained, task, FinetuneConfig()), jax.devices()[:1])
    words = ["the", "river", "<pad>", "bank", "hello", "a", "bank", "loan", "to"] * 2
    examples = [Example(tuple(words[n : 2 * n]), ("O",) * n) for n in (2, 9, 1, 5, 4, 3)]
    inputs = model.encode(Examples("file", examples)).inputs
    layout = in_buckets(inputs.lengths[None], 4, 512)
    rows, _, places, _ = pack(inputs, np.arange(6), layout.starts[0].ravel(), layout.shape)
    rows = rows._replace(buckets=jax.tree.map(lambda array: array[0], layout.buckets))
    found = np.asarray(jax.jit(model.network().states)(model.backbone.trained.params, rows))
    theirs, _ = peers.load(tmp_path, "AutoModelForMaskedLM")
    expected = [
        peers.states(theirs, ids)[:, -1] for ids in np.split(inputs.tokens, inputs.offsets[1:])
    ]
    np.testing.assert_allclose(found.reshape(-1, 24)[places], np.concatenate(expected), atol=2e-5)


def assert_predicts_alike(peers, ours, folder, texts):
    model, tokenizer = peers.load(folder, "AutoModelForSequenceClassification")
    expected = softmax(model(**tokenizer(*texts, return_tensors="pt")).logits[0].numpy())
    [found] = ours.predict([texts if texts[1:] else texts[0]])
    assert found["score"] == pytest.approx(expected.max(), abs=2e-5)
    assert found["label"] == model.config.id2label[expected.argmax()]


@pytest.mark.parametrize("stem", STEMS[:3])
def test_a_published_classifier_of_pairs_predicts_as_it_does_there(peers, tmp_path, stem):
    folder = peers.save_relative(tmp_path / "in", stem, "ForSequenceClassification", num_labels=3)
    ours = jaxemb.load(folder)
    for one in (folder, ours.export(tmp_path / "out", "hf")):
        assert_predicts_alike(peers, ours, one, (FIRST, SECOND))


@pytest.mark.slow
@pytest.mark.parametrize("stem", STEMS[:2])
def test_a_tuned_classifier_with_its_probe_is_exported(peers, tmp_path, stem):
    rows = [(f"{word} " * 6 + letter, word) for word in ("river", "bank") for letter in "abcdefgh"]
    settings = {"task": "classify", "steps": 2, "devices": 1, "progress": False}
    tuned = jaxemb.finetune(
        peers.save_relative(tmp_path / "in", stem), train=rows, dev=rows, **settings
    )
    assert tuned.summary["dev"][0]["score"] > 0.9
    out = tuned.export(tmp_path / "out", "hf")
    assert json.loads((out / "config.json").read_text())["jaxemb_linear_probe"]
    for ours in (tuned, jaxemb.load(out)):
        assert_predicts_alike(peers, ours, out, (SECOND,))


@pytest.mark.slow
def test_further_pretraining_keeps_the_architecture(peers, tmp_path):
    folder = peers.save_relative(tmp_path / "in", "MPNet")
    settings = {"steps": 2, "learning_rate": 1e-2, "devices": 1, "context": 16}
    jaxemb.train("bert", peers.TEXTS * 4, init=folder, out=tmp_path / "run", **settings)
    out = (ours := jaxemb.load(tmp_path / "run")).export(tmp_path / "out", "hf")
    np.testing.assert_allclose(
        ours.embed(peers.TEXTS, layer="all"), means(peers, out, peers.TEXTS), atol=1e-5
    )
    (old, before), (new, after) = (peers.load(one, "AutoModelForMaskedLM") for one in (folder, out))
    assert after(FIRST, SECOND).input_ids == before(FIRST, SECOND).input_ids
    tables = (model.mpnet.encoder.relative_attention_bias.weight for model in (old, new))
    assert 0 < abs(next(tables) - next(tables)).max() < 0.1


def test_a_relative_is_not_trained_from_nothing(tmp_path):
    with pytest.raises(JaxembError, match="come with --init"):
        jaxemb.train("bert", ["the river bank"] * 20, architecture="mpnet", out=tmp_path / "run")
