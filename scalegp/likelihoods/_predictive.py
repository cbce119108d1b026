"""The distribution of new observations: `p(y) = integral of p(y | f) N(f; mean, variance) df`.

These are the interface, and the distributions of Gaussian noise: as it is, with local error bars,
and after a transform.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special
from scipy.optimize import elementwise

from scalegp._numerics.scores import gaussian_crps, t_crps, t_log_density
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._table.scaling import Warp
from scalegp.likelihoods._quadrature import LOG_ROOT_2PI, normal_density, on_interval

_MEHLER_TERMS = 16
WARP_NODES = 64
# In standard deviations.
REACH = 8.0
# Without a formula, a moment or the CRPS is a sum over the quantiles at these normal scores.
SCORES = np.linspace(-4.5, 4.5, 25)
SCORE_WEIGHTS = special.softmax(-(SCORES**2) / 2)

# Takes values (m,), and the places (m,) of their distributions, to the chances of at most those.
Cdf = Callable[[np.ndarray, np.ndarray], np.ndarray]
# One number for all the points, or an array (n,).
PerRow = np.ndarray | float


@dataclass(frozen=True)
class Predictive(ABC):
    """In the user's units, with one entry for each of n observations.

    `noise` is the noise's variance, or for heavy tails its squared scale.
    """

    # Whether some values have a chance of their own.
    has_steps: ClassVar[bool] = False

    latent_mean: np.ndarray
    latent_variance: np.ndarray
    noise: PerRow

    def take(self, part: slice | np.ndarray) -> Self:
        """The distribution of some of the observations."""
        changes: dict[str, Any] = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Predictive):
                changes[field.name] = value.take(part)
            elif np.ndim(value):
                changes[field.name] = value[part]
        return replace(self, **changes)

    @property
    def support(self) -> tuple[PerRow, PerRow]:
        """The least and the greatest value that can occur."""
        return -np.inf, np.inf

    @property
    def mean(self) -> np.ndarray:
        return self.latent_mean

    @property
    def noise_variance(self) -> PerRow:
        """The variance that observing adds."""
        return self.noise

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.latent_variance + self.noise_variance)

    @cached_property
    def scale(self) -> np.ndarray:
        """`std`, but never 0: an interpolating model still has rounding error."""
        return np.maximum(self.std, 1e-12 * np.abs(self.mean) + 1e-100)

    def covariance(self, latent: np.ndarray) -> np.ndarray:
        """The observations' covariance (n, n), given the latent one, which it may overwrite."""
        latent[np.diag_indices(len(latent))] += self.noise_variance
        return latent

    @abstractmethod
    def cdf(self, y: np.ndarray) -> np.ndarray:
        """The chance of a value of at most y."""

    def sf(self, y: np.ndarray) -> np.ndarray:
        """The chance of a greater one."""
        return 1 - self.cdf(y)

    @abstractmethod
    def quantile(self, level: PerRow) -> np.ndarray:
        """The least value whose cdf reaches `level`, which lies between 0 and 1."""

    def quantile_bracket(self, level: np.ndarray) -> np.ndarray:
        """(2, n). Cantelli's bounds, with the std doubled as it may come from quadrature."""
        odds = np.sqrt(level / (1 - level))
        return (self.mean + 2 * self.scale * np.array([-1 / odds, odds])).clip(*self.support)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """`(lower, upper)`, with at most half of `1 - level` beyond each."""
        return self.quantile(0.5 - level / 2), self.quantile(0.5 + level / 2)

    def chance_below(self, y: np.ndarray) -> np.ndarray:
        """It is less than `cdf` only where y has a chance of its own."""
        return self.cdf(y)

    def pit(self, y: np.ndarray) -> np.ndarray:
        """The probability integral transform, which is uniform if the predictions are right.

        At a step of the cdf, it is drawn at random from within the step (Czado and others, 2009).
        """
        if not self.has_steps:
            return self.cdf(y)
        share = np.random.default_rng([len(y), 3]).random(len(y))
        return share * self.cdf(y) + (1 - share) * self.chance_below(y)

    @abstractmethod
    def log_density(self, y: np.ndarray) -> np.ndarray:
        """For counts, the log probability."""

    def crps(self, y: np.ndarray) -> np.ndarray:
        """The continuous ranked probability score, in the units of y.

        It is twice the pinball loss, averaged over the levels (Gneiting and Ranjan, 2011).
        """
        total = np.zeros(len(y))
        for level, weight in zip(special.ndtr(SCORES), SCORE_WEIGHTS, strict=True):
            error = y - self.quantile(level)
            total += 2 * weight * error * (level - (error < 0))
        return total

    @abstractmethod
    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Observations (n, s) of draws (n, s) of the latent values."""


def covariance_of_functions(
    latent: np.ndarray, latent_std: np.ndarray, z: np.ndarray, weighted: np.ndarray, std: np.ndarray
) -> np.ndarray:
    """Of one function of each of n jointly normal values, by Mehler's series.

        cov(g_i, g_j) = sum_k a_ik a_jk rho_ij^k,      a_ik = E g_i(z) He_k(z) / sqrt(k!)

    `latent` (n, n) is the values' covariance, and is overwritten. `weighted` (n, nodes) holds each
    function at the standardised nodes z, times their weights. The diagonal is set to `std^2`.
    """
    correlation = latent
    correlation /= np.outer(latent_std, latent_std)
    previous, polynomial = np.ones_like(z), z
    coefficients = []
    for k in range(1, _MEHLER_TERMS + 1):
        coefficients.append((weighted * polynomial).sum(-1))
        following = (z * polynomial - np.sqrt(k) * previous) / np.sqrt(k + 1)
        previous, polynomial = polynomial, following
    covariance = np.zeros_like(latent)
    for a in reversed(coefficients):
        covariance += np.outer(a, a)
        covariance *= correlation
    np.fill_diagonal(covariance, std**2)
    return covariance


def search_quantile(
    cdf: Cdf, level: np.ndarray, bracket: np.ndarray, origin: np.ndarray, unit: np.ndarray
) -> np.ndarray:
    """The least values (n,) within `bracket` (2, n) at which continuous cdfs reach `level` (n,).

    The search is in t, for `y = origin + unit * sinh(t)`, and on the scale of normal quantiles,
    where the cdf of a skewed or heavy-tailed distribution is nearly straight.
    """

    def excess(t: np.ndarray, rows: np.ndarray) -> np.ndarray:
        chance = cdf(origin[rows] + unit[rows] * np.sinh(t), rows)
        return special.ndtri(chance.clip(1e-300, 1 - 1e-16)) - special.ndtri(level[rows])

    ends = tuple(np.arcsinh((bracket - origin) / unit))
    tolerances = {"xatol": 1e-10, "fatol": 1e-10}
    found = elementwise.find_root(
        excess, ends, args=(np.arange(len(level)),), tolerances=tolerances
    )
    # Without a root, the level is reached at the lower end already, or not before the upper.
    end = np.where(found.f_bracket[0] >= 0, *bracket)
    return np.where(found.success, origin + unit * np.sinh(found.x), end)


class GaussianPredictive(Predictive):
    """`N(mean, variance + noise)`."""

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return special.ndtr((y - self.mean) / self.scale)

    def sf(self, y: np.ndarray) -> np.ndarray:
        return special.ndtr((self.mean - y) / self.scale)

    def quantile(self, level: PerRow) -> np.ndarray:
        return self.mean + special.ndtri(level) * self.scale

    def log_density(self, y: np.ndarray) -> np.ndarray:
        z = (y - self.mean) / self.scale
        return -0.5 * z**2 - np.log(self.scale) - LOG_ROOT_2PI

    def crps(self, y: np.ndarray) -> np.ndarray:
        return gaussian_crps(y - self.mean, self.scale)

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise_std = np.sqrt(self.noise).reshape(-1, 1)
        return latent + noise_std * rng.standard_normal(latent.shape)


@dataclass(frozen=True)
class LocalPredictive(GaussianPredictive):
    """Local error bars: the Gaussian's mean and variance, with a t's tails of `df` (n,) > 2."""

    df: np.ndarray

    @cached_property
    def _t_scale(self) -> np.ndarray:
        return self.scale * np.sqrt(1 - 2 / self.df)

    def _t(self, y: np.ndarray) -> np.ndarray:
        return (y - self.mean) / self._t_scale

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return special.stdtr(self.df, self._t(y))

    def sf(self, y: np.ndarray) -> np.ndarray:
        return special.stdtr(self.df, -self._t(y))

    def quantile(self, level: PerRow) -> np.ndarray:
        return self.mean + self._t_scale * special.stdtrit(self.df, level)

    def log_density(self, y: np.ndarray) -> np.ndarray:
        return t_log_density(self._t(y), self.df) - np.log(self._t_scale)

    def crps(self, y: np.ndarray) -> np.ndarray:
        return self._t_scale * t_crps(self._t(y), self.df)

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Gaussian draws, each moved to the same quantile of its own distribution."""
        mean = self.mean[:, None]
        z = (super().observe(latent, rng) - mean) / self.scale[:, None]
        # By the lower tail, whose chances do not round to 1.
        t = -np.sign(z) * special.stdtrit(self.df[:, None], special.ndtr(-np.abs(z).clip(max=8)))
        return mean + self._t_scale[:, None] * t


@dataclass(frozen=True)
class WarpedPredictive(Predictive):
    """Of `y = inverse(g)` under `transform=`, where `base` is the normal distribution of g.

    Quantiles and the density follow by a change of variable. Moments and the CRPS are integrals
    over the standardised g, from where the inverse leaves its floor.
    """

    has_steps = True

    base: Predictive
    warp: Warp

    @classmethod
    def of(cls, base: Predictive, warp: Warp) -> "WarpedPredictive":
        return cls(base.latent_mean, base.latent_variance, base.noise, base, warp)

    @property
    def support(self) -> tuple[float, float]:
        return self.warp.floor, self.warp.highest

    def inverse(self, g: np.ndarray) -> np.ndarray:
        """The values (n, s) of y for those of g."""
        return self.warp.inverse(g)

    def _standardised(self, y: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            g = self.warp.forward(y.clip(*self.support))
        return (g - self.latent_mean) / self.base.scale

    def _at(self, z: PerRow) -> np.ndarray:
        """The opposite of `_standardised`."""
        return self.inverse((self.latent_mean + z * self.base.scale)[:, None])[:, 0]

    @property
    def _at_floor(self) -> np.ndarray:
        return self._standardised(np.full(len(self.latent_mean), self.warp.floor))

    def _nodes(self, highest: PerRow = np.inf) -> tuple[np.ndarray, ...]:
        """z, y's height above its floor and the weights, each (n, nodes), for z up to `highest`."""
        std = self.base.scale
        low = self._at_floor.clip(-REACH, 30)
        # The square of an exponential has its weight two stds further out.
        high = low.clip(0) + REACH + 2 * std.clip(max=12) * self.warp.is_exponential
        z, weights = on_interval(low, np.minimum(high, highest), WARP_NODES)
        y = self.inverse(self.latent_mean[:, None] + std[:, None] * z)
        return z, y - self.warp.floor, weights * normal_density(z)

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, variances = [], []
        for part in spans(len(self.latent_mean), chunk_rows(4 * WARP_NODES)):
            some = self.take(part)
            _, y, weights = some._nodes()
            mean = (weights * y).sum(1)
            above_floor = (weights * (y - mean[:, None]) ** 2).sum(1)
            means.append(self.warp.floor + mean)
            variances.append(above_floor + special.ndtr(some._at_floor) * mean**2)
        return np.concatenate(means), np.concatenate(variances)

    @property
    def mean(self) -> np.ndarray:
        return self._moments[0]

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self._moments[1])

    @property
    def noise_variance(self) -> PerRow:
        """In the transformed units."""
        return self.base.noise_variance

    def covariance(self, latent: np.ndarray) -> np.ndarray:
        z, y, weights = self._nodes()
        return covariance_of_functions(latent, self.base.scale, z, weights * y, self.std)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return np.where(y < self.warp.floor, 0.0, special.ndtr(self._standardised(y)))

    def sf(self, y: np.ndarray) -> np.ndarray:
        return np.where(y < self.warp.floor, 1.0, special.ndtr(-self._standardised(y)))

    def chance_below(self, y: np.ndarray) -> np.ndarray:
        return np.where(y > self.warp.floor, self.cdf(y), 0.0)

    def quantile(self, level: PerRow) -> np.ndarray:
        return self._at(special.ndtri(level))

    def log_density(self, y: np.ndarray) -> np.ndarray:
        is_inside = (y > 0) & (y < self.warp.highest)
        inside = np.where(is_inside, y, 0.5)
        of_inside = self.base.log_density(self.warp.forward(inside)) + self.warp.log_slope(inside)
        of_zero = special.log_ndtr(self._at_floor)
        return np.where(is_inside, of_inside, np.where(y == 0, of_zero, -np.inf))

    def crps(self, y: np.ndarray) -> np.ndarray:
        """`E|Y - y| - E[Y (2 Phi(z) - 1)]`, where `|a| = a + 2 max(-a, 0)`."""
        _, below, weights = self._nodes(self._standardised(y))
        height = y - self.warp.floor
        shortfall = (weights * (height[:, None] - below)).sum(1)
        shortfall += special.ndtr(self._at_floor) * height.clip(0)
        z, values, weights = self._nodes()
        half_spread = (weights * values * (2 * special.ndtr(z) - 1)).sum(1)
        return self.mean - y + 2 * shortfall - half_spread

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.inverse(self.base.observe(latent, rng))
