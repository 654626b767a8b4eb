"""BM25 over an inverted index that is written in segments, so that memory stays bounded.

As in Lucene, a passage of length l scores the sum, over the query's terms, of

    ln(1 + (N - df + 0.5) / (df + 0.5)) * tf / (tf + K1 * (1 - B + B * l / mean l)).

Terms are the same for every model. Each is stored as a 64-bit hash, so no vocabulary is read.
"""

import collections
import functools
import hashlib
import math
from collections.abc import Iterable

import numpy as np
import regex
from jaxtyping import Float

from jaxemb.batching import batches_by_size
from jaxemb.retrieval.columns import Columns
from jaxemb.tokenizers.words import PIECE_END, get_tokenizer

K1, B = 1.2, 0.75

_SEGMENT_CHARACTERS, _OF_A_PASSAGE, _POSTINGS_AT_ONCE = 1 << 22, 20, 1 << 20
_NO_TERM, _END = 0, 1  # Keys.
_HAN, WORDLIKE = regex.compile(r"\p{Han}"), regex.compile(r"[\p{L}\p{N}\p{So}]")
_STOP_WORDS = frozenset(
    "a an and are as at be but by for if in into is it no not of on or such that the their then "  # noqa: SIM905
    "there these they this to was will with 's".split()
)


def write_bm25(columns: Columns, passages: Iterable[str]) -> None:
    """A segment has its terms in order, and for each the passages that hold it."""
    lengths, terms, postings, first = [], 0, 0, 0
    spool = Columns()  # Counts become weights once the mean length is known.
    columns.append("segment_bounds", [0], "<i8")
    columns.append("term_bounds", [0], "<i8")
    for batch in batches_by_size(passages, lambda x: _OF_A_PASSAGE + len(x), _SEGMENT_CHARACTERS):
        words = _words(batch)
        keys = np.fromiter(map(_key, words), np.uint64, len(words))
        owners, keys = np.cumsum(keys == _END)[keys > _END], keys[keys > _END]
        distinct, numbers = np.unique(keys, return_inverse=True)
        pairs, counts = np.unique(numbers * len(batch) + owners, return_counts=True)
        columns.append("terms", distinct, "<u8")
        columns.append("term_bounds", postings + np.bincount(pairs // len(batch)).cumsum(), "<i8")
        columns.append("postings", first + pairs % len(batch), "<i4")
        spool.append("counts", counts, "<f4")
        columns.append("segment_bounds", [terms := terms + len(distinct)], "<i8")
        lengths.append(np.bincount(owners, minlength=len(batch)).astype(np.float32))
        postings, first = postings + len(pairs), first + len(batch)

    length = np.concatenate(lengths)
    damping = K1 * (1 - B + B * length / (length.mean(dtype=np.float64) or 1))
    for start in range(0, postings + 1, _POSTINGS_AT_ONCE):
        span = start, start + _POSTINGS_AT_ONCE
        tf, holders = spool.read("counts", "<f4", *span), columns.read("postings", "<i4", *span)
        columns.append("weights", tf / (tf + damping[holders]), "<f4")


class BM25:
    def __init__(self, columns: Columns, passages: int) -> None:
        self._passages, self._segments = passages, columns.read("segment_bounds", "<i8").tolist()
        self._terms, self._bounds = columns.read("terms", "<u8"), columns.read("term_bounds", "<i8")
        self._postings = columns.read("postings", "<i4")
        self._weights = columns.read("weights", "<f4")

    def scores(self, query: str) -> Float[np.ndarray, " P"]:
        """Stop words count only in a query that has no other."""
        words = [word for word in _words([query.replace("\0", " ")]) if _key(word) > _END]
        repeats = collections.Counter(
            map(_key, [w for w in words if w not in _STOP_WORDS] or words)
        )
        scores = np.zeros(self._passages, np.float32)
        for times, spans in zip(repeats.values(), self._spans(list(repeats)), strict=True):
            df = sum(span.stop - span.start for span in spans)
            idf = math.log(1 + (self._passages - df + 0.5) / (df + 0.5))
            for span in spans:
                np.add.at(scores, self._postings[span], times * idf * self._weights[span])
        return scores

    def _spans(self, keys: list[int]) -> list[list[slice]]:
        """Where each term's postings lie."""
        wanted, spans = np.array(keys, np.uint64), [list[slice]() for _ in keys]
        for start, stop in zip(self._segments, self._segments[1:], strict=False):
            rows = start + self._terms[start:stop].searchsorted(wanted)
            for own, key, row in zip(spans, wanted, rows.tolist(), strict=True):
                if row < stop and self._terms[row] == key:
                    own.append(slice(*self._bounds[row : row + 2].tolist()))
        return spans


def _words(texts: list[str]) -> list[str]:
    """With PIECE_END after each text's. Chinese characters count as well as the words that they
    form, since a query is often cut into words otherwise than a document."""
    spelt = (text if text.isascii() else " ".join([text, *_HAN.findall(text)]) for text in texts)
    return get_tokenizer("words").each(spelt)


@functools.lru_cache(1 << 18)
def _key(word: str) -> int:
    """The hash of its stem by Snowball's English rules. Punctuation is no term."""
    if not WORDLIKE.search(word):
        return _END if word == PIECE_END else _NO_TERM
    import Stemmer

    stem = Stemmer.Stemmer("english", 0).stemWord(word)  # Threads may not share one.
    return max(_END + 1, int.from_bytes(hashlib.blake2b(stem.encode(), digest_size=8).digest()))
