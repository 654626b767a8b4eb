"""BERT's settings."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxemb.config import TOKENIZER_HELP, setting
from jaxemb.training.config import ResolvedTransformer, TransformerConfig


def _published(layers: int, dim: int) -> dict[str, Any]:
    return {"layers": layers, "dim": dim, "context": 512, "max_vocab": 30_522}


@dataclass(frozen=True, kw_only=True)
class BERTConfig(TransformerConfig):
    causal: ClassVar[bool] = False
    hf_types: ClassVar[tuple[str, ...]] = ("bert",)
    presets: ClassVar = {
        "tiny": {"layers": 2, "dim": 64, "heads": 2, "context": 64, "max_vocab": 4096}
        | {"steps": 300, "batch_size": 16},
        "mini": {"layers": 4, "dim": 256, "context": 128},
        "small": _published(4, 512),
        "medium": _published(8, 512),
        "base": _published(12, 768),
        "large": _published(24, 1024),
    }

    tokenizer: str = setting("wordpiece", TOKENIZER_HELP, inherited=True)
    segments: int = setting(
        2, "rows of the table of segments", minimum=1, maximum=1024, inherited=True
    )
    mask_rate: float = setting(0.15, "the share of the tokens to predict", above=0, maximum=1)
    whole_words: bool = setting(False, "mask all the pieces of a word together, in Chinese too")
    next_sentence: bool = setting(
        True, "train on pairs of passages, and tell true ones from random (default: on)"
    )


class ResolvedBERT(ResolvedTransformer, BERTConfig):
    pass


CONFIG = BERTConfig
