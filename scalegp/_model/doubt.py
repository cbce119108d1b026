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
