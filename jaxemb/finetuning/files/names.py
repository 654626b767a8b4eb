"""What data sets call their columns, the likeliest first. Case and punctuation are left out."""

import re

from jaxemb.io.tables import TEXT_NAMES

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

ANSWERS = ("answers", "answer", "answertext", "答案")
ANSWER_START = ("answerstart", "start")
QUESTION_ID = ("id", "qid")

TOKENS = ("tokens", "words", "token", "word", "form")
WORDS = (*TOKENS, *TEXT)
SENTENCE_ID = ("sentenceid", "sentid", "sentenceidx", "sentence")
TAGS = ("nertags", "tags", "labels", "ner", "label", "tag", "upos", "postags", "pos")

IDS = ("", "id", "idx", "index", "qid", "uid", "guid", "pairid", "unnamed0")
ASIDE = {*IDS, *ANSWER_START, "isimpossible"}  # Never worth a mention if unused.
_OF_ANY_TASK = {*TEXT, *SCORE, *IDS[1:], *(name for pair in PAIRS for name in pair)}
_OF_ONE_TASK = {
    "choice": {*CONTEXT, *QUESTION, *OPTIONS, *CHOSEN},
    "tag": {*WORDS, *TAGS},
    "qa": {*CONTEXT, *QUESTION, *ANSWERS},
}


def known(task: str) -> set[str]:
    """`pos` names a column of tags, but in a file of reviews it is a label."""
    return _OF_ANY_TASK | _OF_ONE_TASK.get(task, set())
