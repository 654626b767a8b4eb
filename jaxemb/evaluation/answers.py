"""Exact match and F1 of an answer (Rajpurkar et al. 2016), with Chinese counted by character."""

import string
from collections import Counter
from collections.abc import Sequence

import regex

from jaxemb.evaluation.labels import f1

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_HAS_UNSPACED = regex.compile(f"[{_UNSPACED}]")
_TOKEN = regex.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_ARTICLE = regex.compile(r"\b(?:a|an|the)\b")
_NO_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)


def answer_scores(answer: str, accepted: Sequence[str], context: str) -> tuple[bool, float]:
    """Against the nearest `accepted` answer. If there is none, the right answer is empty."""
    is_chinese = len(_HAS_UNSPACED.findall(context)) > len(context) / 10
    said, *truths = (_tokens(text, is_chinese) for text in (answer, *(accepted or [""])))
    if said in truths:
        return True, 1.0
    shared = ((Counter(said) & Counter(truth)).total() for truth in truths)
    return False, max(f1(n, len(t), len(said)) for n, t in zip(shared, truths, strict=True))


def _tokens(text: str, is_chinese: bool) -> list[str]:
    """English loses only ASCII punctuation, so that scores compare with SQuAD's published ones."""
    text = text.lower().translate(_NO_ASCII_PUNCTUATION)
    if is_chinese:
        return _TOKEN.findall(regex.sub(r"\p{P}", "", text))
    return _ARTICLE.sub(" ", text).split()
