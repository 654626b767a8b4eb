"""The retriever's settings."""

from dataclasses import dataclass
from typing import ClassVar

from jaxemb.config import GrowingConfig, Resolved, RunConfig, TrainConfig, like, setting


@dataclass(frozen=True, kw_only=True)
class RetrieverConfig(TrainConfig):
    has_markers: ClassVar[bool] = False
    grows: ClassVar[bool] = True
    reads_documents: ClassVar[bool] = True
    presets: ClassVar = {"tiny": {"dim": 32}}

    init: str | None = like(GrowingConfig, "init")
    source_encoding: str = like(GrowingConfig, "source_encoding")
    epochs: int | None = like(RunConfig, "epochs", usually="from 100 for a small one down to 3")
    batch_size: int | None = setting(
        None,
        "passages in a step, which are each other's in-batch negatives (default: up to 1024)",
        minimum=2,
        maximum=2**16,
    )
    min_count: int = like(TrainConfig, "min_count", default=1)
    dim: int | None = setting(
        None,
        "length of a vector (default: 512, or 256 for over 100,000 passages or words)",
        minimum=1,
        maximum=65_536,
        inherited=True,
    )
    learning_rate: float = setting(
        0.5, "row-wise Adagrad's first learning rate, which then falls to 0", above=0
    )
    scale: float = setting(10.0, "what cosines are multiplied by: 1 / temperature", above=0)
    query_length: int = setting(
        24, "the most words in a made-up query; the fewest are a quarter of that", minimum=1
    )
    dropout: float = setting(0.3, "the share of a passage's words to drop", minimum=0, below=1)

    @property
    def warm_start(self) -> str | None:
        return self.init


class ResolvedRetriever(Resolved, RetrieverConfig):
    batch_size: int
    dim: int


CONFIG = RetrieverConfig
