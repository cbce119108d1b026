"""Counts: `y ~ Poisson(exp(f))`. For a normal f, the expected log likelihood has a closed form.

E log p(y | f) = y mean - exp(mean + variance / 2) - log y!
"""

import math
from functools import cached_property

import numpy as np
import torch
from scipy import special
from torch import Tensor

from scalegp._data.rows import Batch, Sums
from scalegp._data.target import TargetTransform
from scalegp.likelihoods._base import Expectation, Likelihood, NonGaussianModel, TrainingTargets
from scalegp.likelihoods._predictive import Predictive
from scalegp.likelihoods._quadrature import normal_rule

_NODES, _WEIGHTS = normal_rule(32)
_MOST_STRIPS = 96
# Counts stay exact in float64 up to here.
_LARGEST_COUNT = 2.0**52
_LARGEST_LOG_RATE = 36


class Poisson(Likelihood):
    """Counts, whose log rate is the latent function. The model then has no `noise`."""

    name = "poisson"
    _has_noise = False
    _identity_link = False

    def _check_noise(self, noise: float | None, has_known_noise: bool) -> None:
        if noise is not None or has_known_noise:
            raise ValueError(
                "A count's variance follows from its rate. Leave out noise and noise_var."
            )

    def _check_targets(self, y: Tensor) -> None:
        is_not_count = (y < 0) | (y != y.round())
        if is_not_count.any():
            raise ValueError(
                'likelihood="poisson" needs counts, which are whole numbers from 0, but y holds '
                f'{float(y[is_not_count][0]):g}. For other targets use likelihood="gaussian".'
            )

    def _checked_total(self, batch: Batch) -> Sums:
        self._check_targets(batch.y)
        return (batch.y.sum(),)

    def _bind(self, targets: TrainingTargets) -> NonGaussianModel:
        (total,) = targets.rows.map_add(self._checked_total, 2**15)
        log_mean_count = math.log((total + 0.5) / targets.rows.count)
        offset = targets.standardised.centre if targets.mean_known else log_mean_count
        return _PoissonModel(self, TargetTransform(centre=offset))

    def _predictive(
        self, mean: np.ndarray, variance: np.ndarray, noise: np.ndarray | float
    ) -> Predictive:
        return PoissonPredictive(mean, variance, noise)

    def _in_words(self, noise: float) -> str:
        return "Poisson counts"


class _PoissonModel(NonGaussianModel):
    """The target transform takes one offset off both the log rate and the counts."""

    def as_gaussian(self, batch: Batch) -> Batch:
        counts = self.target.inverse(batch.y)
        # Rare events need less padding, or every zero would overstate their rate.
        padding = min(0.5, math.exp(self.target.centre))
        log_rates = (counts + padding).log()
        return Batch(batch.X, self.target.forward(log_rates), 1 / (counts + 1))

    def expectation(self, y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor) -> Expectation:
        counts = self.target.inverse(y).round()[:, None]
        log_rate = self.target.inverse(mean)
        rate = (log_rate + variance / 2).clamp_max(50).exp()
        value = counts * log_rate - rate - torch.lgamma(counts + 1)
        return Expectation(value[:, 0], slope=counts - rate, curvature=rate)


def _rate(log_rate: np.ndarray) -> np.ndarray:
    return np.exp(log_rate.clip(max=_LARGEST_LOG_RATE))


class PoissonPredictive(Predictive):
    """The Poisson-lognormal law. Clipping keeps the exponentials and their squares finite."""

    @cached_property
    def mean(self) -> np.ndarray:
        return np.exp((self.latent_mean + self.latent_variance / 2).clip(max=170))

    @property
    def noise_variance(self) -> np.ndarray:
        return self.mean

    @property
    def std(self) -> np.ndarray:
        variance_of_rate = self.mean**2 * np.expm1(self.latent_variance.clip(max=340))
        return np.sqrt(self.mean + variance_of_rate)

    def covariance(self, latent: np.ndarray) -> np.ndarray:
        of_rates = np.outer(self.mean, self.mean) * np.expm1(latent.clip(max=340))
        return super().covariance(of_rates)

    def snap(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lower = np.ceil(lower).clip(0)
        upper = np.floor(upper)
        # An interval that holds no count becomes the two counts beside it.
        return np.minimum(lower, upper), np.maximum(lower, upper)

    @property
    def support(self) -> tuple[float, float]:
        return 0.0, np.inf

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self._cdf(np.floor(y))

    def _cdf(self, counts: np.ndarray) -> np.ndarray:
        """`P(Y <= k) = P(rate < G)` for `G ~ Gamma(k + 1)`, integrated over the narrower one."""
        shape = counts.clip(0) + 1
        mean = self.latent_mean[:, None]
        std = np.sqrt(self.latent_variance)[:, None]
        # The variance of log G is about 1 / shape.
        by_gamma = self.latent_variance * shape > 1
        by_rate = ~by_gamma
        result = np.empty(len(counts))

        rates = np.exp(mean[by_rate] + std[by_rate] * _NODES)
        result[by_rate] = special.gammaincc(shape[by_rate, None], rates) @ _WEIGHTS

        distinct_shapes, places = np.unique(shape[by_gamma], return_inverse=True)
        levels = special.ndtr(_NODES).clip(max=1 - 1e-16)
        log_gammas = np.log(special.gammaincinv(distinct_shapes[:, None], levels))[places]
        result[by_gamma] = special.ndtr((log_gammas - mean[by_gamma]) / std[by_gamma]) @ _WEIGHTS
        return np.where(counts >= 0, result, 0.0)

    def _bracket(self, deviations: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Counts that lie more than so many standard deviations below and above the mean."""
        reach = deviations * np.sqrt(self.latent_variance)
        low_rate = _rate(self.latent_mean - reach)
        high_rate = _rate(self.latent_mean + reach)
        low = low_rate - deviations * np.sqrt(low_rate)
        high = high_rate + deviations * (np.sqrt(high_rate) + 2)
        return np.floor(low).clip(0), np.ceil(high).clip(max=_LARGEST_COUNT)

    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        """By bisection on a log scale."""
        low, high = self._bracket(abs(special.ndtri(level)) + 1.5)
        while (low < high).any():
            middle = np.floor(np.sqrt(low + 1) * np.sqrt(high + 1) - 1)
            middle = middle.clip(low, np.maximum(high - 1, low))
            reached = (self._cdf(middle) >= level) | (low == high)
            low = np.where(reached, low, middle + 1)
            high = np.where(reached, middle, high)
        return low

    def pit(self, y: np.ndarray) -> np.ndarray:
        """Drawn at random from within the count's own step (Czado and others, 2009)."""
        share = np.random.default_rng([len(y), 3]).random(len(y))
        return share * self._cdf(y) + (1 - share) * self._cdf(y - 1)

    def log_density(self, y: np.ndarray) -> np.ndarray:
        is_count = (y >= 0) & (y == np.floor(y))
        return np.where(is_count, self._log_probability(y * is_count), -np.inf)

    def _log_probability(self, y: np.ndarray) -> np.ndarray:
        """By quadrature about the mode of `p(y | f) N(f)`, which Wright's omega function gives."""
        mean = self.latent_mean
        variance = self.latent_variance + 1e-14
        omega = special.wrightomega(np.log(variance) + mean + variance * y)
        mode = mean + variance * y - omega
        width = np.sqrt(variance / (1 + omega))
        log_rates = mode[:, None] + width[:, None] * _NODES
        # The latent density over that of the nodes, but for the factor `width / sqrt(variance)`.
        log_ratio = (_NODES**2 - (log_rates - mean[:, None]) ** 2 / variance[:, None]) / 2
        log_poisson = y[:, None] * log_rates - np.exp(log_rates.clip(max=700))
        log_integral = special.logsumexp(log_ratio + log_poisson, axis=1, b=_WEIGHTS)
        return log_integral - np.log1p(omega) / 2 - special.gammaln(y + 1)

    def crps(self, y: np.ndarray) -> np.ndarray:
        """`sum_k (F(k) - [y <= k])^2`, by strips of several counts where there are very many."""
        low, high = self._bracket(3.5)
        # Outside the bracket F is 0 or 1, so each count between it and y adds 1.
        total = (low - y).clip(0) + (y - high).clip(0)
        start = low
        for strips_left in range(_MOST_STRIPS, 0, -1):
            growth = ((high + 1) / (start + 1)) ** (1 / strips_left)
            stop = np.floor((start + 1) * growth - 0.5)
            stop = np.minimum(np.maximum(stop, start + 1), high)
            if not (stop > start).any():
                break
            cdf = self._cdf((start + stop - 1) / 2)
            n_below_y = (y - start).clip(0, stop - start)
            n_from_y = stop - start - n_below_y
            total = total + n_below_y * cdf**2 + n_from_y * (1 - cdf) ** 2
            start = stop
        return total

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(_rate(latent)).astype(float)
