"""Parts a task model's parameters into those that train and those that are stored just once."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Int, PRNGKeyArray

from jaxemb.data.batches import NOTHING, Batches
from jaxemb.distributed.parallel import Hardware
from jaxemb.errors import JaxembError
from jaxemb.finetuning.config import FinetuneConfig
from jaxemb.finetuning.model import Prepared, TaskModel
from jaxemb.finetuning.packing import Schedule
from jaxemb.finetuning.sequences import Inputs, Instance, Rows, lay_out
from jaxemb.io.writing import atomic_file
from jaxemb.nn.self_attention import take_tokens
from jaxemb.nn.transformer import gathers_itself
from jaxemb.trained import Params
from jaxemb.training.dense_learner import dense_adamw
from jaxemb.training.dispatch import tokens_per_call
from jaxemb.training.learner import Job, Sums
from jaxemb.vectors.table import Ngrams

TABLE, _TUNED_ROWS, _NGRAMS = "tokens", "tuned_rows", "ngrams"


class Parted(NamedTuple):
    frozen: Params
    tuned: Params
    inputs: Inputs  # Its tokens count the rows that are tuned.


def with_used_rows(params: Params, inputs: Inputs) -> Parted:
    """Of the table of tokens, only rows that the file uses get a gradient, so only those train.

    AdamW would otherwise spend most of a small model's step on the rest.
    """
    table = np.asarray(params[TABLE])
    is_used = np.zeros(len(table), bool)
    is_used[inputs.tokens] = True
    rows, tokens = np.flatnonzero(is_used), (is_used.cumsum(dtype=np.int32) - 1)[inputs.tokens]
    frozen = {TABLE: table, _TUNED_ROWS: rows}
    return Parted(frozen, params | {TABLE: table[rows]}, inputs._replace(tokens=tokens))


def joined(frozen: Params, tuned: Params) -> Params:
    params = frozen | tuned
    if _TUNED_ROWS in frozen:
        params[TABLE] = frozen[TABLE].copy()
        params[TABLE][params.pop(_TUNED_ROWS)] = tuned[TABLE]
    return params


def write_frozen(frozen: Params, ngrams: Ngrams | None, path: Path) -> None:
    frozen = frozen | ({_NGRAMS: vars(ngrams)} if ngrams else {})
    flat = flatten_dict(jax.tree.map(np.ascontiguousarray, frozen), sep="/")
    flat = {name: array for name, array in flat.items() if array is not None}
    with atomic_file(path, overwrite=True) as file:
        file.write(safetensors.numpy.save(flat))


def read_frozen(path: Path) -> tuple[Params, Ngrams | None]:
    try:
        frozen = unflatten_dict(safetensors.numpy.load_file(path), sep="/")
    except (safetensors.SafetensorError, OSError) as error:
        raise JaxembError(f"{path} is missing or damaged ({error}). Restore it.") from None
    if not (stored := frozen.pop(_NGRAMS, None)):
        return frozen, None
    return frozen, Ngrams(**stored | {end: stored[end].item() for end in ("shortest", "longest")})


_BYTES_IN_A_CALL = 1 << 25


class Batch(NamedTuple):
    """Its first axis is the parts, each of which a device takes at once."""

    rows: Rows
    targets: Any


def task_job(
    model: TaskModel, config: FinetuneConfig, training: Prepared, start: Params, hardware: Hardware
) -> Job:
    """`start` has the pre-trained parameters that are to train."""
    network, inputs = model.network(config.dropout or 0.0), training.inputs
    is_probed = model.task.linear_probe
    size, each = config.batch_size or 1, inputs.lengths.shape[1]
    steps = config.total_steps(math.ceil(len(inputs.lengths) / size))
    options: Any = {"batch_size": size, "accumulate": config.accumulate, "seed": config.seed}
    if model.backbone.positions and inputs.vectors is None:
        options["transformer_dim"] = network.encoder.width
    schedule = Schedule(inputs.lengths, hardware, steps=steps, **options)

    def init(key: PRNGKeyArray) -> Params:
        return network.init(key) | jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), start)

    def loss(params: Params, batch: Batch, key: PRNGKeyArray) -> Sums:
        # There are several parts only in the pass that counts the targets.
        rows, targets = jax.tree.map(lambda parts: parts.reshape(-1, *parts.shape[2:]), batch)
        first, second = jax.random.split(key)
        states = network.states(params, rows, first)
        logits, lengths = network.head(params, states, rows, second), rows.lengths.reshape(-1, each)
        if network.per_token:
            logits = take_tokens(logits, rows.starts[:, None] + jnp.arange(rows.longest)[None])
        else:
            logits = logits.reshape(*lengths.shape, -1)
        of_task = model.kind.loss(model.task, logits, lengths, targets)
        if not (config.lm_weight and model.backbone.language_loss):
            return {"loss": of_task}
        total, count = model.backbone.language_loss(params, states, rows)
        return {"task_loss": of_task, "lm_loss": (config.lm_weight * total, count)}

    def batches(steps: range) -> Batch:
        tier, chosen = schedule.instances(steps)
        chosen = hardware.own(chosen)
        sequences = chosen[..., None] * each + np.arange(each)
        sequences = np.where(chosen[..., None] == NOTHING, NOTHING, sequences)
        starts, shelves = jax.tree.map(
            lambda array: hardware.own(np.broadcast_to(array, (len(steps), *array.shape))),
            (tier.seating.starts, tier.seating.shelves),
        )
        seats = (array.reshape(*chosen.shape[:2], -1) for array in (sequences, starts))
        rows = lay_out(inputs, next(seats), next(seats), tier.seating.shape).rows
        rows = rows._replace(shelves=shelves)
        return Batch(rows, _targets(training.instances, chosen, rows.longest))

    tokens = max(len(tier.strata) * math.prod(tier.seating.shape) for tier in schedule.tiers)
    # Without a language model's loss, the table of tokens is only looked up.
    multiplied = [part for name, part in start.items() if config.lm_weight or name != TABLE]
    added = 8 * network.encoder.width**2  # About what the small encoder has.
    weights = sum(leaf.size for leaf in jax.tree.leaves(multiplied)) + added
    token_bytes = 16 if inputs.vectors is None else inputs.vectors[0].nbytes
    most = min(tokens_per_call(weights, hardware), _BYTES_IN_A_CALL // token_bytes)
    return Job(
        learner=dense_adamw(
            config,
            hardware,
            init,
            loss,
            steps=steps,
            gathers_itself=gathers_itself,
            accumulate=None,
        ),
        batches=Batches(
            batches,
            schedule.steps_per_epoch,
            training.tokens / schedule.steps_per_epoch,
            # The first step is taken alone, so that the linear probe is scored too.
            steps_alike=lambda step: 1 if is_probed and not step else schedule.steps_alike(step),
        ),
        steps=steps,
        steps_per_call=most // tokens,
    )


def _targets(
    instances: Sequence[Instance], chosen: Int[np.ndarray, "*B"], width: int
) -> np.ndarray:
    """An empty seat has a valid target, which does not count. Tags are padded with NOTHING."""
    first = np.asarray(instances[0].target)
    are_tags = instances[0].words is not None
    shape = (chosen.size, *((width,) if are_tags else first.shape))
    targets = np.full(shape, NOTHING * are_tags, jax.dtypes.canonicalize_dtype(first.dtype))
    for seat, number in enumerate(chosen.ravel().tolist()):
        if number != NOTHING:
            target = instances[number].target
            targets[(seat, slice(len(target))) if are_tags else seat] = target
    return targets.reshape(*chosen.shape, *shape[1:])
