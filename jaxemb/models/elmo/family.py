"""Joins ELMo's parts into a job for the shared loop, a scorer and an embedder."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxemb import hosts
from jaxemb.contracts import Family, FolderFormat, Hardware, Job, Params, Scorer, Sums, Trained
from jaxemb.embedding.batches import embed_texts
from jaxemb.models.elmo import allennlp, data, defaults, tasks
from jaxemb.models.elmo.config import ELMoConfig
from jaxemb.models.elmo.embedder import ELMoEmbedder
from jaxemb.models.elmo.model import network
from jaxemb.models.elmo.objective import language_sums
from jaxemb.nn.sampled import Sampler
from jaxemb.text.corpus import Corpus
from jaxemb.text.vocabulary import log_shares, unigram_loss
from jaxemb.training.dense import Keys, adamw_learner, tokens_per_call
from jaxemb.training.shuffling import Shuffle

_SPAN, _CHUNK = 1, 1 << 22
_CPU_SCORED_TOKENS, _ACCELERATOR_SCORED_TOKENS = 4096, 16_384


def job(config: ELMoConfig, corpus: Corpus, hardware: Hardware) -> Job:
    counts, size = corpus.vocabulary.counts, config.batch_size or 1
    module, parts = network(config, len(counts)), hardware.devices * config.accumulate
    windows = defaults.count_windows(config, corpus)
    shuffle = Shuffle(windows, batch_size=size, seed=config.seed, span=_SPAN, chunk=_CHUNK)
    steps, rows = config.total_steps(shuffle.steps_per_epoch), math.ceil(size / parts)
    maker = data.WindowMaker(module, corpus, parts=parts, rows=rows, width=config.context)

    def init(key: PRNGKeyArray) -> Params:
        params = module.initial_params(key)
        # Starting as the unigram model keeps word frequency out of the vectors.
        return params | {"softmax": params["softmax"] | {"bias": jnp.asarray(log_shares(counts))}}

    def loss(params: Params, sampler: Sampler | None, batch: data.Windows, keys: Keys) -> Sums:
        sampling = (sampler, keys.shared) if sampler else None
        return language_sums(module, params, batch, keys=keys.examples, sampling=sampling)

    def agree(needed: list[int]) -> list[list[int]]:
        return hosts.gather(needed, "rooms") if hardware.hosts > 1 else [needed]

    def batches(steps: range) -> data.Windows:
        rng = np.random.default_rng([config.seed, 2, steps.start // shuffle.steps_per_epoch])
        shift = int(rng.integers(config.context))
        return maker.on_ring(hardware.own(shuffle.indices(steps, multiple=parts)), shift, agree)

    products = 9 * config.dim * config.cells * config.layers + config.dim * config.negative
    return Job(
        learner=adamw_learner(
            config,
            hardware,
            init,
            loss,
            steps=steps,
            accumulate=config.accumulate,
            constants=Sampler.if_smaller(counts, config.negative),
        ),
        batches=batches,
        steps=steps,
        steps_per_epoch=shuffle.steps_per_epoch,
        tokens_per_step=corpus.summary.ids / shuffle.steps_per_epoch,
        steps_per_call=tokens_per_call(products, hardware) // (size * config.context),
        untrained_loss=unigram_loss(counts) + 0.5,
    )


def scorer(trained: Trained[ELMoConfig], hardware: Hardware) -> Scorer:
    allennlp.check_has_softmax(trained)
    module = network(trained.config, len(trained.vocabulary))
    tokens = _CPU_SCORED_TOKENS if hardware.platform == "cpu" else _ACCELERATOR_SCORED_TOKENS
    return Scorer(
        functools.partial(language_sums, module),
        functools.partial(data.scoring_windows, module, parts=hardware.devices, tokens=tokens),
    )


def embedder(trained: Trained[ELMoConfig], words: str | None) -> ELMoEmbedder:
    module = network(dataclasses.replace(trained.config, dtype="float32"), len(trained.vocabulary))
    return ELMoEmbedder(module, trained, words)


def word_vectors(trained: Trained[Any]) -> Float[np.ndarray, "V D"]:
    """Each word as a text by itself."""
    return embed_texts(embedder(trained, None), ([w] for w in trained.vocabulary.words), None, -1)


FAMILY = Family(
    # XLA runs the two directions side by side, and spreads the large products over the cores.
    useful_cores=lambda config, corpus: 1,
    resolve=defaults.resolve,
    job=job,
    table=lambda params: params["softmax"]["weights"],
    word_vectors=word_vectors,
    scorer=scorer,
    embedder=embedder,
    network=network,
    backbone=tasks.backbone,
    folder_format=FolderFormat(allennlp.read_folder, allennlp.write_folder),
)
