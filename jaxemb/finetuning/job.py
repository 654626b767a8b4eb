"""A task's training step: its loss, optimiser and batches."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxemb.data.batches import Batches
from jaxemb.distributed.parallel import Hardware
from jaxemb.finetuning.backbone import TABLE
from jaxemb.finetuning.config import ResolvedFinetune
from jaxemb.finetuning.model import Encoded, TaskModel
from jaxemb.finetuning.packing import BatchSampler, training_batches
from jaxemb.finetuning.sequences import Inputs, PackedRows
from jaxemb.nn.self_attention import take_tokens
from jaxemb.nn.transformer import gathers_itself
from jaxemb.trained import Params, count_parameters
from jaxemb.training.dense_learner import dense_adamw
from jaxemb.training.dispatch import tokens_per_call
from jaxemb.training.learner import Job, Sums

_BYTES_IN_A_CALL = 1 << 25


class Tuning(NamedTuple):
    """All that is needed to fine-tune, before anything in the run has changed."""

    config: ResolvedFinetune
    model: TaskModel
    training: Encoded
    dev: Encoded
    frozen: Params
    initial: Params  # The pre-trained parameters that train.
    inputs: Inputs  # Those of training, whose tokens count the rows of `initial`.


def task_job(tuning: Tuning, hardware: Hardware) -> Job:
    config, model, training, _, _, initial, inputs = tuning
    task, network = model.task, model.network(config.forward_options)
    steps = config.total_steps(math.ceil(len(inputs.lengths) / config.batch_size))
    runs_transformer = model.backbone.positions and inputs.vectors is None
    sampler = BatchSampler(
        inputs.lengths,
        hardware,
        batch_size=config.batch_size,
        steps=steps,
        accumulate=config.accumulate,
        seed=config.seed,
        transformer_dim=network.encoder.width if runs_transformer else None,
    )

    def init(key: PRNGKeyArray) -> Params:
        return network.init(key) | jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), initial)

    def loss(params: Params, batch: tuple[PackedRows, Any], key: PRNGKeyArray) -> Sums:
        # There are several micro-batches only in the pass that counts the targets.
        rows, targets = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), batch)
        first, second = jax.random.split(key)
        states = network.states(params, rows, first)
        logits = network.head(params, states, rows, second)
        lengths = rows.lengths.reshape(-1, inputs.lengths.shape[1])
        if task.per_token:
            logits = take_tokens(logits, rows.starts[:, None] + jnp.arange(rows.longest)[None])
        else:
            logits = logits.reshape(*lengths.shape, -1)
        of_task = model.spec.loss(task, logits, lengths, targets)
        if not (config.lm_weight and model.backbone.language_loss):
            return {"loss": of_task}
        total, count = model.backbone.language_loss(params, states, rows, config.dtype)
        return {"task_loss": of_task, "lm_loss": (config.lm_weight * total, count)}

    def loss_of_all(params: Params, batch: tuple[PackedRows, Any], key: PRNGKeyArray) -> Sums:
        """A gradient cache (Gao et al. 2021): the vectors of all micro-batches meet in the loss,
        and each is then computed again for its gradient, so that only one's activations are held.
        """

        def vectors_of(micro_batch: tuple[PackedRows, PRNGKeyArray]) -> Any:
            return network.head(params, network.states(params, *micro_batch), micro_batch[0])

        rows, targets = batch
        each = rows, jax.random.split(key, len(targets))
        if len(targets) == 1:
            vectors = vectors_of(jax.tree.map(lambda array: array[0], each))
        else:
            vectors = jax.lax.map(jax.checkpoint(vectors_of, prevent_cse=False), each)
        lengths: Any = rows.lengths.reshape(-1, inputs.lengths.shape[1])
        vectors, targets = vectors.reshape(*lengths.shape, -1), jax.lax.collapse(targets, 0, 2)
        return {"loss": model.spec.loss(task, vectors, lengths, targets)}

    chosen, parts = (loss_of_all, 1) if model.spec.compares_examples else (loss, None)
    learner = dense_adamw(
        config, hardware, init, chosen, steps=steps, gathers_itself=gathers_itself, accumulate=parts
    )
    batches = Batches(
        functools.partial(training_batches, sampler, inputs, training.instances, hardware),
        sampler.steps_per_epoch,
        training.tokens / sampler.steps_per_epoch,
        steps_alike=sampler.steps_alike,
    )
    # Without a language model's loss, the table of tokens is only looked up.
    multiplied = [part for name, part in initial.items() if config.lm_weight or name != TABLE]
    weights = count_parameters(multiplied) + 8 * network.encoder.width**2  # And a small encoder's.
    token_bytes = 16 if inputs.vectors is None else inputs.vectors[0].nbytes
    most = min(tokens_per_call(weights, hardware), _BYTES_IN_A_CALL // token_bytes)
    return Job(learner, batches, steps, most // max(one.padded_tokens for one in sampler.groups))
