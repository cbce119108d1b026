"""Matrices of a function of the Euclidean distance, with a hand-written gradient.

    K_ij = v c(|a_i - b_j|),      dK_ij / da_i = v slope_ij (b_j - a_i),      slope = -c'(r) / r

Autograd would keep a dozen full-size temporaries. Here a profile works in place and returns its
own slope, and the backward pass is one elementwise product and two thin matrix products.
"""

from typing import Any

import torch
from torch import Tensor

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


def _distances(left: Tensor, right: Tensor) -> Tensor:
    """(..., n, m) between points (..., n, k) and (..., m, k)."""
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


def _may_lose_digits(points: Tensor) -> bool:
    """Whether points (..., n, k) may lie so far out that a product would lose their offsets."""
    if points.dtype != torch.float64 or not points.numel():
        return False
    if not points.is_cpu and points.shape[-1] < _MANY_AXES:
        return True  # to look would mean waiting for the GPU
    return bool(points.abs().max() > _FAR)


def weighted_offsets(weights: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`sum_j weights_ij (right_j - left_i)`, (..., n, k), for weights (..., n, m)."""
    if _may_lose_digits(left):
        offsets = (right[..., None, :, k] - left[..., k, None] for k in range(left.shape[-1]))
        return torch.stack([(weights * offset).sum(-1) for offset in offsets], -1)
    # The product is quickest when it runs along the weights' rows in memory.
    pulls = weights @ right if weights.is_contiguous() else (right.mT @ weights.mT).mT
    return pulls - weights.sum(-1, keepdim=True) * left


class _Radial(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        left: Tensor,
        right: Tensor,
        variance: Tensor,
        alpha: Tensor | None,
        profile: Profile,
    ) -> Tensor:
        distances = _distances(left, right)
        learns_alpha = ctx.needs_input_grad[3]
        by_alpha = profile.by_alpha(distances) if learns_alpha else None
        value, slope = profile(distances, with_slope=True)
        ctx.save_for_backward(left, right, variance, value, slope, by_alpha)
        return value * variance

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right, variance, value, slope, by_alpha = ctx.saved_tensors
        needs_left, needs_right, needs_variance, needs_alpha, _ = ctx.needs_input_grad
        weighted = grad * slope
        to_left = to_right = to_variance = to_alpha = None
        if needs_left:
            to_left = weighted_offsets(weighted, left, right)
            to_left = (variance * to_left).sum_to_size(left.shape)
        if needs_right:
            to_right = weighted_offsets(weighted.mT, right, left)
            to_right = (variance * to_right).sum_to_size(right.shape)
        if needs_variance:
            to_variance = grad.reshape(-1) @ value.reshape(-1)
        if needs_alpha:
            to_alpha = variance * (grad.reshape(-1) @ by_alpha.reshape(-1))
        return to_left, to_right, to_variance, to_alpha, None


def radial_matrix(
    left: Tensor,
    right: Tensor,
    variance: Tensor,
    profile: Profile,
    dtype: torch.dtype,
    alpha: Tensor | None = None,
) -> Tensor:
    """`variance * c(|left_i - right_j|)`, (..., n, m), for points (..., n, k) and (..., m, k).

    `alpha` is the profile's shape parameter, as the tensor that should get its gradient.
    """
    left = (left * profile.stretch).to(dtype)
    right = (right * profile.stretch).to(dtype)
    variance = variance.to(left)
    alpha = None if alpha is None else alpha.to(left)
    if any(
        tensor is not None and tensor.requires_grad for tensor in (left, right, variance, alpha)
    ):
        return _Radial.apply(left, right, variance, alpha, profile)
    value, _ = profile(_distances(left, right))
    return value.mul_(variance)
