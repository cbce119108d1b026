"""Counts: `y ~ Poisson(exp(f))`. For a normal f, the expected log likelihood has a closed form.

E log p(y | f) = y mean - exp(mean + variance / 2) - log y!
"""

import math
from functools import cached_property

import numpy as np
import torch
from scipy import special
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp.likelihoods._base import NonGaussianModel, TrainingTargets
from scalegp.likelihoods._counts import LARGEST_COUNT, CountPredictive, is_count
from scalegp.likelihoods._linked import Linked
from scalegp.likelihoods._linked_predictive import exposure_of
from scalegp.likelihoods._predictive import Predictive
from scalegp.likelihoods._quadrature import Expectation, normal_rule
from scalegp.likelihoods._tilted import Normal

_NODES, _WEIGHTS = normal_rule(32)
_LARGEST_LOG_RATE = 36
# Such a count fixes its log rate to a tenth, which is finer than inducing points follow a field.
_SHARP_COUNT = 100


class Poisson(Linked):
    """Counts, whose log rate is the latent function. The model then has no `noise`."""

    name = "poisson"
    _variational = True

    def _bind(self, targets: TrainingTargets) -> NonGaussianModel:
        bound = super()._bind(targets)
        return _PoissonModel(self, bound.target, bound.link_prior)

    def _is_sharp(self, y: Tensor) -> bool:
        return bool(y.median() > _SHARP_COUNT)

    def _log_density(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        log_rate = f + np.log(exposure)
        return y * log_rate - _rate(log_rate) - special.gammaln(y + 1)

    def _cdf(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return special.gammaincc(y + 1, exposure * _rate(f))

    def _variance(self, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return self._mean(f, exposure)

    def _draw(self, f: np.ndarray, exposure: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(_rate(f + np.log(exposure))).astype(float)

    def _rough(self, y: np.ndarray, exposure: np.ndarray) -> Normal:
        return Normal(np.log((y + 0.5) / exposure), 1 / (y + 0.5))

    def _predictive(
        self, mean: np.ndarray, variance: np.ndarray, noise: float, known: np.ndarray | float
    ) -> Predictive:
        return PoissonPredictive(mean + np.log(exposure_of(known)), variance, noise)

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


class PoissonPredictive(CountPredictive):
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
        return np.floor(low).clip(0), np.ceil(high).clip(max=LARGEST_COUNT)

    def log_density(self, y: np.ndarray) -> np.ndarray:
        is_possible = is_count(y)
        return np.where(is_possible, self._log_probability(y * is_possible), -np.inf)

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

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(_rate(latent)).astype(float)
