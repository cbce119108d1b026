"""Gaussian noise: `y = f + e`, with `e ~ N(0, noise)`. The posterior has a closed form."""

import numpy as np
from scipy import special

from scalegp._data.target import TargetTransform
from scalegp._numerics.scores import gaussian_crps
from scalegp.likelihoods._base import Likelihood, ObservationModel, TrainingTargets
from scalegp.likelihoods._predictive import Predictive
from scalegp.likelihoods._tilted import LOG_ROOT_2PI, Normal, Outcomes, Tilt, normal_tilt


class Gaussian(Likelihood):
    """Gaussian noise, whose variance is the model's `noise` plus each row's `noise_var`."""

    name = "gaussian"
    _conjugate = True

    def _bind(self, targets: TrainingTargets) -> ObservationModel:
        return ObservationModel(self, targets.standardised)

    def _predictive(
        self, mean: np.ndarray, variance: np.ndarray, noise: float, known: np.ndarray | float
    ) -> Predictive:
        return GaussianPredictive(mean, variance, noise + known)

    def _first_sites(self, outcomes: Outcomes, target: TargetTransform) -> Normal:
        step = outcomes.censored * target.scale / 2
        return Normal(outcomes.y + step, step**2 + 1e-12 * target.variance_unit)

    def _tilt(self, outcomes: Outcomes, cavity: Normal, noise: float) -> Tilt:
        return normal_tilt(outcomes.y, outcomes.censored, *cavity)

    def _in_words(self, noise: float) -> str:
        return f"variance {noise:.4g} (std {noise**0.5:.4g})"


class GaussianPredictive(Predictive):
    """`N(mean, variance + noise)`."""

    @property
    def noise_variance(self) -> np.ndarray | float:
        return self.noise

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return special.ndtr((y - self.mean) / self.scale)

    def sf(self, y: np.ndarray) -> np.ndarray:
        return special.ndtr((self.mean - y) / self.scale)

    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        return self.mean + special.ndtri(level) * self.scale

    def log_density(self, y: np.ndarray) -> np.ndarray:
        z = (y - self.mean) / self.scale
        return -0.5 * z**2 - np.log(self.scale) - LOG_ROOT_2PI

    def crps(self, y: np.ndarray) -> np.ndarray:
        return gaussian_crps(y - self.mean, self.scale)

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise_std = np.sqrt(self.noise).reshape(-1, 1)
        return latent + noise_std * rng.standard_normal(latent.shape)
