"""The tables that `predict` writes."""

import csv
import datetime
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxemb
from jaxemb.finetuning.files.examples import Wanted
from jaxemb.finetuning.files.unlabelled import read_batches
from jaxemb.io.table_writer import Rows, write_table


def read_back(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".jsonl":
            return [json.loads(line, parse_constant=pytest.fail) for line in file]
        return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))


@pytest.fixture
def small_batches(monkeypatch):
    for name, size in {
        "io.reading.BLOCK_SIZE": 512,
        "finetuning.files.reading._CHARACTERS_AT_FIRST": 600,
        "finetuning.files.reading._RECORDS_AT_FIRST": 5,
        "finetuning.files.unlabelled._CHARACTERS_AT_ONCE": 2000,
    }.items():
        monkeypatch.setattr(f"jaxemb.{name}", size)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_the_table_has_every_row_and_column_and_then_the_answers(tuned_run, ask, tmp_path, suffix):
    rows = 'id,text,predicted,note\n007,cat2,old,"a,\tb\nc"\n8,,,苹果\n9,tea2,old\n10,car2,x,y,z\n'
    (tmp_path / "in.csv").write_text(rows)
    command = "predict", tuned_run("word2vec", "classify"), "in.csv", "--top", 2, "--lenient"
    made, records = ask(*command, "--out", f"out.{suffix}"), ask(*command)
    found = read_back(tmp_path / f"out.{suffix}")
    own, added = (
        ["id", "text", "input_predicted", "note"],
        ["predicted", "score", "predicted_2", "score_2"],
    )
    assert made == {
        "out": f"out.{suffix}",
        "rows": 4,
        "empty": 2,
        "columns": [*own, "column_5", *added],
    }
    assert [found[0][name] for name in own] == ["007", "cat2", "old", "a,\tb\nc"]
    assert [row["predicted"] or None for row in found] == ["CAT", None, "TEA", None]
    assert (found[1]["note"], found[3]["column_5"], records[0]["id"]) == ("苹果", "z", "007")
    first, second = sorted(records[0]["probabilities"].items(), key=lambda pair: -pair[1])[:2]
    assert [tuple(one.values()) for one in records[0]["top"]] == [first, second]
    assert (found[0]["predicted_2"], float(found[0]["score_2"])) == second


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ("1,cat2\n", "Wrote 1 row to {0}.csv."),
        (
            "1,cat2\n2,\n",
            "Wrote 2 rows to {0}.csv. There is no prediction for 1 empty or damaged row.",
        ),
    ],
)
def test_the_command_counts_what_it_wrote(tuned_run, cli, tmp_path, rows, said):
    (tmp_path / "in.csv").write_text("id,text\n" + rows)
    out = cli("predict", tuned_run("word2vec", "classify"), "in.csv", "--out", "{0}.csv")[1]
    assert out == said + "\n"


def test_nothing_is_written_or_replaced_by_mistake(tuned_run, cli, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n1,cat2\n2,tea2,more\n3,car2\n")
    command = "predict", tuned_run("word2vec", "classify"), "in.csv", "--out"
    for out, message in (
        ("a.csv", "line 3 has 3"),
        ("a.xlsx", ".parquet"),
        ("in.csv", "--overwrite"),
    ):
        status, _, err = cli(*command, out)
        assert status == 2 and message in err
    assert [file.name for file in tmp_path.iterdir()] == ["in.csv"]


def test_a_spreadsheet_runs_no_cell_and_knows_the_encoding(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "＝1", '-1-cmd|"/c calc"!A1']
    plain = ["-5", "+3.5e-2", "a=b", "-", "好"]
    for name in ("a.csv", "a.tsv", "a.jsonl"):
        rows = Rows([{"=x": cell} for cell in formulas + plain])
        write_table(path := tmp_path / name, [rows], [], overwrite=False)
        mark = "" if name == "a.jsonl" else "'"
        assert [row[f"{mark}=x"] for row in read_back(path)] == [
            *(mark + x for x in formulas),
            *plain,
        ]
        assert path.read_bytes().startswith(b"\xef\xbb\xbf") == bool(mark)


def test_parquet_keeps_its_types(tuned_run, tmp_path):
    given = {"id": pa.array([2**64 - 1, None], pa.uint64()), "text": ["cat2", None]}
    given |= {"score": pa.array([0.1, float("inf")], pa.float32()), "tags": [["a"], []]}
    pq.write_table(
        table := pa.table(given | {"at": [datetime.date(2020, 1, 2)] * 2}), tmp_path / "a.parquet"
    )
    model = jaxemb.load(tuned_run("word2vec", "classify"))
    model.predict(tmp_path / "a.parquet", out=tmp_path / "b.parquet")
    assert pq.read_table(tmp_path / "b.parquet").columns[:5] == table.columns
    model.predict(pd.read_parquet(tmp_path / "a.parquet"), out=tmp_path / "b.jsonl")
    assert [(x["at"], x["predicted"]) for x in read_back(tmp_path / "b.jsonl")] == [
        ("2020-01-02", "CAT"),
        ("2020-01-02", None),
    ]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_later_batch_may_bring_a_column_or_another_type(tmp_path, name):
    batches = [Rows([{"id": 1, "z": None}]), Rows([{"id": "b", "new": {}, "z": "y"}])]
    assert write_table(tmp_path / name, batches, ["z"], overwrite=False) == ["id", "new", "z"]
    found = [[cell or None for cell in row.values()] for row in read_back(tmp_path / name)]
    assert found == [["1", None, None], ["b", "{}", "y"]]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.txt"])
def test_a_long_file_is_streamed_and_read_as_a_short_one(tmp_path, request, name):
    rows = [
        {"id": str(n), "text": "" if n % 7 == 3 else f'a, "{n}"' + "\nb" * (n % 2)}
        for n in range(400)
    ]
    frame, path = pd.DataFrame(rows), tmp_path / name
    if name == "a.jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif name == "a.txt":
        path.write_text("\n".join(frame.text))
    else:
        path.write_text(
            2 * (frame.to_csv(sep="," if name == "a.csv" else "\t", index=False) + "\n")
        )
    [whole] = read_batches(
        path, wanted := Wanted("classify", labelled=False, texts=1, located=True)
    )
    request.getfixturevalue("small_batches")
    batches = list(read_batches(path, wanted))
    assert [row for one in batches for row in one.rows] == whole.rows and len(batches) > 20
    assert [x for one in batches for x in one.examples.items] == whole.examples.items
    assert name == "a.txt" or whole.rows[:400] == rows
    path.write_bytes(path.read_bytes() + b"\xff")  # The first batch comes before the end is read.
    assert next(read_batches(path, wanted)).rows == batches[0].rows


@pytest.mark.parametrize("columns", [["id", "text"], ["text", "id"]])
def test_the_first_cell_with_a_line_end_may_come_late(tmp_path, small_batches, columns):
    rows = [{"id": str(n), "text": "the cat" + "\nsat" * (n == 290)} for n in range(300)]
    pd.DataFrame(rows)[columns].to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    batches = read_batches(tmp_path / "a.tsv", Wanted("classify", labelled=False, texts=1))
    assert [row for one in batches for row in one.rows] == rows


def test_a_named_index_and_a_text_like_the_header_are_kept(tmp_path):
    wanted = Wanted("classify", labelled=False, texts=1, located=True)
    frame = pd.DataFrame({"text": ["a cat", "text"]}, pd.Index(["x", "y"], name="id"))
    assert [one.id for one in next(read_batches(frame, wanted)).examples.items] == ["x", "y"]
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert next(read_batches(tmp_path / "a.csv", wanted)).rows == frame.to_dict("records")


@pytest.mark.slow
def test_tagged_words_keep_their_rows_and_sets_their_lists(tuned_run, tmp_path):
    tagger = jaxemb.load(tuned_run("word2vec", "tag"))
    for name, text in (
        ("a.conll", "cat0\tO\ncat1\tO\n\ntea0\tO\n"),
        ("a.csv", "sentence_id,word,pos\n1,cat0,N\n1,cat1\n2,tea0,N\n"),
    ):
        (tmp_path / name).write_text(text)
        tagger.predict(tmp_path / name, out=tmp_path / "b.csv", overwrite=True)
        found = [
            (x["sentence_id"], x["word"], x["predicted"]) for x in read_back(tmp_path / "b.csv")
        ]
        assert found == [("1", "cat0", "B-CAT"), ("1", "cat1", "I-CAT"), ("2", "tea0", "B-TEA")]
    with pytest.raises(jaxemb.JaxembError, match="--top is for"):
        tagger.predict(["cat0"], top=2)
    several = jaxemb.load(tuned_run("word2vec", "multilabel"))
    several.predict(["cat2 tea2 sky2"], top=9, out=tmp_path / "c.jsonl")
    [row] = read_back(tmp_path / "c.jsonl")
    assert sorted(row["predicted"]) == ["cat", "tea"] and [*row.items()][-2][1] == "car"
