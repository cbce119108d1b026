"""The distributions of new observations, in the user's units. Every array has one entry a row."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy import special
from scipy.interpolate import CubicSpline
from scipy.optimize import brentq

from scalegp._evaluation.scores import gaussian_crps, mean_distance

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()


@dataclass(frozen=True)
class Predictive(ABC):
    """A Gaussian latent value, seen through noise of this variance or squared scale."""

    latent_mean: np.ndarray
    latent_variance: np.ndarray
    noise: np.ndarray | float

    @property
    def mean(self) -> np.ndarray:
        return self.latent_mean

    @property
    @abstractmethod
    def noise_variance(self) -> np.ndarray | float:
        """The variance that observing adds."""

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

    def snap(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The interval without values that cannot occur."""
        return lower, upper

    @abstractmethod
    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """With at most half of `1 - level` on each side."""

    @abstractmethod
    def pit(self, y: np.ndarray) -> np.ndarray:
        """The probability integral transform, which is uniform if the predictions are right."""

    @abstractmethod
    def log_density(self, y: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def crps(self, y: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Observations (n, s) of draws (n, s) of the latent values."""


class Gaussian(Predictive):
    @property
    def noise_variance(self) -> np.ndarray | float:
        return self.noise

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        reach = special.ndtri(0.5 + level / 2) * self.scale
        return self.mean - reach, self.mean + reach

    def pit(self, y: np.ndarray) -> np.ndarray:
        return special.ndtr((y - self.mean) / self.scale)

    def log_density(self, y: np.ndarray) -> np.ndarray:
        return -0.5 * ((y - self.mean) / self.scale) ** 2 - np.log(self.scale) - _LOG_ROOT_2PI

    def crps(self, y: np.ndarray) -> np.ndarray:
        return gaussian_crps(y - self.mean, self.scale)

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return latent + np.sqrt(self.noise).reshape(-1, 1) * rng.standard_normal(latent.shape)


@lru_cache(16)
def _mixture(degrees: float) -> tuple[np.ndarray, np.ndarray]:
    """Student's t as a mixture of Gaussians: their variances, and log weights."""
    half = degrees / 2
    ends = special.gammaincinv(half, 1e-14), special.gammainccinv(half, 1e-12)
    log_gamma = np.linspace(math.log(ends[0]), math.log(ends[1]), 96)
    return half / np.exp(log_gamma), special.log_softmax(half * log_gamma - np.exp(log_gamma))


@lru_cache(64)
def _by_share(degrees: float, level: float | None) -> CubicSpline:
    """At unit scale, against the root of the latent share: an interval's reach, or `E|Y - Y'|`."""
    variances, log_weights = _mixture(degrees)
    weights, roots, values = np.exp(log_weights), np.linspace(0, 1, 65), []
    for share in np.sin(roots * math.pi / 2) ** 2:
        std = np.sqrt(share + (1 - share) * variances)
        if level is None:
            values.append(weights @ np.hypot(std, std[:, None]) @ weights * math.sqrt(2 / math.pi))
        else:
            tail = (1 - level) / 2
            values.append(
                brentq(
                    lambda x, s=std, p=tail: weights @ special.ndtr(-x / s) - p,
                    0,
                    1e12,
                    maxiter=500,
                )
            )
    return CubicSpline(roots, values)


@dataclass(frozen=True)
class StudentT(Predictive):
    degrees: float

    @property
    def noise_variance(self) -> np.ndarray | float:
        return self.noise * self.degrees / (self.degrees - 2)

    def _scaled(self, level: float | None) -> np.ndarray:
        angle = np.arctan2(np.sqrt(self.latent_variance), np.sqrt(self.noise))
        unit = np.sqrt(self.latent_variance + self.noise)
        return unit * _by_share(self.degrees, level)(angle * 2 / math.pi)

    def _parts(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Errors (n, 1), and the mixture's deviations (n, m) and log weights (m,)."""
        variances, log_weights = _mixture(self.degrees)
        total = self.latent_variance[:, None] + np.reshape(self.noise, (-1, 1)) * variances
        return (y - self.mean)[:, None], np.sqrt(total + 1e-200), log_weights

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        reach = self._scaled(level)
        return self.mean - reach, self.mean + reach

    def pit(self, y: np.ndarray) -> np.ndarray:
        error, std, log_weights = self._parts(y)
        return special.ndtr(error / std) @ np.exp(log_weights)

    def log_density(self, y: np.ndarray) -> np.ndarray:
        error, std, log_weights = self._parts(y)
        mixed = special.logsumexp(log_weights - 0.5 * (error / std) ** 2 - np.log(std), axis=1)
        # Beyond the widest Gaussian, the latent variance no longer matters.
        far = np.abs(error[:, 0]) > 1e-2 * std[:, 0] + 1e3 * np.sqrt(self.latent_variance)
        half, square = self.degrees / 2, self.degrees * (self.noise + 1e-200)
        tail = -(half + 0.5) * np.log1p(error[:, 0] ** 2 / square) - np.log(square) / 2
        return np.where(far, tail - special.betaln(half, 0.5), mixed - _LOG_ROOT_2PI)

    def crps(self, y: np.ndarray) -> np.ndarray:
        error, std, log_weights = self._parts(y)
        return mean_distance(error, std) @ np.exp(log_weights) - self._scaled(None) / 2

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        errors = rng.standard_t(self.degrees, latent.shape)
        return latent + np.sqrt(self.noise).reshape(-1, 1) * errors


class Poisson(Predictive):
    """Counts whose log rate is the latent value."""

    _MOST_STRIPS = 96
    # Counts stay exact in float64 up to here.
    _LARGEST = 2.0**52

    @cached_property
    def mean(self) -> np.ndarray:
        return np.exp((self.latent_mean + self.latent_variance / 2).clip(max=170))

    @property
    def noise_variance(self) -> np.ndarray:
        return self.mean

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.mean + self.mean**2 * np.expm1(self.latent_variance.clip(max=340)))

    def covariance(self, latent: np.ndarray) -> np.ndarray:
        return super().covariance(np.outer(self.mean, self.mean) * np.expm1(latent.clip(max=340)))

    def snap(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = np.ceil(lower).clip(0), np.floor(upper)
        return np.minimum(lower, upper), np.maximum(lower, upper)

    def _cdf(self, counts: np.ndarray) -> np.ndarray:
        """`P(Y <= k) = P(rate < G)` for `G ~ Gamma(k + 1)`, integrated over the narrower one."""
        shape, std = counts.clip(0) + 1, np.sqrt(self.latent_variance)
        wide, result = self.latent_variance * shape > 1, np.empty(len(counts))
        rates = np.exp(self.latent_mean[~wide, None] + std[~wide, None] * _NODES)
        result[~wide] = special.gammaincc(shape[~wide, None], rates) @ _WEIGHTS
        shapes, places = np.unique(shape[wide], return_inverse=True)
        levels = special.ndtr(_NODES).clip(max=1 - 1e-16)
        logs = np.log(special.gammaincinv(shapes[:, None], levels))[places]
        result[wide] = (
            special.ndtr((logs - self.latent_mean[wide, None]) / std[wide, None]) @ _WEIGHTS
        )
        return result * (counts >= 0)

    def _bracket(self, deviations: float) -> tuple[np.ndarray, np.ndarray]:
        """Counts that lie more than so many deviations below and above."""
        reach = deviations * np.sqrt(self.latent_variance)
        low, high = (np.exp((self.latent_mean + s * reach).clip(max=36)) for s in (-1, 1))
        low, high = low - deviations * np.sqrt(low), high + deviations * (np.sqrt(high) + 2)
        return np.floor(low).clip(0), np.ceil(high).clip(max=self._LARGEST)

    def _quantile(self, level: float) -> np.ndarray:
        low, high = self._bracket(abs(special.ndtri(level)) + 1.5)
        while (low < high).any():
            middle = np.floor(np.sqrt(low + 1) * np.sqrt(high + 1) - 1).clip(
                low, np.maximum(high - 1, low)
            )
            reached = (self._cdf(middle) >= level) | (low == high)
            low, high = np.where(reached, low, middle + 1), np.where(reached, middle, high)
        return low

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return self._quantile(0.5 - level / 2), self._quantile(0.5 + level / 2)

    def pit(self, y: np.ndarray) -> np.ndarray:
        """Drawn at random from within the count's own step (Czado and others, 2009)."""
        share = np.random.default_rng([len(y), 3]).random(len(y))
        return share * self._cdf(y) + (1 - share) * self._cdf(y - 1)

    def log_density(self, y: np.ndarray) -> np.ndarray:
        """By quadrature about the mode of the integrand, which Lambert's W gives."""
        mean, variance = self.latent_mean, self.latent_variance + 1e-14
        omega = special.wrightomega(np.log(variance) + mean + variance * y)
        mode, width = mean + variance * y - omega, np.sqrt(variance / (1 + omega))
        logs = mode[:, None] + width[:, None] * _NODES
        prior = (_NODES**2 - (logs - mean[:, None]) ** 2 / variance[:, None]) / 2
        terms = prior + y[:, None] * logs - np.exp(logs.clip(max=700))
        return special.logsumexp(terms, 1, _WEIGHTS) - np.log1p(omega) / 2 - special.gammaln(y + 1)

    def crps(self, y: np.ndarray) -> np.ndarray:
        """`sum_k (F(k) - [y <= k])^2`, by strips of several counts where there are very many."""
        low, high = self._bracket(3.5)
        total, start = (low - y).clip(0) + (y - high).clip(0), low
        for left in range(self._MOST_STRIPS, 0, -1):
            aim = np.floor((start + 1) * ((high + 1) / (start + 1)) ** (1 / left) - 0.5)
            stop = np.minimum(np.maximum(aim, start + 1), high)
            if not (stop > start).any():
                break
            middle = (start + stop - 1) / 2
            below, cdf = (y - start).clip(0, stop - start), self._cdf(middle)
            total, start = total + below * cdf**2 + (stop - start - below) * (1 - cdf) ** 2, stop
        return total

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(np.exp(latent.clip(max=36))).astype(float)
