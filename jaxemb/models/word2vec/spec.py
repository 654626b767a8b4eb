"""Joins word2vec's parts: how it is trained, and what else it can do."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxemb import training
from jaxemb.data.batches import Batches
from jaxemb.data.corpus import Corpus
from jaxemb.distributed.parallel import Hardware
from jaxemb.models.spec import ModelSpec
from jaxemb.models.word2vec import defaults, objective
from jaxemb.models.word2vec.config import ResolvedWord2Vec, Word2VecConfig
from jaxemb.models.word2vec.data import BlockFeed, Blocks, block_length, kept_counts
from jaxemb.models.word2vec.device_data import drawn_on_device
from jaxemb.models.word2vec.hierarchy import PackedPaths, tree_loss
from jaxemb.models.word2vec.model import Word2Vec
from jaxemb.models.word2vec.ngrams import FIRST_SCALE, Sharing, spellings_for, warm_start
from jaxemb.models.word2vec.objective import Paths, huffman_paths
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, Trained
from jaxemb.training.learner import Job, Learner
from jaxemb.training.rules import gather, learning_rate_scales
from jaxemb.training.sparse_learner import RowProblem, rows_per_call
from jaxemb.vectors.table import Ngrams

_FINAL_RATE = 1e-4  # As a share of the first learning rate.


def job(config: ResolvedWord2Vec, corpus: Corpus, hardware: Hardware) -> Job:
    feed = BlockFeed(corpus, config, hardware)
    steps = config.total_steps(epoch := feed.steps_per_epoch)
    local_steps = config.local_steps if hardware.devices > 1 or config.subwords else 1
    rows_per_token = 16 if config.hierarchical_softmax else 2
    fed_by_host = Job(
        learner(
            config,
            corpus.vocabulary,
            steps=steps,
            local_steps=local_steps,
            devices=hardware.devices,
        ),
        Batches(feed.batches, epoch, corpus.summary.tokens / epoch),
        steps,
        steps_per_call=rows_per_call(hardware) // (feed.batch_size * rows_per_token),
        untrained_loss=_untrained_loss(config, len(corpus.vocabulary)),
    )
    return drawn_on_device(fed_by_host, feed, corpus, config, hardware)


def learner(
    config: ResolvedWord2Vec,
    vocabulary: Vocabulary,
    *,
    steps: int,
    local_steps: int,
    devices: int = 1,
) -> Learner:
    module, spellings = (
        Word2Vec.from_config(config, len(vocabulary)),
        spellings_for(config, vocabulary),
    )
    kept = kept_counts(vocabulary, config.sample)
    epochs = config.epochs or steps * config.batch_size / kept.sum()
    rates = optax.linear_schedule(config.learning_rate, config.learning_rate * _FINAL_RATE, steps)

    def init(key: PRNGKeyArray) -> Params:
        params = module.init(key, jnp.zeros(1, jnp.int32))["params"]
        if spellings:
            params["inputs"] *= FIRST_SCALE
            params["ngrams"] = jnp.zeros((spellings.uses.shape[1], config.dim), jnp.float32)
        return params

    def settle(
        before: Params, after: Params, step: Array, *, sharing: Sharing, scales: Any, paths: Any
    ) -> Params:
        moved, outputs = after["inputs"], _typical_outputs(after["outputs"], sharing, paths)
        inputs, ngrams = sharing.share(
            before["inputs"], moved, after["ngrams"], outputs, rates(step)
        )
        inputs = inputs if scales is None else moved + scales * (inputs - moved)
        return after | {"inputs": inputs, "ngrams": ngrams}

    # The weight of the terms that move each word in a round. A token has W + 1 neighbours.
    loads = kept / kept.sum() * config.batch_size * (config.window + 1) * local_steps
    scales = learning_rate_scales(config, vocabulary, epochs=epochs)
    paths: Any = huffman_paths(vocabulary.counts) if config.hierarchical_softmax else None
    problem = functools.partial(_problem, config)
    if paths and config.mode == "skipgram":
        room = (paths := PackedPaths.of(paths)).room_for(block_length(config.window), kept)
        problem = functools.partial(_tree_problem, config, room)
    return training.sparse(
        init,
        problem,
        training.sgd(rates),
        constants={
            "paths": paths,
            "sharing": spellings and Sharing.of(spellings, loads, devices),
            "scales": None if scales is None else scales[:, None],
        },
        local_steps=local_steps,
        shards=devices if config.split_state else 1,
        settle=settle if spellings else None,
    )


def _problem(
    config: ResolvedWord2Vec,
    blocks: Blocks,
    key: Any,
    *,
    paths: Paths | None,
    scales: Any,
    **_: Any,
) -> RowProblem:
    def each_block(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return jax.vmap(functools.partial(function, mode=config.mode, **options))

    output_ids, terms = each_block(
        objective.block_terms, paths=paths, window=config.window, negative=config.negative
    )(blocks)
    dtype, tokens = jnp.dtype(config.dtype), jnp.asarray(blocks.tokens)
    input_loads, output_loads = each_block(objective.row_loads, dtype=dtype)(terms)
    crowding = jax.vmap(objective.crowding)(blocks)
    of_noise = crowding.mean(axis=1, keepdims=True).repeat(terms.noise.shape[2], axis=1)
    of_outputs = jnp.hstack([crowding.repeat(terms.signs.shape[2], axis=1), of_noise])
    loads = {"inputs": input_loads * crowding, "outputs": output_loads * of_outputs}
    block_losses = each_block(objective.word2vec_loss, whole_gradient=True, dtype=dtype)
    return RowProblem(
        ids={"inputs": tokens, "outputs": output_ids},
        losses=lambda rows: block_losses(rows["inputs"], rows["outputs"], terms),
        examples=each_block(objective.predictions)(terms).sum(),
        loads=lambda gradients, losses: loads,
        rate_scales={} if scales is None else {"inputs": gather(scales, tokens)},
    )


def _tree_problem(
    config: ResolvedWord2Vec,
    room: int,
    blocks: Blocks,
    key: Any,
    *,
    paths: PackedPaths,
    scales: Any,
    **_: Any,
) -> RowProblem:
    tokens, crowding = jnp.asarray(blocks.tokens), jax.vmap(objective.crowding)(blocks)
    context_of = functools.partial(objective.context_of, window=config.window, mode=config.mode)
    context = jax.vmap(context_of)(blocks)
    nodes, signs = jax.vmap(lambda own: paths.of_block(own, room))(tokens)
    depths = gather(paths.lower, tokens) + jnp.abs(gather(paths.top, tokens)).sum(axis=-1)
    loads = {
        "inputs": crowding * jnp.sum(depths[..., None] * context, axis=1),
        "outputs": jnp.einsum("bnt,bt->bn", jnp.abs(signs), crowding * context.sum(axis=2)),
    }
    block_losses = jax.vmap(functools.partial(tree_loss, dtype=jnp.dtype(config.dtype)))
    return RowProblem(
        ids={"inputs": tokens, "outputs": nodes},
        losses=lambda rows: block_losses(rows["inputs"], rows["outputs"], signs, context),
        examples=context.sum(),
        loads=lambda gradients, losses: loads,
        rate_scales={} if scales is None else {"inputs": gather(scales, tokens)},
    )


def _typical_outputs(table: Array, sharing: Sharing, paths: Any) -> Array:
    """Rows of the outputs, each about as often as it is used."""
    if paths is None:
        return gather(table, sharing.typical)
    # A whole path takes the place of a word and its noise.
    nodes, signs = (gather(jnp.asarray(part), sharing.typical[::16]) for part in paths[:2])
    return gather(table, nodes.ravel()) * signs.reshape(-1, 1) * (nodes.shape[1] / 2) ** 0.5


def _untrained_loss(config: Word2VecConfig, vocab_size: int) -> float:
    """Every term starts as a coin toss. A Huffman path has about log2(V) of them at most."""
    terms = math.log2(vocab_size) + 1 if config.hierarchical_softmax else 1 + config.negative
    return terms * math.log(2)


def ngram_vectors(trained: Trained[Word2VecConfig]) -> Ngrams | None:
    spellings = spellings_for(trained.config, trained.vocabulary)
    return spellings and spellings.with_vectors(np.asarray(trained.params["ngrams"]))


SPEC = ModelSpec(
    config=Word2VecConfig,
    job=job,
    table=lambda params: params["inputs"],
    module=Word2Vec.from_config,
    resolve=defaults.resolve,
    useful_cores=defaults.useful_cores,
    ngrams=ngram_vectors,
    warm_start=warm_start,
)
