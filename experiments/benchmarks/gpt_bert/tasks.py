"""The work that both sides do, and how each reports it."""

import json
import re
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

STEPS, WARM_UP = 30, 5
CONTEXT, VOCABULARY, LAYERS, DIM, HEADS, BATCH = 128, 8192, 4, 256, 4, 16
NEW_TOKENS = 64


class Outcome(NamedTuple):
    seconds: float  # Once compiled and warm.
    result: Any = None  # What the two sides should agree on.


class Task(NamedTuple):
    kind: str
    model: str
    options: Mapping[str, int] = {}


TASKS = {
    "train GPT": Task("train", "gpt"),
    "train BERT": Task("train", "bert"),
    "embed, BERT-base": Task("embed", "google-bert/bert-base-uncased", {"texts": 128}),
    "embed, MiniLM": Task("embed", "sentence-transformers/all-MiniLM-L6-v2", {"texts": 800}),
    "generate, 1 prompt": Task("generate", "openai-community/gpt2", {"prompts": 1, "beams": 1}),
    "generate, 8 prompts": Task("generate", "openai-community/gpt2", {"prompts": 8, "beams": 1}),
    "generate, 4 beams": Task("generate", "openai-community/gpt2", {"prompts": 1, "beams": 4}),
}


def mixed_texts(corpus: Path, count: int) -> list[str]:
    """Paragraphs of up to 1,000 characters, three in four of them cut to their first sentence."""
    lines = [line for line in corpus.read_text("utf-8").splitlines() if 0 < len(line) <= 1000]
    return [re.split(r"(?<=\.) ", t)[0] if n % 4 else t for n, t in enumerate(lines[:count])]


def prompts(corpus: Path, count: int) -> list[str]:
    texts = mixed_texts(corpus, count)
    return [" ".join(text.split()[: 8 + 2 * number]) for number, text in enumerate(texts)]


def second_run(work: Callable[[], Any]) -> Outcome:
    work()
    start = time.perf_counter()
    result = work()
    return Outcome(time.perf_counter() - start, result)


def serve(kinds: Mapping[str, Callable[..., Outcome]]) -> None:
    """Does the task that the arguments name, and prints its outcome."""
    task, corpus = TASKS[sys.argv[1]], Path(sys.argv[2])
    print(json.dumps(kinds[task.kind](task.model, corpus, **task.options)))
