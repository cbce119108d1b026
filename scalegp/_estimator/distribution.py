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

    Arguments are one number, one for each point, or any array (..., n) or (..., 1). With t outputs,
    each is taken by itself. Results are then (..., n, t), and arguments broadcast to that.
    """

    def __init__(self, *predictives: Predictive) -> None:
        self._each = predictives
        self._outputs = (len(predictives),) if len(predictives) > 1 else ()

    def __len__(self) -> int:
        return len(self._each[0].latent_mean)

    def __repr__(self) -> str:
        outputs = f"{len(self._each):,} outputs at " if self._outputs else ""
        return f"Distribution of {outputs}{len(self):,} points"

    def mean(self) -> np.ndarray:
        """(n,), as `predict` gives it."""
        return self._stacked(lambda one: one.mean)

    def std(self) -> np.ndarray:
        """(n,), as `predict` gives it."""
        return self._stacked(lambda one: one.std)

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
        ends = self._stacked(lambda one: [np.full(len(self), end) for end in one.support])
        return np.where(is_inside, found, np.where(levels == 0, *ends))

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """`(lower, upper)`, each (n,), with at most half of `1 - level` beyond each."""
        lower, upper = self._stacked(lambda one: one.interval(check_level(level)))
        return lower, upper

    def _stacked(self, of_one: Callable[[Predictive], ArrayLike]) -> np.ndarray:
        found = np.stack([of_one(one) for one in self._each], -1)
        return found if self._outputs else found[..., 0]

    def _broadcast(self, name: str, given: ArrayLike) -> np.ndarray:
        values, shape = np.asarray(on_host(given), dtype=float), (len(self), *self._outputs)
        if np.isnan(values).any():
            raise ValueError(f"{name} has NaN values. Drop or fill them.")
        try:
            return np.broadcast_to(values, (*values.shape[: -len(shape)], *shape))
        except ValueError:
            raise ValueError(
                f"{name} has the shape {values.shape}, but there are {len(self)} points, with "
                f"results of shape {shape}. Give one number, one for each point, or a column, as "
                f"in {name}[:, None], to try several."
            ) from None

    def _mapped(self, values: np.ndarray, function: _Function) -> np.ndarray:
        given = values.reshape(-1, len(self), len(self._each))
        result = np.empty(given.shape)
        for output, whole in enumerate(self._each):
            for part in spans(len(self), _POINTS_AT_ONCE):
                distribution = whole.take(part)
                for index, own in enumerate(given[:, part, output]):
                    result[index, part, output] = function(distribution, own)
        return result.reshape(values.shape)

    def _at(self, y: ArrayLike, function: _Function, limits: tuple[float, float]) -> np.ndarray:
        """`limits` are the results at minus and plus infinity."""
        values = self._broadcast("y", y)
        is_finite = np.isfinite(values)
        found = self._mapped(np.where(is_finite, values, 0.0), function)
        return np.where(is_finite, found, np.where(values < 0, *limits))
