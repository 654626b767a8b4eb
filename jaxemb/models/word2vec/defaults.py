"""The settings that depend on the corpus and the devices, for users who leave them open."""

import dataclasses
import math

from jaxemb.config import check_batch_size, with_default_epochs
from jaxemb.data.corpus import Corpus
from jaxemb.distributed.parallel import Hardware, host_memory
from jaxemb.errors import JaxembError
from jaxemb.models.word2vec.config import ResolvedWord2Vec, Word2VecConfig
from jaxemb.models.word2vec.data import block_length, kept_counts
from jaxemb.tokenizers.words import is_mostly_chinese
from jaxemb.training.sparse_defaults import (
    StepSizes,
    accelerator_batch,
    cores_worth_merging,
    min_rounds,
    round_settings,
    with_shards,
)

_LEARNING_RATE, _USUAL_WINDOW = 0.05, 5
_TOKENS_TO_SEE = 20_000_000  # A corpus that gives fewer in five epochs gets more epochs.
_TOKENS_FOR_A_CORE = 2_000_000  # Less work than this does not repay a further device.
_COPIES_IN_A_ROUND = 2  # A device's own tables, and the common ones that it started from.
_CPU_BATCH = 128  # For each device. XLA would spread more over the cores, and lose their caches.
_COST_OF_A_PATH = 4  # Under hierarchical softmax a token moves a whole path of rows.
_CPU_MIN_STEPS = 1_000
# With a quarter as many steps, skip-gram loses 0.02 on WordSim-353. These take a card seconds.
_ACCELERATOR = StepSizes(batch=32_768, min_steps=45_000, min_steps_apart=5_600)
_MIN_ROUNDS = 100
_ROUND_TOKENS_PER_WORD = 8  # For each device. A merge costs about as much as a token per word.


def useful_cores(config: Word2VecConfig, corpus: Corpus) -> int:
    tokens = _tokens_to_train(_for_corpus(config, corpus), corpus)
    work = tokens * (_COST_OF_A_PATH if config.hierarchical_softmax else 1)
    by_merges = cores_worth_merging(work, _MIN_ROUNDS, len(corpus.vocabulary))
    by_memory = host_memory() // 2 // (_COPIES_IN_A_ROUND * _table_bytes(config, corpus))
    return max(1, min(work // _TOKENS_FOR_A_CORE, by_merges, by_memory))


def resolve(config: Word2VecConfig, corpus: Corpus, hardware: Hardware) -> ResolvedWord2Vec:
    _check_learnable(corpus)
    check_batch_size(config, corpus.summary.tokens)
    config = _with_ngram_lengths(_for_corpus(config, corpus), corpus.vocabulary.words)
    if not config.subwords:
        config = with_shards(config, hardware, state_bytes=_table_bytes(config, corpus))
    batch_size, shared = _batch_size(config, corpus, hardware)
    config = config.filled(
        batch_size=batch_size, dtype=hardware.compute_type, learning_rate=_learning_rate(config)
    )
    # Merge as seldom as quality allows, but no less often than is cheap.
    tokens = min(
        _tokens_to_train(config, corpus) // min_rounds(hardware, _MIN_ROUNDS),
        _ROUND_TOKENS_PER_WORD * max(len(corpus.vocabulary), 4096) * hardware.devices,
    )
    blocks = math.ceil(batch_size / block_length(config.window))
    steps = 1 if shared else tokens // batch_size
    return ResolvedWord2Vec.of(
        config, **round_settings(config, hardware, examples=blocks, steps=steps)
    )


def _learning_rate(config: Word2VecConfig) -> float:
    """Skip-gram moves a word once for each of W + 1 neighbours, so fewer must each do more."""
    if config.mode != "skipgram" or config.hierarchical_softmax:
        return _LEARNING_RATE
    neighbours = min(max(config.window, 2), _USUAL_WINDOW) + 1
    return round(_LEARNING_RATE * (_USUAL_WINDOW + 1) / neighbours, 4)


def _table_bytes(config: Word2VecConfig, corpus: Corpus) -> int:
    return 2 * len(corpus.vocabulary) * config.dim * 4


def _check_learnable(corpus: Corpus) -> None:
    corpus.vocabulary.check_two_words("word2vec")
    if not corpus.has_two_words_on_a_line():
        raise JaxembError(
            "No line of the corpus has two known words, so there is nothing to learn from. Put a "
            "sentence or a paragraph on each line, and check --min-count and --tokenizer."
        )


def _for_corpus(config: Word2VecConfig, corpus: Corpus) -> Word2VecConfig:
    # In a small vocabulary every word is frequent, and 1e-4 would drop nearly all the text.
    config = config.filled(sample=max(1e-4, 1 / max(len(corpus.vocabulary), 2)))
    return with_default_epochs(config, _TOKENS_TO_SEE / corpus.summary.tokens, least=5, most=30)


def _with_ngram_lengths(config: Word2VecConfig, words: list[str]) -> Word2VecConfig:
    if not config.subwords:
        if config.min_ngram or config.max_ngram:
            raise JaxembError(
                "--init has no n-grams, so --min-ngram and --max-ngram need --subwords."
            )
        return config
    # Most Chinese words have two characters, and would share none of fastText's usual n-grams.
    usual = (1, 4) if is_mostly_chinese(words) else (3, 6)
    shortest = config.min_ngram or min(usual[0], config.max_ngram or usual[0])
    longest = config.max_ngram or max(usual[1], shortest)
    if max(map(len, words)) + 2 < shortest:
        raise JaxembError(f"No word is long enough for --min-ngram {shortest}. Lower it.")
    return dataclasses.replace(config, min_ngram=shortest, max_ngram=longest)


def _tokens_to_train(config: Word2VecConfig, corpus: Corpus) -> int:
    if config.steps:
        return config.steps * (config.batch_size or _CPU_BATCH)
    return round(kept_counts(corpus.vocabulary, config.sample or 0).sum()) * (config.epochs or 1)


def _batch_size(config: Word2VecConfig, corpus: Corpus, hardware: Hardware) -> tuple[int, bool]:
    """And whether the devices are to share every step."""
    if config.batch_size:
        return config.batch_size, False
    tokens, shared = None if config.steps else _tokens_to_train(config, corpus), False
    fewer = _COST_OF_A_PATH if config.hierarchical_softmax else 1
    if hardware.platform == "cpu":
        each = _CPU_BATCH // fewer
        if tokens is not None:  # A small corpus still needs many steps.
            each = min(each, tokens // _CPU_MIN_STEPS // hardware.devices)
    else:
        pace = _ACCELERATOR._replace(batch=_ACCELERATOR.batch // fewer)
        each, shared = accelerator_batch(config, hardware, pace, tokens)
    length = block_length(config.window)
    # N-grams catch up after each round, which one step would not repay.
    return hardware.devices * length * max(1, each // length), shared and not config.subwords
