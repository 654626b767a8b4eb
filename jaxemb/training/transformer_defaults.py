"""The settings of a transformer that depend on the corpus and the devices."""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from jaxemb.config import check_batch_size, with_default_epochs
from jaxemb.data.corpus import Corpus
from jaxemb.distributed.parallel import Hardware, host_memory, usable_cores
from jaxemb.errors import JaxembError
from jaxemb.progress import abbreviate
from jaxemb.training.config import ResolvedTransformer, TransformerConfig, TransformerShape
from jaxemb.training.dense_learner import BYTES_FOR_A_WEIGHT, wants_shards

Result = TypeVar("Result", bound=ResolvedTransformer)

_ACCELERATOR_CONTEXT = 512  # With --init, where the model has that many positions.
_CPU_TOKENS_A_STEP, _ACCELERATOR_TOKENS_A_STEP = 2048, 8192
_ACCELERATOR_APPETITE = 20  # How many times the tokens of a CPU run.
_CPU_TOKENS_AT_ONCE = 512  # So few stay in the cache, which is faster than a whole batch.
_ACCELERATOR_TOKENS_AT_ONCE = 16_384  # More would make its products no faster.
_CPU_SCORED_TOKENS, _ACCELERATOR_SCORED_TOKENS = 1024, 8192
_MOST_WEIGHTS = 2**37  # Beyond the largest cluster that this is meant for.
_STATE_BYTES = 12  # Of a weight and AdamW's two means.
_MIN_STEPS = 500
_EPOCHS_WITH_INIT = 3
_EPOCHS_WITHOUT_DROPOUT = 4


log = logging.getLogger(__name__)


class Recipe(NamedTuple):
    """One model's habits. Its learning rates are for a width of 768, and fall as that grows."""

    tokens_to_see: int
    most_epochs: int
    learning_rate: float
    highest_learning_rate: float
    learning_rate_with_init: float


def useful_cores(config: TransformerConfig, corpus: Corpus) -> int:
    """One for every two cores, if each has a share of the batch and room for the state."""
    shape = config.shape(len(corpus.vocabulary))
    rows = config.batch_size or max(1, _CPU_TOKENS_A_STEP // shape.context)
    most = min(
        rows * shape.context // _CPU_TOKENS_AT_ONCE,
        host_memory() // (4 * BYTES_FOR_A_WEIGHT * shape.weights),
        usable_cores() // 2,
    )
    return max(cores for cores in range(1, max(1, most) + 1) if rows % cores == 0)


def resolve_transformer(
    resolved_type: type[Result],
    config: TransformerConfig,
    corpus: Corpus,
    hardware: Hardware,
    recipe: Recipe,
    count_examples: Callable[[int], int],
) -> Result:
    """`count_examples(context)` gives the number in an epoch."""
    on_cpu, config = hardware.platform == "cpu", config.filled(dtype=hardware.compute_type)
    shape = config.shape(len(corpus.vocabulary), *[] if on_cpu else [_ACCELERATOR_CONTEXT])
    config = config.filled(**shape._asdict())
    # Tracing a thousand layers to find their exact size would take a minute.
    if shape.weights > (hardware.memory / _STATE_BYTES if on_cpu else _MOST_WEIGHTS):
        raise JaxembError(
            f"The model needs {abbreviate(_STATE_BYTES * shape.weights)}B or more, which is too "
            "much memory. Choose a smaller --preset, or lower --dim or --layers."
        )
    if not config.init and shape.positions != shape.context:
        log.warning("Positions past --context stay untrained, and longer inputs will use them.")
    examples = count_examples(shape.context)
    check_batch_size(config, examples, shape.context)

    wanted = recipe.tokens_to_see * (1 if on_cpu else _ACCELERATOR_APPETITE) / corpus.summary.ids
    most = _EPOCHS_WITH_INIT if config.init else recipe.most_epochs
    config = with_default_epochs(config, wanted, least=1, most=most)
    tokens = _CPU_TOKENS_A_STEP if on_cpu else _ACCELERATOR_TOKENS_A_STEP * hardware.devices
    # A small corpus still needs many steps.
    few = max(4, examples * config.epochs // _MIN_STEPS) if config.epochs else examples
    each = max(1, min(tokens // shape.context, few) // hardware.devices)
    size = config.batch_size or each * hardware.devices
    epochs = config.total_steps(epoch := math.ceil(examples / size)) / epoch
    rate = recipe.learning_rate_with_init if config.init else recipe.learning_rate
    return resolved_type.of(
        config,
        batch_size=size,
        accumulate=_micro_batches(config, shape, math.ceil(size / hardware.devices), hardware),
        learning_rate=min(rate * 768 / shape.dim, recipe.highest_learning_rate),
        dropout=0.1 if epochs > _EPOCHS_WITHOUT_DROPOUT else 0.0,
    )


def _micro_batches(
    config: TransformerConfig, shape: TransformerShape, rows: int, hardware: Hardware
) -> int:
    """Of a device's `rows`: on a CPU the most that keep it busy, else the fewest that fit."""
    if hardware.platform != "cpu":
        tokens = min(_ACCELERATOR_TOKENS_AT_ONCE, _tokens_that_fit(config, shape, hardware))
        least = math.ceil(rows / max(1, tokens // shape.context))
        return next((n for n in range(least, 2 * least) if rows % n == 0), least)
    parts = max(1, min(rows, rows * shape.context // _CPU_TOKENS_AT_ONCE))
    # Those that do not divide the rows are padded, which is better than one that is too large.
    return next((n for n in range(parts, parts // 2, -1) if rows % n == 0), parts)


def _tokens_that_fit(
    config: TransformerConfig, shape: TransformerShape, hardware: Hardware
) -> float:
    """So many keep half of what the state leaves, by the sizes of compiled programs."""
    shards = hardware.devices if wants_shards(config, hardware, shape.weights) else 1
    is_narrow = config.dtype == "bfloat16"
    block = (20 * shape.dim + 6 * shape.hidden) * (1 if is_narrow else 2)
    if not (is_narrow and config.fused_attention) or config.attention_dropout:
        block += 8 * shape.heads * shape.context
    kept = 4 * shape.dim * shape.layers + block if config.remat else block * shape.layers
    # Gradient accumulation keeps a second copy of the gradient.
    return (hardware.memory - (BYTES_FOR_A_WEIGHT + 4) * shape.weights / shards) / 2 / kept


def scored_rows(length: int, hardware: Hardware) -> int:
    """How many sequences of `length` tokens to score at once."""
    tokens = _CPU_SCORED_TOKENS if hardware.platform == "cpu" else _ACCELERATOR_SCORED_TOKENS
    return max(1, tokens // length) * hardware.devices
