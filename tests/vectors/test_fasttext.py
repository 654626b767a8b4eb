import gzip
import struct

import numpy as np
import pytest
from gensim.models import FastText, KeyedVectors
from gensim.models.fasttext import ft_ngram_hashes, load_facebook_vectors, save_facebook_model

import jaxemb
from jaxemb import JaxembError
from jaxemb.vectors.table import hash_ngrams
from tests.helpers import topic_lines

WORDS = ["a", "where", "苹果", "naïve", "𠮷野家", "<>", "banana", "new york", "x" * 40]


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    lines = [line.split() for line in topic_lines(50)] + [["苹果", "水果", "苹果树", "Paris"]]
    shape = {"vector_size": 6, "bucket": 503, "min_n": 1, "max_n": 4}
    model = FastText(lines, min_count=1, epochs=1, workers=1, **shape)
    save_facebook_model(model, str(path := tmp_path_factory.mktemp("fasttext") / "model.bin"))
    return path


@pytest.mark.parametrize("lengths", [(3, 6), (1, 4), (5, 5), (1, 1), (50, 60)])
def test_hashes_are_gensims(lengths):
    owners, hashes = hash_ngrams(WORDS, *lengths)
    for index, word in enumerate(WORDS):
        assert sorted(hashes[owners == index]) == sorted(ft_ngram_hashes(word, *lengths, 2**32))


def assert_as_in_gensim(model, path):
    peer = load_facebook_vectors(str(path))
    assert model.words == peer.index_to_key
    words = [word for word in model.words + WORDS if word != "</s>"]
    np.testing.assert_allclose(model[words], peer[words], atol=1e-6)
    ours, theirs = model.neighbors("cat11", 3), peer.most_similar("cat11", topn=3)
    assert [n.word for n in ours] == [word for word, _ in theirs]


def test_listed_and_unseen_words_have_gensims_vectors(model_file, tmp_path):
    (packed := tmp_path / "cc.zh.bin.gz").write_bytes(gzip.compress(model_file.read_bytes()))
    model = jaxemb.load(packed)
    assert model.info()["format"] == "fasttext" and "where" not in model
    assert_as_in_gensim(model, model_file)
    assert_as_in_gensim(jaxemb.load(model.export(tmp_path / "own.npz")), model_file)


def test_a_real_model_in_the_early_layout(data):
    model = jaxemb.load(path := data / "formats/gensim/lee_fasttext.bin")
    assert_as_in_gensim(model, path)
    written = KeyedVectors.load_word2vec_format(path.with_suffix(".vec"))  # By fastText itself.
    np.testing.assert_allclose(model.vectors, written[model.words], atol=1e-4)


def test_unseen_words_are_embedded_and_scored(model_file, tmp_path):
    model = jaxemb.load(model_file)
    np.testing.assert_allclose(model.embed(["cat0 zebra"])[0], model[["cat0", "zebra"]].mean(0))
    (pairs := tmp_path / "pairs.txt").write_text("cat0 zebra 1\nparis kat 2\ncar0 car1 3\n")
    assert model.evaluate(similarity=pairs)[0]["covered"] == 3


def at(offset, layout, value):
    packed = struct.pack(layout, value)
    return lambda whole: whole[:offset] + packed + whole[offset + len(packed) :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: whole[:120], "of its 4. words"),
        (lambda whole: whole[:3000], "lacks its .* rows"),
        (at(4, "<i", 13), "format 13"),
        (at(8, "<i", 2**30), "it claims"),
        (at(48, "<i", 2**30), "the limit is 64"),
        (at(64, "<i", 2**31 - 1), "damaged"),
        (at(84, "<q", 0), "quantised"),
    ],
)
def test_damage_is_named(model_file, tmp_path, damage, message):
    (tmp_path / "bad.bin").write_bytes(damage(model_file.read_bytes()))
    with pytest.raises(JaxembError, match=message):
        jaxemb.load(tmp_path / "bad.bin")


def test_broken_words_need_lenient_only_if_they_are_many(model_file, tmp_path):
    (path := tmp_path / "a.bin").write_bytes(model_file.read_bytes().replace(b"Paris", b"Par\xeds"))
    with pytest.raises(JaxembError, match="not valid utf-8"):
        jaxemb.load(path)
    assert "Par\\xeds" in jaxemb.load(path, lenient=True)
    assert "París" in jaxemb.load(path, source_encoding="cp1252")


def test_a_cased_model_spells_an_unseen_word_with_its_capitals(model_file):
    model, peer = jaxemb.load(model_file), load_facebook_vectors(str(model_file))
    words = ["Parisian", "Cat1", "paris"]
    np.testing.assert_allclose(
        model.embed([" ".join(words)], pool="word")[0], peer[words], atol=1e-6
    )
