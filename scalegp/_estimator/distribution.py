"""What `predict_distribution` returns."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from scalegp._runtime.arguments import check_level
from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import spans
from scalegp.likelihoods._predictive import Predictive

# Some distributions are sums over a hundred nodes for each point.
_POINTS_AT_ONCE = 2**14

_Function = Callable[[Predictive, np.ndarray], np.ndarray]


class Distribution:
    """The distribution of a new observation at each of n points, with the names of SciPy's methods.

    Arguments are one number, one for each point, or any array (..., n) or (..., 1).
    """

    def __init__(self, predictive: Predictive) -> None:
        self._predictive = predictive

    def __len__(self) -> int:
        return len(self._predictive.latent_mean)

    def __repr__(self) -> str:
        return f"Distribution of {len(self):,} points"

    def mean(self) -> np.ndarray:
        """(n,), as `predict` gives it."""
        return self._predictive.mean.copy()

    def std(self) -> np.ndarray:
        """(n,), as `predict` gives it."""
        return self._predictive.std.copy()

    def var(self) -> np.ndarray:
        """The square of `std`."""
        return self.std() ** 2

    def median(self) -> np.ndarray:
        """`ppf(0.5)`."""
        return self.ppf(0.5)

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """The chance of a value of at most y."""
        return self._at(y, lambda one, values: one.cdf(values), limits=(0.0, 1.0))

    def sf(self, y: ArrayLike) -> np.ndarray:
        """The chance of a value above y."""
        return self._at(y, lambda one, values: one.sf(values), limits=(1.0, 0.0))

    def logpdf(self, y: ArrayLike) -> np.ndarray:
        """The log density; or for a value with a chance of its own, such as a count, its log."""
        return self._at(y, lambda one, values: one.log_density(values), limits=(-np.inf, -np.inf))

    def pdf(self, y: ArrayLike) -> np.ndarray:
        """`exp(logpdf(y))`."""
        return np.exp(self.logpdf(y))

    def ppf(self, q: ArrayLike) -> np.ndarray:
        """The least value whose `cdf` reaches q."""
        levels = self._broadcast("q", q)
        if ((levels < 0) | (levels > 1)).any():
            raise ValueError("q must lie from 0 to 1, as in 0.9 for the 90th percentile.")
        is_inside = (levels > 0) & (levels < 1)
        inside = np.where(is_inside, levels, 0.5)
        found = self._mapped(inside, lambda one, values: one.quantile(values))
        lowest, highest = self._predictive.support
        return np.where(is_inside, found, np.where(levels == 0, lowest, highest))

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """`(lower, upper)`, each (n,), with at most half of `1 - level` beyond each."""
        return self._predictive.interval(check_level(level))

    def _broadcast(self, name: str, given: ArrayLike) -> np.ndarray:
        values = np.asarray(on_host(given), dtype=float)
        if np.isnan(values).any():
            raise ValueError(f"{name} has NaN values. Drop or fill them.")
        if values.ndim and values.shape[-1] not in (1, len(self)):
            raise ValueError(
                f"{name} has the shape {values.shape}, but there are {len(self)} points. Give one "
                f"number, one for each point, or a column, as in {name}[:, None], to try several."
            )
        return np.broadcast_to(values, (*values.shape[:-1], len(self)))

    def _mapped(self, values: np.ndarray, function: _Function) -> np.ndarray:
        result = np.empty(values.shape)
        for part in spans(len(self), _POINTS_AT_ONCE):
            distribution = self._predictive.take(part)
            for index in np.ndindex(values.shape[:-1]):
                result[index][part] = function(distribution, values[index][part])
        return result

    def _at(self, y: ArrayLike, function: _Function, limits: tuple[float, float]) -> np.ndarray:
        """`limits` are the results at minus and plus infinity."""
        values = self._broadcast("y", y)
        is_finite = np.isfinite(values)
        found = self._mapped(np.where(is_finite, values, 0.0), function)
        return np.where(is_finite, found, np.where(values < 0, *limits))


class Distributions(Distribution):
    """The same for t outputs, each by itself. Results and arguments are (..., n, t).

    An argument may also be one number, one for each output, or anything else that broadcasts.
    """

    def __init__(self, predictives: list[Predictive]) -> None:
        self._each = [Distribution(predictive) for predictive in predictives]

    def __len__(self) -> int:
        return len(self._each[0])

    def __repr__(self) -> str:
        return f"Distribution of {len(self._each):,} outputs at {len(self):,} points"

    def _stacked(self, method: Callable[..., np.ndarray], *arguments: ArrayLike) -> np.ndarray:
        shape = len(self), len(self._each)
        given = [np.asarray(on_host(argument), dtype=float) for argument in arguments]
        given = [np.broadcast_to(one, np.broadcast_shapes(one.shape, shape)) for one in given]
        results = [
            method(distribution, *(one[..., output] for one in given))
            for output, distribution in enumerate(self._each)
        ]
        return np.stack(results, -1)

    def mean(self) -> np.ndarray:
        return self._stacked(Distribution.mean)

    def std(self) -> np.ndarray:
        return self._stacked(Distribution.std)

    def _at(self, y: ArrayLike, function: _Function, limits: tuple[float, float]) -> np.ndarray:
        return self._stacked(lambda one, values: one._at(values, function, limits), y)

    def ppf(self, q: ArrayLike) -> np.ndarray:
        return self._stacked(Distribution.ppf, q)

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = np.stack([distribution.interval(level) for distribution in self._each], -1)
        return lower, upper
