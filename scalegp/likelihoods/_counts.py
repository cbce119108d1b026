"""Quantiles and scores of any law of counts, from its distribution function."""

from abc import abstractmethod

import numpy as np
from scipy import special

from scalegp.likelihoods._predictive import Predictive

_MOST_STRIPS = 96
# Counts stay exact in float64 up to here.
LARGEST_COUNT = 2.0**52


def is_count(y: np.ndarray) -> np.ndarray:
    return (y >= 0) & (y == np.floor(y))


class CountPredictive(Predictive):
    has_steps = True

    @abstractmethod
    def _cdf(self, counts: np.ndarray) -> np.ndarray:
        """`P(Y <= k)`, which goes on smoothly between whole numbers."""

    @abstractmethod
    def _bracket(self, deviations: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Counts beyond which lies less than beyond so many standard deviations of a normal law."""

    def _bulk(self) -> tuple[np.ndarray, np.ndarray]:
        """Counts between which all but a negligible part of the law lies."""
        return self._bracket(3.5)

    @property
    def support(self) -> tuple[np.ndarray | float, np.ndarray | float]:
        return 0.0, np.inf

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self._cdf(np.floor(y))

    def chance_below(self, y: np.ndarray) -> np.ndarray:
        return self._cdf(np.ceil(y) - 1)

    def snap(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lower = np.ceil(lower).clip(0)
        upper = np.floor(upper)
        # An interval that holds no count becomes the two counts beside it.
        return np.minimum(lower, upper), np.maximum(lower, upper)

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

    def crps(self, y: np.ndarray) -> np.ndarray:
        """`sum_k (F(k) - [y <= k])^2`, by strips of several counts where there are very many."""
        low, high = self._bulk()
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
