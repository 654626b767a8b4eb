"""A frozen probe: ridge regression on the texts' vectors, scored by cross-validation."""

import logging
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float

from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Compared, Measure, judge, shared_items
from jaxemb.finetuning.files.examples import Example, Examples
from jaxemb.inference.embedding import Embedder, embed_batches
from jaxemb.progress import Meter
from jaxemb.vectors.table import unit

_FOLDS = 5
_PENALTIES = np.logspace(-4, 2, 13)  # For each example.

log = logging.getLogger(__name__)


def probe(
    embedders: Mapping[str, Embedder], examples: Examples, *, scores: bool, most: int
) -> dict[str, Compared]:
    """Every model's probe learns from, and is scored on, the same examples. `scores` are ranked."""
    items = _distinct_sample(examples, most)
    if len(items) < _FOLDS:
        raise JaxembError(
            f"A probe needs {_FOLDS} distinct examples, and {examples.name} has fewer."
        )
    targets = np.array([item.target for item in items])
    found = {name: _features(embedder, items, name) for name, embedder in embedders.items()}
    shared = shared_items({name: known for name, (_, known) in found.items()})
    outcomes = {name: np.full(len(items), np.nan) for name in found}
    for name, (features, known) in found.items():
        if known.any() and shared.sum() >= _FOLDS:
            outcomes[name][shared] = cross_validated(
                features[shared], targets[shared], scores=scores
            )
    ratings = targets if scores else None
    own = {name: int(known.sum()) for name, (_, known) in found.items()}
    return judge(Measure("probe", examples.name, len(examples.items), ratings), outcomes, own)


def _distinct_sample(examples: Examples, most: int) -> list[Example]:
    """A text that is repeated would be in two folds."""
    items = list({item.texts: item for item in examples.items}.values())
    chosen = np.sort(np.random.default_rng(0).permutation(len(items))[:most])
    if repeats := len(examples.items) - len(items):
        log.info("The probe leaves out %s repeated texts of %s.", f"{repeats:,}", examples.name)
    if len(chosen) < len(items):
        sizes = f"{most:,} of {len(items):,}"
        log.info("The probe takes %s examples. --probe-examples changes that.", sizes)
    return [items[place] for place in chosen]


def _features(
    embedder: Embedder, items: list[Example], name: str
) -> tuple[Float[np.ndarray, "N F"], Bool[np.ndarray, " N"]]:
    """Also whether the model knows half of the words in each of an example's texts."""
    texts, vectors, known = [text for item in items for text in item.texts], [], []
    with Meter(f"embedding with {name}", total=len(texts)) as meter:
        for batch in embed_batches(embedder, texts, None, -1):
            vectors.append(batch.vectors)
            each = np.split(batch.known, batch.lengths.cumsum())[:-1]
            known += [0 < len(words) <= 2 * words.sum() for words in each]
            if known:
                meter.update(len(known), f"{len(known):,} texts")
    sides = unit(np.concatenate(vectors)).reshape(len(items), len(items[0].texts), -1)
    u, v = sides[:, 0], sides[:, -1]
    features = np.hstack([u - v, np.abs(u - v), u * v]) if sides.shape[1] > 1 else u
    return features, np.asarray(np.reshape(known, sides.shape[:2]).all(axis=1))


def cross_validated(
    features: Float[np.ndarray, "N F"], targets: np.ndarray, *, scores: bool
) -> Float[np.ndarray, " N"]:
    """Each example's predicted score, or whether its label is right, by the other folds' fit."""
    labels = np.unique(targets, return_inverse=True)[1]
    wanted = targets[:, None] if scores else np.eye(labels.max() + 1)[labels]
    # The folds have like shares of each label, in whatever order the file has them.
    folds = np.lexsort([np.random.default_rng(0).random(len(labels)), labels]).argsort() % _FOLDS
    said = np.zeros(wanted.shape)
    for held in (folds == fold for fold in range(_FOLDS)):
        said[held] = ridge(features[~held], wanted[~held], features[held])
    return said[:, 0] if scores else (said.argmax(axis=1) == labels).astype(float)


def ridge(
    features: Float[np.ndarray, "N F"],
    wanted: Float[np.ndarray, "N C"],
    asked: Float[np.ndarray, "M F"],
    penalties: Float[np.ndarray, " P"] = _PENALTIES,
) -> Float[np.ndarray, "M C"]:
    """On standardised features, with the penalty that generalised cross-validation prefers."""
    size, middle = len(features), features.mean(axis=0, dtype=np.float64)
    spread = np.maximum(features.std(axis=0, dtype=np.float64), 1e-6)
    inputs, outputs = (features - middle) / spread, wanted - wanted.mean(axis=0)
    variances, axes = np.linalg.eigh(inputs.T @ inputs)
    along = axes.T @ (inputs.T @ outputs)
    shrunk = 1 / (variances + size * penalties[:, None])
    explained = (2 * shrunk - variances * shrunk**2) @ (along**2).sum(axis=1)
    errors = ((outputs**2).sum() - explained) / (size - 1 - shrunk @ variances) ** 2
    weights = axes @ (shrunk[errors.argmin(), :, None] * along)
    return (asked - middle) / spread @ weights + wanted.mean(axis=0)
