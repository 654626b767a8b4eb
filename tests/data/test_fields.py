"""--text-field with several names."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxemb
from jaxemb.cli.main import parse_args
from jaxemb.cluster.config import read_experiment
from jaxemb.data.documents import read_documents
from jaxemb.io.reading import Decoding
from tests.helpers import stored_lines

RECORDS = [
    {"id": "a", "body": "otters swim", "note": "no"},
    {"id": "b", "title": "Cats", "body": "they purr"},
    {"id": "c", "title": "Dogs", "body": None},
    {"id": "d", "title": "", "body": ""},
    {"id": "e"},
]
TEXTS = ["otters swim", "Cats they purr", "Dogs", "", ""]


@pytest.fixture(params=["jsonl", "csv", "parquet"])
def file(request, tmp_path):
    path = tmp_path / f"corpus.{request.param}"
    if request.param == "jsonl":
        path.write_text("\n".join(map(json.dumps, RECORDS)))
    else:
        getattr(pd.DataFrame(RECORDS), f"to_{request.param}")(path, index=False)
    return path


def lines(corpus, fields, **options):
    read = jaxemb.data.prepare(corpus, text_field=fields, min_count=1, progress=False, **options)
    return list(filter(None, stored_lines(read)))


@pytest.mark.parametrize("fields", ["title,body", "Title, Body", ["title", "body"]])
def test_every_reader_joins_them_in_the_order_named(file, fields, tmp_path):
    assert lines(file, fields) == lines(RECORDS, fields) == [text.lower() for text in TEXTS[:3]]
    documents = read_documents(file, Decoding(), text_field=fields)
    assert list(documents) == list(zip("abcde", TEXTS, strict=True))
    model = jaxemb.Model.from_vectors(["otters", "cats", "purr", "dogs", "no"], np.eye(5))
    model.embed_file(file, tmp_path / "x.npz", text_field=fields)
    np.testing.assert_array_equal(np.load(tmp_path / "x.npz")["embeddings"], model.embed(TEXTS))


def test_a_title_comes_first_unless_it_is_named(file):
    for fields, expected in ("body,title", "they purr Cats"), ("body,id", "Cats they purr b"):
        assert list(read_documents(file, Decoding(), text_field=fields))[1].text == expected


def test_a_field_that_no_record_has_is_refused(file):
    with pytest.raises(jaxemb.JaxembError, match="no field or column 'bdy'"):
        lines(file, "title,bdy", lenient=True)
    with pytest.raises(jaxemb.JaxembError, match="no field or column 'bdy'"):
        list(read_documents(file, Decoding(), text_field="title,bdy"))
    with pytest.raises(jaxemb.JaxembError, match="a list of names"):
        lines(file, ["title", 3])


def test_numbers_commas_and_tokens(tmp_path):
    (bare := tmp_path / "bare.tsv").write_text("2\tone a\ttwo b\n3\tthree\tfour\n")
    assert lines(bare, "3,2") == ["two b one a", "four three"]
    record = {"pros, cons": "fine", "year": 1984, "a": ["X 1"], "b": ["Y"], "a_b": "no"}
    assert lines([record], "pros, cons") == ["fine"]
    assert lines([record], ["year", "pros, cons"]) == ["1984 fine"]
    assert lines([record], "a,b") == ["X 1 Y"]
    assert lines([{"a": "X;Y", "b": "Z"}], "a,b", token_separator=";") == ["X Y Z"]


def test_flags_and_config_files_give_one_setting(tmp_path):
    for command in ["train", "glove", "c", "--out=r"], ["embed", "r", "c", "--out=x"]:
        parsed = parse_args([*command, "--text-field", "a,b", "--text-field", "c"])
        assert parsed.text_field == "a,b,c"
    (toml := tmp_path / "x.toml").write_text(
        'model = "glove"\ncorpus = "c"\nout = "r"\ntext_field = ["a", "b"]'
    )
    experiment = read_experiment(toml, {})
    assert experiment.config.text_field == "a,b" == parse_args(experiment.arguments()).text_field
