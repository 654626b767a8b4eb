"""The work that both sides do. With JAX_PLATFORMS=cuda, both do more of it, on the GPU."""

import os
from pathlib import Path

import numpy as np

from experiments.benchmarks.duel import Task, mixed_texts
from jaxemb.models.elmo.config import ELMoConfig
from jaxemb.tokenizers.words import get_tokenizer

ON_GPU = os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cuda"
VOCABULARY = 10_000
BATCH = 256 if ON_GPU else 32

TASKS = {
    "ELMo training": Task("train", "laptop", {"steps": 500 if ON_GPU else 125}),
    "ELMo training, paper": Task("train", "paper", {"steps": 100 if ON_GPU else 5}),
    "ELMo embedding": Task("embed", "laptop", {"texts": 20_000 if ON_GPU else 2000}),
    "ELMo embedding, paper": Task("embed", "paper", {"texts": 10_000 if ON_GPU else 256}),
}


def warm_up(steps: int) -> int:
    return steps // 5


def config_of(preset: str) -> ELMoConfig:
    return ELMoConfig(**ELMoConfig.presets[preset])


def word_lists(corpus: Path, count: int) -> list[list[str]]:
    return [words for words in map(get_tokenizer("words"), mixed_texts(corpus, count)) if words]


def random_weights(config: ELMoConfig) -> dict[str, np.ndarray]:
    """In AllenNLP's layout. They are too small to reach the clips, which nn.LSTM lacks."""
    width, features = config.dim // 2, sum(number for _, number in config.filter_shapes)
    shapes: dict[str, tuple[int, ...]] = {"char_embed": (261, config.char_dim)}
    for n, (span, number) in enumerate(config.filter_shapes):
        shapes |= {
            f"CNN/W_cnn_{n}": (1, span, config.char_dim, number),
            f"CNN/b_cnn_{n}": (number,),
        }
    for n in range(config.highways):
        for part in ("carry", "transform"):
            shapes[f"CNN_high_{n}/W_{part}"] = (features, features)
            shapes[f"CNN_high_{n}/b_{part}"] = (features,)
    shapes |= {"CNN_proj/W_proj": (features, width), "CNN_proj/b_proj": (width,)}
    for cell in (cell_name(way, layer) for way in range(2) for layer in range(config.layers)):
        shapes |= {f"{cell}/W_0": (2 * width, 4 * config.cells), f"{cell}/B": (4 * config.cells,)}
        shapes[f"{cell}/W_P_0"] = (config.cells, width)
    rng = np.random.default_rng(0)
    return {
        name: (rng.random(shape, np.float32) - 0.5) * 2 / shape[-2:][0] ** 0.5
        for name, shape in shapes.items()
    }


def cell_name(way: int, layer: int) -> str:
    return f"RNN_{way}/RNN/MultiRNNCell/Cell{layer}/LSTMCell"
