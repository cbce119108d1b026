"""Filling in the numbers that a kernel leaves open, from the training rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from scalegp._data.rows import ArrayRows, Rows
from scalegp._data.scaling import Scaling
from scalegp.backends._problem import SAMPLE_ROWS
from scalegp.kernels import RBF
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import bind


@dataclass(frozen=True)
class BoundKernel:
    """`covariance` acts on inputs that `scaling` has standardised, such as `rows`."""

    covariance: Covariance
    scaling: Scaling
    rows: Rows


def bind_to_rows(
    owner: BaseEstimator, kernel: Any, X: np.ndarray, y: np.ndarray | None, seed: int
) -> BoundKernel:
    """`kernel`, or else an RBF, with its missing numbers taken from X (n, d).

    `owner` is the estimator that knows the names of the columns.
    """
    if kernel is None:
        kernel = RBF()
    if y is None:
        y = np.broadcast_to(0.0, len(X))
    raw = ArrayRows(X, y)
    names = tuple(getattr(owner, "feature_names_in_", ())) or None
    moments = Scaling.of(raw, known_mean=None, geographic=False, names=names)
    # Only X is standardised, so that the kernel's variance stays as the user gave it.
    scaling = Scaling(moments.centre, moments.scale, names=names)
    rows = raw.mapped(scaling)
    sample = rows.sample(SAMPLE_ROWS, seed)
    context = Context(scaling, (sample.X, sample.y), unit_variances=True)
    return BoundKernel(bind(kernel, context), scaling, rows)
