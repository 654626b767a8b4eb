"""What data sets call their columns, and finding a column by name.

The likeliest names come first. Case and punctuation are left out.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxemb.errors import JaxembError, excerpt, suggest
from jaxemb.io.tables import TEXT_NAMES, plain_name

TEXT = TEXT_NAMES
PAIRS = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question", "sent", "s", "句子")),
    *((f"{stem}a", f"{stem}b") for stem in ("sentence", "text")),
    *(("premise", "hypothesis"), ("1string", "2string"), ("text", "textpair")),
    *(("question", "sentence"), ("question", "passage"), ("query", "passage")),
    *(("text", "textb"), ("text", "text2"), ("text", "hypothesis"), ("sentence", "sentence2")),
    *(("question", "answer"), ("query", "document")),
)
SURE_LABEL = ("goldlabel", "label", "labels", "entailmentjudgment", "标签")
LABEL = (
    *SURE_LABEL,
    *("class", "category", "target", "sentiment", "polarity", "intent", "topic", "emotion"),
    *("isduplicate", "quality", "y", "类别", "rating", "stars", "score", "tag"),
    *("classes", "categories", "intents", "topics", "emotions", "genres", "tags"),
)
SCORE = (
    *("score", "similarity", "similarityscore", "relatednessscore", "relatedness", "相似度"),
    *LABEL,
)

CONTEXT = (
    *("context", "premise", "passage", "paragraph", "article", "story", "ctx", "startphrase"),
    *("goal", "prompt", "text", "sentence", "上下文", "文章", "段落"),
)
QUESTION = ("question", "query", "asksfor", "问题")
OPTIONS = ("choices", "options", "endings", "alternatives", "candidates")
OPTION = re.compile(r"(choice|option|ending|alternative|answer|sol|op|a|\w*quiz)(\d+|[a-e])|[a-e]")
STORY = re.compile(r"inputsentence\d")
FROM_ONE = ("mostplausiblealternative", "answerrightending")  # COPA and Story Cloze count so.
CHOSEN = ("answerkey", "answer", *FROM_ONE, "correct")

ANCHOR = ("anchor", "query", "question", "问题", "查询", "prompt", "title")
POSITIVE = (
    *("positive", "pos", "positives", "positivepassage", "positivepassages", "chosen"),
    *("document", "passage", "answer", "context", "答案", "response", "body", "abstract"),
)
NEGATIVE = re.compile(r"(hard)?neg(ative)?s?(passage|document|doc|text|ctx)?s?\d*|rejected")
RATING = re.compile("relevan|similar|score|rating|grade|selected|duplicate|paraphrase|match")

ANSWERS = ("answers", "answer", "answertext", "答案")
ANSWER_START = ("answerstart", "start")

TOKENS = ("tokens", "words", "token", "word", "form")
WORDS = (*TOKENS, *TEXT)
SENTENCE_ID = ("sentenceid", "sentid", "sentenceidx", "sentence")
TAGS = ("nertags", "tags", "labels", "ner", "label", "tag", "upos", "postags", "pos")

IDS = ("", "id", "idx", "index", "qid", "uid", "guid", "pairid", "unnamed0")
ASIDE = {*IDS, *ANSWER_START, "isimpossible"}  # Never worth a mention if unused.
_OF_ANY_TASK = {*TEXT, *SCORE, *IDS[1:], *(name for pair in PAIRS for name in pair)}


class Needs(NamedTuple):
    """What a task needs of a table. `texts` and `label` say so in a message."""

    counts: Sequence[int]  # How many columns of text an example may have.
    texts: str
    label: str = "a label"
    label_names: Sequence[str] = LABEL
    own_names: Sequence[str] = ()  # `pos` names a column of tags, but among reviews it is a label.


_CLASSES = Needs((1, 2), "a text or a pair of texts")
NEEDS = {
    "classify": _CLASSES,
    "multilabel": _CLASSES,
    "entail": Needs((2,), "a pair of texts"),
    "similarity": Needs((2,), "a pair of texts", "a score", SCORE),
    "choice": Needs(
        range(2, 1000),
        "a context and its options",
        label_names=(*SURE_LABEL, *CHOSEN),
        own_names=(*CONTEXT, *QUESTION, *OPTIONS, *CHOSEN),
    ),
    "tag": Needs((1,), "words", "tags", TAGS, (*WORDS, *TAGS)),
    "qa": Needs(
        (2,), "a question and its context", "answers", ANSWERS, (*CONTEXT, *QUESTION, *ANSWERS)
    ),
    "embed": Needs(
        range(1, 1000),
        "two texts that belong together and any hard negatives, two texts and a rating, or a text",
        "a class",
        SCORE,
        (*ANCHOR, *POSITIVE, "negative", "neg", "hardnegative"),
    ),
}


def known(task: str) -> set[str]:
    """The names by which a header is told from data."""
    return _OF_ANY_TASK | {*NEEDS[task].own_names}


def matching(header: Sequence[str], candidates: Sequence[str]) -> list[int]:
    """The columns that have these names, in the order of the names."""
    plain = list(map(plain_name, header))
    return [plain.index(name) for name in candidates if name in plain]


def find(header: Sequence[str], candidates: Sequence[str]) -> int | None:
    return next(iter(matching(header, candidates)), None)


def id_column(header: Sequence[str]) -> int | None:
    """One of a usual name, or else a first column such as `ticket_id`."""
    is_first = bool(header and re.fullmatch(r".+([ _-](id|ID|Id)|[a-z]I[dD])", header[0]))
    usual = [*matching(header, ("id", "qid")), *[0] * is_first, *matching(header, IDS[1:])]
    return next(iter(usual), None)


def column_named(header: Sequence[str], width: int, name: str) -> int | None:
    """By its exact name, its number from 1, or its plain name."""
    for valid in (header, [str(number) for number in range(1, width + 1)]):
        if name in valid:
            return valid.index(name)
    return find(header, [plain_name(name)])


def flagged_column(file: str, header: Sequence[str], width: int, flag: str, name: str) -> int:
    """The one that the user named, which must be there."""
    if (found := column_named(header, width, name := name.strip())) is None:
        advice = suggest(name, [*filter(None, header)] or map(str, range(1, width + 1)))
        raise JaxembError(f"{file} has no column {excerpt(name)} for {flag}. {advice}")
    return found
