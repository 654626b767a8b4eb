"""Stores with each token the largest unit of text that begins with it."""

import enum
from collections.abc import Iterable, Iterator

import numpy as np
import regex
from jaxtyping import Bool, Int

from jaxemb.models.bert.config import BERTConfig
from jaxemb.text.corpus import ID_BITS
from jaxemb.text.passages import DOCUMENT_END, Passage
from jaxemb.text.running import chunk_batches
from jaxemb.text.subwords import Pieces, Subwords
from jaxemb.text.tokenizers import split_han


class Edge(enum.IntEnum):
    PIECE = 0
    WORD = 1
    SENTENCE = 2
    LINE = 3
    DOCUMENT = 4


_CLOSERS = r"""["')\]”’」』）]*"""
_ENDS = {
    Edge.SENTENCE: regex.compile(
        rf"""
          [。！？] {_CLOSERS}
        | [.!?] (?<! \b (?: \p{{Lu}} | Mrs? | Ms | Dr | Prof | St | No | vs | e\.g | i\.e ) \. )
          {_CLOSERS} (?= [ ]+ [^\s\p{{Ll}}] )
        | [.!?] (?<= (?: [ ] | \p{{Ll}}{{4}} ) . ) (?= [ ] )   # text that has no capitals
        """,
        regex.VERBOSE,
    ),
    Edge.LINE: regex.compile("\n"),
    Edge.DOCUMENT: regex.compile(DOCUMENT_END),
}
_HAN = regex.compile(r"\p{Han}+")


def edges_of(stored: Int[np.ndarray, "*N"]) -> Int[np.ndarray, "*N"]:
    return stored >> ID_BITS


def encode(
    config: BERTConfig, passages: Iterable[Passage], subwords: Subwords
) -> Iterator[Int[np.ndarray, " N"]]:
    pending = Edge.DOCUMENT  # What ended after the last token so far.
    for texts in chunk_batches(passages, blank_lines_end=True):
        text, (ids, spans) = "".join(texts), _joined_pieces(texts, subwords)
        edges = np.append(_word_starts(text, spans), 0).astype(np.int32)
        for edge, pattern in _ENDS.items():
            ends = [end.end() for end in pattern.finditer(text)]
            edges[spans[:, 1].searchsorted(ends, side="right")] = edge
        edges[0] = max(edges[0], pending)
        pending = edges[-1]
        yield ids | edges[:-1] << ID_BITS


def _joined_pieces(texts: list[str], subwords: Subwords) -> Pieces:
    found = subwords.pieces(
        ["" if text == DOCUMENT_END or text.isspace() else text for text in texts]
    )
    offsets = np.cumsum([0, *map(len, texts)])
    spans = [pieces.spans + offset for pieces, offset in zip(found, offsets, strict=False)]
    return Pieces(np.concatenate([pieces.ids for pieces in found]), np.concatenate(spans))


def _word_starts(text: str, spans: Int[np.ndarray, "N 2"]) -> Bool[np.ndarray, " N"]:
    """A word is a run of letters and digits, or within Chinese what the segmenter finds."""
    is_letter = np.strings.isalnum(np.frombuffer(f" {text} ".encode("utf-32-le"), "<U1"))
    starts = ~(is_letter[:-1] & is_letter[1:])
    for run in () if text.isascii() else _HAN.finditer(text):
        starts[run.start() + np.cumsum([0, *map(len, split_han(run[0]))])] = True
    # The bytes of one character all have its span.
    return starts[spans[:, 0]] & (np.diff(spans[:, 0], prepend=-1) > 0)
