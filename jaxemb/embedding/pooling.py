"""Layer choice and pooling, written once over the word states that any model can give."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxemb.errors import JaxembError, check_choice

Text = str | Sequence[str]  # Raw text, or words that are taken as they are.
Layer = int | Literal["all"]


class WordStates(NamedTuple):
    """The words of several texts, end to end. A word that is not `known` has zero states."""

    words: list[str]
    lengths: Int[np.ndarray, " texts"]
    states: Float[np.ndarray, "N L D"]
    known: Bool[np.ndarray, " N"]


Embedder = Callable[[Sequence[Text]], WordStates]


def pool_states(found: WordStates, pool: str, layer: Layer) -> Float[np.ndarray, "..."]:
    """A row for each word, or for each text the mean over its known words (zero if it has none).

    A row is [D], or [L, D] for all layers.
    """
    check_choice("pooling", pool, ("word", "mean", "cls"))
    if pool == "cls":
        raise JaxembError("--pool cls needs a BERT model, which has that token. Use mean or word.")
    states = _choose_layer(found.states, layer)
    if pool == "word":
        return states
    means = np.zeros((len(found.lengths), *states.shape[1:]), np.float32)
    stops = found.lengths.cumsum()
    for text, (start, stop) in enumerate(zip(stops - found.lengths, stops, strict=True)):
        if known := found.known[start:stop].sum():
            means[text] = states[start:stop].sum(axis=0, dtype=np.float64) / known
    return means


def _choose_layer(states: Float[np.ndarray, "N L D"], layer: Layer) -> Float[np.ndarray, "..."]:
    layers = states.shape[1]
    if layer == "all":
        return states
    if not isinstance(layer, int | np.integer) or not -layers <= layer < layers:
        raise JaxembError(
            f"There is no --layer {layer}: the model has {layers}, numbered from 0. "
            "Give one of those, -1 for the last, or all."
        )
    return states[:, layer]
