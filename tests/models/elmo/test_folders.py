"""AllenNLP's own tiny model and the outputs that it stores, whole and damaged."""

import gzip
import json
import shutil

import h5py
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

import jaxemb

CELL = "RNN_1/RNN/MultiRNNCell/Cell1/LSTMCell"


@pytest.fixture(scope="module")
def model(data):
    return jaxemb.load(data / "elmo")


@pytest.fixture(scope="module")
def lists(data):
    return [
        [s.split() for s in some] for some in json.loads((data / "elmo/sentences.json").read_text())
    ]


@pytest.fixture
def folder(data, tmp_path):
    for name in ("options.json", "lm_weights.hdf5"):
        shutil.copyfile(data / "elmo" / name, tmp_path / name)
    return tmp_path


def tensors(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, item: found.update({name: item[()]} if hasattr(item, "shape") else {})
        )
    return found


def expected_top(data, row, index):
    return np.concatenate(tensors(data / f"elmo/lm_embeddings_{row}.hdf5")[str(index)], axis=-1)


def edit_options(folder, changes):
    options = flatten_dict(json.loads((folder / "options.json").read_text()), sep=".")
    (folder / "options.json").write_text(json.dumps(unflatten_dict(options | changes, sep=".")))


def test_the_token_vectors_match(model, data):
    words = (data / "elmo/vocab_test.txt").read_text().split("\n")
    [expected] = tensors(data / "elmo/elmo_token_embeddings.hdf5").values()
    found = model.embed([[word] for word in words], layer=0)
    np.testing.assert_allclose(found, np.tile(expected, 2), atol=1e-5, rtol=0)


def test_all_thirty_sentences_match_when_the_state_is_passed_on(model, lists, data):
    (module, variables), memories = model.flax(), None
    carry_on = jax.jit(lambda *given: module.apply(variables, *given, method="carry_on"))
    memories, longest = module.blank_memories(3), max(len(s) for some in lists for s in some)
    for index, batch in enumerate(zip(*lists, strict=True)):
        words, lengths = module.spell([*batch, ["x"] * longest])
        layers, memories = carry_on(words[:3], lengths[:3], memories)
        for row, found in enumerate(np.asarray(layers)[:, :, -1]):
            expected = expected_top(data, row, index)
            np.testing.assert_allclose(found[: lengths[row]], expected, atol=1e-5, rtol=0)


def test_embedding_starts_every_sentence_from_zero_whatever_came_before(model, lists, data):
    everything = [sentence for some in lists for sentence in some]
    for _ in range(2):
        for row, found in enumerate(model.embed(everything, pool="word")[::10]):
            np.testing.assert_allclose(found, expected_top(data, row, 0), atol=1e-5, rtol=0)


def test_an_export_has_the_tensors_and_options_that_were_read(data, ask, tmp_path):
    ask("export", data / "elmo", "copy", "--format", "elmo")
    np.testing.assert_equal(
        tensors(tmp_path / "copy/weights.hdf5"), tensors(data / "elmo/lm_weights.hdf5")
    )
    ours, theirs = (
        json.loads((f / "options.json").read_text()) for f in (tmp_path / "copy", data / "elmo")
    )
    assert {name: ours[name] for name in theirs} == theirs


@pytest.mark.parametrize(
    ("option", "value", "field", "read"),
    [
        ("lstm.use_skip_connections", False, "skip", False),
        ("lstm.cell_clip", None, "cell_clip", 0),
        ("lstm.proj_clip", 0.5, "projection_clip", 0.5),
        ("char_cnn.activation", "tanh", "activation", "tanh"),
        ("char_cnn.max_characters_per_token", 10, "word_length", 10),
        ("char_cnn.n_characters", 261, "word_length", 50),
        ("n_epochs", 10, "layers", 2),
    ],
)
def test_an_option_reaches_the_module(folder, option, value, field, read):
    edit_options(folder, {option: value})
    assert getattr(jaxemb.load(folder).flax()[0], field) == read


@pytest.mark.parametrize(
    ("option", "value", "named"),
    [
        ("lstm.use_peepholes", True, None),
        ("bidirectional", False, None),
        ("char_cnn.activation", "gelu", None),
        ("char_cnn.n_characters", 6962, None),
        ("char_cnn.filters", [1, 4], None),
        ("lstm.dim", None, None),
        ("lstm.n_layers", "two", None),
        ("lstm.dim", 32, "RNN_0/RNN/MultiRNNCell/Cell0/LSTMCell/W_0 is float32 (32, 256)"),
        ("lstm.n_layers", 3, "RNN_0/RNN/MultiRNNCell/Cell2/LSTMCell/W_0 is missing"),
        ("char_cnn.n_highway", 1, "no place for the tensor CNN_high_1/"),
        ("char_cnn.embedding.dim", 16, "char_embed is float32 (261, 4)"),
    ],
)
def test_a_refusal_names_the_option_or_the_tensor(folder, cli, option, value, named):
    edit_options(folder, {option: value})
    status, _, err = cli("info", folder)
    assert status == 2 and (named or option) in err


def test_damaged_weights_are_named(folder):
    with h5py.File(weights := folder / "lm_weights.hdf5", "r+") as file:
        file[f"{CELL}/B"][3] = np.nan
    with pytest.raises(jaxemb.JaxembError, match=f"{CELL}/B has values that are not finite"):
        jaxemb.load(folder)
    weights.write_bytes(weights.read_bytes()[:100_000])
    with pytest.raises(jaxemb.JaxembError, match="not a whole HDF5 file"):
        jaxemb.load(folder)
    weights.unlink()
    with pytest.raises(jaxemb.JaxembError, match=r"no \.hdf5 file"):
        jaxemb.load(folder)


def test_a_folder_opens_among_the_files_that_real_ones_gather(folder, model):
    for name in ("._options.json", "._lm_weights.hdf5", "config.json"):
        (folder / name).write_text("{}")
    (folder / "vocab.txt.gz").write_bytes(gzip.compress("<S>\ncafé\ntea\n".encode("cp1252")))
    with pytest.raises(jaxemb.JaxembError, match="not valid utf-8"):
        jaxemb.load(folder)
    [(word, score)] = jaxemb.load(folder, source_encoding="cp1252").neighbors("tea")
    assert (word, score) == ("café", pytest.approx(model.similarity("tea", "café"), abs=1e-5))


def test_only_a_search_embeds_the_whole_vocabulary(folder, model, tmp_path):
    (folder / "vocab.txt").write_text("cat\ndog\ntea\n")
    (pairs := tmp_path / "pairs.txt").write_text("cat dog 9\ncat sky 1\n")
    listed = jaxemb.load(folder)
    assert "cat" in listed and listed.words == ["cat", "dog", "tea"]
    np.testing.assert_array_equal(listed["cat"], model["cat"])
    assert listed.evaluate(similarity=pairs)[0]["covered"] == 2
    assert "table" not in vars(listed._lexicon)


def test_what_the_files_cannot_do_is_explained(data, cli, corpus_file):
    for words, message in [
        (("neighbors", data / "elmo", "cat"), "vocab.txt"),
        (("evaluate", data / "elmo", "--perplexity", corpus_file), "no softmax"),
        (("info", data / "elmo/options.json"), "Give its folder"),
    ]:
        status, _, err = cli(*words)
        assert status == 2 and message in err
