"""Each kernel's correlation c as a function of one number r, and the matrices of such a profile.

The formulas are those of Rasmussen and Williams (2006, section 4.2), on tensors or arrays.
`_compiled_profiles.py` has their compiled twins, in the same order. For the Euclidean distance,

    K_ij = v c(|a_i - b_j|),      dK_ij / da_i = v slope_ij (b_j - a_i),      slope = -c'(r) / r

Autograd would keep a dozen full-size temporaries. Here a profile works in place and returns its
own slope, and the backward pass is one elementwise product and two thin matrix products.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from scipy import special
from scipy.spatial.distance import cdist
from torch import Tensor

from scalegp._numerics.linalg import Array, like, multiply_add, namespace
from scalegp._runtime.devices import on_host

_LOG2_E = math.log2(math.e)
# Correlations below exp(-60) are zero for every purpose, and smaller ones are slow subnormals.
_LARGEST_EXPONENT = 60.0
# Points that are closer than this coincide. A profile with a kink gets the slope 0 there.
_COINCIDENT = 1e-12
_WORTH_TORCH = 8000  # entries, from which its quicker exponential repays its slower calls
# In length scales. Further from the origin, a matrix product would lose the offsets to rounding.
_FAR = 1e3
# From so many axes one matrix product is the quicker way to distances. It loses digits as points
# come close, and keeps thirteen until their squared distance is this share of their squared norms.
_MANY_AXES = 20
_CLOSE = 1e-3


class Family(IntEnum):
    """The profiles that compiled code knows.

    A Matérn's number is twice its nu. `RATIONAL`, and all from `LABEL` on, have a shape parameter.
    """

    GAUSSIAN = 0
    MATERN_1_2 = 1
    MATERN_3_2 = 3
    MATERN_5_2 = 5
    RATIONAL = 6
    CAUCHY = 7
    SPHERICAL = 8
    LAPLACIAN = 9
    LINEAR = 10
    LABEL = 11
    ANOVA = 12


class Profile(ABC):
    """A correlation c(r), where r is `stretch` times the `distance` between two points."""

    distance: ClassVar[Literal["euclidean", "cityblock", "dot product", "label"]] = "euclidean"

    def __init_subclass__(cls) -> None:
        """Another formula does not inherit the compiled twin of the old one."""
        if "__call__" in vars(cls) and "family" not in vars(cls):
            cls.family = None  # type: ignore[assignment, method-assign]

    @property
    def stretch(self) -> float:
        return 1.0

    @property
    @abstractmethod
    def family(self) -> Family | None:
        """Its compiled twin, if it has one."""

    @abstractmethod
    def __call__(self, r: Array, with_slope: bool = False) -> tuple[Array, Array | None]:
        """`c(r)`, and if asked the slope `-c'(r) / r`.

        A profile of the Euclidean distance may overwrite `r`. The others have no slope, and are
        left to autograd.
        """

    def by_alpha(self, r: Array) -> Array:
        """The derivative of `c(r)` by the shape parameter."""
        return namespace(r).zeros_like(r)


def exp_neg(x: Array) -> Array:
    """`exp(-x)`, through torch's `exp2`, which is 2 to 3 times as fast. Clamps `x` in place."""
    if isinstance(x, Tensor):
        return x.clamp_(max=_LARGEST_EXPONENT).mul(-_LOG2_E).exp2_()
    if x.size > _WORTH_TORCH:
        return exp_neg(torch.from_numpy(x)).numpy()
    return np.exp(-np.minimum(x, _LARGEST_EXPONENT, out=x))


def _over_distance(values: Array, r: Array) -> Array:
    """`values / r`, and 0 where points coincide."""
    ratio = values / r.clip(_COINCIDENT)
    ratio[r < _COINCIDENT] = 0
    return ratio


@dataclass(frozen=True)
class GaussianProfile(Profile):
    """`exp(-r^2 / 2)`."""

    family = Family.GAUSSIAN

    def __call__(self, r: Array, with_slope: bool = False) -> tuple[Array, Array | None]:
        r *= r
        r *= 0.5
        value = exp_neg(r)
        return value, value


@dataclass(frozen=True)
class MaternProfile(Profile):
    """`2^(1 - nu) / Gamma(nu) r^nu K_nu(r)`, a polynomial times `exp(-r)` at 1/2, 3/2 and 5/2."""

    nu: float

    @property
    def stretch(self) -> float:
        return math.sqrt(2 * self.nu)

    @property
    def family(self) -> Family | None:
        return Family(round(2 * self.nu)) if self.nu in (0.5, 1.5, 2.5) else None

    def __call__(self, r: Array, with_slope: bool = False) -> tuple[Array, Array | None]:
        if self.nu not in (0.5, 1.5, 2.5):
            return self._by_bessel_functions(r, with_slope)
        exponential = exp_neg(r)
        if self.nu == 0.5:
            slope = _over_distance(exponential, r) if with_slope else None
            return exponential, slope
        if self.nu == 1.5:
            # (1 + r) exp(-r)
            return multiply_add(exponential, r, exponential, out=r), exponential
        # (1 + r + r^2 / 3) exp(-r)
        first_order = multiply_add(exponential, r, exponential)
        r *= r
        value = multiply_add(first_order, r, exponential, 1 / 3, out=r)
        slope = namespace(r).multiply(first_order, 1 / 3, out=first_order) if with_slope else None
        return value, slope

    def _by_bessel_functions(self, r: Array, with_slope: bool) -> tuple[Array, Array | None]:
        apart = r > _COINCIDENT
        x = np.asarray(on_host(r), float).clip(_COINCIDENT, 600)
        # `kve` is K times exp(x), which the last term takes out again.
        log_front = (1 - self.nu) * math.log(2) - math.lgamma(self.nu) - x

        def of_order(order: float) -> Array:
            values = np.exp(log_front + order * np.log(x)) * special.kve(order, x)
            return like(torch.from_numpy(values), r)

        value = namespace(r).where(apart, of_order(self.nu), 1.0)
        slope = of_order(self.nu - 1) * apart if with_slope else None
        return value, slope


@dataclass(frozen=True)
class RationalProfile(Profile):
    """`(1 + r^2 / (2 alpha))^-alpha`."""

    alpha: float
    family = Family.RATIONAL

    def __call__(self, r: Array, with_slope: bool = False) -> tuple[Array, Array | None]:
        r *= r
        r /= 2 * self.alpha
        exponent = namespace(r).log1p(r)
        exponent *= self.alpha
        value = exp_neg(exponent)
        slope = value / (1 + r) if with_slope else None
        return value, slope

    def by_alpha(self, r: Array) -> Array:
        excess = r * r / (2 * self.alpha)
        logarithm = namespace(r).log1p(excess)
        return (excess / (1 + excess) - logarithm) * exp_neg(self.alpha * logarithm)


@dataclass(frozen=True)
class CauchyProfile(Profile):
    """`1 / (1 + r^2)`."""

    family = Family.CAUCHY

    def __call__(self, r: Array, with_slope: bool = False) -> tuple[Array, Array | None]:
        r *= r
        r += 1
        value = namespace(r).reciprocal(r, out=r)
        slope = 2 * value * value if with_slope else None
        return value, slope


@dataclass(frozen=True)
class SphericalProfile(Profile):
    """`1 - 1.5 r + 0.5 r^3`, which is `(1 - r)^2 (1 + r / 2)`, up to r = 1, and 0 beyond."""

    family = Family.SPHERICAL

    def __call__(self, r: Array, with_slope: bool = False) -> tuple[Array, Array | None]:
        r = r.clip(max=1)
        slope = _over_distance(1.5 * (1 - r * r), r) if with_slope else None
        value = (1 - r) ** 2 * (1 + r / 2)
        return value, slope


@dataclass(frozen=True)
class LaplacianProfile(Profile):
    """`exp(-r)` of the L1 distance."""

    distance = "cityblock"
    family = Family.LAPLACIAN

    def __call__(self, r: Array, with_slope: bool = False) -> tuple[Array, Array | None]:
        return torch.exp(-r), None


@dataclass(frozen=True)
class LabelProfile(Profile):
    """`exp(-alpha r)`, where r is 0 for equal labels and 1 for any others."""

    alpha: float
    distance = "label"
    family = Family.LABEL

    def __call__(self, r: Array, with_slope: bool = False) -> tuple[Array, Array | None]:
        return torch.exp(-self.alpha * r), None


@dataclass(frozen=True)
class AnovaProfile(Profile):
    """`1 - alpha + alpha exp(-r)`, on one axis."""

    alpha: float
    distance = "cityblock"
    family = Family.ANOVA

    def __call__(self, r: Array, with_slope: bool = False) -> tuple[Array, Array | None]:
        return 1 + self.alpha * torch.expm1(-r), None


class DotProductProfile(Profile):
    """The dot product itself, for a kernel that compiled code cannot serve."""

    distance = "dot product"
    family = None

    def __call__(self, r: Array, with_slope: bool = False) -> tuple[Array, Array | None]:
        return r, None


@dataclass(frozen=True)
class PowerProfile(Profile):
    """`r^degree` of the dot product. `has_offset` says that a constant coordinate is appended."""

    degree: int
    has_offset: bool
    distance = "dot product"

    @property
    def family(self) -> Family | None:
        return Family.LINEAR if self.degree == 1 and not self.has_offset else None

    def __call__(self, r: Array, with_slope: bool = False) -> tuple[Array, Array | None]:
        return r**self.degree, None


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
