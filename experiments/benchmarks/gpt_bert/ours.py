"""jaxemb's side, through its public interface."""

import json
import tempfile
from pathlib import Path

import jaxemb
from experiments.benchmarks.gpt_bert import tasks
from experiments.benchmarks.gpt_bert.tasks import Outcome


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
        records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    seconds = {record["step"]: record["seconds"] for record in records}
    return Outcome(seconds[tasks.STEPS] - seconds[tasks.WARM_UP])


def embed(name: str, corpus: Path, texts: int) -> Outcome:
    model, chosen = jaxemb.load(f"hf:{name}"), tasks.mixed_texts(corpus, texts)
    return tasks.second_run(lambda: model.embed(chosen)[:, :8].tolist())


def generate(name: str, corpus: Path, prompts: int, beams: int) -> Outcome:
    model, chosen = jaxemb.load(f"hf:{name}"), tasks.prompts(corpus, prompts)
    return tasks.second_run(
        lambda: model.generate(chosen, max_tokens=tasks.NEW_TOKENS, beams=beams)
    )


if __name__ == "__main__":
    tasks.serve({"train": train, "embed": embed, "generate": generate})
