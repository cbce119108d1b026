"""Error bars that follow the place: `y = mean + scale * t`, with Student's t at each point.

The CRPS is from Jordan, Krüger and Lerch (2019).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from scalegp.likelihoods._gaussian import GaussianPredictive
from scalegp.likelihoods._predictive import Predictive


def t_log_density(t: np.ndarray, df: np.ndarray | float) -> np.ndarray:
    constant = -np.log(df) / 2 - special.betaln(df / 2, 0.5)
    return constant - (df + 1) / 2 * np.log1p(t**2 / df)


def t_crps(t: np.ndarray, df: np.ndarray | float) -> np.ndarray:
    """In units of the scale."""
    density = np.exp(t_log_density(t, df))
    to_observed = t * (2 * special.stdtr(df, t) - 1) + 2 * density * (df + t**2) / (df - 1)
    log_betas = special.betaln(0.5, df - 0.5) - 2 * special.betaln(0.5, df / 2)
    return to_observed - 2 * np.sqrt(df) / (df - 1) * np.exp(log_betas)


@dataclass(frozen=True)
class LocalPredictive(GaussianPredictive):
    """It has the mean and the variance of the Gaussian, but the tails of `df` (n,), above 2.

    `textbook` is the law that the stationary GP gives.
    """

    df: np.ndarray
    textbook: Predictive

    @property
    def uniform(self) -> Predictive:
        return self.textbook

    @cached_property
    def _t_scale(self) -> np.ndarray:
        return self.scale * np.sqrt(1 - 2 / self.df)

    def _t(self, y: np.ndarray) -> np.ndarray:
        return (y - self.mean) / self._t_scale

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return special.stdtr(self.df, self._t(y))

    def sf(self, y: np.ndarray) -> np.ndarray:
        return special.stdtr(self.df, -self._t(y))

    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        return self.mean + self._t_scale * special.stdtrit(self.df, level)

    def log_density(self, y: np.ndarray) -> np.ndarray:
        return t_log_density(self._t(y), self.df) - np.log(self._t_scale)

    def crps(self, y: np.ndarray) -> np.ndarray:
        return self._t_scale * t_crps(self._t(y), self.df)

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Gaussian draws, each moved to the same quantile of its own law."""
        mean = self.mean[:, None]
        z = (super().observe(latent, rng) - mean) / self.scale[:, None]
        # By the lower tail, whose chances do not round to 1.
        t = -np.sign(z) * special.stdtrit(self.df[:, None], special.ndtr(-np.abs(z).clip(max=8)))
        return mean + self._t_scale[:, None] * t
