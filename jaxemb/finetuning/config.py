"""The settings of fine-tuning. Importing them needs no JAX."""

from dataclasses import dataclass

from jaxemb.config import DATA_DIR_HELP, Settings, setting
from jaxemb.training.config import DescentConfig

TASKS = ("classify", "multilabel", "entail", "similarity", "choice", "tag", "qa")


@dataclass(frozen=True, kw_only=True)
class ColumnOptions(Settings):
    """Where examples are, and their columns where those cannot be told by name or content."""

    text_columns: str | None = setting(
        None, "the columns of the texts, by name or from 1, with commas between (default: found)"
    )
    label_column: str | None = setting(None, "likewise, that of the labels (default: found)")
    header: bool | None = setting(None, "whether the first row names the columns (default: found)")
    label_separator: str | None = setting(
        None, "what parts the labels in a cell, or none (default: the one of , ; | that is there)"
    )
    label_names: str | None = setting(
        None, "the names of the labels 0, 1, ..., with commas between (default: the data set's)"
    )
    first_option: int | None = setting(
        None, "what a choice's labels count from (default: whichever fits)", minimum=0, maximum=1
    )
    data_dir: str | None = setting(None, DATA_DIR_HELP, may_change=True)


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(ColumnOptions, DescentConfig):
    epochs: int | None = setting(
        None, "passes over the training file (default: to suit its size)", minimum=1
    )
    batch_size: int | None = setting(
        None, "examples in a step (default: 32, or fewer in a small file)", minimum=1, maximum=2**16
    )
    learning_rate: float | None = setting(  # type: ignore[assignment]
        None, "AdamW's highest rate (default: to suit the model)", above=0
    )
    warmup: float = setting(
        0.1, "the share of the steps over which the rate first rises", minimum=0, below=1
    )
    weight_decay: float = setting(0.01, "AdamW's decay, of matrices only", minimum=0)
    accumulate: int | None = setting(  # type: ignore[assignment]
        None,
        "work through each batch in this many parts (default: to suit the devices)",
        minimum=1,
        maximum=65_536,
        may_change=True,
    )

    task: str | None = setting(None, "what to learn", choices=TASKS)
    freeze: bool = setting(False, "leave SOURCE's weights as they are, and train only the head")
    linear_probe: bool = setting(
        True, "start a classifier of single texts from a linear model on the frozen vectors"
    )
    class_weight: str = setting(
        "none", "balanced weighs a label by the inverse of its count", choices=("none", "balanced")
    )
    max_length: int | None = setting(
        None, "the most tokens to read at once (default: 512, or 384 for qa)", minimum=8
    )
    overlap: int = setting(
        128, "tokens that two windows of a context share, up to half of one", minimum=0
    )
    lm_weight: float | None = setting(
        None, "that of GPT's language-model loss (default: 0.5, or 0 for tag and qa)", minimum=0
    )
    encoder_dim: int = setting(
        128, "width of each LSTM over ELMo or static vectors", minimum=1, maximum=8192
    )
    dropout: float | None = setting(
        None, "the share to drop (default: 0.1 in GPT and BERT, else 0.3)", minimum=0, below=1
    )
    attention_dropout: float = setting(
        0.0, "the share of GPT's or BERT's attention weights to drop", minimum=0, below=1
    )
    remat: bool = setting(
        False, "recompute each block for its gradient, to save memory", may_change=True
    )
    valid_every: int | None = setting(
        None, "steps between scorings of --dev (default: up to ten in a run)", minimum=1
    )
    patience: int = setting(
        0, "stop after this many scorings of --dev without a new best; 0 never stops", minimum=0
    )
    encoding: str = setting("utf-8", "that of --train and --dev")
    lenient: bool = setting(False, "keep invalid bytes as escapes, and skip and count bad rows")
