"""The retriever's settings."""

from dataclasses import dataclass
from typing import ClassVar

from jaxemb.config import GrowingConfig, Resolved, RunConfig, TrainConfig, like, setting


@dataclass(frozen=True, kw_only=True)
class RetrieverConfig(TrainConfig):
    """The settings of the retriever, which learns static embeddings for search without labels.

    Each field is a keyword of `jaxemb.train`, and a flag that `jaxemb train retriever --help`
    describes. A field that is None is chosen when training starts.

    Example:
        >>> from jaxemb.models.retriever.config import RetrieverConfig
        >>> config = RetrieverConfig(dim=256)
        >>> config.dim, config.min_count
        (256, 1)
    """

    has_markers: ClassVar[bool] = False
    grows: ClassVar[bool] = True
    reads_documents: ClassVar[bool] = True
    about_presets: ClassVar[str] = "tiny has dimension 32, for a quick trial"
    presets: ClassVar = {"tiny": {"dim": 32}}

    init: str | None = like(GrowingConfig, "init")
    source_encoding: str = like(GrowingConfig, "source_encoding")
    epochs: int | None = like(
        RunConfig, "epochs", usually="from 100 for a small collection down to 3 for a large one"
    )
    batch_size: int | None = setting(
        None,
        "global batch size, in passages, which are each other's in-batch negatives (default: "
        "1,024, or all of a smaller collection)",
        minimum=2,
        maximum=2**16,
    )
    min_count: int = like(TrainConfig, "min_count", default=1)
    dim: int | None = setting(
        None,
        "embedding dimension (default: 512, or 256 for over 100,000 passages or words)",
        minimum=1,
        maximum=65_536,
        inherited=True,
    )
    learning_rate: float | None = setting(
        None,
        "initial learning rate of row-wise AdaGrad, which decays linearly to 0 (default: 0.5, or "
        "less if --init is a retriever that has read more text than is new)",
        above=0,
    )
    scale: float = setting(
        10.0,
        "the factor on cosine similarities in the contrastive loss, which is 1 / temperature",
        above=0,
    )
    query_length: int = setting(
        24,
        "maximum number of words in a training query, which is drawn from a passage and takes at "
        "most half of it; the minimum is a quarter of N",
        minimum=1,
    )
    dropout: float = setting(
        0.3, "word dropout: the fraction of a passage's words to drop", minimum=0, below=1
    )

    @property
    def warm_start(self) -> str | None:
        return self.init


class ResolvedRetriever(Resolved, RetrieverConfig):
    batch_size: int
    dim: int
    learning_rate: float


CONFIG = RetrieverConfig
