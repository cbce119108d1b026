"""The law of new observations: `p(y) = integral of p(y | f) N(f; mean, variance) df`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Predictive(ABC):
    """In the user's units, with one entry for each of n observations.

    `noise` is the noise's variance, or for heavy tails its squared scale.
    """

    latent_mean: np.ndarray
    latent_variance: np.ndarray
    noise: np.ndarray | float

    def take(self, part: slice) -> Self:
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

    def pit(self, y: np.ndarray) -> np.ndarray:
        """The probability integral transform, which is uniform if the predictions are right."""
        return self.cdf(y)

    @abstractmethod
    def log_density(self, y: np.ndarray) -> np.ndarray:
        """For counts, the log probability."""

    @abstractmethod
    def crps(self, y: np.ndarray) -> np.ndarray:
        """The continuous ranked probability score, in the units of y."""

    @abstractmethod
    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Observations (n, s) of draws (n, s) of the latent values."""
