"""The corpus as one stream of tokens, with the end of text after each document."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from jaxemb.models.gpt.config import GPTConfig
from jaxemb.text.corpus import Corpus
from jaxemb.text.passages import DOCUMENT_END, Passage
from jaxemb.text.running import chunk_batches
from jaxemb.text.subwords import Subwords
from jaxemb.training.shuffling import NOTHING


class Windows(NamedTuple):
    """Each token after the first is a target. Padding is told by `scored`, never by its id."""

    tokens: Int[Array | np.ndarray, "*B T+1"]
    scored: Bool[Array | np.ndarray, "*B T"]


def encode(
    config: GPTConfig, passages: Iterable[Passage], subwords: Subwords
) -> Iterator[Int[np.ndarray, " N"]]:
    end, in_document = subwords.id("eos_token"), False

    def closing() -> list[int]:
        return [end] if in_document and end is not None else []

    for texts in chunk_batches(passages, blank_lines_end=config.documents == "blank-lines"):
        stream: list[int] = []
        for text, ids in zip(texts, subwords.ids(texts), strict=True):
            if text == DOCUMENT_END:
                stream += closing()
                in_document = False
            elif ids and (in_document or not text.isspace()):
                stream += ids
                in_document = ids[-1] != end
        yield np.array(stream, np.int32)
    yield np.array(closing(), np.int32)


def count_windows(config: GPTConfig, corpus: Corpus) -> int:
    return math.ceil(corpus.summary.ids / (config.context or 1))


def training_windows(
    corpus: Corpus, indices: Int[np.ndarray, "*B"], *, context: int, shift: int
) -> Windows:
    """The corpus is a ring, so that windows can start `shift` tokens on and still be full."""
    positions = (shift + indices[..., None] * context + np.arange(context + 1)) % corpus.summary.ids
    scored = np.repeat((indices != NOTHING)[..., None], context, axis=-1)
    return Windows(corpus.take(positions), scored)


def scored_tokens(corpus: Corpus) -> int:
    """All but the first, which nothing predicts, and the end of text that closes the corpus."""
    last = corpus.take(np.array([corpus.summary.ids - 1]))[0]
    return corpus.summary.ids - 1 - int(last == corpus.vocabulary.subwords.id("eos_token"))


def scoring_windows(corpus: Corpus, *, context: int, stride: int, rows: int) -> Iterator[Windows]:
    """Windows start `stride` apart, and each scores the tokens that the one before did not reach.

    Below a stride of `context`, these are the windows of transformers' guide to perplexity.
    """
    stop, reach = scored_tokens(corpus) + 1, max(context, stride + 1)
    windows = 1 + math.ceil(max(0, stop - reach) / stride)
    for first in range(0, windows, rows):
        starts = (first + np.arange(rows))[:, None] * stride
        positions = starts + np.arange(context + 1)
        targets, reached = positions[:, 1:], np.where(starts > 0, starts - stride + reach, 0)
        scored = (reached <= targets) & (targets < np.minimum(starts + reach, stop))
        yield Windows(corpus.take(positions), scored)
