"""What every evaluation returns, and how it finds a benchmark's words."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

from jaxemb.text.tokenizers import fold


class SectionScore(TypedDict):
    section: str
    score: float | None
    covered: int
    total: int


class Score(TypedDict):
    """`score` is over the `covered` items, whose words all have vectors, and None if undefined.

    Perplexity alone is over all items: a token that is not covered is scored as `<unk>`.
    """

    file: str
    metric: str
    score: float | None
    covered: int
    total: int
    sections: NotRequired[list[SectionScore]]
    context: NotRequired[int]
    stride: NotRequired[int]
    layer: NotRequired[int]
    threshold: NotRequired[float]
    chosen_on: NotRequired[str]
    cut: NotRequired[int]


def folded_rows(words: Sequence[str]) -> dict[str, int]:
    """Each folded word's row. Of `Paris` and `paris`, the commoner one stands for both."""
    return {fold(words[row]): row for row in reversed(range(len(words)))}
