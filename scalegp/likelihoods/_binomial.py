"""Successes among `exposure` trials, each with the chance `1 / (1 + exp(-f))`."""

import math

import numpy as np
from scipy import special

from scalegp.likelihoods._base import LinkPrior
from scalegp.likelihoods._counts import is_count
from scalegp.likelihoods._linked import Linked
from scalegp.likelihoods._tilted import Normal


class Binomial(Linked):
    """Counts of successes, whose log odds are the latent function. `exposure` holds the trials."""

    name = "binomial"
    _domain = "whole numbers from 0 up to a whole number of trials, which exposure= gives"

    def _can_give(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return is_count(y) & is_count(exposure - y)

    def _highest(self, exposure: np.ndarray) -> np.ndarray:
        return exposure

    def _typical_latent(self, total: float, exposure: float) -> float:
        return math.log((total + 0.5) / (exposure - total + 0.5))

    def _link_prior(self, y: np.ndarray, exposure: np.ndarray) -> LinkPrior:
        """The trials bound the mean, so the kernel's variance may be as large as it likes."""
        return LinkPrior()

    def _log_density(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        log_ways = -np.log1p(exposure) - special.betaln(y + 1, exposure - y + 1)
        return log_ways + y * f - exposure * np.logaddexp(0, f)

    def _cdf(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        below_all = special.betainc((exposure - y).clip(1e-9), y + 1, special.expit(-f))
        return np.where(y < exposure, below_all, 1.0)

    def _mean(self, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return exposure * special.expit(f)

    def _variance(self, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return exposure * special.expit(f) * special.expit(-f)

    def _draw(self, f: np.ndarray, exposure: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.binomial(exposure.astype(np.int64), special.expit(f)).astype(float)

    def _rough(self, y: np.ndarray, exposure: np.ndarray) -> Normal:
        successes, failures = y + 0.5, exposure - y + 0.5
        return Normal(np.log(successes / failures), 1 / successes + 1 / failures)

    def _in_words(self, noise: float) -> str:
        return "binomial counts"
