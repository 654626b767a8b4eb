"""GloVe's settings."""

from dataclasses import dataclass
from typing import ClassVar

from jaxemb.config import setting
from jaxemb.training.config import ResolvedSparse, SparseConfig


@dataclass(frozen=True, kw_only=True)
class GloVeConfig(SparseConfig):
    presets: ClassVar = {
        "tiny": {"dim": 32, "window": 5, "epochs": 10, "min_count": 1},
        # Pennington et al., section 4.2: for a corpus of billions of words.
        "paper": {"dim": 300, "window": 10, "x_max": 100, "epochs": 100, "max_vocab": 400_000},
    }

    epochs: int | None = setting(
        None, "passes over the counts (default: 20, or up to 100 for few)", minimum=1
    )
    batch_size: int | None = setting(
        None, "pairs a step, over all devices (default: to suit them)", minimum=1, maximum=2**24
    )
    dim: int = setting(100, "length of a word's vector", minimum=1, maximum=65_536, inherited=True)
    window: int = setting(15, "the furthest that a context word can be", minimum=1, maximum=256)
    x_max: float = setting(10.0, "the count from which a pair has full weight", above=0)
    alpha: float = setting(0.75, "the power by which smaller counts weigh less", minimum=0)
    learning_rate: float = setting(
        0.1, "AdaGrad's first learning rate for the vectors", minimum=1e-9
    )
    output: str = setting(
        "sum", "the vectors are W + W~, or W alone", choices=("sum", "word"), inherited=True
    )
    memory: float = setting(
        1.0, "gigabytes that counting may use before it spills to disk", above=0, may_change=True
    )


class ResolvedGloVe(ResolvedSparse, GloVeConfig):
    pass


CONFIG = GloVeConfig
