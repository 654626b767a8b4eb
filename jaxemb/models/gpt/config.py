"""GPT's settings."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxemb.config import TOKENIZER_HELP, RunningText, setting
from jaxemb.training.config import ResolvedTransformer, TransformerConfig, activation_setting


def _gpt2(layers: int, dim: int) -> dict[str, Any]:
    return {"layers": layers, "dim": dim, "context": 1024, "max_vocab": 50_257, "beta2": 0.95}


@dataclass(frozen=True, kw_only=True)
class GPTConfig(TransformerConfig):
    """The settings of GPT, a transformer decoder that predicts the next token.

    Each field is a keyword of `jaxemb.train`, and a flag that `jaxemb train gpt --help`
    describes. A field that is None is chosen when training starts.

    Example:
        >>> config = jaxemb.GPTConfig(layers=2, dim=128)
        >>> config.layers, config.tokenizer
        (2, 'bpe')
    """

    causal: ClassVar[bool] = True
    hf_types: ClassVar[tuple[str, ...]] = ("gpt2", "openai-gpt")
    about_presets: ClassVar[str] = (
        "tiny (2 layers x 64, 300 steps) trains in seconds; mini is 4 x 256; small (12 x 768), "
        "medium (24 x 1,024), large (36 x 1,280) and xl (48 x 1,600) are GPT-2's sizes; gpt1 is "
        "the first GPT (12 x 768)"
    )
    presets: ClassVar = {
        "tiny": {"layers": 2, "dim": 64, "heads": 2, "context": 64, "max_vocab": 1024}
        | {"steps": 300, "batch_size": 8},
        "mini": {"layers": 4, "dim": 256, "context": 128},
        "small": _gpt2(12, 768),
        "medium": _gpt2(24, 1024),
        "large": _gpt2(36, 1280),
        "xl": _gpt2(48, 1600),
        "gpt1": {"layers": 12, "dim": 768, "context": 512, "max_vocab": 40_478, "pre_norm": False}
        | {"learning_rate": 2.5e-4, "schedule": "cosine", "dropout": 0.1},
    }

    tokenizer: str = setting("bpe", TOKENIZER_HELP, inherited=True)
    activation: str = activation_setting("gelu-tanh")
    norm_epsilon: float = setting(1e-5, "epsilon of layer normalisation", above=0, inherited=True)
    pre_norm: bool = setting(
        True,
        "apply layer normalisation before each sublayer, as in GPT-2, rather than after it, as "
        "in GPT-1",
        inherited=True,
    )
    documents: str = setting(
        "blank-lines",
        "where the end-of-text token goes: blank-lines puts it in place of blank lines and after "
        "each file and JSON record, and files only after each file and record",
        choices=("blank-lines", "files"),
        follows_init=True,
    )
    stride: int | None = setting(
        None,
        "stride of the sliding window that scores --valid, in tokens (default: --context)",
        minimum=1,
    )

    @property
    def running_text(self) -> RunningText | None:
        return RunningText(self.lowercase, self.causal, self.documents)


class ResolvedGPT(ResolvedTransformer, GPTConfig):
    pass


CONFIG = GPTConfig
