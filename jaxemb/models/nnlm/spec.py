"""Joins the NNLM's parts: how it is trained and scored, and what else it can do."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxemb import data, training
from jaxemb.config import check_batch_size, with_default_epochs
from jaxemb.data.batches import NOTHING, Windows, in_order
from jaxemb.data.corpus import Corpus
from jaxemb.distributed.parallel import Hardware
from jaxemb.errors import JaxembError
from jaxemb.models.nnlm.config import NNLMConfig, ResolvedNNLM
from jaxemb.models.nnlm.model import NNLM
from jaxemb.models.nnlm.objective import nnlm_loss, within_lines
from jaxemb.models.spec import ModelSpec
from jaxemb.nn.losses import Sampler
from jaxemb.tokenizers.vocabulary import Vocabulary, log_shares, unigram_loss
from jaxemb.trained import Params, Parent, Trained
from jaxemb.training.dense_learner import Keys
from jaxemb.training.learner import Job, Learner, Sums
from jaxemb.training.rules import learning_rate_scales
from jaxemb.training.validation import Scorer

_TOKENS_TO_SEE = 30_000_000
_CPU_BATCH = 1024
_ACCELERATOR_BATCH = 2048  # For each device.
_WORDS_FOR_AN_EXAMPLE = 20  # A step updates every row, so a large vocabulary needs large steps.
_MIN_STEPS = 500
# For each device: up to a second or two.
_CPU_EXAMPLES_PER_CALL, _ACCELERATOR_EXAMPLES_PER_CALL = 1 << 15, 1 << 20
_LOGITS_AT_ONCE = 1 << 22  # For each device, in scoring.


def resolve(config: NNLMConfig, corpus: Corpus, hardware: Hardware) -> ResolvedNNLM:
    _check_learnable(config, corpus)
    check_batch_size(config, tokens := corpus.summary.ids)
    config = with_default_epochs(config, _TOKENS_TO_SEE / tokens, least=2, most=10)
    size = _CPU_BATCH if hardware.platform == "cpu" else _ACCELERATOR_BATCH * hardware.devices
    size = max(size, len(corpus.vocabulary) // _WORDS_FOR_AN_EXAMPLE // 256 * 256)
    # A small corpus still needs many steps.
    size = min(size, tokens * config.epochs // _MIN_STEPS if config.epochs else tokens)
    return ResolvedNNLM.of(config, batch_size=max(8, size // 8 * 8), dtype=hardware.compute_type)


def _check_learnable(config: NNLMConfig, corpus: Corpus) -> None:
    if corpus.summary.tokens <= config.window:
        raise JaxembError(
            f"The corpus is shorter than the context: it has {corpus.summary.tokens:,} tokens, "
            f"and --window {config.window} needs at least {config.window + 1}. "
            "Add text, or lower --window."
        )
    corpus.vocabulary.check_more_than_markers()


def job(config: ResolvedNNLM, corpus: Corpus, hardware: Hardware) -> Job:
    batches = data.padded_windows(
        corpus,
        hardware,
        length=config.window + 1,
        offset=-config.window,
        batch_size=config.batch_size,
        seed=config.seed,
        accumulate=config.accumulate,
    ).map(functools.partial(within_lines, corpus))
    steps = config.total_steps(batches.steps_per_epoch)
    each = _CPU_EXAMPLES_PER_CALL if hardware.platform == "cpu" else _ACCELERATOR_EXAMPLES_PER_CALL
    return Job(
        learner(config, corpus.vocabulary, hardware, steps=steps),
        batches,
        steps,
        steps_per_call=each * hardware.devices // config.batch_size,
        untrained_loss=unigram_loss(corpus.vocabulary.counts) + 0.5,  # Random weights add a little.
    )


def learner(
    config: ResolvedNNLM, vocabulary: Vocabulary, hardware: Hardware, *, steps: int
) -> Learner:
    module, counts = NNLM.from_config(config, len(vocabulary)), vocabulary.counts
    epochs = config.epochs or steps * config.batch_size / vocabulary.new_counts.sum()
    scales: Any = learning_rate_scales(config, vocabulary, epochs=epochs)

    def init(key: PRNGKeyArray) -> Params:
        params = module.init(key, jnp.zeros(config.window, jnp.int32))["params"]
        # Starting as the unigram model keeps word frequency out of the vectors.
        return params | {"bias": jnp.asarray(log_shares(counts))}

    def loss(params: Params, batch: Windows, keys: Keys, sampler: Sampler | None) -> Any:
        options: Any = {"loss_mask": batch.real, "sampling": sampler and (sampler, keys.shared)}
        return nnlm_loss(module, params, batch.tokens, keys.examples, **options)

    def hold_back(updates: Params) -> Params:
        return updates | {"words": updates["words"] * scales[:, None]}

    return training.dense_adamw(
        config,
        hardware,
        init,
        loss,
        steps=steps,
        example_keys=True,
        scale_updates=None if scales is None else hold_back,
        constants={"sampler": Sampler.if_smaller(counts, config.negative)},
    )


def warm_start(config: NNLMConfig, parent: Parent, vocabulary: Vocabulary) -> Params:
    return parent.params or {"words": parent.table.vectors}


def scorer(trained: Trained[NNLMConfig], hardware: Hardware) -> Scorer:
    module = NNLM.from_config(trained.config, len(trained.vocabulary))

    def measure(params: Params, batch: Windows) -> Sums:
        return {"loss": nnlm_loss(module, params, batch.tokens, loss_mask=batch.real)}

    def batches(corpus: Corpus) -> Iterator[Windows]:
        each = min(max(_LOGITS_AT_ONCE // len(corpus.vocabulary), 64), 4096)
        for targets in in_order(corpus.summary.ids, each * hardware.devices):
            ids = corpus.on_ring(targets - module.window, module.window + 1)
            yield within_lines(corpus, Windows(ids, targets != NOTHING))

    return Scorer(measure, batches)


@dataclass(frozen=True)
class ContextDecoder:
    """Its cache is the words before the latest. A line's first token, `</s>`, fills it."""

    module: NNLM
    window: int = 2**30  # It forgets by itself.

    def prefill(self, params: Params, tokens: Array, lengths: Array, room: int) -> Array:
        positions = lengths[:, None] + jnp.arange(1 - self.module.window, 0)[None]
        return jnp.take_along_axis(tokens, jnp.maximum(positions, 0), axis=1)

    def step(self, params: Params, cache: Array, tokens: Array, position_ids: Array) -> Any:
        contexts = jnp.column_stack([cache, tokens])
        contexts = jnp.where(position_ids[:, None] == 0, tokens[:, None], contexts)
        return self.module.apply({"params": params}, contexts), contexts[:, 1:]


SPEC = ModelSpec(
    config=NNLMConfig,
    job=job,
    table=lambda params: params["words"],
    module=NNLM.from_config,
    resolve=resolve,
    warm_start=warm_start,
    scorer=scorer,
    decoder=ContextDecoder,
)
