"""jaxemb's side, through its public interface."""

import json
import tempfile
from pathlib import Path
from typing import Any

import h5py

import jaxemb
from experiments.benchmarks import duel
from experiments.benchmarks.duel import Outcome
from experiments.benchmarks.elmo import tasks
from jaxemb.models.elmo.allennlp import written_options
from jaxemb.tokenizers.words import get_tokenizer


def train(preset: str, corpus: Path, steps: int) -> Outcome:
    sizes = {"steps": steps, "batch_size": tasks.BATCH, "max_vocab": tasks.VOCABULARY}
    settings: dict[str, Any] = {"preset": preset, "dropout": 0, **sizes}
    with tempfile.TemporaryDirectory() as run:
        jaxemb.train("elmo", corpus, out=run, progress=False, **settings)
        return Outcome(duel.seconds_after(tasks.warm_up(steps), Path(run)))


def embed(preset: str, corpus: Path, texts: int) -> Outcome:
    config, chosen = tasks.config_of(preset), tasks.word_lists(corpus, texts)
    with tempfile.TemporaryDirectory() as folder:
        options = written_options(config, get_tokenizer("whitespace"))
        Path(folder, "options.json").write_text(json.dumps(options))
        with h5py.File(Path(folder, "weights.hdf5"), "w") as file:
            file.update(tasks.random_weights(config))
        model = jaxemb.load(folder)
    return duel.second_run(lambda: model.embed(chosen)[:, :: config.dim // 8].tolist())


if __name__ == "__main__":
    duel.serve({"train": train, "embed": embed})
