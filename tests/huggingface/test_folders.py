import json
import pickle
import shutil

import numpy as np
import pytest
import safetensors.numpy

import jaxemb
from jaxemb import JaxembError
from tests.helpers import edit_json, snapshot


def assert_same_states(peers, ours, source, kind="AutoModel"):
    model, tokenizer = peers.load(source, kind)
    expected = [peers.states(model, tokenizer(text).input_ids).mean(0) for text in peers.TEXTS]
    np.testing.assert_allclose(ours.embed(peers.TEXTS, layer="all"), expected, atol=1e-4)


def rename_tensors(folder, rename):
    tensors = safetensors.numpy.load_file(path := folder / "model.safetensors")
    safetensors.numpy.save_file({rename(n): t for n, t in tensors.items() if rename(n)}, path)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("GPT2", {}),
        ("GPT2", {"n_inner": 7, "activation_function": "relu", "layer_norm_epsilon": 0.1}),
        ("OpenAIGPT", {}),
    ],
)
def test_a_gpt_matches_transformers_both_ways(peers, tmp_path, kind, settings):
    ours = jaxemb.load(folder := peers.save_gpt(tmp_path / "in", kind, spare_rows=5, **settings))
    module, variables = ours.flax()
    ids = np.random.default_rng(0).integers(len(ours), size=(2, peers.POSITIONS))
    logits = module.apply(variables, ids)
    for source in (folder, ours.export(tmp_path / "out", "hf")):
        assert_same_states(peers, ours, source)
        theirs = peers.run(peers.load(source, "AutoModelForCausalLM")[0], ids)
        np.testing.assert_allclose(logits, theirs.logits, atol=1e-4)
    assert peers.load(source, "AutoModel")[0].config.resid_pdrop == 0.1


def test_a_bert_matches_transformers_both_ways(peers, bert_folder, tmp_path):
    ours = jaxemb.load(bert_folder)
    module, variables = ours.flax()
    ids, positions = np.random.default_rng(0).integers(len(ours), size=(2, 20)), np.arange(20)
    real, segments = positions < [[20], [9]], (positions > [[7], [3]]).astype(int)
    tokens, pairs = module.apply(variables, ids, real, segments=segments)
    for source in (bert_folder, ours.export(tmp_path, "hf")):
        assert_same_states(peers, ours, source)
        model, tokenizer = peers.load(source, "AutoModelForPreTraining")
        theirs = peers.run(model, ids, attention_mask=real, token_type_ids=segments)
        np.testing.assert_allclose(tokens[real], theirs.prediction_logits[real], atol=1e-4)
        np.testing.assert_allclose(pairs, theirs.seq_relationship_logits, atol=1e-4)
        assert tokenizer("a", "b").token_type_ids == [0, 0, 0, 1, 1]
    assert model.config.hidden_dropout_prob == model.config.attention_probs_dropout_prob == 0.1


def test_a_published_bert_matches(peers, ask):
    assert_same_states(peers, jaxemb.load(f"hf:{peers.MINILM}"), peers.MINILM)
    about = ask("info", f"hf:{peers.MINILM}")
    assert (about["model"], about["dim"], about["vocab_size"]) == ("bert", 384, 30_522)
    assert about["parameters"] == peers.load(peers.MINILM)[0].num_parameters()


def test_masks_are_filled_as_in_transformers(peers, bert_folder, ask):
    model, tokenizer = peers.load(bert_folder, "AutoModelForPreTraining")
    ids = tokenizer(text := "[MASK] the river [MASK] bank.").input_ids
    shares = peers.run(model, [ids]).prediction_logits[0, [1, 4]].softmax(-1)
    best = shares[:, : len(tokenizer)].topk(3)
    found = ask("fill-mask", bert_folder, text, "--top", 3)
    for fillers, scores, tokens in zip(found, *best, strict=True):
        assert [f["token"] for f in fillers] == tokenizer.convert_ids_to_tokens(tokens)
        np.testing.assert_allclose([f["score"] for f in fillers], scores, atol=1e-5)


def test_shards_of_bfloat16_without_heads_load_and_export(peers, tmp_path):
    options = {"dtype": peers.torch.bfloat16, "max_shard_size": "5KB"}
    ours = jaxemb.load(folder := peers.save_bert(tmp_path / "in", "BertModel", **options))
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_same_states(peers, ours, folder)
    assert_same_states(peers, ours, ours.export(tmp_path / "out", "hf"))
    with pytest.raises(JaxembError, match="without its head"):
        ours.fill_mask("a [MASK]")


def test_old_names_and_files_load(peers, bert_folder, tmp_path):
    folder = shutil.copytree(bert_folder, tmp_path / "old")
    rename_tensors(
        folder, lambda n: n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
    )
    tokens = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "config.json", model_type=None)
    assert_same_states(peers, jaxemb.load(folder), bert_folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "of type 't5'.*bert, .*gpt2, openai-gpt"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type to 'relative_key'"),
        ({"hidden_act": "mish"}, "hidden_act to 'mish'"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"num_attention_heads": 5}, "config.json is unusable.*does not divide"),
        ({"hidden_size": "24"}, "hidden_size is '24'"),
        ({"num_hidden_layers": 3}, "lacks the tensor bert.encoder.layer.2"),
        ({"intermediate_size": 41}, r"intermediate.dense.weight has shape \(40, 24\)"),
        ({"vocab_size": 10}, "only 10 rows"),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_name(bert_folder, tmp_path, changes, message):
    edit_json(shutil.copytree(bert_folder, tmp_path / "bad") / "config.json", **changes)
    with pytest.raises(JaxembError, match=message):
        jaxemb.load(tmp_path / "bad")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "pickle.*never opened"),
        ("model.safetensors", pickle.dumps({}), "is a Python pickle"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("model.safetensors", b"\x40" + bytes(9), "damaged"),
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", b'{"model": {}}', "not a tokenizer"),
        ("tokenizer_config.json", rb'{"unk_token": "\ud800"}', "half of a surrogate pair"),
        ("config.json", b'{"model_type": ', "not valid JSON"),
    ],
)
def test_a_bad_file_is_named(bert_folder, tmp_path, name, content, message):
    path = shutil.copytree(bert_folder, tmp_path / "bad") / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(JaxembError, match=message):
        jaxemb.load(tmp_path / "bad")


def test_an_export_replaces_nothing_unasked(gpt_folder, bert_folder, tmp_path):
    before = snapshot(out := jaxemb.load(gpt_folder).export(tmp_path / "out", "hf"))
    with pytest.raises(JaxembError, match="--overwrite"):
        jaxemb.load(bert_folder).export(out, "hf")
    assert snapshot(out) == before
    jaxemb.load(bert_folder).export(out, "hf", overwrite=True)
    assert jaxemb.load(out).info()["model"] == "bert"
    (out / "added_tokens.json").write_text('{"stale": 99}')
    with pytest.raises(JaxembError, match="another model's added_tokens"):
        jaxemb.load(gpt_folder).export(out, "hf", overwrite=True)


def test_a_gpt2_that_names_only_its_architecture_loads(peers, gpt_folder, tmp_path):
    edit_json(shutil.copytree(gpt_folder, tmp_path / "old") / "config.json", model_type=None)
    assert_same_states(peers, jaxemb.load(tmp_path / "old"), gpt_folder)


def test_gpt2s_config_may_use_transformers_aliases(peers, gpt_folder, tmp_path):
    folder = shutil.copytree(gpt_folder, tmp_path / "gpt")
    edit_json(folder / "config.json", num_attention_heads=2, hidden_size=24, n_embd=768)
    model, tokenizer = peers.load(folder)
    expected = peers.states(model, tokenizer(peers.TEXTS[0]).input_ids)[:, -1].mean(axis=0)
    np.testing.assert_allclose(jaxemb.load(folder).embed(peers.TEXTS[:1])[0], expected, atol=1e-5)
