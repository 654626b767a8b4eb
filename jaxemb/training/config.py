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
    help = "number of negative samples in training's sampled softmax; 0 uses the full softmax"
    return setting(512, help, minimum=0, maximum=65_536)


@dataclass(frozen=True, kw_only=True)
class DescentConfig(RunConfig):
    learning_rate: float = setting(3e-3, "peak learning rate of AdamW", above=0)
    schedule: str = setting(
        "linear",
        "learning rate schedule after warmup; linear and cosine decay to 0",
        choices=("linear", "cosine", "constant"),
    )
    warmup: float = setting(
        0.02, "learning rate warmup, as a fraction of all steps", minimum=0, below=1
    )
    weight_decay: float = setting(0.1, "weight decay of AdamW, applied to matrices only", minimum=0)
    beta2: float = setting(
        0.999,
        "beta2 of AdamW, the decay rate of its average of squared gradients",
        minimum=0,
        below=1,
    )
    clip_norm: float = setting(
        1.0, "gradient clipping: the maximum global norm, or 0 for no clipping", minimum=0
    )
    accumulate: int = setting(
        1,
        "gradient accumulation: split each batch into N micro-batches, which saves memory and "
        "changes the result only by rounding",
        minimum=1,
        maximum=65_536,
        may_change=True,
    )
    dtype: str | None = setting(
        None,
        "bfloat16 trains in mixed precision; weights and losses stay float32 (default: bfloat16 "
        "on a TPU or an NVIDIA GPU from the A100 on, otherwise float32)",
        choices=("float32", "bfloat16"),
    )
    split_state: bool | None = setting(
        None,
        "FSDP: shard the weights and the optimiser state over the devices, to save memory "
        "(default: on if they would take half of an accelerator's memory)",
        may_change=True,
    )


@dataclass(frozen=True, kw_only=True)
class DenseConfig(DescentConfig, TrainConfig):
    """The settings of a model that is trained with AdamW.

    To those of `TrainConfig` it adds the learning rate and its schedule, weight decay, gradient
    clipping, gradient accumulation, mixed precision, FSDP and early stopping.

    Example:
        >>> config = jaxemb.training.DenseConfig(learning_rate=1e-3, accumulate=4)
        >>> config.learning_rate, config.schedule
        (0.001, 'linear')
    """

    valid_every: int | None = setting(
        None, "score the validation set every N steps (default: every epoch)", minimum=1
    )
    patience: int = setting(
        5,
        "early stopping: stop after N validations without improvement, or never if N is 0",
        minimum=0,
    )


@dataclass(frozen=True, kw_only=True)
class SparseConfig(GrowingConfig):
    has_markers: ClassVar[bool] = False

    phrases: bool = setting(
        False, "detect phrases (collocations) such as new_york, and give each one vector"
    )
    phrase_threshold: float = setting(
        0.6,
        "lowest score of a phrase, as normalised PMI: 0 is chance, and 1 means that its words "
        "never occur apart",
        above=0,
        below=1,
    )
    phrase_passes: int = setting(
        1,
        "number of passes of phrase detection; each can join earlier phrases into longer ones",
        minimum=1,
        maximum=4,
    )
    local_steps: int | None = setting(
        None,
        "number of steps that each device takes before the devices merge their updates; 1 gives "
        "the result of a single device, but is slow (default: chosen from the vocabulary size)",
        minimum=1,
        maximum=2**24,
    )
    split_state: bool | None = setting(
        None,
        "shard the embedding tables over the devices, as FSDP does; it saves memory, but runs at "
        "about one device's speed (default: on if they would take a third of an accelerator's "
        "memory)",
    )
    streams: int | None = setting(
        None,
        "number of corpus shards that are read in parallel, each by one host (default: one for "
        "each device)",
        minimum=1,
        maximum=65_536,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        usual = (SparseConfig.phrase_threshold, SparseConfig.phrase_passes)
        if (self.phrase_threshold, self.phrase_passes) != usual and not self.phrases:
            raise JaxembError("--phrase-threshold and --phrase-passes need --phrases.")
        if self.split_state and (self.local_steps or 1) > 1:
            raise JaxembError("--local-steps cannot be used with --split-state. Leave one out.")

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
    return setting(default, "activation function of the MLP", choices=names, inherited=True)


def _size(help: str, maximum: int = 65_536) -> Any:
    return setting(None, help, minimum=1, maximum=maximum, inherited=True)


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(DenseConfig):
    predicts_text: ClassVar[bool] = True
    contextual: ClassVar[bool] = True
    causal: ClassVar[bool]
    common_flags: ClassVar[str] = "dim layers heads context"

    init: str | None = setting(
        None,
        "continue pre-training from this model, with its architecture and tokenizer: a run "
        "directory, a Hugging Face folder or hf:NAME",
    )
    epochs: int | None = like(
        RunConfig,
        "epochs",
        usually="enough to see 10 million tokens for GPT and 20 million for BERT, or 20 times "
        "that on accelerators; at most 10 for GPT, 40 for BERT, and 3 with --init",
    )
    batch_size: int | None = setting(
        None,
        "global batch size, in sequences (default: 2,048 tokens on a CPU and 8,192 for each "
        "accelerator, or fewer for a small corpus)",
        minimum=1,
        maximum=2**20,
    )
    context: int | None = setting(
        None,
        "sequence length in training, in tokens (default: --positions, or 128; with --init on an "
        "accelerator, up to 512)",
        minimum=8,
        maximum=65_536,
    )
    min_count: int = setting(
        1, "when training a tokenizer, leave out tokens that occur fewer than N times", minimum=0
    )
    max_vocab: int | None = setting(
        None,
        "maximum vocabulary size of a new tokenizer (default: 8192)",
        minimum=2,
        maximum=2**22,
        inherited=True,
    )
    lowercase: bool | None = setting(
        None, "lower-case the text (default: on for a new wordpiece or words tokenizer)"
    )

    dim: int | None = _size("hidden size, which is also the embedding dimension (default: 256)")
    layers: int | None = _size("number of transformer layers (default: 4)", 1024)
    heads: int | None = _size("number of attention heads (default: --dim / 64)")
    hidden: int | None = _size(
        "intermediate size of the feed-forward layers (default: 4 x --dim)", 2**18
    )
    positions: int | None = _size(
        "number of position embeddings, which limits the input length; those past --context stay "
        "untrained (default: --context)"
    )
    rows: int | None = _size(
        "number of rows in the token embedding matrix (default: the vocabulary size)", 2**24
    )
    activation: str = activation_setting("gelu")
    norm_epsilon: float = setting(1e-12, "epsilon of layer normalisation", above=0, inherited=True)

    learning_rate: float | None = like(
        DescentConfig,
        "learning_rate",
        usually="768 / --dim times 6e-4 for GPT or 1.5e-4 for BERT, at most 4e-3 or 2e-3; with "
        "--init, that ratio times 5e-5 or 3e-5",
    )  # type: ignore[assignment]
    warmup: float = like(DescentConfig, "warmup", default=0.05)
    accumulate: int | None = like(
        DescentConfig,
        "accumulate",
        usually="micro-batches of about 512 tokens on a CPU, and up to 16,384 on an accelerator",
    )  # type: ignore[assignment]
    beta2: float = like(DescentConfig, "beta2", default=0.98)
    dropout: float | None = setting(
        None,
        "dropout rate of the embeddings and the residual branches (default: 0.1 for more than 4 "
        "epochs, otherwise 0)",
        minimum=0,
        below=1,
    )
    attention_dropout: float = setting(
        0.0, "dropout rate of the attention weights", minimum=0, below=1
    )
    remat: bool = setting(
        False,
        "gradient checkpointing: recompute activations in the backward pass, which saves memory "
        "for a third more arithmetic",
        may_change=True,
    )
    fused_attention: bool = setting(
        True,
        "use fused (flash) attention where it applies: in bfloat16 on an NVIDIA GPU from the "
        "A100 on, and at multiples of 512 tokens on a TPU",
        may_change=True,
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
