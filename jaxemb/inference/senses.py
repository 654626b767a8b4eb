"""The sentences that hold a word, clustered by the word's vector in each, with Ward's method."""

import functools
import logging
import os
import unicodedata
from collections.abc import Iterable
from typing import TypedDict

import numpy as np
import regex
from jaxtyping import Float, Int

from jaxemb.data.passages import file_texts
from jaxemb.errors import JaxembError, UnknownWordError, check_not_table, check_string, excerpt
from jaxemb.inference.alignment import Text, Use, given_words, locate_words
from jaxemb.inference.embedding import Embedder, embed_uses
from jaxemb.io.paths import PathLike, display_name, local_path
from jaxemb.io.reading import Decoding
from jaxemb.tokenizers.words import get_tokenizer
from jaxemb.vectors.table import unit

_PART_OF_COMPOUNDS = regex.compile(r"\p{Han}{2,}")
_SHALLOW = 3  # Layers.
_MOST_GROUPS = 8
_LEAST_SILHOUETTE = 0.35  # With BERT, words of one meaning such as "oxygen" stay below it.
_LARGEST_TREE = 2000  # It takes memory for every pair.
_ROUNDING = 1e-4  # Vectors that are nearer than this are the same one.

Vectors = Float[np.ndarray, "N D"]
Labels = Int[np.ndarray, " N"]

log = logging.getLogger(__name__)


class Sense(TypedDict):
    """The word is `sentence[start:end]`. `score` is its cosine to its group's mean."""

    sentence: str
    group: int
    score: float
    index: int  # Among all the texts, from 0.
    start: int
    end: int


def find_uses(
    word: str, texts: PathLike | Iterable[Text], decoding: Decoding, text_field: str | None = None
) -> dict[int, Use]:
    """Each text of a list or a file that holds `word`, by its index."""
    name, uses, count = "those given", {}, 0
    if isinstance(texts, str | os.PathLike):
        path = local_path(texts)
        texts, name = file_texts(path, decoding, text_field), display_name(path)
    check_not_table(texts, "The sentences")
    check_string(word, "The word")
    if not (word := word.strip()):
        raise JaxembError("The word is empty.")
    for count, text in enumerate(texts, 1):
        if use := find_use(word, text if isinstance(text, str) else " ".join(given_words(text))):
            uses[count - 1] = use
    if not uses:
        raise JaxembError(f"No sentence of {name} holds {excerpt(word)} as a word by itself.")
    if len(uses) < count:
        log.info(f"{excerpt(word)} is in {len(uses):,} of {count:,} texts")
    return uses


def find_use(word: str, text: str) -> Use | None:
    """The first place where `word` stands by itself, in any case and encoding of its accents.

    Chinese of two or more characters also counts inside one longer word, as 苹果 in 苹果公司.
    """
    forms, folded = _encodings(word), text.casefold()
    if not any(form.casefold() in folded for form in forms):
        return None
    starts, stops = locate_words(text, get_tokenizer("words")).spans.T
    pattern = "|".join(map(regex.escape, forms))
    for match in regex.finditer(pattern, text, regex.I | regex.F, overlapped=True):
        start, stop = match.span()
        inside = _PART_OF_COMPOUNDS.fullmatch(word) and ((starts <= start) & (stop <= stops)).any()
        if inside or (start in starts and stop in stops):
            return Use(text, start, stop)
    return None


def group_uses(
    embedder: Embedder, uses: dict[int, Use], *, groups: int | None, layer: int | None
) -> tuple[list[Sense], Vectors]:
    """A record for each use, and its vector, of length 1."""
    if groups is not None and not 1 <= groups <= len(uses):
        raise JaxembError(f"--groups is {groups}, and must be from 1 to the {len(uses)} sentences.")
    vectors = _unit_vectors(embedder, list(uses.values()), layer)
    labels = cluster(vectors, groups)
    if groups is None and len(uses) > 1 and not labels.any():
        log.info("No clusters are clearly separate. Pass --groups K to split them anyway.")
    scores = np.vecdot(vectors, unit(_centroids(vectors, labels))[labels]).clip(-1, 1)
    records = zip(uses.items(), labels.tolist(), scores.tolist(), strict=True)
    senses = [
        Sense(sentence=text, group=label, score=score, index=index, start=start, end=stop)
        for (index, (text, start, stop)), label, score in records
    ]
    return senses, vectors


def by_group(senses: list[Sense]) -> list[list[Sense]]:
    """Each group's sentences, the most typical first."""
    groups: list[list[Sense]] = [[] for _ in range(1 + max(sense["group"] for sense in senses))]
    for sense in sorted(senses, key=lambda sense: -sense["score"]):
        groups[sense["group"]].append(sense)
    return groups


def in_context(sense: Sense, reach: int) -> tuple[str, str, str]:
    """What stands before the word, the word, and what follows, each cut to `reach` characters."""
    text, start, stop = sense["sentence"], sense["start"], sense["end"]
    before = text[:start] if start <= reach else "…" + text[start - reach : start]
    after = text[stop:] if len(text) - stop <= reach else text[stop : stop + reach] + "…"
    return before, text[start:stop], after


def cluster(vectors: Vectors, groups: int | None) -> Labels:
    """Each unit vector's group, of as many as stand clearly apart by default. The largest is 0."""
    if len(vectors) < 2:
        return np.zeros(len(vectors), int)
    drawn = np.sort(np.random.default_rng(0).permutation(len(vectors))[:_LARGEST_TREE])
    found = _cut_tree(vectors[drawn], groups)
    centres = _centroids(vectors[drawn], found)
    labels = (np.vecdot(centres, centres) - 2 * vectors @ centres.T).argmin(axis=1)
    labels[drawn] = found
    _, firsts, sizes = np.unique(labels, return_index=True, return_counts=True)
    return np.lexsort([firsts, -sizes]).argsort()[labels]


def silhouette(distances: Float[np.ndarray, "N N"], labels: Labels) -> float:
    """The mean of (b - a) / max(a, b) (Rousseeuw 1987), where one that is alone counts 0.

    a is a point's mean distance to the rest of its group, and b that to the nearest other group.
    """
    members = labels[:, None] == np.arange(labels.max() + 1)
    sizes, totals = members.sum(axis=0), distances @ members
    own = totals[members] / np.maximum(sizes[labels] - 1, 1)
    other = np.where(members, np.inf, totals / sizes).min(axis=1)
    widths = (other - own) / np.maximum(np.maximum(own, other), np.finfo(float).tiny)
    return float(np.where(sizes[labels] > 1, widths, 0).mean())


@functools.lru_cache(maxsize=1)  # One word is sought in every line of a file.
def _encodings(word: str) -> tuple[str, ...]:
    normalized = (unicodedata.normalize(form, word) for form in ("NFC", "NFD"))
    return tuple(dict.fromkeys([word, *normalized]))


def _unit_vectors(embedder: Embedder, uses: list[Use], layer: int | None) -> Vectors:
    if layer is None:
        # A deep model's last layer serves its training task. GPT-2's hardly tells meanings apart.
        layer = -2 if embedder([], "word", "all").vectors.shape[1] > _SHALLOW + 1 else -1
    found, known = zip(*embed_uses(embedder, uses, layer), strict=True)
    word = excerpt(uses[0].text[uses[0].start : uses[0].stop])
    if not (vectors := unit(np.stack(found))).any():
        raise UnknownWordError(f"The model has no vector for {word}.")
    if not any(known):
        log.warning("The model does not know %s, so the groups follow its contexts alone.", word)
    return vectors


def _centroids(vectors: Vectors, labels: Labels) -> Float[np.ndarray, "G D"]:
    return np.stack([vectors[labels == label].mean(axis=0) for label in range(labels.max() + 1)])


def _cut_tree(vectors: Vectors, groups: int | None) -> Labels:
    # SciPy takes longer to import than most queries take.
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import pdist, squareform

    distances = pdist(vectors)
    distances[distances < _ROUNDING] = 0
    tree = linkage(distances, "ward")
    most = 1 + int(np.count_nonzero(tree[:, 2]))

    def cut(groups: int) -> Labels:
        return fcluster(tree, min(groups, most), "maxclust") - 1

    if groups:
        return cut(groups)
    cosine_distances = squareform(distances**2 / 2)
    best, chosen = _LEAST_SILHOUETTE, cut(1)
    for labels in map(cut, range(2, min(_MOST_GROUPS, most) + 1)):
        if (score := silhouette(cosine_distances, labels)) > best:
            best, chosen = score, labels
    return chosen
