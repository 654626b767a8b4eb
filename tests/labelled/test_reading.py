import csv
import gzip
import io
import json

import pytest

from jaxemb import JaxembError
from jaxemb.labelled.examples import Answer, Wanted
from jaxemb.labelled.reading import read_examples
from jaxemb.labelled.summary import check_labels, task_of, wanted_for

REVIEWS = [
    ('He said "no", and left the room', "bad"),
    ("A fine film, all told; see it", "good"),
    ("酒店很好，下次还会再来", "good"),
    ('"Dull" is too kind a word for it', "bad"),
]
PAIRS = [
    ("A man is playing a flute.", "A man plays, and sings."),
    ("Two dogs run in a field.", "Nobody is out of doors."),
    ("The market fell on Monday.", "Shares went down this week."),
]


@pytest.fixture
def read(tmp_path):
    def read(content, task="classify", name="file.txt", **flags):
        (path := tmp_path / name).write_bytes(getattr(content, "encode", lambda: content)())
        return [example[:2] for example in read_examples(path, Wanted(task, **flags)).items]

    return read


def tsv(*rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def quoted(*rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    "content",
    [
        tsv(*REVIEWS),
        tsv(*(row[::-1] for row in REVIEWS)),
        tsv(("sentence", "label"), *REVIEWS).replace("\n", "\r\n"),
        tsv(("Verdict", "Opinion"), *(row[::-1] for row in REVIEWS * 2)),
        tsv(*((n, *row) for n, row in enumerate(REVIEWS))),
        quoted(*REVIEWS),
        "\ufeff" + quoted(("Review Text", "Sentiment"), *REVIEWS, delimiter=";"),
        quoted(("", "text", "label"), *((n, *r) for n, r in enumerate(REVIEWS)), delimiter="\t"),
        jsonl(*({"id": 7, "label": label, "text": text} for text, label in REVIEWS)),
        json.dumps([{"text": text, "label": label} for text, label in REVIEWS], indent=1),
        gzip.compress(tsv(("文本", "标签"), *REVIEWS).encode()),
    ],
)
def test_texts_and_labels_are_found_in_any_layout(read, content):
    found = read(content)
    assert found == [((text,), label) for text, label in REVIEWS] * (len(found) // 4) != []


def test_a_quoted_text_may_have_several_lines_and_later_rows_keep_their_numbers(read):
    content = quoted(("text", "label"), ("one\ntwo", "a"), ("three", "b"))
    assert read(content)[0] == (("one\ntwo",), "a")
    with pytest.raises(JaxembError, match=r"file\.txt, line 5 has no label"):
        read(content + "four,\n")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("index sentence1 sentence2 label", lambda n, a, b, y: (n, a, b, y)),
        ("index question sentence label", lambda n, a, b, y: (n, a, b, y)),
        ("id qid1 qid2 question1 question2 is_duplicate", lambda n, a, b, y: (n, 8, 9, a, b, y)),
        ("Quality #1_ID #2_ID #1_String #2_String", lambda n, a, b, y: (y, n, n, a, b)),
        (
            "index genre sentence1_parse sentence2_parse sentence1 sentence2 label1 gold_label",
            lambda n, a, b, y: (n, "fiction", f"( {a} )", f"( {b} )", a, b, "other", y),
        ),
    ],
)
def test_glues_pairs(read, header, row):
    content = tsv(header.split(), *(row(n, *pair, n % 2) for n, pair in enumerate(PAIRS)))
    expected = [(pair, str(n % 2)) for n, pair in enumerate(PAIRS)]
    assert read(content, "entail") == read(content, "classify") == expected


def test_glues_cola_and_sts(read):
    cola = tsv(("gj04", 1, "", "They came."), ("gj04", 0, "*", "Came they the."))
    assert read(cola) == [(("They came.",), "1"), (("Came they the.",), "0")]
    header = ("index", "genre", "year", "sentence1", "sentence2", "score")
    rows = [(n, "news", 2012, *pair, n + 0.5) for n, pair in enumerate(PAIRS)]
    expected = [(pair, n + 0.5) for n, pair in enumerate(PAIRS)]
    assert read(tsv(header, *rows), "similarity") == read(tsv(*rows), "similarity") == expected


def test_pairs_without_an_agreed_label_are_counted(read, caplog):
    labels = ("entailment", "-", "neutral", "contradiction")
    rows = [(*PAIRS[n % 3], label) for n, label in enumerate(labels)]
    assert len(read(tsv(*rows), "entail")) == 3
    assert "Skipped 1 of the 4 pairs" in caplog.text


def test_columns_that_cannot_be_told_apart_need_flags(read):
    content = tsv(("a", "b", "c"), *((text, label, "x" + label) for text, label in REVIEWS * 2))
    with pytest.raises(JaxembError, match=r"columns 'a, b, c'.*--label-column"):
        read(content)
    for flags in ({"label_column": "c"}, {"label_column": "3", "text_columns": "1"}):
        assert read(content, **flags)[0] == ((REVIEWS[0][0],), "xbad")
    with pytest.raises(JaxembError, match="no column 'd' for --label-column"):
        read(content, label_column="d")


@pytest.mark.parametrize("labels", [("pos", "neg"), ("question", "remark", "question")])
def test_a_label_spelt_like_a_columns_name_does_not_make_a_header(read, labels):
    rows = [(f"a film of part {'one' * (n % 2)}", label) for n, label in enumerate(labels)]
    assert [label for _, label in read(tsv(*rows))] == list(labels)


def test_joined_files_may_repeat_their_header(read, caplog):
    assert len(read(tsv(("text", "label"), *REVIEWS) * 2)) == 8
    assert "repeats its header" in caplog.text


def test_a_later_file_is_read_by_the_columns_of_the_first():
    rows = [{"x": text, "y1": label, "y2": "z"} for text, label in REVIEWS]
    training = read_examples(rows, Wanted("classify", text_columns="x", label_column="y1"))
    later = read_examples(rows, wanted_for(task_of("classify", training), Wanted("classify")))
    assert later.items == training.items


@pytest.mark.parametrize(
    ("task", "good", "bad", "problem"),
    [
        (
            "classify",
            "a fine film\tpos\n",
            "no label here\n",
            "has 1 column where the others have 2",
        ),
        ("classify", "a fine film\tpos\n", "a\tb\tc\n", "has 3 columns"),
        ("classify", "a fine film\tpos\n", " \tpos\n", "has no text"),
        ("classify", '{"text": "a", "label": 1}\n', '{"text": "a"\n', "is not valid JSON"),
        ("classify", '{"text": "a", "label": 1}\n', '{"text": "a", "label": [1]}\n', "not text"),
        ("similarity", "a b\tc d\t1.5\n", "a b\tc d\tnan\n", "not a number"),
        ("tag", "Ada\tB-PER\n", "left\n", "has 1 column"),
        (
            "tag",
            jsonl({"tokens": ["a"], "tags": ["O"]}),
            '{"tokens": ["a"], "tags": []}\n',
            "0 tags",
        ),
    ],
)
def test_a_bad_row_is_named_or_else_counted(read, caplog, task, good, bad, problem):
    content = good * 3 + bad + "\n" + good
    with pytest.raises(JaxembError, match=rf"file\.txt, line 4 .*{problem}.*--lenient"):
        read(content, task)
    assert read(content, task, lenient=True)
    assert "Skipped 1 of" in caplog.text


@pytest.mark.parametrize("content", ["", "\n\n", "text\tlabel\n", "[]"])
def test_a_file_without_examples_is_refused(read, content):
    with pytest.raises(JaxembError, match="has no examples"):
        read(content)


SENTENCES = [(("Ada", "#1", "left"), ("B-PER", "O", "O")), (("#", "\u200b"), ("O", "O"))]


@pytest.mark.parametrize(
    "content",
    [
        "Ada\tB-PER\n#1\tO\nleft\tO\n\t\n#\tO\n\u200b\tO",
        "-DOCSTART- -X- O O\n\nAda N I B-PER\n#1 N I O\nleft V I O\n\n\n# N I O\n\u200b N I O\n",
        "1 Ada B-PER\n2 #1 O\n3 left O\n\n1 # O\n2 \u200b O\n",
        "word\ttag\nAda\tB-PER\n#1\tO\nleft\tO\n\n#\tO\n\u200b\tO\n",
        jsonl(*({"tokens": words, "ner_tags": tags} for words, tags in SENTENCES)),
    ],
)
def test_tagged_sentences_in_any_layout(read, content):
    assert read(content, "tag") == SENTENCES
    assert [words for words, _ in read(content, "tag", labelled=False)] == [s[0] for s in SENTENCES]


def test_conll_u_has_upos_unless_told_otherwise(read):
    def line(id_, form, upos="_", xpos="_"):
        return (id_, form, "_", upos, xpos, *"_____")

    words = [line("1-2", "del"), line(1, "de", "ADP", "P"), line(2, "el", "DET", "D")]
    content = "# text = del 10 000\n" + tsv(*words, line("2.1", "x"), line(3, "10 000", "NUM", "Z"))
    assert read(content, "tag") == [(("de", "el", "10 000"), ("ADP", "DET", "NUM"))]
    assert read(content, "tag", label_column="xpos")[0][1] == ("P", "D", "Z")


def test_choices_in_copas_xml_and_in_tables(read):
    xml = """<?xml version="1.0"?><!DOCTYPE copa-corpus SYSTEM "absent.dtd"><copa-corpus>
        <item id="1" asks-for="cause" most-plausible-alternative="2">
        <p>I &amp; he fell.</p><a1>Sun.</a1><a2>Ice.</a2></item></copa-corpus>"""
    glue = {"premise": "I & he fell.", "choice1": "Sun.", "choice2": "Ice.", "question": "cause"}
    texts = ("I & he fell. What was the cause?", "Sun.", "Ice.")
    assert read(xml, "choice") == [(texts, 1)]
    assert read(jsonl(glue | {"label": 1}, glue | {"label": 0}), "choice") == [
        (texts, 1),
        (texts, 0),
    ]
    listed = {"question": "Which?", "choices": {"text": [*"xyz"], "label": [*"ABC"]}}
    assert read(jsonl(listed | {"answerKey": "C"}), "choice") == [(("Which?", *"xyz"), 2)]
    with pytest.raises(JaxembError, match="line 2 has the label '3'"):
        read(xml.replace('"2"', '"3"'), "choice")


def test_squad_nested_or_flat_keeps_the_contexts_characters(read):
    context, answer = " \ufeffIn  Paris\r\n", {"text": "Paris", "answer_start": 6}
    questions = [{"question": "Where?", "answers": [answer]}, {"question": "Who?", "answers": []}]
    nested = {"data": [{"title": "t", "paragraphs": [{"context": context, "qas": questions}]}]}
    flat = [
        {"question": "Where?", "answers": {key: [value] for key, value in answer.items()}},
        {"question": "Who?", "answers": {"text": [], "answer_start": []}},
    ]
    expected = [(("Where?", context), (Answer("Paris", 6),)), (("Who?", context), ())]
    assert read(json.dumps(nested, ensure_ascii=False), "qa") == expected
    assert read(jsonl(*(row | {"context": context} for row in flat)), "qa") == expected


def test_texts_to_predict_may_be_bare_lines_or_have_labels(read):
    texts = [(text,) for text, _ in REVIEWS]
    options = {"labelled": False, "labels": ("bad", "good"), "texts": 1}
    for content in (tsv(*texts), tsv(*REVIEWS), tsv(["text"], *texts), quoted(*REVIEWS)):
        assert [example[0] for example in read(content, **options)] == texts


def test_labels_that_the_model_lacks_are_counted_or_refused(caplog):
    task = task_of("classify", read_examples(REVIEWS, Wanted("classify")))
    check_labels(task, read_examples([("a", "bad"), ("b", "so-so")], Wanted("classify")))
    assert "1 of the 2 labels" in caplog.text
    with pytest.raises(JaxembError, match="Spell them alike"):
        check_labels(task, read_examples([("a", 0), ("b", 1)], Wanted("classify")))
    with pytest.raises(JaxembError, match="nothing to learn"):
        task_of("classify", read_examples(REVIEWS[1:3], Wanted("classify")))


@pytest.mark.parametrize(
    ("task", "file", "count", "words"),
    [
        ("classify", "sst2/train.tsv.gz", 67_349, None),
        ("classify", "sst2/dev.tsv", 872, None),
        ("classify", "chnsenticorp/train.tsv.gz", 9600, None),
        ("classify", "chnsenticorp/dev.tsv.gz", 1200, None),
        ("entail", "rte/train.tsv.gz", 2490, None),
        ("entail", "rte/dev.tsv", 277, None),
        ("similarity", "stsb/stsb-en-train.csv.gz", 5749, None),
        ("similarity", "stsb/stsb-en-dev.csv", 1500, None),
        ("choice", "copa/copa-dev.xml", 500, None),
        ("choice", "copa/copa-test.xml", 500, None),
        ("qa", "qa/new_wiki_v1.0.json.gz", 7938, None),
        ("qa", "qa/xquad.en.json.gz", 1190, None),
        ("qa", "qa/xquad.zh.json.gz", 1190, None),
        ("qa", "qa/cmrc2018_dev.json.gz", 3219, None),
        ("tag", "wnut17/wnut17train.conll.gz", 3394, 62_730),
        ("tag", "wnut17/emerging.dev.conll", 1009, 15_733),
        ("tag", "wnut17/emerging.test.annotated", 1287, 23_394),
        ("tag", "resume-ner/train.char.bmes.gz", 3821, 124_099),
        ("tag", "resume-ner/dev.char.bmes", 463, 13_890),
    ],
)
def test_real_files_have_their_published_counts(data, caplog, task, file, count, words):
    found = read_examples(data / "tasks" / file, Wanted(task))
    assert len(found.items) == count and not caplog.text
    assert words is None or sum(len(example.texts) for example in found.items) == words
    unlabelled = wanted_for(task_of(task, found), Wanted(task, labelled=False))
    again = read_examples(data / "tasks" / file, unlabelled)
    assert [example.texts for example in again.items] == [example.texts for example in found.items]
