"""Every token of the corpus, line ends included, with the words before it on its line."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from jaxemb.text.corpus import Corpus
from jaxemb.text.counting import LINE_END
from jaxemb.training.shuffling import NOTHING


class Examples(NamedTuple):
    """Where a line has fewer than N words before a target, `</s>` fills its context."""

    contexts: Int[Array | np.ndarray, "*B N"]
    targets: Int[Array | np.ndarray, "*B"]
    real: Bool[Array | np.ndarray, "*B"]


def examples_at(corpus: Corpus, positions: Int[np.ndarray, "*B"], window: int) -> Examples:
    """The examples whose targets stand at `positions`, of which NOTHING is padding."""
    ids = corpus.take(positions[..., None] + np.arange(-window, 1))
    backwards = ids[..., -2::-1]
    backwards[np.logical_or.accumulate(backwards == LINE_END, axis=-1)] = LINE_END
    words = corpus.as_words(ids)
    return Examples(words[..., :-1], words[..., -1], positions != NOTHING)
