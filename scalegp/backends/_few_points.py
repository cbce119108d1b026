"""Kernel values for a point or two in NumPy, where torch's overhead would be most of the time."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from scalegp.backends._prior import Prior
from scalegp.kernels._profiles import Profile
from scalegp.kernels._terms import FrozenMetric, Spectral


class _Factor(NamedTuple):
    """A factor's metric and profile, and the coordinates (n, k) of the fixed points in it."""

    metric: FrozenMetric
    profile: Profile
    coordinates: np.ndarray

    @classmethod
    def of(cls, factor: Spectral, points: np.ndarray) -> "_Factor":
        metric = factor.frozen_metric()
        return cls(metric, factor.profile, metric(points) * factor.profile.stretch)

    def correlations(self, X: np.ndarray) -> np.ndarray:
        """(q, n) between X (q, d) and the fixed points."""
        distances = cdist(self.metric(X) * self.profile.stretch, self.coordinates)
        values, _ = self.profile(torch.from_numpy(distances))
        return values.numpy()


class _Term(NamedTuple):
    variance: float
    factors: list[_Factor]

    def covariances(self, X: np.ndarray) -> np.ndarray:
        first, *others = self.factors
        product = first.correlations(X) * self.variance
        for factor in others:
            product *= factor.correlations(X)
        return product


@dataclass(frozen=True)
class QuickKernel:
    """A kernel between any internal inputs and some fixed points, and the trend's columns.

    Attributes:
        variance: The prior variance, which is the same everywhere.
        mixing: That of the prior's trend.
    """

    terms: list[_Term]
    variance: float
    mixing: np.ndarray

    @classmethod
    @torch.no_grad()
    def of(cls, prior: Prior, points: Tensor) -> "QuickKernel | None":
        """For `points` (n, d). None off the CPU, and unless all the terms are radial."""
        terms = prior.covariance.terms()
        if terms is None or not points.is_cpu or not all(term.is_radial for term in terms):
            return None
        frozen = []
        for term in terms:
            factors = [_Factor.of(factor, points.numpy()) for factor in term.stationary]
            frozen.append(_Term(float(term.variance()), factors))
        return cls(frozen, sum(term.variance for term in frozen), prior.trend.mixing.numpy())

    def __call__(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Covariances (q, n) and trend columns (q, p) at X (q, d)."""
        first, *others = self.terms
        covariances = first.covariances(X)
        for term in others:
            covariances += term.covariances(X)
        trend = self.mixing[0] + X[:, : len(self.mixing) - 1] @ self.mixing[1:]
        return covariances, trend
