"""ELMo's settings."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from jaxemb.config import OwnFormat, Resolved, RunConfig, like, setting
from jaxemb.errors import JaxembError, excerpt
from jaxemb.training.config import DenseConfig, negative_setting

Filters = tuple[tuple[int, int], ...]  # Each is a width and a number.

_FILTER = r"\s*[1-9]\d{0,2}:[1-9]\d{0,4}\s*"


def filters_text(filters: Iterable[Iterable[int]]) -> str:
    return ",".join(":".join(map(str, pair)) for pair in filters)


def _size(default: int, help: str, minimum: int = 1, maximum: int = 65_536) -> Any:
    return setting(default, help, minimum=minimum, maximum=maximum, inherited=True)


_shape = functools.partial(setting, inherited=True)


@dataclass(frozen=True, kw_only=True)
class ELMoConfig(DenseConfig):
    predicts_text: ClassVar[bool] = True
    contextual: ClassVar[bool] = True
    own_format: ClassVar[OwnFormat | None] = OwnFormat("elmo", "*options*.json", "*.hdf5")
    presets: ClassVar = {
        "tiny": {"dim": 32, "cells": 64, "filters": "1:8,2:8,3:16,4:32", "char_dim": 8}
        | {"word_length": 16, "context": 16, "negative": 128, "min_count": 1}
        | {"steps": 300, "batch_size": 16, "learning_rate": 1e-2, "dropout": 0.0},
        "laptop": {},
        # Peters et al. 2018, section 3.4, for a corpus of a billion words.
        "paper": {"dim": 1024, "cells": 4096, "highways": 2}
        | {"filters": "1:32,2:32,3:64,4:128,5:256,6:512,7:1024"}
        | {"negative": 8192, "dropout": 0.1, "learning_rate": 1e-3},
    }

    epochs: int | None = like(RunConfig, "epochs", usually="to suit its size")
    batch_size: int | None = setting(
        None, "windows in a step (default: to suit the devices)", minimum=1, maximum=2**20
    )
    context: int = setting(32, "tokens in a training window", minimum=1, maximum=65_536)
    dim: int = _size(256, "length of a word's vector, half of it from each direction", 2)
    cells: int = _size(512, "cells of each LSTM, before its projection")
    layers: int = _size(2, "LSTMs in each direction", maximum=64)
    skip: bool = _shape(True, "add its input to each LSTM's output but the first's (default: on)")
    cell_clip: float = _shape(3.0, "the largest value of a cell; 0 for no limit", minimum=0)
    projection_clip: float = _shape(3.0, "the same for an LSTM's output", minimum=0)
    encoder: str = _shape(
        "characters",
        "read a word by its spelling, or look it up in a table",
        choices=("characters", "words"),
    )
    word_length: int = _size(50, "room for a word's UTF-8 bytes and two marks", 3, 1024)
    char_dim: int = _size(16, "length of a byte's vector")
    filters: str = _shape("1:32,2:32,3:64,4:128,5:128", "the CNN's filters, as WIDTH:NUMBER,...")
    activation: str = _shape("relu", "that of the CNN", choices=("relu", "tanh"))
    highways: int = _size(1, "highway layers after the CNN", 0, 64)
    dropout: float | None = setting(
        None,
        "the share of each LSTM's input and of the last output to drop (default: by the epochs)",
        minimum=0,
        below=1,
    )
    negative: int = negative_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % 2:
            raise JaxembError(f"--dim is shared by two directions, so it cannot be {self.dim}.")
        if not re.fullmatch(f"{_FILTER}(,{_FILTER}){{0,63}}", self.filters):
            raise JaxembError(
                f"--filters is {excerpt(self.filters)}. "
                "Give widths and numbers, as in 1:32,2:64, and at most 64 pairs."
            )
        if (widest := max(self.filter_shapes)[0]) > self.word_length:
            raise JaxembError(
                f"A filter of width {widest} does not fit in --word-length {self.word_length}."
            )

    @property
    def filter_shapes(self) -> Filters:
        pairs = re.findall(r"(\d+):(\d+)", self.filters)
        return tuple((int(width), int(number)) for width, number in pairs)

    @property
    def reads_spellings(self) -> bool:
        return self.encoder == "characters"


class ResolvedELMo(Resolved, ELMoConfig):
    batch_size: int
    dropout: float
    dtype: str


CONFIG = ELMoConfig
