import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.distributed import parallel
from jaxemb.inference import embedding, transformer
from jaxemb.inference.alignment import windows
from jaxemb.inference.packing import pack


@pytest.fixture(scope="module", params=["gpt", "bert"])
def folder(request):
    return request.getfixturevalue(f"{request.param}_folder")


def test_a_text_is_the_same_alone_and_beside_others(folder):
    model = jaxemb.load(folder)
    together = model.embed(["the bank " * 20, "hello", "", "a river"])
    np.testing.assert_allclose(model.embed(["hello"])[0], together[1], atol=1e-5)
    assert np.isfinite(together).all() and model.embed([]).shape == (0, 24)


def test_a_word_is_the_mean_of_its_tokens(peers, folder):
    text, words = "The  muddy bank, 是苹果", ["The", "muddy", "bank", ",", "是", "苹果"]
    model, tokenizer = peers.load(folder)
    encoded = tokenizer(text, return_offsets_mapping=True)
    states, expected = peers.states(model, encoded.input_ids), []
    for word in words:
        letters = set(range(start := text.index(word), start + len(word)))
        own = [n for n, span in enumerate(encoded.offset_mapping) if letters & set(range(*span))]
        expected.append(states[own].mean(0))
    [found] = jaxemb.load(folder).embed([text], pool="word", layer="all")
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_given_words_get_a_vector_each_even_without_tokens(bert_folder):
    model = jaxemb.load(bert_folder)
    [given], [raw] = (model.embed([t], pool="word") for t in (["a.b", "\u200b", "", "c"], "a.b c"))
    np.testing.assert_allclose(given[[0, 3]], [raw[:3].mean(0), raw[3]], atol=1e-5)
    assert not given[1:3].any()


def test_cls_is_the_first_state_of_any_layer(peers, bert_folder, gpt_folder):
    model, tokenizer = peers.load(bert_folder)
    expected = peers.states(model, tokenizer("a river").input_ids)[0, 1]
    found = jaxemb.load(bert_folder).embed(["a river"], pool="cls", layer=-2)
    np.testing.assert_allclose(found[0], expected, atol=1e-5)
    for options, message in (({"pool": "cls"}, "needs a BERT"), ({"layer": 3}, "has 3")):
        with pytest.raises(JaxembError, match=message):
            jaxemb.load(gpt_folder).embed(["a"], **options)


def test_a_long_text_is_windowed_and_each_word_counts_once(peers, bert_folder):
    """100 tokens, with room for 46: windows start at 0, 34 and 54, and hand over at 40 and 67."""
    words = np.random.default_rng(0).choice(list("abcdefg"), 100).tolist()
    model, tokenizer = peers.load(bert_folder)
    first, second, third = (
        peers.states(model, tokenizer(" ".join(words[start : start + 46])).input_ids)[:, -1]
        for start in (0, 34, 54)
    )
    expected = np.concatenate([first[:41], second[7:34], third[14:]])
    ours = jaxemb.load(bert_folder)
    np.testing.assert_allclose(ours.embed([words], pool="word")[0], expected[1:-1], atol=1e-4)
    np.testing.assert_allclose(ours.embed([words])[0], expected.mean(0), atol=1e-4)
    whole = ours.embed([["".join(words)]], pool="word")[0]  # One word, over all three windows.
    assert whole.shape == (1, 24) and np.abs(whole).max() < 2 * np.abs(expected).max()


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("room", [1, 2, 7, 46])
def test_windows_use_every_token_once(room, causal):
    for tokens in range(120):
        found = list(windows(tokens, room, causal=causal))
        assert [token for window in found for token in window.used] == list(range(tokens))
        assert all(len(read) <= room and set(used) <= set(read) for read, used in found)


def test_packing_places_every_sequence_in_few_shapes_with_little_padding():
    rng, shapes = np.random.default_rng(0), set()
    for count in (1, 2, 5, 20, 100, 2000):
        lengths = rng.lognormal(3.5, 1, count).clip(1, 512).astype(int)
        sequences, packed, slots = [rng.integers(9, size=n) for n in lengths], [], 0
        for batch, segments in pack(sequences, 1024):
            shapes.add(batch.tokens.shape)
            slots += batch.tokens.size
            for index, row, columns in segments:
                packed.append(index)
                np.testing.assert_array_equal(batch.tokens[row, columns], sequences[index])
                own = batch.segment_ids == batch.segment_ids[row, columns.start]
                assert batch.position_ids[own].tolist() == list(range(lengths[index]))
        assert sorted(packed) == list(range(count))
    assert lengths.sum() > 0.97 * slots and len(shapes) <= 18


def test_a_file_streams_through_in_batches(bert_folder, ask, tmp_path, monkeypatch):
    lines = ["the river bank", "", "是苹果"] * 5
    (tmp_path / "texts").write_text("\n".join(lines))
    expected = np.concatenate(jaxemb.load(bert_folder).embed(lines, pool="word"))
    monkeypatch.setattr(embedding, "_BATCH_CHARACTERS", 40)
    assert ask("embed", bert_folder, "texts", "--out", "x.npz", "--pool", "word")["texts"] == 15
    stored = np.load(tmp_path / "x.npz")
    np.testing.assert_allclose(stored["embeddings"], expected, atol=1e-5)
    assert stored["lengths"].tolist() == [3, 0, 2] * 5 and stored["words"][4] == "苹果"


def test_similarity_is_the_cosine_of_two_texts(folder, ask):
    a, b = jaxemb.load(folder).embed(["the bank", "a river"])
    cosine = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    assert ask("similarity", folder, "the bank", "a river") == {
        "score": pytest.approx(cosine, 1e-4)
    }


def test_many_texts_go_to_every_device_and_come_back_as_from_one(folder, monkeypatch):
    texts = [" ".join(["the bank", "a river"][n % 2 :] * (1 + n % 7)) for n in range(150)]
    used, on_each = [], parallel.on_each
    monkeypatch.setattr(
        parallel, "on_each", lambda f, on, **axes: used.append(on) or on_each(f, on, **axes)
    )
    transformer._encoder.cache_clear()
    model = jaxemb.load(folder)
    together, apart = model.embed(texts), model.embed(texts[:14])
    assert {*map(len, used)} == {1, 4}
    np.testing.assert_allclose(together, apart[np.arange(150) % 14], atol=1e-5)


def test_attention_is_that_of_transformers(bert_folder, gpt_folder, peers):
    for folder in (bert_folder, gpt_folder):
        model, tokenizer = peers.load(folder)
        model.set_attn_implementation("eager")
        theirs = model(**tokenizer(peers.TEXTS[2], return_tensors="pt"), output_attentions=True)
        tokens, weights = jaxemb.load(folder).attention(peers.TEXTS[2])
        np.testing.assert_allclose(weights, np.concatenate(theirs.attentions), atol=1e-5)
        assert len(tokens) == weights.shape[-1]
    with pytest.raises(JaxembError, match="may have from 1 to 48"):
        jaxemb.load(folder).attention("a " * 99)
