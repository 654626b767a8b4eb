"""Joins ELMo's parts: how it is trained and scored, and what else it can do."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxemb import training
from jaxemb.config import check_batch_size, with_default_epochs
from jaxemb.data.batches import Batches, Shuffle
from jaxemb.data.corpus import Corpus
from jaxemb.distributed import hosts
from jaxemb.distributed.parallel import Hardware
from jaxemb.inference.embedding import embed_texts
from jaxemb.models.elmo import allennlp, data, finetuning
from jaxemb.models.elmo.config import ELMoConfig, ResolvedELMo
from jaxemb.models.elmo.embedder import ELMoEmbedder
from jaxemb.models.elmo.model import ELMo
from jaxemb.models.elmo.objective import elmo_loss
from jaxemb.models.spec import FolderFormat, ModelSpec
from jaxemb.nn.losses import Sampler
from jaxemb.tokenizers.vocabulary import log_shares, unigram_loss
from jaxemb.trained import Params, Trained
from jaxemb.training.dense_learner import Keys
from jaxemb.training.dispatch import tokens_per_call
from jaxemb.training.learner import Job, Sums
from jaxemb.training.validation import Scorer

_CPU_TOKENS_TO_SEE, _ACCELERATOR_TOKENS_TO_SEE = 5_500_000, 200_000_000
_MOST_EPOCHS = 10
_CPU_TOKENS_A_STEP, _ACCELERATOR_TOKENS_A_STEP = 1024, 8192  # For each device.
_MIN_STEPS = 5000
_FEWEST_WINDOWS = 16
_DROPOUT_FOR_AN_EPOCH, _MOST_DROPOUT = 0.025, 0.25


_CPU_SCORED_TOKENS, _ACCELERATOR_SCORED_TOKENS = 4096, 16_384


def resolve(config: ELMoConfig, corpus: Corpus, hardware: Hardware) -> ResolvedELMo:
    corpus.vocabulary.check_more_than_markers()
    on_cpu, windows = hardware.platform == "cpu", math.ceil(corpus.summary.ids / config.context)
    check_batch_size(config, windows, config.context)
    wanted = (_CPU_TOKENS_TO_SEE if on_cpu else _ACCELERATOR_TOKENS_TO_SEE) / corpus.summary.ids
    config = with_default_epochs(config, wanted, least=1, most=_MOST_EPOCHS)

    tokens = _CPU_TOKENS_A_STEP if on_cpu else _ACCELERATOR_TOKENS_A_STEP
    size = tokens // config.context * hardware.devices
    if config.epochs:  # A small corpus still needs many steps.
        size = min(size, max(_FEWEST_WINDOWS, windows * config.epochs // _MIN_STEPS // 8 * 8))
    size = config.batch_size or max(1, min(size, windows))
    epochs = config.total_steps(epoch := math.ceil(windows / size)) // epoch
    dropout = min(_DROPOUT_FOR_AN_EPOCH * max(0, epochs - 1), _MOST_DROPOUT)
    return ResolvedELMo.of(config, batch_size=size, dropout=dropout, dtype=hardware.compute_type)


def job(config: ResolvedELMo, corpus: Corpus, hardware: Hardware) -> Job:
    counts, size, ids = corpus.vocabulary.counts, config.batch_size, corpus.summary.ids
    module, parts = ELMo.from_config(config, len(counts)), hardware.devices * config.accumulate
    shuffle = Shuffle(math.ceil(ids / config.context), batch_size=size, seed=config.seed)
    steps, rows = config.total_steps(epoch := shuffle.steps_per_epoch), math.ceil(size / parts)
    maker = data.WindowMaker(module, corpus, parts=parts, rows=rows, width=config.context)

    def agree(needed: list[int]) -> list[list[int]]:
        return hosts.gather(needed, "rooms") if hardware.hosts > 1 else [needed]

    def read(steps: range) -> data.ELMoBatch:
        indices = hardware.own(shuffle.indices(steps, multiple=parts))
        return maker.on_ring(indices, shuffle.shift(steps, config.context), agree)

    def init(key: PRNGKeyArray) -> Params:
        params = module.initial_params(key)
        # Starting as the unigram model keeps word frequency out of the vectors.
        return params | {"softmax": params["softmax"] | {"bias": jnp.asarray(log_shares(counts))}}

    def loss(params: Params, batch: data.ELMoBatch, keys: Keys, sampler: Sampler | None) -> Sums:
        sampling = (sampler, keys.shared) if sampler else None
        return elmo_loss(module, params, batch, keys.examples, sampling=sampling)

    constants = {"sampler": Sampler.if_smaller(counts, config.negative)}
    products = 9 * config.dim * config.cells * config.layers + config.dim * config.negative
    return Job(
        training.dense_adamw(
            config, hardware, init, loss, steps=steps, example_keys=True, constants=constants
        ),
        Batches(read, epoch, ids / epoch),
        steps,
        steps_per_call=tokens_per_call(products, hardware) // (size * config.context),
        untrained_loss=unigram_loss(counts) + 0.5,
    )


def scorer(trained: Trained[ELMoConfig], hardware: Hardware) -> Scorer:
    allennlp.check_has_softmax(trained)
    module = ELMo.from_config(trained.config, len(trained.vocabulary))
    tokens = _CPU_SCORED_TOKENS if hardware.platform == "cpu" else _ACCELERATOR_SCORED_TOKENS
    return Scorer(
        functools.partial(elmo_loss, module),
        functools.partial(data.scoring_windows, module, parts=hardware.devices, tokens=tokens),
    )


def word_vectors(trained: Trained[ELMoConfig]) -> Float[np.ndarray, "V D"]:
    """Each word as a text by itself."""
    words = trained.vocabulary.words
    embedder = ELMoEmbedder(ELMo.from_config(trained.config, len(words)), trained, None)
    return embed_texts(embedder, ([word] for word in words), None, -1)


SPEC = ModelSpec(
    config=ELMoConfig,
    job=job,
    table=lambda params: params["softmax"]["weights"],
    module=ELMo.from_config,
    resolve=resolve,
    word_vectors=word_vectors,
    scorer=scorer,
    embedder=ELMoEmbedder,
    backbone=finetuning.backbone,
    embed_backbone=finetuning.embed_backbone,
    folder_format=FolderFormat(allennlp.read_folder, allennlp.write_folder),
)
