import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import jaxemb
from jaxemb import JaxembError
from jaxemb.tokenizers.subwords import train_subwords
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import get_tokenizer
from jaxemb.vectors.table import unit

TEXTS = ["The river  bank ", "Müller ☃ 是苹果", "☃ ☃ the " * 9, "a" + " " * 90 + "b", "☃", ""]
FORMATS = ("model2vec", "sentence-transformers")


@pytest.fixture
def model2vec():
    return pytest.importorskip("model2vec").StaticModel


@pytest.fixture
def library(peers):
    return pytest.importorskip("sentence_transformers")


def random_table(peers, stem="DistilBert"):
    backend = tokenizers.Tokenizer.from_str(
        peers.relative_tokenizer(stem).backend_tokenizer.to_str()
    )
    return backend, np.random.default_rng(0).normal(size=(backend.get_vocab_size(), 6)).astype("f4")


@pytest.mark.parametrize("kind", ["plain", "cut", "unigram", "int8", "mapped"])
def test_a_folder_of_model2vec_gives_its_vectors(peers, model2vec, tmp_path, kind):
    backend, vectors = random_table(peers, "XLMRoberta" if kind == "unigram" else "DistilBert")
    settings = {"cut": {"max_length": 8, "normalize": True}}.get(kind, {})
    if kind == "mapped":
        ids = np.arange(len(vectors))
        vectors, settings = vectors[:7], {"token_mapping": ids % 7, "weights": 1 / (1 + ids)}
    vectors = (vectors * 9).astype(np.int8) if kind == "int8" else vectors
    model2vec(vectors, backend, **settings).save_pretrained(tmp_path / "in")
    expected, ours = (
        model2vec.from_pretrained(tmp_path / "in").encode(TEXTS),
        jaxemb.load(tmp_path / "in"),
    )
    np.testing.assert_allclose(ours.embed(TEXTS), expected, atol=1e-5)
    (tmp_path / "texts.txt").write_text("\n".join([*TEXTS, ""]))
    counts = ours.embed_file(tmp_path / "texts.txt", tmp_path / "out.npz")  # This counts tokens.
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["embeddings"], expected, atol=1e-5)
    assert 0 < counts["unknown"] < counts["words"]
    assert ours.similarity(*TEXTS[:2]) == pytest.approx(np.dot(*unit(expected[:2])), abs=1e-5)
    assert ours.embed(["the river"], pool="word")[0].shape == (2, 6)
    for format in FORMATS:
        again = model2vec.from_pretrained(ours.export(tmp_path / format, format))
        np.testing.assert_allclose(again.encode(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize("is_plain", [True, False])
def test_a_static_embedding_gives_its_vectors(peers, library, tmp_path, is_plain):
    from sentence_transformers.sentence_transformer import modules

    backend, vectors = random_table(peers)
    if not is_plain:
        backend.enable_truncation(9, direction="left")
    parts = [
        modules.StaticEmbedding(backend, vectors),
        *([] if is_plain else [modules.Normalize()]),
    ]
    settings = {} if is_plain else {"prompts": {"query": "bank "}, "truncate_dim": 4}
    theirs = library.SentenceTransformer(modules=parts, device="cpu", **settings)
    theirs.save(str(tmp_path / "in"), create_model_card=False)
    out = (ours := jaxemb.load(tmp_path / "in")).export(tmp_path / "out", "sentence-transformers")
    again, expected = (
        library.SentenceTransformer(str(out), device="cpu"),
        theirs.encode_query(TEXTS),
    )
    np.testing.assert_allclose(
        [ours.embed(TEXTS, prompt="query"), again.encode_query(TEXTS)], [expected] * 2, atol=1e-5
    )
    np.testing.assert_allclose(ours.embed(TEXTS), theirs.encode(TEXTS), atol=1e-5)


def table_of(tokenizer, words):
    vectors = np.random.default_rng(0).normal(size=(len(words), 5))
    return jaxemb.Model.from_vectors(
        Vocabulary(tokenizer, words, np.ones(len(words), int)), vectors
    )


@pytest.mark.parametrize("format", FORMATS)
def test_our_own_export_opens_here_and_in_both_libraries(model2vec, library, tmp_path, format):
    tokenizer = dataclasses.replace(get_tokenizer("words"), phrases=(frozenset({("new", "york")}),))
    ours = table_of(tokenizer, ["new", "york", "new_york", "苹果", "king"])
    texts = ["New York, new", "苹果 unheard king", "king " * 600 + "york " * 600]
    out, expected = ours.export(tmp_path / "out", format), ours.embed(texts)
    again = jaxemb.load(out)
    assert again.words == ours.words
    np.testing.assert_array_equal(again.embed(texts), expected)
    np.testing.assert_allclose(model2vec.from_pretrained(out).encode(texts), expected, atol=1e-4)
    theirs = library.SentenceTransformer(str(out), device="cpu").encode(texts)
    np.testing.assert_allclose(unit(theirs), unit(expected), atol=1e-4)


@pytest.mark.parametrize("algorithm", ["bpe", "wordpiece"])
def test_a_table_of_pieces_is_exported_with_its_tokenizer(model2vec, tmp_path, algorithm):
    texts = ["the river  bank", "rivers banking "]
    settings = {"text_bytes": 1, "size": 300, "min_count": 1, "lowercase": None, "causal": False}
    pieces = Vocabulary.of_subwords(train_subwords(algorithm, texts * 2, **settings))
    ours = table_of(pieces.tokenizer, pieces.words[::-1])
    out = ours.export(tmp_path / "out", "model2vec")
    found = [model2vec.from_pretrained(out).encode(texts), jaxemb.load(out).embed(texts)]
    np.testing.assert_allclose(found, [ours.embed(texts)] * 2, atol=1e-5)


@pytest.fixture
def folder(tmp_path):
    return table_of(get_tokenizer("words"), ["a", "b"]).export(tmp_path / "out", "model2vec")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"embeddings": np.ones((2, 5))}, "3 tokens, and the table only 2 rows"),
        ({"embeddings.data": np.ones(3)}, "no dense table"),
        ({"embeddings": np.ones((2, 5)), "mapping": np.arange(3)}, "mapping names rows"),
        ({"embeddings": np.ones((3, 5)), "weights": np.ones(2)}, "one for each token"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(folder, tensors, message):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(JaxembError, match=message):
        jaxemb.load(folder)


def test_opening_one_imports_no_jax(folder):
    code = (
        "import sys, jaxemb; jaxemb.load(sys.argv[1]).embed(['a']); assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, folder], check=True)


@pytest.mark.slow
def test_a_static_folder_is_a_start_for_tuning_and_training(peers, model2vec, tmp_path):
    backend, vectors = random_table(peers)
    model2vec(vectors, backend).save_pretrained(folder := tmp_path / "in")
    rows = [
        (f"{word} {word} {letter}", word) for word in ("river", "bank") for letter in "abcdefgh"
    ]
    tuned = jaxemb.finetune(folder, task="classify", train=rows, dev=rows, steps=2, devices=1)
    assert tuned.predict(["River"])[0]["label"] == "river"
    still = {"epochs": 1, "learning_rate": 1e-9, "devices": 1, "min_count": 1}
    texts = [text for text, _ in rows]
    grown = jaxemb.train("word2vec", texts * 9, init=folder, out=tmp_path / "run", **still)
    again = model2vec.from_pretrained(grown.export(tmp_path / "out", "model2vec"))
    np.testing.assert_allclose(again.encode(texts), grown.embed(texts), atol=1e-5)
    assert (unit(grown.embed(texts)) * unit(jaxemb.load(folder).embed(texts))).sum(1).min() > 0.9


def test_search_embeds_as_the_folder_does_with_its_prompts(peers, model2vec, tmp_path):
    backend, vectors = random_table(peers)
    model2vec(vectors, backend, normalize=True).save_pretrained(folder := tmp_path / "in")
    about = '{"prompts": {"query": "q ", "passage": "p "}}'
    (folder / "config_sentence_transformers.json").write_text(about)
    jaxemb.index(folder, TEXTS[:2], out=tmp_path / "index")
    query, *documents = model2vec.from_pretrained(folder).encode(
        ["q a", *(f"p {t}" for t in TEXTS[:2])]
    )
    found = jaxemb.load_index(tmp_path / "index").search("a", mode="dense")
    expected = sorted(documents @ query, reverse=True)
    assert [one.score for one in found] == pytest.approx(expected, abs=2e-3)
