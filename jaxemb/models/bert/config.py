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
    """The settings of BERT, a transformer encoder that predicts masked tokens.

    Each field is a keyword of `jaxemb.train`, and a flag that `jaxemb train bert --help`
    describes. A field that is None is chosen when training starts.

    Example:
        >>> config = jaxemb.BERTConfig(layers=2, dim=128)
        >>> config.layers, config.mask_rate
        (2, 0.15)
    """

    causal: ClassVar[bool] = False
    hf_types: ClassVar[tuple[str, ...]] = tuple(VARIANTS)
    about_presets: ClassVar[str] = (
        "tiny (2 layers x 64, 300 steps) trains in seconds; mini is 4 x 256; small (4 x 512), "
        "medium (8 x 512), base (12 x 768) and large (24 x 1,024) are the published sizes, with "
        "sequences of 512 tokens"
    )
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
        2, "number of segment (token type) embeddings", minimum=0, maximum=1024, inherited=True
    )
    architecture: str = setting(
        "bert", "the variant of BERT; --init sets it", choices=tuple(VARIANTS), inherited=True
    )
    position_offset: int = setting(
        0,
        "index of the first token's position embedding; --init sets it",
        minimum=0,
        maximum=2**24,
        inherited=True,
    )
    mask_rate: float = setting(
        0.15, "fraction of tokens to mask for masked language modelling (MLM)", above=0, maximum=1
    )
    whole_words: bool = setting(
        False, "whole word masking: mask all the subwords of a word together, in Chinese too"
    )
    next_sentence: bool = setting(True, "train on next sentence prediction (NSP) too")

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.architecture]


class ResolvedBERT(ResolvedTransformer, BERTConfig):
    pass


CONFIG = BERTConfig
