"""The corpus as one stream of tokens, with the end of text after each document."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Bool, Int

from jaxemb.data.corpus import Corpus
from jaxemb.data.passages import DOCUMENT_END, Passage, chunk_batches
from jaxemb.models.gpt.config import GPTConfig
from jaxemb.tokenizers.subwords import Subwords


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


def scored_tokens(corpus: Corpus) -> int:
    """All but the first, which nothing predicts, and the end of text that closes the corpus."""
    last = corpus.take(np.array([corpus.summary.ids - 1]))[0]
    return corpus.summary.ids - 1 - int(last == corpus.vocabulary.subwords.id("eos_token"))


def scoring_windows(
    corpus: Corpus, *, context: int, stride: int, rows: int
) -> Iterator[tuple[Int[np.ndarray, "B T1"], Bool[np.ndarray, "B T"]]]:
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
        yield corpus.take(positions), scored
