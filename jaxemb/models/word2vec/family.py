"""Joins word2vec's parts into a job for the shared loop."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from jaxemb.contracts import Family, Hardware, Job, Learner, Params
from jaxemb.models.word2vec import defaults, objective
from jaxemb.models.word2vec.config import Word2VecConfig
from jaxemb.models.word2vec.data import BlockFeed, Blocks
from jaxemb.models.word2vec.huffman import Paths, huffman_paths
from jaxemb.models.word2vec.model import Word2Vec
from jaxemb.text.corpus import Corpus
from jaxemb.training.rules import sgd
from jaxemb.training.sparse import RowProblem, sparse

_FINAL_RATE = 1e-4  # As a share of the first.
_ROWS_PER_CALL = 1 << 21  # For each device: a second or two, in which a call's set-up is lost.


def job(config: Word2VecConfig, corpus: Corpus, hardware: Hardware) -> Job:
    feed = BlockFeed(corpus, config, hardware)
    steps = config.total_steps(feed.steps_per_epoch)
    per_round = config.local_steps or 1 if hardware.devices > 1 else 1
    rows_per_token = 16 if config.hierarchical_softmax else 2
    return Job(
        learner=learner(config, corpus.vocabulary.counts, steps=steps, local_steps=per_round),
        batches=feed.batches,
        steps=steps,
        steps_per_epoch=feed.steps_per_epoch,
        tokens_per_step=corpus.summary.tokens / feed.steps_per_epoch,
        steps_per_call=_ROWS_PER_CALL * hardware.devices // (feed.batch_size * rows_per_token),
        steps_per_round=per_round,
        untrained_loss=_untrained_loss(config, len(corpus.vocabulary)),
    )


def _untrained_loss(config: Word2VecConfig, vocab_size: int) -> float:
    """Every term starts as a coin toss. A Huffman path has about log2(V) of them at most."""
    terms = math.log2(vocab_size) + 1 if config.hierarchical_softmax else 1 + config.negative
    return terms * math.log(2)


def learner(config: Word2VecConfig, counts: np.ndarray, *, steps: int, local_steps: int) -> Learner:
    module = Word2Vec(len(counts), config.dim, config.window, config.negative, config.mode)

    def init(key: PRNGKeyArray) -> Params:
        return module.init(key, jnp.zeros(1, jnp.int32))["params"]

    rates = optax.linear_schedule(config.learning_rate, config.learning_rate * _FINAL_RATE, steps)
    return sparse(
        init,
        functools.partial(_problem, config),
        sgd(rates),
        constants=huffman_paths(counts) if config.hierarchical_softmax else None,
        local_steps=local_steps,
    )


def _problem(config: Word2VecConfig, paths: Paths | None, blocks: Blocks) -> RowProblem:
    def each_block(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return jax.vmap(functools.partial(function, mode=config.mode, **options))

    output_ids, terms = each_block(
        objective.block_terms, paths=paths, window=config.window, negative=config.negative
    )(blocks)
    input_loads, output_loads = each_block(objective.row_loads)(terms)
    block_losses = each_block(objective.word2vec_loss, whole_gradient=True)

    return RowProblem(
        ids={"inputs": jnp.asarray(blocks.tokens), "outputs": output_ids},
        losses=lambda rows, tables: block_losses(rows["inputs"], rows["outputs"], terms),
        loads=lambda gradients, losses: {"inputs": input_loads, "outputs": output_loads},
        examples=each_block(objective.predictions)(terms).sum(),
    )


FAMILY = Family(
    useful_cores=defaults.useful_cores,
    resolve=defaults.resolve,
    job=job,
    table=lambda params: params["inputs"],
)
