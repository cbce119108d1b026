"""Whitened Nyström features (Williams and Seeger, 2001), on M points Z.

    phi(x) = W k(Z, x),      W = L^-1,      L L' = k(Z, Z) + jitter I

So `phi(x)'phi(z) = k(x, Z) k(Z, Z)^-1 k(Z, z)`. In the code W is the `whitener`, k(Z, Z) is `inner`
and k(X, Z) is `cross`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.basis import Basis, Share
from scalegp._bases.fourier import PriorPaths
from scalegp._numerics.linalg import (
    add_diagonal,
    cholesky,
    invert_lower,
    lower_product,
    times_lower,
    times_lower_transposed,
    try_cholesky,
)
from scalegp.kernels._covariance import Covariance

# Whitening multiplies rounding errors by up to jitter^-1/2.
_JITTER = {torch.float64: 1e-10, torch.float32: 1e-6}


def whitening_gradient(triangle: Tensor, whitener: Tensor) -> Tensor:
    """The gradient (M, M) in k(Z, Z), given the gradient G (n, M) in the features.

    `triangle` is `tril(G' features)`, and is overwritten.
    """
    # dW = -tril(W d(inner) W') W, with the diagonal of the triangle halved.
    triangle.diagonal().mul_(0.5)
    return times_lower(times_lower(triangle, whitener).T, whitener).neg_()


class _Whiten(torch.autograd.Function):
    """`cross @ W'` with `W = chol(inner)^-1` supplied, and differentiable in both matrices."""

    @staticmethod
    def forward(ctx: Any, cross: Tensor, inner: Tensor, whitener: Tensor) -> Tensor:
        features = times_lower_transposed(cross, whitener)
        ctx.save_for_backward(features, whitener)
        return features

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, whitener = ctx.saved_tensors
        grad_inner = whitening_gradient(lower_product(grad, features), whitener)
        grad_cross = times_lower(grad, whitener)
        return grad_cross, grad_inner, None


@dataclass(frozen=True)
class NystromBasis(Basis):
    """`points` is Z (M, d) and `whitener` is `L^-1`. `inner` is k(Z, Z) while it is learned."""

    covariance: Covariance
    points: Tensor
    whitener: Tensor
    inner: Tensor | None = None

    @classmethod
    def at(cls, covariance: Covariance, points: Tensor, dtype: torch.dtype) -> "NystromBasis":
        """The basis on `points`, with enough jitter for features computed in `dtype`."""
        inner = covariance.matrix(points, points)
        held = inner.detach()
        factor = try_cholesky(add_diagonal(held, _JITTER[dtype] * held.diagonal().mean()))
        if factor is None:
            factor, _ = cholesky(held, _JITTER[dtype])
        learned_inner = inner if inner.requires_grad else None
        return cls(covariance, points, invert_lower(factor), learned_inner)

    @property
    def size(self) -> int:
        return len(self.points)

    @property
    def target(self) -> Covariance:
        return self.covariance

    def features(self, X: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        cross = self.covariance.matrix(X, self.points, dtype)
        whitener = self.whitener.to(dtype)
        if self.inner is None:
            return times_lower_transposed(cross, whitener)
        return _Whiten.apply(cross, self.inner, whitener)

    def shares(self, summands: list[Covariance], X: Tensor) -> Iterator[Share]:
        for summand in summands:
            features = times_lower_transposed(summand.matrix(X, self.points), self.whitener)
            yield Share(features, (summand.diagonal(X) - features.square().sum(1)).clamp_min(0))

    def residual_paths(
        self, n_samples: int, rng: np.random.Generator
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """`r(x) = f(x) - phi(x)'W f(Z)`, for draws f from the prior."""
        prior = PriorPaths(self.covariance, self.points, n_samples, rng)
        # The first pivot reveals the jitter, which acts as noise at the points.
        jitter = self.whitener[0, 0] ** -2 - self.covariance.diagonal(self.points[:1])
        observed = prior.observed(self.points, jitter.clamp_min(0).expand(self.size), rng)
        weights = self.whitener @ observed
        return lambda X, features: prior(X) - features @ weights

    def state(self) -> dict[str, Tensor]:
        return {"points": self.points, "whitener": self.whitener}
