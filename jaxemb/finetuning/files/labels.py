"""What a file's labels are, however it writes them, and what they say about its task."""

import dataclasses
import itertools
import logging
import re
import statistics
from collections import Counter
from collections.abc import Iterable
from typing import Any

from jaxemb.errors import JaxembError, excerpt, plural
from jaxemb.finetuning.files.examples import WITH_LABELS, Examples, Wanted, meaning
from jaxemb.task import Task, marks_spans, scheme_of
from jaxemb.tokenizers.words import fold

_WITH_SEVERAL = ("multilabel", "tag")
_SEPARATORS, _WHOLE = ",;|", "none"
_LOOSE = " /+"  # These may separate labels too, but many a single label has them.
_UNEVEN = 3  # The commonest class has so many times the examples of the rarest.

log = logging.getLogger(__name__)


def with_final_labels(examples: Examples, wanted: Wanted) -> Examples:
    """Splits them, names numbered ones, and spells each as the model or most of the file does."""
    if not wanted.labelled or wanted.task not in WITH_LABELS:
        return examples
    name, cells = examples.name, _counts(wanted.task, examples)
    parts = _split_cells(name, cells, wanted, examples.has_lists)
    given = [one.strip() for one in wanted.label_names.split(",")] if wanted.label_names else ()
    by_number = tuple(given or examples.label_names or wanted.usual_label_names)
    final = {
        cell: [_named(name, part, by_number) for part in parts.get(cell, [cell])] for cell in cells
    }
    if wanted.task != "tag":
        counts = Counter[str]()
        for cell, labels in final.items():
            counts.update(dict.fromkeys(labels, cells[cell]))
        spelling = _spellings(name, counts, wanted)
        final = {cell: [spelling[label] for label in labels] for cell, labels in final.items()}

    def target(own: Any) -> Any:
        if wanted.task not in _WITH_SEVERAL:
            return final[own][0]
        found = tuple(label for cell in own for label in final[cell])
        return found if wanted.task == "tag" else tuple(sorted(set(found)))

    items = [one._replace(target=target(one.target)) for one in examples.items]
    return examples._replace(items=items, label_names=by_number)


def task_of(name: str, training: Examples) -> Task:
    """What a model must remember of its training file. Labels that cannot be learnt are refused."""
    remembered = ("text_columns", "label_column", "label_names")
    task = Task(name, **{key: getattr(training, key) for key in remembered})
    targets = [example.target for example in training.items]
    if name == "qa":
        _check_answers(training)
        return dataclasses.replace(task, may_abstain=not all(targets))
    if name == "choice":
        return dataclasses.replace(task, labels=training.option_names)
    counts = _counts(name, training)
    if len(counts) < 2:
        raise JaxembError(
            f"Every example in {training.name} has {excerpt(''.join(map(str, counts)))}, so there "
            "is nothing to learn. Check --label-column."
        )
    texts = len(training.items[0].texts)
    if name == "similarity":
        mean, spread = statistics.fmean(targets), statistics.pstdev(targets)
        log.info("The scores in %s run from %g to %g.", training.name, min(targets), max(targets))
        return dataclasses.replace(task, texts=texts, mean=mean, spread=spread)
    labels = tuple(sorted(counts, key=_natural_order))
    if name == "tag":
        return _with_tags(dataclasses.replace(task, labels=labels), training, counts)
    if len(labels) > max(20, counts.total() / 2):
        raise JaxembError(
            f"{training.name} has {len(labels):,} labels for {len(targets):,} examples, such as "
            f"{excerpt(labels[0])}. Check --label-column and --task."
        )
    _warn_of_strays(training.name, counts)
    uneven = max(counts.values()) >= _UNEVEN * min(counts.values())
    return dataclasses.replace(task, labels=labels, texts=texts, uneven=uneven)


def class_weights(task: Task, training: Examples) -> tuple[float, ...]:
    """scikit-learn's balanced ones. For multilabel, a label's positives weigh as its negatives."""
    if task.name not in WITH_LABELS:
        raise JaxembError(f"--class-weight is for --task {', '.join(WITH_LABELS)}. Leave it out.")
    counts = _counts(task.name, training)
    each = [max(counts[label], 1) for label in task.labels]
    if task.name == "multilabel":
        return tuple(max(len(training.items) - count, 1) / count for count in each)
    return tuple(counts.total() / len(counts) / count for count in each)


def check_labels(task: Task, examples: Examples) -> None:
    """A label that the model cannot give counts as wrong, unless that is true of all."""
    if task.name == "qa":
        _check_answers(examples)
        if not task.may_abstain and (empty := sum(not one.target for one in examples.items)):
            log.warning(
                "%s has %s with no answer, counted as wrong, since this model always gives one. "
                "If it was published for SQuAD 2, add %s to its config.json.",
                *(examples.name, plural(empty, "question"), '"jaxemb_may_abstain": true'),
            )
    if task.name not in WITH_LABELS:
        return
    counts = _counts(task.name, examples)
    if not (unseen := [label for label in counts if label not in task.labels]):
        return
    theirs, ours = (", ".join(map(excerpt, labels[:5])) for labels in (unseen, task.labels))
    if len(unseen) == len(counts):
        raise JaxembError(
            f"{examples.name} has labels such as {theirs}, and the model's are such as {ours}. "
            "Spell them alike, or check --label-column."
        )
    share = f"{sum(counts[label] for label in unseen):,} of the {counts.total():,}"
    problem = "are not among the model's, and count as wrong"
    log.warning("%s labels in %s %s: %s.", share, examples.name, problem, theirs)


def _counts(name: str, examples: Examples) -> Counter[str]:
    targets = (example.target for example in examples.items)
    return Counter(itertools.chain.from_iterable(targets) if name in _WITH_SEVERAL else targets)


def _split_cells(
    name: str, cells: Iterable[str], wanted: Wanted, has_lists: bool
) -> dict[str, list[str]]:
    """The labels in those cells that may list several. Any doubt is refused."""
    chosen, is_multilabel = wanted.label_separator, wanted.task == "multilabel"
    if is_multilabel and chosen not in (None, _WHOLE):
        return _split(cells, chosen or "")
    if wanted.task == "tag" or chosen or has_lists or (wanted.labels and not is_multilabel):
        return {}
    new = [cell for cell in cells if cell not in wanted.labels]
    present = [one for one in _SEPARATORS if any(one in cell for cell in new)]
    if not is_multilabel:
        lists = [_overlap(_split(new, x)) for x in present]
        lists += [_reordered(_split(new, x)) for x in _LOOSE]
        if example := next(filter(None, lists), None):
            raise JaxembError(
                f"{name} has labels such as {excerpt(example)}, which list several. Pass --task "
                f"multilabel, or --label-separator {_WHOLE} if each is one class."
            )
        return {}
    if len(present) == 1:
        return _split(new, present[0])
    if doubts := present or [x for x in _LOOSE if _overlap(_split(new, x))]:
        raise JaxembError(
            f"In {name}, {' or '.join(map(repr, doubts))} may separate the labels of a cell. Give "
            f"--label-separator, which may be {_WHOLE}."
        )
    return {}


def _split(cells: Iterable[str], separator: str) -> dict[str, list[str]]:
    return {cell: [*filter(None, map(str.strip, cell.split(separator)))] for cell in cells}


def _reordered(parts: dict[str, list[str]]) -> str | None:
    """A cell that lists another's labels in another order."""
    orders = {tuple(own): cell for cell, own in parts.items()}
    sets = Counter(map(frozenset, orders))
    return next((orders[own] for own in orders if own[1:] and sets[frozenset(own)] > 1), None)


def _overlap(parts: dict[str, list[str]]) -> str | None:
    """A cell that lists another's labels: in another order, or with more."""
    sets = {frozenset(own): cell for cell, own in parts.items()}
    for own, cell in sets.items():
        if len(own) > 1 and any(own - {one} in sets or frozenset([one]) in sets for one in own):
            return cell
    return _reordered(parts)


def _named(name: str, label: str, by_number: tuple[str, ...]) -> str:
    if not (by_number and label.isdecimal()) or label in by_number:
        return label
    if len(label) > 9 or int(label) >= len(by_number):
        raise JaxembError(
            f"{name} has the label {excerpt(label)}, and there are only {len(by_number)} names, "
            "which count from 0. Check --label-names."
        )
    return by_number[int(label)]


def _spellings(name: str, counts: Counter[str], wanted: Wanted) -> dict[str, str]:
    """`Good` and `good` are one label, as are 1 and 1.0. `A` and `a`, or 1.1 and 1.10, are two."""
    if wanted.labels:
        learnt = {meaning(label): label for label in reversed(wanted.labels)}
        return {x: x if x in wanted.labels else learnt.get(meaning(x), x) for x in counts}
    firsts: dict[str, str] = {}

    def plain(label: str) -> str:
        is_letter = label.isalpha() and not label[1:]
        return label if is_letter else re.sub(r"(?<=\d)\.0$", "", fold(label))

    found = {label: firsts.setdefault(plain(label), label) for label, _ in counts.most_common()}
    if other := next((label for label in found if found[label] != label), None):
        both = excerpt(other), excerpt(found[other])
        log.info("%s: labels such as %s and %s count as the same label.", name, *both)
    return found


def _with_tags(task: Task, training: Examples, counts: Counter[str]) -> Task:
    tags, words = task.labels, Counter(word for one in training.items for word in one.texts)
    if len(tags) > max(20, len(words)):
        raise JaxembError(
            f"{training.name} has more tags than words, such as {excerpt(tags[-1])}. "
            "Choose its columns with --text-columns and --label-column."
        )
    _warn_of_strays(training.name, counts)
    if all(map(str.isdecimal, tags)):
        log.warning(
            "The tags in %s are numbers, which mark no entities, so f1 is over single words. "
            "For entities, name them with --label-names, such as O,B-PER,I-PER.",
            training.name,
        )
    characters = sum(count for word, count in words.items() if len(word) == 1)
    return dataclasses.replace(
        task,
        entities=marks_spans(tags) or counts["O"] > counts.total() / 2,
        tokenizer="chars" if characters > 0.95 * words.total() else "words",
        scheme=scheme_of(one.target for one in training.items) if marks_spans(tags) else "",
    )


def _warn_of_strays(name: str, counts: Counter[str]) -> None:
    """A row of totals or a second header gives a label of its own, and so does a misspelling."""
    if (lone := [label for label in counts if counts[label] == 1]) and max(counts.values()) >= 5:
        log.warning(
            "In %s, only one example has the label %s.", name, " or ".join(map(excerpt, lone[:5]))
        )


def _natural_order(label: str) -> tuple[bool, int, str]:
    """O comes first, and 2 before 10."""
    return label != "O", len(label) if label.isdecimal() else 0, label


def _check_answers(examples: Examples) -> None:
    found = [
        any(answer.text.split()[0].casefold() in example.texts[1].casefold() for answer in answers)
        for example in examples.items
        if (answers := example.target)
    ]
    if sum(found) < len(found) / 2:
        raise JaxembError(
            f"Most answers in {examples.name} are not in their contexts. Check --label-column, "
            "and --text-columns, which takes the question and then the context."
        )
