"""The NNLM's settings."""

from dataclasses import dataclass
from typing import ClassVar

from jaxemb.config import GrowingConfig, Resolved, RunConfig, like, setting
from jaxemb.errors import JaxembError
from jaxemb.training.config import DenseConfig, negative_setting


@dataclass(frozen=True, kw_only=True)
class NNLMConfig(DenseConfig, GrowingConfig):
    """The settings of the feed-forward neural language model of Bengio et al.

    Each field is a keyword of `jaxemb.train`, and a flag that `jaxemb train nnlm --help`
    describes. A field that is None is chosen when training starts.

    Example:
        >>> config = jaxemb.NNLMConfig(dim=64, window=3)
        >>> config.dim, config.hidden
        (64, 256)
    """

    predicts_text: ClassVar[bool] = True
    common_flags: ClassVar[str] = "dim window hidden min-count"
    about_presets: ClassVar[str] = (
        "tiny trains in seconds (dimension 32, window 3, 3 epochs); paper is Bengio et al.'s "
        "network for the Brown corpus (dimension 30, hidden size 100, untied, no dropout)"
    )
    presets: ClassVar = {
        "tiny": {"dim": 32, "hidden": 32, "window": 3, "epochs": 3, "min_count": 1},
        # The shape of Bengio et al.'s best network on the Brown corpus.
        "paper": {"dim": 30, "hidden": 100, "window": 4, "tie": False, "dropout": 0.0},
    }

    epochs: int | None = like(
        RunConfig, "epochs", usually="10, or down to 2 so as to see 30 million tokens"
    )
    batch_size: int | None = setting(
        None,
        "global batch size, in words to predict (default: 1,024 on a CPU and 2,048 for each "
        "accelerator; more for a large vocabulary, and fewer for a small corpus)",
        minimum=1,
        maximum=2**22,
    )
    dim: int = setting(
        256, "embedding dimension (vector size)", minimum=1, maximum=65_536, inherited=True
    )
    window: int = setting(
        4,
        "context window: the number of preceding words that predict the next",
        minimum=1,
        maximum=256,
        inherited=True,
    )
    hidden: int = setting(
        256, "size of the hidden tanh layer", minimum=1, maximum=65_536, inherited=True
    )
    direct: bool = setting(
        False, "add direct connections from the context's embeddings to the softmax", inherited=True
    )
    tie: bool = setting(True, "tie the input embeddings to the softmax's weights", inherited=True)
    dropout: float = setting(
        0.25,
        "dropout rate of the context and the hidden layer, rounded to 256ths",
        minimum=0,
        below=1,
    )
    negative: int = negative_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.freeze and self.split_state:
            raise JaxembError(
                "--freeze needs the whole table on each device. Leave out --split-state."
            )


class ResolvedNNLM(Resolved, NNLMConfig):
    batch_size: int
    dtype: str


CONFIG = NNLMConfig
