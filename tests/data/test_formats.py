"""A corpus in any container gives the tokens of the clean text, or a refusal with the remedy."""

import gzip
import io
import json
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.data.passages import file_texts
from jaxemb.finetuning.files.examples import Wanted
from jaxemb.io import gcs, reading
from jaxemb.io.reading import Decoding
from jaxemb.tokenizers.words import get_tokenizer, stored_tokenizer
from tests.finetuning.made_up import read_examples
from tests.helpers import make_corpus, stored_lines

TEXTS = ["otters swim", "café au lait"]
RECORDS = [{"id": n, "text": text, "label": "ab"[n]} for n, text in enumerate(TEXTS)]
AS_BYTES = [record | {"text": record["text"].encode(), "image": b"\xff"} for record in RECORDS]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
QUICK = {"dim": 4, "steps": 2, "min_count": 1, "devices": 1, "progress": False}


def zipped(**members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(**members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def by_arrow(kind, records=RECORDS, metadata=None):
    table, data = pa.Table.from_pylist(records, metadata=metadata), io.BytesIO()
    if kind == "parquet":
        pyarrow.parquet.write_table(table, data)
    else:
        with getattr(pa.ipc, f"new_{kind}")(data, table.schema) as writer:
            writer.write_table(table)
    return data.getvalue()


def saved(folder, name, content):
    (path := folder / name).write_bytes(getattr(content, "encode", lambda: content)())
    return path


def lines(folder, corpus, **options):
    return list(filter(None, stored_lines(make_corpus(folder, corpus, field=None, **options))))


LABELLED = {
    "a.parquet": by_arrow("parquet"),
    "bytes.parquet": by_arrow("parquet", AS_BYTES),
    "file.arrow": by_arrow("file"),
    "stream.arrow": by_arrow("stream"),
    "a.jsonl.zst": pa.compress(JSON_LINES, "zstd", asbytes=True),
    "a.zip": zipped(**{"in/a.jsonl": JSON_LINES, "__MACOSX/._a": b"\0"}),
    "parquet.zip": zipped(a=by_arrow("parquet")),
    "a.tar.gz": tarred(**{"./a.jsonl.gz": gzip.compress(JSON_LINES)}),
    "a.json": json.dumps(RECORDS, indent=1),
    "a.csv": "id,review,label\n0,otters swim,a\n1,café au lait,b\n",
    "fasttext.txt": "__label__a otters swim\ncafé au lait __label__b\n",
    "fasttext.csv": '__label__a , otters swim\n__label__b,"café au lait"\n',
    "lines.json": "[" + ",\n".join(map(json.dumps, RECORDS)) + "\n]",
    "about.zip": zipped(**{"README.md": "A card", "../a.jsonl": JSON_LINES}),
    **{
        f"{layout}.json": pd.DataFrame(RECORDS).to_json(orient=layout)
        for layout in ("columns", "index", "split", "table")
    },
}
UNLABELLED = {
    "strings.json": json.dumps(TEXTS),
    "strings.txt": "".join(json.dumps(text) + "\n" for text in TEXTS),
    "lists.txt": "".join(json.dumps(text.split()) + "\n" for text in TEXTS),
    "printed.txt": "".join(f"{text.split()}\n" for text in TEXTS),
    "printed.csv": pd.DataFrame({"text": [text.split() for text in TEXTS]}).to_csv(),
    "titled.csv": "Reviews;\n;\nStars;Body\n1;otters swim\n;\n2;café au lait\n",
    "plain.csv": "otters swim\ncafé au lait\n",
    "text8.zip": zipped(b="café au lait", a="otters swim"),
    "wiki_00": "".join(f'<doc id="1" url="?curid=1" title="A">\n{t}\n\n</doc>\n' for t in TEXTS),
}


@pytest.mark.parametrize("name", LABELLED | UNLABELLED)
def test_any_format_is_a_corpus(tmp_path, name):
    assert lines(tmp_path, saved(tmp_path, name, (LABELLED | UNLABELLED)[name])) == TEXTS


@pytest.mark.parametrize("name", LABELLED)
def test_any_format_is_a_task_file(tmp_path, name):
    found = read_examples(saved(tmp_path, name, LABELLED[name]), Wanted("classify"))
    assert [one[:2] for one in found.items] == [((TEXTS[0],), "a"), ((TEXTS[1],), "b")]


def test_a_data_sets_folder_of_shards(tmp_path):
    (folder := tmp_path / "set").mkdir()
    for number, record in enumerate(RECORDS):
        saved(
            folder,
            f"data-0000{number}-of-00002-{'ab'[number]}1.arrow",
            by_arrow("stream", [record]),
        )
    saved(folder, "state.json", '{"_split": "train"}')
    saved(folder, "README.md", "A card")
    assert lines(tmp_path, folder) == TEXTS
    assert len(read_examples(folder, Wanted("classify")).items) == 2
    saved(folder, "test.parquet", by_arrow("parquet"))
    with pytest.raises(JaxembError, match="not the numbered shards"):
        read_examples(folder, Wanted("classify"))
    assert len(read_examples(f"{folder}/data-*", Wanted("classify")).items) == 2


def test_a_column_of_bytes_is_decoded_like_any_text(tmp_path):
    records = [{"text": [b"a"]}, {"text": [b"\xe9"]}]
    path = saved(tmp_path, "a.parquet", by_arrow("parquet", records))
    with pytest.raises(JaxembError, match=r"a\.parquet, row 2 is not valid utf-8.*--encoding"):
        lines(tmp_path, path)
    assert lines(tmp_path, path, decoding=Decoding("cp1252")) == ["a", "é"]
    assert lines(tmp_path, path, decoding=Decoding(lenient=True)) == ["a", r"\xe9"]


@pytest.mark.parametrize("where", ["folder", "archive", "bucket"])
@pytest.mark.parametrize("other", [{"a.txt": b"text"}, {"a.jsonl": b'{"text": "text"}'}])
def test_a_data_sets_card_is_read_only_if_named(tmp_path, request, where, other):
    files, root = {"README.md": b"a card"} | other, tmp_path / "set"
    if where == "archive":
        root.write_bytes(zipped(**files))
    elif where == "folder":
        root.mkdir()
        for name, content in files.items():
            saved(root, name, content)
    else:
        root = request.getfixturevalue("bucket")
        for name, content in files.items():
            gcs.write(f"{root}/{name}", content)
    is_text = "a.txt" in other and where != "archive"
    assert [*filter(None, lines(tmp_path, root))] == ["a card"] * is_text + ["text"]
    assert lines(tmp_path, f"{root}/README.md") == ["a card"]


def test_wikiextractors_tags_alone_part_documents(tmp_path):
    text = '<doc id="1" title="A">\nOtter\n\nThey swim &amp; dive.\n</doc>\n' * 2
    found = list(file_texts(saved(tmp_path, "wiki_00", text), Decoding(), None))
    assert found == ["Otter\nThey swim & dive."] * 2


@pytest.mark.parametrize(
    "text",
    [
        "text\tone\ntwo\tthree",
        '"Hi," he said\n[1] a note',
        "[a] b\n[c]",
        '"Hi"\nhe said',
        "[1]\n" * 60 + "a\n" * 60 + "b",
    ],
)
def test_a_txt_file_is_prose(tmp_path, text):
    assert list(file_texts(saved(tmp_path, "a.txt", text), Decoding(), None)) == text.split("\n")


def test_a_blank_line_among_quoted_ones_keeps_its_place(tmp_path):
    path = saved(tmp_path, "a.txt", '"take grab"\n\n"run walk"\n')
    assert list(file_texts(path, Decoding(), None)) == ["take grab", "", "run walk"]
    found = read_examples(path, Wanted("classify", labelled=False)).items
    assert [one.texts for one in found] == [("take grab",), (), ("run walk",)]


def test_the_flag_makes_a_txt_file_a_table(tmp_path):
    path = saved(tmp_path, "a.txt", "text\tone\ntwo\tthree\n")
    assert list(file_texts(path, Decoding(), "text")) == ["two"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,opinion,stars\n0,the soup was cold,1\n", "'id', 'opinion', 'stars'"),
        ("a.csv", "question,comment\nwhy so,just so\n", "--text-field: 'question', 'comment'"),
        ("a.csv", "id,said,kind\n1,why so,question\n2,so,remark\n", "'id', 'said', 'kind'"),
        ("a.parquet", by_arrow("parquet", [{"said": "a"}]), "--text-field: 'said'"),
        ("a.parquet", by_arrow("parquet")[:-9], "damaged table"),
        ("a.zst", LABELLED["a.jsonl.zst"][:-5], "damaged archive"),
        (
            "a.tar.gz",
            tarred(a=np.arange(9000).astype(bytes).tobytes().replace(b"\0", b" "))[:-90],
            "cut-off",
        ),
        ("a.csv", "101,205,307\n205,101\n", "--token-separator"),
        ("a.csv", "milk,bread,eggs\ntea\njam,tea\nham,tea,jam,milk\n", "--token-separator"),
        ("a.csv", "id,said\n1,cold, wet\n2,hot, dry, dull\n3,a,b,c,d\n", "--text-field"),
        ("a.txt", "101,205,307\n205,101\n", "--token-separator"),
        ("a.txt", "私は東京の大学で勉強しています。\nコーヒーを飲みたいです。", "Japanese.*MeCab"),
        ("a.txt", "ฉันชอบกินข้าวผัดกับไข่ดาวทุกวัน", "Thai"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_doubt_is_refused_with_its_remedy(tmp_path, name, content, message):
    with pytest.raises(JaxembError, match=message):
        lines(tmp_path, saved(tmp_path, name, content))


@pytest.mark.parametrize("pack", [zipped, tarred, lambda a: gzip.compress(a)])
def test_a_file_that_unpacks_too_far_is_refused(tmp_path, monkeypatch, pack):
    path = saved(tmp_path, "packed", pack(a=b"a b\n" * 10**6))
    assert len(list(file_texts(path, Decoding(), None))) == 10**6
    monkeypatch.setattr(reading, "_ALWAYS_ALLOWED", 10**6)
    with pytest.raises(JaxembError, match="over 200 times its size"):
        next(file_texts(path, Decoding(), None))


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_a_vector_file_in_an_archive_is_named_as_in_a_folder(tmp_path, pack):
    path = saved(tmp_path, "glove", pack(**{"2d.txt": b"a 1 2\n", "3d.txt": b"a 1 2 3\n"}))
    with pytest.raises(JaxembError, match=r"several files.*glove/2d\.txt, .*glove/3d\.txt"):
        jaxemb.load(path)
    assert jaxemb.load(path / "3d.txt")["a"].tolist() == [1, 2, 3]
    with pytest.raises(JaxembError, match="no member '4d"):
        jaxemb.load(path / "4d.txt")


def test_a_parquet_table_of_vectors(tmp_path):
    rows = [{"item": 31, "embedding": [0.5, 0.25]}, {"item": 7, "embedding": [1.0, 2.0]}]
    model = jaxemb.load(saved(tmp_path, "v.parquet", by_arrow("parquet", rows)))
    assert (model.words, model[7].tolist()) == (["31", "7"], [1, 2])


@pytest.mark.parametrize(
    "names",
    [
        ["data/part one", "data/part two"],
        ["part one.txt", "b.csv"],
        ["wiki/0", "here"],
        ["data/a.txt", "train"],
        ["A.TXT"],
        ["a.7z"],
        ["the first of the two parts of it.txt"],
    ],
)
@pytest.mark.parametrize("kind", [list, iter])
def test_missing_files_never_become_a_model_of_their_names(tmp_path, monkeypatch, names, kind):
    monkeypatch.chdir(saved(tmp_path, "here", "a b").parent)
    with pytest.raises(JaxembError, match=f"No such file or folder: {names[0]}"):
        lines(tmp_path, kind(names))
    assert lines(tmp_path, kind(["and/or so", "on it goes"]))[1] == "on it goes"
    assert len(lines(tmp_path, kind(["I love node.js", "and vue.js"]))) == 2


def test_records_and_missing_values_from_python(tmp_path, caplog):
    assert lines(tmp_path, RECORDS) == TEXTS
    table = jaxemb.load(saved(tmp_path, "v.txt", "otters 1 2\nlait 3 4\n"))
    for missing, dtype in ((np.nan, object), (None, object), (None, "string")):
        column = pd.Series([TEXTS[0], missing, TEXTS[1]], dtype=dtype)
        caplog.clear()
        assert lines(tmp_path, column) == TEXTS and "has 1 missing text," in caplog.text
        assert table.embed(column).tolist() == [[1, 2], [0, 0], [3, 4]]
        assert jaxemb.Vectorizer(table).transform(column.to_frame())[1].tolist() == [0, 0]


def test_ids_are_tokens(tmp_path):
    walks = [[1, 2, 3], np.array([2, 3, 4]), [np.int64(4), 1]]
    assert lines(tmp_path, walks) == ["1 2 3", "2 3 4", "4 1"]
    model = jaxemb.train("word2vec", np.array(walks[:2]), **QUICK)
    assert 1 in model and (model[np.int32(1)] == model["1"]).all()
    assert (model[np.array([1, 2])] == model[["1", "2"]]).all()
    assert model.neighbors(1) == model.neighbors("1") and model.similarity(1, 1) == pytest.approx(1)
    np.testing.assert_allclose(model.embed([[1, 2]])[0], model[[1, 2]].mean(axis=0), rtol=1e-6)


def test_baskets_and_the_queries_on_them_are_parted_alike(tmp_path):
    path = saved(tmp_path, "baskets.csv", 'whole milk,205,"a,b"\n205, 101\n')
    jaxemb.train("word2vec", path, token_separator=",", out=tmp_path / "run", **QUICK)
    model = jaxemb.load(tmp_path / "run")
    assert sorted(model) == ["101", "205", "a,b", "whole milk"]
    assert (model.embed(["whole milk,101"], pool="word")[0] == model[["whole milk", 101]]).all()


@pytest.mark.parametrize("more", [[], ["some raw text"]])
def test_ready_tokens_stay_whole_in_queries(tmp_path, more):
    model = jaxemb.train("word2vec", [["AB-101", "CD-202", "New York"], *more], **QUICK)
    for source in (model, jaxemb.load(model.export(tmp_path / "v.npz"))):
        [found] = source.embed(["AB-101 CD-202 New York"], pool="word")
        assert np.array_equal(found, model[["AB-101", "CD-202", "New York"]])


def test_a_dotted_capital_i_is_an_i_but_for_stored_runs(tmp_path):
    assert make_corpus(tmp_path, ["İstanbul istanbul"]).vocabulary.words == ["istanbul"]
    assert stored_tokenizer(get_tokenizer("words").as_json())("İz") == ["iz"]
    assert stored_tokenizer({"tokenizer": "words"})("İz") == ["i\u0307z"]


def test_an_enormous_token_is_left_out_and_counted(tmp_path, caplog):
    corpus = make_corpus(tmp_path, [f"a {'x' * 1001} {'y' * 1000}"] * 3)
    assert corpus.vocabulary.words == ["a", "y" * 1000]
    assert "3 tokens of over 1,000 characters" in caplog.text
