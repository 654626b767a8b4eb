"""The words that a model knows, with the tokenizer that made them."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Int

from jaxemb.errors import JaxembError, excerpt
from jaxemb.files.writing import write_json
from jaxemb.text.tokenizers import Tokenizer, get_tokenizer

UNKNOWN_WORD, LINE_END_WORD = "<unk>", "</s>"

_FILE = "vocabulary.json"


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Words by falling count, ties in alphabetical order. A word's id is its position.

    A language model's also has UNKNOWN_WORD and LINE_END_WORD, last if its corpus lacked them.
    """

    tokenizer: Tokenizer
    words: list[str]
    counts: Int[np.ndarray, " V"]

    def __len__(self) -> int:
        return len(self.words)

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        return {word: id_ for id_, word in enumerate(self.words)}

    def check_two_words(self, model: str) -> None:
        if len(self) < 2:
            raise JaxembError(
                f"The vocabulary is the one word {excerpt(self.words[0])}, and {model} needs at "
                "least two. Lower --min-count, or check --tokenizer."
            )

    def with_markers(self, *, unknown: int, line_ends: int) -> "Vocabulary":
        """Gives each marker one row, and adds to its count the tokens that it stands for."""
        extra = {UNKNOWN_WORD: unknown, LINE_END_WORD: line_ends}
        counts = dict(zip(self.words, self.counts.tolist(), strict=True))
        counts |= {marker: counts.get(marker, 0) + count for marker, count in extra.items()}
        return Vocabulary(self.tokenizer, list(counts), np.array(list(counts.values())))

    def save(self, folder: Path) -> None:
        record = {"tokenizer": self.tokenizer.name, "words": self.words}
        write_json(folder / _FILE, record | {"counts": self.counts.tolist()}, indent=None)

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        try:
            record = json.loads((folder / _FILE).read_bytes())
            counts = np.array(record["counts"], np.int64)
            return cls(get_tokenizer(record["tokenizer"]), record["words"], counts)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise JaxembError(f"{folder / _FILE} is missing or damaged ({error}).") from None
