"""The two directions' losses on a batch of windows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray

from jaxemb.models.elmo.data import END, START, ELMoBatch
from jaxemb.models.elmo.model import DIRECTIONS, ELMo
from jaxemb.nn.dropout import row_keys
from jaxemb.nn.losses import Sampler, cross_entropy, summed
from jaxemb.trained import Params
from jaxemb.training.learner import Sums

_LOGITS_AT_ONCE = 1 << 23


def elmo_loss(
    module: ELMo,
    params: Params,
    batch: ELMoBatch,
    key: Any = None,
    *,
    sampling: tuple[Sampler, PRNGKeyArray] | None = None,
) -> Sums:
    """Sums the cross-entropy of each word in both directions (Peters et al. 2018, section 3.1).

    Args:
        module: An `ELMo` with a `vocab_size`.
        params: Its parameters, from `initial_params`.
        batch: An `ELMoBatch`.
        key: A random key, or one for each row, which turns dropout on.
        sampling: A sampler and a key for a sampled softmax. Without them, the softmax is exact.

    Returns:
        A dict of totals and counts, as `jaxemb.training.dense` takes it. It has `forward`,
        `backward`, and their mean as `loss`.

    Example:
        >>> import jax, numpy as np
        >>> module = jaxemb.ELMo(vocab_size=1000, dim=16, cells=8, layers=1, encoder="words")
        >>> ids = np.array([[4, 8, 15, 16]])
        >>> batch = jaxemb.ELMoBatch.of(module, ids, ids)
        >>> params = jax.jit(module.initial_params)(jax.random.key(0))
        >>> loss = jax.jit(jaxemb.elmo_loss, static_argnums=0)
        >>> total, count = loss(module, params, batch)["loss"]
        >>> int(count), round(float(total / count))  # About log 1000.
        (3, 7)
    """
    apply: Any = functools.partial(module.apply, {"params": params})
    features = predicting_features(module, params, batch, row_keys(key, len(batch.slots)))
    targets = jnp.stack([batch.targets[:, 1:], batch.targets[:, :-1]])
    flat = features.reshape(targets.size, -1).astype(module.dtype), targets.ravel()
    if sampling:
        sampler, key = sampling
        losses = sampler.losses(key, *flat, functools.partial(apply, method="softmax_rows"))
    else:
        logits = functools.partial(apply, method="logits")
        losses = _exact_losses(logits, *flat, at_once=max(64, _LOGITS_AT_ONCE // module.vocab_size))
    losses = losses.reshape(targets.shape)
    each = {way: summed(found, batch.scored) for way, found in zip(DIRECTIONS, losses, strict=True)}
    return {"loss": summed(losses.mean(axis=0), batch.scored)} | each


def predicting_features(
    module: ELMo, params: Params, batch: ELMoBatch, keys: Key[Array, " B"] | None
) -> Float[Array, "2 B T D"]:
    """For each pair of neighbours, the forward state at its left and the backward at its right."""
    apply: Any = functools.partial(module.apply, {"params": params})
    groups = [forms.reshape(-1, *forms.shape[2:]) for forms in batch.distinct]
    vectors = jnp.concatenate([apply(forms, method="encode") for forms in groups])
    slots = jnp.stack([batch.slots[:, :-1], batch.slots[:, :0:-1]])
    resets = slots == START
    slots = slots.at[1].set(jnp.where(resets[1], END, slots[1]))
    outputs, _ = apply(jnp.take(vectors, slots, axis=0), resets, None, keys, method="read")
    ahead, back = outputs[-1]
    return jnp.stack([ahead, back[:, ::-1]])


def _exact_losses(
    logits: Any, features: Float[Array, "N D"], targets: Int[Array, " N"], *, at_once: int
) -> Float[Array, " N"]:
    def loss(pair: tuple[Array, Array]) -> Array:
        return cross_entropy(logits(pair[0]), pair[1])

    parts = -(-len(targets) // at_once)
    spare = -len(targets) % parts
    features = jnp.pad(features, ((0, spare), (0, 0))).reshape(parts, -1, features.shape[1])
    found = jax.lax.map(loss, (features, jnp.pad(targets, (0, spare)).reshape(parts, -1)))
    return found.ravel()[: len(targets)]
