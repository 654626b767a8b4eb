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
    """The settings of ELMo, a bidirectional LSTM language model over a character CNN.

    Each field is a keyword of `jaxemb.train`, and a flag that `jaxemb train elmo --help`
    describes. A field that is None is chosen when training starts.

    Example:
        >>> config = jaxemb.ELMoConfig(dim=128, cells=256)
        >>> config.dim, config.layers
        (128, 2)
    """

    predicts_text: ClassVar[bool] = True
    contextual: ClassVar[bool] = True
    own_format: ClassVar[OwnFormat | None] = OwnFormat("elmo", "*options*.json", "*.hdf5")
    common_flags: ClassVar[str] = "dim cells layers context min-count"
    about_presets: ClassVar[str] = (
        "tiny trains in seconds (dimension 32, 300 steps); laptop is the defaults; paper is "
        "Peters et al.'s for a billion words (dimension 1,024, 4,096 cells, 2,048 filters, 8,192 "
        "negative samples)"
    )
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

    epochs: int | None = like(
        RunConfig,
        "epochs",
        usually="from 1 to 10, so as to see 5.5 million tokens, or 200 million on accelerators",
    )
    batch_size: int | None = setting(
        None,
        "global batch size, in sequences (default: 1,024 tokens on a CPU and 8,192 for each "
        "accelerator, or fewer for a small corpus)",
        minimum=1,
        maximum=2**20,
    )
    context: int = setting(32, "sequence length in training, in tokens", minimum=1, maximum=65_536)
    dim: int = _size(256, "embedding dimension; each direction's LSTMs project to half of it", 2)
    cells: int = _size(512, "hidden size of each LSTM, before its projection")
    layers: int = _size(2, "number of LSTM layers in each direction", maximum=64)
    skip: bool = _shape(
        True, "use residual (skip) connections around every LSTM layer but the first"
    )
    cell_clip: float = _shape(
        3.0, "clip the LSTM's cell state to this magnitude; 0 turns clipping off", minimum=0
    )
    projection_clip: float = _shape(
        3.0, "clip the LSTM's projected output to this magnitude; 0 turns clipping off", minimum=0
    )
    encoder: str = _shape(
        "characters",
        "characters encodes any word with a character CNN; words uses an embedding table, and "
        "reads out-of-vocabulary words as <unk>",
        choices=("characters", "words"),
    )
    word_length: int = _size(
        50,
        "maximum word length in UTF-8 bytes, including two boundary markers; a Chinese character "
        "takes three, and longer words are truncated",
        3,
        1024,
    )
    char_dim: int = _size(16, "dimension of the character (byte) embeddings")
    filters: str = _shape(
        "1:32,2:32,3:64,4:128,5:128",
        "filters of the character CNN, as comma-separated pairs of width and number",
    )
    activation: str = _shape(
        "relu", "activation function of the character CNN", choices=("relu", "tanh")
    )
    highways: int = _size(1, "number of highway layers after the character CNN", 0, 64)
    dropout: float | None = setting(
        None,
        "dropout rate of each LSTM's input and the last output (default: 0.025 for each epoch "
        "after the first, up to 0.25)",
        minimum=0,
        below=1,
    )
    negative: int = negative_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % 2:
            raise JaxembError(f"--dim must be even, for the two directions, not {self.dim}.")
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
