"""Made-up text, which gives a step the shapes of a large corpus that is not read."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxemb.cluster.preflight import NO_VOCABULARY
from jaxemb.config import TrainConfig, is_tokenizer_file
from jaxemb.errors import JaxembError

_MANY_STEPS = 1_000_000
_MOST_WORDS, _TOKENS = 10_000_000, 2_000_000
_WORDS_FOR_SUBWORDS, _TOKENS_FOR_SUBWORDS = 1000, 500_000
_LINE, _DOCUMENT = 25, 2500  # In words.


def made_up_corpus(config: TrainConfig) -> tuple[TrainConfig, Iterator[str]]:
    """The settings to read it with, and its lines."""
    changes: dict[str, Any] = {"epochs": None, "steps": config.steps or _MANY_STEPS, "min_count": 1}
    is_new = not (is_tokenizer_file(config.tokenizer) or config.warm_start)
    if (is_new or not config.running_text) and not config.max_vocab:
        raise JaxembError(f"{NO_VOCABULARY} Set max_vocab, or give --corpus files on this machine.")
    if not config.running_text:
        if (words := config.max_vocab or 0) > _MOST_WORDS:
            raise JaxembError(f"A stand-in has at most {_MOST_WORDS:,} words. Lower max_vocab.")
        return dataclasses.replace(config, tokenizer="whitespace", **changes), made_up_lines(words)
    changes |= {"rows": vars(config)["rows"] or config.max_vocab} if is_new else {}
    lines = made_up_lines(_WORDS_FOR_SUBWORDS, _TOKENS_FOR_SUBWORDS)
    return dataclasses.replace(config, **changes), lines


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
