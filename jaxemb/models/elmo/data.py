"""The corpus as windows of one stream, in which a line end parts each sentence from the next."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from jaxemb.batching import batches_by_size, power_of_two
from jaxemb.models.elmo import characters
from jaxemb.models.elmo.model import ELMo
from jaxemb.text.corpus import UNKNOWN, Corpus
from jaxemb.text.counting import LINE_END
from jaxemb.text.vocabulary import UNKNOWN_WORD, Vocabulary
from jaxemb.training.shuffling import NOTHING

START, END = 0, 1  # The first two of the distinct words.

_SAMPLES, _DEVIATIONS = 32, 6
_NARROWEST_SCORED, _WIDEST_SCORED = 64, 1024


class Windows(NamedTuple):
    """Of each `scored` pair of neighbours, each direction predicts one from the other.

    The rows that a device takes at once keep their distinct words in `distinct`, end to end, for
    the encoder to read once. `slots` point into those, and a line end's is START.
    """

    distinct: Int[Array | np.ndarray, "..."]  # [*B, K], and for spellings a further axis.
    slots: Int[Array | np.ndarray, "*B T+1"]
    targets: Int[Array | np.ndarray, "*B T+1"]
    scored: Bool[Array | np.ndarray, "*B T"]


def forms_of(module: ELMo, vocabulary: Vocabulary, words: Sequence[str]) -> np.ndarray:
    """What the encoder reads for START, END and each of `words`."""
    if module.encoder == "words":
        ids = [vocabulary.ids.get(word, vocabulary.ids[UNKNOWN_WORD]) for word in words]
        return np.array([*module.ends(), *ids], np.int32)
    spellings = np.concatenate([module.ends(), characters.spell(words, module.word_length)])
    return spellings[:, : characters.columns_needed(spellings, max(module.filters)[0])]


class WindowMaker:
    """Makes batches of `parts` x `rows` windows."""

    def __init__(self, module: ELMo, corpus: Corpus, *, parts: int, rows: int, width: int) -> None:
        self._corpus, self._parts, self._rows, self._width = corpus, parts, rows, width
        vocabulary = corpus.vocabulary
        self._forms = forms_of(module, vocabulary, vocabulary.words + vocabulary.rare)

    def on_ring(self, indices: Int[np.ndarray, "*S B"], shift: int) -> Windows:
        """The corpus is a ring, so that windows can start `shift` tokens on and still be full."""
        real = np.repeat((indices != NOTHING)[..., None], self._width, axis=-1)
        ids = self._around(shift + indices * self._width)
        return self._windows(np.where(real[..., :1], ids, LINE_END), real)

    def of_spans(self, spans: Sequence[range]) -> Windows:
        """Windows whose scored pairs end at these positions."""
        spans = [*spans, *[range(0)] * (self._parts * self._rows - len(spans))]
        starts, lengths = np.array([(span.start, len(span)) for span in spans]).T
        steps = np.arange(self._width + 1)
        ids = np.where(steps <= lengths[:, None], self._around(starts - 1), LINE_END)
        return self._windows(ids, steps[1:] <= lengths[:, None])

    def _around(self, starts: Int[np.ndarray, "*B"]) -> Int[np.ndarray, "*B T+1"]:
        positions = starts[..., None] + np.arange(self._width + 1)
        return self._corpus.take(positions % self._corpus.summary.ids)

    def _windows(self, ids: Int[np.ndarray, "*B T+1"], scored: Bool[np.ndarray, "*B T"]) -> Windows:
        found = [self._distinct(part) for part in ids.reshape(-1, self._rows * ids.shape[-1])]
        room = self._usual_room
        while room * self._rows < max(len(words) for words, _ in found):
            room = math.ceil(1.5 * room)  # A new shape, which is compiled anew.
        distinct = np.stack(
            [np.pad(words, (0, room * self._rows - len(words))) for words, _ in found]
        )
        return Windows(
            self._forms.take(distinct.reshape(*ids.shape[:-1], room), axis=0),
            np.array([slots for _, slots in found], np.int32).reshape(ids.shape),
            self._corpus.as_words(ids),
            scored,
        )

    def _distinct(self, ids: Int[np.ndarray, " N"]) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the forms that `ids` have between them, and each id's place among those."""
        rare = len(self._corpus.vocabulary) + UNKNOWN - 1 - ids
        rows = 2 + np.where(ids < UNKNOWN, rare, self._corpus.as_words(ids))
        rows = np.concatenate([[START, END], np.where(ids == LINE_END, START, rows)])
        words, slots = np.unique(rows, return_inverse=True)
        return words, slots[2:]

    @functools.cached_property
    def _usual_room(self) -> int:
        """For each row: so many distinct words that hardly any part of a batch has more."""
        size, shape = self._corpus.summary.ids, (_SAMPLES, self._rows)
        parts = self._around(np.random.default_rng(0).integers(size, size=shape))
        counts = [len(self._distinct(part.ravel())[0]) for part in parts]
        usual = np.mean(counts) + _DEVIATIONS * (1 + np.std(counts))
        return math.ceil(min(usual, len(self._forms), 2 + parts[0].size) / self._rows)


def scoring_windows(module: ELMo, corpus: Corpus, *, parts: int, tokens: int) -> Iterator[Windows]:
    """Each token once, in windows of whole lines. Only a line of over 1,024 tokens is cut."""
    width = min(power_of_two(_longest_line(corpus), _NARROWEST_SCORED), _WIDEST_SCORED)
    rows = max(1, tokens // width)
    maker = WindowMaker(module, corpus, parts=parts, rows=rows, width=width)
    return map(maker.of_spans, batches_by_size(_spans(corpus, width), lambda _: 1, parts * rows))


def _longest_line(corpus: Corpus) -> int:
    longest = open_line = 0
    for ids in corpus.pieces():
        lengths = np.diff(np.flatnonzero(ids == LINE_END), prepend=-1 - open_line, append=len(ids))
        longest, open_line = max(longest, int(lengths.max())), int(lengths[-1]) - 1
    return longest


def _spans(corpus: Corpus, width: int) -> Iterator[range]:
    start = 0
    while start < corpus.summary.ids:
        ids = corpus.take(np.arange(start, min(start + width, corpus.summary.ids)))
        ends = np.flatnonzero(ids == LINE_END)
        stop = start + (int(ends[-1]) + 1 if len(ends) else len(ids))
        yield range(start, stop)
        start = stop
