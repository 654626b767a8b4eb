"""Descent on whole gradients with optax, for models that are more than tables of vectors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Key, PRNGKeyArray

from jaxemb.contracts import Hardware, Learner, Params, State, Steps, Sums, loss_terms
from jaxemb.parallel import AXIS
from jaxemb.training.config import DescentConfig

_CPU_FLOPS_PER_CALL, _ACCELERATOR_FLOPS_PER_CALL = 2e11, 2e14  # A few seconds of each.
_TOKENS_PER_CALL = 1 << 20  # For each device.


class Keys(NamedTuple):
    """A step's randomness. None of it depends on how the batch is split."""

    shared: PRNGKeyArray
    examples: Key[Array, " B"]


# (params, constants, batch, keys) to measures, among them the terms of the loss.
Loss = Callable[[Params, Any, Any, Keys], Sums]


def tokens_per_call(products: int, hardware: Hardware) -> int:
    """For a model that multiplies each token by so many weights."""
    flops = _CPU_FLOPS_PER_CALL if hardware.platform == "cpu" else _ACCELERATOR_FLOPS_PER_CALL
    return int(hardware.devices * min(flops / (6 * products), _TOKENS_PER_CALL))


def schedule(config: DescentConfig, steps: int) -> optax.Schedule:
    """The rate by step. It rises in a line, and is above 0 on the first step and the last."""
    peak, rising = config.learning_rate, int(config.warmup * steps)
    after = {
        "linear": optax.linear_schedule(peak, 0, steps - rising),
        "cosine": optax.cosine_decay_schedule(peak, steps - rising),
        "constant": optax.constant_schedule(peak),
    }
    rise = optax.linear_schedule(peak / (rising + 1), peak, rising)
    return optax.join_schedules([rise, after[config.schedule]], [rising])


def adamw(config: DescentConfig, steps: int) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        optax.adamw(
            schedule(config, steps),
            b2=config.beta2,
            weight_decay=config.weight_decay,
            mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
        ),
    )


def dense(
    init: Callable[[PRNGKeyArray], Params],
    loss: Loss,
    optimizer: optax.GradientTransformation,
    *,
    seed: int,
    accumulate: int | None = 1,
    constants: Any = (),
) -> Learner:
    """A learner that takes one step for each batch, however it is split.

    A device works through its share in `accumulate` equal parts, or if that is None, an entry of
    the first axis at a time. Each term of a part's loss is divided by its count over all parts on
    all devices, so uneven parts weigh what they should.
    """

    def start(key: PRNGKeyArray) -> State:
        params = init(key)
        return State(params, optimizer.init(params))

    def advance(state: State, constants: Any, batches: Any, steps: Steps) -> tuple[State, Sums]:
        @jax.jit  # So that it is traced once, for its shapes and for the loop.
        def gradient(index: Array, params: Params) -> tuple[Params, Sums]:
            batch = jax.tree.map(lambda batches: batches[index], batches)
            keys = _keys(seed, steps.first + index, len(jax.tree.leaves(batch)[0]))
            # Only the counts are used, so the compiler drops the rest of this pass.
            whole = loss(params, constants, batch, keys)
            counts = jax.lax.psum({term: whole[term][1] for term in loss_terms(whole)}, AXIS)

            def share(params: Params, part: tuple[Any, Array]) -> tuple[Any, Sums]:
                sums = loss(params, constants, part[0], keys._replace(examples=part[1]))
                # A term without targets adds 0, not NaN.
                return sum(sums[term][0] / jnp.maximum(n, 1) for term, n in counts.items()), sums

            of_part = functools.partial(jax.grad(share, has_aux=True), params)
            found = _sum_of_parts(of_part, (batch, keys.examples), accumulate or len(keys.examples))
            # On one device the sum would still copy every gradient.
            return jax.lax.psum(found, AXIS) if jax.lax.axis_size(AXIS) > 1 else found

        def step(index: Array, carry: tuple[State, Sums]) -> tuple[State, Sums]:
            (params, opt_state), before = carry
            gradients, sums = gradient(index, params)
            updates, opt_state = optimizer.update(gradients, opt_state, params)
            return State(optax.apply_updates(params, updates), opt_state), _add(before, sums)

        _, sums = _zeros_from(gradient, jnp.int32(0), state.params)
        return jax.lax.fori_loop(jnp.int32(0), steps.number, step, (state, sums))

    return Learner(start, advance, constants)


def _keys(seed: int, step: Array, examples: int) -> Keys:
    shared, each = jax.random.split(jax.random.fold_in(jax.random.key(np.uint32(seed)), step + 1))
    places = jax.lax.axis_index(AXIS) * examples + jnp.arange(examples)
    return Keys(shared, jax.vmap(jax.random.fold_in, (None, 0))(each, places))


def _sum_of_parts(function: Callable[[Any], Any], batch: Any, parts: int) -> Any:
    if parts == 1:  # The loop would cost a second copy of the gradients.
        return function(batch)
    split = jax.tree.map(lambda leaf: leaf.reshape(parts, -1, *leaf.shape[1:]), batch)
    zeros = _zeros_from(function, jax.tree.map(lambda leaf: leaf[0], split))
    return jax.lax.scan(lambda total, part: (_add(total, function(part)), None), zeros, split)[0]


def _zeros_from(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))


def _add(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)
