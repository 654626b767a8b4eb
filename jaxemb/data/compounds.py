"""Cuts up the compounds of a counted corpus that have turned out to be no terms."""

import itertools
from collections.abc import Container
from pathlib import Path

import numpy as np
from jaxtyping import Int

from jaxemb.data.corpus import ID
from jaxemb.data.counting import TokenCounter
from jaxemb.io.writing import reporting_write_errors
from jaxemb.tokenizers.terms import cuts_of
from jaxemb.tokenizers.words import Tokenizer

_IDS_AT_ONCE = 1 << 18


class Cuts:
    """Corrects `counter`, and then turns its ids so far into those that it now has.

    The `listed` compounds stay whole, and so do tokens that came ready-made.
    """

    def __init__(
        self, counter: TokenCounter, tokenizer: Tokenizer, listed: Container[str] = ()
    ) -> None:
        marked = itertools.filterfalse(str.isalnum, counter.ids) if tokenizer.compounds else ()
        raw = itertools.filterfalse(counter.ready_made.__contains__, marked)
        # Tuples, since so many lists would keep the garbage collector busy.
        found = {word: parts for word in raw if len(parts := tuple(tokenizer.split(word))) > 1}
        cuts = cuts_of(found, lambda words: counter.counts_of(words).tolist(), listed)

        words, uses = list(itertools.chain.from_iterable(cuts.values())), counter.counts_of(cuts)
        lengths = np.fromiter(map(len, cuts.values()), np.int64)
        self.growth = int(uses @ (lengths - 1))
        self._parts = counter.add(words, uses.repeat(lengths), self.growth, 0, False)
        gone = np.fromiter(map(counter.ids.pop, cuts), np.int64)
        counter.counts[gone] = 0
        # LINE_END looks up the last.
        self._lengths, self._starts = np.zeros((2, counter.ids.issued + 1), np.int64)
        self._lengths[gone], self._starts[gone] = lengths, lengths.cumsum() - lengths
        self._is_cut = self._lengths > 0

    def __call__(self, ids: Int[np.ndarray, " N"]) -> Int[np.ndarray, " M"]:
        places = np.flatnonzero(self._is_cut.take(ids))
        lengths, starts = self._lengths[ids[places]], self._starts[ids[places]]
        within = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        parts, is_first = self._parts[starts.repeat(lengths) + within], within == 0
        ids = np.insert(ids, places.repeat(lengths - 1) + 1, parts[~is_first])
        ids[places + (lengths - 1).cumsum() - (lengths - 1)] = parts[is_first]
        return ids

    def rewrite(self, path: Path) -> None:
        """The file only grows, so from its end the writing never overtakes the reading."""
        if not self.growth:
            return
        size, block = path.stat().st_size, _IDS_AT_ONCE * ID.itemsize
        end = size + self.growth * ID.itemsize
        with reporting_write_errors(path), path.open("r+b") as file:
            for start in reversed(range(0, size, block)):
                file.seek(start)
                ids = self(np.frombuffer(file.read(min(block, size - start)), ID))
                file.seek(end := end - ids.nbytes)
                file.write(ids.data)
