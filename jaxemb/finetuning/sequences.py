"""From a text's tokens to the packed rows that a network reads."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.data.batches import NOTHING
from jaxemb.nn.attention import Packing
from jaxemb.nn.self_attention import LengthBuckets

Ints = Array | np.ndarray


class Cut(NamedTuple):
    """A text's tokens, and the characters [start, stop) that each came from."""

    text: str
    ids: Int[np.ndarray, " N"]
    spans: Int[np.ndarray, "N 2"]

    def part(self, start: int, stop: int) -> "Cut":
        return Cut(self.text, self.ids[start:stop], self.spans[start:stop])

    @classmethod
    def of_words(cls, text: str, spans: np.ndarray, pieces: Sequence[Sequence[int]]) -> "Cut":
        """Each of a word's pieces has the span of the whole word."""
        ids = np.fromiter(itertools.chain.from_iterable(pieces), np.int32)
        return cls(text, ids, spans.repeat(list(map(len, pieces)), axis=0))


class Framed(NamedTuple):
    """A text or a pair as one sequence, with its model's marks. The last text starts at `body`."""

    tokens: Int[np.ndarray, " T"]
    segments: Int[np.ndarray, " T"]
    parts: Sequence[Cut]
    body: int


class Instance(NamedTuple):
    """What a batch counts: an example, or one window of a long one."""

    example: int
    sequences: Sequence[Framed]  # Several for a choice's options, or for a pair in both orders.
    target: Any = None
    words: Int[np.ndarray, " W"] | None = None  # The places that give tags.


class Inputs(NamedTuple):
    """K sequences for each instance, end to end. One that an instance lacks has length 0.

    With `vectors`, the pre-trained model has been run already, and the tokens are rows of those.
    """

    tokens: Int[np.ndarray, " N"]
    segments: Int[np.ndarray, " N"]
    lengths: Int[np.ndarray, "I K"]
    offsets: Int[np.ndarray, " IK"]
    vectors: Float[np.ndarray, "V ..."] | None = None

    @classmethod
    def of(cls, instances: Sequence[Instance]) -> "Inputs":
        most = max((len(instance.sequences) for instance in instances), default=1)
        lengths, none = np.zeros((len(instances), most), np.int32), np.zeros(0, np.int8)
        for row, instance in zip(lengths, instances, strict=True):
            row[: len(instance.sequences)] = [len(one.tokens) for one in instance.sequences]
        framed = [sequence for instance in instances for sequence in instance.sequences]
        tokens = np.concatenate([none, *(sequence.tokens for sequence in framed)])
        segments = np.concatenate([none, *(sequence.segments for sequence in framed)])
        return cls(tokens, segments, lengths, lengths.cumsum() - lengths.ravel())

    @classmethod
    def joined(cls, parts: Sequence["Inputs"]) -> "Inputs":
        most = max(part.lengths.shape[1] for part in parts)
        padded = (np.pad(p.lengths, ((0, 0), (0, most - p.lengths.shape[1]))) for p in parts)
        lengths = np.concatenate(list(padded))
        tokens, segments = (np.concatenate([part[n] for part in parts]) for n in (0, 1))
        return cls(tokens, segments, lengths, lengths.cumsum() - lengths.ravel())

    def only(self, instances: Int[np.ndarray, " J"]) -> "Inputs":
        """Of instances that have one sequence each."""
        lengths = self.lengths[instances]
        offsets = lengths.cumsum() - lengths.ravel()
        kept = (self.offsets[instances] - offsets).repeat(lengths[:, 0]) + np.arange(lengths.sum())
        return Inputs(self.tokens[kept], self.segments[kept], lengths, offsets, self.vectors)


class Rows(NamedTuple):
    """S sequences side by side in R rows. Each is a group, numbered from 1, with its own places.

    `inputs` are ids, or the vectors that a frozen model made of them. `starts` count through the
    rows end to end. With `shelves`, a sequence may run on into the next row.
    """

    inputs: Any
    segments: Int[Ints, "*P R W"]
    segment_ids: Int[Ints, "*P R W"]
    position_ids: Int[Ints, "*P R W"]
    starts: Int[Ints, "*P S"]
    lengths: Int[Ints, "*P S"]
    shelves: LengthBuckets | None = None

    @property
    def attention_mask(self) -> Packing | LengthBuckets:
        if self.shelves:
            return self.shelves._replace(segment_ids=self.segment_ids)
        return Packing(self.segment_ids, self.starts, self.lengths)

    @property
    def longest(self) -> int:
        """No sequence has more tokens."""
        return (self.shelves.windows[0] if self.shelves else self.segment_ids).shape[-1]

    @property
    def are_vectors(self) -> bool:
        return self.inputs.ndim > self.segment_ids.ndim


class Layout(NamedTuple):
    rows: Rows
    seats: Int[np.ndarray, " N"]  # Of the real tokens, through all the rows,
    sources: Int[np.ndarray, " N"]  # and where each is among the inputs.


def lay_out(
    inputs: Inputs,
    sequences: Int[np.ndarray, "*P S"],
    starts: Int[np.ndarray, "*P S"],
    shape: tuple[int, int],
) -> Layout:
    """Puts each numbered sequence at its start, in rows of `shape`. NOTHING leaves a seat empty."""
    lengths = np.where(sequences == NOTHING, 0, inputs.lengths.ravel()[sequences])
    owners = np.arange(lengths.size).repeat(lengths.ravel())
    places = np.arange(len(owners)) - (lengths.cumsum() - lengths.ravel())[owners]
    parts, groups = np.divmod(owners, sequences.shape[-1])
    seats = parts * shape[0] * shape[1] + starts.ravel()[owners] + places
    sources = inputs.offsets[sequences.ravel()[owners]] + places

    def seated(values: np.ndarray, dtype: type = np.int32) -> np.ndarray:
        array: np.ndarray = np.zeros((*sequences.shape[:-1], *shape, *values.shape[1:]), dtype)
        array.reshape(-1, *values.shape[1:])[seats] = values
        return array

    tokens = inputs.tokens[sources]
    rows = Rows(
        seated(tokens) if inputs.vectors is None else seated(inputs.vectors[tokens], np.float32),
        seated(inputs.segments[sources]),
        seated(groups + 1),
        seated(places),
        starts.astype(np.int32),
        lengths.astype(np.int32),
    )
    return Layout(rows, seats, sources)
