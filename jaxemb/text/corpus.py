"""A corpus as one file of token ids, written in a single pass and read by memory map.

The file holds int32 ids. LINE_END follows every line, so two in a row end a document, and
UNKNOWN stands for each word outside the vocabulary.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import regex
from jaxtyping import Int

from jaxemb.errors import JaxembError
from jaxemb.files.writing import reporting_write_errors
from jaxemb.text.counting import LINE_END, TokenCounter
from jaxemb.text.sources import Source
from jaxemb.text.tokenizers import Tokenizer, get_tokenizer
from jaxemb.text.vocabulary import Vocabulary

UNKNOWN = -2

_ID = np.dtype("<i4")
_IDS_AT_ONCE = 1 << 22
_UNSEGMENTED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Thai}]{6}|\p{Han}[，。]\p{Han}")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CorpusSummary:
    """What was read. `digest` identifies the tokens, whatever files they came from."""

    tokens: int
    lines: int
    ids: int  # The tokens and the line ends.
    digest: str


@dataclass(frozen=True)
class Corpus:
    path: Path
    vocabulary: Vocabulary
    summary: CorpusSummary

    def spans(self, starts: Int[np.ndarray, " S"], length: int) -> Int[np.ndarray, "S length"]:
        """Copies `length` ids from each start. Past the corpus's end they are LINE_END."""
        spans = np.full((len(starts), length), LINE_END, np.int32)
        # The map lasts for one call only, so that pages once read do not stay resident.
        ids = np.asarray(np.memmap(self.path, _ID, mode="r"))
        for span, start in zip(spans, starts, strict=True):
            found = ids[start : start + length]
            span[: len(found)] = found
        return spans

    def has_two_words_on_a_line(self) -> bool:
        before = np.array([LINE_END])
        for start in range(0, self.summary.ids, _IDS_AT_ONCE):
            ids = self.spans(np.array([start]), min(_IDS_AT_ONCE, self.summary.ids))[0]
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
    report: Callable[[int], None] = lambda tokens: None,
) -> Corpus:
    """Reads `source` once and writes its ids to `path`, calling `report` with the running count."""
    counter = TokenCounter(tokenizer)
    digest = hashlib.sha256()
    _write(path, "wb", b"")
    for ids in counter.encode(source.passages):
        _write(path, "ab", ids.data)
        digest.update(ids.data)
        report(counter.tokens)
    digest.update(json.dumps(list(counter.ids)).encode())
    if not counter.tokens:
        raise JaxembError(f"Found no words in {source.name}: it is empty, or already used up.")
    _warn_if_unsegmented(counter)

    words = _choose_words(counter, source.name, min_count)[:max_vocab]
    provisional = np.array([counter.ids[word] for word in words])
    # The entry after the last id is the one that LINE_END, being -1, looks up.
    final = np.full(counter.ids.issued + 1, UNKNOWN, _ID)
    final[provisional], final[LINE_END] = np.arange(len(words)), LINE_END
    _rewrite(path, final)

    if not counter.saw_raw_text:
        tokenizer = get_tokenizer("whitespace")  # Ready-made tokens were never normalised.
    vocabulary = Vocabulary(tokenizer, words, counter.counts[provisional])
    if (dropped := 1 - vocabulary.counts.sum() / counter.tokens) > 0.5:
        log.warning(
            "%.0f%% of the tokens are outside the vocabulary. Check --min-count and --tokenizer.",
            100 * dropped,
        )
    stored = path.stat().st_size // _ID.itemsize
    summary = CorpusSummary(counter.tokens, counter.lines, stored, digest.hexdigest())
    return Corpus(path, vocabulary, summary)


def holds(path: Path, summary: CorpusSummary) -> bool:
    """Whether the file of ids that `summary` describes is there and whole."""
    return path.exists() and path.stat().st_size == summary.ids * _ID.itemsize


def _choose_words(counter: TokenCounter, name: str, min_count: int) -> list[str]:
    counts = counter.counts.tolist()
    ranked = sorted(
        (-counts[id_], word) for word, id_ in counter.ids.items() if counts[id_] >= min_count
    )
    if not ranked:
        raise JaxembError(
            f"No word in {name} reaches --min-count {min_count}: of {counter.tokens:,} tokens "
            f"read, the most frequent word has a count of {max(counts):,}. "
            "Lower --min-count or add text."
        )
    return [word for _, word in ranked]


def _write(path: Path, mode: str, data: bytes | memoryview) -> None:
    # Only the write is guarded, so that an error in the user's own iterable stays theirs.
    with reporting_write_errors(path), path.open(mode) as file:
        file.write(data)


def _rewrite(path: Path, final: Int[np.ndarray, " N"]) -> None:
    # Plain writes, since a full disk kills a process that writes through a memory map.
    with reporting_write_errors(path), path.open("r+b") as file:
        while block := file.read(_IDS_AT_ONCE * _ID.itemsize):
            file.seek(-len(block), 1)
            file.write(final[np.frombuffer(block, _ID)].data)
        file.flush()
        os.fsync(file.fileno())


def _warn_if_unsegmented(counter: TokenCounter) -> None:
    clauses = [id_ for word, id_ in counter.ids.items() if _is_clause(word)]
    if counter.counts[clauses].sum() > 0.2 * counter.tokens or counter.tokens < 1.2 * counter.lines:
        log.warning(
            "Whole lines or clauses became single words, so the text looks unsegmented. "
            "--tokenizer words segments Chinese; other languages need spaces between words."
        )


def _is_clause(word: str) -> bool:
    return not word.isascii() and bool(_UNSEGMENTED.search(word))
