import re

import numpy as np
import pytest
from gensim.models import KeyedVectors

import jaxemb
from jaxemb import JaxembError
from jaxemb.tokenizers.words import get_tokenizer
from jaxemb.vectors import text_format
from jaxemb.vectors.formats import write_vectors
from jaxemb.vectors.options import FORMATS, format_for
from jaxemb.vectors.table import VectorTable
from tests.helpers import snapshot

WORDS = ["the", "1998", "北京", "\u00a0", '"', "#", "a\u2028b"]
SPACED = ["new york", " ", "new_york", "_", "a\tb\n", ""]


def table_of(words):
    """Values from all over float32's range."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(len(words), 5)) * 10.0 ** rng.integers(-40, 30, (len(words), 5))
    return VectorTable(words, values.astype(np.float32), get_tokenizer("words"))


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz"])
@pytest.mark.parametrize("format", FORMATS[:-1])
def test_exports_come_back_exactly(tmp_path, format, suffix):
    table, path = table_of(WORDS), tmp_path / f"out{suffix}"
    write_vectors(table, path, format)
    model = jaxemb.load(path)
    assert (model.words, model.info()["format"]) == (WORDS, format)
    np.testing.assert_array_equal(model.vectors, table.vectors)
    assert ("THE" in model) == (format in ("npz", "safetensors"))  # Those keep the tokenizer.


@pytest.mark.parametrize("format", ["word2vec", "word2vec-binary", "glove"])
def test_gensim_reads_equal_values_and_keys_with_spaces_stay_distinct(tmp_path, format, caplog):
    table, path = table_of(WORDS + SPACED), tmp_path / "out.gz"
    write_vectors(table, path, format)
    options = {"binary": format == "word2vec-binary", "no_header": format == "glove"}
    peer = KeyedVectors.load_word2vec_format(str(path), **options)
    assert peer.index_to_key == [*WORDS, "new_york_2", "__2", "new_york", "_", "a_b_", "__3"]
    np.testing.assert_array_equal(peer.vectors, table.vectors)
    assert "the white space in 4 words" in caplog.text


@pytest.mark.parametrize("format", ["npz", "safetensors"])
def test_our_formats_keep_any_key(tmp_path, format):
    write_vectors(table_of(SPACED), tmp_path / "out", format)
    assert jaxemb.load(tmp_path / "out").words == SPACED


def test_the_projector_gets_one_visible_label_for_each_row_and_no_header(tmp_path):
    table = table_of(["a\tb", " ", "\u3000", "new york"])
    write_vectors(table, tmp_path / "logs", "projector")
    config = (tmp_path / "logs/projector_config.pbtxt").read_text()
    files = {
        key: tmp_path / "logs" / name for key, name in re.findall(r'(\w+)_path: "(.*)"', config)
    }
    assert files["metadata"].read_text() == "a<U+0009>b\n<U+0020>\n<U+3000>\nnew york\n"
    np.testing.assert_array_equal(
        np.loadtxt(files["tensor"], np.float32, delimiter="\t"), table.vectors
    )


@pytest.mark.parametrize("format", FORMATS)
def test_nothing_is_replaced_unasked_or_by_nan(tmp_path, format):
    table, path = table_of(WORDS), tmp_path / "out"
    write_vectors(table, path, format)
    before = snapshot(tmp_path)
    with pytest.raises(JaxembError, match="--overwrite"):
        write_vectors(table_of(["other"]), path, format)
    table.vectors[2, 1] = np.nan
    with pytest.raises(JaxembError, match="NaN"):
        write_vectors(table, path, format, overwrite=True)
    assert snapshot(tmp_path) == before
    write_vectors(table_of(["other"]), path, format, overwrite=True)
    assert snapshot(tmp_path) != before


def test_the_projector_spares_other_files_in_its_folder(tmp_path):
    (tmp_path / "events").write_text("mine")
    write_vectors(table_of(WORDS), tmp_path, "projector", overwrite=True)
    assert (tmp_path / "events").read_text() == "mine"
    assert len(list(tmp_path.iterdir())) == 4


def test_an_interrupted_export_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def one_row(vectors, separator):
        yield "1 2 3 4 5"
        raise KeyboardInterrupt

    (path := tmp_path / "out.txt").write_text("old")
    monkeypatch.setattr(text_format, "format_rows", one_row)
    with pytest.raises(KeyboardInterrupt):
        write_vectors(table_of(WORDS), path, "glove", overwrite=True)
    assert snapshot(tmp_path) == {path: b"old"}


def test_the_suffix_suggests_a_format(tmp_path):
    assert format_for(tmp_path / "a.bin.gz") == "word2vec-binary"
    with pytest.raises(JaxembError, match="--format"):
        format_for(tmp_path / "a.csv")
