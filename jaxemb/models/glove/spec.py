"""Joins GloVe's parts: how it is trained, and what else it can do."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxemb import training
from jaxemb.data.corpus import Corpus
from jaxemb.distributed.parallel import Hardware, for_cpu
from jaxemb.errors import JaxembError
from jaxemb.models.glove import defaults, formats
from jaxemb.models.glove.config import GloVeConfig, ResolvedGloVe
from jaxemb.models.glove.counts import LENGTH, Counts, DamagedCounts
from jaxemb.models.glove.data import Segments, counts_of, prepare, segment_batches
from jaxemb.models.glove.model import GloVe, Parts
from jaxemb.models.glove.objective import glove_weight
from jaxemb.models.spec import ModelSpec
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, Parent, Trained
from jaxemb.training.learner import Job, Learner
from jaxemb.training.rules import gather, learning_rate_scales
from jaxemb.training.sparse_learner import RowProblem, rows_per_call
from jaxemb.training.streams import fed_on_device

# Stanford's AdaGrad has a steady rate of 1. A higher one that ends at 0 scores better.
_RATE = 3.0
_FALLING_SHARE = 0.5
# On a small corpus the biases would explain the counts before the vectors had moved.
_WARMUP_STEPS, _WARMUP_PAIRS = 500, 2_000_000
# Merges hold back the rows that move fastest, which helps similarity. An accelerator that makes
# none bounds them harder instead.
_UNMERGED_BOUND = 4
_TINY = 1e-20
_SAMPLED_SEGMENTS = 256

log = logging.getLogger(__name__)


def job(config: ResolvedGloVe, corpus: Corpus, hardware: Hardware) -> Job:
    counts, (batches, draw) = counts_of(corpus), segment_batches(config, corpus, hardware)
    steps = config.total_steps(batches.steps_per_epoch)
    epochs = steps / batches.steps_per_epoch
    fed_by_host = Job(
        learner(
            config,
            counts.vocab_size,
            symmetric=counts.symmetric,
            steps=steps,
            local_steps=config.local_steps if hardware.devices > 1 else 1,
            shards=hardware.devices if config.split_state else 1,
            scales=learning_rate_scales(config, corpus.vocabulary, epochs=epochs),
        ),
        batches,
        steps,
        steps_per_call=rows_per_call(hardware) // config.batch_size,
        untrained_loss=_untrained_loss(config, counts),
    )
    return fed_on_device(fed_by_host, hardware, counts.on_disk(), draw)


def _untrained_loss(config: GloVeConfig, counts: Counts) -> float:
    """That of zero vectors, on a sample. Random ones add a little, and another corpus's more."""
    stored = np.asarray(counts.on_disk()).view(np.float32)
    values = np.array(stored[:: 1 + counts.segments // _SAMPLED_SEGMENTS, 1 + LENGTH :])
    values = values[values > 0]
    weights = np.minimum(1, values / config.x_max) ** config.alpha
    return float(np.mean(weights * np.log(values) ** 2)) + (10 if config.init else 0.1)


def learner(
    config: ResolvedGloVe,
    vocab_size: int,
    *,
    symmetric: bool,
    steps: int,
    local_steps: int = 1,
    shards: int = 1,
    scales: Float[np.ndarray, " V"] | None = None,
) -> Learner:
    def init(key: PRNGKeyArray) -> Params:
        return GloVe.from_config(config, vocab_size).init(key, jnp.zeros(1, jnp.int32))["params"]

    is_bias = _is_bias(config.dim)
    wanted = max(_WARMUP_STEPS, _WARMUP_PAIRS // config.batch_size)
    # With --init the biases start at full speed, or the trained vectors would make up for them.
    warmup = 1 if config.init else min(wanted, _FALLING_SHARE * steps)

    def rate(step: Array) -> Array:
        falling = jnp.minimum(1, (steps - step) / (_FALLING_SHARE * steps))
        rising = jnp.minimum(1, (step + 1) / warmup)
        return _RATE * falling * jnp.where(is_bias, rising, 1)

    # As in Stanford's rule, the biases are the faster, which keeps frequency out of the vectors.
    first_totals = np.where(is_bias, 1, (_RATE / config.learning_rate) ** 2)
    return training.sparse(
        init,
        functools.partial(_problem, config, vocab_size, symmetric),
        training.adagrad(
            rate, first_totals, 1 if for_cpu() or local_steps > 1 else _UNMERGED_BOUND
        ),
        constants={"scales": scales},
        local_steps=local_steps,
        shards=shards,
    )


def _is_bias(dim: int) -> Bool[np.ndarray, " columns"]:
    return np.tile(np.arange(dim + 1) == dim, 2)


def _problem(
    config: GloVeConfig,
    vocab_size: int,
    symmetric: bool,
    batch: Segments,
    key: Any,
    scales: Float[Array, " V"] | None,
) -> RowProblem:
    """Only a segment's own word learns, both as a word and as a context.

    Its partners learn from the same counts when their own rows come up. An epoch thus gives every
    parameter its whole gradient, with one scattered row for 32 pairs.
    """
    weighing = {"x_max": config.x_max, "alpha": config.alpha}

    def pair_loss(row: Array, own: Array, partner: Array, count: Array) -> Array:
        as_word = Parts.of(own).loss(Parts.of(partner), count, **weighing)
        as_context = Parts.of(partner).loss(Parts.of(own), count, **weighing)
        if symmetric:
            return as_word + as_context
        return jnp.where(row < vocab_size, as_word, as_context)

    def losses(rows: Params) -> Array:
        own, partners = rows["rows"], rows["partners"]
        each_pair = jax.vmap(jax.vmap(pair_loss, (None, None, 0, 0)))
        return each_pair(batch.rows, own, partners, batch.counts).sum(axis=1) / 2

    def loads(gradients: Params, losses: Array) -> dict[str, Array]:
        """A bias's curvature is the segment's weight. The vectors' is at least |g|^2 / (2 loss),
        and nears that as they begin to oscillate.
        """
        weights = glove_weight(batch.counts, **weighing).sum(axis=1)
        steepness = jnp.sum(gradients["rows"] ** 2, axis=1) / (2 * losses + _TINY)
        return {"rows": jnp.maximum(weights, steepness)}

    # The biases follow the size of the corpus, and so are never held back.
    ids, is_bias = batch.rows % vocab_size, _is_bias(config.dim)[None]
    return RowProblem(
        rate_scales={}
        if scales is None
        else {"rows": jnp.where(is_bias, 1, gather(scales, ids)[:, None])},
        ids={"rows": ids},
        read_only={"partners": ("rows", batch.partners)},
        losses=losses,
        loads=loads,
        examples=jnp.sum(batch.counts > 0, dtype=jnp.float32) / (1 if symmetric else 2),
    )


def warm_start(config: GloVeConfig, parent: Parent, vocabulary: Vocabulary) -> Params:
    if parent.trained:
        return parent.trained.params
    log.info("Only the words' vectors carry over from %s. The biases are new.", config.init)
    half = parent.table.vectors / (2 if config.output == "sum" else 1)
    return {"rows": np.tile(np.pad(half, ((0, 0), (0, 1))), 2)}


def word_vectors(trained: Trained[GloVeConfig]) -> Float[np.ndarray, "V D"]:
    parts = Parts.of(np.asarray(trained.params["rows"]))
    return parts.word + parts.context if trained.config.output == "sum" else parts.word.copy()


def context_shares(
    trained: Trained[GloVeConfig], words: Sequence[int]
) -> Float[np.ndarray, "I 2 V"]:
    """X_ik / X_i, and the same with the model's exp(w_i.w~_k + b_i + b~_k) for X_ik."""
    assert trained.counts, "A run of GloVe has counts."
    try:
        counted = Counts.open(trained.counts).rows(words)
    except DamagedCounts as error:
        raise JaxembError(
            f"{error} The vectors are unharmed. Training again with --overwrite counts anew."
        ) from None
    parts = Parts.of(np.asarray(trained.params["rows"]))
    fitted = [
        parts.context @ parts.word[i] + parts.word_bias[i] + parts.context_bias for i in words
    ]
    with np.errstate(all="ignore"):  # A word may have no neighbours at all.
        both = np.stack([counted, np.exp(fitted, dtype=np.float64)], axis=1)
        return both / counted.sum(axis=1)[:, None, None]


SPEC = ModelSpec(
    config=GloVeConfig,
    job=job,
    table=lambda params: params["rows"],
    module=GloVe.from_config,
    resolve=defaults.resolve,
    useful_cores=defaults.useful_cores,
    word_vectors=word_vectors,
    read_corpus=formats.read_corpus,
    prepare=prepare,
    warm_start=warm_start,
    context_shares=context_shares,
)
