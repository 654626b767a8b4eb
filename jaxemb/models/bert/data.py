"""Pairs of passages, cut afresh in each epoch from the documents of a corpus.

Each document is divided evenly into cells that fit one sequence. An example cuts its cell at the
start of a sentence, and takes what lies before the cut as A. B is what follows that cut, or what
follows the cut of a cell in another document. Both kinds of B thus start alike.
"""

import logging
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxemb.errors import JaxembError
from jaxemb.models.bert.config import BERTConfig
from jaxemb.models.bert.edges import Edge, edges_of
from jaxemb.text.corpus import ID_MASK, Corpus
from jaxemb.training.shuffling import NOTHING

DRAWS = 4  # An example's uniform numbers: its cut, its label, its partner, and the partner's cut.

log = logging.getLogger(__name__)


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
        found = sum(np.bincount(edges_of(ids), minlength=len(Edge)) for ids in corpus.pieces())
        edges = np.cumsum(np.asarray(found)[::-1])[::-1]
        lines = edges[Edge.LINE]
        are_lines = bool(edges[Edge.DOCUMENT] == 1 < lines <= edges[Edge.SENTENCE] / 2)
        starts, offset = [], 0
        for ids in corpus.pieces():
            level = Edge.LINE if are_lines else Edge.DOCUMENT
            starts.append(offset + np.flatnonzero(edges_of(ids) >= level))
            offset += len(ids)
        joined = np.concatenate(starts)
        return cls(joined, np.diff(joined, append=offset), edges, are_lines)


class Cells:
    def __init__(self, config: BERTConfig, corpus: Corpus, documents: Documents) -> None:
        self._corpus, self._paired = corpus, config.next_sentence
        self._length = config.context or 0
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

        places, first_sep = np.arange(self._length), a_length[..., None] + 1
        in_b = places > first_sep
        stored = self._corpus.take(
            np.where(in_b, b_start[..., None] + places - first_sep, a_start[..., None] + places) - 1
        )
        last, special = lengths[..., None] - 1, self._corpus.vocabulary.subwords.id
        tokens = np.select(
            [places == 0, (places == first_sep) | (places == last), places > last],
            [special("cls_token") or 0, special("sep_token") or 0, 0],
            stored & ID_MASK,
        )
        starts = (edges_of(stored) >= Edge.WORD) | (places == 1) | (places == first_sep + 1)
        segments = (in_b & (places <= last)).astype(np.int8)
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
        places = np.arange(self._room)
        edges = np.minimum(edges_of(self._corpus.take(low[..., None] + places)), Edge.SENTENCE)
        inner = np.where((places > 0) & (places < (high - low)[..., None]), edges, -1)
        so_far = (inner == inner.max(axis=-1, keepdims=True)).cumsum(axis=-1)
        cut = (so_far > draws[..., None] * so_far[..., -1:]).argmax(axis=-1)
        start = ((edges == Edge.SENTENCE) & (places < cut[..., None])).argmax(axis=-1)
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
        log.warning("%s documents of one token make no pair, and are left out.", f"{single:,}")
