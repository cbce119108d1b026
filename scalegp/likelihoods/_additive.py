"""Additive noise: `y = f + sqrt(noise) * e`, where e is standard normal or Student's t.

Student's t is a scale mixture of normals, `t | g ~ N(0, df / (2 g))` with `g ~ Gamma(df / 2)`
(Andrews and Mallows, 1974). Adding a normal f then leaves a mixture of normals. Its nodes lie over
g, as over f an outlier's likelihood times its cavity has two peaks.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar

import numpy as np
from scipy import special
from scipy.interpolate import CubicSpline

from scalegp._numerics.scores import mean_distance, t_log_density
from scalegp._table.scaling import TargetTransform
from scalegp.likelihoods._base import Likelihood, ObservationModel, Outcomes, Range, TrainingTargets
from scalegp.likelihoods._predictive import GaussianPredictive, PerRow, Predictive, search_quantile
from scalegp.likelihoods._quadrature import LOG_ROOT_2PI, Average, Normal, normal_tilt

_NORMAL_IQR = 1.35
# Pseudo-observations are clipped this many scales from the median.
_CLIPPED_AT = 4
# In scales. An outlier that is further out pulls no more, and the mixture does not reach it.
_MIXTURE_REACH = 100
# With `variance + noise = 1` and `variance = sin(angle)^2`, one angle describes any prediction.
_ANGLES = np.linspace(0, math.pi / 2, 65)


class Gaussian(Likelihood):
    """Gaussian noise, whose variance is the model's `noise` plus each row's `noise_var`."""

    name = "gaussian"
    _conjugate = True

    def _log_density(self, y: np.ndarray, f: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return -((y - f) ** 2 / noise + np.log(noise)) / 2 - LOG_ROOT_2PI

    def _log_tail(self, y: np.ndarray, f: np.ndarray, noise: np.ndarray, side: int) -> np.ndarray:
        return special.log_ndtr(side * (f - y) / np.sqrt(noise))

    def _tilt(self, outcomes: Outcomes, cavity: Normal, noise: float) -> Average:
        return normal_tilt(outcomes.y, outcomes.censored, *cavity)

    def _pseudo_observations(self, outcomes: Outcomes, target: TargetTransform) -> Normal:
        step = outcomes.censored * target.scale / 2
        return Normal(outcomes.y + step, step**2 + 1e-12 * target.variance_unit)

    def _predictive(
        self, mean: np.ndarray, variance: np.ndarray, noise: PerRow, exposure: PerRow
    ) -> Predictive:
        return GaussianPredictive(mean, variance, noise)

    def _bind(self, targets: TrainingTargets) -> ObservationModel:
        return ObservationModel(self, targets.standardised)

    def _in_words(self, noise: float) -> str:
        return f"variance {noise:.4g} (std {noise**0.5:.4g})"


class StudentT(Likelihood):
    """Noise with heavy tails, so that outliers do not pull the fit.

    The model's `noise` is the squared scale.

    Args:
        df: The degrees of freedom, above 2. A number is a starting value, unless it is `fixed` or
            the model has `optimize=False`. `None` learns them.
        fixed: `"df"` holds them.
    """

    name = "student_t"
    _heavy_tailed = True
    _prefers_minibatches = True
    # Just above 2 the variance is all but infinite, and beyond 200 the tails are Gaussian.
    _parameters: ClassVar = {"df": Range(4.0, 2.05, 202.0, above=2.0)}

    def __init__(self, df: float | None = None, *, fixed: str | tuple[str, ...] = ()) -> None:
        self.df = df
        self.fixed = fixed

    def _log_density(self, y: np.ndarray, f: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return t_log_density((y - f) / np.sqrt(noise), self._value("df")) - np.log(noise) / 2

    def _log_tail(self, y: np.ndarray, f: np.ndarray, noise: np.ndarray, side: int) -> np.ndarray:
        chance = special.stdtr(self._value("df"), side * (f - y) / np.sqrt(noise))
        return np.log(chance.clip(1e-300))

    def _tilt(self, outcomes: Outcomes, cavity: Normal, noise: float) -> Average:
        """The average over the normals of the mixture, by the weight that y gives each."""
        of_mixture, shares = _mixture(self._value("df"))
        squared_scale = self._size(outcomes, noise)[:, None]
        variances = cavity.variance[:, None] + squared_scale * of_mixture
        mean = cavity.mean[:, None]
        reach = _MIXTURE_REACH * np.sqrt(cavity.variance[:, None] + squared_scale)
        y = outcomes.y[:, None].clip(mean - reach, mean + reach)
        logs, slopes, curvatures = normal_tilt(y, outcomes.censored[:, None], mean, variances)
        logs = logs + np.log(shares)
        weights = special.softmax(logs, 1)
        slope = (weights * slopes).sum(1)
        curvature = (weights * (curvatures - slopes**2)).sum(1) + slope**2
        return Average(special.logsumexp(logs, 1), slope, curvature)

    def _pseudo_observations(self, outcomes: Outcomes, target: TargetTransform) -> Normal:
        low, median, high = np.quantile(outcomes.y, [0.1, 0.5, 0.9])
        reach = _CLIPPED_AT * target.scale
        clipped = outcomes.y.clip(min(low, median - reach), max(high, median + reach))
        return Normal(clipped, ((outcomes.y - clipped) ** 2).clip(max=1e4 * target.variance_unit))

    def _predictive(
        self, mean: np.ndarray, variance: np.ndarray, noise: PerRow, exposure: PerRow
    ) -> Predictive:
        return StudentTPredictive(mean, variance, noise, self._value("df"))

    def _bind(self, targets: TrainingTargets) -> ObservationModel:
        self._free_parameters(targets.learn)
        # Quantiles, as outliers would decide a mean and a variance.
        lower, median, upper = np.quantile(targets.sample.y, [0.25, 0.5, 0.75]).tolist()
        centre = targets.standardised.centre if targets.mean_known else median
        scale = (upper - lower) / _NORMAL_IQR or targets.standardised.scale
        return ObservationModel(self, TargetTransform(centre, scale))

    def _check_noise(self, noise: float | None, has_known_noise: bool) -> None:
        if noise == 0:
            raise ValueError('likelihood="student_t" needs a noise above 0, or None to learn it.')

    def _in_words(self, noise: float) -> str:
        return f"Student-t, scale {noise**0.5:.4g}, {self.df:.3g} degrees of freedom"

    def _attributes(self) -> dict[str, float]:
        return {"df_": self._value("df")}


@lru_cache(16)
def _mixture(df: float) -> tuple[np.ndarray, np.ndarray]:
    """Student's t as normals on an even grid of log g: their variances, falling, and weights."""
    shape = df / 2
    least = special.gammaincinv(shape, 1e-14)
    most = special.gammainccinv(shape, 1e-12)
    log_g = np.linspace(math.log(least), math.log(most), 96)
    g = np.exp(log_g)
    return shape / g, special.softmax(shape * log_g - g)


@dataclass(frozen=True)
class StudentTPredictive(Predictive):
    """A normal latent value plus Student-t noise.

    A quantile and `E|Y - Y'|` take a thousand terms or more, so they are tabulated by the angle.
    """

    df: float

    @property
    def noise_variance(self) -> np.ndarray | float:
        return self.noise * self.df / (self.df - 2)

    @cached_property
    def _stds(self) -> np.ndarray:
        """(n, m), for each normal of the mixture."""
        of_noise = np.reshape(self.noise, (-1, 1)) * _mixture(self.df)[0]
        return np.sqrt(self.latent_variance[:, None] + of_noise + 1e-200)

    @property
    def _weights(self) -> np.ndarray:
        return _mixture(self.df)[1]

    def _looked_up(self, table: CubicSpline) -> np.ndarray:
        angle = np.arctan2(np.sqrt(self.latent_variance), np.sqrt(self.noise))
        return np.sqrt(self.latent_variance + self.noise) * table(angle)

    def _cdf(self, y: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        return special.ndtr((y - self.mean[rows])[:, None] / self._stds[rows]) @ self._weights

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self._cdf(y, slice(None))

    def sf(self, y: np.ndarray) -> np.ndarray:
        return self.cdf(2 * self.mean - y)

    def _searched(self, level: np.ndarray) -> np.ndarray:
        bracket = self.quantile_bracket(level)
        return search_quantile(self._cdf, level, bracket, self.mean, self.scale)

    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        levels = np.unique(level)
        if len(levels) != 1:
            return self._searched(np.asarray(level))
        tail = min(levels[0], 1 - levels[0])
        return self.mean + np.sign(0.5 - levels[0]) * self._looked_up(_quantiles(self.df, tail))

    def log_density(self, y: np.ndarray) -> np.ndarray:
        error, stds = y - self.mean, self._stds
        of_each = -0.5 * (error[:, None] / stds) ** 2 - np.log(stds) - LOG_ROOT_2PI
        mixed = special.logsumexp(np.log(self._weights) + of_each, axis=1)
        # Towards the widest normal the mixture fails, but the latent variance no longer matters.
        is_far = np.abs(error) > 1e-2 * stds[:, 0] + 1e3 * np.sqrt(self.latent_variance)
        of_noise = StudentT(self.df)._log_density(y, self.mean, np.asarray(self.noise + 1e-200))
        return np.where(is_far, of_noise, mixed)

    def crps(self, y: np.ndarray) -> np.ndarray:
        """`E|Y - y| - E|Y - Y'| / 2`."""
        to_observed = mean_distance((y - self.mean)[:, None], self._stds) @ self._weights
        return to_observed - self._looked_up(_mean_differences(self.df)) / 2

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        scale = np.sqrt(self.noise).reshape(-1, 1)
        return latent + scale * rng.standard_t(self.df, latent.shape)


def _at_angles(df: float) -> StudentTPredictive:
    return StudentTPredictive(0 * _ANGLES, np.sin(_ANGLES) ** 2, np.cos(_ANGLES) ** 2, df)


@lru_cache(64)
def _quantiles(df: float, level: float) -> CubicSpline:
    return CubicSpline(_ANGLES, _at_angles(df)._searched(np.full(len(_ANGLES), level)))


@lru_cache(16)
def _mean_differences(df: float) -> CubicSpline:
    """`E|Y - Y'|` for two independent observations."""
    stds, weights = _at_angles(df)._stds, _mixture(df)[1]
    stds_of_differences = np.hypot(stds[:, None], stds[:, :, None])
    return CubicSpline(_ANGLES, stds_of_differences @ weights @ weights * math.sqrt(2 / math.pi))
