"""Kernels that depend only on the scaled difference `u = R (x - z) / lengthscale`, `r = |u|`."""

import math
from numbers import Real

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.randomness import Independent
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._leaf import Columns, Names
from scalegp.kernels._metric import MetricCovariance
from scalegp.kernels._profiles import (
    Family,
    GaussianProfile,
    MaternProfile,
    Profile,
    SquaredDistance,
    radial_matrix,
)

_ROUGHEST, _SMOOTHEST = 0.1, 20.0


class _Stationary(Kernel):
    def __init__(
        self,
        lengthscale: ArrayLike | None = None,
        variance: float | None = None,
        *,
        rotation: ArrayLike | str | None = None,
        fixed: Names = (),
        columns: Columns = None,
    ) -> None:
        self.lengthscale = lengthscale
        self.variance = variance
        self.rotation = rotation
        self.fixed = fixed
        self.columns = columns


class RBF(_Stationary):
    """`variance * exp(-r^2 / 2)`: infinitely smooth functions.

    Args:
        lengthscale: In the units of the inputs. One number is shared by the columns; a sequence
            or `None` gives each its own.
        variance: Of the function, in squared units of y.
        rotation: `None`, `"learn"`, or an orthogonal matrix R, applied before the length scales.
        fixed: The names of the numbers to hold.
        columns: The inputs to use, by position or name. All by default.
    """

    def _bind(self, context: Context) -> Covariance:
        return RadialCovariance(self, context, GaussianProfile())


class Matern(_Stationary):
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
    ) -> None:
        super().__init__(lengthscale, variance, rotation=rotation, fixed=fixed, columns=columns)
        self.nu = nu

    def _bind(self, context: Context) -> Covariance:
        if self.nu == math.inf:
            return RadialCovariance(self, context, GaussianProfile(), ("nu",))
        if not isinstance(self.nu, Real) or not _ROUGHEST <= self.nu <= _SMOOTHEST:
            raise ValueError(
                f"Matern's nu must be between {_ROUGHEST} and {_SMOOTHEST:g}, not {self.nu!r}. "
                "The usual values are 0.5, 1.5 and 2.5; for a smoother kernel use RBF."
            )
        return RadialCovariance(self, context, MaternProfile(float(self.nu)), ("nu",))


class RationalQuadratic(_Stationary):
    """`variance * (1 + r^2 / (2 alpha))^-alpha`: a mixture of RBF kernels of many length scales.

    A small `alpha` mixes a wide range of them. The other arguments are those of `RBF`.
    """

    def __init__(
        self,
        lengthscale: ArrayLike | None = None,
        variance: float | None = None,
        *,
        alpha: float | None = None,
        rotation: ArrayLike | str | None = None,
        fixed: Names = (),
        columns: Columns = None,
    ) -> None:
        super().__init__(lengthscale, variance, rotation=rotation, fixed=fixed, columns=columns)
        self.alpha = alpha

    def _bind(self, context: Context) -> Covariance:
        return _RationalCovariance(self, context)


class Cauchy(_Stationary):
    """`variance / (1 + r^2)`: smooth, with long-range correlation. Arguments as for `RBF`."""

    def _bind(self, context: Context) -> Covariance:
        return _CauchyCovariance(self, context)


class Laplacian(_Stationary):
    """`variance * exp(-sum |u_j|)`, with the L1 distance. Arguments as for `RBF`."""

    def _bind(self, context: Context) -> Covariance:
        return _LaplacianCovariance(self, context, euclidean=False)


class RadialCovariance(MetricCovariance):
    """RBF and Matérn, whose spectra are Gaussian and Student-t."""

    def __init__(
        self, kernel: Kernel, context: Context, profile: Profile, extra: tuple[str, ...] = ()
    ) -> None:
        super().__init__(kernel, context, extra=extra)
        self.profile = profile
        if not isinstance(profile, MaternProfile):
            self.family = Family.GAUSSIAN
        elif profile.nu in (0.5, 1.5, 2.5):
            self.family = Family(round(2 * profile.nu))

    def between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        return radial_matrix(U, V, self.variance(), self.profile, dtype)

    def draw(self, source: Independent) -> Tensor:
        draws = source.normal()
        if isinstance(self.profile, MaternProfile):
            draws /= np.sqrt(source.gamma(self.profile.nu))
        return as_tensor(draws)


def _squared_distances(U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
    return radial_matrix(U, V, U.new_ones(()), SquaredDistance(), dtype)


class _RationalCovariance(MetricCovariance):
    family = Family.RATIONAL

    def __init__(self, kernel: Kernel, context: Context) -> None:
        super().__init__(kernel, context, extra=("alpha",))
        self._alpha = self.number("alpha", "shape", context, lambda: 1.0)

    def alpha(self) -> Tensor:
        return self._alpha()

    def between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        alpha = self._alpha()
        log_base = torch.log1p(_squared_distances(U, V, dtype) / (2 * alpha))
        return self.variance() * torch.exp(-alpha * log_base)

    def draw(self, source: Independent) -> Tensor:
        return as_tensor(source.normal() * np.sqrt(source.gamma(float(self._alpha().detach()))))


class _CauchyCovariance(MetricCovariance):
    family = Family.CAUCHY

    def between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        return self.variance() / (1 + _squared_distances(U, V, dtype))

    def draw(self, source: Independent) -> Tensor:
        return as_tensor(source.normal() * np.sqrt(2 * source.gamma(1.0)))


class _LaplacianCovariance(MetricCovariance):
    family = Family.LAPLACIAN

    def between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        return self.variance() * torch.exp(-torch.cdist(U.to(dtype), V.to(dtype), p=1))

    def draw(self, source: Independent) -> Tensor:
        return as_tensor(np.tan(math.pi * (source.uniform() - 0.5)))
