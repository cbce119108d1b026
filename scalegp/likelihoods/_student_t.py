"""Student-t noise: `y = f + sqrt(noise) * t`, where t has `df` degrees of freedom.

For prediction, t is a scale mixture of normals, `t | g ~ N(0, df / (2 g))` with
`g ~ Gamma(df / 2)` (Andrews and Mallows, 1974). Adding a normal f then leaves a mixture of normals.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from scipy import special
from scipy.interpolate import CubicSpline
from scipy.optimize import brentq
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._data.target import TargetTransform
from scalegp._numerics.parameters import Parameter, as_tensor
from scalegp._numerics.scores import mean_distance
from scalegp.likelihoods._base import Likelihood, NonGaussianModel, Number, TrainingTargets
from scalegp.likelihoods._predictive import Predictive
from scalegp.likelihoods._quadrature import Expectation, by_quadrature
from scalegp.likelihoods._tilted import LOG_ROOT_2PI, Normal, Outcomes, Tilt, normal_tilt

_FIRST_DF = 4.0
# Just above 2 the variance is all but infinite, and beyond 200 the tails are Gaussian.
_LEAST_DF = 2.05
_MOST_DF = 202.0
_NORMAL_IQR = 1.35
# The stand-in rows of a Gaussian pilot are clipped this many scales from the median.
_CLIPPED_AT = 4
# In scales. An outlier that is further out pulls no more, and the mixture does not reach it.
_MIXTURE_REACH = 100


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
    _variational = True
    _numbers: ClassVar = {"df": Number(_FIRST_DF, _LEAST_DF, _MOST_DF, above=2.0)}

    def __init__(self, df: float | None = None, *, fixed: str | tuple[str, ...] = ()) -> None:
        self.df = df
        self.fixed = fixed

    def _check_noise(self, noise: float | None, has_known_noise: bool) -> None:
        if noise == 0:
            raise ValueError('likelihood="student_t" needs a noise above 0, or None to learn it.')

    def _bind(self, targets: TrainingTargets) -> NonGaussianModel:
        return _StudentTModel(self, targets, learn_df=bool(self._free_numbers(targets.learn)))

    def _first_sites(self, outcomes: Outcomes, target: TargetTransform) -> Normal:
        low, median, high = np.quantile(outcomes.y, [0.1, 0.5, 0.9])
        reach = _CLIPPED_AT * target.scale
        clipped = outcomes.y.clip(min(low, median - reach), max(high, median + reach))
        variance = 0.1 * target.variance_unit + outcomes.known + (outcomes.y - clipped) ** 2
        return Normal(clipped, variance.clip(max=1e4 * target.variance_unit))

    def _tilt(self, outcomes: Outcomes, cavity: Normal, noise: float) -> Tilt:
        """The average over the normals of the mixture, by the weight that y gives each."""
        mixture = _mixture(self._fitted_df)
        squared_scale = (noise + outcomes.known)[:, None]
        variances = cavity.variance[:, None] + squared_scale * mixture.variances
        mean = cavity.mean[:, None]
        reach = _MIXTURE_REACH * np.sqrt(cavity.variance[:, None] + squared_scale)
        y = outcomes.y[:, None].clip(mean - reach, mean + reach)
        logs, slopes, curvatures = normal_tilt(y, outcomes.censored[:, None], mean, variances)
        logs = logs + mixture.log_weights
        weights = special.softmax(logs, 1)
        slope = (weights * slopes).sum(1)
        curvature = (weights * (curvatures - slopes**2)).sum(1) + slope**2
        return Tilt(special.logsumexp(logs, 1), slope, curvature)

    def _predictive(
        self, mean: np.ndarray, variance: np.ndarray, noise: float, known: np.ndarray | float
    ) -> Predictive:
        return StudentTPredictive(mean, variance, noise + known, self._fitted_df)

    def _in_words(self, noise: float) -> str:
        return f"Student-t, scale {noise**0.5:.4g}, {self._fitted_df:.3g} degrees of freedom"

    def _attributes(self) -> dict[str, float]:
        return {"df_": self._fitted_df}

    @property
    def _fitted_df(self) -> float:
        assert self.df is not None
        return float(self.df)


def _unconstrained(df: float) -> float:
    """The inverse of `df = 2 + softplus(x)`."""
    return df - 2 + math.log(-math.expm1(2 - df))


class _StudentTModel(NonGaussianModel):
    likelihood: StudentT

    def __init__(self, likelihood: StudentT, targets: TrainingTargets, learn_df: bool) -> None:
        # Quantiles, as outliers would decide a mean and a variance.
        shares = [0.1, 0.25, 0.5, 0.75, 0.9]
        low, lower_quartile, median, upper_quartile, high = np.quantile(targets.sample.y, shares)
        centre = targets.standardised.centre if targets.mean_known else float(median)
        scale = float((upper_quartile - lower_quartile) / _NORMAL_IQR) or targets.standardised.scale
        super().__init__(likelihood, TargetTransform(centre, scale))
        self._lowest = self.target.forward(min(low, median - _CLIPPED_AT * scale))
        self._highest = self.target.forward(max(high, median + _CLIPPED_AT * scale))

        start = _unconstrained(likelihood.df or _FIRST_DF)
        self._df = Parameter(
            as_tensor([start]).requires_grad_(learn_df),
            lower=min(_unconstrained(_LEAST_DF), start),
            upper=max(_unconstrained(_MOST_DF), start),
            step=2.0,
        )

    def _current_df(self) -> Tensor:
        return 2 + torch.nn.functional.softplus(self._df.value)

    def parameters(self) -> list[Parameter]:
        return [self._df]

    def describe(self) -> StudentT:
        df = float(self._current_df().detach()) if self._df.free else self.likelihood.df
        return StudentT(df, fixed=self.likelihood.fixed)

    def as_gaussian(self, batch: Batch) -> Batch:
        return batch._replace(y=batch.y.clamp(self._lowest, self._highest))

    def _unit_log_density(self, t: Tensor) -> Tensor:
        df = self._current_df()
        constant = torch.lgamma((df + 1) / 2) - torch.lgamma(df / 2) - torch.log(math.pi * df) / 2
        return constant - (df + 1) / 2 * torch.log1p(t.square() / df)

    def expectation(self, y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor) -> Expectation:
        held_noise = noise.detach()
        scale = held_noise.sqrt()[:, None]
        t_mean = (mean - y[:, None]) / scale
        t_variance = variance / scale.square()
        unit = by_quadrature(self._unit_log_density, t_mean, t_variance)
        value = unit.value - held_noise.log() / 2
        # The chain rule through the scale, as a term that is zero but for its gradient.
        by_log_noise = (unit.curvature * t_variance - unit.slope * t_mean - 1)[:, 0] / 2
        value = value + by_log_noise * (noise / held_noise).log()
        return Expectation(value, unit.slope / scale, unit.curvature / scale.square())


class _Mixture(NamedTuple):
    """Normals about 0, by their variances (m,) from the widest down, and their log weights (m,)."""

    variances: np.ndarray
    log_weights: np.ndarray


@lru_cache(16)
def _mixture(df: float) -> _Mixture:
    """Student's t, on an even grid of log g."""
    shape = df / 2
    least = special.gammaincinv(shape, 1e-14)
    most = special.gammainccinv(shape, 1e-12)
    log_g = np.linspace(math.log(least), math.log(most), 96)
    g = np.exp(log_g)
    return _Mixture(shape / g, special.log_softmax(shape * log_g - g))


# With `variance + noise = 1` and `variance = sin(angle)^2`, one angle describes any prediction.
_ANGLES = np.linspace(0, math.pi / 2, 65)


def _stds_at(angle: float, df: float) -> np.ndarray:
    latent_share = math.sin(angle) ** 2
    return np.sqrt(latent_share + (1 - latent_share) * _mixture(df).variances)


@lru_cache(64)
def _half_widths(df: float, level: float) -> CubicSpline:
    """Half the width of the central interval, against the angle."""
    weights = np.exp(_mixture(df).log_weights)

    def excess_tail(half_width: float, stds: np.ndarray) -> float:
        return weights @ special.ndtr(-half_width / stds) - (1 - level) / 2

    values = [brentq(excess_tail, 0, 1e12, (_stds_at(a, df),), maxiter=500) for a in _ANGLES]
    return CubicSpline(_ANGLES, values)


@lru_cache(16)
def _mean_differences(df: float) -> CubicSpline:
    """`E|Y - Y'|` for two independent observations, against the angle."""
    weights = np.exp(_mixture(df).log_weights)
    values = []
    for angle in _ANGLES:
        stds = _stds_at(angle, df)
        stds_of_differences = np.hypot(stds, stds[:, None])
        values.append(weights @ stds_of_differences @ weights * math.sqrt(2 / math.pi))
    return CubicSpline(_ANGLES, values)


@dataclass(frozen=True)
class StudentTPredictive(Predictive):
    """A normal latent value plus Student-t noise."""

    df: float

    @property
    def noise_variance(self) -> np.ndarray | float:
        return self.noise * self.df / (self.df - 2)

    def _looked_up(self, table: CubicSpline) -> np.ndarray:
        angle = np.arctan2(np.sqrt(self.latent_variance), np.sqrt(self.noise))
        return np.sqrt(self.latent_variance + self.noise) * table(angle)

    def _component_stds(self) -> np.ndarray:
        """(n, m), for each normal of the mixture."""
        of_noise = np.reshape(self.noise, (-1, 1)) * _mixture(self.df).variances
        return np.sqrt(self.latent_variance[:, None] + of_noise + 1e-200)

    def _mixed(self, by_component: np.ndarray) -> np.ndarray:
        return by_component @ np.exp(_mixture(self.df).log_weights)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        error = y - self.mean
        return self._mixed(special.ndtr(error[:, None] / self._component_stds()))

    def sf(self, y: np.ndarray) -> np.ndarray:
        return self.cdf(2 * self.mean - y)

    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        levels = np.unique(level)
        if len(levels) > 1:
            return self._quantile_by_bisection(np.asarray(level))
        central = abs(2 * float(levels[0]) - 1)
        half_width = self._looked_up(_half_widths(self.df, central)) if central else 0.0
        return self.mean + np.sign(levels[0] - 0.5) * half_width

    def _quantile_by_bisection(self, level: np.ndarray) -> np.ndarray:
        """On a scale that is logarithmic in the tails."""
        position = np.zeros(len(level))
        for step in 32 * 0.5 ** np.arange(1, 46):
            is_reached = self.cdf(self.mean + self.scale * np.sinh(position)) >= level
            position += np.where(is_reached, -step, step)
        return self.mean + self.scale * np.sinh(position)

    def log_density(self, y: np.ndarray) -> np.ndarray:
        error = y - self.mean
        stds = self._component_stds()
        by_component = -0.5 * (error[:, None] / stds) ** 2 - np.log(stds) - LOG_ROOT_2PI
        mixed = special.logsumexp(_mixture(self.df).log_weights + by_component, axis=1)
        # Towards the widest normal the mixture fails, but the latent variance no longer matters.
        is_far = np.abs(error) > 1e-2 * stds[:, 0] + 1e3 * np.sqrt(self.latent_variance)
        return np.where(is_far, self._log_density_of_noise(error), mixed)

    def _log_density_of_noise(self, error: np.ndarray) -> np.ndarray:
        squared_width = self.df * (self.noise + 1e-200)
        constant = -np.log(squared_width) / 2 - special.betaln(self.df / 2, 0.5)
        return constant - (self.df + 1) / 2 * np.log1p(error**2 / squared_width)

    def crps(self, y: np.ndarray) -> np.ndarray:
        """`E|Y - y| - E|Y - Y'| / 2`."""
        error = y - self.mean
        to_observed = self._mixed(mean_distance(error[:, None], self._component_stds()))
        return to_observed - self._looked_up(_mean_differences(self.df)) / 2

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        scale = np.sqrt(self.noise).reshape(-1, 1)
        return latent + scale * rng.standard_t(self.df, latent.shape)
