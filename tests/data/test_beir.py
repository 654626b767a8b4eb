"""The judgements of a folder in BEIR's layout."""

import json

import pytest

from jaxemb import JaxembError
from jaxemb.data.beir import read_judged
from jaxemb.io.reading import Decoding


def judged(folder, documents, *lines):
    (folder / "qrels").mkdir()
    for name, ids in {"corpus": documents, "queries": ["7", "8.0"]}.items():
        records = (json.dumps({"_id": id_, "text": "ice"}) for id_ in ids)
        (folder / f"{name}.jsonl").write_text("\n".join(records))
    (folder / "qrels/test.tsv").write_text("\n".join("\t".join(line.split()) for line in lines))
    return read_judged(str(folder), Decoding())[2]


def test_a_spreadsheets_decimals_are_dropped_unless_the_id_has_them(tmp_path):
    lines = "7.0 970012.0 1.0", "7 5.00 2", "8.0 2.0 1", "8.0 2 0", "8.0 1.10 1"
    assert judged(tmp_path, ["970012", 5, "2.0", "2", "1.10"], *lines) == {
        "7": {"970012": 1, "5": 2},
        "8.0": {"2.0": 1, "2": 0, "1.10": 1},
    }


def test_two_spellings_of_an_id_may_not_have_two_scores(tmp_path):
    with pytest.raises(JaxembError, match="'5' a second, different score"):
        judged(tmp_path, ["5"], "7 5 1", "7 5.0 2")
