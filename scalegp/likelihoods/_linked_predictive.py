"""The law of new observations under a `Linked` likelihood, by quadrature over the latent value."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from scalegp.likelihoods._counts import LARGEST_COUNT, CountPredictive
from scalegp.likelihoods._predictive import Predictive, covariance_of_functions
from scalegp.likelihoods._quadrature import normal_density, normal_rule, on_interval
from scalegp.likelihoods._tilted import Normal, Outcomes

if TYPE_CHECKING:
    from scalegp.likelihoods._linked import Linked

_NODES, _WEIGHTS = normal_rule(80)
_CDF_NODES = 32
_CRPS_NODES = 16
# In standard deviations of the latent value.
_REACH = 6.0
# Beyond the quantiles at this level, next to nothing is added to the CRPS.
_NEGLIGIBLE = 3e-4
# A quantile is sought within this factor, as a log, of the mean.
_LOG_RANGE = 64.0
_HALVINGS = 10
_SECANT_STEPS = 4


def exposure_of(known: np.ndarray | float) -> np.ndarray:
    """A row with none has a 0 in its place, and an exposure of 1."""
    return np.where(known, known, 1.0)


@dataclass(frozen=True)
class _LinkedPredictive(Predictive):
    exposure: np.ndarray
    law: "Linked"

    @cached_property
    def _latent_std(self) -> np.ndarray:
        return np.sqrt(self.latent_variance + 1e-14)

    def _at_nodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Latent values (n, nodes), and the exposures to go with them."""
        return self.latent_mean[:, None] + self._latent_std[:, None] * _NODES, self.exposure[
            :, None
        ]

    @cached_property
    def mean(self) -> np.ndarray:
        return self.law._mean(*self._at_nodes()) @ _WEIGHTS

    @cached_property
    def noise_variance(self) -> np.ndarray:
        return self.law._variance(*self._at_nodes()) @ _WEIGHTS

    @cached_property
    def std(self) -> np.ndarray:
        deviations = self.law._mean(*self._at_nodes()) - self.mean[:, None]
        return np.sqrt(deviations**2 @ _WEIGHTS + self.noise_variance)

    @property
    def support(self) -> tuple[np.ndarray | float, np.ndarray | float]:
        return 0.0, self.law._highest(self.exposure)

    def covariance(self, latent: np.ndarray) -> np.ndarray:
        weighted = self.law._mean(*self._at_nodes()) * _WEIGHTS
        return covariance_of_functions(latent, self._latent_std, _NODES, weighted, self.std)

    def _cdf(self, y: np.ndarray) -> np.ndarray:
        """Given f, it falls from 1 to 0 within a window, and only that needs nodes."""
        possible = y.clip(0, self.law._highest(self.exposure))
        centre, variance = self.law._rough(possible, self.exposure)
        half_width = 7 * np.sqrt(variance) + 12 * variance
        low, high = (
            ((centre + offset - self.latent_mean) / self._latent_std).clip(-_REACH, _REACH)
            for offset in (-half_width, half_width)
        )
        z, weights = on_interval(low, high, _CDF_NODES)
        weights = np.c_[special.ndtr(low), weights * normal_density(z), special.ndtr(-high)]
        f = self.latent_mean[:, None] + self._latent_std[:, None] * np.c_[low, z, high]
        given_f = self.law._cdf(possible[:, None], f, self.exposure[:, None])
        return np.where(y < 0, 0.0, (weights * given_f).sum(1) / weights.sum(1))

    def log_density(self, y: np.ndarray) -> np.ndarray:
        is_possible = self.law._can_give(y, self.exposure)
        outcomes = Outcomes(np.where(is_possible, y, 1.0), self.exposure, np.zeros(len(y)))
        tilt = self.law._tilt(outcomes, Normal(self.latent_mean, self.latent_variance), 0.0)
        return np.where(is_possible, tilt.log_normaliser, -np.inf)

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.law._draw(latent, self.exposure[:, None], rng)


class LinkedCounts(_LinkedPredictive, CountPredictive):
    def _bracket(self, deviations: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """By Chebyshev's inequality."""
        reach = self.std / np.sqrt(special.ndtr(-deviations))
        highest = np.minimum(self.law._highest(self.exposure), LARGEST_COUNT)
        low, high = np.floor(self.mean - reach), np.ceil(self.mean + reach)
        return low.clip(0, highest), high.clip(0, highest)

    def _bulk(self) -> tuple[np.ndarray, np.ndarray]:
        return self.quantile(_NEGLIGIBLE), self.quantile(1 - _NEGLIGIBLE)

    def snap(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super().snap(lower, upper.clip(max=self.law._highest(self.exposure)))


class AmountPredictive(_LinkedPredictive):
    """Of a continuous amount from 0, which may have a chance of being exactly 0."""

    has_steps = True

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self._cdf(y)

    def chance_below(self, y: np.ndarray) -> np.ndarray:
        return np.where(y > 0, self._cdf(y), 0.0)

    def snap(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return lower.clip(0), upper

    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        """By halving and then by secants, on the scales of log y and of normal quantiles."""

        def excess(log_y: np.ndarray) -> np.ndarray:
            return special.ndtri(self._cdf(np.exp(log_y)).clip(1e-15, 1 - 1e-15)) - wanted

        wanted = special.ndtri(level)
        # By Cantelli's inequality, the quantile is no greater.
        high = np.log(self.mean + self.std * np.sqrt(level / (1 - level)))
        low = high - _LOG_RANGE
        at_low, at_high = excess(low), excess(high)
        is_zero = at_low >= 0
        for step in range(_HALVINGS + _SECANT_STEPS):
            share = 0.5 if step < _HALVINGS else (at_low / (at_low - at_high - 1e-300)).clip(0, 1)
            middle = low + share * (high - low)
            found = excess(middle)
            low, at_low = np.where(found < 0, [middle, found], [low, at_low])
            high, at_high = np.where(found < 0, [high, at_high], [middle, found])
        return np.where(is_zero, 0.0, np.exp(middle))

    def crps(self, y: np.ndarray) -> np.ndarray:
        """The integral of `(F(t) - [y <= t])^2`, in the fourth root of t and on each side of y."""
        low, high = self.quantile(_NEGLIGIBLE), self.quantile(1 - _NEGLIGIBLE)
        inside = y.clip(low, high)
        total = np.abs(y - inside)
        for start, stop, step in ((low, inside, 0), (inside, high, 1)):
            roots, weights = on_interval(start**0.25, stop**0.25, _CRPS_NODES)
            for root, weight in zip(roots.T, weights.T, strict=True):
                total += weight * 4 * root**3 * (self._cdf(root**4) - step) ** 2
        return total
