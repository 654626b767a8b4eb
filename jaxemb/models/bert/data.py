"""Pairs of passages, cut afresh in each epoch from the documents of a corpus.

Each document is divided evenly into cells that fit one sequence. An example cuts its cell at the
start of a sentence, and takes what lies before the cut as A. B is what follows that cut, or what
follows the cut of a cell in another document. Both kinds of B thus start alike.
"""

import enum
import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import regex
from jaxtyping import Array, Bool, Float, Int

from jaxemb.data.batches import NOTHING
from jaxemb.data.corpus import ID_BITS, ID_MASK, Corpus
from jaxemb.data.passages import DOCUMENT_END, Passage, chunk_batches
from jaxemb.errors import JaxembError, plural
from jaxemb.models.bert.config import BERTConfig
from jaxemb.tokenizers.subwords import Pieces, Subwords
from jaxemb.tokenizers.words import split_han

DRAWS = 4  # An example's uniform numbers: its cut, its label, its partner, and the partner's cut.

log = logging.getLogger(__name__)


class Edge(enum.IntEnum):
    """The largest unit of text that begins with a token. It is stored with the token's id."""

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


class Pairs(NamedTuple):
    """[CLS] A [SEP] B [SEP], then padding. An example that is all padding has length 0."""

    tokens: Int[Array | np.ndarray, "*B T"]
    segments: Int[Array | np.ndarray, "*B T"]
    word_starts: Bool[Array | np.ndarray, "*B T"]
    lengths: Int[Array | np.ndarray, "*B"]
    is_random: Bool[Array | np.ndarray, "*B"]
    cells: Int[Array | np.ndarray, "*B"]


class _Cut(NamedTuple):
    start: Int[np.ndarray, "*B"]  # Of the cell's first whole sentence, if one comes before the cut.
    place: Int[np.ndarray, "*B"]
    rest: Int[np.ndarray, "*B"]  # The tokens from there to the document's end.


class Documents(NamedTuple):
    starts: Int[np.ndarray, " documents"]
    lengths: Int[np.ndarray, " documents"]
    edges: Int[np.ndarray, " kinds"]  # How many tokens begin a unit of each kind, or a larger one.
    are_lines: bool

    @classmethod
    def of(cls, corpus: Corpus) -> "Documents":
        """Without blank lines, a line is a document if most lines have several sentences."""
        found = sum(np.bincount(edges_of(ids), minlength=len(Edge)) for ids in corpus.blocks())
        edges = np.cumsum(np.asarray(found)[::-1])[::-1]
        lines = edges[Edge.LINE]
        are_lines = bool(edges[Edge.DOCUMENT] == 1 < lines <= edges[Edge.SENTENCE] / 2)
        starts, offset = [], 0
        for ids in corpus.blocks():
            level = Edge.LINE if are_lines else Edge.DOCUMENT
            starts.append(offset + np.flatnonzero(edges_of(ids) >= level))
            offset += len(ids)
        joined = np.concatenate(starts)
        return cls(joined, np.diff(joined, append=offset), edges, are_lines)


class Cells:
    def __init__(self, corpus: Corpus, documents: Documents, *, length: int, paired: bool) -> None:
        self._corpus, self._paired, self._length = corpus, paired, length
        self._room = self._length - (3 if self._paired else 2)
        usable = documents.lengths >= (2 if self._paired else 1)
        self._starts, self._lengths = documents.starts[usable], documents.lengths[usable]
        self._first_cells = np.append(0, np.cumsum(-(-self._lengths // self._room)))

    def __len__(self) -> int:
        return int(self._first_cells[-1])

    def pairs(self, indices: Int[np.ndarray, "*B"], draws: Float[np.ndarray, "*B DRAWS"]) -> Pairs:
        cells = np.maximum(indices, 0)
        if self._paired:
            own = self._cut(cells, draws[..., 0])
            is_random = (draws[..., 1] < 0.5) & (len(self) > 1)
            other = self._cut(self._partners(cells, draws[..., 2]), draws[..., 3])
            a_start, a_length = own.start, own.place - own.start
            b_start = np.where(is_random, other.place, own.place)
            # Either B is as long as both could be, or its length would give the label away.
            b_length = np.minimum(np.minimum(own.rest, other.rest), self._room - a_length)
            lengths = a_length + b_length + 3
        else:
            a_start, b_start, _ = self._bounds(cells)
            a_length, is_random = b_start - a_start, np.zeros(cells.shape, bool)
            lengths = a_length + 2

        positions, first_sep = np.arange(self._length), a_length[..., None] + 1
        in_b = positions > first_sep
        stored = self._corpus.take(
            np.where(
                in_b, b_start[..., None] + positions - first_sep, a_start[..., None] + positions
            )
            - 1
        )
        last, special = lengths[..., None] - 1, self._corpus.vocabulary.subwords.id
        tokens = np.select(
            [positions == 0, (positions == first_sep) | (positions == last), positions > last],
            [special("cls_token") or 0, special("sep_token") or 0, 0],
            stored & ID_MASK,
        )
        starts = (edges_of(stored) >= Edge.WORD) | (positions == 1) | (positions == first_sep + 1)
        segments = (in_b & (positions <= last)).astype(np.int8)
        lengths = np.where(indices == NOTHING, 0, lengths).astype(np.int32)
        return Pairs(
            tokens.astype(np.int32), segments, starts, lengths, is_random, cells.astype(np.int32)
        )

    def _document(self, cells: np.ndarray) -> np.ndarray:
        return self._first_cells.searchsorted(cells, side="right") - 1

    def _bounds(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where each cell starts and stops, and where its document stops."""
        document = self._document(cells)
        start, length = self._starts[document], self._lengths[document]
        first, stop = self._first_cells[document], self._first_cells[document + 1]
        low, high = (start + (c - first) * length // (stop - first) for c in (cells, cells + 1))
        return low, high, start + length

    def _cut(self, cells: np.ndarray, draws: np.ndarray) -> _Cut:
        """Any start of a sentence inside the cell, or else of a word, or else of a piece."""
        low, high, document_end = self._bounds(cells)
        positions = np.arange(self._room)
        edges = np.minimum(edges_of(self._corpus.take(low[..., None] + positions)), Edge.SENTENCE)
        inner = np.where((positions > 0) & (positions < (high - low)[..., None]), edges, -1)
        so_far = (inner == inner.max(axis=-1, keepdims=True)).cumsum(axis=-1)
        cut = (so_far > draws[..., None] * so_far[..., -1:]).argmax(axis=-1)
        start = ((edges == Edge.SENTENCE) & (positions < cut[..., None])).argmax(axis=-1)
        return _Cut(low + start, low + cut, document_end - low - cut)

    def _partners(self, cells: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Any cell of another document, or a distant one if this document is much of the corpus."""
        document, reach = self._document(cells), len(self) // 4
        low = np.maximum(self._first_cells[document], cells - reach)
        barred = np.minimum(self._first_cells[document + 1], cells + reach + 1) - low
        chosen = (draws * (len(self) - barred)).astype(int)
        return np.where(chosen < low, chosen, chosen + barred) % len(self)


def check_pairs(cells: Cells, documents: Documents) -> None:
    """Says what stands in for documents or sentences, where the corpus lacks them."""
    if len(cells) < 2:
        raise JaxembError(
            "The corpus is too short for pairs of passages, which need two documents of two tokens "
            "or one longer than --context. Add text, or pass --no-next-sentence."
        )
    advice = "Put a blank line between documents, and only there, or pass --no-next-sentence."
    if documents.are_lines:
        log.warning("The corpus has no blank lines, so each line counts as a document. %s", advice)
    elif len(documents.starts) == 1:
        log.warning(
            "The corpus has no blank lines, so it is one document, and random passages come from "
            "far away in it. %s",
            advice,
        )
    elif documents.edges[Edge.SENTENCE] < 1.5 * len(documents.starts):
        log.warning(
            "Most documents are one sentence, so pairs are cut between two words instead. %s",
            advice,
        )
    if single := int((documents.lengths < 2).sum()):
        log.warning("Left out %s of one token, too short for a pair.", plural(single, "document"))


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
