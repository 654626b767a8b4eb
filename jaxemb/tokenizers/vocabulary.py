"""The words that a model knows, with the tokenizer that made them."""

import functools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from jaxemb.errors import JaxembError, excerpt
from jaxemb.io.reading import read_json
from jaxemb.io.writing import write_json
from jaxemb.tokenizers.words import SUBWORDS, Tokenizer, stored_tokenizer, subword_tokenizer

if TYPE_CHECKING:
    from jaxemb.tokenizers.subwords import Subwords


UNKNOWN_WORD, LINE_END_WORD = "<unk>", "</s>"

_FILE = "vocabulary.json"


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Words by falling count, ties in alphabetical order. A word's id is its position.

    A language model's also has UNKNOWN_WORD and LINE_END_WORD, last if its corpus lacked them.
    That of GPT or BERT has the labels of its tokenizer's ids instead. `rare` has the corpus's
    other words, for a model that reads their spellings.

    One that has grown from another model's begins with that one's words, in their order. `earlier`
    has their counts there, which are part of `counts`.
    """

    tokenizer: Tokenizer
    words: list[str]
    counts: Int[np.ndarray, " V"]
    rare: list[str] = field(default_factory=list)
    earlier: Int[np.ndarray, " E"] = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def of_subwords(cls, subwords: "Subwords", counts: np.ndarray | None = None) -> "Vocabulary":
        counts = np.zeros(len(subwords), np.int64) if counts is None else counts
        return cls(subword_tokenizer(subwords), subwords.labels, counts)

    @property
    def subwords(self) -> "Subwords":
        assert self.tokenizer.subwords, "A model of subwords always has such a tokenizer."
        return self.tokenizer.subwords

    @property
    def is_of_subwords(self) -> bool:
        """Whether its ids are the tokenizer's own, as GPT's and BERT's are."""
        return bool(self.tokenizer.subwords and self.tokenizer.subwords.labels == self.words)

    def __len__(self) -> int:
        return len(self.words)

    @property
    def new_counts(self) -> Int[np.ndarray, " V"]:
        """Those in this model's own corpus."""
        return self.counts - np.pad(self.earlier, (0, len(self) - len(self.earlier)))

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        """From each word to its id."""
        return {word: id_ for id_, word in enumerate(self.words)}

    @functools.cached_property
    def tokenizer_of_text(self) -> Tokenizer:
        """For any text but the corpus: it keeps the terms whole that are among these words."""
        return self.tokenizer.knowing(self.ids)

    @functools.cached_property
    def bytes_seen(self) -> frozenset[int] | None:
        """The UTF-8 bytes of the corpus's words, or None if these words are not from a corpus."""
        return frozenset("".join(self.words + self.rare).encode()) if self.counts.any() else None

    def before_growing(self) -> "Vocabulary":
        return Vocabulary(self.tokenizer, self.words[: len(self.earlier)], self.earlier)

    def check_two_words(self, model: str) -> None:
        if len(self) < 2:
            raise JaxembError(
                f"The vocabulary is the one word {excerpt(self.words[0])}, and {model} needs at "
                "least two. Lower --min-count, or check --tokenizer."
            )

    def check_more_than_markers(self) -> None:
        if len(self) <= 2:
            advice = "Lower --min-count, or add text."
            raise JaxembError(f"The vocabulary has only <unk> and </s>. {advice}")

    def with_markers(self, *, unknown: int, line_ends: int) -> "Vocabulary":
        """Gives each marker one row, and adds to its count the tokens that it stands for."""
        extra = {UNKNOWN_WORD: unknown, LINE_END_WORD: line_ends}
        counts = dict(zip(self.words, self.counts.tolist(), strict=True))
        counts |= {marker: counts.get(marker, 0) + count for marker, count in extra.items()}
        return replace(self, words=list(counts), counts=np.array(list(counts.values())))

    def save(self, folder: Path) -> None:
        if self.tokenizer.subwords:
            from jaxemb.tokenizers.files import write_subwords

            write_subwords(self.subwords, folder)
        record = self.tokenizer.as_json() | {"words": self.words, "rare": self.rare}
        numbers = {"counts": self.counts.tolist(), "earlier": self.earlier.tolist()}
        write_json(folder / _FILE, record | numbers, indent=None)

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / _FILE).exists()

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        try:
            record = read_json(folder / _FILE)
            counts = np.array(record["counts"], np.int64)
            if len(record["words"]) != len(counts):
                raise ValueError("its words and counts differ in number")
            earlier = np.array(record.get("earlier", []), np.int64)
            base = None
            if record["tokenizer"] == SUBWORDS:
                from jaxemb.tokenizers.files import read_subwords

                base = subword_tokenizer(read_subwords(folder))
            tokenizer = stored_tokenizer(record, base)
            return cls(tokenizer, record["words"], counts, record.get("rare", []), earlier)
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise JaxembError(f"{folder / _FILE} is missing or damaged ({error}).") from None


def log_shares(counts: Int[np.ndarray, " V"], rows: int = 0) -> Float[np.ndarray, " rows"]:
    """The unigram model, with one added to each count, for a table of at least `rows`."""
    smoothed = 1 + np.pad(counts, (0, max(0, rows - len(counts))))
    return np.log(smoothed / smoothed.sum()).astype(np.float32)


def unigram_loss(counts: Int[np.ndarray, " V"]) -> float:
    return -float(np.average(log_shares(counts), weights=counts))
