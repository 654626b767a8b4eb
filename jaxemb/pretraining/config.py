"""The settings that GPT and BERT share. Importing them needs no JAX."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from jaxemb.config import inherited_fields, setting
from jaxemb.errors import JaxembError
from jaxemb.training.config import DenseConfig


def activation_setting(default: str) -> Any:
    names = ("gelu", "gelu-tanh", "relu", "silu")
    return setting(default, "that of the MLP", choices=names, inherited=True)


def _size(help: str, maximum: int = 65_536) -> Any:
    return setting(None, help, minimum=1, maximum=maximum, inherited=True)


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(DenseConfig):
    predicts_text: ClassVar[bool] = True
    contextual: ClassVar[bool] = True
    causal: ClassVar[bool]
    hf_types: ClassVar[tuple[str, ...]]  # The values of `model_type` that it can load.

    init: str | None = setting(
        None, "carry on from these weights and their tokenizer: a run, a folder or hf:NAME"
    )
    epochs: int | None = setting(
        None, "passes over the corpus (default: to suit its size)", minimum=1
    )
    batch_size: int | None = setting(
        None, "sequences in a step (default: to suit the devices)", minimum=1, maximum=2**20
    )
    context: int | None = setting(
        None,
        "tokens in a training sequence (default: 128, or to suit --positions or --init)",
        minimum=8,
        maximum=65_536,
    )
    min_count: int = setting(1, "leave out of a new tokenizer what is rarer than this", minimum=0)
    max_vocab: int | None = setting(
        None,
        "tokens in a new tokenizer, at most (default: 8192)",
        minimum=2,
        maximum=2**22,
        inherited=True,
    )
    lowercase: bool | None = setting(
        None, "lower-case the text (default: in a new wordpiece or words tokenizer)"
    )

    dim: int | None = _size("width of a token's state (default: 256)")
    layers: int | None = _size("number of blocks (default: 4)", 1024)
    heads: int | None = _size("attention heads (default: one for every 64 of --dim)")
    hidden: int | None = _size("width of a block's MLP (default: 4 x --dim)", 2**18)
    positions: int | None = _size(
        "the longest input (default: --context, as no others are trained)"
    )
    rows: int | None = _size("rows of the table of tokens (default: one for each)", 2**24)
    activation: str = activation_setting("gelu")
    norm_epsilon: float = setting(1e-12, "that of the layer norms", above=0, inherited=True)

    learning_rate: float | None = setting(  # type: ignore[assignment]
        None, "AdamW's highest rate (default: to suit --dim and --init)", above=0
    )
    warmup: float = setting(
        0.05, "the share of the steps over which the rate first rises", minimum=0, below=1
    )
    accumulate: int | None = setting(  # type: ignore[assignment]
        None,
        "work through each batch in this many parts (default: to suit the devices)",
        minimum=1,
        maximum=65_536,
        may_change=True,
    )
    beta2: float = setting(0.98, "AdamW's decay of squared gradients", minimum=0, below=1)
    dropout: float | None = setting(
        None,
        "the share of the embeddings and of each branch to drop (default: 0.1 past 4 epochs)",
        minimum=0,
        below=1,
    )
    attention_dropout: float = setting(
        0.0, "the share of the attention weights to drop", minimum=0, below=1
    )
    remat: bool = setting(
        False, "recompute each block for its gradient, to save memory", may_change=True
    )
    fused_attention: bool = setting(
        True, "use a GPU's or TPU's attention kernel where one fits (default: on)", may_change=True
    )

    @classmethod
    def preset(cls, name: str, others: Mapping[str, Any]) -> Mapping[str, Any]:
        """The model that --init names has its own shape, which limits the context too."""
        left_out = ["context", *(field.name for field in inherited_fields(cls))]
        preset = cls.presets[name]
        return {key: preset[key] for key in preset if key not in left_out or "init" not in others}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim and self.heads and self.dim % self.heads:
            raise JaxembError(f"--heads {self.heads} does not divide --dim {self.dim}.")
        if self.context and self.positions and self.context > self.positions:
            raise JaxembError(
                f"--context is {self.context}, but the model has {self.positions} positions. "
                "Lower --context."
            )
