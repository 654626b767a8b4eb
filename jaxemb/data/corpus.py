"""A corpus as one file of token ids, written in a single pass and read by memory map.

The file holds int32 ids. For a word-level model, LINE_END follows every line, so two in a row end a
document, and UNKNOWN stands for each word outside the vocabulary. If the vocabulary keeps such
words as rare ones, the ids below UNKNOWN count down through them.
"""

import dataclasses
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import regex
from jaxtyping import Int

from jaxemb.config import PhraseSearch
from jaxemb.data import phrases
from jaxemb.data.counting import ID, LINE_END, TokenCounter
from jaxemb.data.prepared import Prepared
from jaxemb.data.sources import Source
from jaxemb.data.token_files import Ids, LocalIds, Renumbered
from jaxemb.errors import JaxembError
from jaxemb.io.writing import reporting_write_errors
from jaxemb.tokenizers.vocabulary import LINE_END_WORD, UNKNOWN_WORD, Vocabulary
from jaxemb.tokenizers.words import LONGEST_WORD, Pairs, Tokenizer, get_tokenizer

if TYPE_CHECKING:
    from jaxemb.tokenizers.subwords import Subwords


UNKNOWN = -2
# A model of subwords may use the bits of a stored id above these.
ID_BITS = 24
ID_MASK = (1 << ID_BITS) - 1

_IDS_AT_ONCE = 1 << 18
_UNSEGMENTED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Thai}]{6}|\p{Han}[，。]\p{Han}")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_THAI_CLAUSE = regex.compile(r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]{20}")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CorpusSummary:
    """What was read. `digest` identifies the tokens, whatever files they came from."""

    tokens: int
    lines: int | None  # A model of subwords does not count them.
    ids: int  # The tokens and the line ends.
    digest: str
    unknown: int = 0  # The tokens outside the vocabulary.


@dataclass(frozen=True)
class Corpus:
    path: Path
    vocabulary: Vocabulary
    summary: CorpusSummary
    counts: Path | None = None  # The file of co-occurrences, once a model has counted them.
    index: Any = None  # Whatever else a model has derived from the ids.
    prepared: str | None = None  # The folder whose ids these are, if they are not in `path`.
    moves_to: Path | None = None  # Where `path` goes once a run has started.
    _prepared_ids: Ids | None = None

    @classmethod
    def of_prepared(
        cls, prepared: Prepared, path: Path, vocabulary: Vocabulary, summary: CorpusSummary
    ) -> "Corpus":
        """Its ids stay where they are. Those of words become `vocabulary`'s as they are read."""
        ids = prepared.ids()
        if not prepared.model:
            ids = Renumbered(ids, _final_ids(prepared.counter(), vocabulary))
        return cls(path, vocabulary, summary, prepared=prepared.name, _prepared_ids=ids)

    @property
    def ids(self) -> Ids:
        return self._prepared_ids or LocalIds(self.path, self.moves_to)

    def take(self, positions: Int[np.ndarray, "*N"]) -> Int[np.ndarray, "*N"]:
        """The ids at some positions. Before the corpus's start they are LINE_END."""
        return np.where(positions < 0, LINE_END, self.ids.take(positions))

    def blocks(self, size: int = 0) -> Iterator[Int[np.ndarray, " N"]]:
        """All the ids in order, `size` at a time."""
        size = size or _IDS_AT_ONCE * (1 if not self.prepared else 32)  # A request takes a while.
        for start in range(0, self.summary.ids, size):
            yield self.ids.read(start, min(size, self.summary.ids - start))

    def as_words(self, ids: Int[np.ndarray, "*N"]) -> Int[np.ndarray, "*N"]:
        """Puts the markers' own ids in place of UNKNOWN and LINE_END."""
        unknown, end = (self.vocabulary.ids[word] for word in (UNKNOWN_WORD, LINE_END_WORD))
        return np.where(ids <= UNKNOWN, unknown, np.where(ids == LINE_END, end, ids))

    def on_ring(self, starts: Int[np.ndarray, "*B"], length: int) -> Int[np.ndarray, "*B T"]:
        """`length` ids from each start. After the corpus's end comes its beginning."""
        return self.take((starts[..., None] + np.arange(length)) % self.summary.ids)

    def as_tokens(self, ids: Int[np.ndarray, "*N"]) -> Int[np.ndarray, "*N"]:
        """The vocabulary's own id for each stored one."""
        if self.summary.lines is None:
            return ids & ID_MASK
        if not {UNKNOWN_WORD, LINE_END_WORD} <= self.vocabulary.ids.keys():
            raise JaxembError("The vocabulary has no <unk> and </s>. Set the config's has_markers.")
        return self.as_words(ids)

    def with_markers(self) -> "Corpus":
        """The corpus as a language model sees it, with a word for every id."""
        line_ends = self.summary.ids - self.summary.tokens
        vocabulary = self.vocabulary.with_markers(unknown=self.summary.unknown, line_ends=line_ends)
        return dataclasses.replace(self, vocabulary=vocabulary)

    def has_two_words_on_a_line(self) -> bool:
        before = np.array([LINE_END])
        for ids in self.blocks():
            ids = np.concatenate([before, ids[ids != UNKNOWN]])
            if ((ids[1:] != LINE_END) & (ids[:-1] != LINE_END)).any():
                return True
            before = ids[-1:]
        return False


def build_corpus(
    source: Source,
    path: Path,
    tokenizer: Tokenizer,
    *,
    min_count: int,
    max_vocab: int | None = None,
    keep_rare: bool = False,
    search: PhraseSearch | None = None,
    earlier: Vocabulary | None = None,
    prepared: Prepared | None = None,
    report: Callable[[int], None] = lambda tokens: None,
) -> Corpus:
    """Reads `source` once and writes its ids to `path`, calling `report` with the running count.

    `search` adds phrases to the tokenizer's. The words of `earlier` all stay, with their ids.
    `prepared` has the ids already, which are copied only if phrases are to change them.
    """
    if prepared:
        counter, summary = prepared.counter(), CorpusSummary(**prepared.summary)
        if search or tokenizer.phrases:
            path.unlink(missing_ok=True)
            for ids in Corpus(
                path, prepared.vocabulary, summary, _prepared_ids=prepared.ids()
            ).blocks():
                append_ids(path, ids)
            prepared = None
    else:
        counter, summary = _spool(source, path, tokenizer, report)
        check_segmented(counter, source.name, tokenizer)
    learnt = _join_phrases(path, counter, tokenizer.phrases, search)
    if not (counter.saw_raw_text or earlier or tokenizer.separator):
        tokenizer = get_tokenizer("whitespace")  # Ready-made tokens were never normalised.
    tokenizer = dataclasses.replace(tokenizer, phrases=learnt) if learnt else tokenizer
    earlier = earlier or Vocabulary(tokenizer, [], np.zeros(0, np.int64))
    if learnt or earlier.words:  # The ids depend on these too.
        more = json.dumps([summary.digest, list(map(sorted, learnt)), earlier.words]).encode()
        sizes = {"tokens": counter.tokens, "ids": summary.ids - summary.tokens + counter.tokens}
        summary = dataclasses.replace(summary, **sizes, digest=hashlib.sha256(more).hexdigest())

    room = max_vocab and max(0, max_vocab - len(earlier))
    words = earlier.words + choose_words(counter, source.name, min_count, earlier)[:room]
    counts = np.append(counter.counts, 0)[[counter.ids.get(word, -1) for word in words]]
    counts[: len(earlier)] += earlier.counts
    vocabulary = Vocabulary(tokenizer, words, counts, earlier=earlier.counts)
    corpus = _renumber(Corpus(path, vocabulary, summary), counter, keep_rare, prepared)
    if (dropped := corpus.summary.unknown / counter.tokens) > 0.5:
        log.warning(
            "%.0f%% of the tokens are outside the vocabulary. Check --min-count and --tokenizer.",
            100 * dropped,
        )
    return corpus


def encode_corpus(
    source: Source, path: Path, vocabulary: Vocabulary, *, keep_rare: bool = False
) -> Corpus:
    """Like `build_corpus`, for held-out text, which is read with a model's own vocabulary."""
    counter, summary = _spool(source, path, vocabulary.tokenizer, lambda tokens: None)
    return _renumber(Corpus(path, vocabulary, summary), counter, keep_rare)


def _spool(
    source: Source, path: Path, tokenizer: Tokenizer, report: Callable[[int], None]
) -> tuple[TokenCounter, CorpusSummary]:
    """Writes provisional ids, since the words' ranks are not known before the end."""
    counter = TokenCounter(tokenizer)
    digest = hashlib.sha256()
    path.unlink(missing_ok=True)
    for ids in counter.encode(source.passages):
        append_ids(path, ids)
        digest.update(ids.data)
        report(counter.tokens)
    digest.update(json.dumps(list(counter.ids)).encode())
    if not counter.tokens:
        raise no_words(source.name)
    stored = path.stat().st_size // ID.itemsize
    return counter, CorpusSummary(counter.tokens, counter.lines, stored, digest.hexdigest())


def _join_phrases(
    path: Path, counter: TokenCounter, known: tuple[Pairs, ...], search: PhraseSearch | None
) -> tuple[Pairs, ...]:
    for pairs in known:
        phrases.join_ids(path, counter, pairs)
    if not search:
        return known
    for _ in range(search.passes):
        if pairs := phrases.find_pairs(path, counter, search):
            phrases.join_ids(path, counter, pairs)
            known += (pairs,)
    log.info("The tokenizer has %s phrases.", f"{sum(map(len, known)):,}")
    return known


def no_words(name: str) -> JaxembError:
    return JaxembError(f"Found no words in {name}: it is empty, or already used up.")


def holds(path: Path, summary: CorpusSummary) -> bool:
    """Whether the file of ids that `summary` describes is there and whole."""
    return path.exists() and path.stat().st_size == summary.ids * ID.itemsize


def choose_words(
    counter: TokenCounter, name: str, min_count: int, earlier: Vocabulary
) -> list[str]:
    """The new ones, by rank."""
    counts = counter.counts[np.fromiter(counter.ids.values(), np.int64)]
    enough = counts >= max(min_count, 1)  # Phrases may have used a word up.
    if (is_long := np.fromiter(map(len, counter.ids), int) > LONGEST_WORD).any():
        left_out = f"{counts[is_long].sum():,} tokens of over {LONGEST_WORD:,} characters"
        log.warning("%s: %s are left out.", name, left_out)
        enough &= ~is_long
    found = dict(zip(itertools.compress(counter.ids, enough), counts[enough].tolist(), strict=True))
    # The second sort is stable, so words of equal count stay in order.
    ranked = sorted(sorted(found.keys() - earlier.ids), key=found.__getitem__, reverse=True)
    if not ranked and earlier.ids.keys().isdisjoint(counter.ids):
        raise JaxembError(
            f"No word in {name} reaches --min-count {min_count}: of {counter.tokens:,} tokens "
            f"read, the most frequent word has a count of {counts.max():,}. "
            "Lower --min-count or add text."
        )
    return ranked


def append_ids(path: Path, ids: Int[np.ndarray, " N"]) -> None:
    # Only the write is guarded, so that an error in the user's own iterable stays theirs.
    with reporting_write_errors(path), path.open("ab") as file:
        file.write(ids.astype(ID, copy=False).data)


def _renumber(
    corpus: Corpus, counter: TokenCounter, keep_rare: bool, prepared: Prepared | None = None
) -> Corpus:
    """Replaces each provisional id by its word's position in the vocabulary."""
    path, ids = corpus.path, corpus.vocabulary.ids
    known = counter.counts[[counter.ids[word] for word in ids if word in counter.ids]].sum()
    summary = dataclasses.replace(corpus.summary, unknown=counter.tokens - int(known))
    others = (word for word in counter.ids if word not in ids and len(word) <= LONGEST_WORD)
    vocabulary = dataclasses.replace(corpus.vocabulary, rare=list(others) if keep_rare else [])
    if prepared:
        return Corpus.of_prepared(prepared, path, vocabulary, summary)
    final = _final_ids(counter, vocabulary)
    # Plain writes, since a full disk kills a process that writes through a memory map.
    with reporting_write_errors(path), path.open("r+b") as file:
        while block := file.read(_IDS_AT_ONCE * ID.itemsize):
            file.seek(-len(block), 1)
            file.write(final.take(np.frombuffer(block, ID)).data)
        file.flush()
        os.fsync(file.fileno())
    return Corpus(path, vocabulary, summary)


def _final_ids(counter: TokenCounter, vocabulary: Vocabulary) -> Int[np.ndarray, " ids"]:
    """The entry after the last id is the one that LINE_END, being -1, looks up."""
    seen = {counter.ids[word]: id_ for word, id_ in vocabulary.ids.items() if word in counter.ids}
    seen |= {counter.ids[word]: UNKNOWN - n for n, word in enumerate(vocabulary.rare, 1)}
    final = np.full(counter.ids.issued + 1, UNKNOWN, ID)
    final[list(seen)], final[LINE_END] = list(seen.values()), LINE_END
    return final


def check_segmented(counter: TokenCounter, name: str, tokenizer: Tokenizer) -> None:
    """Refuses text that the default tokenizer would cut into something other than words."""
    foreign = list(itertools.filterfalse(str.isascii, counter.ids))

    def share(words: Iterable[str]) -> float:
        return counter.counts[[counter.ids[word] for word in words]].sum() / counter.tokens

    if not counter.saw_raw_text:
        return
    if (tokenizer.name, tokenizer.revision) == ("words", Tokenizer.revision):
        is_japanese = share(filter(_KANA.search, foreign)) > 0.05
        if is_japanese or share(filter(_THAI_CLAUSE.search, foreign)) > 0.1:
            language = "Japanese" if is_japanese else "a language without spaces, such as Thai"
            raise JaxembError(
                f"{name} is in {language}, and --tokenizer words can segment only Chinese. Put "
                "spaces between the words, as MeCab or PyThaiNLP do, and pass --tokenizer "
                "whitespace. Or pass --tokenizer bpe, to learn pieces of words."
            )
    are_lines = counter.tokens < 1.2 * counter.lines
    if are_lines and share(word for word in counter.ids if "," in word) > 0.3:
        raise JaxembError(
            f"The lines of {name} have commas and no spaces, so each is one word. "
            "If commas part the tokens, pass --token-separator ,"
        )
    if are_lines or share(filter(_UNSEGMENTED.search, foreign)) > 0.2:
        log.warning(
            "Whole lines or clauses became single words, so the text looks unsegmented. "
            "--tokenizer words segments Chinese; other languages need spaces between words."
        )


def store_subwords(
    batches: Iterable[Int[np.ndarray, " N"]],
    subwords: "Subwords",
    path: Path,
    name: str,
    report: Callable[[int], None] = lambda tokens: None,
) -> Corpus:
    """Writes the ids of the corpus `name` to `path`, and counts them."""
    counts = np.zeros(len(subwords), np.int64)
    digest = hashlib.sha256(json.dumps(subwords.tokens).encode())
    path.unlink(missing_ok=True)
    for ids in batches:
        append_ids(path, ids)
        digest.update(ids.data)
        counts += np.bincount(ids & ID_MASK, minlength=len(counts))
        report(int(counts.sum()))
    if not (total := int(counts.sum())):
        raise no_words(name)
    unknown = 0 if subwords.unknown_id is None else int(counts[subwords.unknown_id])
    subwords.warn_if_much_is_unknown(unknown, total, name)
    summary = CorpusSummary(total, None, ids=total, digest=digest.hexdigest(), unknown=unknown)
    return Corpus(path, Vocabulary.of_subwords(subwords, counts), summary)
