"""Each kernel's correlation c as a function of one number r, in torch.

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

_LOG2_E = math.log2(math.e)
# Correlations below exp(-60) are zero for every purpose, and smaller ones are slow subnormals.
_LARGEST_EXPONENT = 60.0
# Points that are closer than this coincide. A profile with a kink gets the slope 0 there.
_COINCIDENT = 1e-12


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
    def __call__(self, r: Tensor, with_slope: bool = False) -> tuple[Tensor, Tensor | None]:
        """`c(r)`, and if asked the slope `-c'(r) / r`.

        A profile of the Euclidean distance may overwrite `r`. The others have no slope, and are
        left to autograd.
        """

    def by_alpha(self, r: Tensor) -> Tensor:
        """The derivative of `c(r)` by the shape parameter."""
        return torch.zeros_like(r)


def _exp_neg(x: Tensor) -> Tensor:
    """`exp(-x)`, through `exp2`, which is twice as fast. Clamps `x` in place."""
    return x.clamp_(max=_LARGEST_EXPONENT).mul(-_LOG2_E).exp2_()


@dataclass(frozen=True)
class GaussianProfile(Profile):
    """`exp(-r^2 / 2)`."""

    family = Family.GAUSSIAN

    def __call__(self, r: Tensor, with_slope: bool = False) -> tuple[Tensor, Tensor | None]:
        value = _exp_neg(r.square_().mul_(0.5))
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

    def __call__(self, r: Tensor, with_slope: bool = False) -> tuple[Tensor, Tensor | None]:
        if self.nu not in (0.5, 1.5, 2.5):
            return self._by_bessel_functions(r, with_slope)
        exponential = _exp_neg(r)
        if self.nu == 0.5:
            slope = (exponential / r).masked_fill_(r < _COINCIDENT, 0.0) if with_slope else None
            return exponential, slope
        if self.nu == 1.5:
            # (1 + r) exp(-r)
            return torch.addcmul(exponential, r, exponential, out=r), exponential
        # (1 + r + r^2 / 3) exp(-r)
        first_order = torch.addcmul(exponential, r, exponential)
        value = torch.addcmul(first_order, r.square_(), exponential, value=1 / 3, out=r)
        slope = first_order.div_(3) if with_slope else None
        return value, slope

    def _by_bessel_functions(self, r: Tensor, with_slope: bool) -> tuple[Tensor, Tensor | None]:
        apart = r > _COINCIDENT
        x = r.double().clamp(_COINCIDENT, 600).cpu().numpy()
        # `kve` is K times exp(x), which the last term takes out again.
        log_front = (1 - self.nu) * math.log(2) - math.lgamma(self.nu) - x

        def of_order(order: float) -> Tensor:
            values = np.exp(log_front + order * np.log(x)) * special.kve(order, x)
            return torch.from_numpy(values).to(r)

        value = of_order(self.nu).where(apart, 1.0)
        slope = of_order(self.nu - 1) * apart if with_slope else None
        return value, slope


@dataclass(frozen=True)
class RationalProfile(Profile):
    """`(1 + r^2 / (2 alpha))^-alpha`."""

    alpha: float
    family = Family.RATIONAL

    def __call__(self, r: Tensor, with_slope: bool = False) -> tuple[Tensor, Tensor | None]:
        excess = r.square_().div_(2 * self.alpha)
        value = _exp_neg(excess.log1p().mul_(self.alpha))
        slope = value / excess.add_(1) if with_slope else None
        return value, slope

    def by_alpha(self, r: Tensor) -> Tensor:
        excess = r.square().div_(2 * self.alpha)
        log_slope = (excess / (1 + excess)).sub_(excess.log1p())
        return log_slope.mul_(self(r.clone())[0])


@dataclass(frozen=True)
class CauchyProfile(Profile):
    """`1 / (1 + r^2)`."""

    family = Family.CAUCHY

    def __call__(self, r: Tensor, with_slope: bool = False) -> tuple[Tensor, Tensor | None]:
        value = r.square_().add_(1).reciprocal_()
        slope = value.square().mul_(2) if with_slope else None
        return value, slope


@dataclass(frozen=True)
class SphericalProfile(Profile):
    """`1 - 1.5 r + 0.5 r^3`, which is `(1 - r)^2 (1 + r / 2)`, up to r = 1, and 0 beyond."""

    family = Family.SPHERICAL

    def __call__(self, r: Tensor, with_slope: bool = False) -> tuple[Tensor, Tensor | None]:
        r.clamp_(max=1)
        slope = None
        if with_slope:
            slope = r.reciprocal().sub_(r).mul_(1.5).masked_fill_(r < _COINCIDENT, 0.0)
        value = (1 - r).square_().mul_(r.mul_(0.5).add_(1))
        return value, slope


@dataclass(frozen=True)
class LaplacianProfile(Profile):
    """`exp(-r)` of the L1 distance."""

    distance = "cityblock"
    family = Family.LAPLACIAN

    def __call__(self, r: Tensor, with_slope: bool = False) -> tuple[Tensor, Tensor | None]:
        return torch.exp(-r), None


@dataclass(frozen=True)
class LabelProfile(Profile):
    """`exp(-alpha r)`, where r is 0 for equal labels and 1 for any others."""

    alpha: float
    distance = "label"
    family = Family.LABEL

    def __call__(self, r: Tensor, with_slope: bool = False) -> tuple[Tensor, Tensor | None]:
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

    def __call__(self, r: Tensor, with_slope: bool = False) -> tuple[Tensor, Tensor | None]:
        return r**self.degree, None
