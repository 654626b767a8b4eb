"""`export --dim` and `--dtype`."""

import numpy as np
import pytest
from sklearn.decomposition import TruncatedSVD

import jaxemb
from jaxemb import JaxembError
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import get_tokenizer
from tests.helpers import topic_lines

COUNTS = 10_000 // np.arange(1, 201)
# Rows of very different lengths, as those of common and rare tokens are, and one of zeros.
VECTORS = np.random.default_rng(0).normal(size=(200, 64)) * np.linspace(0, 5, 200)[:, None]


@pytest.fixture(scope="module")
def table():
    vocabulary = Vocabulary(get_tokenizer("words"), [f"w{n}" for n in range(200)], COUNTS)
    return jaxemb.Model.from_vectors(vocabulary, VECTORS)


@pytest.mark.parametrize("format", ["npz", "safetensors", "model2vec"])
@pytest.mark.parametrize(
    ("dtype", "error", "share"), [("float16", 2**-11, 0.7), ("int8", 1 / 254, 0.5)]
)
def test_each_row_keeps_its_precision_in_a_smaller_file(
    table, tmp_path, format, dtype, error, share
):
    whole, small = (table.export(tmp_path / d, format, dtype=d) for d in ("float32", dtype))
    sizes = [(p / "model.safetensors" if p.is_dir() else p).stat().st_size for p in (whole, small)]
    assert sizes[1] < share * sizes[0]
    found = jaxemb.load(small)[table.words]
    assert found.dtype == np.float32
    assert (np.abs(found - VECTORS) <= 1.001 * error * np.abs(VECTORS).max(axis=1)[:, None]).all()


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_model2vec_gives_the_same_vectors_of_a_small_table(table, tmp_path, dtype):
    library, texts = pytest.importorskip("model2vec"), ["w3 w199 w50", "w7"]
    out = table.export(tmp_path / "out", "model2vec", dtype=dtype, dim=16)
    theirs = library.StaticModel.from_pretrained(out).encode(texts)
    np.testing.assert_allclose(theirs, jaxemb.load(out).embed(texts), rtol=2e-3, atol=1e-3)


def test_fewer_columns_are_the_principal_axes_of_the_common_words(table, tmp_path):
    found = jaxemb.load(table.export(tmp_path / "narrow.txt", dim=5)).vectors
    peer = TruncatedSVD(5, algorithm="arpack").fit(VECTORS * COUNTS[:, None] ** 0.25)
    np.testing.assert_allclose(np.abs(found), np.abs(peer.transform(VECTORS)), atol=1e-3)


def test_n_grams_are_narrowed_and_quantised_with_their_words(tmp_path):
    settings = {"preset": "tiny", "steps": 30, "devices": 1, "subwords": True}
    model = jaxemb.train("word2vec", topic_lines(100), **settings)
    small = jaxemb.load(model.export(tmp_path / "small.npz", dim=16, dtype="int8"))
    axes = np.linalg.lstsq(
        model.vectors, jaxemb.load(model.export(tmp_path / "a.npz", dim=16)).vectors
    )
    expected = model["cat77"] @ axes[0]
    np.testing.assert_allclose(small["cat77"], expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.txt", {"dtype": "int8"}, "npz, safetensors, model2vec"),
        ("a.npz", {"dim": 65}, "only 64"),
        ("a.npz", {"dim": 0}, "at least 1"),
    ],
)
def test_what_cannot_be_written_is_refused(table, tmp_path, name, options, message):
    with pytest.raises(JaxembError, match=message):
        table.export(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_float16_refuses_values_that_would_become_infinite(tmp_path):
    with pytest.raises(JaxembError, match="float16 cannot hold"):
        jaxemb.Model.from_vectors(["a"], [[1e6, 1]]).export(tmp_path / "a.npz", dtype="float16")
