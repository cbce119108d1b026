"""Choosing the points of a Nyström basis."""

import warnings

import numpy as np
import torch
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from scalegp._numerics.threads import serial_openmp

ROWS_PER_LANDMARK = 16


def distinct_rows(points: Tensor) -> np.ndarray:
    """The index of the first of each set of equal rows, in order."""
    return np.sort(np.unique(points.numpy(), axis=0, return_index=True)[1])


def kmeans_landmarks(X: Tensor, coordinates: Tensor, count: int, seed: int) -> Tensor:
    """At most `count` means of the rows of X, clustered by their `coordinates`."""
    keep = distinct_rows(coordinates)
    if len(keep) <= count:
        return X[keep]
    X, space = X[keep], coordinates[keep].numpy()
    # One thread, because the order of threaded sums would change the last digits between runs.
    with serial_openmp(), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        start, _ = kmeans_plusplus(space[: 4 * count], count, random_state=seed, n_local_trials=2)
        labels = KMeans(count, init=start, max_iter=8, random_state=seed).fit(space).labels_
    members = torch.from_numpy(np.unique(labels, return_inverse=True)[1])
    sizes = members.bincount()
    return X.new_zeros(len(sizes), X.shape[1]).index_add_(0, members, X) / sizes[:, None]


def spacing(points: Tensor, coordinates: Tensor) -> np.ndarray:
    """For each column, the mean gap between a point and the one nearest in `coordinates`."""
    if len(points) == 1:
        return np.ones(points.shape[1])
    nearest = torch.cdist(coordinates, coordinates).fill_diagonal_(torch.inf).argmin(1)
    return (points - points[nearest]).abs().mean(0).clamp_min(1e-3).numpy()
