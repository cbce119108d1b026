"""k-means by Lloyd's (1982) steps, from a k-means++ start (Arthur and Vassilvitskii, 2007).

    label_i = argmin_j |x_i - c_j|^2,      c_j = the mean of the x_i with label j

scikit-learn's `KMeans` takes the same steps. But it warns when a cluster ends up empty, as it does
among rows that all but coincide, and a filter on that warning would act on every thread.
"""

import numpy as np
from sklearn.cluster import kmeans_plusplus

from scalegp._runtime.memory import spans
from scalegp._runtime.threads import serial_blas

_START_ROWS_PER_CENTRE = 4
_MOST_STEPS = 8
# The centres have settled once their summed squared moves are this share of a column's variance.
_SETTLED = 1e-4
_DISTANCES_AT_ONCE = 2**16  # so that they stay in the processor's cache


def _nearest_centres(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Labels (n,), from `|c|^2 - 2 x'c`: the squared distance, less the `|x|^2` that all share."""
    squared_norms = np.einsum("ij,ij->i", centres, centres)
    directions = -2 * centres.T
    labels = np.empty(len(points), np.int64)
    for part in spans(len(points), max(_DISTANCES_AT_ONCE // len(centres), 64)):
        distances = points[part] @ directions
        distances += squared_norms
        labels[part] = distances.argmin(1)
    return labels


def _means(points: np.ndarray, labels: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The mean (k, d) of each cluster. An empty one keeps its centre."""
    sizes = np.bincount(labels, minlength=len(centres))[:, None]
    totals = np.column_stack([np.bincount(labels, column, len(centres)) for column in points.T])
    return np.divide(totals, sizes, out=centres.copy(), where=sizes > 0)


def cluster_labels(points: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Labels (n,) below `count` for points (n, d) in random order. Some labels may go unused."""
    with serial_blas():
        start_rows = points[: _START_ROWS_PER_CENTRE * count]
        centres, _ = kmeans_plusplus(start_rows, count, random_state=seed, n_local_trials=2)
        # Expanded squares lose their digits far from the origin.
        origin = points.mean(0)
        points = points - origin
        centres = centres - origin
        least_move = _SETTLED * points.var(0).mean()
        for _ in range(_MOST_STEPS):
            previous = centres
            centres = _means(points, _nearest_centres(points, centres), centres)
            if np.square(centres - previous).sum() <= least_move:
                break
        return _nearest_centres(points, centres)
