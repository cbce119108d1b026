"""Natural-gradient steps on the Gaussian over the weights (Hensman, Fusi and Lawrence, 2013).

Its natural parameters are the entries of a gram matrix G, and a step is a weighted average:

    G <- (1 - rate) G + rate G_batch
"""

import torch
from torch import Tensor

from scalegp._numerics.linalg import try_cholesky
from scalegp.backends._lowrank.weights import Weights

# Where curvature can be negative, a step keeps this share of the precision in every direction.
_KEPT_PRECISION = 0.25
_LEAST_RATE = 1e-6


class NaturalGradient:
    """`gram` is (P + 1, P + 1) for P weights, or a stack of such for several latent functions.

    Attributes:
        mean, covariance: Of the weights, with the same leading shape. The latter is in `dtype`.
    """

    def __init__(self, gram: Tensor, n_with_prior: int, dtype: torch.dtype) -> None:
        self.gram = gram
        self.n_with_prior = n_with_prior
        self.dtype = dtype
        is_stack = gram.ndim > 2
        self._weights = [Weights(part, n_with_prior) for part in (gram if is_stack else [gram])]
        means = [weights.mean for weights in self._weights]
        covariances = [weights.covariance(dtype) for weights in self._weights]
        self.mean = torch.stack(means) if is_stack else means[0]
        self.covariance = torch.stack(covariances) if is_stack else covariances[0]

    def stepped(self, target: Tensor, rate: float, *, cautious: bool) -> "NaturalGradient":
        """Moved towards the gram matrix `target`, unless that has overflowed.

        A `cautious` step is halved until the precision stays safely positive.
        """
        target = target.where(target.sum().isfinite(), self.gram)
        while cautious and rate > _LEAST_RATE and not self._keeps_precision(target, rate):
            rate /= 2
        return NaturalGradient(self.gram.lerp(target, rate), self.n_with_prior, self.dtype)

    def _keeps_precision(self, target: Tensor, rate: float) -> bool:
        """Whether the new precision, less the share to keep of the old, is positive definite."""
        excess = ((1 - rate - _KEPT_PRECISION) * self.gram + rate * target)[..., :-1, :-1]
        excess.diagonal(dim1=-2, dim2=-1)[..., : self.n_with_prior] += 1 - _KEPT_PRECISION
        return try_cholesky(excess) is not None

    def divergence(self) -> float:
        """KL from the prior, with a flat prior taken as a density of 1."""
        variances = self.covariance.diagonal(dim1=-2, dim2=-1)[..., : self.n_with_prior]
        expected_square = (variances + self.mean[..., : self.n_with_prior].square()).sum()
        half_log_precision = sum(w.factor.diagonal().log().sum() for w in self._weights)
        return float((expected_square - self.mean.numel()) / 2 + half_log_precision)
