import gzip
import io
import pickle
import struct

import numpy as np
import pytest
import safetensors.numpy
from gensim.models import KeyedVectors

import jaxemb
from jaxemb import JaxembError
from jaxemb.vectors import text_format


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "vectors"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return jaxemb.load(path, **options)

    return load


def binary(rows, promised=None, end=b"\n"):
    header = b"%d 2\n" % (promised or len(rows))
    return header + b"".join(
        key + b" " + struct.pack("<2f", *row) + end for key, row in rows.items()
    )


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


# The first value's bytes are all spaces and newlines, which a careless reader would split on.
AWKWARD = struct.unpack("<f", b"\n \n ")[0]
ROWS = {b"one": (AWKWARD, 2.5), b"two": (-1.0, AWKWARD)}


@pytest.mark.parametrize("end", [b"\n", b""])
def test_binary_loads_with_and_without_newlines(load, end):
    model = load(binary(ROWS, end=end))
    assert model.words == ["one", "two"]
    assert model.vectors.tolist() == [list(row) for row in ROWS.values()]


@pytest.mark.parametrize(
    "text",
    [
        "a 1.5 2\nb -3 4e-1\n",
        "2 2\na 1.5 2 \nb -3 .4 ",
        "\ufeff2 2\r\na 1.5 2\r\n\r\nb -3 0.4\r\n",
        "a\t1,5\t2\nb\t-3\t0,4\n",
        " a  1.5 2\nb -3  0.4\n",
    ],
)
@pytest.mark.parametrize(
    "save", [str.encode, lambda t: gzip.compress(t.encode()), lambda t: t.encode("utf-16")]
)
def test_text_loads_however_it_was_saved(load, text, save):
    model = load(save(text))
    assert model.words == ["a", "b"]
    np.testing.assert_array_equal(model.vectors, np.float32([[1.5, 2], [-3, 0.4]]))


@pytest.mark.parametrize("header", [False, True])
def test_the_last_fields_are_the_vector_and_the_rest_is_the_key(load, header):
    keys = [
        ".\u00a0.\u00a0.",
        "\u00a0",
        "at name@x.com",
        "\u2028",
        "\x85",
        "7",
        "windows 7",
        " ",
        "#",
    ]
    rows = "".join(f"{key} {row}.5 0.25\n" for row, key in enumerate(keys))
    model = load(f"{len(keys)} 2\n{rows}" if header else rows)
    assert model.words == keys
    assert model.vectors[:, 0].tolist() == [row + 0.5 for row in range(len(keys))]


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (binary({b"a": (1, 2), b"caf\xc3": (3, 4)}), "row 2"),
        (b"2 2\na 1 2\ncaf\xc3 3 4\n", "line 3"),
    ],
)
def test_a_key_cut_inside_a_character_is_named_and_can_be_kept(load, content, place):
    with pytest.raises(JaxembError, match=f"{place}.*--lenient"):
        load(content)
    assert load(content, lenient=True).words == ["a", r"caf\xc3"]


def test_gloves_uncounted_unk_row_is_accepted(load):
    assert load("2 2\na 1 2\nb 3 4\n<unk> 5 6\n").words == ["a", "b", "<unk>"]


def test_of_repeated_words_the_first_is_kept(load, caplog):
    model = load("a 1 2\nb 3 4\na 5 6\n")
    assert (model.words, model["a"].tolist()) == (["a", "b"], [1, 2])
    assert "repeat" in caplog.text


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was opened",)


TABLE = {"words": np.array(["a"]), "vectors": np.ones((1, 2))}
BAD_FILES = [
    ("4 2\na 1 2\nb 1 2\nc 1 2\n", "promises 4 rows, and it has 3"),
    ("1 2\na 1 2\nb 1 2\n", "promises 1 rows, and it has 2"),
    (binary(ROWS, promised=4), "promises 4 rows, and it has 2"),
    (binary(ROWS, promised=10**12), "promises 1,000,000,000,000 rows"),
    (binary(ROWS)[:-3], "inside row 2"),
    (b"1 999999999\na \x00\x01\x02", "the limit is"),
    ("a 1 2\nb 1 2\nc 1\n", r"line 3 \('c'\) has 1 values"),
    ("a 1.5 2.5\nb 1.5 2.5 3.5\n", "line 2 .* has 3 values"),
    ("2 2\na 1 2 3\nb 1 2 3\n", "has 3 values"),
    ("a 1 2\nb 1 2\nc 1 x\n", "line 3: 'x' is not a number"),
    ("a 1 2\nb nan 2\n", r"row 2 \('b'\) holds NaN"),
    ("a 0.1 0.2\nb 0.1 0.2c 0.3 0.4\nd 0.1 0.2\n", "line 2 .* has 4 values"),
    ("0.1\t0.2\t0.3\n0.4\t0.5\t0.6\n", "numbers but no words"),
    ("cat, tea, 0.2\ndog, sky, 0.4\n", "not a vector file"),
    ("the 120\nof 80\n", "not a vector file"),
    ("", "is empty"),
    ("0 5\n", "holds no vectors"),
    ("Just some prose.\nAnd more.\n", "not a vector file.*jaxemb train"),
    (pickle.dumps(Trap()), "is a Python pickle"),
    (pickle.dumps(Trap(), protocol=0), "is a Python pickle"),
    (gzip.compress(pickle.dumps(Trap())), "is a Python pickle"),
    (npz(words=np.array([Trap()]), vectors=np.ones((1, 2))), "pickled objects"),
    (struct.pack("<3i", 793712314, 12, 300), "cut-off or damaged fastText"),
    (npz(embeddings=np.ones((1, 2))), "not a table of word vectors.*'embeddings'"),
    (npz(**TABLE)[:-30], "cut-off or damaged npz"),
    (npz(**TABLE, about=np.array('{"format": 2}')), "lacks a scale"),
    (npz(**TABLE, about=np.array('{"format": 3}')), "newer format"),
    (npz(words=np.array(["a"]), vectors=np.ones((3, 2))), "1 words but 3 vectors"),
    (safetensors.numpy.save({"weight": np.ones(2)}), "not a table of word vectors"),
    (safetensors.numpy.save({"weight": np.ones(2)})[:-3], "cut-off or damaged safetensors"),
]


@pytest.mark.parametrize(("content", "message"), BAD_FILES, ids=[case[1] for case in BAD_FILES])
def test_a_bad_file_is_named_for_what_it_is(load, content, message):
    with pytest.raises(JaxembError, match=message):
        load(content)


REAL_FILES = {
    "allennlp/glove.6B.100d.sample.txt.gz": "glove",
    "finalfusion/similarity.bin": "word2vec-binary",
    "finalfusion/similarity.nodims": "glove",
    "finalfusion/similarity.txt": "word2vec",
    "finalfusion/utf8-incomplete.bin": "word2vec-binary",
    "finalfusion/utf8-incomplete.dims": "word2vec",
    "finalfusion/utf8-incomplete.txt": "glove",
    "gensim/crime-and-punishment.vec": "word2vec",
    "gensim/euclidean_vectors.bin": "word2vec-binary",
    "gensim/high_precision.kv.bin": "word2vec-binary",
    "gensim/high_precision.kv.txt": "word2vec",
    "gensim/lee_fasttext.vec": "word2vec",
    "gensim/pang_lee_polarity_fasttext.vec.gz": "word2vec",
    "gensim/test_glove.txt": "glove",
    "gensim/word2vec_pre_kv_c": "word2vec",
}


@pytest.mark.parametrize(("name", "format"), REAL_FILES.items())
def test_real_files_load_as_they_do_in_gensim(data, name, format):
    path = data / "formats" / name
    model = jaxemb.load(path, lenient="incomplete" in name or "pang_lee" in name)
    peer = KeyedVectors.load_word2vec_format(
        str(path),
        binary=format == "word2vec-binary",
        no_header=format == "glove",
        unicode_errors="backslashreplace",
    )
    assert model.info()["format"] == format
    assert model.words == peer.index_to_key
    np.testing.assert_array_equal(model.vectors, peer.vectors)


@pytest.mark.parametrize(
    "row",
    [
        "plain 0.1 -2.5e-7",
        "café 16777217.0000001 1e-60",
        "signed +0.5 .25",
        "new york 0.5 1",
        "windows 7 0.5 1",
        " 0.5 1",
        "commas 0,5 1,25",
        "wide  0.5\t1 ",
        "w3 0.5 1",
        "short 0.5",
        "gap  0.5",
        "long 0.5 1.5 2.5",
        "text 0.5 one",
        "hex 0x10 1",
        "huge 1e60 1",
        "nan nan 1",
    ],
)
def test_a_large_text_file_is_read_as_a_small_one_is(load, monkeypatch, row):
    rows = [f"w{n} {n}.125 -0.{n}" for n in range(200)]
    text = "\n".join([*rows[:150], row, *rows[150:]])

    def outcome():
        try:
            model = load(text)
        except JaxembError as error:
            return str(error)
        return model.words, model.vectors.tobytes()

    expected, quick, plain_rows = outcome(), [], text_format._quick_rows

    def noting(*given):
        quick.append(found := plain_rows(*given))
        return found

    monkeypatch.setattr(text_format, "BLOCK_SIZE", 100)
    monkeypatch.setattr(text_format, "_quick_rows", noting)
    assert outcome() == expected
    assert any(quick)


@pytest.mark.parametrize("separator", ",;\t ")
@pytest.mark.parametrize("words_are", ["the index", "a named index", "a column"])
def test_tables_that_pandas_wrote(load, separator, words_are):
    import pandas as pd

    frame = pd.DataFrame([[0.5, 1, 2], [3, 4, -1], [0, 1, 2]], index=["the", "word", "7"])
    named = frame.rename_axis("word")
    saved = {"the index": frame, "a named index": named, "a column": named.reset_index()}[words_are]
    if separator == " " and saved is named:  # That header is a fair row of a GloVe file.
        saved = saved.add_prefix("d")
    model = load(saved.to_csv(sep=separator))
    assert list(model.words) == list(frame.index)
    np.testing.assert_array_equal(model.vectors, frame.to_numpy())


@pytest.mark.parametrize("separator", ",;\t ")
@pytest.mark.parametrize("key", ["movieId", "id", "count", "item2"])
@pytest.mark.parametrize("layout", ["first", "first, without an index", "last", "other names"])
def test_keys_that_are_numbers_are_no_dimension(load, separator, key, layout):
    import pandas as pd

    frame = pd.DataFrame([[0.5, 0.25], [0.1, 0.9]], columns=[*"xy"] if "other" in layout else None)
    frame.insert(2 * (layout == "last"), key, [31, 1029])
    if separator == " " and layout in ("first, without an index", "last"):
        frame = frame.rename(columns={0: "d0", 1: "d1"})  # Or the header is a fair row of GloVe's.
    model = load(frame.to_csv(sep=separator, index="without" not in layout))
    assert model.words == ["31", "1029"]
    np.testing.assert_array_equal(model.vectors, np.float32([[0.5, 0.25], [0.1, 0.9]]))


def test_two_columns_that_may_be_the_keys_are_refused(load):
    with pytest.raises(JaxembError, match="could be its keys: 'user, movie'"):
        load("user,movie,0,1\n7,31,0.5,0.25\n")


def test_a_comma_that_may_mark_thousands_is_refused(load):
    for text in ("a\t1,025\t3\nb\t2,500\t4", 'a,"1,025",3.5\nb,2,4'):
        with pytest.raises(JaxembError, match="1,025, whose comma may be"):
            load(text)
    for text in ("a\t1,025\t3\nb\t0,500\t4", "a;1,025;3\nb;2,500;4"):
        assert load(text)["a"][0] == np.float32(1.025)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("c++", "c++"),
        ("I like (C++), not c.", "i like ( c++ ) , not c ."),
        ("区块链", "区块链"),
        ("学区块链上的c++", "学 区块链 上 的 c++"),
        ("研究生命", "研究 生命"),
        ("in new york-based u.s. firms", "in new_york - based u.s. firms"),
    ],
)
def test_a_listed_word_is_found_whole(load, text, words):
    listed = ["c++", "c", "区块链", "区块", "研究生", "研究", "new york", "u.s."]
    model = load("".join(f"{word} {n}.5 1\n" for n, word in enumerate(listed)))
    expected = [word.replace("_", " ") for word in words.split()]
    assert model._embedder(None).split(text) == expected
    known = [model[word] for word in expected if word in model]
    np.testing.assert_allclose(model.embed([text])[0], np.mean(known, axis=0), rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "key", "values"),
    [
        ("0,1,2\ncat,0.5,0.25\n", "cat", [0.5, 0.25]),
        (",0,1,2\n0,cat,0.5,0.25\n", "cat", [0.5, 0.25]),
        (",0,1,2\n0,31,0.5,0.25\n", "31", [0.5, 0.25]),
        (",0,1,2\n7,1.0,0.5,0.25\n", "7", [1, 0.5, 0.25]),
        (",0,0,1\n0,cat,0.5,0.25\n", "cat", [0.5, 0.25]),
        ("word 0 1\ncat 0.5 0.25\n", "cat", [0.5, 0.25]),
        ("cat 0 1\ndog 0.5 0.25\n", "cat", [0, 1]),
        ("cat,1,2\ndog,3,4\n", "cat", [1, 2]),
        ("word,x,y,pc1,pc2\ncat,0.5,1.5,2.5,3.5\n", "cat", [0.5, 1.5, 2.5, 3.5]),
        ("word,svd0,svd1,w0,w1\ncat,0.5,1.5,2.5,3.5\n", "cat", [0.5, 1.5, 2.5, 3.5]),
        ("word,norm,d0,d1\ncat,0.75,0.5,0.25\n", "cat", [0.5, 0.25]),
        ("index,movie,x,y\n0,31,0.5,0.25\n", "31", [0.5, 0.25]),
        (",movieId,x,y\n0,31.0,0.5,0.25\n", "31", [0.5, 0.25]),
        ("title,movieId,x,y\nHeat,31,0.5,0.25\n", "Heat", [0.5, 0.25]),
    ],
)
def test_which_columns_are_the_key_and_the_values(load, text, key, values):
    model = load(text)
    assert (model.words[0], model.vectors[0].tolist()) == (key, values)
