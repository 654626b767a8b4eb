"""Joins BERT's parts into a job for the shared loop, and a scorer."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from jaxemb.contracts import Family, Hardware, Job, Params, Scorer, Sums, Trained, Workplace
from jaxemb.embedding.contextual import TransformerEmbedder
from jaxemb.errors import JaxembError
from jaxemb.models.bert import edges, tasks
from jaxemb.models.bert.config import BERTConfig
from jaxemb.models.bert.data import DRAWS, Cells, Documents, Pairs, check_pairs
from jaxemb.models.bert.filling import check_has_head, fill_masks
from jaxemb.models.bert.hf import TRANSLATION
from jaxemb.models.bert.model import BERT
from jaxemb.models.bert.objective import Alphabet, mask_batch, pretraining_sums
from jaxemb.nn.losses import summed
from jaxemb.pretraining import defaults
from jaxemb.pretraining.job import build, scored_rows, transformer_job
from jaxemb.text.corpus import Corpus
from jaxemb.text.vocabulary import log_shares
from jaxemb.training.dense import Keys
from jaxemb.training.shuffling import in_order

_RECIPE = defaults.Recipe(
    tokens_to_see=20_000_000, most_epochs=40, rate=1.5e-4, highest_rate=2e-3, rate_with_init=3e-5
)

network = functools.partial(build, BERT)


def prepare(config: BERTConfig, corpus: Corpus, place: Workplace) -> Corpus:
    return dataclasses.replace(corpus, index=Documents.of(corpus))


def resolve(config: BERTConfig, corpus: Corpus, hardware: Hardware) -> BERTConfig:
    def count_cells(config: BERTConfig, corpus: Corpus) -> int:
        cells = Cells(config, corpus, corpus.index)
        if config.next_sentence:
            check_pairs(cells, corpus.index)
        return len(cells)

    if config.next_sentence and config.segments < 2:
        raise JaxembError("The model has one segment, and so no pairs. Pass --no-next-sentence.")
    return defaults.resolve(config, corpus, hardware, _RECIPE, count_cells)


def job(config: BERTConfig, corpus: Corpus, hardware: Hardware) -> Job:
    module, cells = network(config), Cells(config, corpus, corpus.index)

    def init(key: PRNGKeyArray) -> Params:
        params = module.initial_params(key)
        # Starting as the unigram model keeps frequency out of the vectors.
        bias = log_shares(corpus.vocabulary.counts, module.vocab_size)
        return params | {"masked_head": params["masked_head"] | {"bias": jnp.asarray(bias)}}

    def loss(params: Params, alphabet: Alphabet, batch: Pairs, keys: Keys) -> Sums:
        return pretraining_sums(module, config, params, alphabet, batch, keys.examples, train=True)

    def batches_of(indices: Int[np.ndarray, "S B"], epoch: int, steps: range) -> Pairs:
        # Row by row, so that padding changes no other row.
        shape = (indices.shape[1] * hardware.hosts, DRAWS)
        draws = [np.random.default_rng([config.seed, 2, step]).random(shape) for step in steps]
        return cells.pairs(indices, hardware.own(np.stack(draws)))

    return transformer_job(
        config,
        corpus,
        hardware,
        init=init,
        loss=loss,
        examples=len(cells),
        batches_of=batches_of,
        constants=Alphabet.of(corpus.vocabulary.subwords, module.vocab_size),
    )


def masked_scorer(trained: Trained[BERTConfig], hardware: Hardware) -> Scorer:
    """Its pairs and masks depend on the text alone, so that scores can be compared."""
    check_has_head(trained)
    config, vocabulary = trained.config, trained.vocabulary
    if config.segments < 2 or {"pooler", "next_sentence"} - trained.params.keys():
        config = dataclasses.replace(config, next_sentence=False)
    module, rows = network(config), scored_rows(config.context or 1, hardware)
    alphabet = Alphabet.of(vocabulary.subwords, module.vocab_size)

    def measure(params: Params, batch: Pairs) -> Sums:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), batch.cells)
        sums = pretraining_sums(module, config, params, alphabet, batch, keys, train=False)
        if not vocabulary.counts.any():  # A published model does not record them.
            return sums
        masked = mask_batch(config, alphabet, batch, keys)
        surprise = -jnp.asarray(log_shares(vocabulary.counts, module.vocab_size))[masked.targets]
        return sums | {"unigram_baseline": summed(surprise, masked.used)}

    def batches(corpus: Corpus) -> Iterator[Pairs]:
        cells, rng = Cells(config, corpus, Documents.of(corpus)), np.random.default_rng(0)
        for indices in in_order(len(cells), rows):
            yield cells.pairs(indices, rng.random((rows, DRAWS)))

    return Scorer(measure, batches)


FAMILY = Family(
    useful_cores=defaults.useful_cores,
    resolve=resolve,
    job=job,
    table=lambda params: params["tokens"],
    prepare=prepare,
    encode=edges.encode,
    embedder=lambda trained, words: TransformerEmbedder(network(trained.config), trained, words),
    network=lambda config, words: network(config),
    translation=TRANSLATION,
    backbone=tasks.backbone,
    masked_scorer=masked_scorer,
    fill_masks=fill_masks,
)
