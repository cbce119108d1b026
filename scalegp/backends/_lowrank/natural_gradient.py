"""Natural-gradient steps on the Gaussian over the weights."""

import torch
from torch import Tensor

from scalegp._numerics.linalg import try_cholesky
from scalegp.backends._lowrank.posterior import Weights

# Where curvature can be negative, a step keeps this share of the precision in every direction.
_KEPT_PRECISION = 0.25


class NaturalGradient:
    """The natural parameters are the entries of `gram`, (P + 1, P + 1) or a stack of such.

    Attributes:
        mean, covariance: Of the weights, with the same leading shape. The latter is in `dtype`.
    """

    def __init__(self, gram: Tensor, n_features: int, dtype: torch.dtype) -> None:
        self.gram, self.n_features, self.dtype = gram, n_features, dtype
        self._weights = [Weights(part, n_features) for part in gram.view(-1, *gram.shape[-2:])]
        self.mean = torch.stack([w.mean for w in self._weights]).view(*gram.shape[:-2], -1)
        covariances = [w.covariance(dtype) for w in self._weights]
        self.covariance = torch.stack(covariances) if gram.ndim > 2 else covariances[0]

    def stepped(self, target: Tensor, rate: float, *, cautious: bool) -> "NaturalGradient":
        """Moved towards the gram matrix `target`, unless that has overflowed."""
        if not target.sum().isfinite():
            return self
        while cautious and rate > 1e-6 and not self._keeps_precision(target, rate):
            rate /= 2
        return NaturalGradient(self.gram.lerp(target, rate), self.n_features, self.dtype)

    def _keeps_precision(self, target: Tensor, rate: float) -> bool:
        excess = ((1 - rate - _KEPT_PRECISION) * self.gram + rate * target)[..., :-1, :-1]
        excess.diagonal(dim1=-2, dim2=-1)[..., : self.n_features] += 1 - _KEPT_PRECISION
        return try_cholesky(excess) is not None

    def divergence(self) -> float:
        """KL from the prior, with the trend's flat prior taken as a density of 1."""
        size = self.n_features
        variances = self.covariance.diagonal(dim1=-2, dim2=-1)
        spread = (variances[..., :size] + self.mean[..., :size].square()).sum()
        logs = sum(weights.factor.diagonal().log().sum() for weights in self._weights)
        return float((spread - self.mean.numel()) / 2 + logs)
