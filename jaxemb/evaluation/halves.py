"""A validation score that needs no labels: how well one half of a text finds the other.

The texts are cut before any model sees them, and every one counts, so the score compares models
with any vocabulary, tokenizer or width.
"""

import hashlib
import itertools
import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import regex
from jaxtyping import Float

from jaxemb.data.passages import Passage
from jaxemb.data.sources import Source
from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Outcomes, Score
from jaxemb.inference.embedding import Embedder, embed_texts
from jaxemb.vectors.table import unit

METRIC = "mrr"

_MOST_CHARACTERS = 5_000_000
_ROUNDING = 1e-6
_FEWEST_TEXTS, _MOST_TEXTS = 10, 2000
# In words. Half of the longest text still fits a sentence encoder.
_SHORTEST, _PARAGRAPH, _JOINED, _LONGEST = 8, 50, 160, 400
_TEXTS_BEFORE_JOINING = 500  # A small file has more need of many texts than of long ones.
# In a script without spaces, two characters stand for a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"(?:(?:[{_UNSPACED}]\p{{M}}*){{1,2}}|[^\s,;{_UNSPACED}]+)\p{{P}}*[\s,;]*")

log = logging.getLogger(__name__)


class Halves(NamedTuple):
    """The two halves of each text of a validation set."""

    name: str
    firsts: Sequence[Passage]
    seconds: Sequence[Passage]

    @classmethod
    def read(cls, source: Source) -> Self:
        """Of a large source, a sample of the start. The same text always gives the same one."""
        lines = list(_lines(source))
        if are_tokens := any(isinstance(line, list) for line in lines):
            split = [line.split() if isinstance(line, str) else line for line in lines]
        else:
            split = [_WORD.findall(line) for line in lines]

        def joined(parts: Iterable[Sequence[str]]) -> Passage:
            if are_tokens:
                return [token for part in parts for token in part]
            return "\n".join("".join(part).strip() for part in parts)

        texts = list(_texts(split))
        if len(texts) < _FEWEST_TEXTS:
            raise JaxembError(
                f"{source.name} is too short for a validation set: it gives {len(texts)} distinct "
                f"texts of {_SHORTEST} words or more, and at least {_FEWEST_TEXTS} are needed. "
                "Hold out a few hundred documents, or a few thousand sentences."
            )
        if len(texts) > _MOST_TEXTS:
            texts = [texts[n * len(texts) // _MOST_TEXTS] for n in range(_MOST_TEXTS)]
        firsts = [joined(line[: len(line) // 2] for line in text) for text in texts]
        seconds = [joined(line[len(line) // 2 :] for line in text) for text in texts]
        return cls(source.name, firsts, seconds)

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.firsts, self.seconds]).encode()).hexdigest()

    def score(self, embedder: Embedder) -> tuple[Score, Outcomes]:
        """Its mean reciprocal rank, and that of each text."""
        vectors = embed_texts(embedder, [*self.firsts, *self.seconds], None, -1)
        found, total = reciprocal_ranks(vectors), len(self.firsts)
        mean = float(found.mean())
        return Score(file=self.name, metric=METRIC, score=mean, covered=total, total=total), found


def reciprocal_ranks(vectors: Float[np.ndarray, "halves D"]) -> Outcomes:
    """For the first halves and then the second: 1 / the rank of a text's own second half among
    all, by cosine similarity to its first. A tie counts against it, and a zero vector scores 0.
    """
    firsts, seconds = np.split(unit(np.nan_to_num(vectors, posinf=0, neginf=0)), 2)
    cosines = firsts @ seconds.T
    # Rounding must not break a tie.
    ranks = (cosines >= cosines.diagonal()[:, None] - _ROUNDING).sum(axis=1)
    return (firsts.any(axis=1) & seconds.any(axis=1)) / ranks


def _lines(source: Source) -> Iterator[Passage]:
    """A blank one ends a document."""
    for are_raw, run in itertools.groupby(_start(source), lambda part: isinstance(part, str)):
        parts: Any = run
        yield from "".join(parts).removesuffix("\n").split("\n") if are_raw else parts


def _start(source: Source) -> Iterator[Passage]:
    left = _MOST_CHARACTERS
    for passage in source.passages:
        yield passage[:left]
        left -= len(passage) if isinstance(passage, str) else len(" ".join(passage)) + 1
        if left <= 0:
            log.info("%s is large, so a sample of its start is scored.", source.name)
            return


def _texts(lines: list[list[str]]) -> Iterator[list[Sequence[str]]]:
    """Each as its lines of words. A long line gives several, and short ones are joined."""
    enough = min(_JOINED, sum(map(len, lines)) // _TEXTS_BEFORE_JOINING)
    text: list[Sequence[str]] = []
    seen, size = set[tuple[str, ...]](), 0
    for line in itertools.chain.from_iterable(map(_parts, [*lines, []])):
        if len(line) > 1 and line not in seen:
            seen.add(line)
            text.append(line)
            size += len(line)
        if size >= _SHORTEST and (size >= enough or not 0 < len(line) < _PARAGRAPH):
            yield text
            text, size = [], 0


def _parts(words: list[str]) -> list[tuple[str, ...]]:
    count = math.ceil(len(words) / _LONGEST) or 1
    edges = (n * len(words) // count for n in range(count + 1))
    return [tuple(words[start:stop]) for start, stop in itertools.pairwise(edges)]
