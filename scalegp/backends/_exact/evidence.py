"""The exact GP's restricted log evidence and its gradient (Rasmussen and Williams, 2006, 5.4).

The covariance of y is `C = L L'`, and the trend's columns are H. With `Q R = L^-1 [H, y]`, the last
diagonal entry of R is the length of the whitened residual, and the others belong to the trend:

    evidence = log N(residual; 0, C) - log |det R[:-1, :-1]|
    d evidence = tr((A A' - C^-1) dC) / 2,      A = L^-T [Q[:, :-1], residual]
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import lapack

from scalegp._data.rows import Batch
from scalegp._data.trend import Trend
from scalegp._numerics.linalg import (
    Array,
    cholesky,
    diagonal_of,
    gram_less_inverse,
    namespace,
    solve_lower,
    solve_lower_transposed,
)
from scalegp._numerics.parameters import ParameterVector
from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import spans
from scalegp.backends._prior import Prior
from scalegp.backends._trend_estimate import log_density
from scalegp.kernels._covariance import Covariance, Pullback

# Up to this many rows on the CPU, NumPy's cheaper calls gain more than torch's threads.
_ARRAYS_UP_TO = 400
_BAND_ROWS = {np: 160, torch: 256}
# Every part of a kernel keeps matrices of its own for its gradient. Beyond this many rows, such a
# kernel is evaluated a second time instead, so that memory does not grow with its parts.
_PULLBACKS_UP_TO = 1000


class TrendFit(NamedTuple):
    """The trend by generalised least squares. QR keeps the digits that a gram matrix loses.

    Attributes:
        projection: (n, p + 1), an orthonormal basis of `L^-1 H` and then the whitened residual.
        triangle: R, (p + 1, p + 1). Only its upper triangle has a meaning.
        log_evidence: At the best coefficients.
    """

    projection: np.ndarray
    triangle: np.ndarray
    log_evidence: float

    @classmethod
    def of(cls, factor: Array, columns: Array, trend: Trend) -> "TrendFit":
        """From L, and `[H, y]`."""
        n_rows, width = columns.shape
        # A prior on the coefficients is a row for each. The rows of zeros keep R square.
        whitened = np.zeros((n_rows + width, width), order="F")
        whitened[:n_rows] = on_host(solve_lower(factor, columns))
        if trend.has_prior:
            np.fill_diagonal(whitened[n_rows:-1], 1)
        packed, reflectors, *_ = lapack.dgeqrf(whitened)
        length = packed[width - 1, -1]
        projection = lapack.dorgqr(packed, reflectors)[0][:n_rows]
        projection[:, -1] *= length
        log_determinant = 2 * np.log(on_host(factor.diagonal())).sum()
        return cls(projection, packed[:width], log_density(length**2, log_determinant, n_rows))

    @property
    def restricted(self) -> float:
        """The log evidence with the trend integrated out."""
        return self.log_evidence - float(np.log(np.abs(self.triangle.diagonal()[:-1])).sum())


def _is_one_radial_kernel(covariance: Covariance) -> bool:
    factor = covariance.single_factor()
    return factor is not None and factor.profile.distance == "euclidean"


class ExactEvidence:
    """The algebra of some rows, at whatever values the prior's parameters have at each call."""

    def __init__(self, prior: Prior, data: Batch) -> None:
        self._prior = prior
        parts: list[Array] = [data.X, data.y, data.noise_var, data.shares()]
        if data.X.is_cpu and len(data.y) <= _ARRAYS_UP_TO and prior.covariance.takes_arrays:
            parts = [part.numpy() for part in parts]
        self._X, y, self._known_noise, self._shares = parts
        xp = namespace(y)
        self._columns = xp.column_stack([prior.trend(self._X), y])
        self._bands = spans(len(y), _BAND_ROWS[xp])

    def _noise(self) -> float:
        return math.exp(self._prior.noise.value.item())

    def factorise(self, pullbacks: list[Pullback] | None = None) -> tuple[Array, float]:
        """L, and its jitter. The pullback of each band of K is added to any `pullbacks`."""
        X, covariance = self._X, self._prior.covariance
        matrix = namespace(X).empty((len(X), len(X)), dtype=X.dtype, device=X.device)
        for part in self._bands:
            so_far = X[: part.stop]
            if pullbacks is None:
                with torch.no_grad():
                    band = covariance.matrix(X[part] if part.start else so_far, so_far)
            else:
                band, pull_back = covariance.band(so_far, part.start)
                pullbacks.append(pull_back)
            matrix[part, : part.stop] = band
        diagonal = diagonal_of(matrix)
        diagonal += self._noise() * self._shares + self._known_noise
        return cholesky(matrix)

    def value(self) -> float:
        """The restricted log evidence."""
        factor, _ = self.factorise()
        return TrendFit.of(factor, self._columns, self._prior.trend).restricted

    def with_gradient(self, vector: ParameterVector) -> tuple[float, np.ndarray]:
        """The same, and its gradient in the entries of `vector`."""
        X, covariance = self._X, self._prior.covariance
        keeps_pullbacks = len(X) <= _PULLBACKS_UP_TO or _is_one_radial_kernel(covariance)
        kept: list[Pullback] = []
        factor, _ = self.factorise(kept if keeps_pullbacks else None)
        fit = TrendFit.of(factor, self._columns, self._prior.trend)
        projection = namespace(X).asarray(fit.projection, device=X.device)
        # An entry below the diagonal stands for its mirror image too, so it is not halved.
        by_matrix = gram_less_inverse(solve_lower_transposed(factor, projection), factor)
        del factor
        by_diagonal = diagonal_of(by_matrix)
        by_diagonal /= 2

        gradient = np.zeros(vector.size)
        pairs = [(self._prior.noise.value, self._noise() * (by_diagonal @ self._shares))]
        for place, part in enumerate(self._bands):
            by_band = by_matrix[part, : part.stop]
            if keeps_pullbacks:
                pairs += kept[place](by_band)
            else:
                _, pull_back = covariance.band(X[: part.stop], part.start)
                gradient += vector.gradient(*zip(*pull_back(by_band), strict=True))
        return fit.restricted, gradient + vector.gradient(*zip(*pairs, strict=True))
