"""The variance that a gap or a new level adds to a prediction."""

from collections.abc import Callable

import numpy as np

from scalegp._data.gaps import N_STAND_INS, Gaps
from scalegp._runtime.memory import chunk_rows, spans


def doubt(
    gaps: Gaps, X: np.ndarray, mean: np.ndarray, mean_at: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """How far, squared, the mean moves when the gaps of X (n, D) take values that they might have.

    `mean` (n, ...) is that with the gaps filled, and `mean_at` gives it for complete rows.
    """
    variance = np.zeros(mean.shape)
    incomplete = np.flatnonzero(np.isnan(X).any(axis=1))
    for part in spans(len(incomplete), chunk_rows(N_STAND_INS * X.shape[1])):
        rows = incomplete[part]
        points = gaps.stand_ins(X[rows]).reshape(-1, X.shape[1])
        means = mean_at(points).reshape(N_STAND_INS, *mean[rows].shape)
        variance[rows] = gaps.variance(X[rows], means, mean[rows])
    return variance


def imputation_covariance(
    gaps: Gaps,
    X: np.ndarray,
    mean: np.ndarray,
    mean_at: Callable[[np.ndarray], np.ndarray],
    new_levels: np.ndarray,
) -> np.ndarray:
    """(n, n), with that variance on its diagonal. A new level moves all of its rows together.

    `new_levels` (n,) is the same for rows of the same new levels, and -1 for rows of none.
    """
    variance = doubt(gaps, X, mean, mean_at)
    covariance = np.zeros((len(X), len(X)))
    rows = np.flatnonzero(new_levels >= 0)
    if len(rows):
        points = gaps.stand_ins(X[rows]).reshape(-1, X.shape[1])
        moves = mean_at(points).reshape(N_STAND_INS, -1) - mean[rows]
        moves *= np.sqrt(variance[rows]) / (np.linalg.norm(moves, axis=0) + 1e-300)
        is_same_level = new_levels[rows, None] == new_levels[rows]
        covariance[np.ix_(rows, rows)] = moves.T @ moves * is_same_level
    np.fill_diagonal(covariance, variance)
    return covariance
