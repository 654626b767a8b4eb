import bz2
import gzip
import json
import lzma
import os
import pickle
import threading

import pytest

from jaxemb import JaxembError
from jaxemb.data import passages, sources
from jaxemb.io import reading
from jaxemb.io.reading import Decoding
from tests.helpers import make_corpus, stored_lines

TEXT = "Café one\ntwo\n\nthree\n"
LINES = ["café one", "two", "", "three", ""]
RECORDS = "".join(json.dumps({"id": 1, "body": text}) + "\n" for text in TEXT.split("\n\n"))


def lines_of(folder, corpus, **options):
    return stored_lines(make_corpus(folder, corpus, **options))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        gzip.compress(TEXT.encode()),
        bz2.compress(TEXT.encode()),
        lzma.compress(TEXT.encode()),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n\n", "\n \t\n").encode(),
        RECORDS.encode(),
        gzip.compress(RECORDS.encode()),
    ],
    ids=["plain", "gz", "bz2", "xz", "utf-16", "cr", "spaces", "jsonl", "jsonl.gz"],
)
def test_files_are_recognised_by_content(tmp_path, content):
    assert lines_of(tmp_path, write(tmp_path / "corpus", content), field="body") == LINES


def test_a_byte_order_mark_crlf_and_no_final_newline(tmp_path):
    path = write(tmp_path / "a.txt", "\ufeffa b\r\nc d")
    assert lines_of(tmp_path, path, tokenizer="whitespace") == ["a b", "c d", ""]


def test_folders_globs_and_lists_agree_and_an_empty_shard_is_skipped(tmp_path, caplog):
    folder = tmp_path / "text [1]"
    shards = [write(folder / name, text) for name, text in [("a", "x y"), ("b", ""), ("c/d", "z")]]
    write(folder / ".DS_Store", b"\0")
    for corpus in (folder, f"{tmp_path}/text*/**", shards, list(map(str, shards)), iter(shards)):
        assert lines_of(tmp_path, corpus) == ["x y", "", "z", ""]
    assert "b is empty and was skipped" in caplog.text


def test_a_missing_file_is_reported_before_any_is_read(tmp_path):
    paths = [str(write(tmp_path / "a.txt", "x")), str(tmp_path / "b.txt")]
    with pytest.raises(JaxembError, match=r"No such file or folder: .*b\.txt"):
        sources.open_source(paths, Decoding())


def test_one_mistyped_name_does_not_turn_the_others_into_text(tmp_path):
    names = [str(write(tmp_path / "wiki_00", "x")), str(tmp_path / "wiki_1")]
    with pytest.raises(JaxembError, match=r"No such file or folder: .*wiki_1"):
        sources.open_source(names, Decoding())


def test_text_that_resembles_a_path_stays_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert lines_of(tmp_path, iter(["data", "more data"])) == ["data", "more data"]
    assert lines_of(tmp_path, iter(["/*a*/\n"])) == ["/ * a * /"]


def test_an_error_in_the_users_iterable_stays_theirs(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        make_corpus(tmp_path, (line or (tmp_path / "missing").read_text() for line in ("a b", "")))


def test_lenient_skips_records_without_text_and_counts_them(tmp_path, caplog):
    path = write(tmp_path / "a.jsonl", '{"text": null}\n{}\n{"text": ["A", "b"]}')
    assert lines_of(tmp_path, path, decoding=Decoding(lenient=True))[-2:] == ["A b", ""]
    assert "Skipped 1 bad record of" in caplog.text and "1 missing text," in caplog.text


def test_a_generator_is_read_once_and_a_spent_one_is_an_error(tmp_path):
    generator = (line for line in TEXT.splitlines(keepends=True))
    assert lines_of(tmp_path, generator) == LINES[:-1]
    with pytest.raises(JaxembError, match=r"no words.*used up"):
        make_corpus(tmp_path, generator)


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[gzip.compress(TEXT.encode())]).start()
    assert lines_of(tmp_path, pipe) == LINES


def test_token_lists_are_taken_as_they_are(tmp_path):
    corpus = make_corpus(tmp_path, [["New York", " ", "Paris"], ("Paris",)])
    assert corpus.vocabulary.words == ["Paris", " ", "New York"]
    assert corpus.vocabulary.tokenizer.name == "whitespace"


@pytest.mark.parametrize("line", ["alpha beta, gamma's ", "我喜欢吃西瓜。"])
def test_one_enormous_line_is_cut_only_between_tokens(tmp_path, monkeypatch, line):
    path = write(tmp_path / "a.txt", line * 500)
    whole = lines_of(tmp_path, path)
    monkeypatch.setattr(reading, "BLOCK_SIZE", 101)
    monkeypatch.setattr(passages, "BLOCK_SIZE", 101)
    assert max(map(len, sources.open_source(path, Decoding()).passages)) < 400
    assert lines_of(tmp_path, path) == whole


def test_invalid_bytes_name_the_line_and_both_remedies(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_SIZE", 64)
    path = write(tmp_path / "a.txt", b"fine\n" * 99 + b"caf\xe9\n")
    with pytest.raises(JaxembError, match=r"a\.txt, line 100 .*--encoding.*--lenient"):
        make_corpus(tmp_path, path)
    assert lines_of(tmp_path, path, decoding=Decoding("cp1252"))[-2] == "café"
    lenient = lines_of(tmp_path, path, decoding=Decoding(lenient=True), tokenizer="whitespace")
    assert lenient[-2] == r"caf\xe9"


LONG = " ".join(map(str, range(5000))).encode()
BAD_FILES = [
    ("a.txt", b"", "no words"),
    ("a.txt", b" \n\n", "no words"),
    ("a.txt", b"ab\ncd\x00\x01", "binary file.*line 2"),
    ("a.txt", pickle.dumps(["a"]), "pickle"),
    ("a.zip", b"PK\x03\x04rest", "damaged archive .*not a zip"),
    ("a.gz", gzip.compress(LONG)[:-50], "cut-off archive"),
    ("a.bz2", bz2.compress(LONG)[:-50], "cut-off archive"),
    ("a.xz", lzma.compress(LONG)[:-50], "cut-off archive"),
    ("a.gz", gzip.compress(LONG)[:-8] + bytes(8), "damaged archive"),
    ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 is not valid JSON"),
    ("a.jsonl", '{"note": "a"}', "column 'text'.*--text-field: 'note'"),
    ("a.jsonl", r'{"text": "\ud800"}', "surrogate"),
    ("a.json", '[{"text": "a"},', "a.json is not valid JSON"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[c[2] for c in BAD_FILES])
def test_bad_files_are_named_with_their_fault(tmp_path, name, content, message):
    with pytest.raises(JaxembError, match=message) as error:
        make_corpus(tmp_path, write(tmp_path / name, content))
    assert name in str(error.value)


@pytest.mark.parametrize("corpus", [7, b"bytes", [b"bytes"], [["a", 1.5]], {"text": "a"}])
def test_other_python_values_are_refused(tmp_path, corpus):
    with pytest.raises(JaxembError, match="string"):
        make_corpus(tmp_path, corpus)


def test_a_file_that_is_reached_twice_is_read_once(tmp_path, caplog):
    (folder := tmp_path / "texts" / "2024").mkdir(parents=True)
    (folder / "a.txt").write_text("one two\n")
    (folder.parent / "latest").symlink_to(folder)
    (folder / "up").symlink_to(folder.parent)
    assert make_corpus(tmp_path, [folder.parent, folder / "a.txt"]).summary.tokens == 2
    assert "read once" in caplog.text
