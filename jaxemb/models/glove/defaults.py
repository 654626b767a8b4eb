"""The settings that depend on the counts and the devices, for users who leave them open."""

import dataclasses
import math

from jaxemb.batching import round_up
from jaxemb.config import check_batch_size, with_default_epochs
from jaxemb.data.corpus import Corpus
from jaxemb.distributed.parallel import Hardware, host_memory
from jaxemb.models.glove.config import GloVeConfig, ResolvedGloVe
from jaxemb.models.glove.counts import LENGTH, Counts
from jaxemb.models.glove.data import counts_of
from jaxemb.training.sparse_defaults import (
    StepSizes,
    accelerator_batch,
    cores_worth_merging,
    min_rounds,
    round_settings,
    with_shards,
)

_PAIRS_TO_SEE = 200_000_000  # Counts that give fewer in the least epochs get more.
_PAIRS_FOR_A_CORE = 10_000_000  # Less work than this does not repay a further device.
# For each device. XLA would spread more over the cores, and lose their caches.
_CPU_VALUES = 1 << 16
_CPU_MIN_STEPS = 1_000
_ACCELERATOR = StepSizes(batch=1 << 18, min_steps=5_000, min_steps_apart=5_000)
_MIN_ROUNDS = 200
_MERGE_PAIRS_PER_WORD = 4  # What a merge costs.
_ROUND_PAIRS_PER_WORD = 32  # For each device.


def useful_cores(config: GloVeConfig, corpus: Corpus) -> int:
    counts = counts_of(corpus)
    pairs = _pairs_to_train(_with_epochs(config, counts), counts)
    by_merges = cores_worth_merging(pairs, _MIN_ROUNDS, _MERGE_PAIRS_PER_WORD * counts.vocab_size)
    by_memory = host_memory() // 2 // _state_bytes(config, counts)
    return max(1, min(pairs // _PAIRS_FOR_A_CORE, by_merges, by_memory))


def _state_bytes(config: GloVeConfig, counts: Counts) -> int:
    """Those of the table and of AdaGrad's totals."""
    return 2 * counts.vocab_size * 2 * (config.dim + 1) * 4


def resolve(config: GloVeConfig, corpus: Corpus, hardware: Hardware) -> ResolvedGloVe:
    corpus.vocabulary.check_two_words("GloVe")
    counts = counts_of(corpus)
    check_batch_size(config, counts.pairs)
    config = _with_epochs(config, counts)
    config = with_shards(config, hardware, state_bytes=_state_bytes(config, counts))
    if not corpus.summary.ids:  # Ready-made counts have ready-made words.
        config = dataclasses.replace(config, tokenizer=corpus.vocabulary.tokenizer.name)
    size, shared = _batch_size(config, counts, hardware)
    segments = max(1, math.ceil(size / LENGTH))
    config = dataclasses.replace(config, batch_size=LENGTH * segments)
    # Merge as seldom as quality allows, but no less often than is cheap.
    pairs = min(
        _pairs_to_train(config, counts) // min_rounds(hardware, _MIN_ROUNDS),
        _ROUND_PAIRS_PER_WORD * max(counts.vocab_size, 4096) * hardware.devices,
    )
    steps = 1 if shared else pairs // (LENGTH * segments)
    return ResolvedGloVe.of(
        config, **round_settings(config, hardware, examples=segments, steps=steps)
    )


def _batch_size(config: GloVeConfig, counts: Counts, hardware: Hardware) -> tuple[int, bool]:
    """And whether the devices are to share every step."""
    if config.batch_size:
        return config.batch_size, False
    pairs, shared = _pairs_to_train(config, counts) if config.epochs else None, False
    if hardware.platform == "cpu":
        size = hardware.devices * round_up(_CPU_VALUES // (2 * config.dim + 2), LENGTH)
        if pairs:  # Few counts still need many steps.
            size = min(size, pairs // _CPU_MIN_STEPS)
    else:
        each, shared = accelerator_batch(config, hardware, _ACCELERATOR, pairs)
        size = hardware.devices * each
    size = min(size, counts.segments * LENGTH)
    return round_up(max(size, 1), hardware.devices * LENGTH), shared


def _with_epochs(config: GloVeConfig, counts: Counts) -> GloVeConfig:
    return with_default_epochs(config, _PAIRS_TO_SEE / counts.pairs, least=20, most=100)


def _pairs_to_train(config: GloVeConfig, counts: Counts) -> int:
    if config.steps:
        return config.steps * (config.batch_size or 4096)
    return counts.segments * LENGTH * (config.epochs or 1)
