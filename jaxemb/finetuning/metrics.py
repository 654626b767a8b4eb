"""Scores of predicted labels, tags and answers."""

import itertools
import statistics
import string
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence, Set

import regex

from jaxemb.evaluation.scores import SectionScore
from jaxemb.task import entities

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_HAS_UNSPACED = regex.compile(f"[{_UNSPACED}]")
_TOKEN = regex.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_ARTICLE = regex.compile(r"\b(?:a|an|the)\b")
_NO_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)


def accuracy(truth: Sequence[Hashable], predicted: Sequence[Hashable]) -> float:
    return statistics.fmean(a == b for a, b in zip(truth, predicted, strict=True))


def f1(shared: int, true: int, predicted: int) -> float:
    """The harmonic mean of precision and recall."""
    return 2 * shared / (true + predicted) if shared else 0.0


def f1_by_label(shared: Counter[str], true: Counter[str], said: Counter[str]) -> list[SectionScore]:
    scores = {label: f1(shared[label], true[label], said[label]) for label in sorted(true | said)}
    return [
        SectionScore(section=label, score=score, covered=true[label], total=true[label])
        for label, score in scores.items()
    ]


def macro_f1(truth: Sequence[str], predicted: Sequence[str]) -> tuple[float, list[SectionScore]]:
    """The mean over the labels that either side has, and each one's own."""
    shared = Counter(a for a, b in zip(truth, predicted, strict=True) if a == b)
    sections = f1_by_label(shared, Counter(truth), Counter(predicted))
    return mean_of(sections), sections


def mean_of(sections: list[SectionScore]) -> float:
    return statistics.fmean([section["score"] or 0 for section in sections] or [0])


def micro_f1(
    truth: Sequence[Set[str]], predicted: Sequence[Set[str]]
) -> tuple[float, list[SectionScore]]:
    """Over all the labels of all examples, and for each label."""
    shared = (a & b for a, b in zip(truth, predicted, strict=True))
    counts = [Counter(itertools.chain.from_iterable(side)) for side in (shared, truth, predicted)]
    return f1(*(count.total() for count in counts)), f1_by_label(*counts)


def entity_f1(
    truth: Iterable[Sequence[str]], predicted: Iterable[Sequence[str]]
) -> tuple[float, list[SectionScore]]:
    """Over all entities, and for each type. One is right if its type and both its ends are."""
    true, said = (
        {(number, entity) for number, tags in enumerate(side) for entity in entities(tags)}
        for side in (truth, predicted)
    )
    sets = (true & said, true, said)
    sections = f1_by_label(*(Counter(entity.type for _, entity in found) for found in sets))
    return f1(*map(len, sets)), sections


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
