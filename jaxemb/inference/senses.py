"""The sentences that hold a word, grouped by the word's vector in each."""

import logging
from collections.abc import Iterable, Iterator
from typing import TypedDict

import numpy as np
from jaxtyping import Float

from jaxemb.errors import JaxembError, UnknownWordError, check_string, excerpt
from jaxemb.inference.embedding import Embedder, Text, given_words
from jaxemb.inference.uses import Use, embed_uses, find_use
from jaxemb.progress import Meter
from jaxemb.vectors.table import unit

_SHALLOW = 3  # Layers.

log = logging.getLogger(__name__)


class Sense(TypedDict):
    """The word is `sentence[start:end]`. `score` is its cosine to its group's mean."""

    sentence: str
    group: int
    score: float
    index: int  # Among all the texts, from 0.
    start: int
    end: int


def find_uses(word: str, texts: Iterable[Text], name: str) -> dict[int, Use]:
    """Each text that holds `word`, by its index."""
    check_string(word, "The word")
    if not (word := word.strip()):
        raise JaxembError("The word is empty.")
    uses, count = {}, 0
    for count, text in enumerate(_as_strings(texts), 1):
        if use := find_use(word, text):
            uses[count - 1] = use
    if not uses:
        raise JaxembError(f"No sentence of {name} holds {excerpt(word)} as a word by itself.")
    if len(uses) < count:
        log.info("%s is in %s of %s texts", excerpt(word), f"{len(uses):,}", f"{count:,}")
    return uses


def _as_strings(texts: Iterable[Text]) -> Iterator[str]:
    return (text if isinstance(text, str) else " ".join(given_words(text)) for text in texts)


def group_uses(
    embedder: Embedder, uses: dict[int, Use], *, groups: int | None, layer: int | None
) -> tuple[list[Sense], Float[np.ndarray, "N D"]]:
    """A record for each use, and its vector, of length 1."""
    from jaxemb.inference import clustering

    if groups is not None and not 1 <= groups <= len(uses):
        raise JaxembError(f"--groups is {groups}, and must be from 1 to the {len(uses)} sentences.")
    vectors = _unit_vectors(
        embedder, list(uses.values()), _usual(embedder) if layer is None else layer
    )
    labels = clustering.group(vectors, groups)
    if groups is None and len(uses) > 1 and not labels.any():
        log.info("No groups stand clearly apart. --groups K parts the sentences all the same.")
    scores = np.vecdot(vectors, unit(clustering.means(vectors, labels))[labels]).clip(-1, 1)
    senses = [
        Sense(sentence=text, group=label, score=score, index=index, start=start, end=stop)
        for (index, (text, start, stop)), label, score in zip(
            uses.items(), labels.tolist(), scores.tolist(), strict=True
        )
    ]
    return senses, vectors


def _usual(embedder: Embedder) -> int:
    """A deep model's last layer serves its training task. GPT-2's hardly tells meanings apart."""
    return -2 if embedder([], "word", "all").vectors.shape[1] > _SHALLOW + 1 else -1


def _unit_vectors(embedder: Embedder, uses: list[Use], layer: int) -> Float[np.ndarray, "N D"]:
    found = []
    with Meter("embedding", total=len(uses)) as meter:
        for one in embed_uses(embedder, uses, layer):
            found.append(one)
            meter.update(len(found), f"{len(found):,} sentences")
    vectors = unit(np.stack([one.vector for one in found]))
    word = excerpt(uses[0].text[uses[0].start : uses[0].stop])
    if not vectors.any():
        raise UnknownWordError(f"The model has no vector for {word}.")
    if not any(one.known for one in found):
        log.warning("The model does not know %s, so the groups follow its contexts alone.", word)
    return vectors


def in_context(sense: Sense, reach: int) -> tuple[str, str, str]:
    """What stands before the word, the word, and what follows, each cut to `reach` characters."""
    text, start, stop = sense["sentence"], sense["start"], sense["end"]
    before = text[:start] if start <= reach else "…" + text[start - reach : start]
    after = text[stop:] if len(text) - stop <= reach else text[stop : stop + reach] + "…"
    return before, text[start:stop], after


def by_group(senses: list[Sense]) -> list[list[Sense]]:
    """Each group's sentences, the most typical first."""
    groups: list[list[Sense]] = [[] for _ in range(1 + max(sense["group"] for sense in senses))]
    for sense in sorted(senses, key=lambda sense: -sense["score"]):
        groups[sense["group"]].append(sense)
    return groups
