"""ELMo on PyTorch. nn.LSTM cannot clip, so this does a little less work than jaxemb's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from experiments.benchmarks.elmo.tasks import cell_name
from jaxemb.models.elmo import encoder
from jaxemb.models.elmo.config import ELMoConfig


class Network(nn.Module):
    def __init__(self, config: ELMoConfig) -> None:
        super().__init__()
        width, features = config.dim // 2, sum(number for _, number in config.filter_shapes)
        self.config, self.table = config, nn.Embedding(encoder.CHARACTERS, config.char_dim)
        self.filters = nn.ModuleList(
            nn.Conv1d(config.char_dim, number, span) for span, number in config.filter_shapes
        )
        self.highways = nn.ModuleList(
            nn.Linear(features, 2 * features) for _ in range(config.highways)
        )
        self.projection = nn.Linear(features, width)
        shape = {"input_size": width, "hidden_size": config.cells, "proj_size": width}
        self.stacks = nn.ModuleList(
            nn.ModuleList(nn.LSTM(**shape) for _ in range(config.layers)) for _ in range(2)
        )

    def spell(self, words: Sequence[str]) -> Any:
        """Without the filler that cannot change the result."""
        ids = encoder.spell(words, self.config.word_length)
        needed = encoder.columns_needed(ids, max(self.config.filter_shapes)[0])
        return torch.from_numpy(ids[:, :needed].astype(np.int64)).to(self.table.weight.device)

    def encode(self, spellings: Any) -> Any:
        letters = self.table(spellings).transpose(1, 2)
        words = torch.cat([conv(letters).max(dim=2).values for conv in self.filters], 1).relu()
        for highway in self.highways:
            gate, changed = highway(words).chunk(2, dim=1)
            words = torch.lerp(words, changed.relu(), gate.sigmoid())
        return self.projection(words)

    def read(self, way: int, inputs: Any) -> Any:
        """The last layer of one direction, for inputs [T, B, D] in the order that it reads."""
        for layer, lstm in enumerate(self.stacks[way]):
            outputs = lstm(inputs)[0]
            inputs = outputs + inputs if layer else outputs
        return inputs

    def load_allennlp(self, arrays: Mapping[str, np.ndarray]) -> None:
        stored = {name: torch.from_numpy(array) for name, array in arrays.items()}
        state = {"table.weight": stored["char_embed"], "projection.bias": stored["CNN_proj/b_proj"]}
        state["projection.weight"] = stored["CNN_proj/W_proj"].T
        for n in range(len(self.filters)):
            state[f"filters.{n}.weight"] = stored[f"CNN/W_cnn_{n}"][0].permute(2, 1, 0)
            state[f"filters.{n}.bias"] = stored[f"CNN/b_cnn_{n}"]
        for n in range(len(self.highways)):
            for name, letter in (("weight", "W"), ("bias", "b")):
                parts = [stored[f"CNN_high_{n}/{letter}_{p}"].t() for p in ("carry", "transform")]
                state[f"highways.{n}.{name}"] = torch.cat(parts)
        for way, layer in np.ndindex(2, self.config.layers):
            lstm = _lstm_state(
                *(stored[f"{cell_name(way, layer)}/{n}"] for n in ("W_0", "B", "W_P_0"))
            )
            state |= {f"stacks.{way}.{layer}.{name}_l0": value for name, value in lstm.items()}
        self.load_state_dict(state)


def _lstm_state(weights: Any, bias: Any, projection: Any) -> dict[str, Any]:
    def reordered(gates: Any) -> Any:
        admit, candidate, forget, show = gates.chunk(4)
        return torch.cat([admit, forget, candidate, show])

    inputs, recurrent = reordered(weights.T).chunk(2, dim=1)
    forget_bias = torch.tensor([0.0, 1, 0, 0]).repeat_interleave(len(projection))
    matrices = {"weight_ih": inputs, "weight_hh": recurrent, "weight_hr": projection.T}
    return matrices | {"bias_ih": reordered(bias), "bias_hh": forget_bias}
