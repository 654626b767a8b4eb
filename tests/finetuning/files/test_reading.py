import csv
import gzip
import io
import json

import numpy as np
import pytest

from jaxemb import JaxembError
from jaxemb.finetuning.files.examples import Answer, Wanted
from jaxemb.finetuning.files.labels import check_labels, task_of
from jaxemb.task import Task, entities
from tests.finetuning.made_up import read_examples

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


def test_two_columns_named_like_labels_need_a_flag(read):
    content = tsv(("category", "review", "sentiment"), *(("film", *row) for row in REVIEWS))
    with pytest.raises(JaxembError, match="labels: 'category, sentiment'"):
        read(content)
    assert read(content, label_column="sentiment")[0][1] == "bad"


def test_a_header_outranks_the_column_numbers_of_training(read):
    content = tsv(("index", "sentence"), (0, "a fine film"))
    found = read(content, labelled=False, usual_text_columns="1", usual_label_column="2")
    assert found == [(("a fine film",), None)]


def test_a_label_is_spelt_as_it_was_in_training(read):
    assert read("so good\t1.0\nso bad\tFALSE\n", labels=("1", "false"))[0][1] == "1"
    found = read("so good\tｇｏｏｄ\nso bad\tRate\u0301\n", labels=("good", "raté"))
    assert [label for _, label in found] == ["good", "raté"]


def test_stray_quotation_marks_that_join_rows_get_a_warning(read, caplog):
    read('text,label\n"two\nlines",0\nfine,1\n')
    assert not caplog.text
    read('text,label\ngood,0\n"bad start,0\nfine,1\nhe is 6 foot 2",1\n')
    assert "line 3 opens a quotation" in caplog.text


def test_a_later_file_is_read_by_the_columns_of_the_first():
    rows = [{"x": text, "y1": label, "y2": "z"} for text, label in REVIEWS]
    training = read_examples(rows, Wanted("classify", text_columns="x", label_column="y1"))
    later = read_examples(rows, Wanted("classify").as_learnt(task_of("classify", training)))
    assert later.items == training.items


@pytest.mark.parametrize(
    ("task", "good", "bad", "problem"),
    [
        ("classify", "a fine film\tpos\n", "no label\n", "has 1 column where the others have 2"),
        ("classify", "a fine film\tpos\n", "a\tb\tc\n", "has 3 columns"),
        ("classify", "a fine film\tpos\n", " \tpos\n", "has no text"),
        ("classify", '{"text": "a", "label": 1}\n', '{"text": "a"\n', "is not valid JSON"),
        ("classify", '{"text": "a", "label": 1}\n', '{"text": "a", "label": {}}\n', "not text"),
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
        "Ada/B-PER #1/O left/O\n#/O \u200b/O\n",
        "word,tag\nAda,B-PER\n#1,O\nleft,O\n,\n#,O\n\u200b,O\n",
        "Sentence #,Word,POS,Tag\nS 1,Ada,N,B-PER\n,#1,N,O\n,left,V,O\nS 2,#,N,O\n,\u200b,N,O\n",
        "sentence_id\twords\tlabels\n"
        + tsv(*((n, *pair) for n, s in enumerate(SENTENCES) for pair in zip(*s, strict=True))),
        quoted(("tokens", "ner_tags"), *(map(list, sentence) for sentence in SENTENCES)),
        quoted(("tokens", "ner_tags"), *(map(np.array, sentence) for sentence in SENTENCES)),
    ],
)
def test_tagged_sentences_in_any_layout(read, content):
    assert read(content, "tag") == SENTENCES
    unlabelled = read(content, "tag", labelled=False, labels=("O", "B-PER"))
    assert [words for words, _ in unlabelled] == [words for words, _ in SENTENCES]


@pytest.mark.parametrize("write", [tsv, quoted])
def test_tagged_sentences_with_spaces_between_their_words(read, write):
    assert read(write(("text", "tags"), *(map(" ".join, s) for s in SENTENCES)), "tag") == SENTENCES


@pytest.mark.parametrize(
    ("lines", "split"),
    [(["Ada left us", "She was sad"], str.split), (["他在北京读书", "她去了上海工作"], list)],
)
def test_raw_text_to_tag_is_not_columns_for_having_empty_lines(read, lines, split):
    found = read("\n".join([*lines * 2, "", *lines]), "tag", labelled=False, split=split)
    assert [list(words) for words, _ in found] == [*map(split, lines * 2), [], *map(split, lines)]


def test_tags_that_are_numbers_get_a_warning(caplog):
    task_of("tag", read_examples([{"tokens": ["a", "b"], "ner_tags": [3, 0]}], Wanted("tag")))
    assert "mark no entities" in caplog.text


@pytest.mark.parametrize(
    ("task", "given", "expected"),
    [
        (
            "classify",
            {"text": ["a", "b"], "label": np.array([True, False])},
            [(("a",), "true"), (("b",), "false")],
        ),
        ("tag", [list(zip(*sentence, strict=True)) for sentence in SENTENCES], SENTENCES),
        ("tag", {"tokens": ["a", "b"], "tags": ["X", "Y"]}, [(("a", "b"), ("X", "Y"))]),
        ("choice", [("c", "a", "b", 0)], [(("c", "a", "b"), 0)]),
        ("choice", [("c", ["a", "b"], "B")], [(("c", "a", "b"), 1)]),
        ("choice", [{"question": "c", "options": [3, 1], "answer": 1}], [(("c", "3", "1"), 1)]),
        (
            "choice",
            [
                {"question": "c", "options": [*"312"], "answer": "2"},
                {"question": "d", "options": [*"120"], "answer": "1"},
            ],
            [((*"c312",), 2), ((*"d120",), 0)],
        ),
    ],
)
def test_examples_from_python(task, given, expected):
    found = read_examples(given, Wanted(task))
    assert [example[:2] for example in found.items] == expected
    again = read_examples(given, Wanted(task, labelled=False).as_learnt(task_of(task, found)))
    assert [example.texts for example in again.items] == [texts for texts, _ in expected]


@pytest.mark.parametrize(
    ("given", "message"), [([["good", "film"]], "needs a text"), ("好" * 300, "goes in a list")]
)
def test_what_is_not_a_list_of_texts_is_refused(given, message):
    with pytest.raises(JaxembError, match=message):
        read_examples(given, Wanted("classify", labelled=False, labels=("a", "b"), texts=1))


def test_conll_u_has_upos_unless_told_otherwise(read):
    def line(id_, form, upos="_", xpos="_"):
        return (id_, form, "_", upos, xpos, *"_____")

    words = [line("1-2", "del"), line(1, "de", "ADP", "P"), line(2, "el", "DET", "D")]
    content = "# text = del 10 000\n" + tsv(*words, line("2.1", "x"), line(3, "10 000", "NUM", "Z"))
    assert read(content, "tag") == [(("de", "el", "10 000"), ("ADP", "DET", "NUM"))]
    assert read(content, "tag", label_column="xpos")[0][1] == ("P", "D", "Z")
    with pytest.raises(JaxembError, match=r"'xpoz' for --label-column\. Did you mean xpos"):
        read(content, "tag", label_column="xpoz")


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
    header = "InputStoryid InputSentence1 InputSentence2 RandomFifthSentenceQuiz1"
    header += " RandomFifthSentenceQuiz2 AnswerRightEnding"
    cloze = quoted(header.split(), ("9f", "One.", "Two.", "No.", "Yes.", 2))
    assert read(cloze, "choice") == [(("One. Two.", "No.", "Yes."), 1)]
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


@pytest.mark.parametrize("kind", [list, np.array])
def test_squads_answers_may_be_printed_into_a_cell(read, kind):
    answers = {"text": kind(["Ada", "Ada's"]), "answer_start": kind([0, 0])}
    content = quoted(("question", "context", "answers"), ("Who?", "Ada's here", answers))
    assert read(content, "qa")[0][1] == (Answer("Ada", 0), Answer("Ada's", 0))


def test_a_question_and_a_context_in_each_others_place_are_refused():
    with pytest.raises(JaxembError, match="not in their contexts"):
        task_of("qa", read_examples([("Ada left.", "Who?", "Ada")], Wanted("qa")))


def test_texts_to_predict_may_be_bare_lines_or_have_labels(read):
    texts = [(text,) for text, _ in REVIEWS]
    options = {"labelled": False, "labels": ("bad", "good"), "texts": 1}
    for content in (tsv(*texts), tsv(*REVIEWS), quoted(*REVIEWS)):
        for name in ("file.txt", "file.csv"):
            assert [example[0] for example in read(content, name=name, **options)] == texts
    assert [one[0] for one in read(tsv(["text"], *texts), name="file.tsv", **options)] == texts


def test_labels_that_the_model_lacks_are_counted_or_refused(caplog):
    task = task_of("classify", read_examples(REVIEWS, Wanted("classify")))
    check_labels(task, read_examples([("a", "bad"), ("b", "so-so")], Wanted("classify")))
    assert "1 of the 2 labels" in caplog.text
    with pytest.raises(JaxembError, match="Spell them alike"):
        check_labels(task, read_examples([("a", 0), ("b", 1)], Wanted("classify")))
    with pytest.raises(JaxembError, match="nothing to learn"):
        task_of("classify", read_examples(REVIEWS[1:3], Wanted("classify")))


@pytest.mark.parametrize(
    ("stray", "added"), [("GOOD", ()), ("1.0", ()), ("1.10", ("1.10",)), ("17", ("17",))]
)
def test_another_spelling_is_the_same_label_and_a_stray_is_pointed_out(caplog, stray, added):
    rows = [("a", "good"), ("b", "1")] * 5 + [("Total", stray)]
    labels = task_of("classify", read_examples(rows, Wanted("classify"))).labels
    assert {*labels} == {"good", "1", *added}
    assert ("only one example has" in caplog.text) == bool(added)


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
@pytest.mark.slow
@pytest.mark.thorough
def test_real_files_have_their_published_counts(data, caplog, task, file, count, words):
    found = read_examples(data / "tasks" / file, Wanted(task))
    assert len(found.items) == count and not caplog.text
    assert words is None or sum(len(example.texts) for example in found.items) == words
    unlabelled = Wanted(task, labelled=False).as_learnt(task_of(task, found))
    again = read_examples(data / "tasks" / file, unlabelled)
    assert [example.texts for example in again.items] == [example.texts for example in found.items]


def test_choices_that_are_counted_in_floats_keep_their_numbering():
    rows = [{"context": "a", "choices": ["b", "c"], "label": label} for label in (1.0, "2.0")]
    assert [one.target for one in read_examples(rows, Wanted("choice")).items] == [0, 1]


def test_a_first_text_is_never_taken_for_a_header_unannounced(read, caplog):
    for first in ("Quality", "Sentence 1"):
        assert read(f"{first}\nA fine film\n", labelled=False)[0][0] == (first,)
    assert len(read("Comment\nA fine film\n", name="a.csv", labelled=False)) == 1
    assert not caplog.text
    assert len(read("Comment\nA fine film\n", labelled=False)) == 2
    assert len(read("Comment\nA fine film\n", labelled=False, header=True)) == 1


@pytest.mark.parametrize("key", ["data", "paragraphs", "qas"])
def test_a_record_may_have_a_field_named_like_one_of_squads(read, key):
    records = [{"text": text, "label": label, key: []} for text, label in REVIEWS]
    assert read(jsonl(*records)) == [((text,), label) for text, label in REVIEWS]


@pytest.mark.parametrize("name", ["a.jsonl", "a.ndjson"])
def test_json_lines_may_have_one_line(read, name):
    words = ("Ada", "left", "London")
    assert read(jsonl(words), "tag", name, labelled=False) == [(words, None)]


@pytest.mark.parametrize("first", ["#", "", "-"])
def test_a_column_of_a_tag_file_may_have_no_name(read, first):
    rows = [(first, "word", "tag"), (1, "Ada", "B-PER"), (2, "left", "O")]
    assert read(tsv(*rows), "tag") == [(("Ada", "left"), ("B-PER", "O"))]


def test_excels_line_that_names_the_separator_is_no_row(read):
    assert read("sep=;\n" + quoted(*REVIEWS, delimiter=";")) == read(tsv(*REVIEWS))


def test_a_column_of_ids_never_stands_in_for_a_missing_one(read):
    with pytest.raises(JaxembError, match="needs a pair of texts, and a label"):
        read(
            tsv(("index", "premise", "hypothesis"), *((n, *p) for n, p in enumerate(PAIRS))),
            "entail",
        )


def test_questions_without_answers_are_pointed_out_if_the_model_always_gives_one(caplog):
    asked = [{"question": "Who?", "context": "Ada left.", "answers": a} for a in (["Ada"], [])]
    check_labels(Task("qa"), read_examples(asked, Wanted("qa")))
    assert "the given data has 1 question with no answer" in caplog.text


@pytest.mark.parametrize(
    ("above", "separator"),
    [
        ("NER annotations\n\n", "\t"),
        ("NER annotations batch 1\n\nWord\tTag\n", "\t"),
        ("Export;2024\nWord;Tag\n", ";"),
        ("My tags;\nWord;Tag\n", ";"),
    ],
)
def test_a_title_above_tagged_words(read, above, separator, caplog):
    words = "Ada\tB-PER\nleft\tO\n\nBob\tB-PER\ncame\tO\nback\tO\n".replace("\t", separator)
    name = "tags.csv" if separator == ";" else "tags.conll"
    assert read(above + words, "tag", name) == read(words, "tag", name)
    assert "line 1 looks like a title, and is skipped" in caplog.text


def test_tags_are_understood_however_they_are_spelt(read):
    small = read_examples([(["Ada", "L", "left"], ["b-per", "i-per", "0"])], Wanted("tag"))
    assert task_of("tag", small).entities
    assert entities(small.items[0].target) == [("per", 0, 2)]
    assert read("Ada b_per\nleft 0\n", "tag", labels=("O", "B-PER"))[0][1] == ("B-PER", "O")


def test_columns_that_are_the_wrong_way_round_are_pointed_out(read, caplog):
    with pytest.raises(JaxembError, match="more tags than words"):
        task_of("tag", read_examples([(["O"] * 30, [f"w{n}" for n in range(30)])], Wanted("tag")))
    read(tsv(("Ada left early.", "Who left?"), ("Bob came.", "Who came?")), "qa", labelled=False)
    assert "look like questions" in caplog.text


def test_every_row_to_predict_keeps_its_place(read, caplog):
    rows = quoted(("Satz A", "Satz B"), PAIRS[0], ("", ""), PAIRS[1], delimiter=";")
    assert len(read(rows, "similarity", "new.csv", labelled=False)) == 4
    assert "pass --header" in caplog.text
