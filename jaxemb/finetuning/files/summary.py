"""What a training file says about its task, and how that guides the reading of later files."""

import dataclasses
import itertools
import logging
import statistics
from collections import Counter
from collections.abc import Iterable

from jaxemb.errors import JaxembError, excerpt
from jaxemb.finetuning.files.examples import Examples, Wanted
from jaxemb.finetuning.files.labels import WITH_LABELS
from jaxemb.task import Task, marks_spans, scheme_of
from jaxemb.tokenizers.words import get_tokenizer

_UNEVEN = 3  # The commonest class has so many times the examples of the rarest.

log = logging.getLogger(__name__)


def task_of(name: str, training: Examples) -> Task:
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
        if len(labels) > max(20, len({word for one in training.items for word in one.texts})):
            raise JaxembError(
                f"{training.name} has more tags than words, such as {excerpt(labels[-1])}. "
                "Choose its columns with --text-columns and --label-column."
            )
        _warn_of_strays(training.name, counts)
        if all(map(str.isdecimal, labels)):
            log.warning(
                "The tags in %s are numbers, which mark no entities, so f1 is over single words. "
                "For entities, name them with --label-names, such as O,B-PER,I-PER.",
                training.name,
            )
        entities = marks_spans(labels) or counts["O"] > counts.total() / 2
        words = "chars" if _are_characters(w for e in training.items for w in e.texts) else "words"
        scheme = scheme_of(targets) if marks_spans(labels) else ""
        return dataclasses.replace(
            task, labels=labels, entities=entities, tokenizer=words, scheme=scheme
        )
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


def _warn_of_strays(name: str, counts: Counter[str]) -> None:
    """A row of totals or a second header gives a label of its own, and so does a misspelling."""
    if (lone := [label for label in counts if counts[label] == 1]) and max(counts.values()) >= 5:
        log.warning("In %s, only one example has %s.", name, " or ".join(map(excerpt, lone[:5])))


def _counts(name: str, examples: Examples) -> Counter[str]:
    targets = (example.target for example in examples.items)
    has_several = name in ("tag", "multilabel")
    return Counter(itertools.chain.from_iterable(targets) if has_several else targets)


def _natural_order(label: str) -> tuple[bool, int, str]:
    """O comes first, and 2 before 10."""
    return label != "O", len(label) if label.isdecimal() else 0, label


def _are_characters(words: Iterable[str]) -> bool:
    lengths = Counter(len(word) == 1 for word in words)
    return lengths[True] > 0.95 * lengths.total()


def wanted_for(task: Task, flags: Wanted) -> Wanted:
    return flags._replace(
        labels=task.labels,
        texts=task.texts,
        usual_text_columns=task.text_columns,
        usual_label_column=task.label_column,
        usual_label_names=task.label_names,
        label_separator=flags.label_separator or task.label_separator or None,
        split=get_tokenizer(task.tokenizer).split,
    )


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


def check_labels(task: Task, examples: Examples) -> None:
    """A label that the model cannot give counts as wrong, unless that is true of all."""
    if task.name == "qa":
        _check_answers(examples)
        if not task.may_abstain and (empty := sum(not one.target for one in examples.items)):
            log.warning(
                "%s questions in %s have no answer, and count as wrong, since this model always "
                "gives one. If it was published for SQuAD 2, add %s to its config.json.",
                *(f"{empty:,}", examples.name, '"jaxemb_may_abstain": true'),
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
