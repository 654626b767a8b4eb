"""Real builders, prepared here without TensorFlow. Nothing is downloaded."""

import json
import logging
import re
import shutil
import socket
import sys

import pyarrow.parquet
import pytest
from tensorboard.summary.writer.record_writer import RecordWriter

import jaxemb
from jaxemb import JaxembError
from jaxemb.data import tfds as our_tfds
from jaxemb.data.sources import open_source
from jaxemb.finetuning.files.examples import Wanted
from jaxemb.finetuning.files.reading import read_examples
from jaxemb.io.reading import Decoding
from tests.helpers import TOPICS, topic_lines

tfds = our_tfds._tfds()  # With its look-ups switched off.
LINES = [*topic_lines(199), "语言 模型"]


class Topics(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.2.0")

    def _info(self):
        parts = tfds.features
        features = {"text": parts.Text(), "label": parts.ClassLabel(names=[*TOPICS, "语言 "])}
        features["more"] = {"title": parts.Text(), "words": parts.Sequence(parts.Text())}
        return tfds.core.DatasetInfo(builder=self, features=parts.FeaturesDict(features))

    def _split_generators(self, manager):
        splits = {"train": LINES, "validation": LINES[:20], "test": LINES[:3]}
        return {name: self._generate_examples(lines, name) for name, lines in splits.items()}

    def _generate_examples(self, lines, split):
        for number, line in enumerate(lines):
            more = {"title": line[:3], "words": line.split()}
            yield number, {"text": line, "label": -1 if split == "test" else line[:3], "more": more}


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address: pytest.fail(f"Looked up {address}"))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("parquet", "array_record")}
    for format, folder in folders.items():
        builder = Topics(data_dir=folder, file_format=format)
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=3))
    # Only TensorFlow writes TFRecord for TFDS, so TensorBoard's writer frames the same examples.
    folder = shutil.copytree(folders["parquet"], tmp_path_factory.mktemp("x") / "tfrecord")
    for file in list(folder.rglob("*.parquet-*")):
        with file.with_name(file.name.replace(".parquet", ".tfrecord")).open("wb") as framed:
            for payload in pyarrow.parquet.read_table(file).column(0).to_pylist():
                RecordWriter(framed).write(payload)
        file.unlink()
    for file in folder.rglob("dataset_info.json"):
        file.write_text(file.read_text().replace('"parquet"', '"tfrecord"'))
    return {name: str(path) for name, path in (folders | {"tfrecord": folder}).items()}


def passages(name, folder, **options):
    found = open_source(name, Decoding(), data_dir=folder, **options).passages
    return [
        part if isinstance(part, list) else part.strip() for part in found if part not in ("\n", [])
    ]


@pytest.mark.parametrize("format", ["parquet", "array_record", "tfrecord"])
def test_each_format_gives_every_text_once_and_slices_as_tfds_does(prepared, format):
    whole = passages("tfds:topics", prepared[format])
    assert sorted(whole) == sorted(LINES)
    stored = tfds.data_source(
        "topics", split="train", data_dir=prepared["array_record"], download=False
    )
    assert whole == [record["text"].decode() for record in stored]
    assert passages("tfds:topics:1.2.0:train[25%:65%]", prepared[format]) == whole[50:130]
    assert len(passages("tfds:topics:validation+test", prepared[format])) == 23
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize("size", [1, 3000, 1 << 24])
def test_preparing_keeps_every_record_of_a_long_shard(prepared, size, tmp_path, monkeypatch):
    monkeypatch.setattr(our_tfds, "_BYTES_AT_ONCE", size)
    wanted = passages("tfds:topics", prepared["array_record"])
    assert passages("tfds:topics", str(tmp_path)) == wanted
    assert len(list(tmp_path.rglob("*train.parquet*"))) == 1
    theirs = tfds.data_source("topics", split="train", data_dir=tmp_path, download=False)
    assert [record["text"].decode() for record in theirs] == wanted


def test_a_slice_of_a_shard_that_lacks_records_is_refused(prepared, tmp_path):
    folder = shutil.copytree(prepared["parquet"], tmp_path / "copy")
    [shard] = folder.rglob("*train*00000-of*")
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(shard).slice(10), shard)
    with pytest.raises(JaxembError, match=r"has only 57 of its 67 records.* Delete its folder"):
        passages("tfds:topics:train[:20]", str(folder))


def test_preparing_and_reading_leave_the_root_logger_bare(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        for _ in ("prepared", "found"):
            assert len(passages("tfds:topics", str(tmp_path))) == len(LINES)
            assert logging.root.handlers == []


@pytest.mark.parametrize("format", ["parquet", "array_record", "tfrecord"])
def test_a_shard_that_is_cut_off_is_named(prepared, format, tmp_path):
    folder = shutil.copytree(prepared[format], tmp_path / "copy")
    [shard] = folder.rglob("*train*00001-of*")
    shard.write_bytes(shard.read_bytes()[:300])
    with pytest.raises(JaxembError, match=re.escape(shard.name)):
        passages("tfds:topics", str(folder))


def test_a_field_may_be_nested_or_a_list_of_tokens(prepared):
    assert {*passages("tfds:topics", prepared["parquet"], text_field="more/title")} > {*TOPICS}
    assert ["语言", "模型"] in passages("tfds:topics", prepared["parquet"], text_field="more/words")
    joined = passages("tfds:topics", prepared["parquet"], text_field=["more/title", "text"])
    assert sorted(joined) == sorted(f"{line[:3]} {line}" for line in LINES)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tfds:topics:trian", {}, "no split 'trian'. Did you mean train?"),
        ("tfds:topics", {"text_field": "label"}, "--text-field: .*more/title"),
        ("tfds:no_such_thing", {}, "not prepared in .* knows no such data set"),
        ("tfds:topics:train[1%:900%]", {}, "has a bad slice"),
        ("tfds:", {}, r"not of the form tfds:NAME\[:SPLIT\]"),
    ],
)
def test_a_mistake_is_named(prepared, name, options, message):
    with pytest.raises(JaxembError, match=message):
        passages(name, prepared["parquet"], **options)


@pytest.mark.slow
def test_train_finetune_and_predict_take_it(prepared, ask, caplog):
    where = ("--data-dir", prepared["array_record"])
    train = (
        "train",
        "word2vec",
        "tfds:topics",
        *where,
        "--preset=tiny",
        "--devices=1",
        "--out=run",
    )
    assert ask(*train) == ask(*train)
    files = ("--train=tfds:topics", "--dev=tfds:topics", *where, "--text-columns=text")
    rows = ask(
        "finetune",
        "run",
        "--task=classify",
        *files,
        "--steps=30",
        "--encoder-dim=16",
        "--devices=1",
        "--out=tuned",
    )
    assert rows[0]["total"] == 20 and rows[0]["score"] > 0.9
    assert {*ask("info", "tuned")["labels"]} == {*TOPICS, "语言"}
    assert len(ask("predict", "tuned", "tfds:topics:test", *where)) == 3
    with pytest.raises(JaxembError, match="topics:test, record 1 has no label"):
        jaxemb.load("tuned").evaluate(task_data="tfds:topics:test", data_dir=where[1])


@pytest.fixture
def downloads(monkeypatch):
    """Sets what a stock builder finds in place of its downloads."""

    def arrange(found):
        for method in ("download", "download_and_extract"):
            monkeypatch.setattr(tfds.download.DownloadManager, method, lambda self, urls: found)

    return arrange


def test_squad_is_prepared_on_first_use(downloads, tmp_path):
    question = {"id": "1", "question": "Who?", "answers": [{"text": "Ada", "answer_start": 5}]}
    article = {"title": "T", "paragraphs": [{"context": "Café Ada left.", "qas": [question]}]}
    (file := tmp_path / "squad.json").write_text(json.dumps({"data": [article]}))
    downloads({"train": file, "dev": file})
    [example] = read_examples("tfds:squad/v1.1", Wanted("qa", data_dir=str(tmp_path))).items
    assert example[:2] == (("Who?", "Café Ada left."), (("Ada", 5),))


def test_glue_and_conll_come_with_the_names_of_their_labels(downloads, tmp_path):
    downloads(tmp_path)
    (tmp_path / "SST-2").mkdir()
    for split in ("train", "dev"):
        (tmp_path / f"SST-2/{split}.tsv").write_text("sentence\tlabel\nfine\t1\ndull\t0\n")
    (tmp_path / "SST-2/test.tsv").write_text("index\tsentence\n0\tso so\n")
    found = read_examples("tfds:glue/sst2", Wanted("classify", data_dir=str(tmp_path))).items
    assert {example[:2] for example in found} == {(("fine",), "positive"), (("dull",), "negative")}

    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.txt").write_text("Ada NNP B-NP B-PER\nleft VBD B-VP O\n\n")
    [example] = read_examples("tfds:conll2003", Wanted("tag", data_dir=str(tmp_path))).items
    assert example[:2] == (("Ada", "left"), ("B-PER", "O"))


@pytest.mark.parametrize(
    ("name", "package"),
    [("tiny_shakespeare", "tensorflow"), ("wikipedia/20230601.en", "apache-beam")],
)
def test_what_preparing_needs_is_named(name, package, downloads, tmp_path):
    (file := tmp_path / "input.txt").write_text("To be.")
    downloads(file)
    with pytest.raises(JaxembError, match=f"is not prepared in .* pip install .*{package}"):
        passages(f"tfds:{name}", str(tmp_path))
