"""Word in Context: two uses mean the same if their cosine is above a threshold.

No pair's label has a say in the threshold or the layer that it is scored with.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxemb.embedding.pooling import Embedder
from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Score, SectionScore
from jaxemb.polysemy.uses import embed_uses
from jaxemb.polysemy.wic_files import Pair
from jaxemb.progress import Meter

_FOLDS = 10
_DECIMALS = 9  # So that a threshold never falls between two roundings of one cosine.


class Measured(NamedTuple):
    """Pairs, by their cosine in each layer."""

    cosines: Float[np.ndarray, "N L"]
    same: Bool[np.ndarray, " N"]
    places: Int[np.ndarray, " N"]  # In their file.

    def where(self, chosen: Bool[np.ndarray, " N"]) -> "Measured":
        return Measured._make(field[chosen] for field in self)


class Rule(NamedTuple):
    thresholds: Float[np.ndarray, " L"]
    layer: int  # The best of them.

    def right(self, pairs: Measured) -> Bool[np.ndarray, "N L"]:
        return (pairs.cosines > self.thresholds) == pairs.same[:, None]


class Exam(NamedTuple):
    file: str
    pairs: list[Pair]
    training_file: str = ""
    training: list[Pair] | None = None


def with_training(task: Exam, file: str, pairs: list[Pair]) -> Exam:
    """Leaves out any training pair that is also scored."""
    scored = {frozenset(pair[:2]) for pair in task.pairs}
    if not (others := [pair for pair in pairs if frozenset(pair[:2]) not in scored]):
        raise JaxembError(
            f"Every pair of {file} is also in {task.file}, so it cannot choose the threshold. "
            "Leave out --wic-train, and it is chosen by cross-validation."
        )
    return task._replace(training_file=file, training=others)


def fit(pairs: Measured) -> Rule:
    """The thresholds that get the most pairs right. Each lies midway between two cosines."""
    thresholds = []
    for cosines in pairs.cosines.T:
        values, ranks = np.unique(cosines, return_inverse=True)
        gains = np.append(0, np.bincount(ranks, np.where(pairs.same, -1, 1)).cumsum())
        cuts = np.concatenate([[-2], (values[1:] + values[:-1]) / 2, [1]])
        thresholds.append(cuts[gains.argmax()])
    rule = Rule(np.array(thresholds), 0)
    return rule._replace(layer=int(rule.right(pairs).sum(axis=0).argmax()))


def cross_validated(pairs: Measured) -> Iterator[tuple[Rule, Measured]]:
    """Each fold, with the rule that the others give. The folds have like shares of each label."""
    folds = pairs.same.argsort(kind="stable").argsort() % _FOLDS
    for fold in np.unique(folds):
        yield fit(pairs.where(folds != fold)), pairs.where(folds == fold)


def score_wic(embedder: Embedder, task: Exam) -> tuple[Score, Float[np.ndarray, " N"]]:
    """The accuracy at the layer that the training pairs prefer, with a section for each layer.

    Also whether each pair was right, which is NaN if it was not scored.
    """
    scored = _measure(embedder, task.pairs, task.file)
    training = _measure(embedder, task.training, task.training_file) if task.training else scored
    covered, total = len(scored.same), len(task.pairs)
    row = Score(file=task.file, metric="accuracy", score=None, covered=covered, total=total)
    right = np.full(total, np.nan)
    if not covered or len(training.same) < 2:
        return row, right
    whole = fit(training)
    parts = [(whole, scored)] if task.training else list(cross_validated(scored))
    for rule, part in parts:
        right[part.places] = rule.right(part)[:, rule.layer]
    row["score"] = float(np.nanmean(right))
    row["layer"], row["threshold"] = whole.layer, float(whole.thresholds[whole.layer])
    row["chosen_on"] = task.training_file or "cross-validation"
    by_layer = np.concatenate([rule.right(part) for rule, part in parts]).mean(axis=0)
    row["sections"] = [
        SectionScore(section=f"layer {layer}", score=score, covered=covered, total=total)
        for layer, score in enumerate(by_layer.tolist())
    ]
    return row, right


def _measure(embedder: Embedder, pairs: list[Pair], file: str) -> Measured:
    """Those whose two words the model knows."""
    found = embed_uses(embedder, (use for pair in pairs for use in pair[:2]), "all")
    cosines, places = [], []
    with Meter(f"embedding {file}", total=len(pairs)) as meter:
        for done, (first, second) in enumerate(zip(found, found, strict=True), 1):
            if first.known and second.known:
                cosines.append(_cosines(first.vector, second.vector))
                places.append(done - 1)
            meter.update(done, f"{done:,} pairs")
    same = np.array([pairs[place].same for place in places], bool)
    return Measured(np.array(cosines), same, np.array(places, int))


def _cosines(a: Float[np.ndarray, "L D"], b: Float[np.ndarray, "L D"]) -> Float[np.ndarray, " L"]:
    a, b = a.astype(np.float64), b.astype(np.float64)
    lengths = np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))
    return (np.vecdot(a, b) / np.where(lengths > 0, lengths, 1)).round(_DECIMALS)
