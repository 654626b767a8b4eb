"""The work that both sides do."""

from pathlib import Path

from experiments.benchmarks.duel import Task, mixed_texts

STEPS, WARM_UP = 75, 6
CONTEXT, VOCABULARY, LAYERS, DIM, HEADS, BATCH = 128, 8192, 4, 256, 4, 16
NEW_TOKENS = 64

TASKS = {
    "GPT training": Task("train", "gpt"),
    "BERT training": Task("train", "bert"),
    "BERT-base embedding": Task("embed", "google-bert/bert-base-uncased", {"texts": 128}),
    "MiniLM embedding": Task("embed", "sentence-transformers/all-MiniLM-L6-v2", {"texts": 800}),
    "GPT-2 generation": Task("generate", "openai-community/gpt2", {"prompts": 1, "beams": 1}),
    "GPT-2 generation, 8 prompts": Task(
        "generate", "openai-community/gpt2", {"prompts": 8, "beams": 1}
    ),
    "GPT-2 generation, 4 beams": Task(
        "generate", "openai-community/gpt2", {"prompts": 1, "beams": 4}
    ),
}


def prompts(corpus: Path, count: int) -> list[str]:
    texts = mixed_texts(corpus, count)
    return [" ".join(text.split()[: 8 + 2 * number]) for number, text in enumerate(texts)]
