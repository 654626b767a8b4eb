"""jaxemb's side, through its public interface."""

from pathlib import Path

import jaxemb
from experiments.benchmarks import duel
from experiments.benchmarks.duel import Outcome
from experiments.benchmarks.engines import tasks
from experiments.benchmarks.gpt_bert import tasks as gpt_bert


def _load(name: str, int8: bool = False) -> jaxemb.Model:
    return jaxemb.load(f"hf:{name}", dtype="int8" if int8 else "float32")


def embed(name: str, corpus: Path, texts: int, int8: bool) -> Outcome:
    model, chosen = _load(name, int8), duel.mixed_texts(corpus, texts)
    return duel.best_run(lambda: model.embed(chosen)[:, :8].tolist())


def query(name: str, corpus: Path) -> Outcome:
    model, chosen = _load(name), tasks.queries(corpus)
    return duel.best_run(lambda: [model.embed([text])[0, :8].tolist() for text in chosen])


def generate(name: str, corpus: Path, prompts: int, int8: bool) -> Outcome:
    model, chosen = _load(name, int8), gpt_bert.prompts(corpus, prompts)
    found = duel.best_run(lambda: model.generate(chosen, max_tokens=gpt_bert.NEW_TOKENS))
    return found._replace(result=None) if int8 else found  # Rounding soon changes a greedy text.


def static(name: str, corpus: Path, texts: int) -> Outcome:
    if not (folder := tasks.static_folder(name, corpus)).exists():
        _load(name).export(folder, "model2vec")
    model, chosen = jaxemb.load(folder), duel.mixed_texts(corpus, texts)
    return duel.best_run(lambda: model.embed(chosen)[:100, :8].tolist())


if __name__ == "__main__":
    duel.serve({"embed": embed, "query": query, "generate": generate, "static": static})
