"""Files as people save them. Every reader gives the clean file's result, or names the remedy."""

import json
import zipfile

import pytest

import jaxemb
from jaxemb.config import read_toml
from jaxemb.data.passages import file_texts
from jaxemb.data.sources import open_source
from jaxemb.evaluation.analogy import read_questions
from jaxemb.evaluation.similarity import read_pairs
from jaxemb.evaluation.wic import read_wic
from jaxemb.finetuning.files.examples import Wanted
from jaxemb.io.reading import Decoding
from jaxemb.tokenizers.files import read_subwords
from tests.finetuning.made_up import read_examples
from tests.helpers import make_corpus, stored_lines


def vectors(path, encoding):
    model = jaxemb.load(path, source_encoding=encoding)
    return model.words, model.vectors.tolist()


def decoded(read):
    return lambda path, encoding: list(read(path, Decoding(encoding)))


def examples(task):
    return lambda path, encoding: read_examples(path, Wanted(task), encoding).items


VECTORS = [("café", "0.5", "-1.25"), ("the", "1.5", "2.0"), ("of", "0.0", "0.75")]
PAIRS = [("café", "tea", "7.5"), ("car", "sky", "0.25")]
SCORED = [("the café is open", "we can go in", "4.5"), ("a car went by", "it is late", "0.5")]
TABLES = {
    "word2vec": (vectors, [("3", "2"), *VECTORS]),
    "glove": (vectors, VECTORS),
    "pairs": (decoded(read_pairs), [("word1", "word2", "score"), *PAIRS]),
    "questions": (
        decoded(read_questions),
        [("word1", "word2", "word3", "target"), ("a", "b", "café", "d"), ("e", "f", "g", "h")],
    ),
    "wic": (decoded(read_wic), [("café", "N", "1-0", "a café", "café hours", tag) for tag in "TF"]),
    "a column of texts": (
        decoded(lambda *given: open_source(*given, text_field="review").passages),
        [("id", "review"), ("1", "a fine café"), ("2", "so dull")],
    ),
    "classes": (
        examples("classify"),
        [("text", "label"), ("a fine café", "good"), ("so dull", "bad")],
    ),
    "scores": (examples("similarity"), [("sentence1", "sentence2", "score"), *SCORED]),
}
TEXTS = {
    name: (read, "".join("\t".join(row) + "\n" for row in rows))
    for name, (read, rows) in TABLES.items()
}
TEXTS |= {
    "corpus": (
        lambda path, encoding: stored_lines(
            make_corpus(path.parent, path, decoding=Decoding(encoding))
        ),
        "The café opens.\nIt closes.\n",
    ),
    "texts": (
        decoded(lambda *given: file_texts(*given, "text")),
        '{"text": "a café"}\n{"text": "b"}\n',
    ),
    "tags": (examples("tag"), "café B-LOC\nopens O\n\nAda B-PER\n"),
}


def result(read, folder, data, encoding="utf-8"):
    (folder / ".ids").unlink(missing_ok=True)
    (path := folder / "file").write_bytes(data)
    return read(path, encoding)


@pytest.mark.parametrize("name", TEXTS)
def test_encodings_and_line_ends(name, tmp_path):
    read, text = TEXTS[name]
    clean = result(read, tmp_path, text.encode())
    assert "café" in str(clean)
    for end in ("\r\n", "\r"):
        assert result(read, tmp_path, text.replace("\n", end).encode()) == clean
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        assert result(read, tmp_path, f"\ufeff{text}".encode(encoding)) == clean
    flag = "--source-encoding" if read is vectors else "--encoding"
    for encoding in ("gb18030", "cp1252", "utf-16-le"):
        with pytest.raises(jaxemb.JaxembError, match=f" {flag} "):
            result(read, tmp_path, text.encode(encoding))
        assert result(read, tmp_path, text.encode(encoding), encoding) == clean
        assert result(read, tmp_path, text.encode("utf-8-sig"), encoding) == clean


def laid_out(rows, separator="\t", cell=str):
    return "".join(separator.join(map(cell, row)) + "\n" for row in rows)


LAYOUTS = {
    "commas": lambda rows: laid_out(rows, ","),
    "commas and spaces": lambda rows: laid_out(rows, ", "),
    "quoted": lambda rows: laid_out(rows, ",", '"{}"'.format),
    "semicolons and decimal commas": lambda rows: laid_out(
        rows, ";", lambda c: c.replace(".", ",")
    ),
    "a title": lambda rows: "Saved in spring 2024\n\n" + laid_out(rows),
    "a title over semicolons": lambda rows: "Results;;\n;;\n" + laid_out(rows, ";"),
    "stray spaces": lambda rows: laid_out(rows, "\t", " {}  ".format),
    "empty rows": lambda rows: "\n" + laid_out(rows).replace("\n", "\n\t\t\n\n"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", TABLES)
def test_layouts(name, layout, tmp_path):
    read, rows = TABLES[name]
    clean = result(read, tmp_path, laid_out(rows).encode())
    assert result(read, tmp_path, LAYOUTS[layout](rows).encode()) == clean


@pytest.mark.parametrize("name", ["pairs", "questions", "classes", "scores", "texts"])
def test_capitals_in_a_header(name, tmp_path):
    read, text = TEXTS[name]
    header, _, rest = text.partition("\n")
    other = text.replace('"text"', '"Text"') if name == "texts" else f"{header.upper()}\n{rest}"
    assert result(read, tmp_path, other.encode()) == result(read, tmp_path, text.encode())


@pytest.mark.parametrize("names", [",0,1", "word,0,1", "word,1,2", "word,x,y", "index,x,y"])
def test_the_names_of_a_frames_columns_are_no_vector(names, tmp_path):
    found = result(vectors, tmp_path, f"{names}\n{laid_out(VECTORS, ',')}".encode())
    assert found == result(vectors, tmp_path, laid_out(VECTORS).encode())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gb18030", "cp1252"])
def test_a_config_is_unicode(encoding, tmp_path):
    text = '# café\r\n\r\n  Min-Count = 3 \r\nvalid = "café.txt"'
    (path := tmp_path / "run.toml").write_bytes(text.encode(encoding))
    if encoding.startswith("utf"):
        assert read_toml(path) == {"min_count": 3, "valid": "café.txt"}
    else:
        with pytest.raises(jaxemb.JaxembError, match=r"line 1 .* Save the file as UTF-8"):
            read_toml(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizers_files(encoding, tmp_path):
    tokens = ["[UNK]", "café", "##s"]
    (path := tmp_path / "pieces.txt").write_bytes("\r\n".join(tokens).encode(encoding))
    subwords = read_subwords(path)
    assert subwords.tokens == tokens
    whole = json.dumps(json.loads(subwords.backend.to_str()), ensure_ascii=False)
    (path := tmp_path / "tokenizer.json").write_bytes(whole.encode(encoding))
    assert read_subwords(path).tokens == tokens


@pytest.mark.parametrize("encoding", ["cp1252", "gb18030"])
def test_the_named_encoding_is_used_though_the_bytes_are_valid_utf8(encoding, tmp_path):
    texts, data = decoded(lambda *given: file_texts(*given, None)), "déjà Zürich, naïve".encode()
    assert result(texts, tmp_path, data, encoding) == [data.decode(encoding)]


def test_a_column_of_a_table_is_a_corpus(tmp_path):
    (path := tmp_path / "t.csv").write_text('Id,Text\n1,"a, ""b""\nc"\n,\n2,\n3,d\n')
    assert list(file_texts(path, Decoding(), "text")) == ['a, "b"\nc', "", "", "d"]
    assert stored_lines(make_corpus(tmp_path, path))[:3] == ['a , " b "', "c", ""]
    with pytest.raises(jaxemb.JaxembError, match=r"column 'body'. .*: 'Id', 'Text'"):
        list(file_texts(path, Decoding(), "body"))
    for rest, message in (
        ("1,a\n2,b, c", "line 3 has more cells"),
        ('1,"a', "line 2 leaves a quotation open"),
    ):
        path.write_text(f"Id,Text\n{rest}\n")
        with pytest.raises(jaxemb.JaxembError, match=message):
            list(file_texts(path, Decoding(), "text"))
    path.write_text("1,a\n")
    assert list(file_texts(path, Decoding(), "2")) == ["a"]


@pytest.mark.parametrize("header", [",text", "text,,", "text;;", "Text"])
def test_a_lone_column_of_texts(header, tmp_path):
    row = '0,"a, b"' if header[0] == "," else '"a, b"' + header[4:]
    (path := tmp_path / "t.csv").write_text(f"{header}\n{row}\n")
    assert list(file_texts(path, Decoding(), "text")) == ["a, b"]


@pytest.mark.parametrize("field", ["text", "body"])
def test_prose_with_the_fields_name_in_it_is_no_table(field, tmp_path):
    (path := tmp_path / "prose.txt").write_text("mind, body, text\n\tText:\ntext\nand, more\n")
    assert len(list(file_texts(path, Decoding(), field))) == 4


@pytest.mark.parametrize("separator", "\t;,")
def test_ids_and_counts_beside_vectors_are_left_out(separator, tmp_path, caplog):
    rows = [(str(n), word, "120", *values) for n, (word, *values) in enumerate(VECTORS)]
    data = laid_out([("ID", "Word", "Count", "D1", "D2"), *rows], separator).encode()
    assert result(vectors, tmp_path, data) == result(vectors, tmp_path, laid_out(VECTORS).encode())
    assert "'ID', 'Count' is left out" in caplog.text
    data = laid_out([("count", "1.5", "2", "3"), ("id", "4", "5", "6")], separator).encode()
    assert result(vectors, tmp_path, data) == (["count", "id"], [[1.5, 2, 3], [4, 5, 6]])
    data = laid_out([("id", "x", "y"), ("7", "1.5", "2"), ("9", "3.5", "4")], separator).encode()
    assert result(vectors, tmp_path, data)[0] == ["7", "9"]


@pytest.mark.parametrize("saved", [('""""', '"a,b"', '"""c"""'), ('"', "a,b", '"c"')])
def test_words_between_tabs_that_excel_quoted_or_nobody_did(saved, tmp_path):
    data = laid_out((word, "1.5", "2") for word in saved).encode()
    assert result(vectors, tmp_path, data)[0] == ['"', "a,b", '"c"']


@pytest.mark.parametrize(
    ("name", "above", "rest"),
    [
        ("classes", "Reviews\nExported by\tAnna\n\n", None),
        ("pairs", "Ratings\tSmith\t2024\n", None),
        ("questions", "Google analogy test set\n", ": one\n" + "a b c d\n" * 3),
        ("questions", "A B C D\n", "e f g h\n"),
    ],
)
def test_a_title_that_looks_like_data(name, above, rest, tmp_path):
    read, text = TEXTS[name][0], rest or TEXTS[name][1]
    assert result(read, tmp_path, (above + text).encode()) == result(read, tmp_path, text.encode())


def test_one_column_to_predict(tmp_path, caplog):
    def texts(content):
        (path := tmp_path / "new.csv").write_text(content)
        return [one.texts for one in read_examples(path, Wanted("classify", False, texts=1)).items]

    assert texts("Reviews 2024\nText\nso dull\nso fine\n") == [("so dull",), ("so fine",)]
    assert len(texts("Feedback\ngreat\ncomment\nslow\n")) == 4
    assert texts("No, not it\nWell, good\n") == [("No, not it",), ("Well, good",)]
    assert len(texts("Kommentar\nso dull\nso fine\n")) == 3 and "pass --header" in caplog.text


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        (r'init = "C:\Users\v.txt"', "single quotes"),
        ("learning_rate = 0,05", "with a point"),
        ("mode = “cbow”", "straight"),
        ("mode = cbow", "Put text in quotation marks"),
        ("subwords = True", "lower case"),
    ],
)
def test_a_habit_that_toml_forbids_is_named(line, advice, tmp_path):
    (path := tmp_path / "run.toml").write_text(f"dim = 8\n{line}\nseed = 1\n", "utf-8")
    with pytest.raises(jaxemb.JaxembError, match=advice):
        read_toml(path)


def test_a_workbook_is_named(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "book.xlsx", "w") as book:
        book.writestr("[Content_Types].xml", "<Types/>")
    for read in (vectors, examples("classify")):
        with pytest.raises(jaxemb.JaxembError, match="save it as CSV"):
            read(path, "utf-8")


def test_mistakes_with_a_model_are_named(finished_run, corpus_file, tmp_path, caplog):
    model = jaxemb.load(finished_run)
    assert model.neighbors(" Cat0\r") == model.neighbors("cat0")
    with pytest.raises(jaxemb.JaxembError, match="written as npz"):
        model.embed_file(corpus_file, tmp_path / "out.csv")
    (path := tmp_path / "pairs.tsv").write_text(TEXTS["pairs"][1], "utf-8")
    assert model.evaluate(similarity=path)[0]["covered"] == 0 and "Every item" in caplog.text
