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
from jaxemb.models.retriever.model import stem_ids, word_vectors, word_weights
from jaxemb.models.retriever.objective import retriever_losses
from jaxemb.models.spec import ModelSpec
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, Parent, Trained

_BATCH_SIZE = 1024
_LARGE = 100_000  # Passages or words. Narrower vectors then halve the memory and a search's time.
_LEAST_STEPS, _STEPS_PER_CALL = 100, 16
_WORDS_AT_ONCE = 1 << 13


def resolve(config: RetrieverConfig, corpus: Corpus, hardware: Hardware) -> ResolvedRetriever:
    """A larger collection takes more steps, but fewer epochs."""
    corpus.vocabulary.check_two_words("a retriever")
    passages = len(corpus.index.starts)
    even = math.ceil(passages / math.ceil(passages / _BATCH_SIZE))
    batch_size = min(config.batch_size or even, passages)
    epoch = math.ceil(passages / batch_size)
    least = max(3, math.ceil(_LEAST_STEPS / epoch))
    config = with_default_epochs(config, 45 / math.sqrt(epoch), least=least, most=_LEAST_STEPS)
    dim = 256 if max(passages, len(corpus.vocabulary)) > _LARGE else 512
    return ResolvedRetriever.of(dataclasses.replace(config, batch_size=batch_size), dim=dim)


def job(config: ResolvedRetriever, corpus: Corpus, hardware: Hardware) -> training.Job:
    batches, vocabulary = data.batches(corpus, config, hardware), corpus.vocabulary
    steps, stems = config.total_steps(batches.steps_per_epoch), stem_ids(vocabulary.words)

    def init(key: PRNGKeyArray) -> Params:
        sizes = {"words": len(vocabulary), "stems": int(stems.max()) + 1}
        keys = dict(zip(sizes, jax.random.split(key), strict=True))
        return {n: jax.random.normal(keys[n], (sizes[n], config.dim), jnp.float32) for n in sizes}

    def problem(pairs: data.Pairs, key: Any, *, stems: Any, weights: Any) -> training.RowProblem:
        def losses(rows: Params) -> Any:
            vectors = word_vectors(rows["words"], rows["stems"], weights[pairs.words])
            return retriever_losses(vectors, pairs, config.scale)

        ids = {"words": pairs.words, "stems": stems[pairs.words]}
        return training.RowProblem(ids, losses, examples=pairs.real.sum())

    learner = training.sparse(
        init,
        problem,
        training.rowwise_adagrad(optax.linear_schedule(config.learning_rate, 0, steps)),
        constants={"stems": stems, "weights": word_weights(vocabulary.counts)},
    )
    return training.Job(learner, batches, steps, _STEPS_PER_CALL)


def table(trained: Trained[RetrieverConfig]) -> Float[np.ndarray, "V D"]:
    own, shared = (np.asarray(trained.params[name]) for name in ("words", "stems"))
    stems, weights = stem_ids(trained.vocabulary.words), word_weights(trained.vocabulary.counts)
    parts = (slice(n, n + _WORDS_AT_ONCE) for n in range(0, len(own), _WORDS_AT_ONCE))
    return np.concatenate([word_vectors(own[n], shared[stems[n]], weights[n]) for n in parts])


def warm_start(config: ResolvedRetriever, parent: Parent, vocabulary: Vocabulary) -> Params:
    """Its words start as they are there, but for one factor that suits the learning rate."""
    old, stems = parent.table.vectors, stem_ids(vocabulary.words)
    own = old / word_weights(vocabulary.counts)[: len(old), None]
    seen = own[vocabulary.new_counts[: len(old)] > 0]
    spread = np.sqrt(np.mean(seen**2)) if seen.any() else 1
    return {"words": own / spread, "stems": np.zeros((stems.max() + 1, config.dim), np.float32)}


SPEC = ModelSpec(
    config=RetrieverConfig,
    job=job,
    table=lambda params: params["words"],
    resolve=resolve,
    word_vectors=table,
    prepare=lambda _, corpus, place: dataclasses.replace(corpus, index=data.find_passages(corpus)),
    warm_start=warm_start,
)
