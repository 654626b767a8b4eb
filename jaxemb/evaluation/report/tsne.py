"""Vectors laid out on a plane by exact t-SNE (van der Maaten and Hinton 2008)."""

import numpy as np
from jaxtyping import Float

from jaxemb.vectors.table import principal_plane, unit

_PERPLEXITY = 20
_STEPS, _EARLY_STEPS, _EXAGGERATION = 400, 100, 12
_BISECTIONS = 30


def lay_out(vectors: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N 2"]:
    """Near vectors stay near, and long distances mean little. It takes memory for every pair."""
    vectors = unit(vectors - vectors.mean(axis=0))
    points = principal_plane(vectors).astype(np.float32)
    if len(points) < 5 or not points.any():
        return points
    wanted, rate = _affinities(vectors), max(len(points) / _EXAGGERATION, 10)
    points, velocity = points * (1e-4 / points.std()), np.zeros_like(points)
    for step in range(_STEPS):
        pull, momentum = (_EXAGGERATION, 0.5) if step < _EARLY_STEPS else (1, 0.9)
        kernel = 1 / (1 + _squared_distances(points))
        np.fill_diagonal(kernel, 0)
        forces = (pull * wanted - kernel / kernel.sum()) * kernel
        gradient = 4 * (forces.sum(axis=1, keepdims=True) * points - forces @ points)
        velocity = momentum * velocity - rate / pull**0.5 * gradient
        points = points + velocity
    return points


def _affinities(vectors: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N N"]:
    """Each point's Gaussian is as wide as gives it about so many neighbours."""
    size, distances = len(vectors), _squared_distances(vectors)
    np.fill_diagonal(distances, 1e6)
    distances -= distances.min(axis=1, keepdims=True)
    entropy = np.log(min(_PERPLEXITY, (size - 1) / 3))
    low, high = (np.full((size, 1), bound, np.float32) for bound in (-5, 15))
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        energies = np.minimum(np.exp(middle) * distances, 50)  # Tiny floats are slow.
        total = (shares := np.exp(-energies)).sum(axis=1, keepdims=True)
        too_wide = np.log(total) + np.sum(shares * energies, 1, keepdims=True) / total > entropy
        low, high = np.where(too_wide, middle, low), np.where(too_wide, high, middle)
    shares /= total
    return (shares + shares.T) / (2 * size)


def _squared_distances(points: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N N"]:
    squares = np.vecdot(points, points)
    return np.maximum(squares[:, None] + squares[None] - 2 * points @ points.T, 0)
