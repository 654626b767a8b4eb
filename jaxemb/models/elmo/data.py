"""The corpus as windows of one stream, in which a line end parts each sentence from the next."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from jaxemb.batching import batches_by_size, power_of_two
from jaxemb.data.batches import NOTHING
from jaxemb.data.corpus import LINE_END, UNKNOWN, Corpus
from jaxemb.models.elmo import encoder
from jaxemb.models.elmo.model import ELMo
from jaxemb.tokenizers.vocabulary import UNKNOWN_WORD, Vocabulary

START, END = 0, 1  # The first two of the distinct words.

_SAMPLES, _DEVIATIONS = 32, 6
_SHORT_WORD = 9  # Bytes. Most words have no more, and the CNN need not read them at full width.
_NARROWEST_SCORED, _WIDEST_SCORED = 64, 1024


class ELMoBatch(NamedTuple):
    """What `elmo_loss` takes. `ELMoBatch.of` makes one.

    Of each scored pair of neighbours, each direction predicts one word from the other.

    Attributes:
        distinct: The distinct words of the rows that a device takes at once, for the encoder to
            read once. The short words come first, and then any long ones in an array of their own.
        slots: Each token's place [B, T + 1], counted through all of `distinct`. A line end's is 0.
        targets: Each token's id in the softmax [B, T + 1].
        scored: Which pairs of neighbours count [B, T].

    Example:
        >>> import numpy as np
        >>> module, ids = jaxemb.ELMo(vocab_size=1000, encoder="words"), np.array([[4, 8, 15]])
        >>> jaxemb.ELMoBatch.of(module, ids, ids).scored.tolist()
        [[True, True]]
    """

    distinct: list[Any]  # Each is [*B, K], and for spellings has a further axis.
    slots: Int[Array | np.ndarray, "*B T1"]
    targets: Int[Array | np.ndarray, "*B T1"]
    scored: Bool[Array | np.ndarray, "*B T"]

    @classmethod
    def of(cls, module: ELMo, words: Int[Any, "B T1 ..."], ids: Int[Any, "B T1"]) -> "ELMoBatch":
        """Makes a batch of rows without padding.

        Args:
            module: The `ELMo`.
            words: The words as a call takes them [B, T + 1, ...].
            ids: Their ids in the softmax [B, T + 1].

        Returns:
            The `ELMoBatch`.

        Example:
            >>> import numpy as np
            >>> module = jaxemb.ELMo(vocab_size=1000)
            >>> words, lengths = module.spell([["the", "river", "bank"]])
            >>> jaxemb.ELMoBatch.of(module, words, np.array([[4, 8, 15]])).slots.shape
            (1, 3)
        """
        forms = np.concatenate([module.ends(), np.reshape(words, (-1, *words.shape[2:]))])
        slots = 2 + np.arange(ids.size, dtype=np.int32).reshape(ids.shape)
        return cls([forms[None]], slots, ids, np.ones((len(ids), ids.shape[1] - 1), bool))


def forms_of(module: ELMo, vocabulary: Vocabulary, words: Sequence[str]) -> np.ndarray:
    """What the encoder reads for START, END and each of `words`."""
    if module.encoder == "words":
        ids = [vocabulary.ids.get(word, vocabulary.ids[UNKNOWN_WORD]) for word in words]
        return np.array([*module.ends(), *ids], np.int32)
    spellings = np.concatenate([module.ends(), encoder.spell(words, module.word_length)])
    return spellings[:, : encoder.columns_needed(spellings, max(module.filters)[0])]


def _short_and_long(module: ELMo, forms: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The forms in groups of one width, and each one's number when the groups lie end to end."""
    columns = _SHORT_WORD + 2 + max(module.filters)[0]
    if forms.ndim == 1 or forms.shape[1] <= columns:
        return [forms], np.arange(len(forms))
    long = forms[:, _SHORT_WORD + 2] != encoder.FILLER
    return [forms[~long, :columns], forms[long]], long.argsort(kind="stable").argsort()


# From the room that this host's windows need to that of every host's, whose shapes must be equal.
Agree = Callable[[list[int]], list[list[int]]]


def _alone(needed: list[int]) -> list[list[int]]:
    return [needed]


class WindowMaker:
    """Makes batches of `parts` x `rows` windows."""

    def __init__(self, module: ELMo, corpus: Corpus, *, parts: int, rows: int, width: int) -> None:
        self._corpus, self._parts, self._rows, self._width = corpus, parts, rows, width
        vocabulary = corpus.vocabulary
        forms = forms_of(module, vocabulary, vocabulary.words + vocabulary.rare)
        self._groups, self._numbers = _short_and_long(module, forms)
        self._edges = np.cumsum([0, *map(len, self._groups)])

    def on_ring(
        self, indices: Int[np.ndarray, "*S B"], shift: int, agree: Agree = _alone
    ) -> ELMoBatch:
        """The corpus is a ring, so that windows can start `shift` tokens on and still be full."""
        real = np.repeat((indices != NOTHING)[..., None], self._width, axis=-1)
        ids = self._around(shift + indices * self._width)
        return self._windows(np.where(real[..., :1], ids, LINE_END), real, agree)

    def of_spans(self, spans: Sequence[range]) -> ELMoBatch:
        """Windows whose scored pairs end at these positions."""
        spans = [*spans, *[range(0)] * (self._parts * self._rows - len(spans))]
        starts, lengths = np.array([(span.start, len(span)) for span in spans]).T
        steps = np.arange(self._width + 1)
        ids = np.where(steps <= lengths[:, None], self._around(starts - 1), LINE_END)
        return self._windows(ids, steps[1:] <= lengths[:, None])

    def _around(self, starts: Int[np.ndarray, "*B"]) -> Int[np.ndarray, "*B T1"]:
        positions = starts[..., None] + np.arange(self._width + 1)
        return self._corpus.take(positions % self._corpus.summary.ids)

    def _windows(
        self,
        ids: Int[np.ndarray, "*B T1"],
        scored: Bool[np.ndarray, "*B T"],
        agree: Agree = _alone,
    ) -> ELMoBatch:
        found = [self._distinct(part) for part in ids.reshape(-1, self._rows * ids.shape[-1])]
        cuts = np.array([words.searchsorted(self._edges) for words, _ in found])
        rooms, needed = self._usual_rooms, np.max(agree(np.diff(cuts).max(axis=0).tolist()), axis=0)
        while (full := rooms * self._rows < needed).any():
            rooms = rooms + full * (rooms // 2 + 1)  # A new shape, which is compiled anew.
        starts = np.cumsum([0, *rooms]) * self._rows
        numbers, slots = np.zeros((len(found), starts[-1]), int), []
        for part, (words, positions), cut in zip(numbers, found, cuts, strict=True):
            group = np.arange(len(rooms)).repeat(np.diff(cut))
            indices = np.arange(len(words)) - cut[group] + starts[group]
            part[indices] = words - self._edges[group]
            slots.append(indices[positions])
        chosen = zip(self._groups, np.split(numbers, starts[1:-1], axis=1), strict=True)
        return ELMoBatch(
            [forms.take(rows.reshape(*ids.shape[:-1], -1), axis=0) for forms, rows in chosen],
            np.array(slots, np.int32).reshape(ids.shape),
            self._corpus.as_words(ids),
            scored,
        )

    def _distinct(self, ids: Int[np.ndarray, " N"]) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the forms that `ids` have between them, and each one's place there."""
        rare = len(self._corpus.vocabulary) + UNKNOWN - 1 - ids
        rows = 2 + np.where(ids < UNKNOWN, rare, self._corpus.as_words(ids))
        rows = np.concatenate([[START, END], np.where(ids == LINE_END, START, rows)])
        words, slots = np.unique(self._numbers[rows], return_inverse=True)
        return words, slots[2:]

    @functools.cached_property
    def _usual_rooms(self) -> Int[np.ndarray, " groups"]:
        """For each row: so many distinct words that hardly any part of a batch has more."""
        size, shape = self._corpus.summary.ids, (_SAMPLES, self._rows)
        parts = self._around(np.random.default_rng(0).integers(size, size=shape))
        counts = np.diff([self._distinct(p.ravel())[0].searchsorted(self._edges) for p in parts])
        usual = counts.mean(axis=0) + _DEVIATIONS * (1 + counts.std(axis=0))
        most = np.diff(self._edges).clip(max=2 + parts[0].size)
        return np.ceil(np.minimum(usual, most) / self._rows).astype(int)


def scoring_windows(
    module: ELMo, corpus: Corpus, *, parts: int, tokens: int
) -> Iterator[ELMoBatch]:
    """Each token once, in windows of whole lines. Only a line of over 1,024 tokens is cut."""
    width = min(power_of_two(_longest_line(corpus), _NARROWEST_SCORED), _WIDEST_SCORED)
    rows = max(1, tokens // width)
    maker = WindowMaker(module, corpus, parts=parts, rows=rows, width=width)
    return map(maker.of_spans, batches_by_size(_spans(corpus, width), lambda _: 1, parts * rows))


def _longest_line(corpus: Corpus) -> int:
    longest = open_line = 0
    for ids in corpus.blocks():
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
