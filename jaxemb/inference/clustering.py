"""Groups vectors of length 1 by Ward's method, into as many groups as stand clearly apart."""

import numpy as np
from jaxtyping import Float, Int
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist, squareform

_MOST_GROUPS = 8
_LEAST_SILHOUETTE = 0.35  # With BERT, words of one meaning such as "oxygen" stay below it.
_LARGEST_TREE = 2000  # It takes memory for every pair.
_ROUNDING = 1e-4  # Vectors that are nearer than this are the same one.


def group(vectors: Float[np.ndarray, "N D"], groups: int | None) -> Int[np.ndarray, " N"]:
    """Each vector's group. The largest is 0."""
    if len(vectors) < 2:
        return np.zeros(len(vectors), int)
    drawn = np.sort(np.random.default_rng(0).permutation(len(vectors))[:_LARGEST_TREE])
    found = _cut_tree(vectors[drawn], groups)
    centres = means(vectors[drawn], found)
    labels = (np.vecdot(centres, centres) - 2 * vectors @ centres.T).argmin(axis=1)
    labels[drawn] = found
    _, firsts, sizes = np.unique(labels, return_index=True, return_counts=True)
    return np.lexsort([firsts, -sizes]).argsort()[labels]


def means(
    vectors: Float[np.ndarray, "N D"], labels: Int[np.ndarray, " N"]
) -> Float[np.ndarray, "G D"]:
    return np.stack([vectors[labels == label].mean(axis=0) for label in range(labels.max() + 1)])


def _cut_tree(vectors: Float[np.ndarray, "N D"], groups: int | None) -> Int[np.ndarray, " N"]:
    distances = pdist(vectors)
    distances[distances < _ROUNDING] = 0
    tree = linkage(distances, "ward")
    most = 1 + int(np.count_nonzero(tree[:, 2]))

    def cut(groups: int) -> Int[np.ndarray, " N"]:
        return fcluster(tree, min(groups, most), "maxclust") - 1

    if groups:
        return cut(groups)
    cosine_distances = squareform(distances**2 / 2)
    best, chosen = _LEAST_SILHOUETTE, cut(1)
    for labels in map(cut, range(2, min(_MOST_GROUPS, most) + 1)):
        if (score := silhouette(cosine_distances, labels)) > best:
            best, chosen = score, labels
    return chosen


def silhouette(distances: Float[np.ndarray, "N N"], labels: Int[np.ndarray, " N"]) -> float:
    """The mean of (b - a) / max(a, b) (Rousseeuw 1987), where one that is alone counts 0.

    a is a point's mean distance to the rest of its group, and b that to the nearest other group.
    """
    members = labels[:, None] == np.arange(labels.max() + 1)
    sizes, totals = members.sum(axis=0), distances @ members
    own = totals[members] / np.maximum(sizes[labels] - 1, 1)
    other = np.where(members, np.inf, totals / sizes).min(axis=1)
    widths = (other - own) / np.maximum(np.maximum(own, other), np.finfo(float).tiny)
    return float(np.where(sizes[labels] > 1, widths, 0).mean())
