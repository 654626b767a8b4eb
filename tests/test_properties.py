"""What must hold for any input, on seeded random ones."""

import functools
import random
import re

import jax
import numpy as np
import pytest

import jaxemb
from jaxemb.io.reading import Decoding
from jaxemb.tokenizers.subwords import train_subwords
from jaxemb.tokenizers.words import TOKENIZERS
from jaxemb.vectors.formats import read_vectors, write_vectors
from jaxemb.vectors.table import VectorTable

# What has tripped readers: numbers, separators, odd spaces, marks, and text outside the BMP.
PIECES = [
    *"abZ_é苹果的𠀀😀\u0301\u200d\u00a0\u2028\u0085\u3000#;,\"'\\.-<>",
    *("0", "1", "7.5", "1,5", "2024", "1e3", "nan", "<unk>", "[MASK]", "'s"),
]
SPACES = [" ", "  ", "\t", "\n", "\r"]


def any_text(rng, pieces, most):
    return "".join(rng.choices(pieces, k=rng.randint(1, most)))


def any_table(seed, pieces):
    rng = random.Random(seed)
    words = list(dict.fromkeys(any_text(rng, pieces, 3) for _ in range(rng.randint(1, 12))))
    shape, numbers = (len(words), rng.randint(2, 6)), np.random.default_rng(seed)
    vectors = [
        numbers.integers(2**32, size=shape, dtype=np.uint32).view(np.float32),  # Any bits.
        numbers.integers(-1, 3, shape).astype(np.float32),
        numbers.normal(size=shape).astype(np.float32),
    ][seed % 3]
    return VectorTable(words, np.where(np.isfinite(vectors), vectors, np.float32(-0.0)))


@pytest.mark.parametrize("format", ["word2vec", "word2vec-binary", "glove", "npz", "safetensors"])
def test_any_keys_and_values_come_back(format, tmp_path):
    keeps_spaces = format in ("npz", "safetensors")
    for seed in range(300):
        table = any_table(seed, PIECES + SPACES * (seed % 2))
        write_vectors(table, tmp_path / "file", format, overwrite=True)
        found, name = read_vectors(tmp_path / "file", Decoding())
        assert name == format and found.vectors.tobytes() == table.vectors.tobytes(), seed
        for word, back in zip(table.words, found.words, strict=True):
            assert back == word or (not keeps_spaces and re.search("[ \t\n\r]", word)), seed


@pytest.mark.parametrize("name", TOKENIZERS)
def test_words_stand_in_the_text_in_order_and_leave_out_nothing_visible(name):
    rng, tokenizer = random.Random(0), TOKENIZERS[name]
    for _ in range(1000):
        text, end, skipped = any_text(rng, PIECES + SPACES, 12), 0, ""
        for token in tokenizer.split(text):
            start = text.index(token, end)
            skipped, end = skipped + text[end:start], start + len(token)
        assert not (skipped + text[end:]).replace("\u200d", "").replace("\u0301", "").strip(), text


@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
def test_the_offsets_of_subwords_rise_and_cover_every_letter(kind):
    rng = random.Random(0)
    texts = [any_text(rng, PIECES + SPACES, 20) for _ in range(500)]
    options = {"size": 400, "min_count": 1, "lowercase": None, "causal": kind == "bpe"}
    subwords = train_subwords(kind, iter(texts[:50]), text_bytes=2000, **options)
    for text, (ids, spans) in zip(texts, subwords.pieces(texts), strict=True):
        assert len(ids) == len(spans) and (np.diff(spans, axis=0) >= 0).all(), text
        covered = {place for start, end in spans for place in range(start, end)}
        assert {n for n, letter in enumerate(text) if letter.isalnum()} <= covered, text
        assert max(covered, default=0) < len(text)
        assert kind != "bpe" or subwords.decode(ids.tolist()) == text


@pytest.mark.parametrize("rate", [0.01, 0.15, 0.9])
def test_masking_keeps_its_invariants(rate):
    rng = np.random.default_rng(0)
    tokens = rng.integers(10, 20, (500, 24))
    eligible, starts = rng.random((2, 500, 24)) < rng.random((2, 500, 1))
    mask = functools.partial(jaxemb.mask_tokens, mask_id=1, word_ids=np.arange(30, 40), rate=rate)
    keys, quota = jax.random.split(jax.random.key(0), 500), np.round(rate * eligible.sum(axis=1))
    quota = np.maximum(quota, 1) * eligible.any(axis=1)
    by_word = jax.vmap(lambda *given: mask(*given[:3], word_starts=given[3]))
    alone, whole = jax.vmap(mask)(keys, tokens, eligible), by_word(keys, tokens, eligible, starts)

    for inputs, picked in jax.device_get([alone, whole]):
        assert not (picked & ~eligible).any() and (inputs == tokens)[~picked].all()
        assert ((inputs == tokens) | (inputs == 1) | (inputs >= 30)).all()
        assert (picked.any(axis=1) == eligible.any(axis=1)).all()
    assert (alone[1].sum(axis=1) == quota).all()
    for picked, may, words, most in zip(
        whole[1].tolist(), eligible, starts.cumsum(1), quota, strict=True
    ):
        taken = {*words[picked]}
        assert picked == (may & np.isin(words, list(taken))).tolist()
        assert sum(picked) <= most or len(taken) == 1
