"""The work that both sides do, by the peer."""

from pathlib import Path

from experiments.benchmarks.duel import Task, mixed_texts

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2"
QUERIES = 200

TASKS = {
    "ONNX Runtime": {
        "Engine: MiniLM": Task("embed", MINILM, {"texts": 600, "int8": False}),
        "Engine: MiniLM in int8": Task("embed", MINILM, {"texts": 600, "int8": True}),
        f"Engine: MiniLM, {QUERIES} single queries": Task("query", MINILM),
    },
    "CTranslate2": {
        f"Engine: GPT-2{' in int8' * int8}, batch of {count}": Task(
            "generate", GPT2, {"prompts": count, "int8": int8}
        )
        for count in (1, 8)
        for int8 in (False, True)
    },
    "model2vec": {"Engine: a static folder": Task("static", MINILM, {"texts": 40_000})},
}


def queries(corpus: Path) -> list[str]:
    return [" ".join(text.split()[:8]) for text in mixed_texts(corpus, QUERIES)]


def static_folder(name: str, corpus: Path) -> Path:
    """jaxemb's side, which goes first, distils the table that both read."""
    return corpus.with_name(name.replace("/", "-"))
