"""GPT's settings."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxemb.config import TOKENIZER_HELP, RunningText, setting
from jaxemb.training.config import ResolvedTransformer, TransformerConfig, activation_setting


def _gpt2(layers: int, dim: int) -> dict[str, Any]:
    return {"layers": layers, "dim": dim, "context": 1024, "max_vocab": 50_257, "beta2": 0.95}


@dataclass(frozen=True, kw_only=True)
class GPTConfig(TransformerConfig):
    causal: ClassVar[bool] = True
    hf_types: ClassVar[tuple[str, ...]] = ("gpt2", "openai-gpt")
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
    norm_epsilon: float = setting(1e-5, "that of the layer norms", above=0, inherited=True)
    pre_norm: bool = setting(
        True,
        "normalise before each branch as GPT-2 does, not after as GPT-1 (default: on)",
        inherited=True,
    )
    documents: str = setting(
        "blank-lines",
        "what an end-of-text token follows besides each file and JSON record: blank lines, which "
        "it replaces, or only files",
        choices=("blank-lines", "files"),
        follows_init=True,
    )
    stride: int | None = setting(
        None, "tokens between the windows that score --valid (default: --context)", minimum=1
    )

    @property
    def running_text(self) -> RunningText | None:
        return RunningText(self.lowercase, self.causal, self.documents)


class ResolvedGPT(ResolvedTransformer, GPTConfig):
    pass


CONFIG = GPTConfig
