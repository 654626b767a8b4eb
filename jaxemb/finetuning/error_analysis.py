"""What a model gets wrong on labelled examples, and how far its scores can be trusted."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxemb.errors import JaxembError
from jaxemb.evaluation.report.mistakes import ErrorAnalysis, Pair
from jaxemb.finetuning import metrics
from jaxemb.finetuning.calibration import expected_calibration_error, reliability
from jaxemb.finetuning.files.examples import Example, Examples
from jaxemb.task import Task, entities
from jaxemb.tokenizers.words import get_tokenizer

Record = dict[str, Any]

_LEFT_TO_A_PERSON = (0, 0.05, 0.1, 0.2, 0.3, 0.5)
_WORDS_AROUND = 8


class _Decision(NamedTuple):
    """An example's answer, or one word's tag."""

    example: Example
    truth: Any
    predicted: Any
    score: float
    is_right: bool
    word: int | None = None


def check_analysable(task: Task) -> None:
    if task.name == "similarity":
        raise JaxembError(
            "errors is for answers that are right or wrong, and this model gives ratings. "
            "`predict --out` writes each beside the file's own, and `evaluate` correlates them."
        )


def analyse(task: Task, examples: Examples, records: list[Record]) -> ErrorAnalysis:
    each = zip(examples.items, records, strict=True)
    decisions = [one for pair in each for one in _decisions(task, examples, *pair)]
    scores = np.array([one.score for one in decisions])
    are_right = np.array([one.is_right for one in decisions])
    wrong = sorted((one for one in decisions if not one.is_right), key=lambda one: -one.score)
    mistakes = [_mistake(task, one) for one in wrong]
    pairs = Counter(tuple(pair) for one in mistakes for pair in one["confusions"])
    bins = reliability(scores, are_right)
    return ErrorAnalysis(
        file=examples.name,
        task=task.name,
        examples=len(examples.items),
        predictions=len(decisions),
        accuracy=float(are_right.mean()),
        confidence=float(scores.mean()),
        ece=expected_calibration_error(bins),
        labels=_by_label(task, examples, records, decisions),
        confusions=[{"truth": a, "predicted": b, "count": n} for (a, b), n in pairs.most_common()],
        mistakes=mistakes,
        abstention=_abstention(scores, are_right),
        reliability=[one._asdict() for one in bins],
    )


def _decisions(task: Task, examples: Examples, one: Example, record: Record) -> Iterator[_Decision]:
    if task.name == "tag":
        for word, (a, b, score) in enumerate(
            zip(one.target, record["tags"], record["scores"], strict=True)
        ):
            yield _Decision(one, a, b, score, a == b, word)
    elif task.name == "qa":
        accepted, said = [answer.text for answer in one.target], record["answer"]
        is_right = metrics.answer_scores(said, accepted, one.texts[1])[0]
        yield _Decision(one, next(iter(accepted), ""), said, record["score"], is_right)
    else:
        truth, said = one.target, record.get("label")
        if task.name == "multilabel":
            truth, said = sorted(truth), sorted(record["labels"])
        elif task.name == "choice":
            truth, said = examples.option_names[truth], examples.option_names[record["index"]]
        yield _Decision(one, truth, said, record["score"], truth == said)


def _mistake(task: Task, decision: _Decision) -> Record:
    example, truth, predicted, score, _, word = decision
    found: Record = {"place": example.place} | ({"id": example.id} if example.id else {})
    if word is None:
        found["text"] = "\n".join(example.texts)
    else:
        words = list(example.texts)
        words[word] = f"[{words[word]}]"
        near = words[max(0, word - _WORDS_AROUND) : word + _WORDS_AROUND + 1]
        found |= {"word": example.texts[word], "text": get_tokenizer(task.tokenizer).join(near)}
    confusions = list(map(list, _confused(task, truth, predicted)))
    return found | {
        "truth": truth,
        "predicted": predicted,
        "score": score,
        "confusions": confusions,
    }


def _confused(task: Task, truth: Any, predicted: Any) -> list[Pair]:
    """Among sets, each missed label with each spurious one. None stands for an absent side."""
    if task.name != "multilabel":
        return [] if task.name == "qa" else [(truth, predicted)]
    missed, spurious = (
        [x for x in a if x not in b] for a, b in ((truth, predicted), (predicted, truth))
    )
    return list(itertools.product(missed or [None], spurious or [None]))


def _by_label(
    task: Task, examples: Examples, records: list[Record], decisions: list[_Decision]
) -> list[Record]:
    """The lowest F1 first. Tags that mark spans are counted by whole entities."""
    if task.name == "qa":
        return []
    sides: Any = [one.truth for one in decisions], [one.predicted for one in decisions]
    if task.entities:
        sides = [one.target for one in examples.items], [one["tags"] for one in records]

    def items(answer: Any) -> list[tuple[str, Any]]:
        if task.entities:
            return [(one.type, one) for one in entities(answer)]
        return [(label, None) for label in (answer if task.name == "multilabel" else [answer])]

    true, said = ({(*x, n) for n, own in enumerate(side) for x in items(own)} for side in sides)
    shared, support, given = (Counter(x[0] for x in found) for found in (true & said, true, said))
    rows: list[Record] = [
        {
            "label": label,
            "precision": shared[label] / given[label] if given[label] else None,
            "recall": shared[label] / support[label] if support[label] else None,
            "f1": metrics.f1(shared[label], support[label], given[label]),
            "support": support[label],
        }
        for label in support | given
    ]
    return sorted(rows, key=lambda row: (row["f1"], -row["support"], row["label"]))


def _abstention(scores: np.ndarray, are_right: np.ndarray) -> list[Record]:
    """The accuracy of the answers whose score reaches each of some thresholds."""
    ordered = np.sort(scores)
    thresholds = dict.fromkeys(float(ordered[int(x * len(scores))]) for x in _LEFT_TO_A_PERSON)
    return [
        {
            "threshold": least,
            "coverage": float(kept.mean()),
            "accuracy": float(are_right[kept].mean()),
        }
        for least in thresholds
        for kept in [scores >= least]
    ]
