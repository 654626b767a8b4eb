"""A word's vector from its UTF-8 bytes: a CNN and highway layers (Kim et al. 2016)."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxemb.models.elmo.config import Filters
from jaxemb.nn.convolution import strongest

_FIRST = nn.initializers.lecun_uniform()
_GATE_BIAS = -2.0  # A highway starts by letting most of its input pass.
SENTENCE_START, SENTENCE_END, WORD_START, WORD_END, FILLER = range(256, 261)
CHARACTERS = 261
# The two words of one character that stand before and after a sentence.
ENDS = {"<S>": SENTENCE_START, "</S>": SENTENCE_END}


class CharacterEncoder(nn.Module):
    """x = activation(max over positions of each filter), then for each highway layer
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
        characters = jnp.take(table, spellings, axis=0).astype(self.dtype)
        widths, numbers = np.array(self.filters).T
        kernels, biases = zip(
            *(
                Filter(width, number, name=f"filter_{index}")(self.char_dim, widths.max())
                for index, (width, number) in enumerate(self.filters)
            ),
            strict=True,
        )
        # Windows of filler alone are all alike, so the first of them is the last that counts.
        positions = jnp.max((spellings != FILLER).any(axis=0) * jnp.arange(spellings.shape[1])) + 2
        kernel = jnp.concatenate(kernels, axis=-1).astype(self.dtype)
        pooled = strongest(characters, kernel, widths.repeat(numbers), positions)
        words = getattr(jax.nn, self.activation)(pooled + jnp.concatenate(biases)[None])
        for index in range(self.highways):
            size, shut = words.shape[-1], nn.initializers.constant(_GATE_BIAS)
            gate = jax.nn.sigmoid(dense(size, bias_init=shut, name=f"gate_{index}")(words))
            changed = jax.nn.relu(dense(size, name=f"transform_{index}")(words))
            words = gate * changed + (1 - gate) * words
        return dense(self.width, name="projection")(words).astype(jnp.float32)


class Filter(nn.Module):
    """The weights of the filters of one width, with zeros up to the `widest`."""

    width: int
    number: int

    @nn.compact
    def __call__(
        self, char_dim: int, widest: int
    ) -> tuple[Float[Array, "W E F"], Float[ArrayLike, " F"]]:
        kernel = self.param("kernel", _FIRST, (self.width, char_dim, self.number), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.number,), jnp.float32)
        return jnp.pad(kernel, ((0, widest - self.width), (0, 0), (0, 0))), bias


def spell(words: Sequence[str], length: int) -> Int[np.ndarray, "N length"]:
    """Each word between its two marks, cut or filled to `length`."""
    room = length - 2
    encoded = [b"?" if word in ENDS else word.encode()[:room] for word in words]
    sizes = np.fromiter(map(len, encoded), np.int32, len(encoded))
    ids = np.full((len(encoded), length), FILLER, np.int16)
    ids[:, 1:-1][np.arange(room) < sizes[:, None]] = np.frombuffer(b"".join(encoded), np.uint8)
    ids[:, 0], ids[np.arange(len(encoded)), sizes + 1] = WORD_START, WORD_END
    ids[:, 1] = [ENDS.get(w, first) for w, first in zip(words, ids[:, 1].tolist(), strict=True)]
    return ids


def columns_needed(ids: Int[np.ndarray, "N length"], widest: int) -> int:
    """Windows of filler alone are all alike, so the CNN's maximum needs only one of them."""
    return min(ids.shape[1], int((ids != FILLER).any(axis=0).sum()) + widest)
