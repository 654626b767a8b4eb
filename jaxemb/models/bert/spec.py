"""Joins BERT's parts: how it is trained and scored, and what else it can do."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxemb import training
from jaxemb.data.batches import Batches, Shuffle, in_order
from jaxemb.data.corpus import Corpus
from jaxemb.distributed.parallel import Hardware
from jaxemb.errors import JaxembError
from jaxemb.finetuning.embedding import transformer_text_backbone
from jaxemb.inference.transformer import TransformerEmbedder, attention_in
from jaxemb.models.bert.config import BERTConfig, ResolvedBERT
from jaxemb.models.bert.data import DRAWS, Cells, Documents, Pairs, check_pairs, encode
from jaxemb.models.bert.filling import check_has_head, fill_masks
from jaxemb.models.bert.finetuning import backbone
from jaxemb.models.bert.hf import TRANSLATION
from jaxemb.models.bert.model import BERT
from jaxemb.models.bert.objective import Alphabet, bert_loss, mask_batch
from jaxemb.models.spec import ModelSpec
from jaxemb.nn.dropout import fork
from jaxemb.nn.losses import summed
from jaxemb.nn.transformer import gathers_itself
from jaxemb.tokenizers.vocabulary import log_shares
from jaxemb.trained import Params, Trained
from jaxemb.training.dense_learner import Keys
from jaxemb.training.learner import Job, Sums
from jaxemb.training.transformer_defaults import (
    Recipe,
    resolve_transformer,
    scored_rows,
    useful_cores,
)
from jaxemb.training.validation import Scorer

_RECIPE = Recipe(
    tokens_to_see=20_000_000,
    most_epochs=40,
    learning_rate=1.5e-4,
    highest_learning_rate=2e-3,
    learning_rate_with_init=3e-5,
)


def resolve(config: BERTConfig, corpus: Corpus, hardware: Hardware) -> ResolvedBERT:
    def count_cells(context: int) -> int:
        cells = Cells(corpus, corpus.index, length=context, paired=config.next_sentence)
        if config.next_sentence:
            check_pairs(cells, corpus.index)
        return len(cells)

    if not config.init and (config.architecture != "bert" or config.position_offset):
        raise JaxembError(
            "--architecture and --position-offset come with --init. Give that a published model, "
            "such as hf:FacebookAI/roberta-base, or leave them out."
        )
    if not config.variant.has_next_sentence:
        config = dataclasses.replace(config, next_sentence=False)
    elif not config.segments:
        raise JaxembError("BERT needs --segments 1 or more.")
    if config.next_sentence and config.segments < 2:
        raise JaxembError("The model has one segment, and so no pairs. Pass --no-next-sentence.")
    return resolve_transformer(ResolvedBERT, config, corpus, hardware, _RECIPE, count_cells)


def job(config: ResolvedBERT, corpus: Corpus, hardware: Hardware) -> Job:
    module = BERT.from_config(config)
    cells = Cells(corpus, corpus.index, length=config.context, paired=config.next_sentence)
    shuffle = Shuffle(len(cells), batch_size=config.batch_size, seed=config.seed)

    def read(steps: range) -> Pairs:
        indices = shuffle.indices(steps, multiple=hardware.devices * config.accumulate)
        # Row by row, so that padding changes no other row.
        shape = (indices.shape[1], DRAWS)
        draws = [np.random.default_rng([config.seed, 2, step]).random(shape) for step in steps]
        return cells.pairs(hardware.own(indices), hardware.own(np.stack(draws)))

    def init(key: PRNGKeyArray) -> Params:
        params = module.initial_params(key)
        # Starting as the unigram model keeps frequency out of the vectors.
        bias = log_shares(corpus.vocabulary.counts, config.rows)
        return params | {"masked_head": params["masked_head"] | {"bias": jnp.asarray(bias)}}

    def loss(params: Params, pairs: Pairs, keys: Keys, alphabet: Alphabet) -> Sums:
        batch = mask_batch(config, alphabet, pairs, fork(keys.examples, 0))
        return bert_loss(module, params, batch, fork(keys.examples, 1))

    steps = config.total_steps(epoch := shuffle.steps_per_epoch)
    learner = training.dense_adamw(
        config,
        hardware,
        init,
        loss,
        steps=steps,
        example_keys=True,
        gathers_itself=gathers_itself,
        constants={"alphabet": Alphabet.of(corpus.vocabulary.subwords, config.rows)},
    )
    batches = Batches(read, epoch, corpus.summary.ids / epoch)
    return Job(learner, batches, steps, untrained_loss=math.log(config.rows) + 2)


def masked_scorer(trained: Trained[BERTConfig], hardware: Hardware) -> Scorer:
    """Its pairs and masks depend on the text alone, so that scores can be compared."""
    check_has_head(trained)
    config, vocabulary = trained.config, trained.vocabulary
    if config.segments < 2 or {"pooler", "next_sentence"} - trained.params.keys():
        config = dataclasses.replace(config, next_sentence=False)
    module, context = BERT.from_config(config), config.shape().context
    alphabet, rows = (
        Alphabet.of(vocabulary.subwords, module.vocab_size),
        scored_rows(context, hardware),
    )

    def measure(params: Params, pairs: Pairs) -> Sums:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), pairs.cells)
        sums = bert_loss(
            module, params, batch := mask_batch(config, alphabet, pairs, fork(keys, 0))
        )
        if not vocabulary.counts.any():  # A published model does not record them.
            return sums
        surprise = -jnp.asarray(log_shares(vocabulary.counts, module.vocab_size))[batch.targets]
        return sums | {"unigram_baseline": summed(surprise, batch.loss_mask)}

    def batches(corpus: Corpus) -> Iterator[Pairs]:
        cells = Cells(corpus, Documents.of(corpus), length=context, paired=config.next_sentence)
        rng = np.random.default_rng(0)
        for indices in in_order(len(cells), rows):
            yield cells.pairs(indices, rng.random((rows, DRAWS)))

    return Scorer(measure, batches)


SPEC = ModelSpec(
    config=BERTConfig,
    job=job,
    table=lambda params: params["tokens"],
    module=BERT.from_config,
    resolve=resolve,
    useful_cores=useful_cores,
    encode=encode,
    warm_start=lambda config, parent, vocabulary: parent.params,
    prepare=lambda config, corpus, place: dataclasses.replace(corpus, index=Documents.of(corpus)),
    masked_scorer=masked_scorer,
    fill_masks=fill_masks,
    embedder=TransformerEmbedder,
    attention=attention_in,
    backbone=backbone,
    embed_backbone=functools.partial(transformer_text_backbone, BERT.from_config),
    translation=TRANSLATION,
)
