"""Linear models on a frozen model's vectors.

A classifier starts from logistic regression. Under a random head, the first steps distort the
model's features, and a short run ends before the head has caught up (Kumar et al. 2022).

`compare` ranks models by ridge regression, which it scores by cross-validation.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import threadpoolctl
from jaxtyping import Bool, Float, Int

from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Compared, Measure, judge, shared_items
from jaxemb.finetuning.files.examples import Example, Examples
from jaxemb.inference.embedding import Embedder, embed_batches
from jaxemb.progress import Meter
from jaxemb.task import Task
from jaxemb.vectors.table import unit

Features = Float[np.ndarray, "N F"]

SPREAD = 0.25  # That of standardised features. Within it tanh is nearly linear.

_MOST_EXAMPLES = 10_000
# scikit-learn's C for centred vectors of length 1, the strongest penalty first.
_INVERSE_PENALTIES = (0.3, 3, 30, 300)
_ITERATIONS = 60

_FOLDS = 5
_RIDGE_PENALTIES = np.logspace(-4, 2, 13)  # For each example.

log = logging.getLogger(__name__)


class LinearProbe(NamedTuple):
    """Its logits are activation((features - centre) * scale) @ weights.T + bias."""

    centre: Float[np.ndarray, " F"]
    scale: Float[np.ndarray, " F"]
    weights: Float[np.ndarray, "C F"]
    bias: Float[np.ndarray, " C"]


def fit_probe(
    task: Task,
    features: Features,
    dev: Float[np.ndarray, "M F"],
    targets: np.ndarray,
    activation: Callable[[np.ndarray], np.ndarray],
    score: Callable[[np.ndarray], float],
    show_progress: bool = False,
) -> LinearProbe:
    """The one whose logits for `dev` get the best `score`, over some penalties and two scalings."""
    centre, variances = features.mean(axis=0), features.var(axis=0)
    usual = variances.mean() or np.float32(1)
    # A few of GPT-2's features dwarf the rest. In other models the weak ones are mostly noise.
    scales = SPREAD / np.sqrt([np.full_like(variances, usual), variances + usual / 1000])
    fits = (
        LinearProbe(centre, scale, *found)
        for scale in scales
        for found in logistic_regressions(task, activation((features - centre) * scale), targets)
    )
    import scipy.optimize  # noqa: F401  # Only a BLAS that is loaded can be limited.

    scored = []
    # NumPy's and SciPy's threads spin as they wait, which takes minutes beside a busy core.
    with (
        threadpoolctl.threadpool_limits(1, "blas"),
        Meter("linear probe", total=2 * len(_INVERSE_PENALTIES), visible=show_progress) as meter,
    ):
        for one in fits:
            logits = activation((dev - centre) * one.scale) @ one.weights.T + one.bias
            scored.append((score(logits), one))
            meter.update(len(scored), f"{len(scored)} fits")
    return max(scored, key=lambda pair: pair[0])[1]


def subsample(targets: np.ndarray, rng: np.random.Generator) -> Int[np.ndarray, " M"]:
    """Of a large file, some examples that take in every label."""
    if len(targets) <= _MOST_EXAMPLES:
        return np.arange(len(targets))
    firsts = targets.argmax(axis=0) if targets.ndim > 1 else np.unique(targets, True)[1]
    return np.union1d(firsts, rng.choice(len(targets), _MOST_EXAMPLES, replace=False))


def logistic_regressions(
    task: Task, inputs: Features, targets: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The weights and the bias under each penalty, by L-BFGS on the task's own loss."""
    from scipy import optimize, special  # Queries of a table import this module, and no SciPy.

    classes, width = len(task.labels), inputs.shape[1]
    by_label = np.array(task.class_weights or np.ones(classes), np.float32)
    if is_multilabel := targets.ndim > 1:
        truth, emphasis = targets.astype(np.float32), np.where(targets, by_label, np.float32(1))
    else:
        truth, emphasis = np.eye(classes, dtype=np.float32)[targets], by_label[targets, None]

    def unflatten(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        flat = flat.astype(np.float32)
        return flat[classes:].reshape(classes, width), flat[:classes]

    def objective(flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        weights, bias = unflatten(flat)
        logits = inputs @ weights.T + bias
        if is_multilabel:
            losses, shares = np.logaddexp(0, logits) - truth * logits, special.expit(logits)
        else:
            logs = special.log_softmax(logits, axis=1)
            losses, shares = -truth * logs, np.exp(logs)
        errors = emphasis * (shares - truth)
        loss = np.sum(emphasis * losses, dtype=float)
        loss += penalty / 2 * np.sum(weights**2, dtype=float)
        gradient = np.append(errors.sum(axis=0), errors.T @ inputs + penalty * weights)
        return loss / len(inputs), gradient.astype(float) / len(inputs)

    flat, options = np.zeros(classes * (width + 1)), {"maxiter": _ITERATIONS}
    for inverse in _INVERSE_PENALTIES:
        penalty = width * SPREAD**2 / inverse
        flat = optimize.minimize(objective, flat, (penalty,), "L-BFGS-B", True, options=options).x
        yield unflatten(flat)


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
            outcomes[name][shared] = _cross_validated(features[shared], targets[shared], scores)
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
    return [items[n] for n in chosen]


def _features(
    embedder: Embedder, items: list[Example], name: str
) -> tuple[Features, Bool[np.ndarray, " N"]]:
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


def _cross_validated(
    features: Features, targets: np.ndarray, scores: bool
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
    features: Features,
    wanted: Float[np.ndarray, "N C"],
    asked: Float[np.ndarray, "M F"],
    penalties: Float[np.ndarray, " P"] = _RIDGE_PENALTIES,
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
