"""GloVe's settings."""

from dataclasses import dataclass
from typing import ClassVar

from jaxemb.config import setting
from jaxemb.training.config import ResolvedSparse, SparseConfig


@dataclass(frozen=True, kw_only=True)
class GloVeConfig(SparseConfig):
    """The settings of GloVe, which fits vectors to co-occurrence counts.

    Each field is a keyword of `jaxemb.train`, and a flag that `jaxemb train glove --help`
    describes. A field that is None is chosen when training starts.

    Example:
        >>> config = jaxemb.GloVeConfig(dim=300, x_max=100)
        >>> config.dim, config.window
        (300, 15)
    """

    common_flags: ClassVar[str] = "dim window min-count x-max"
    about_presets: ClassVar[str] = (
        "tiny trains in seconds (dimension 32, 10 epochs, every word); paper is Pennington et "
        "al.'s for billions of words (dimension 300, window 10, --x-max 100, 100 epochs, 400,000 "
        "words)"
    )
    presets: ClassVar = {
        "tiny": {"dim": 32, "window": 5, "epochs": 10, "min_count": 1},
        # Pennington et al., section 4.2: for a corpus of billions of words.
        "paper": {"dim": 300, "window": 10, "x_max": 100, "epochs": 100, "max_vocab": 400_000},
    }

    epochs: int | None = setting(
        None,
        "number of epochs over the co-occurrence counts (default: 20, or up to 100 so as to see "
        "200 million pairs)",
        minimum=1,
    )
    batch_size: int | None = setting(
        None,
        "global batch size, in word pairs, rounded up to a multiple of 32 (default: what fits a "
        "CPU core's cache, or 262,144 for each accelerator; fewer in a short run)",
        minimum=1,
        maximum=2**24,
    )
    dim: int = setting(
        100, "embedding dimension (vector size)", minimum=1, maximum=65_536, inherited=True
    )
    window: int = setting(
        15,
        "context window: the maximum distance between a word and a context word",
        minimum=1,
        maximum=256,
    )
    x_max: float = setting(
        10.0,
        "co-occurrence count at which the weighting function reaches 1; use 100 for billions of "
        "words",
        above=0,
    )
    alpha: float = setting(
        0.75, "exponent of the weighting function, for counts below --x-max", minimum=0
    )
    learning_rate: float = setting(
        0.1, "initial learning rate of AdaGrad for the vectors", minimum=1e-9
    )
    output: str = setting(
        "sum",
        "sum adds each word's context vector to its word vector, and word gives the word vector "
        "alone",
        choices=("sum", "word"),
        inherited=True,
    )
    memory: float = setting(
        1.0,
        "gigabytes of memory for counting co-occurrences, beyond which counts spill to disk",
        above=0,
        may_change=True,
    )


class ResolvedGloVe(ResolvedSparse, GloVeConfig):
    pass


CONFIG = GloVeConfig
