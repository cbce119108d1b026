"""The law of `y = inverse(g)` for a normal g, under `transform=`.

Quantiles and the density follow by a change of variable. Moments and the CRPS are integrals over
the standardised g, from where a power's inverse leaves 0.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from scalegp._data.warp import Warp
from scalegp._runtime.memory import chunk_rows, spans
from scalegp.likelihoods._predictive import Predictive, covariance_of_functions
from scalegp.likelihoods._quadrature import normal_density, on_interval

_N_NODES = 64
# In standard deviations.
_REACH = 8.0


@dataclass(frozen=True)
class WarpedPredictive(Predictive):
    """`base` is the law of g."""

    has_steps = True

    base: Predictive
    warp: Warp

    @classmethod
    def of(cls, base: Predictive, warp: Warp) -> "WarpedPredictive":
        return cls(base.latent_mean, base.latent_variance, base.noise, base, warp)

    @property
    def uniform(self) -> Predictive:
        return self.base.uniform

    @property
    def support(self) -> tuple[float, float]:
        return 0.0, self.warp.highest

    def _standardised(self, y: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            g = self.warp.forward(y.clip(*self.support))
        return (g - self.latent_mean) / self.base.scale

    def _nodes(self, highest: np.ndarray | float = np.inf) -> tuple[np.ndarray, ...]:
        """z, y and the weights, each (n, nodes), for y above 0 and z up to `highest`."""
        std = self.base.scale
        low = self._standardised(np.zeros(len(std))).clip(-_REACH, 30)
        # The square of an exponential has its weight two stds further out.
        high = low.clip(0) + _REACH + 2 * std.clip(max=12) * self.warp.is_exponential
        z, weights = on_interval(low, np.minimum(high, highest), _N_NODES)
        y = self.warp.inverse(self.latent_mean[:, None] + std[:, None] * z)
        return z, y, weights * normal_density(z)

    @cached_property
    def _chance_of_zero(self) -> np.ndarray:
        return self.cdf(np.zeros(len(self.latent_mean)))

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, variances = [], []
        for part in spans(len(self.latent_mean), chunk_rows(4 * _N_NODES)):
            law = self.take(part)
            _, y, weights = law._nodes()
            mean = (weights * y).sum(1)
            above_zero = (weights * (y - mean[:, None]) ** 2).sum(1)
            means.append(mean)
            variances.append(above_zero + law._chance_of_zero * mean**2)
        return np.concatenate(means), np.concatenate(variances)

    @property
    def mean(self) -> np.ndarray:
        return self._moments[0]

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self._moments[1])

    @property
    def noise_variance(self) -> np.ndarray | float:
        """In the transformed units."""
        return self.base.noise_variance

    def covariance(self, latent: np.ndarray) -> np.ndarray:
        z, y, weights = self._nodes()
        return covariance_of_functions(latent, self.base.scale, z, weights * y, self.std)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return np.where(y < 0, 0.0, special.ndtr(self._standardised(y)))

    def sf(self, y: np.ndarray) -> np.ndarray:
        return np.where(y < 0, 1.0, special.ndtr(-self._standardised(y)))

    def chance_below(self, y: np.ndarray) -> np.ndarray:
        return np.where(y > 0, self.cdf(y), 0.0)

    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        return self.warp.inverse(self.latent_mean + special.ndtri(level) * self.base.scale)

    def log_density(self, y: np.ndarray) -> np.ndarray:
        is_inside = (y > 0) & (y < self.warp.highest)
        inside = np.where(is_inside, y, 0.5)
        of_inside = self.base.log_density(self.warp.forward(inside)) + self.warp.log_slope(inside)
        of_zero = special.log_ndtr(self._standardised(0 * inside))
        return np.where(is_inside, of_inside, np.where(y == 0, of_zero, -np.inf))

    def crps(self, y: np.ndarray) -> np.ndarray:
        """`E|Y - y| - E[Y (2 Phi(z) - 1)]`, where `|a| = a + 2 max(-a, 0)`."""
        _, below, weights = self._nodes(self._standardised(y))
        shortfall = (weights * (y[:, None] - below)).sum(1) + self._chance_of_zero * y.clip(0)
        z, values, weights = self._nodes()
        half_spread = (weights * values * (2 * special.ndtr(z) - 1)).sum(1)
        return self.mean - y + 2 * shortfall - half_spread

    def distance(self, y: np.ndarray) -> np.ndarray:
        z = self._standardised(y)
        # A 0 stands for every value of g up to there.
        return np.abs(np.where(y > 0, z, z.clip(max=0))) * self.base.scale

    def around(self, distance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = self.base.around(distance)
        return self.warp.inverse(lower), self.warp.inverse(upper)

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.warp.inverse(self.base.observe(latent, rng))
