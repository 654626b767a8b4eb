"""Phrases such as new_york: neighbours that occur together far more often than by chance.

A pass joins pairs from left to right, and a later pass may join its phrases further.
"""

import logging
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxemb.config import PhraseSearch
from jaxemb.data.corpus import ID, LINE_END, read_ids
from jaxemb.data.counting import TokenCounter
from jaxemb.io.writing import reporting_write_errors
from jaxemb.tokenizers.words import PHRASE_JOINT, Pairs

_IDS_AT_ONCE = 1 << 21
_MOST_PAIRS = 1 << 24

log = logging.getLogger(__name__)


def join_words(words: list[str], passes: tuple[Pairs, ...], known: Container[str]) -> list[str]:
    """Joins them as training did. A phrase that is not `known` is left as its parts."""
    items = [(word, [word]) for word in words]
    for pairs in passes:
        joined, is_free = items[:0], False
        for word, parts in items:
            if is_free and (joined[-1][0], word) in pairs:
                first, before = joined.pop()
                word, parts, is_free = first + PHRASE_JOINT + word, before + parts, False
                parts = [word] if word in known else parts
            else:
                is_free = True
            joined.append((word, parts))
        items = joined
    return [part for _, parts in items for part in parts]


def join_phrases(
    path: Path, counter: TokenCounter, known: tuple[Pairs, ...], search: PhraseSearch | None
) -> tuple[Pairs, ...]:
    """Joins the `known` ones in a file of provisional ids, then any that `search` finds there."""
    for pairs in known:
        _join_ids(path, counter, pairs)
    if not search:
        return known
    for _ in range(search.passes):
        if pairs := _find_pairs(path, counter, search):
            _join_ids(path, counter, pairs)
            known += (pairs,)
    log.info("The tokenizer has %s phrases.", f"{sum(map(len, known)):,}")
    return known


def _find_pairs(path: Path, counter: TokenCounter, search: PhraseSearch) -> Pairs:
    """Those whose NPMI is above the threshold."""
    words, counts = {id_: word for word, id_ in counter.ids.items()}, counter.counts
    eligible = np.zeros(len(counts) + 1, bool)  # LINE_END looks up the last.
    eligible[[id_ for id_, word in words.items() if any(map(str.isalpha, word))]] = True
    eligible[:-1] &= counts >= search.min_count

    def passes(keys: np.ndarray, together: np.ndarray | None) -> Bool[np.ndarray, " N"]:
        first, second = counts[keys >> 32], counts[keys & 0xFFFFFFFF]
        together = np.minimum(first, second) if together is None else together
        return _npmi(first, second, together, counter.tokens) > search.threshold

    keys: Any = np.zeros(0, np.int64)
    totals: Any = np.zeros(0)
    last = np.zeros(0, ID)
    for block in read_ids(path, _IDS_AT_ONCE):
        ids, last = np.concatenate([last, block]), block[-1:]
        are_eligible = eligible[ids[:-1]] & eligible[ids[1:]]
        new, times = np.unique(_keys(ids)[are_eligible], return_counts=True)
        # Most pairs would fail even if the rarer word stood nowhere else, and need no count.
        possible = passes(new, None)
        keys, indices = np.unique(np.concatenate([keys, new[possible]]), return_inverse=True)
        totals = np.bincount(indices, np.concatenate([totals, times[possible]]))
        if len(keys) > _MOST_PAIRS:  # The rarer half is forgotten, as it is among words.
            keys, totals = (array[totals > np.median(totals)] for array in (keys, totals))
    chosen = keys[(totals >= max(search.min_count, 2)) & passes(keys, totals)].tolist()
    return frozenset((words[key >> 32], words[key & 0xFFFFFFFF]) for key in chosen)


def _npmi(first: Any, second: Any, together: Any, tokens: int) -> Float[np.ndarray, " N"]:
    """ln(P(ab) / P(a) P(b)) / -ln P(ab): 0 by chance, and 1 for words that are never apart."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(together / first * tokens / second) / np.log(tokens / together)


def _join_ids(path: Path, counter: TokenCounter, pairs: Pairs) -> None:
    """Rewrites the file with the pairs joined, and corrects the counts."""
    ids = counter.ids
    if not (present := sorted((ids[a], ids[b], a, b) for a, b in pairs if a in ids and b in ids)):
        return
    keys = np.array([first << 32 | second for first, second, _, _ in present])
    phrases = np.array([ids[a + PHRASE_JOINT + b] for _, _, a, b in present], ID)
    counts, waiting = np.zeros(ids.issued, np.int64), np.zeros(0, ID)

    def write(final: Int[np.ndarray, " N"]) -> None:
        np.add.at(counts, final[final != LINE_END], 1)
        file.write(final.data)

    # The file only shrinks, so the writing never overtakes the reading.
    with reporting_write_errors(path), path.open("r+b") as file:
        for block in read_ids(path, _IDS_AT_ONCE):
            block = np.concatenate([waiting, block])
            indices = keys.searchsorted(found := _keys(block)).clip(max=len(keys) - 1)
            starts = _every_other(np.flatnonzero(keys[indices] == found))
            block[starts] = phrases[indices[starts]]
            kept = np.delete(block, starts + 1)
            last_is_free = len(block) - 2 not in starts[-1:]
            final, waiting = np.split(kept, [len(kept) - last_is_free])
            write(final)
        write(waiting)
        file.truncate()
    counter.counts, counter.tokens = counts, int(counts.sum())


def _every_other(indices: Int[np.ndarray, " N"]) -> Int[np.ndarray, " M"]:
    """Of pairs that overlap, the first, the third and so on."""
    firsts = np.where(np.diff(indices, prepend=-2) > 1, indices, 0)
    return indices[(indices - np.maximum.accumulate(firsts)) % 2 == 0]


def _keys(ids: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N-1"]:
    return ids[:-1].astype(np.int64) << 32 | ids[1:]  # Negative if either is a line's end.
