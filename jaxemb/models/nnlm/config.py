"""The NNLM's settings."""

from dataclasses import dataclass
from typing import ClassVar

from jaxemb.config import GrowingConfig, Resolved, RunConfig, like, setting
from jaxemb.errors import JaxembError
from jaxemb.training.config import DenseConfig, negative_setting


@dataclass(frozen=True, kw_only=True)
class NNLMConfig(DenseConfig, GrowingConfig):
    predicts_text: ClassVar[bool] = True
    presets: ClassVar = {
        "tiny": {"dim": 32, "hidden": 32, "window": 3, "epochs": 3, "min_count": 1},
        # The shape of Bengio et al.'s best network on the Brown corpus.
        "paper": {"dim": 30, "hidden": 100, "window": 4, "tie": False, "dropout": 0.0},
    }

    epochs: int | None = like(RunConfig, "epochs", usually="10, or down to 2 for a large one")
    batch_size: int | None = setting(
        None, "words to predict in a step (default: to suit the devices)", minimum=1, maximum=2**22
    )
    dim: int = setting(256, "length of a word's vector", minimum=1, maximum=65_536, inherited=True)
    window: int = setting(
        4, "the n - 1 words before the one to predict", minimum=1, maximum=256, inherited=True
    )
    hidden: int = setting(256, "width of the tanh layer", minimum=1, maximum=65_536, inherited=True)
    direct: bool = setting(
        False, "also connect the context's vectors straight to the softmax", inherited=True
    )
    tie: bool = setting(
        True, "use the word vectors as the softmax's weights too (default: on)", inherited=True
    )
    dropout: float = setting(
        0.25, "the share of the context and the tanh layer to drop", minimum=0, below=1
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
