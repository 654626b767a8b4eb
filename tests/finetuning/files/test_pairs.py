"""The files of --task embed."""

import json

import pytest

from jaxemb import JaxembError
from jaxemb.data.beir import read_judgements
from jaxemb.finetuning.files.examples import Wanted
from jaxemb.finetuning.files.ratings import warn_if_reversed
from jaxemb.finetuning.files.reading import read_examples
from jaxemb.io.reading import Decoding
from tests.finetuning.files.test_reading import PAIRS, REVIEWS, jsonl, quoted, tsv

TRIPLES = [(*pair, f"Nothing of the kind, number {n}.") for n, pair in enumerate(PAIRS)]
TOGETHER, HARD = ([(row, None) for row in rows] for rows in (PAIRS, TRIPLES))
RATED = [(pair, rating) for pair, rating in zip(PAIRS, (2, 0, 1), strict=True)]
MARKED = [(pair, rating) for pair, rating in zip(PAIRS, (1, 0, 1), strict=True)]
NLI = ("contradiction", "neutral", "entailment")
CLASSES = [((text,), label) for text, label in REVIEWS]


def records(names, rows):
    return jsonl(*(dict(zip(names.split(), row, strict=True)) for row in rows))


def read(path, **flags):
    return [example[:2] for example in read_examples(path, Wanted("embed", **flags)).items]


FILES = {
    "pairs.tsv": (tsv(*PAIRS), TOGETHER),
    "named.csv": (quoted(("question", "answer"), *PAIRS), TOGETHER),
    "reversed.jsonl": (records("positive anchor", [pair[::-1] for pair in PAIRS]), TOGETHER),
    "ids.tsv": (
        tsv(("qid", "query", "passage"), *((n, *p) for n, p in enumerate(PAIRS))),
        TOGETHER,
    ),
    "triples.tsv": (tsv(*TRIPLES), HARD),
    "triples.jsonl": (records("anchor positive negative", TRIPLES), HARD),
    "lists.jsonl": (records("query pos neg", [(q, [p], [n]) for q, p, n in TRIPLES]), HARD),
    "rated.tsv": (tsv(*((*pair, rating) for pair, rating in RATED)), RATED),
    "rated.csv": (quoted(("score", "sentence1", "sentence2"), *((r, *p) for p, r in RATED)), RATED),
    "nli.jsonl": (records("premise hypothesis label", [(*p, NLI[r]) for p, r in RATED]), RATED),
    "marked.csv": (
        quoted(("query", "passage", "is_selected"), *((*p, r) for p, r in MARKED)),
        MARKED,
    ),
    "true.csv": (
        quoted(("text1", "text2", "is_duplicate"), *((*p, bool(r)) for p, r in MARKED)),
        MARKED,
    ),
    "chosen.csv": (
        quoted(("prompt", "rejected", "chosen"), *((q, n, p) for q, p, n in TRIPLES)),
        HARD,
    ),
    "unknown.csv": (quoted(("English", "French"), *PAIRS), TOGETHER),
    "urls.csv": (quoted(("title", "body", "url"), *((*p, "a.html") for p in PAIRS)), TOGETHER),
    "passages.jsonl": (
        records(
            "query positive_passages negative_passages",
            [(q, [{"text": p}], [{"title": "", "text": n}]) for q, p, n in TRIPLES],
        ),
        HARD,
    ),
    "classes.tsv": (tsv(*REVIEWS), CLASSES),
    "classes.csv": (quoted(("category", "text"), *(row[::-1] for row in REVIEWS)), CLASSES),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_told_by_its_columns(name, tmp_path):
    content, expected = FILES[name]
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name) == expected


def test_each_listed_positive_makes_an_example_and_negatives_may_be_missing(tmp_path):
    rows = [("q", ["a", "b"], ["x", "y"]), ("r", ["c"], []), ("s", ["d"], None)]
    (path := tmp_path / "f.jsonl").write_text(records("query pos neg", rows))
    assert ["".join(texts) for texts, _ in read(path)] == ["qaxy", "qbxy", "rc", "sd"]


def test_what_a_beir_folder_judges_irrelevant_is_a_hard_negative(tmp_path):
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/dev.tsv").write_text(tsv(("q", "a", 2), ("q", "b", 0), ("r", "b", 1)))
    (tmp_path / "queries.jsonl").write_text(records("_id text", [("q", "Q"), ("r", "R")]))
    documents = [{"_id": "a", "title": "T", "text": "A"}, {"_id": "b", "text": "B"}]
    (tmp_path / "corpus.jsonl").write_text("\n".join(map(json.dumps, documents)))
    assert read(f"{tmp_path}:dev") == [(("Q", "T A", "B"), None), (("R", "B"), None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tsv(*(pair[:1] for pair in PAIRS)), "train retriever"),
        (tsv(*PAIRS, ("No partner is here.", "")), "line 4"),
        ("", "no examples|empty"),
        (tsv(("query", "passage", "ok"), *((*p, r) for p, r in MARKED)), "'ok', which may say"),
        (tsv(("left", "right", "other"), *TRIPLES), "--text-columns"),
        (tsv(("premise", "hypothesis", "label"), *((*p, r) for p, r in MARKED)), "--label-names"),
    ],
)
def test_a_bad_file_is_named_for_its_fault(content, message, tmp_path):
    (path := tmp_path / "f.tsv").write_text(content)
    with pytest.raises(JaxembError, match=message):
        read(path)


def test_numbered_nli_labels_are_rated_by_their_names(tmp_path):
    rows = [*((*pair, 2 - rating) for pair, rating in RATED), ("No one", "agreed.", -1)]
    (path := tmp_path / "f.jsonl").write_text(records("premise hypothesis label", rows))
    assert read(path, label_names=",".join(NLI[::-1])) == RATED


@pytest.mark.parametrize("closest", [0, 1])
def test_ratings_that_run_the_wrong_way_are_noticed(closest, caplog):
    rows = [
        (f"cats sleep {n}", *(("cats sleep", closest), ("dogs run", 1 - closest))[n % 2])
        for n in range(30)
    ]
    warn_if_reversed(read_examples(rows, Wanted("embed")))
    assert ("look less alike" in caplog.text) == (closest == 0)


def test_the_header_of_judgements_gives_their_order(tmp_path):
    (path := tmp_path / "test.tsv").write_text(
        tsv(("score", "corpus-id", "query-id"), (1, 20, 300))
    )
    assert read_judgements(path, Decoding()) == {"300": {"20": 1}}
