"""Positive random features of the RBF kernel (Choromanski and others, 2021).

    phi(x) = s / sqrt(D) exp(G u - |u|^2),      E phi(x)'phi(z) = s^2 exp(-|u - v|^2 / 2)

u and v are x and z in length scales from the mean of the rows, and G (D, d) is standard normal.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.basis import Basis, Share
from scalegp.kernels._covariance import Covariance
from scalegp.kernels._profiles import Family
from scalegp.kernels._terms import Factor


@dataclass(frozen=True)
class PositiveBasis(Basis):
    factor: Factor
    draws: Tensor

    @classmethod
    def of(cls, covariance: Covariance, X: Tensor, size: int, seed: int) -> "PositiveBasis":
        """X (n, d) is any example of the inputs."""
        factor = covariance.single_factor()
        if factor is None or factor.is_constant or factor.profile.family != Family.GAUSSIAN:
            raise ValueError('method="positive" takes a single RBF kernel. Use "sobol" or "iid".')
        width = factor.embed(X).shape[1]
        # Each draw with its mirror image, which lowers the variance.
        half = np.random.default_rng(seed).standard_normal(((size + 1) // 2, width))
        return cls(factor, torch.from_numpy(np.r_[half, -half][:size]))

    @property
    def size(self) -> int:
        return len(self.draws)

    @property
    def target(self) -> None:
        return None

    def features(self, X: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        u = self.factor.embed(X)
        exponents = u @ self.draws.T - u.square().sum(-1, keepdim=True)
        return ((self.factor.variance() / self.size).sqrt() * exponents.exp()).to(dtype)

    def shares(self, summands: list[Covariance], X: Tensor) -> Iterator[Share]:
        yield Share(self.features(X), X.new_zeros(len(X)))

    def state(self) -> dict[str, Tensor]:
        return {"draws": self.draws}
