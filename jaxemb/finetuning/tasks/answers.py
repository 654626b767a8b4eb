"""An answer is a span of its context, found by start and end scores over sliding windows."""

import dataclasses
import itertools
import logging
import re
import statistics
from collections import Counter
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.evaluation.scores import Score
from jaxemb.finetuning.backbone import Backbone
from jaxemb.finetuning.files.examples import Answer, Example, Examples
from jaxemb.finetuning.metrics import answer_scores
from jaxemb.finetuning.sequences import InputSequence, Instance, Tokenized
from jaxemb.finetuning.tasks.spec import MASKED, Outputs, Record, TaskSpec, score_row, softmax
from jaxemb.inference.alignment import tokens_of_words
from jaxemb.nn.losses import cross_entropy, summed
from jaxemb.task import Task

_LONGEST_QUESTION = 64
_IN_A_WORD = "[0-9A-Za-zÀ-ž]"  # Chinese has no spaces to tell where a word ends.

log = logging.getLogger(__name__)


def _adapt(task: Task, backbone: Backbone, training: Examples) -> Task:
    """BERT's 30 tokens are few for Chinese, which has one for each character."""
    texts = [example.target[0].text for example in training.items if example.target]
    usual = np.percentile([0, *(len(one.ids) for one in backbone.tokenize(texts))], 99)
    return dataclasses.replace(task, longest_answer=max(Task.longest_answer, round(usual)))


def _encode(
    task: Task, backbone: Backbone, examples: Examples, training: bool
) -> tuple[list[Instance], int]:
    tokenized = backbone.tokenize_distinct(text for one in examples.items for text in one.texts)
    room = backbone.room(task.max_length, 2)
    longest, counts = min(_LONGEST_QUESTION, room // 2), Counter[str]()
    instances: list[Instance] = []
    for number, example in enumerate(examples.items):
        question, context = (tokenized[text] for text in example.texts)
        counts["truncated"] += len(question.ids) > longest
        question = question.part(0, longest)
        spans = list(_windows(len(context.ids), room - len(question.ids), task.overlap))
        windows = [backbone.build_sequence([question, context.part(*span)]) for span in spans]
        # No answer is at [CLS], or the one token of GPT's that has seen all.
        nowhere = [len(one.tokens) - 1 if backbone.causal else 0 for one in windows]
        targets = np.array([nowhere, nowhere], np.int32).T
        if training and example.target:
            answer = _answer_tokens(example, context, counts)
            holders = [
                n for n, (a, b) in enumerate(spans) if answer and a <= answer[0] <= answer[1] < b
            ]
            if not answer or not holders:
                counts["too long" if answer else "absent"] += 1
                continue
            for n in holders:
                targets[n] = np.add(answer, windows[n].last_start - spans[n][0])
        instances += (Instance(number, [w], at) for w, at in zip(windows, targets, strict=True))
    _report(examples, counts)
    return instances, counts["truncated"]


def _windows(tokens: int, room: int, overlap: int) -> Iterator[tuple[int, int]]:
    overlap = min(overlap, room // 2)
    return ((start, start + room) for start in range(0, max(1, tokens - overlap), room - overlap))


def locate(answer: Answer, context: str) -> tuple[int, int] | None:
    """The answer's characters: where the file says, or else the nearest span that has them."""
    text, stated = answer.text.strip(), max(answer.start or 0, 0)
    if answer.start is not None and context.startswith(text, stated):
        return stated, stated + len(text)
    words = r"\s+".join(map(re.escape, text.split()))
    whole = rf"(?<!{_IN_A_WORD}){words}(?!{_IN_A_WORD})"  # "one" is not the one in "money".
    for pattern, flags in itertools.product((whole, words), (0, re.IGNORECASE)):
        if spans := [match.span(1) for match in re.finditer(f"(?=({pattern}))", context, flags)]:
            return min(spans, key=lambda span: abs(span[0] - stated))
    return None


def _answer_tokens(
    example: Example, context: Tokenized, counts: Counter[str]
) -> tuple[int, int] | None:
    """The first and last token of the first answer that can be found."""
    found = []
    for answer in example.target:
        span = locate(answer, context.text)
        if answer.start is not None:
            is_right = answer.start >= 0 and context.text.startswith(answer.text, answer.start)
            counts["answers"] += 1
            counts["right" if is_right else "repaired" if span else "lost"] += 1
        found += [span] if span else []
    tokens = tokens_of_words(np.array(found, int).reshape(-1, 2), context.spans).tolist()
    return next(((first, stop - 1) for first, stop in tokens if first < stop), None)


def _report(examples: Examples, counts: Counter[str]) -> None:
    if wrong := counts["answers"] - counts["right"]:
        log.warning(
            "%s of the %s answers in %s are not at their answer_start: %s were found elsewhere in "
            "the context, and %s were not.",
            *(f"{wrong:,}", f"{counts['answers']:,}", examples.name),
            *(f"{counts['repaired']:,}", f"{counts['lost']:,}"),
        )
    reasons = {
        "absent": "no answer of theirs is in the context",
        "too long": "no window holds the whole answer. Raise --max-length or --overlap",
    }
    for fault, reason in reasons.items():
        if counts[fault]:
            share = f"{counts[fault]:,} of the {len(examples.items):,}"
            log.warning("Skipped %s questions in %s: %s.", share, examples.name, reason)


def _loss(
    task: Task,
    logits: Float[Array, "E T 2"],
    lengths: Int[Array, "E 1"],
    targets: Int[Array, "E 2"],
) -> tuple[Array, Array]:
    """The mean of the start's and the end's, each a softmax over the window."""
    is_token = jnp.arange(logits.shape[1])[None] < lengths
    scores = jnp.where(is_token[:, None], logits.swapaxes(1, 2), MASKED)
    return summed(cross_entropy(scores, targets).mean(axis=1), lengths[:, 0] > 0)


def _decode(task: Task, example: Example, outputs: Outputs) -> Record:
    """The span with the highest start + end in any window. It has the context's own characters."""
    context = example.texts[1]
    spans = [_best_span(one.sequences[0], logits, task.longest_answer) for one, logits in outputs]
    best, start, end, score = max(spans, key=lambda span: span[0])
    if task.may_abstain:
        nulls = [(one.target[0], logits) for one, logits in outputs]
        none, logits = min(nulls, key=lambda null: null[1][null[0]].sum())
        if logits[none].sum() > best:
            start, end, score = 0, 0, float(softmax(logits.T)[:, none].prod())
    text = context[start:end]
    start, end = end - len(text.lstrip()), start + len(text.rstrip())
    record = {"answer": context[start:end], "start": start, "end": end, "score": score}
    return record if example.id is None else record | {"id": example.id}


def _best_span(
    window: InputSequence, logits: np.ndarray, longest: int
) -> tuple[float, int, int, float]:
    """Its start + end, its characters, and its probability within the window."""
    context = window.texts[-1]
    is_text = np.array([bool(context.text[a:b].strip()) for a, b in context.spans.tolist()])
    if not is_text.any():
        return -np.inf, 0, 0, 0.0
    starts, ends = np.where(is_text, logits[window.last_start :][: len(is_text)].T, -np.inf)
    ends = np.pad(ends, (0, longest - 1), constant_values=-np.inf)
    sums = starts[:, None] + np.lib.stride_tricks.sliding_window_view(ends, longest)
    first, more = divmod(int(sums.argmax()), longest)
    shares = softmax(logits.T)[:, window.last_start + first :]
    start, end = int(context.spans[first, 0]), int(context.spans[first + more, 1])
    return float(sums[first, more]), start, end, float(shares[0, 0] * shares[1, more])


def _score(task: Task, examples: Examples, records: list[Record]) -> list[Score]:
    scores = [
        answer_scores(record["answer"], [one.text for one in example.target], example.texts[1])
        for example, record in zip(examples.items, records, strict=True)
    ]
    exact, overlap = map(statistics.fmean, zip(*scores, strict=True))
    return [score_row(examples, "f1", overlap), score_row(examples, "exact_match", exact)]


QA = TaskSpec(
    outputs=lambda task: 2,
    encode=_encode,
    loss=_loss,
    decode=_decode,
    score=_score,
    goal=lambda task: "f1",
    blank_record=dict.fromkeys(("answer", "start", "end", "score")),
    adapt=_adapt,
    keeps_sequences=True,
)
