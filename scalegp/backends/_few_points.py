"""Kernel values for a point or two in NumPy, where torch's overhead would be most of the time."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from scalegp.backends._prior import Prior
from scalegp.kernels._profiles import Profile
from scalegp.kernels._stationary import RadialCovariance


@dataclass(frozen=True)
class QuickKernel:
    """An RBF or Matérn kernel between any internal inputs and fixed points, and the trend."""

    mapping: np.ndarray
    coordinates: np.ndarray
    variance: float
    profile: Profile
    mixing: np.ndarray

    @classmethod
    @torch.no_grad()
    def of(cls, prior: Prior, points: Tensor) -> "QuickKernel | None":
        covariance = prior.covariance
        if not (isinstance(covariance, RadialCovariance) and points.is_cpu):
            return None
        mapping = covariance.widen(covariance.mapping().T).T.numpy() * covariance.profile.stretch
        numbers = float(covariance.variance()), covariance.profile, prior.trend.mixing.numpy()
        return cls(mapping, points.numpy() @ mapping, *numbers)

    def __call__(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Covariances (q, n) and trend columns (q, p) at X (q, d)."""
        distances = torch.from_numpy(cdist(X @ self.mapping, self.coordinates))
        trend = self.mixing[0] + X[:, : len(self.mixing) - 1] @ self.mixing[1:]
        return self.profile(distances, False)[0].numpy() * self.variance, trend
