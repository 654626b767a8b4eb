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


class Tokenized(NamedTuple):
    """A text's tokens, and the characters [start, stop) that each came from."""

    text: str
    ids: Int[np.ndarray, " N"]
    spans: Int[np.ndarray, "N 2"]

    def part(self, start: int, stop: int) -> "Tokenized":
        return Tokenized(self.text, self.ids[start:stop], self.spans[start:stop])

    @classmethod
    def of_words(cls, text: str, spans: np.ndarray, ids: Sequence[Sequence[int]]) -> "Tokenized":
        """Each of a word's tokens has the span of the whole word."""
        flat = np.fromiter(itertools.chain.from_iterable(ids), np.int32)
        return cls(text, flat, spans.repeat(list(map(len, ids)), axis=0))


class InputSequence(NamedTuple):
    """A text or a pair with its model's special tokens. The last text starts at `last_start`."""

    tokens: Int[np.ndarray, " T"]
    token_types: Int[np.ndarray, " T"]
    texts: Sequence[Tokenized]
    last_start: int


class Instance(NamedTuple):
    """What a batch counts: an example, or one window of a long one."""

    example: int
    sequences: Sequence[InputSequence]  # Several for a choice's options, or a pair in both orders.
    target: Any = None
    words: Int[np.ndarray, " W"] | None = None  # The positions that give tags.


class Inputs(NamedTuple):
    """K sequences for each instance, end to end. One that an instance lacks has length 0.

    With `vectors`, the pre-trained model has been run already, and the tokens are rows of those.
    """

    tokens: Int[np.ndarray, " N"]
    token_types: Int[np.ndarray, " N"]
    lengths: Int[np.ndarray, "I K"]
    offsets: Int[np.ndarray, " IK"]
    vectors: Float[np.ndarray, "V ..."] | None = None

    @classmethod
    def of(cls, instances: Sequence[Instance]) -> "Inputs":
        most = max((len(instance.sequences) for instance in instances), default=1)
        lengths = np.zeros((len(instances), most), np.int32)
        for row, instance in zip(lengths, instances, strict=True):
            row[: len(instance.sequences)] = [len(one.tokens) for one in instance.sequences]
        return cls._end_to_end([one for each in instances for one in each.sequences], lengths)

    @classmethod
    def joined(cls, parts: Sequence["Inputs"]) -> "Inputs":
        most = max(part.lengths.shape[1] for part in parts)
        padded = [np.pad(p.lengths, ((0, 0), (0, most - p.lengths.shape[1]))) for p in parts]
        return cls._end_to_end(parts, np.concatenate(padded))

    @classmethod
    def _end_to_end(cls, parts: Sequence[Any], lengths: np.ndarray) -> "Inputs":
        none = np.zeros(0, np.int8)
        tokens = np.concatenate([none, *(part.tokens for part in parts)])
        token_types = np.concatenate([none, *(part.token_types for part in parts)])
        return cls(tokens, token_types, lengths, _offsets(lengths))

    def only(self, instances: Int[np.ndarray, " J"]) -> "Inputs":
        """Of instances that have one sequence each."""
        offsets = _offsets(lengths := self.lengths[instances])
        kept = (self.offsets[instances] - offsets).repeat(lengths[:, 0]) + np.arange(lengths.sum())
        return Inputs(self.tokens[kept], self.token_types[kept], lengths, offsets, self.vectors)


class PackedRows(NamedTuple):
    """S sequences side by side in R rows. Segment ids number them from 1, and are 0 for padding.

    `inputs` are ids, or the vectors that a frozen model made of them. `starts` count through the
    rows end to end. With length `buckets`, a sequence may run on into the next row.
    """

    inputs: Any
    token_types: Int[Ints, "*M R W"]
    segment_ids: Int[Ints, "*M R W"]
    position_ids: Int[Ints, "*M R W"]
    starts: Int[Ints, "*M S"]
    lengths: Int[Ints, "*M S"]
    buckets: LengthBuckets | None = None

    @property
    def attention_mask(self) -> Packing | LengthBuckets:
        if self.buckets:
            return self.buckets._replace(segment_ids=self.segment_ids)
        return Packing(self.segment_ids, self.starts, self.lengths)

    @property
    def longest(self) -> int:
        """No sequence has more tokens."""
        return (self.buckets.windows[0] if self.buckets else self.segment_ids).shape[-1]

    @property
    def are_vectors(self) -> bool:
        return self.inputs.ndim > self.segment_ids.ndim


class Packed(NamedTuple):
    rows: PackedRows
    sequences: Int[np.ndarray, "*M S"]  # The number of the one in each slot.
    in_rows: Int[np.ndarray, " N"]  # Where each real token is, through all the rows,
    in_inputs: Int[np.ndarray, " N"]  # and among the inputs.


def pack(
    inputs: Inputs,
    sequences: Int[np.ndarray, "*M S"],
    starts: Int[np.ndarray, "*M S"],
    shape: tuple[int, int],
) -> Packed:
    """Puts each numbered sequence at its start, in rows of `shape`. NOTHING leaves a slot empty."""
    lengths = np.where(sequences == NOTHING, 0, inputs.lengths.ravel()[sequences])
    owners = np.arange(lengths.size).repeat(lengths.ravel())
    position_ids = np.arange(len(owners)) - _offsets(lengths)[owners]
    batches, slots = np.divmod(owners, sequences.shape[-1])
    in_rows = batches * shape[0] * shape[1] + starts.ravel()[owners] + position_ids
    in_inputs = inputs.offsets[sequences.ravel()[owners]] + position_ids

    def as_rows(values: np.ndarray, dtype: type = np.int32) -> np.ndarray:
        array: np.ndarray = np.zeros((*sequences.shape[:-1], *shape, *values.shape[1:]), dtype)
        array.reshape(-1, *values.shape[1:])[in_rows] = values
        return array

    tokens = inputs.tokens[in_inputs]
    rows = PackedRows(
        as_rows(tokens) if inputs.vectors is None else as_rows(inputs.vectors[tokens], np.float32),
        as_rows(inputs.token_types[in_inputs]),
        as_rows(slots + 1),
        as_rows(position_ids),
        starts.astype(np.int32),
        lengths.astype(np.int32),
    )
    return Packed(rows, sequences, in_rows, in_inputs)


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths.ravel()
