"""The peer's side: transformers on PyTorch, in a bare loop with batches grouped by length.

It takes a task, its two files and a run.json for the recipe, and prints the best dev score.
The files are read and the answers scored by jaxemb's code, none of which loads JAX.
"""

import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from experiments.benchmarks.duel import compiled_if_asked
from jaxemb.evaluation.scores import spearman
from jaxemb.finetuning import metrics
from jaxemb.finetuning.files.examples import Example, Wanted
from jaxemb.finetuning.files.reading import read_examples
from jaxemb.finetuning.metrics import answer_scores

Features = list[dict[str, Any]]

_IGNORED = -100
_PADDED = ("input_ids", "token_type_ids", "attention_mask")
_TARGETS = ("labels", "start_positions", "end_positions")
_SCORED_AT_ONCE = 32


class Setting(NamedTuple):
    task: dict[str, Any]
    tokenizer: Any

    def tokenize(self, *texts: Any, **options: Any) -> tuple[Any, Features]:
        options = {"truncation": True, "max_length": self.task["max_length"]} | options
        found = self.tokenizer(*texts, **options)
        return found, [{key: found[key][n] for key in _PADDED} for n in range(len(found.input_ids))]


def _texts(setting: Setting, examples: list[Example]) -> Features:
    task, columns = setting.task, zip(*(example.texts for example in examples), strict=True)
    features = setting.tokenize(*map(list, columns))[1]
    for feature, (_, target, *_) in zip(features, examples, strict=True):
        is_label = isinstance(target, str)
        feature["labels"] = (
            task["labels"].index(target) if is_label else (target - task["mean"]) / task["spread"]
        )
    return features


def _words(setting: Setting, examples: list[Example]) -> Features:
    sentences = [list(example.texts) for example in examples]
    found, features = setting.tokenize(sentences, is_split_into_words=True)
    for n, (feature, example) in enumerate(zip(features, examples, strict=True)):
        words = found.word_ids(n)
        feature["firsts"] = {word: words.index(word) for word in words if word is not None}
        feature["labels"] = [_IGNORED] * len(words)
        for word, place in feature["firsts"].items():
            feature["labels"][place] = setting.task["labels"].index(example.target[word])
    return features


def _windows(setting: Setting, examples: list[Example]) -> Features:
    found, features = setting.tokenize(
        *map(list, zip(*(example.texts for example in examples), strict=True)),
        truncation="only_second",
        stride=setting.task["overlap"],
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    for n, feature in enumerate(features):
        answer = examples[number := found.overflow_to_sample_mapping[n]].target[0]
        edges = (answer.start, answer.start + len(answer.text.rstrip()) - 1)
        start, end = (found.char_to_token(n, edge, sequence_index=1) for edge in edges)
        start, end = (0, 0) if start is None or end is None else (start, end)
        first = found.sequence_ids(n).index(1)
        feature |= {"start_positions": start, "end_positions": end, "example": number}
        feature |= {"first": first, "spans": found.offset_mapping[n][first:-1]}
    return features


def _text_score(task: Any, examples: list[Example], features: Features, logits: Any) -> Any:
    truth = [example.target for example in examples]
    if task["name"] == "similarity":
        return spearman(truth, [row.item() for row in logits])
    return metrics.accuracy(truth, [task["labels"][row.argmax()] for row in logits])


def _word_score(task: Any, examples: list[Example], features: Features, logits: Any) -> float:
    said = []
    for example, feature, rows in zip(examples, features, logits, strict=True):
        best, firsts = rows.argmax(-1).tolist(), feature["firsts"]
        places = range(len(example.texts))
        said.append([task["labels"][best[firsts[n]]] if n in firsts else "O" for n in places])
    return metrics.entity_f1([example.target for example in examples], said)[0]


def _answer_score(task: Any, examples: list[Example], features: Features, logits: Any) -> float:
    best = [(-torch.inf, 0, 0)] * len(examples)
    for feature, rows in zip(features, logits, strict=True):
        spans, number = feature["spans"], feature["example"]
        starts, ends = rows[feature["first"] :][: len(spans)].T
        sums = starts[:, None] + ends[None]
        allowed = torch.ones_like(sums, dtype=torch.bool).triu().tril(task["longest_answer"] - 1)
        start, end = divmod(int(sums.where(allowed, -torch.inf).argmax()), len(spans))
        best[number] = max(best[number], (float(sums[start, end]), spans[start][0], spans[end][1]))
    return statistics.fmean(
        answer_scores(context[start:end], [answer.text for answer in answers], context)[1]
        for ((_, context), answers, *_), (_, start, end) in zip(examples, best, strict=True)
    )


_KINDS: dict[str, tuple[str, Callable[..., Features], Callable[..., float]]] = {
    "tag": ("TokenClassification", _words, _word_score),
    "qa": ("QuestionAnswering", _windows, _answer_score),
}


def _batches(features: Features, order: list[int], size: int) -> Iterator[dict[str, Any]]:
    for start in range(0, len(order), size):
        chosen, batch = [features[n] for n in order[start : start + size]], {}
        for key in chosen[0].keys() & {*_PADDED, *_TARGETS}:
            values = [feature[key] for feature in chosen]
            if isinstance(values[0], list):
                longest, filler = max(map(len, values)), _IGNORED if key == "labels" else 0
                values = [row + [filler] * (longest - len(row)) for row in values]
            batch[key] = torch.tensor(values)
        yield batch


@torch.inference_mode()
def _logits(model: Any, features: Features) -> list[Any]:
    order = sorted(range(len(features)), key=lambda n: len(features[n]["input_ids"]))
    rows: list[Any] = []
    for batch in _batches(features, order, _SCORED_AT_ONCE):
        out = model.eval()(**{key: batch[key] for key in _PADDED})
        rows += out.logits if "logits" in out else torch.stack(out.to_tuple(), -1)
    return [row for _, row in sorted(zip(order, rows, strict=True), key=lambda pair: pair[0])]


def finetune(name: str, train: str, dev: str, recipe: Path, seed: int) -> float:
    record = json.loads(recipe.read_text())
    config, task = record["config"], record["tuning"]["task"]
    head, encode, score = _KINDS.get(task["name"], ("SequenceClassification", _texts, _text_score))
    transformers.set_seed(seed)
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(
        name,
        num_labels=2 if task["name"] == "qa" else len(task["labels"]) or 1,
        hidden_dropout_prob=config["dropout"],
        attention_probs_dropout_prob=config["attention_dropout"],
    )
    setting = Setting(task, transformers.AutoTokenizer.from_pretrained(name))
    examples = [read_examples(file, Wanted(task["name"])).items for file in (train, dev)]
    training, held_out = (encode(setting, items) for items in examples)

    size, lengths = config["batch_size"], [len(feature["input_ids"]) for feature in training]
    steps = config["epochs"] * -(-len(training) // size)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, config["weight_decay"]), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, config["learning_rate"], fused=True)
    rates = transformers.get_linear_schedule_with_warmup(optimizer, config["warmup"] * steps, steps)
    scores, step, forward = [], 0, compiled_if_asked(model, dynamic=True)
    for _ in range(config["epochs"]):
        for batch in _batches(training, get_length_grouped_indices(lengths, size), size):
            model.train()
            forward(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), config["clip_norm"])
            optimizer.step()
            rates.step()
            optimizer.zero_grad()
            if (step := step + 1) % config["valid_every"] == 0 or step == steps:
                scores.append(score(task, examples[1], held_out, _logits(model, held_out)))
    return max(scores)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    name, train, dev, recipe, seed = sys.argv[1:6]
    print(json.dumps([{"score": finetune(name, train, dev, Path(recipe), int(seed))}]))
