"""Kernels that depend only on the scaled difference `u = R (x - z) / lengthscale`, `r = |u|`."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.randomness import Independent
from scalegp.kernels._bounds import Bounds
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._leaf import Columns, Names
from scalegp.kernels._metric import MetricCovariance
from scalegp.kernels._profiles import (
    CauchyProfile,
    GaussianProfile,
    LaplacianProfile,
    MaternProfile,
    RationalProfile,
)

# The range of a Matérn's nu.
_ROUGHEST = 0.1
_SMOOTHEST = 20.0


@dataclass(eq=False, repr=False)
class Stationary(Kernel):
    """The arguments that these kernels share, which `RBF` describes."""

    lengthscale: ArrayLike | None = None
    variance: float | None = None
    _: KW_ONLY
    rotation: ArrayLike | str | None = None
    fixed: Names = ()
    columns: Columns = None
    bounds: Bounds = None


class RBF(Stationary):
    """`variance * exp(-r^2 / 2)`: infinitely smooth functions.

    Args:
        lengthscale: In the units of the inputs. One number is shared by the columns; a sequence
            or `None` gives each its own.
        variance: Of the function, in squared units of y.
        rotation: `None`, `"learn"`, or an orthogonal matrix R, applied before the length scales.
        fixed: The names of the numbers to hold.
        columns: The inputs to use, by position or name. All by default.
        bounds: Ranges within which numbers are learned, such as `{"lengthscale": (10, 500)}`, in
            their own units. An end may be `None`, or have one number for each column.
    """

    def _bind(self, context: Context) -> Covariance:
        return _GaussianCovariance(self, context)


class Matern(Stationary):
    """The Matérn kernel, whose functions have `ceil(nu) - 1` derivatives.

    `nu` of 0.5 (exponential), 1.5 and 2.5 are fast; others up to 20 need Bessel functions, and
    infinity is `RBF`. `nu` is never learned. The other arguments are those of `RBF`.
    """

    def __init__(
        self,
        nu: float = 2.5,
        lengthscale: ArrayLike | None = None,
        variance: float | None = None,
        *,
        rotation: ArrayLike | str | None = None,
        fixed: Names = (),
        columns: Columns = None,
        bounds: Bounds = None,
    ) -> None:
        super().__init__(
            lengthscale, variance, rotation=rotation, fixed=fixed, columns=columns, bounds=bounds
        )
        self.nu = nu

    def _bind(self, context: Context) -> Covariance:
        if self.nu == math.inf:
            return _GaussianCovariance(self, context, others=("nu",))
        if not isinstance(self.nu, Real) or not _ROUGHEST <= self.nu <= _SMOOTHEST:
            raise ValueError(
                f"Matern's nu must be between {_ROUGHEST} and {_SMOOTHEST:g}, not {self.nu!r}. "
                "The usual values are 0.5, 1.5 and 2.5; for a smoother kernel use RBF."
            )
        return _MaternCovariance(self, context, float(self.nu))


@dataclass(eq=False, repr=False)
class RationalQuadratic(Stationary):
    """`variance * (1 + r^2 / (2 alpha))^-alpha`: a mixture of RBF kernels of many length scales.

    A small `alpha` mixes a wide range of them. The other arguments are those of `RBF`.
    """

    _: KW_ONLY
    alpha: float | None = None

    def _bind(self, context: Context) -> Covariance:
        return _RationalCovariance(self, context)


class Cauchy(Stationary):
    """`variance / (1 + r^2)`: smooth, with long-range correlation. Arguments as for `RBF`."""

    def _bind(self, context: Context) -> Covariance:
        return _CauchyCovariance(self, context)


class Laplacian(Stationary):
    """`variance * exp(-sum |u_j|)`, with the L1 distance. Arguments as for `RBF`."""

    def _bind(self, context: Context) -> Covariance:
        return _LaplacianCovariance(self, context, euclidean=False)


class _GaussianCovariance(MetricCovariance):
    profile = GaussianProfile()

    def draw(self, source: Independent) -> Tensor:
        return as_tensor(source.normal())


class _MaternCovariance(MetricCovariance):
    def __init__(self, kernel: Kernel, context: Context, nu: float) -> None:
        super().__init__(kernel, context, others=("nu",))
        self._nu = nu

    @property
    def profile(self) -> MaternProfile:
        return MaternProfile(self._nu)

    def draw(self, source: Independent) -> Tensor:
        """Student's t with 2 nu degrees of freedom."""
        return as_tensor(source.normal() / np.sqrt(source.gamma(self._nu)))


class _RationalCovariance(MetricCovariance):
    def __init__(self, kernel: Kernel, context: Context) -> None:
        super().__init__(kernel, context, learnable=("alpha",))
        self._alpha = self.number("alpha", "shape", context, lambda: 1.0)

    @property
    def profile(self) -> RationalProfile:
        return RationalProfile(float(self._alpha().detach()))

    def alpha(self) -> Tensor:
        return self._alpha()

    def draw(self, source: Independent) -> Tensor:
        """A normal whose variance has a gamma law."""
        return as_tensor(source.normal() * np.sqrt(source.gamma(self.profile.alpha)))


class _CauchyCovariance(MetricCovariance):
    profile = CauchyProfile()

    def draw(self, source: Independent) -> Tensor:
        """A normal whose variance has an exponential law."""
        return as_tensor(source.normal() * np.sqrt(2 * source.gamma(1.0)))


class _LaplacianCovariance(MetricCovariance):
    profile = LaplacianProfile()

    def _between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        value, _ = self.profile(torch.cdist(U.to(dtype), V.to(dtype), p=1))
        return self.variance() * value

    def draw(self, source: Independent) -> Tensor:
        """Cauchy's law on each axis."""
        return as_tensor(np.tan(math.pi * (source.uniform() - 0.5)))
