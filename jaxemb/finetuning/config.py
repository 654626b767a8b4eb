"""The settings of fine-tuning, and how those left open are chosen. This needs no JAX."""

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from jaxemb.config import (
    DATA_DIR_HELP,
    LENIENT_HELP,
    Resolved,
    Settings,
    like,
    setting,
    with_default_epochs,
)
from jaxemb.errors import JaxembError
from jaxemb.training.config import DescentConfig, TransformerConfig

TASKS = ("classify", "multilabel", "entail", "similarity", "choice", "tag", "qa", "embed")

_WIDTHS = r" *[1-9]\d{0,5}( *[,，] *[1-9]\d{0,5})* *"
_MOST_VALIDATIONS = 10
_TRAINED_FOR_EACH_SCORED = 7  # Then validation takes about a twentieth of the time.


@dataclass(frozen=True, kw_only=True)
class ColumnOptions(Settings):
    """Where examples are, and their columns where those cannot be told by name or content."""

    text_columns: str | None = setting(
        None,
        "the columns that hold the texts, as comma-separated names or numbers from 1 (default: "
        "detected)",
    )
    label_column: str | None = setting(
        None,
        "the column that holds the label, by name or number from 1; for multilabel, it may be "
        "several columns of 0 and 1 (default: detected)",
    )
    header: bool | None = setting(None, "whether the first row is a header (default: detected)")
    label_separator: str | None = setting(
        None,
        "the character between several labels in one cell, or none to keep each cell whole "
        "(default: detected among , ; and |)",
    )
    label_names: str | None = setting(
        None, "comma-separated names for the labels 0, 1, 2 and so on (default: the data set's own)"
    )
    first_option: int | None = setting(
        None,
        "whether multiple-choice labels count the options from 0 or from 1 (default: detected)",
        minimum=0,
        maximum=1,
    )
    data_dir: str | None = setting(None, DATA_DIR_HELP, may_change=True)


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(ColumnOptions, DescentConfig):
    epochs: int | None = setting(
        None,
        "number of epochs (default: enough for about 600 steps, within 2 to 30 epochs; more "
        "steps for a frozen model, ELMo or static vectors; for embed, 1 to 5 epochs of a "
        "transformer and up to 20 of static vectors)",
        minimum=1,
    )
    batch_size: int | None = setting(
        None,
        "global batch size, in examples (default: 32; 16 under 2,000 examples, and 8 under 200; "
        "for embed, 32, or 256 for static vectors)",
        minimum=1,
        maximum=2**16,
    )
    learning_rate: float | None = like(
        DescentConfig,
        "learning_rate",
        usually="2e-5 for BERT, 6.25e-5 for GPT and 3e-5 for embed, times (768 / hidden "
        "size)^1.5, at most 2e-3; 2e-3 for a frozen model, ELMo or static vectors, except that "
        "embed takes 0.06 times the RMS of static vectors",
    )  # type: ignore[assignment]
    warmup: float = like(DescentConfig, "warmup", default=0.1)
    weight_decay: float = like(DescentConfig, "weight_decay", default=0.01)
    accumulate: int | None = like(
        DescentConfig,
        "accumulate",
        usually="micro-batches of about 2,048 tokens on a CPU, and 16,384 on an accelerator",
    )  # type: ignore[assignment]

    task: str | None = setting(
        None,
        "the task: text classification, multi-label classification, entailment (NLI), similarity "
        "regression, multiple choice, token tagging (NER, POS), extractive question answering, "
        "or sentence embeddings by contrastive learning",
        choices=TASKS,
    )
    freeze: bool = setting(False, "freeze the weights of SOURCE, and train only the task's head")
    linear_probe: bool = setting(
        True, "initialise a classifier of single texts from a linear probe on the frozen embeddings"
    )
    class_weight: str = setting(
        "none",
        "for imbalanced classes, balanced weights each by the inverse of its frequency",
        choices=("none", "balanced"),
    )
    max_length: int | None = setting(
        None,
        "maximum sequence length in tokens, within the model's own limit (default: 512, or 384 "
        "for qa)",
        minimum=8,
    )
    overlap: int = setting(
        128,
        "number of tokens that consecutive windows of a long context share, at most half a "
        "window (transformers' stride)",
        minimum=0,
    )
    lm_weight: float | None = setting(
        None,
        "weight of GPT's auxiliary language-modelling loss; 0 trains faster (default: 0.5, or 0 "
        "for tag and qa)",
        minimum=0,
    )
    scale: float = setting(
        20.0,
        "for --task embed, the factor on cosine similarities in the loss, which is 1 / temperature",
        above=0,
    )
    matryoshka_dims: str | None = setting(
        None,
        "for --task embed, train Matryoshka embeddings that can be truncated to these "
        "dimensions, such as 256,64",
    )
    encoder_dim: int = setting(
        128,
        "hidden size of each direction of the LSTM that is trained on top of ELMo or static "
        "vectors",
        minimum=1,
        maximum=8192,
    )
    dropout: float | None = setting(
        None, "dropout rate (default: 0.1 for GPT and BERT, otherwise 0.3)", minimum=0, below=1
    )
    attention_dropout: float = like(TransformerConfig, "attention_dropout")
    remat: bool = like(TransformerConfig, "remat")
    valid_every: int | None = setting(
        None,
        "score the validation set every N steps (default: about every epoch, and at most ten "
        "times in a run)",
        minimum=1,
    )
    patience: int = setting(
        0,
        "early stopping: stop after N validations without improvement, or never if N is 0",
        minimum=0,
    )
    encoding: str = setting("utf-8", "text encoding of --train and --dev")
    lenient: bool = setting(False, LENIENT_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.matryoshka_dims and not re.fullmatch(_WIDTHS, self.matryoshka_dims):
            raise JaxembError("--matryoshka-dims takes comma-separated dimensions, such as 256,64.")
        if self.task == "embed" and self.freeze:
            raise JaxembError(
                "--task embed adds no head, so --freeze would leave nothing to train."
            )
        if self.task == "embed" and self.batch_size == 1:
            raise JaxembError("--task embed uses in-batch negatives, so raise --batch-size.")

    @property
    def widths(self) -> tuple[int, ...]:
        """Those of --matryoshka-dims, the widest first."""
        return tuple(sorted({*map(int, re.findall(r"\d+", self.matryoshka_dims or ""))})[::-1])


class ForwardOptions(NamedTuple):
    """How a network is run. The defaults are for prediction.

    Validation takes the defaults too, so that `evaluate` agrees with it.
    """

    dtype: str = "float32"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    remat: bool = False
    lm_weight: float = 0.0


class ResolvedFinetune(Resolved, FinetuneConfig):
    batch_size: int
    learning_rate: float
    dtype: str
    max_length: int
    lm_weight: float
    dropout: float
    valid_every: int

    @property
    def forward_options(self) -> ForwardOptions:
        return ForwardOptions._make(getattr(self, name) for name in ForwardOptions._fields)


class Recipe(NamedTuple):
    """A model's defaults. A run takes about so many `steps`, in a number of `epochs`."""

    learning_rate: float
    dropout: float
    steps: int
    epochs: range
    long_epoch: float = math.inf  # One of so many steps is enough by itself.
    lm_weight: float = 0.0
    batch_size: int | None = None  # If a small file is to have no smaller ones.


def resolve(
    config: FinetuneConfig, recipe: Recipe, instances: int, dev_instances: int, devices: int
) -> ResolvedFinetune:
    """Chooses what depends on the size of the data. `dtype` and `max_length` must be set.

    A small file takes smaller batches and more epochs, so that it still has enough steps.
    """
    usual = recipe.batch_size or (32 if instances >= 2000 else 16 if instances >= 200 else 8)
    batch_size = config.batch_size or max(usual, devices)
    epoch = math.ceil(instances / batch_size)
    least = 1 if epoch >= recipe.long_epoch else recipe.epochs[0]
    config = with_default_epochs(config, recipe.steps / epoch, least=least, most=recipe.epochs[-1])
    train_to_dev = instances / max(dev_instances, 1)
    return ResolvedFinetune.of(
        dataclasses.replace(config, devices=devices),
        batch_size=batch_size,
        learning_rate=recipe.learning_rate,
        dropout=recipe.dropout,
        lm_weight=recipe.lm_weight,
        valid_every=_valid_every(config.total_steps(epoch), epoch, train_to_dev),
    )


def _valid_every(steps: int, epoch: int, train_to_dev: float) -> int:
    """A long run may be at its best within an epoch, so a small dev file is scored more often."""
    epochs = math.ceil(steps / epoch)
    in_an_epoch = min(_MOST_VALIDATIONS // epochs, int(train_to_dev / _TRAINED_FOR_EACH_SCORED))
    return math.ceil(epoch * math.ceil(epochs / _MOST_VALIDATIONS) / max(in_an_epoch, 1))
