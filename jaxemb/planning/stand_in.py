"""Made-up text in place of a corpus that is not at hand. Only its statistics reach the step."""

from collections.abc import Iterator

import numpy as np

_TOKENS = 2_000_000
_LINE, _DOCUMENT = 25, 2500


def made_up_lines(words: int, tokens: int = _TOKENS) -> Iterator[str]:
    """Each of so many words once, among `tokens` with Zipf's frequencies. Rare words are longer."""
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, words + 1)
    ranks = np.append(rng.choice(words, tokens, p=shares / shares.sum()), np.arange(words))
    spellings = np.array([_spell(rank) for rank in range(words)], object)
    text = spellings[rng.permutation(ranks)]
    for start in range(0, len(text), _LINE):
        yield " ".join(text[start : start + _LINE])
        if (start + _LINE) % _DOCUMENT == 0:
            yield ""


def _spell(rank: int) -> str:
    """In base 26, padded to about the length that an English word of that rank has."""
    digits = np.base_repr(rank, 26).lower()
    return digits.ljust(len(digits) + rank % (1 + 2 * len(digits)), "z")
