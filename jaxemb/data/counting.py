"""Gives words provisional ids as they first appear, counts them, and ranks those worth keeping.

Arrow cuts the text at spaces and finds the distinct pieces, outside Python's lock. Only those go
through the tokenizer, and their ids are cached.
"""

import collections
import itertools
import logging
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import regex
from jaxtyping import Int

from jaxemb.batching import batches_by_size, map_ahead
from jaxemb.data.corpus import ID, LINE_END
from jaxemb.data.passages import Passage
from jaxemb.errors import JaxembError
from jaxemb.io import arrow
from jaxemb.tokenizers.words import LONGEST_WORD, PIECE_END, Tokenizer

MAX_TYPES = 10_000_000

_BATCH_CHARACTERS = 1 << 23
_MAX_PIECES, _MAX_CHARACTERS = 1 << 20, 1 << 24  # In the cache.
_LINE_MARK = "\0"  # No source lets a NUL through, so it can stand for a line end.
_UNSEGMENTED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Thai}]{6}|\p{Han}[，。]\p{Han}")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_THAI_CLAUSE = regex.compile(r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]{20}")

log = logging.getLogger(__name__)


class TokenCounter:
    """Encodes passages. Afterwards `counts[ids[word]]` is how often `word` occurred."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.ids, self.counts = _GrowingIds(), np.zeros(0, np.int64)
        self.tokens, self.lines, self.has_raw_text = 0, 0, False
        self.ready_made: set[str] = set()  # Those of such tokens that hold a mark.
        self._tokenizer, self._cache = tokenizer, _PieceCache(self._encode_pieces)

    def encode(self, passages: Iterable[Passage]) -> Iterator[Int[np.ndarray, " N"]]:
        """Yields provisional ids in batches, with LINE_END after each line."""
        for type_, run in itertools.groupby(passages, type):
            batches: Iterator[Any] = batches_by_size(run, size_of, _BATCH_CHARACTERS)
            if type_ is list:
                yield from map(self._count, map(self._encode_tokens, batches))
                continue
            for pieces in map_ahead(_split_at_spaces, batches):
                self.has_raw_text |= pieces.has_text
                yield self._count(self._cache.ids_of(pieces))

    def add(
        self, words: list[str], counts: Any, tokens: int, lines: int, is_raw: bool
    ) -> Int[np.ndarray, " N"]:
        """Takes in what was counted elsewhere, and gives the words' ids."""
        ids = np.fromiter(map(self.ids.__getitem__, words), ID, len(words))
        self._grow()
        np.add.at(self.counts, ids, np.asarray(counts, np.int64))
        self.tokens, self.lines = self.tokens + tokens, self.lines + lines
        self.has_raw_text |= is_raw
        return ids

    def counts_of(self, words: Iterable[str]) -> Int[np.ndarray, " V"]:
        """0 for a word that has not occurred."""
        ids = np.fromiter(map(self.ids.get, words, itertools.repeat(-1)), np.int64)
        return np.where(ids < 0, 0, self.counts[ids])

    def word_counts(self) -> Int[np.ndarray, " V"]:
        """In the order of `ids`."""
        return self.counts[np.fromiter(self.ids.values(), np.int64)]

    def ranked(self, name: str, min_count: int, known: Collection[str] = ()) -> list[str]:
        """Those worth keeping that are not `known`, by falling count. `name` is the corpus's."""
        ids, counts = self.ids, self.word_counts()
        enough = counts >= max(min_count, 1)  # Phrases may have used a word up.
        if (is_long := np.fromiter(map(len, ids), int) > LONGEST_WORD).any():
            left_out = f"{counts[is_long].sum():,} tokens of over {LONGEST_WORD:,} characters"
            log.warning("%s: %s are left out.", name, left_out)
            enough &= ~is_long
        found = dict(zip(itertools.compress(ids, enough), counts[enough].tolist(), strict=True))
        # The second sort is stable, so words of equal count stay in order.
        ranked = sorted(sorted(found.keys() - known), key=found.__getitem__, reverse=True)
        if not ranked and ids.keys().isdisjoint(known):
            raise JaxembError(
                f"No word in {name} reaches --min-count {min_count}: of {self.tokens:,} tokens "
                f"read, the most frequent word has a count of {counts.max():,}. "
                "Lower --min-count or add text."
            )
        return ranked

    def check_segmented(self, name: str) -> None:
        """Refuses text that the default tokenizer would cut into something other than words."""
        if not self.has_raw_text:
            return
        foreign = list(itertools.filterfalse(str.isascii, self.ids))

        def share(words: Iterable[str]) -> float:
            return self.counts_of(words).sum() / self.tokens

        if self._tokenizer.name == "words" and self._tokenizer.revision > 1:
            is_japanese = share(filter(_KANA.search, foreign)) > 0.05
            if is_japanese or share(filter(_THAI_CLAUSE.search, foreign)) > 0.1:
                language = "Japanese" if is_japanese else "a language without spaces, such as Thai"
                raise JaxembError(
                    f"{name} is in {language}, and --tokenizer words can segment only Chinese. Put "
                    "spaces between the words, as MeCab or PyThaiNLP do, and pass --tokenizer "
                    "whitespace. Or pass --tokenizer bpe, to learn pieces of words."
                )
        are_lines = self.tokens < 1.2 * self.lines
        if are_lines and share(word for word in self.ids if "," in word) > 0.3:
            raise JaxembError(
                f"The lines of {name} have commas and no spaces, so each is one word. "
                "If commas part the tokens, pass --token-separator ,"
            )
        if are_lines or share(filter(_UNSEGMENTED.search, foreign)) > 0.2:
            log.warning(
                "Whole lines or clauses became single words, so the text looks unsegmented. "
                "--tokenizer words segments Chinese; other languages need spaces between words."
            )

    def _encode_tokens(self, lines: list[list[str]]) -> Int[np.ndarray, " N"]:
        ids = array("i")
        self.ready_made.update(itertools.filterfalse(str.isalnum, set().union(*lines)))
        for line in lines:
            ids.extend(map(self.ids.__getitem__, line))
            ids.append(LINE_END)
        return np.asarray(ids)

    def _encode_pieces(self, pieces: list[str]) -> Int[np.ndarray, " N"]:
        """LINE_END follows the ids of each."""
        tokens = (self._tokenizer.compounds or self._tokenizer).each(pieces)
        self.ids[PIECE_END] = LINE_END
        ids = np.fromiter(map(self.ids.__getitem__, tokens), np.int32, len(tokens))
        del self.ids[PIECE_END]
        return ids

    def _count(self, ids: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
        is_word = ids != LINE_END
        self._grow()
        np.add.at(self.counts, ids, 1)
        self.counts[LINE_END] = 0  # The line ends fell on the spare count at the end.
        self.tokens += int(np.count_nonzero(is_word))
        self.lines += int(np.count_nonzero(is_word[:-1] & ~is_word[1:]))
        if len(self.ids) > MAX_TYPES:
            self._forget_rare_words()
        return ids

    def _grow(self) -> None:
        if self.ids.issued + 1 >= len(self.counts):
            self.counts = np.pad(self.counts, (0, 2 * self.ids.issued + 2 - len(self.counts)))

    def _forget_rare_words(self) -> None:
        """Bounds memory as the C word2vec does. A forgotten word that returns starts afresh."""
        floor = int(np.median(counts := self.word_counts()))
        log.warning(
            "The corpus has over %s distinct words. Those seen at most %d times so far are "
            "forgotten, so the counts of rare words are approximate.",
            *(f"{MAX_TYPES:,}", floor),
        )
        for word in list(itertools.compress(self.ids, counts <= floor)):
            del self.ids[word]
        self._cache.clear()


def size_of(passage: Passage) -> int:
    """Roughly its bytes. A Python object costs memory of its own, however short it is."""
    return 8 + len(passage) * (8 if isinstance(passage, list) else 1)


def no_words(name: str) -> JaxembError:
    return JaxembError(f"Found no words in {name}: it is empty, or already used up.")


class _GrowingIds(dict[str, int]):
    """Hands a new id to each word that is looked up for the first time."""

    issued = 0

    def __missing__(self, word: str) -> int:
        self[word] = self.issued
        self.issued += 1
        return self.issued - 1


class _Pieces(NamedTuple):
    """Some text's distinct pieces, and Arrow's array of which of them stands at each position."""

    distinct: list[str]
    order: Any
    has_text: bool


def _split_at_spaces(texts: list[str]) -> _Pieces:
    import pyarrow.compute as pc

    data = " ".join(texts).encode().replace(b"\n", f" {_LINE_MARK} ".encode())
    pieces = pc.ascii_split_whitespace(arrow.strings([data]), memory_pool=arrow.pool()).values
    found = pc.dictionary_encode(pieces, memory_pool=arrow.pool())
    bounds, letters = arrow.contents(found.dictionary)
    distinct = np.insert(letters, bounds[1:-1], ord(" ")).tobytes().decode().split(" ")
    return _Pieces(distinct, found.indices, any(map(str.strip, texts)))


class _PieceCache:
    """The ids of the pieces so far, end to end. `encode` puts LINE_END after those of each."""

    def __init__(self, encode: Callable[[list[str]], Int[np.ndarray, " N"]]) -> None:
        self._encode = encode
        self.clear()

    def clear(self) -> None:
        self._numbers = collections.defaultdict(itertools.count(1).__next__, {_LINE_MARK: 0})
        self._ids, self._bounds = np.array([LINE_END], np.int32), np.array([0, 1], np.int64)
        self._characters = 0

    def ids_of(self, pieces: _Pieces) -> Int[np.ndarray, " N"]:
        import pyarrow as pa
        import pyarrow.compute as pc

        if len(self._numbers) > _MAX_PIECES or self._characters > _MAX_CHARACTERS:
            self.clear()
        distinct, known = pieces.distinct, len(self._numbers)
        numbers = np.fromiter(map(self._numbers.__getitem__, distinct), np.int64, len(distinct))
        self._add(list(itertools.compress(distinct, (numbers >= known).tolist())))

        # Arrow copies runs of bytes faster than it does lists of numbers.
        ids = arrow.array(pa.large_binary(), len(self._numbers), 4 * self._bounds, self._ids)
        for order in (arrow.array(pa.int64(), len(numbers), numbers), pieces.order):
            ids = pc.take(ids, order, memory_pool=arrow.pool())
        return arrow.contents(ids)[1].view(np.int32)

    def _add(self, pieces: list[str]) -> None:
        ids = self._encode(pieces)
        ends = np.flatnonzero(ids == LINE_END)
        self._bounds = np.append(self._bounds, len(self._ids) + ends - np.arange(len(ends)))
        self._ids = np.append(self._ids, np.delete(ids, ends))
        self._characters += sum(map(len, pieces))
