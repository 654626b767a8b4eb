"""A word's vector from its spelling: a CNN and highway layers (Kim et al. 2016)."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxemb.models.elmo.characters import CHARACTERS
from jaxemb.models.elmo.config import Filters

_FIRST = nn.initializers.lecun_uniform()
_GATE_BIAS = -2.0  # A highway starts by letting most of its input pass.


class CharacterEncoder(nn.Module):
    """x = activation(max over places of each filter), then for each highway layer
    g = sigmoid(x G + c) and x = g relu(x W + b) + (1 - g) x, and last a linear map to `width`.
    """

    width: int
    char_dim: int
    filters: Filters
    activation: str
    highways: int
    dtype: Any

    @nn.compact
    def __call__(self, spellings: Int[Array, "N C"]) -> Float[Array, "N D"]:
        dense = functools.partial(nn.Dense, kernel_init=_FIRST, dtype=self.dtype)
        shape = (CHARACTERS, self.char_dim)
        table = self.param("characters", nn.initializers.normal(3**-0.5), shape, jnp.float32)
        # Places come first, so that their maximum is one of whole rows.
        characters = jnp.take(table, spellings.T, axis=0).astype(self.dtype)
        pooled = [
            Filter(width, number, name=f"filter_{index}")(characters)
            for index, (width, number) in enumerate(self.filters)
        ]
        words = getattr(jax.nn, self.activation)(jnp.concatenate(pooled, axis=-1))
        for index in range(self.highways):
            size, shut = words.shape[-1], nn.initializers.constant(_GATE_BIAS)
            gate = jax.nn.sigmoid(dense(size, bias_init=shut, name=f"gate_{index}")(words))
            changed = jax.nn.relu(dense(size, name=f"transform_{index}")(words))
            words = gate * changed + (1 - gate) * words
        return dense(self.width, name="projection")(words).astype(jnp.float32)


class Filter(nn.Module):
    """Filters of one width, each at the place where it responds most."""

    width: int
    number: int

    @nn.compact
    def __call__(self, characters: Float[Array, "C N E"]) -> Float[Array, "N F"]:
        shape = (self.width, characters.shape[-1], self.number)
        kernel = self.param("kernel", _FIRST, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.number,), jnp.float32)
        places = len(characters) - self.width + 1
        windows = jnp.concatenate([characters[n : n + places] for n in range(self.width)], axis=-1)
        flat = kernel.reshape(-1, self.number).astype(characters.dtype)
        return _strongest(windows, flat) + bias[None]


@jax.custom_vjp
def _strongest(windows: Float[Array, "P N K"], kernel: Float[Array, "K F"]) -> Float[Array, "N F"]:
    """max over places of windows @ kernel. Its gradient keeps the place, and not every response."""
    return _max_of_rows(windows @ kernel)


def _forward(windows: Array, kernel: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    responses = windows @ kernel
    best = _max_of_rows(responses)
    place = _max_of_rows(jnp.where(responses == best[None], _places(windows), 0))
    return best, (windows, kernel, place)


def _backward(saved: tuple[Array, Array, Array], wanted: Array) -> tuple[Array, Array]:
    windows, kernel, place = saved
    d_responses = jnp.where(_places(windows) == place[None], wanted[None], 0)
    return d_responses @ kernel.T, jnp.einsum("pnk,pnf->kf", windows, d_responses)


def _max_of_rows(rows: Array) -> Array:
    """By halves, which a CPU does several times as fast as `max` over the first axis."""
    while len(rows) > 1:
        half = (len(rows) + 1) // 2
        rows = jnp.maximum(rows[:half], rows[-half:])
    return rows[0]


def _places(windows: Array) -> Array:
    return jnp.arange(len(windows), dtype=jnp.float32)[:, None, None]


_strongest.defvjp(_forward, _backward)
