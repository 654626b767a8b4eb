"""Descent on whole gradients with optax, for models that are more than tables of vectors."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Key, PRNGKeyArray

from jaxemb.distributed.parallel import AXIS, Hardware
from jaxemb.errors import JaxembError
from jaxemb.trained import Params, count_parameters
from jaxemb.training.config import DescentConfig
from jaxemb.training.learner import (
    IsReal,
    Learner,
    State,
    Steps,
    Sums,
    checked_params,
    if_real,
    loss_terms,
    repeat,
)
from jaxemb.training.sharding import Sharding, count_shards

BYTES_FOR_A_WEIGHT = 16  # With its gradient and AdamW's two means.

Loss = Callable[..., tuple[Any, Any] | Sums]


class Keys(NamedTuple):
    """A step's random keys, which do not depend on how the batch is split over devices.

    A loss gets them in place of one key if `dense` has `example_keys=True`.

    Attributes:
        shared: One key for the whole step, such as for drawing negative samples.
        examples: A key for each of this device's examples [B], such as for dropout.

    Example:
        >>> import jax
        >>> keys = jaxemb.training.Keys(jax.random.key(0), jax.random.split(jax.random.key(1), 4))
        >>> jax.vmap(jax.random.normal)(keys.examples).shape
        (4,)
    """

    shared: PRNGKeyArray
    examples: Key[Array, " B"]


def dense(
    init: Callable[[PRNGKeyArray], Params],
    loss: Loss,
    optimizer: optax.GradientTransformation,
    *,
    accumulate: int | None = 1,
    constants: Mapping[str, Any] | None = None,
    example_keys: bool = False,
    sharding: Sharding | None = None,
) -> Learner:
    """Makes a learner that takes one optimiser step for each batch, however the batch is split.

    Args:
        init: From a key to the parameters, as a dict.
        loss: `loss(params, batch, key)` gives the total and the count of one device's examples, so
            a sum and not a mean. The gradient is that of all totals over all counts. To log more,
            it may give a dict of such pairs. The loss is then the one named "loss", or else the sum
            of all that are named like "masked_loss". `key` is new for each step and device, and
            None in validation. Give it to Flax as `rngs={"dropout": key}`, with `deterministic=key
            is None`.
        optimizer: Any of optax's.
        accumulate: The number of equal micro-batches for gradient accumulation. With None, each
            entry of the batch's first axis is one.
        constants: Large read-only arrays, which `loss` gets as keyword arguments.
        example_keys: Whether `loss` gets `Keys` in place of one key.
        sharding: How the state is sharded over the devices (FSDP). `dense_adamw` chooses it.

    Returns:
        A `Learner`, for `fit`.

    Example:
        >>> import functools, optax
        >>> module = jaxemb.GPT(vocab_size=1000, dim=32, layers=1, heads=2)
        >>> loss = functools.partial(jaxemb.gpt_loss, module)
        >>> learner = jaxemb.training.dense(module.initial_params, loss, optax.lion(3e-4))
    """
    if not isinstance(optimizer, optax.GradientTransformation):
        raise JaxembError("optimizer must be one of optax's, such as optax.adamw(3e-3).")
    unshard = sharding.unshard if sharding else lambda params: params

    def start(key: PRNGKeyArray) -> State:
        params = checked_params(init(key))
        return State(params, optimizer.init(params))

    def advance(state: State, constants: Any, batches: Any, steps: Steps) -> tuple[State, Sums]:
        def measure(params: Params, batch: Any, keys: Keys) -> Sums:
            key = keys if example_keys else keys.examples[0]
            return as_sums(loss(unshard(params), batch, key, **constants))

        @jax.jit  # So that it is traced once, for its shapes and for the loop.
        def gradient(index: Array, params: Params) -> tuple[Params, Sums]:
            batch = jax.tree.map(lambda batches: batches[index], batches)
            keys = _keys(steps.key(index), len(jax.tree.leaves(batch)[0]))
            # Only the counts are used, so the compiler drops the rest of this pass.
            whole = measure(params, batch, keys)
            counts = jax.lax.psum({term: whole[term][1] for term in loss_terms(whole)}, AXIS)

            def share(params: Params, micro_batch: tuple[Any, Array]) -> tuple[Any, Sums]:
                sums = measure(params, micro_batch[0], keys._replace(examples=micro_batch[1]))
                # A term without targets adds 0, not NaN.
                means = (sums[term][0] / jnp.where(n > 0, n, 1) for term, n in counts.items())
                return sum(means), sums

            of_one = functools.partial(jax.grad(share, has_aux=True), params)
            found = _accumulated(of_one, (batch, keys.examples), accumulate or len(keys.examples))
            if sharding:
                return sharding.add_up(found[0]), jax.lax.psum(found[1], AXIS)
            # On one device the sum would still copy every gradient.
            return jax.lax.psum(found, AXIS) if jax.lax.axis_size(AXIS) > 1 else found

        def step(index: Array, is_real: IsReal, before: tuple[State, Sums]) -> tuple[State, Sums]:
            (params, opt_state), totals = before
            gradients, sums = gradient(index, params)
            updates, opt_state = optimizer.update(gradients, opt_state, params)
            after = State(optax.apply_updates(params, updates), opt_state), _add(totals, sums)
            return if_real(is_real, after, before)

        _, sums = _zeros_from(gradient, jnp.int32(0), state.params)
        most = len(jax.tree.leaves(batches)[0])
        return repeat(step, (state, sums), times=steps.number, most=most)

    return Learner(
        start, advance, dict(constants or {}), sharding.shards if sharding else 1, unshard
    )


def as_sums(found: Any) -> Sums:
    pairs = found if isinstance(found, dict) else {"loss": found}
    are_pairs = all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs.values())
    if not (are_pairs and loss_terms(pairs)) or not all(
        jnp.isscalar(n) for pair in pairs.values() for n in pair
    ):
        raise JaxembError(
            "loss must return a total and a count, such as `losses.sum(), len(losses)`, or a dict "
            'of such pairs with one named "loss".'
        )
    return {name: jax.tree.map(jnp.float32, pair) for name, pair in pairs.items()}


def _keys(step_key: PRNGKeyArray, examples: int) -> Keys:
    shared, each = jax.random.split(step_key)
    numbers = jax.lax.axis_index(AXIS) * examples + jnp.arange(examples)
    return Keys(shared, jax.vmap(jax.random.fold_in, (None, 0))(each, numbers))


def _accumulated(function: Callable[[Any], Any], batch: Any, micro_batches: int) -> Any:
    if micro_batches == 1:  # The loop would cost a second copy of the gradients.
        return function(batch)
    if (examples := len(jax.tree.leaves(batch)[0])) % micro_batches:
        raise JaxembError(
            f"accumulate={micro_batches} does not divide a device's {examples} examples."
        )
    split = jax.tree.map(lambda leaf: leaf.reshape(micro_batches, -1, *leaf.shape[1:]), batch)
    zeros = _zeros_from(function, jax.tree.map(lambda leaf: leaf[0], split))
    return jax.lax.scan(
        lambda total, micro_batch: (_add(total, function(micro_batch)), None), zeros, split
    )[0]


def _zeros_from(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))


def _add(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


def dense_adamw(
    config: DescentConfig,
    hardware: Hardware,
    init: Callable[[PRNGKeyArray], Params],
    loss: Loss,
    *,
    steps: int,
    gathers_itself: Callable[[str], bool] = lambda name: False,
    scale_updates: Callable[[Params], Params] | None = None,
    **options: Any,
) -> Learner:
    """Makes a `dense` learner with a config's AdamW, schedule, gradient accumulation and FSDP.

    Args:
        config: A `DenseConfig`, with its automatic settings chosen.
        hardware: What a `ModelSpec`'s `job` is given.
        init: As for `dense`.
        loss: As for `dense`.
        steps: The length of the learning rate schedule.
        gathers_itself: Says by its name whether a parameter reaches `loss` as shards, for the
            module to gather when it needs them.
        scale_updates: From the optimiser's updates to those that are applied. It sees whole
            matrices, so with it the state is not sharded.
        **options: Further arguments of `dense`.

    Returns:
        A `Learner`, for a `Job`.

    Example:
        >>> import functools
        >>> from jaxemb.distributed.parallel import Hardware
        >>> config, hardware = jaxemb.training.DenseConfig(learning_rate=1e-3), Hardware("cpu", 1)
        >>> module = jaxemb.GPT(vocab_size=1000, dim=32, layers=1, heads=2)
        >>> init, loss = module.initial_params, functools.partial(jaxemb.gpt_loss, module)
        >>> learner = jaxemb.training.dense_adamw(config, hardware, init, loss, steps=1000)
    """
    sharding = None
    if hardware.devices > 1 and not scale_updates:
        shapes = jax.eval_shape(init, jax.random.key(0))
        wanted = wants_shards(config, hardware, count_parameters(shapes))
        if wanted and (shards := count_shards(shapes, hardware.devices)) > 1:
            sharding = Sharding(shapes, shards, hardware.devices, gathers_itself)
    optimizer = adamw(config, steps, sharding)
    if scale_updates:
        optimizer = optax.chain(optimizer, optax.stateless(lambda new, _: scale_updates(new)))
    options = {"accumulate": config.accumulate} | options
    return dense(init, loss, optimizer, sharding=sharding, **options)


def schedule(config: DescentConfig, steps: int) -> optax.Schedule:
    """The learning rate by step, with a linear warmup. It is above 0 on every step."""
    peak, rising = config.learning_rate, int(config.warmup * steps)
    after = {
        "linear": optax.linear_schedule(peak, 0, steps - rising),
        "cosine": optax.cosine_decay_schedule(peak, steps - rising),
        "constant": optax.constant_schedule(peak),
    }
    rise = optax.linear_schedule(peak / (rising + 1), peak, rising)
    return optax.join_schedules([rise, after[config.schedule]], [rising])


def adamw(
    config: DescentConfig, steps: int, sharding: Sharding | None = None
) -> optax.GradientTransformation:
    clip = sharding.clip_by_global_norm if sharding else optax.clip_by_global_norm
    return optax.chain(
        clip(config.clip_norm) if config.clip_norm else optax.identity(),
        optax.adamw(
            schedule(config, steps),
            b2=config.beta2,
            weight_decay=config.weight_decay,
            mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
        ),
    )


def wants_shards(config: DescentConfig, hardware: Hardware, weights: int) -> bool:
    if hardware.devices == 1 or config.split_state is not None:
        return hardware.devices > 1 and bool(config.split_state)
    return hardware.platform != "cpu" and BYTES_FOR_A_WEIGHT * weights > hardware.memory / 2
