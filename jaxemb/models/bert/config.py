"""BERT's settings."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from jaxemb.config import TOKENIZER_HELP, setting
from jaxemb.training.config import ResolvedTransformer, TransformerConfig


class Variant(NamedTuple):
    """How a relative of BERT differs from it, besides in its sizes."""

    doubles_separator: bool = False  # A pair is <s> A </s></s> B </s>, and all of segment 0.
    relu_pooler: bool = False  # Or else tanh.
    gelu_masked_head: bool = False  # Or else the MLP's activation.
    relative_bias: bool = False
    has_next_sentence: bool = False


_ROBERTA = Variant(doubles_separator=True, gelu_masked_head=True)
# By their `model_type` in transformers.
VARIANTS = {
    "bert": Variant(has_next_sentence=True),
    "distilbert": Variant(relu_pooler=True),
    "mpnet": _ROBERTA._replace(relative_bias=True),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}


def _published(layers: int, dim: int) -> dict[str, Any]:
    return {"layers": layers, "dim": dim, "context": 512, "max_vocab": 30_522}


@dataclass(frozen=True, kw_only=True)
class BERTConfig(TransformerConfig):
    causal: ClassVar[bool] = False
    hf_types: ClassVar[tuple[str, ...]] = tuple(VARIANTS)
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
        2, "rows of the table of segments", minimum=0, maximum=1024, inherited=True
    )
    architecture: str = setting(
        "bert", "comes with --init", choices=tuple(VARIANTS), inherited=True
    )
    position_offset: int = setting(
        0,
        "comes with --init: the first token's row in the table of positions",
        minimum=0,
        maximum=2**24,
        inherited=True,
    )
    mask_rate: float = setting(0.15, "the share of the tokens to predict", above=0, maximum=1)
    whole_words: bool = setting(False, "mask all the pieces of a word together, in Chinese too")
    next_sentence: bool = setting(
        True, "train on pairs of passages, and tell true ones from random (default: on)"
    )

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.architecture]


class ResolvedBERT(ResolvedTransformer, BERTConfig):
    pass


CONFIG = BERTConfig
