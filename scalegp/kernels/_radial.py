"""Matrices of a function of the Euclidean distance, with a hand-written gradient.

    K_ij = v c(|a_i - b_j|),      dK_ij / da_i = v slope_ij (b_j - a_i),      slope = -c'(r) / r

Autograd would keep a dozen full-size temporaries. Here a profile works in place and returns its
own slope, and the backward pass is one elementwise product and two thin matrix products.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from scalegp._numerics.linalg import Array, namespace
from scalegp.kernels._profiles import Profile

# In length scales. Further from the origin, a matrix product would lose the offsets to rounding.
_FAR = 1e3
# From so many axes one matrix product is the quicker way to distances. It loses digits as points
# come close, and keeps thirteen until their squared distance is this share of their squared norms.
_MANY_AXES = 20
_CLOSE = 1e-3


def _by_differences(left: Tensor, right: Tensor) -> Tensor:
    """On a GPU, `cdist` gives each pair a block of threads, so there it goes an axis at a time."""
    if left.is_cpu:
        return torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist")
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    squares = left.new_zeros(*batch, left.shape[-2], right.shape[-2])
    for axis in range(left.shape[-1]):
        offsets = left[..., axis, None] - right[..., None, :, axis]
        squares.addcmul_(offsets, offsets)
    return squares.sqrt_()


def _by_one_product(left: Tensor, right: Tensor) -> Tensor:
    """(n, m) between float64 points (n, k) and (m, k), with the close pairs taken one by one."""
    norms = left.square().sum(1, keepdim=True) + right.square().sum(1)
    squares = torch.addmm(norms, left, right.T, alpha=-2)
    rows, columns = torch.where(squares <= norms.mul_(_CLOSE))
    if len(rows) * left.shape[1] > squares.numel():
        return _by_differences(left, right)
    squares[rows, columns] = (left[rows] - right[columns]).square().sum(1)
    return squares.sqrt_()


def _distances(left: Array, right: Array) -> Array:
    """(..., n, m) between points (..., n, k) and (..., m, k)."""
    if isinstance(left, np.ndarray):
        return cdist(left, right)
    if left.dtype == torch.float64:
        if left.shape[-1] >= _MANY_AXES and left.ndim == right.ndim == 2:
            return _by_one_product(left, right)
        return _by_differences(left, right)
    # Float32 is only used where it has been checked against float64, so it can take the quick,
    # less accurate route of one matrix product.
    left_norm = left.square().sum(-1, keepdim=True)
    right_norm = right.square().sum(-1, keepdim=True)
    left = torch.cat([-2 * left, left_norm, torch.ones_like(left_norm)], -1)
    right = torch.cat([right, torch.ones_like(right_norm), right_norm], -1)
    return (left @ right.mT).clamp_(min=0).sqrt_()


def _may_lose_digits(points: Array) -> bool:
    """Whether points (..., n, k) may lie so far out that a product would lose their offsets."""
    if points.dtype.itemsize < 8 or 0 in points.shape:
        return False
    if isinstance(points, Tensor) and not points.is_cpu and points.shape[-1] < _MANY_AXES:
        return True  # to look would mean waiting for the GPU
    return bool(abs(points).max() > _FAR)


def _weighted_offsets(weights: Array, left: Array, right: Array) -> Array:
    """`sum_j weights_ij (right_j - left_i)`, (..., n, k), for weights (..., n, m)."""
    if _may_lose_digits(left):
        offsets = (right[..., None, :, k] - left[..., k, None] for k in range(left.shape[-1]))
        return namespace(left).stack([(weights * offset).sum(-1) for offset in offsets], -1)
    # Torch's product is quickest when it runs along the weights' rows in memory.
    is_transposed = isinstance(weights, Tensor) and not weights.is_contiguous()
    pulls = (right.mT @ weights.mT).mT if is_transposed else weights @ right
    return pulls - weights.sum(-1)[..., None] * left


class RadialMatrix(NamedTuple):
    """The correlations between stretched points, with all that the gradient of K needs."""

    left: Array
    right: Array
    variance: Array
    correlations: Array
    slopes: Array
    by_alpha: Array | None

    @classmethod
    def of(
        cls, left: Array, right: Array, variance: Array, profile: Profile, learns_alpha: bool
    ) -> "RadialMatrix":
        distances = _distances(left, right)
        by_alpha = profile.by_alpha(distances) if learns_alpha else None
        return cls(left, right, variance, *profile(distances, with_slope=True), by_alpha)

    def pull_back(self, by_matrix: Array, to_left: bool, to_right: bool) -> tuple[Array, ...]:
        """From a gradient in K, those in any points asked for, in the variance, and in alpha."""
        left, right, variance = self.left, self.right, self.variance
        weights = by_matrix * self.slopes
        flat = by_matrix.reshape(-1)
        return (
            variance * _weighted_offsets(weights, left, right) if to_left else None,
            variance * _weighted_offsets(weights.mT, right, left) if to_right else None,
            flat @ self.correlations.reshape(-1),
            None if self.by_alpha is None else variance * (flat @ self.by_alpha.reshape(-1)),
        )


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        left: Tensor,
        right: Tensor,
        variance: Tensor,
        alpha: Tensor | None,
        profile: Profile,
    ) -> Tensor:
        radial = RadialMatrix.of(left, right, variance, profile, ctx.needs_input_grad[3])
        ctx.save_for_backward(*radial)
        return radial.correlations * variance

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd sums the points' gradients over any batch dimensions that were broadcast.
        return *RadialMatrix(*ctx.saved_tensors).pull_back(grad, *ctx.needs_input_grad[:2]), None


def radial_matrix(
    left: Array,
    right: Array,
    variance: Array,
    profile: Profile,
    dtype: torch.dtype,
    alpha: Tensor | None = None,
) -> Array:
    """`variance * c(|left_i - right_j|)`, (..., n, m), for points (..., n, k) and (..., m, k).

    `alpha` is the profile's shape parameter, as the tensor that should get its gradient.
    """
    left, right = left * profile.stretch, right * profile.stretch
    if isinstance(left, Tensor):
        left, right, variance = left.to(dtype), right.to(dtype), variance.to(dtype)
        alpha = None if alpha is None else alpha.to(left)
        if any(part is not None and part.requires_grad for part in (left, right, variance, alpha)):
            return _Differentiable.apply(left, right, variance, alpha, profile)
    value, _ = profile(_distances(left, right))
    value *= variance
    return value
