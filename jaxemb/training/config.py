"""The settings of the dense and the sparse learner, and of transformers. They need no JAX."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from jaxemb.config import (
    GrowingConfig,
    PhraseSearch,
    Resolved,
    RunConfig,
    RunningText,
    TrainConfig,
    inherited_fields,
    like,
    setting,
)
from jaxemb.errors import JaxembError


def negative_setting() -> Any:
    help = "the size of the sampled softmax in training; 0 uses the whole vocabulary"
    return setting(512, help, minimum=0, maximum=65_536)


@dataclass(frozen=True, kw_only=True)
class DescentConfig(RunConfig):
    learning_rate: float = setting(3e-3, "AdamW's peak learning rate", above=0)
    schedule: str = setting(
        "linear",
        "how the learning rate falls to 0, if at all",
        choices=("linear", "cosine", "constant"),
    )
    warmup: float = setting(
        0.02, "the share of the steps over which the learning rate first rises", minimum=0, below=1
    )
    weight_decay: float = setting(0.1, "AdamW's weight decay, of matrices only", minimum=0)
    beta2: float = setting(0.999, "AdamW's decay of squared gradients", minimum=0, below=1)
    clip_norm: float = setting(
        1.0, "gradient clipping: the largest global norm; 0 for no limit", minimum=0
    )
    accumulate: int = setting(
        1,
        "gradient accumulation: split each batch into this many micro-batches, to save memory",
        minimum=1,
        maximum=65_536,
        may_change=True,
    )
    dtype: str | None = setting(
        None,
        "the type of the matrix products, for mixed precision; weights and losses stay float32 "
        "(default: bfloat16 where the devices are faster in it)",
        choices=("float32", "bfloat16"),
    )
    split_state: bool | None = setting(
        None,
        "shard the weights and AdamW's state over the devices (FSDP), to save memory "
        "(default: if they would take half of an accelerator's)",
        may_change=True,
    )


@dataclass(frozen=True, kw_only=True)
class DenseConfig(DescentConfig, TrainConfig):
    valid_every: int | None = setting(
        None, "steps between scorings of --valid (default: an epoch)", minimum=1
    )
    patience: int = setting(
        5,
        "early stopping after this many scorings of --valid with no new best; 0 for none",
        minimum=0,
    )


@dataclass(frozen=True, kw_only=True)
class SparseConfig(GrowingConfig):
    has_markers: ClassVar[bool] = False

    phrases: bool = setting(False, "join words that belong together, such as new_york")
    phrase_threshold: float = setting(
        0.6, "the NPMI of a phrase: 0 is chance, and 1 is never apart", above=0, below=1
    )
    phrase_passes: int = setting(
        1, "each pass may join earlier phrases to longer ones", minimum=1, maximum=4
    )
    local_steps: int | None = setting(
        None,
        "steps that each device takes alone between merges; 1 gives one device's result, slowly "
        "(default: to suit the vocabulary)",
        minimum=1,
        maximum=2**24,
    )
    split_state: bool | None = setting(
        None,
        "shard the tables' rows over the devices, to save memory, at about one device's speed "
        "(default: if they would take a third of an accelerator's)",
    )
    streams: int | None = setting(
        None,
        "parts of the corpus that are read side by side, each by one host "
        "(default: one for each device)",
        minimum=1,
        maximum=65_536,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        usual = (SparseConfig.phrase_threshold, SparseConfig.phrase_passes)
        if (self.phrase_threshold, self.phrase_passes) != usual and not self.phrases:
            raise JaxembError("--phrase-threshold and --phrase-passes need --phrases.")
        if self.split_state and (self.local_steps or 1) > 1:
            raise JaxembError("--local-steps needs whole tables, which --split-state gives up.")

    @property
    def phrase_search(self) -> PhraseSearch | None:
        search = PhraseSearch(self.phrase_passes, self.phrase_threshold, self.min_count)
        return search if self.phrases else None


class ResolvedSparse(Resolved, SparseConfig):
    batch_size: int
    local_steps: int
    split_state: bool
    streams: int


class TransformerShape(NamedTuple):
    dim: int
    layers: int
    heads: int
    hidden: int
    context: int
    positions: int
    rows: int

    @property
    def weights(self) -> int:
        """Those of the table of tokens and the blocks' matrices."""
        return self.dim * (self.rows + (4 * self.dim + 2 * self.hidden) * self.layers)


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

    init: str | None = setting(
        None, "continue training from these weights and their tokenizer: a run, a folder or hf:NAME"
    )
    epochs: int | None = like(RunConfig, "epochs", usually="to suit its size")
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

    learning_rate: float | None = like(
        DescentConfig, "learning_rate", usually="to suit --dim and --init"
    )  # type: ignore[assignment]
    warmup: float = like(DescentConfig, "warmup", default=0.05)
    accumulate: int | None = like(DescentConfig, "accumulate", usually="to suit the devices")  # type: ignore[assignment]
    beta2: float = like(DescentConfig, "beta2", default=0.98)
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
        False,
        "gradient checkpointing: recompute each block in the backward pass, to save memory",
        may_change=True,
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

    @property
    def running_text(self) -> RunningText | None:
        return RunningText(self.lowercase, self.causal)

    @property
    def warm_start(self) -> str | None:
        return self.init

    def shape(self, vocab_size: int = 0, usual_context: int = 128) -> TransformerShape:
        """With the usual value for each size that is open. --init takes `usual_context` at most."""
        if self.rows and self.rows < vocab_size:
            raise JaxembError(
                f"The tokenizer has {vocab_size:,} tokens, and the model only {self.rows:,} rows "
                "for them. Leave out --rows, or give --init a model with all its special tokens."
            )
        context, dim = self.positions or 128, self.dim or 256
        context = self.context or (min(context, usual_context) if self.init else context)
        return TransformerShape(
            dim=dim,
            layers=self.layers or 4,
            heads=self.heads or next(n for n in range(max(1, dim // 64), 0, -1) if dim % n == 0),
            hidden=self.hidden or 4 * dim,
            context=context,
            positions=self.positions or context,
            rows=self.rows or vocab_size,
        )


class ResolvedTransformer(Resolved, TransformerConfig):
    dim: int
    layers: int
    heads: int
    hidden: int
    context: int
    positions: int
    rows: int
    batch_size: int
    accumulate: int
    learning_rate: float
    dropout: float
    dtype: str
