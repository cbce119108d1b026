"""The spherical kernel: the share of their volume that two balls of diameter 1 have in common.

Its spectral density in three dimensions is therefore the square of a ball's Fourier transform. For
half the length t of a frequency, and the spherical Bessel functions j0 and j1:

    p(t) = 6 j1(t)^2 / pi,      P(T < t) = 2 (Si(2 t) - t (2 j0(t)^2 + j1(t)^2)) / pi

In fewer dimensions, a frequency is the first coordinates of such a draw.
"""

import math
from functools import cache

import numpy as np
from scipy import special
from torch import Tensor

from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.randomness import Independent
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._metric import MetricCovariance
from scalegp.kernels._profiles import SphericalProfile
from scalegp.kernels._stationary import Stationary

_DIMENSIONS = 3
# The correlation is a half at a third of the range, and the other kernels' near one length scale.
_RANGE_IN_LENGTHSCALES = 3.0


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


def _frequency_lengths(tail: np.ndarray) -> np.ndarray:
    """The lengths that a frequency exceeds with these probabilities."""
    tails, halves = _tabulated_tail()
    # Beyond the table, `P(T > t)` is `3 / (pi t)`.
    half = np.where(tail < tails[0], 3 / (math.pi * tail), np.interp(tail, tails, halves))
    return 2 * half


class _SphericalCovariance(MetricCovariance):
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
        """A normal vector in three dimensions, with its length mapped to the spectrum's law."""
        normal = source.normal()
        squared_length = np.square(normal).sum(1, keepdims=True)
        n_unseen = _DIMENSIONS - source.width
        if n_unseen > 0:
            squared_length += n_unseen * source.gamma(n_unseen / 2)
        lengths = _frequency_lengths(special.chdtrc(_DIMENSIONS, squared_length))
        return as_tensor(normal * lengths / np.sqrt(squared_length))
