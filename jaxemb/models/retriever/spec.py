"""Joins the retriever's parts."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float, PRNGKeyArray

from jaxemb import training
from jaxemb.config import with_default_epochs
from jaxemb.data.corpus import Corpus
from jaxemb.distributed.parallel import Hardware
from jaxemb.models.retriever import data
from jaxemb.models.retriever.config import ResolvedRetriever, RetrieverConfig
from jaxemb.models.retriever.model import features_of, word_weights
from jaxemb.models.retriever.objective import retriever_losses
from jaxemb.models.spec import ModelSpec
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, Parent, Trained

_BATCH_SIZE, _EPOCHS, _LEARNING_RATE = 1024, 4.5, 0.5
_LARGE = 100_000  # Passages or words. Narrower vectors then halve the memory and a search's time.
_LEAST_STEPS, _STEPS_PER_CALL = 100, 16


def resolve(config: RetrieverConfig, corpus: Corpus, hardware: Hardware) -> ResolvedRetriever:
    """A larger collection takes more steps, but fewer epochs. Long passages repay more."""
    corpus.vocabulary.check_two_words("a retriever")
    passages = len(corpus.index.starts)
    even = math.ceil(passages / math.ceil(passages / _BATCH_SIZE))
    batch_size = min(config.batch_size or even, passages)
    epoch = math.ceil(passages / batch_size)
    least = max(3, math.ceil(_LEAST_STEPS / epoch))
    wanted = _EPOCHS * math.sqrt(corpus.index.lengths.mean() / epoch)
    config = with_default_epochs(config, wanted, least=least, most=_LEAST_STEPS)
    dim = 256 if max(passages, len(corpus.vocabulary)) > _LARGE else 512
    return ResolvedRetriever.of(
        dataclasses.replace(config, batch_size=batch_size), dim=dim, learning_rate=_LEARNING_RATE
    )


def resolve_update(config: RetrieverConfig, corpus: Corpus) -> RetrieverConfig:
    """At the full rate, many epochs of a little text undo what much text taught."""
    vocabulary = corpus.vocabulary
    new = vocabulary.new_counts.sum() / vocabulary.counts.sum()
    return config.filled(learning_rate=float(_LEARNING_RATE * new**3))


def job(config: ResolvedRetriever, corpus: Corpus, hardware: Hardware) -> training.Job:
    batches = data.batches(corpus, features := features_of(corpus.vocabulary), config, hardware)
    steps = config.total_steps(batches.steps_per_epoch)

    def init(key: PRNGKeyArray) -> Params:
        return {"features": jax.random.normal(key, (features.shape[1], config.dim), jnp.float32)}

    def problem(pairs: data.Pairs, key: Any) -> training.RowProblem:
        return training.RowProblem(
            ids={"features": pairs.features},
            losses=lambda rows: retriever_losses(rows["features"], pairs, config.scale),
            examples=pairs.real.sum(),
        )

    rule = training.rowwise_adagrad(optax.linear_schedule(config.learning_rate, 0, steps))
    return training.Job(training.sparse(init, problem, rule), batches, steps, _STEPS_PER_CALL)


def word_vectors(trained: Trained[RetrieverConfig]) -> Float[np.ndarray, "V D"]:
    return features_of(trained.vocabulary) @ np.asarray(trained.params["features"])


def warm_start(config: ResolvedRetriever, parent: Parent, vocabulary: Vocabulary) -> Params:
    """Its words start as they are there, but for one factor that suits the learning rate."""
    old, size = parent.table.vectors, len(vocabulary)
    own = old / word_weights(vocabulary)[: len(old), None]
    seen = own[(vocabulary.new_counts[: len(old)] > 0) & own.any(axis=1)]
    spread = np.median(np.sqrt(np.mean(seen**2, axis=1))) if len(seen) else 1
    rows = np.zeros((features_of(vocabulary).shape[1], config.dim), np.float32)
    rows[: len(old)] = own / spread
    new = rows[len(old) : size]
    new[:] = np.random.default_rng(config.seed).standard_normal(new.shape, np.float32)
    return {"features": rows}


SPEC = ModelSpec(
    config=RetrieverConfig,
    job=job,
    table=lambda params: params["features"],
    resolve=resolve,
    resolve_update=resolve_update,
    word_vectors=word_vectors,
    prepare=lambda _, corpus, place: dataclasses.replace(corpus, index=data.find_passages(corpus)),
    warm_start=warm_start,
)
