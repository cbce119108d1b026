"""Matrices of a function of distance, with a hand-written gradient.

Autograd would keep a dozen full-size temporaries. Here a profile works in place and returns its
own slope, and the backward pass is one elementwise product and two thin matrix products.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
import torch
from scipy import special
from torch import Tensor

_LOG2_E = math.log2(math.e)
# Correlations below exp(-60) are zero for every purpose, and smaller ones are slow subnormals.
_LARGEST_DECAY = 60.0


class Family(IntEnum):
    """The correlations that compiled code knows. A Matérn's number is twice its nu."""

    GAUSSIAN = 0
    MATERN_1_2 = 1
    MATERN_3_2 = 3
    MATERN_5_2 = 5
    RATIONAL = 6
    CAUCHY = 7
    LAPLACIAN = 8


class Profile(Protocol):
    """A correlation c(r), evaluated at `stretch` times the distance."""

    @property
    def stretch(self) -> float: ...

    def __call__(self, r: Tensor, slope: bool) -> tuple[Tensor, Tensor | None]:
        """`c(r)` and, if asked, `-c'(r) / r`. May overwrite `r`."""


def _exp_neg(r: Tensor) -> Tensor:
    """`exp(-r)`, through `exp2`, which is twice as fast. Clamps `r` in place."""
    return r.clamp_(max=_LARGEST_DECAY).mul(-_LOG2_E).exp2_()


@dataclass(frozen=True)
class GaussianProfile:
    stretch: float = 1.0

    def __call__(self, r: Tensor, slope: bool) -> tuple[Tensor, Tensor | None]:
        value = _exp_neg(r.square_().mul_(0.5))
        return value, value


@dataclass(frozen=True)
class MaternProfile:
    nu: float

    @property
    def stretch(self) -> float:
        return math.sqrt(2 * self.nu)

    def __call__(self, r: Tensor, slope: bool) -> tuple[Tensor, Tensor | None]:
        if self.nu not in (0.5, 1.5, 2.5):
            return self._bessel(r, slope)
        decay = _exp_neg(r)
        if self.nu == 0.5:
            # There is a kink at 0, where we take the slope to be 0.
            return decay, (decay / r).masked_fill_(r < 1e-12, 0.0) if slope else None
        if self.nu == 1.5:
            return torch.addcmul(decay, r, decay, out=r), decay
        linear = torch.addcmul(decay, r, decay)
        value = torch.addcmul(linear, r.square_(), decay, value=1 / 3, out=r)
        return value, linear.div_(3) if slope else None

    def _bessel(self, r: Tensor, slope: bool) -> tuple[Tensor, Tensor | None]:
        apart = r > 1e-12
        a = r.double().clamp(1e-12, 600).cpu().numpy()
        log_front = (1 - self.nu) * math.log(2) - math.lgamma(self.nu) - a

        def term(order: float) -> Tensor:
            values = np.exp(log_front + order * np.log(a)) * special.kve(order, a)
            return torch.from_numpy(values).to(r)

        return term(self.nu).where(apart, 1.0), term(self.nu - 1) * apart if slope else None


def _distances(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == torch.float64:
        return torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist")
    # Float32 is only used where it has been checked against float64, so it can take the quick,
    # less accurate route of one matrix product.
    left_norm, right_norm = (x.square().sum(-1, keepdim=True) for x in (left, right))
    left = torch.cat([-2 * left, left_norm, torch.ones_like(left_norm)], -1)
    right = torch.cat([right, torch.ones_like(right_norm), right_norm], -1)
    return (left @ right.mT).clamp_(min=0).sqrt_()


@dataclass(frozen=True)
class SquaredDistance:
    """Not a correlation, but lets autograd finish kernels with further parameters."""

    stretch: float = 1.0

    def __call__(self, r: Tensor, slope: bool) -> tuple[Tensor, Tensor | None]:
        return r.square_(), r.new_full((), -2.0)


class _Radial(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, height: Tensor, profile: Profile) -> Tensor:
        value, slope = profile(_distances(left, right), True)
        ctx.save_for_backward(left, right, height, value, slope)
        return value * height

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right, height, value, slope = ctx.saved_tensors
        pull = grad * slope
        to_left = to_right = to_height = None
        if ctx.needs_input_grad[0]:
            to_left = height * (pull @ right - pull.sum(-1, keepdim=True) * left)
            to_left = to_left.sum_to_size(left.shape)
        if ctx.needs_input_grad[1]:
            to_right = height * ((left.mT @ pull).mT - pull.sum(-2).unsqueeze(-1) * right)
            to_right = to_right.sum_to_size(right.shape)
        if ctx.needs_input_grad[2]:
            to_height = grad.reshape(-1) @ value.reshape(-1)
        return to_left, to_right, to_height, None


def radial_matrix(
    left: Tensor, right: Tensor, height: Tensor, profile: Profile, dtype: torch.dtype
) -> Tensor:
    """`height * c(|left_i - right_j|)`, (..., n, m), for points (..., n, d) and (..., m, d)."""
    left, right = (left * profile.stretch).to(dtype), (right * profile.stretch).to(dtype)
    height = height.to(left)
    if left.requires_grad or right.requires_grad or height.requires_grad:
        return _Radial.apply(left, right, height, profile)
    return profile(_distances(left, right), False)[0].mul_(height)
