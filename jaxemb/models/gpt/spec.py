"""Joins GPT's parts: how it is trained and scored, and what else it can do."""

import dataclasses
import functools
import math
from typing import Any

from jaxemb import data, training
from jaxemb.data.batches import Windows
from jaxemb.data.corpus import Corpus
from jaxemb.distributed.parallel import Hardware
from jaxemb.errors import JaxembError
from jaxemb.finetuning.embedding import transformer_text_backbone
from jaxemb.inference.transformer import TransformerEmbedder, attention_in
from jaxemb.models.gpt.config import GPTConfig, ResolvedGPT
from jaxemb.models.gpt.decoding import CachedDecoder
from jaxemb.models.gpt.finetuning import backbone
from jaxemb.models.gpt.hf import TRANSLATION
from jaxemb.models.gpt.model import GPT
from jaxemb.models.gpt.objective import gpt_loss, scoring_windows
from jaxemb.models.spec import ModelSpec
from jaxemb.nn.transformer import gathers_itself
from jaxemb.trained import Params, Trained
from jaxemb.training.dense_learner import Keys
from jaxemb.training.learner import Job
from jaxemb.training.transformer_defaults import (
    Recipe,
    resolve_transformer,
    scored_rows,
    useful_cores,
)
from jaxemb.training.validation import Scorer

_RECIPE = Recipe(
    tokens_to_see=10_000_000,
    most_epochs=10,
    learning_rate=6e-4,
    highest_learning_rate=4e-3,
    learning_rate_with_init=5e-5,
)


def resolve(config: GPTConfig, corpus: Corpus, hardware: Hardware) -> ResolvedGPT:
    def count_windows(context: int) -> int:
        _stride(config, context)
        return math.ceil(corpus.summary.ids / context)

    return resolve_transformer(ResolvedGPT, config, corpus, hardware, _RECIPE, count_windows)


def job(config: ResolvedGPT, corpus: Corpus, hardware: Hardware) -> Job:
    module = GPT.from_config(config)
    batches = data.padded_windows(
        corpus,
        hardware,
        length=config.context + 1,
        stride=config.context,
        batch_size=config.batch_size,
        seed=config.seed,
        accumulate=config.accumulate,
    )

    def loss(params: Params, batch: Windows, keys: Keys) -> Any:
        return gpt_loss(module, params, batch.tokens, keys.examples, loss_mask=batch.real[:, None])

    steps = config.total_steps(batches.steps_per_epoch)
    learner = training.dense_adamw(
        config,
        hardware,
        module.initial_params,
        loss,
        steps=steps,
        example_keys=True,
        gathers_itself=gathers_itself,
    )
    return Job(learner, batches, steps, untrained_loss=math.log(config.rows) + 2)


def scorer(trained: Trained[GPTConfig], hardware: Hardware) -> Scorer:
    module, context = GPT.from_config(trained.config), trained.config.shape().context
    sizes: Any = {
        "stride": _stride(trained.config, context),
        "rows": scored_rows(context, hardware),
    }
    return Scorer(
        lambda params, batch: {"loss": gpt_loss(module, params, batch[0], loss_mask=batch[1])},
        functools.partial(scoring_windows, context=context, **sizes),
    )


def with_stride(config: GPTConfig, stride: int | None) -> GPTConfig:
    positions = config.shape().positions
    stride = max(1, positions // 2) if stride is None else stride
    return dataclasses.replace(config, context=positions, stride=stride)


def _stride(config: GPTConfig, context: int) -> int:
    if (stride := config.stride or context) > context:
        raise JaxembError(f"--stride {stride} is more than the context, {context}. Lower it.")
    return stride


SPEC = ModelSpec(
    config=GPTConfig,
    job=job,
    table=lambda params: params["tokens"],
    module=GPT.from_config,
    resolve=resolve,
    useful_cores=useful_cores,
    warm_start=lambda config, parent, vocabulary: parent.params,
    scorer=scorer,
    with_stride=with_stride,
    decoder=CachedDecoder,
    embedder=TransformerEmbedder,
    attention=attention_in,
    backbone=backbone,
    embed_backbone=functools.partial(transformer_text_backbone, GPT.from_config),
    translation=TRANSLATION,
)
