"""The law of new observations: `p(y) = integral of p(y | f) N(f; mean, variance) df`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

_MEHLER_TERMS = 16


@dataclass(frozen=True)
class Predictive(ABC):
    """In the user's units, with one entry for each of n observations.

    `noise` is the noise's variance, or for heavy tails its squared scale.
    """

    # Whether some values have a chance of their own.
    has_steps: ClassVar[bool] = False

    latent_mean: np.ndarray
    latent_variance: np.ndarray
    noise: np.ndarray | float

    def take(self, part: slice | np.ndarray) -> Self:
        """The law of some of the observations."""
        changes: dict[str, Any] = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Predictive):
                changes[field.name] = value.take(part)
            elif np.ndim(value):
                changes[field.name] = value[part]
        return replace(self, **changes)

    @property
    def uniform(self) -> "Predictive":
        """The same with stationary error bars."""
        return self

    @property
    def support(self) -> tuple[np.ndarray | float, np.ndarray | float]:
        """The least and the greatest value that can occur."""
        return -np.inf, np.inf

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
    def cdf(self, y: np.ndarray) -> np.ndarray:
        """The chance of a value of at most y."""

    def sf(self, y: np.ndarray) -> np.ndarray:
        """The chance of a greater one."""
        return 1 - self.cdf(y)

    @abstractmethod
    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        """The least value whose cdf reaches `level`, which lies between 0 and 1."""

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

    def distance(self, y: np.ndarray) -> np.ndarray:
        """The size of the error, as a calibration measures it: in the units of `uniform.scale`."""
        return np.abs(y - self.mean)

    def around(self, distance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The interval of the values that lie within this `distance`."""
        return self.snap(self.mean - distance, self.mean + distance)

    @abstractmethod
    def log_density(self, y: np.ndarray) -> np.ndarray:
        """For counts, the log probability."""

    @abstractmethod
    def crps(self, y: np.ndarray) -> np.ndarray:
        """The continuous ranked probability score, in the units of y."""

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
