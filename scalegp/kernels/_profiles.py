"""Each kernel's correlation c as a function of one number r, on tensors or arrays.

The formulas are those of Rasmussen and Williams (2006, section 4.2). `_compiled_profiles.py` has
their compiled twins, in the same order.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar, Literal

import numpy as np
import torch
from scipy import special
from torch import Tensor

from scalegp._numerics.linalg import Array, like, multiply_add, namespace
from scalegp._runtime.devices import on_host

_LOG2_E = math.log2(math.e)
# Correlations below exp(-60) are zero for every purpose, and smaller ones are slow subnormals.
_LARGEST_EXPONENT = 60.0
# Points that are closer than this coincide. A profile with a kink gets the slope 0 there.
_COINCIDENT = 1e-12
_WORTH_TORCH = 8000  # entries, from which its quicker exponential repays its slower calls


class Family(IntEnum):
    """The profiles that compiled code knows. A Matérn's number is twice its nu."""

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


def _exp_neg(x: Array) -> Array:
    """`exp(-x)`, through torch's `exp2`, which is 2 to 3 times as fast. Clamps `x` in place."""
    if isinstance(x, Tensor):
        return x.clamp_(max=_LARGEST_EXPONENT).mul(-_LOG2_E).exp2_()
    if x.size > _WORTH_TORCH:
        return _exp_neg(torch.from_numpy(x)).numpy()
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
        value = _exp_neg(r)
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
        exponential = _exp_neg(r)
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
        value = _exp_neg(exponent)
        slope = value / (1 + r) if with_slope else None
        return value, slope

    def by_alpha(self, r: Array) -> Array:
        excess = r * r / (2 * self.alpha)
        logarithm = namespace(r).log1p(excess)
        return (excess / (1 + excess) - logarithm) * _exp_neg(self.alpha * logarithm)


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
