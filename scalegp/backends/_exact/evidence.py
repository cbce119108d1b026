"""The exact evidence of a few hundred rows in NumPy, where torch's overhead would outweigh it."""

import math

import numpy as np
import torch
from scipy.linalg import lapack
from scipy.spatial.distance import pdist, squareform

from scalegp._data.rows import Batch
from scalegp._numerics.linalg import SMALLEST_PIVOT
from scalegp._numerics.parameters import ParameterVector
from scalegp.backends._exact.posterior import dense_evidence, dense_objective
from scalegp.backends._prior import Prior
from scalegp.kernels._stationary import RadialCovariance

_MOST_ROWS = 300


class ExactEvidence:
    """The restricted log evidence of `data`. What is not small and simple goes to `_dense.py`."""

    def __init__(self, prior: Prior, data: Batch, vector: ParameterVector) -> None:
        self._model, self._data, self._vector = prior, data, vector
        self._radial: RadialCovariance | None = None
        covariance = prior.covariance
        if isinstance(covariance, RadialCovariance) and data.X.is_cpu and len(data.y) <= _MOST_ROWS:
            self._radial = covariance
            self._X = data.X[:, covariance.inputs].numpy() * covariance.profile.stretch
            self._columns = np.column_stack([prior.trend(data.X).numpy(), data.y.numpy()])

    @torch.no_grad()
    def value(self) -> float:
        found = self._compute(with_gradient=False)
        return dense_evidence(self._model, self._data) if found is None else found[0]

    def __call__(self) -> tuple[float, np.ndarray]:
        """With its gradient."""
        found = self._compute(with_gradient=True)
        return found or dense_objective(self._model, self._data, self._vector)

    def _compute(self, with_gradient: bool) -> tuple[float, np.ndarray] | None:
        """None also where the matrix needs jitter."""
        if self._radial is None:
            return None
        outputs = self._radial.mapping(), self._radial.variance(), self._model.noise()
        mapping, variance, noise = (output.detach().numpy() for output in outputs)
        U = self._X @ mapping
        values, slopes = self._radial.profile(torch.from_numpy(pdist(U)), with_gradient)
        matrix = squareform(values.numpy() * variance, checks=False)
        diagonal = variance + noise + self._data.noise_var.numpy()
        np.fill_diagonal(matrix, diagonal)
        factor, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
        if failed or not (factor.diagonal() ** 2 > SMALLEST_PIVOT * diagonal).all():
            return None
        # The last column of Q is the whitened residual, at unit length.
        packed, reflectors, *_ = lapack.dgeqrf(lapack.dtrtrs(factor, self._columns, lower=True)[0])
        if len(packed) < packed.shape[1]:
            return None
        lengths = packed.diagonal()
        logs = np.log(factor.diagonal()).sum() + np.log(np.abs(lengths[:-1])).sum()
        value = -float(logs + (lengths[-1] ** 2 + len(U) * math.log(2 * math.pi)) / 2)
        if slopes is None or not with_gradient:
            return value, np.empty(0)
        Q = lapack.dorgqr(packed, reflectors)[0]
        Q[:, -1] *= lengths[-1]
        A = lapack.dtrtrs(factor, Q, lower=True, trans=1)[0]
        # `A A' - C^-1`, which is right on and above the diagonal.
        weight = A @ A.T - lapack.dpotri(factor, lower=True, overwrite_c=True)[0].T
        pairs, by_noise = squareform(weight, checks=False), weight.trace() / 2
        pull = squareform(pairs * slopes.numpy(), checks=False)
        by_mapping = variance * self._X.T @ (pull @ U - pull.sum(1, keepdims=True) * U)
        by_outputs = by_mapping, pairs @ values.numpy() + by_noise, by_noise
        return value, self._vector.gradient(
            outputs, [torch.from_numpy(np.asarray(b)) for b in by_outputs]
        )
