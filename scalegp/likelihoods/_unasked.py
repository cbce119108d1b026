"""Distributions under a transform that the fit chose, which leaves every answer in y's units.

The GP's own function f lies beyond the transform. What the user knows as the latent function is
`m(f) = E[y | f]`, so its mean is that of an observation, as it is without a transform.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from scalegp._numerics.optimize import bisect
from scalegp._table.scaling import LARGEST_LOG, UnaskedWarp
from scalegp.likelihoods._predictive import (
    REACH,
    WARP_NODES,
    GaussianPredictive,
    PerRow,
    Predictive,
    WarpedPredictive,
    search_quantile,
)
from scalegp.likelihoods._quadrature import LOG_ROOT_2PI, on_interval

# In standard deviations. Beyond, a chance rounds to 0.
_FARTHEST = 40.0
_STEP = 1e-4


def mean_above_floor(warp: UnaskedWarp, f: Any, std: Any) -> Any:
    """`E inverse(f + std z) - floor` for a standard normal z, on arrays or on tensors."""
    exp, erfc = (torch.exp, torch.erfc) if isinstance(f, Tensor) else (np.exp, special.erfc)

    def chance_above(corner: Any) -> Any:
        return erfc((corner - f) / std / 2**0.5) / 2

    def mean_above(corner: float) -> Any:
        density = exp(-(((f - corner) / std) ** 2) / 2 - LOG_ROOT_2PI)
        return (f - corner) * chance_above(corner) + std * density

    straight = mean_above(float(warp.forward(np.array(warp.floor)))) - mean_above(warp.bend)
    if warp.is_exponential:
        curved = exp((f + std**2 / 2).clip(max=LARGEST_LOG)) * chance_above(warp.bend - std**2)
        curved = curved - warp.knee * chance_above(warp.bend)
    else:
        curved = f * mean_above(0.0) + std**2 * chance_above(0.0)
    return (warp.slope * straight + curved).clip(min=0)


@dataclass(frozen=True)
class UnaskedPredictive(WarpedPredictive):
    """The density is that of the line without its floor, so any y has a finite score."""

    warp: UnaskedWarp

    @cached_property
    def mean(self) -> np.ndarray:
        return self.warp.floor + mean_above_floor(self.warp, self.latent_mean, self.base.scale)

    def log_density(self, y: np.ndarray) -> np.ndarray:
        return self.base.log_density(self.warp.forward(y)) + self.warp.log_slope(y)


@dataclass(frozen=True)
class FunctionPredictive(WarpedPredictive):
    """Of m(f), where `base` is the distribution of f.

    `gain` (n,) undoes what a calibration's wider or narrower error bars would do to the mean.
    """

    warp: UnaskedWarp
    gain: np.ndarray

    @classmethod
    def behind(cls, observed: Predictive, warp: UnaskedWarp) -> "FunctionPredictive":
        f, variance = observed.latent_mean, observed.latent_variance
        noise = np.broadcast_to(observed.noise, f.shape)
        own = mean_above_floor(warp, f, GaussianPredictive(f, variance, noise).scale)
        gain = np.divide(observed.mean - warp.floor, own, out=np.ones(len(f)), where=own > 1e-100)
        return cls(f, variance, noise, GaussianPredictive(f, variance, 0.0), warp, gain)

    @property
    def mean(self) -> np.ndarray:
        std = GaussianPredictive(self.latent_mean, self.latent_variance, self.noise).scale
        return self.warp.floor + self.gain * mean_above_floor(self.warp, self.latent_mean, std)

    def inverse(self, f: Any) -> Any:
        """m(f), for an array or a tensor (n, s)."""
        columns = np.sqrt(np.reshape(self.noise, (-1, 1))) + 1e-100, self.gain[:, None]
        std, gain = map(f.new_tensor, columns) if isinstance(f, Tensor) else columns
        return self.warp.floor + gain * mean_above_floor(self.warp, f, std)

    @property
    def _at_floor(self) -> np.ndarray:
        return np.full(len(self.gain), -np.inf)

    def _standardised(self, y: np.ndarray) -> np.ndarray:
        return bisect(self._at, y, _FARTHEST)

    def log_density(self, y: np.ndarray) -> np.ndarray:
        z = self._standardised(y)
        slope = (self._at(z + _STEP) - self._at(z - _STEP)) / (2 * _STEP)
        logs = -(z**2) / 2 - LOG_ROOT_2PI - np.log(slope.clip(1e-300))
        return np.where(abs(z) < _FARTHEST - 1, logs, -np.inf)


@dataclass(frozen=True)
class NoisyPredictive(Predictive):
    """Of a `clean` observation plus normal noise, whose `known` variance (n,) is in y's units."""

    has_steps = True

    clean: UnaskedPredictive
    known: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.clean.mean

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.clean.std**2 + self.known)

    @property
    def noise_variance(self) -> PerRow:
        return self.clean.noise_variance

    def covariance(self, latent: np.ndarray) -> np.ndarray:
        return self.clean.covariance(latent) + np.diag(self.known)

    def _near(self, y: np.ndarray) -> tuple[np.ndarray, ...]:
        """Over the clean values within the noise's reach of y, and the floor, which comes last.

        Returns the chance (n,) of one between those two; and y's distances from them in stds of the
        noise, and their log chances, both (n, nodes + 1).
        """
        clean, std = self.clean, np.sqrt(self.known) + 1e-100
        low, high = (clean._standardised(y + side * REACH * std) for side in (-1, 1))
        ends = low.clip(high.clip(max=0) - REACH), high.clip(max=low.clip(0) + REACH)
        z, weights = on_interval(*ends, WARP_NODES)
        values = clean.inverse(clean.latent_mean[:, None] + clean.base.scale[:, None] * z)
        values = np.column_stack([values, np.full(len(y), clean.warp.floor)])
        with np.errstate(divide="ignore"):
            logs = np.log(weights) - z**2 / 2 - LOG_ROOT_2PI
        logs = np.column_stack([logs, special.log_ndtr(clean._at_floor)])
        between = special.ndtr(low) - special.ndtr(clean._at_floor)
        return between, (y[:, None] - values) / std[:, None], logs

    def cdf(self, y: np.ndarray) -> np.ndarray:
        between, distances, logs = self._near(y)
        noisy = between + (np.exp(logs) * special.ndtr(distances)).sum(1)
        return np.where(self.known > 0, noisy.clip(0, 1), self.clean.cdf(y))

    def chance_below(self, y: np.ndarray) -> np.ndarray:
        return np.where(self.known > 0, self.cdf(y), self.clean.chance_below(y))

    def quantile(self, level: PerRow) -> np.ndarray:
        level = np.broadcast_to(level, self.known.shape)
        clean, bracket = self.clean.quantile(level), self.quantile_bracket(level)
        noisy = search_quantile(
            lambda y, rows: self.take(rows).cdf(y), level, bracket, clean, self.scale
        )
        return np.where(self.known > 0, noisy, clean)

    def log_density(self, y: np.ndarray) -> np.ndarray:
        _, distances, logs = self._near(y)
        noisy = special.logsumexp(logs - distances**2 / 2, 1) - LOG_ROOT_2PI
        noisy -= np.log(self.known + 1e-200) / 2
        return np.where(self.known > 0, noisy, self.clean.log_density(y))

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        draws = self.clean.observe(latent, rng)
        return draws + np.sqrt(self.known)[:, None] * rng.standard_normal(draws.shape)


def with_known_noise(base: Predictive, warp: UnaskedWarp, known: np.ndarray) -> Predictive:
    """Of y, if `base` is that of its transform, and a noise of variance `known` is added later."""
    moments = base.latent_mean, base.latent_variance, base.noise
    clean = UnaskedPredictive(*moments, base, warp)
    if not known.any():
        return clean
    return NoisyPredictive(*moments, clean, np.broadcast_to(known, base.latent_mean.shape))
