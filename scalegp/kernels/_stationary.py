"""Kernels that depend only on the difference `x - z`, and their spectral densities.

All but `Periodic` and `Constant` read it as `u = R (x - z) / lengthscale`, with `r = |u|`.
"""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cache
from numbers import Real

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import special
from torch import Tensor

from scalegp._numerics.linalg import Array, namespace
from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.periodogram import strongest_period
from scalegp._numerics.randomness import Independent
from scalegp.kernels._covariance import Context, Covariance, Direction, Pullback
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._leaf import Bounds, Names, OnColumns, Radial
from scalegp.kernels._metric import MetricCovariance
from scalegp.kernels._profiles import (
    CauchyProfile,
    GaussianProfile,
    LaplacianProfile,
    MaternProfile,
    RationalProfile,
    SphericalProfile,
)

# The range of a Matérn's nu.
_ROUGHEST = 0.1
_SMOOTHEST = 20.0
_DIMENSIONS = 3  # the most in which the spherical kernel is valid
# Its correlation is a half at a third of the range, and the other kernels' near one length scale.
_RANGE_IN_LENGTHSCALES = 3.0
# The harmonics of a periodic kernel end where the rest have this share of its variance.
_LEAST_HARMONIC = 1e-13
_MOST_HARMONICS = 400


@dataclass(eq=False, repr=False)
class Stationary(OnColumns):
    """The arguments that these kernels share, which `RBF` describes."""

    lengthscale: ArrayLike | None = None
    variance: float | None = None
    _: KW_ONLY
    rotation: ArrayLike | str | None = None
    projection: ArrayLike | None = None
    ranks: ArrayLike | None = None


class RBF(Stationary):
    """`variance * exp(-r^2 / 2)`: infinitely smooth functions.

    Args:
        lengthscale: In the units of the inputs. One number is shared by the columns; a sequence
            or `None` gives each its own.
        variance: Of the function, in squared units of y.
        rotation: `None`, `"learn"`, or an orthogonal matrix R, applied before the length scales.
        projection: In place of a rotation, a matrix (k, d) whose rows are the axes, with k <= d.
            They then have a length scale each.
        ranks: `True` moves each column most of the way to its normal score, which suits skewed
            inputs. A fitted kernel holds the quantiles (K, d) that this took.
        fixed: The names of the hyperparameters to hold.
        columns: The inputs to use, by position or name. All by default.
        bounds: Ranges within which hyperparameters are learned, such as `{"lengthscale": (10,
            500)}`, in their own units. An end may be `None`, or have one number for each column.
    """

    def _bind(self, context: Context) -> Covariance:
        return GaussianCovariance(self, context)


@dataclass(eq=False, repr=False)
class _Smoothness:
    """As the last base of a dataclass, it supplies the first argument."""

    nu: float = 2.5


@dataclass(eq=False, repr=False)
class Matern(Stationary, _Smoothness):
    """The Matérn kernel, whose functions have `ceil(nu) - 1` derivatives.

    `nu` of 0.5 (exponential), 1.5 and 2.5 are fast; others up to 20 need Bessel functions, and
    infinity is `RBF`. `nu` is never learned. The other arguments are those of `RBF`.
    """

    def _bind(self, context: Context) -> Covariance:
        if self.nu == math.inf:
            return GaussianCovariance(self, context, others=("nu",))
        if not isinstance(self.nu, Real) or not _ROUGHEST <= self.nu <= _SMOOTHEST:
            raise ValueError(
                f"Matern's nu must be between {_ROUGHEST} and {_SMOOTHEST:g}, not {self.nu!r}. "
                "The usual values are 0.5, 1.5 and 2.5; for a smoother kernel use RBF."
            )
        return MaternCovariance(self, context, float(self.nu))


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


class GaussianCovariance(MetricCovariance):
    profile = GaussianProfile()

    def draw(self, source: Independent) -> Tensor:
        return as_tensor(source.normal())


class MaternCovariance(MetricCovariance):
    def __init__(
        self, kernel: Kernel, context: Context, nu: float, learnable: tuple[str, ...] = ()
    ) -> None:
        super().__init__(kernel, context, learnable=learnable, others=("nu",))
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
        """A normal whose variance has a gamma distribution."""
        return as_tensor(source.normal() * np.sqrt(source.gamma(self.profile.alpha)))


class _CauchyCovariance(MetricCovariance):
    profile = CauchyProfile()

    def draw(self, source: Independent) -> Tensor:
        """A normal whose variance has an exponential distribution."""
        return as_tensor(source.normal() * np.sqrt(2 * source.gamma(1.0)))


class _LaplacianCovariance(MetricCovariance):
    profile = LaplacianProfile()

    def _between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        value, _ = self.profile(torch.cdist(U.to(dtype), V.to(dtype), p=1))
        return self.variance() * value

    def draw(self, source: Independent) -> Tensor:
        """Cauchy's distribution on each axis."""
        return as_tensor(np.tan(math.pi * (source.uniform() - 0.5)))


class Spherical(Stationary):
    """`variance * (1 - 1.5 r + 0.5 r^3)` up to `r = 1`, and 0 beyond: the model of geostatistics.

    `lengthscale` is the range, at which the correlation ends. It is a valid kernel on at most three
    columns, of which longitude and latitude take up all. Arguments as for `RBF`.
    """

    def _bind(self, context: Context) -> Covariance:
        return _SphericalCovariance(self, context)


@cache
def _tabulated_tail() -> tuple[np.ndarray, np.ndarray]:
    """`P(T > t)` in rising order, and t."""
    t = np.geomspace(1e4, 1e-2, 20_000)
    sine_integral, _ = special.sici(2 * t)
    bessels = 2 * special.spherical_jn(0, t) ** 2 + special.spherical_jn(1, t) ** 2
    return 1 - 2 / math.pi * (sine_integral - t * bessels), t


class _SphericalCovariance(MetricCovariance):
    """The share of their volume that two balls of diameter 1 have in common.

    Its spectral density in three dimensions is therefore the square of a ball's Fourier transform.
    For half the length t of a frequency, and the spherical Bessel functions j0 and j1:

        p(t) = 6 j1(t)^2 / pi,      P(T < t) = 2 (Si(2 t) - t (2 j0(t)^2 + j1(t)^2)) / pi

    In fewer dimensions, a frequency is the first coordinates of such a draw.
    """

    profile = SphericalProfile()

    def __init__(self, kernel: Spherical, context: Context) -> None:
        super().__init__(kernel, context)
        if len(self.inputs) > _DIMENSIONS:
            globe = " (longitude and latitude count as three)" if self.on_globe else ""
            raise ValueError(
                f"Spherical is a valid kernel on at most three columns, but has "
                f"{len(self.inputs)}{globe}. Restrict it with columns= and multiply it by a kernel "
                "on the others, or use Matern(nu=0.5)."
            )

    def _typical_lengthscale(self, context: Context, shared: bool) -> float | np.ndarray:
        return _RANGE_IN_LENGTHSCALES * super()._typical_lengthscale(context, shared)

    def draw(self, source: Independent) -> Tensor:
        """A normal vector in three dimensions, with its length mapped to the spectrum's."""
        normal = source.normal()
        squared_length = np.square(normal).sum(1, keepdims=True)
        n_unseen = _DIMENSIONS - source.width
        if n_unseen > 0:
            squared_length += n_unseen * source.gamma(n_unseen / 2)
        tail, (tails, halves) = special.chdtrc(_DIMENSIONS, squared_length), _tabulated_tail()
        # Beyond the table, `P(T > t)` is `3 / (pi t)`.
        half = np.where(tail < tails[0], 3 / (math.pi * tail), np.interp(tail, tails, halves))
        return as_tensor(normal * (2 * half) / np.sqrt(squared_length))


@dataclass(eq=False, repr=False)
class Periodic(OnColumns):
    """`variance * exp(-2 sum_j sin^2(pi (x_j - z_j) / period_j) / lengthscale_j^2)`.

    Args:
        period: In the units of the inputs, or a `Timedelta`: one, or one per column. `None` starts
            at the peak of each column's periodogram.
        lengthscale: Without units; smaller values allow more detail within a period.

    The other arguments are those of `RBF`.
    """

    period: ArrayLike | None = None
    lengthscale: ArrayLike | None = None
    variance: float | None = None

    def _bind(self, context: Context) -> Covariance:
        return _PeriodicCovariance(self, context)


class _PeriodicCovariance(Radial):
    """An RBF kernel on each input wrapped round a circle (MacKay, 1998). Cosines come first:

    u = (cos(angle), sin(angle)) / lengthscale,      angle = 2 pi x / period
    """

    profile = GaussianProfile()

    def __init__(self, kernel: Periodic, context: Context) -> None:
        super().__init__(kernel, context, ("period", "lengthscale", "variance"))
        self.refuse_globe()

        def typical_period() -> ArrayLike:
            if kernel.period is not None:
                return self._checked("period", kernel.period, per_column=True)
            assert context.sample is not None
            X, y = context.sample
            allowed = self.range_of("period", per_column=True)
            lows, highs = (np.broadcast_to(end, len(self.inputs)) for end in allowed)
            return [
                strongest_period(x.numpy(), y.numpy(), low, high)
                for x, low, high in zip(self.centred(X).T, lows, highs, strict=True)
            ]

        def typical_lengthscale() -> ArrayLike:
            return np.full(self.lengthscale_shape(), math.sqrt(len(self.inputs)))

        self._period = self.number("period", "period", context, typical_period, per_column=True)
        self._lengthscale = self.number(
            "lengthscale", "shape", context, typical_lengthscale, per_column=True
        )
        self._variance = self.number("variance", "variance", context, lambda: context.target)

    def _angles(self, A: Array) -> Array:
        return 2 * math.pi * self.centred(A) / self._period.like(A)

    def embed(self, A: Array) -> Array:
        angle = self._angles(A)
        radius = 1 / self._lengthscale.like(A)
        xp = namespace(A)
        return xp.concatenate([radius * xp.cos(angle), radius * xp.sin(angle)], -1)

    def _embed_with_pullback(self, X: Array) -> tuple[Array, Pullback]:
        if isinstance(X, Tensor):
            return super()._embed_with_pullback(X)
        U, angle = self.embed(X), self._angles(X)

        def pull_back(by_points: np.ndarray) -> list[tuple[Tensor, Array]]:
            (cos, sin), (by_cos, by_sin) = np.hsplit(U, 2), np.hsplit(by_points, 2)
            return [
                self._lengthscale.summed(-cos * by_cos - sin * by_sin),
                self._period.summed(angle * (sin * by_cos - cos * by_sin)),
            ]

        return U, pull_back

    @property
    def n_loadings(self) -> int:
        """On one column. Harmonic k has the share `2 ive(k, 1 / lengthscale^2)` of the variance."""
        shares = special.ive(np.arange(_MOST_HARMONICS), self._lengthscale().item() ** -2)
        return 2 * int(np.sum(~(shares < _LEAST_HARMONIC))) - 1

    def loadings(self, A: Tensor) -> tuple[Tensor, Tensor]:
        """Its cosines and sines (n, r), and the same times their variances."""
        multiples = torch.arange(self.n_loadings // 2 + 1.0, dtype=A.dtype)
        # The shares as a Fourier series, since SciPy's have no gradient.
        grid = A.new_tensor(np.linspace(0, 2 * math.pi, 4 * len(multiples), endpoint=False))
        profile = torch.exp((grid.cos() - 1) / self._lengthscale() ** 2)
        shares = (multiples[:, None] * grid).cos() @ profile / len(grid)
        angles = self._angles(A) * multiples
        waves = torch.cat([angles.cos(), angles[:, 1:].sin()], 1)
        return waves, waves * self.variance() * torch.cat([shares[:1], *[2 * shares[1:]] * 2])

    def tangents(self, A: Tensor) -> Tensor:
        """The derivative of each coordinate by the logarithm of its frequency."""
        if not self._period.free:
            return super().tangents(A)
        angle = self._angles(A)
        arc = angle / self._lengthscale().to(A)
        return torch.cat([-arc * angle.sin(), arc * angle.cos()], -1)

    def directions(self) -> list[Direction]:
        width = 2 * len(self.inputs)
        directions = []
        # A length scale moves each coordinate along itself, and a period along its tangent.
        for number, first_source in ((self._lengthscale, 0), (self._period, width)):
            if not number.free:
                continue
            logarithms = number.value.reshape(-1)
            for entry, logarithm in enumerate(logarithms):
                targets = range(entry, width, len(logarithms))
                pairs = [(first_source + target, target) for target in targets]
                directions.append(Direction(-logarithm, pairs))
        return directions

    def draw(self, source: Independent) -> Tensor:
        """Whole harmonics, whose distribution is that of a difference of two Poisson counts."""
        rate = 0.5 / self._lengthscale().detach().numpy() ** 2
        return as_tensor(source.poisson(rate) - source.poisson(rate))

    def frequencies(self, draws: Tensor) -> Tensor:
        return self.widen(2 * math.pi * draws * self.scale / self._period())


@dataclass(eq=False, repr=False)
class Constant(Kernel):
    """`variance` between any two points: an unknown level in a sum, and a scale in a product.

    `fixed` and `bounds` are as for `RBF`.
    """

    variance: float | None = None
    _: KW_ONLY
    fixed: Names = ()
    bounds: Bounds = None

    def _bind(self, context: Context) -> Covariance:
        return _ConstantCovariance(self, context)


class _ConstantCovariance(Radial):
    """An RBF kernel on a metric that takes every input to one point."""

    isotropic = True
    is_constant = True
    profile = GaussianProfile()

    def __init__(self, kernel: Constant, context: Context) -> None:
        super().__init__(kernel, context, ("variance",))
        self._variance = self.number("variance", "variance", context, lambda: context.target)

    def embed(self, A: Array) -> Array:
        # A product, so that results have a gradient in the inputs, which is zero.
        return 0 * A[..., :1]

    def _between(self, U: Array, V: Array, dtype: torch.dtype) -> Array:
        matrix = self._variance.like(U) + U + V.mT
        return matrix.to(dtype) if isinstance(matrix, Tensor) else matrix

    def draw(self, source: Independent) -> Tensor:
        """Its whole spectrum lies at the frequency zero."""
        return as_tensor(np.zeros((source.count, source.width)))

    def frequencies(self, draws: Tensor) -> Tensor:
        return self.widen(draws)
