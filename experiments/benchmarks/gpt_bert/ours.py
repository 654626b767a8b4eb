"""jaxemb's side, through its public interface."""

import tempfile
from pathlib import Path

import jaxemb
from experiments.benchmarks import duel
from experiments.benchmarks.duel import Outcome
from experiments.benchmarks.gpt_bert import tasks


def train(model: str, corpus: Path) -> Outcome:
    with tempfile.TemporaryDirectory() as run:
        jaxemb.train(
            model,
            corpus,
            out=run,
            progress=False,
            steps=tasks.STEPS,
            batch_size=tasks.BATCH,
            context=tasks.CONTEXT,
            max_vocab=tasks.VOCABULARY,
            layers=tasks.LAYERS,
            dim=tasks.DIM,
            heads=tasks.HEADS,
            dropout=0,
        )
        return Outcome(duel.seconds_after(tasks.WARM_UP, Path(run)))


def embed(name: str, corpus: Path, texts: int) -> Outcome:
    model, chosen = jaxemb.load(f"hf:{name}"), duel.mixed_texts(corpus, texts)
    return duel.second_run(lambda: model.embed(chosen)[:, :8].tolist())


def generate(name: str, corpus: Path, prompts: int, beams: int) -> Outcome:
    model, chosen = jaxemb.load(f"hf:{name}"), tasks.prompts(corpus, prompts)
    return duel.second_run(lambda: model.generate(chosen, max_tokens=tasks.NEW_TOKENS, beams=beams))


if __name__ == "__main__":
    duel.serve(tasks.TASKS, {"train": train, "embed": embed, "generate": generate})
