"""A validation set from the training file: seeded, stratified, and with no text on both sides."""

import itertools
import logging
import random
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt32

from jaxemb.errors import JaxembError
from jaxemb.finetuning.files.examples import Example, Examples
from jaxemb.tokenizers.words import fold

Group = list[int]  # The numbers of examples that go to the same side.

_SHARE, _SHARE_OF_FEW, _ENOUGH, _MOST = 0.1, 0.2, 100, 5000
_FEWEST = 8  # Examples in all.
_RECOGNISED = 0.9  # The share of the training texts by which their file is known again.

log = logging.getLogger(__name__)


def hold_out(task: str, examples: Examples, seed: int) -> tuple[Examples, Examples]:
    """The examples to train on, and those to validate on. Every label stays among the first."""
    items = examples.items
    size = min(max(_SHARE * len(items), min(_SHARE_OF_FEW * len(items), _ENOUGH)), _MOST)
    groups, promise = _groups(task, items, size)
    labels = [_labels(task, one) for one in items]
    left = Counter(itertools.chain.from_iterable(labels))

    def stratum(group: Group) -> Any:
        """A rating, or else the rarest label."""
        if isinstance(target := items[group[0]].target, float):
            return target
        return min(((left[label], label) for n in group for label in labels[n]), default=(0,))

    # Taking groups at even intervals of this order gives each stratum its share, within one group.
    random.Random(seed).shuffle(groups)
    groups.sort(key=stratum)
    share, owed, held = size / max(sum(map(len, groups)), 2 * size), 0.0, set[int]()
    for group in groups:
        owed += share * len(group)
        own = Counter(label for n in group for label in labels[n])
        if 2 * owed >= len(group) and all(left[label] > own[label] for label in own):
            held.update(group)
            left.subtract(own)
            owed -= len(group)
    if len(items) < _FEWEST or len(held) < 2:
        raise JaxembError(
            f"{examples.name} has too few different examples to hold some out for validation. "
            "Add more, or give --dev."
        )
    log.info(
        "There is no --dev, so %s of the %s examples in %s are held out for validation, "
        "chosen by --seed %d. %s",
        *(f"{len(held):,}", f"{len(items):,}", examples.name, seed, promise),
    )
    training = examples._replace(items=[one for n, one in enumerate(items) if n not in held])
    return training, _held_out(examples, [items[n] for n in sorted(held)])


def fingerprints(examples: Examples) -> UInt32[np.ndarray, " N"]:
    """What a run keeps of its training examples, since it may be shared and their texts not."""
    return np.array([zlib.crc32(ascii(one.texts).encode()) for one in examples.items], np.uint32)


def unseen_part(examples: Examples, trained_on: UInt32[np.ndarray, " M"]) -> Examples | None:
    """Of a run's training file, the rows that were held out or are new. None for any other."""
    is_seen = np.isin(own := fingerprints(examples), trained_on)
    if is_seen.all() or np.isin(trained_on, own).mean() < _RECOGNISED:
        return None
    return _held_out(examples, list(itertools.compress(examples.items, ~is_seen)))


def _held_out(examples: Examples, items: list[Example]) -> Examples:
    return examples._replace(name=f"{examples.name} (held out)", items=items)


def _labels(task: str, example: Example) -> Sequence[Any]:
    if task in ("multilabel", "tag"):
        return sorted({*example.target})
    if task == "qa":
        return [bool(example.target)]
    return [example.target] if task in ("classify", "entail", "choice") else []


def _groups(task: str, items: list[Example], size: float) -> tuple[list[Group], str]:
    """Those that fit in `size`, and a sentence that says what keeps their examples together."""

    def by(keys: Iterable[Sequence[str]]) -> list[Group]:
        return [group for group in _connected(keys) if len(group) <= size]

    if task == "embed" and isinstance(items[0].target, str):
        classes = Counter(one.target for one in items)
        if len(classes) > size / 2:  # A share of each would leave its texts without partners.
            keys = ([*one.texts, f"\0{one.target}"] for one in items)
            return by(keys), "No text or class is in both sets."
    if task in ("qa", "choice"):  # Questions and options may be stock phrases.
        return by([one.texts[task == "qa"]] for one in items), "No context is in both sets."
    texts = [[" ".join(one.texts)] if task == "tag" else one.texts for one in items]
    groups = by(texts)
    if len(texts[0]) == 1 or 2 * sum(map(len, groups)) >= len(items):
        return groups, "No text is in both sets."
    side = max((0, 1), key=lambda n: len({own[n] for own in texts}))
    kept, other = ("second", "first") if side else ("first", "second")
    promise = f"No {kept} text is in both sets. The {other} texts recur too often to separate."
    return by([own[side]] for own in texts), promise


def _connected(texts: Iterable[Sequence[str]]) -> list[Group]:
    """Examples that share a text, whatever its case and spacing, and those that share with them."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    firsts: dict[str, int] = {}
    links = [
        (number, firsts.setdefault(" ".join(fold(text).split()), number))
        for number, own in enumerate(texts)
        for text in own
    ]
    shape = (links[-1][0] + 1,) * 2
    graph = coo_array(([True] * len(links), tuple(zip(*links, strict=True))), shape)
    groups = defaultdict[int, Group](list)
    for number, component in enumerate(connected_components(graph, directed=False)[1].tolist()):
        groups[component].append(number)
    return list(groups.values())
