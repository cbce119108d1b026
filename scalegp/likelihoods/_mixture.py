"""Likelihoods behind a link, and their predictions: a mixture over nodes of the latent value."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from scalegp._runtime.memory import spans
from scalegp._table.rows import Batch, Sums
from scalegp.likelihoods._base import Likelihood, Outcomes
from scalegp.likelihoods._predictive import (
    Cdf,
    PerRow,
    Predictive,
    covariance_of_functions,
    search_quantile,
)
from scalegp.likelihoods._quadrature import Normal, normal_rule, on_interval

# Their nodes stay in the cache.
_ROWS_AT_ONCE = 512
_CRPS_NODES = 16
_MOST_STRIPS = 96
# Beyond the quantiles at this level, next to nothing is added to the CRPS.
_NEGLIGIBLE = 3e-4
# Counts stay exact in float64 up to here.
_LARGEST_COUNT = 2.0**52


def is_count(y: np.ndarray) -> np.ndarray:
    return (y >= 0) & (y == np.floor(y))


class Linked(Likelihood):
    """The mean of y is some function of f, and its spread follows from that, with no `noise`."""

    _has_noise = False
    _identity_link = False
    _is_count: ClassVar[bool] = True
    # The targets that it can give, in words.
    _domain: ClassVar[str]
    # Under a log link, 80 give the std to six digits up to a latent variance of 35.
    _moment_nodes: ClassVar[int] = 80

    @abstractmethod
    def _moments(self, f: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of y."""

    @abstractmethod
    def _draw(self, f: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def _averaged_cdf(self, latent: Normal, size: np.ndarray) -> Cdf:
        """Of n new observations. It goes on continuously between whole counts."""

    def _can_give(self, y: np.ndarray, size: np.ndarray) -> np.ndarray:
        return is_count(y)

    def _ends(self, size: np.ndarray) -> tuple[float, np.ndarray | float]:
        """The least and the greatest y."""
        return 0.0, np.inf

    def _predictive(
        self, mean: np.ndarray, variance: np.ndarray, noise: PerRow, exposure: PerRow
    ) -> Predictive:
        return MixturePredictive(
            mean, variance + noise, 0.0, np.broadcast_to(exposure, mean.shape), self
        )

    def _check_noise(self, noise: float | None, has_known_noise: bool) -> None:
        if noise is not None or has_known_noise:
            raise ValueError(
                f'likelihood="{self.name}" has a spread of its own. Leave out noise and noise_var.'
            )

    def _checked_totals(self, rows: Batch) -> Sums:
        self._check_targets(rows)
        return rows.y.sum(), rows.filled("exposure").sum()

    def _check_targets(self, rows: Batch) -> None:
        y, _, exposure, _ = Outcomes.of(rows)
        is_wrong = ~self._can_give(y, exposure)
        if is_wrong.any():
            raise ValueError(
                f'likelihood="{self.name}" needs {self._domain}, but y holds '
                f'{y[is_wrong][0]:g}. For other targets use likelihood="gaussian".'
            )


@dataclass(frozen=True)
class MixturePredictive(Predictive):
    """The likelihood's own distribution, mixed over the latent value. `exposure` is (n,)."""

    has_steps = True

    exposure: np.ndarray
    likelihood: Linked

    @property
    def _latent(self) -> Normal:
        return Normal(self.latent_mean, self.latent_variance)

    @property
    def support(self) -> tuple[float, np.ndarray | float]:
        return self.likelihood._ends(self.exposure)

    def _at_nodes(self, part: slice) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of y (m, nodes), given each node of the latent value."""
        z, _ = normal_rule(self.likelihood._moment_nodes)
        mean, variance = self._latent.take(part)
        f = mean[:, None] + np.sqrt(variance)[:, None] * z
        return self.likelihood._moments(f, self.exposure[part, None])

    @cached_property
    def _moments(self) -> np.ndarray:
        """(3, n): the mean of y, and the variances that the latent value and observing add."""
        _, weights = normal_rule(self.likelihood._moment_nodes)
        moments = []
        for part in spans(len(self.exposure), _ROWS_AT_ONCE):
            means, variances = self._at_nodes(part)
            mean = means @ weights
            of_latent = (means - mean[:, None]) ** 2 @ weights
            moments.append(np.stack([mean, of_latent, variances @ weights]))
        return np.concatenate(moments, 1)

    @property
    def mean(self) -> np.ndarray:
        return self._moments[0]

    @property
    def noise_variance(self) -> np.ndarray:
        return self._moments[2]

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self._moments[1] + self.noise_variance)

    def covariance(self, latent: np.ndarray) -> np.ndarray:
        z, weights = normal_rule(self.likelihood._moment_nodes)
        means, _ = self._at_nodes(slice(None))
        latent_std = np.sqrt(self.latent_variance) + 1e-100
        return covariance_of_functions(latent, latent_std, z, means * weights, self.std)

    @cached_property
    def _cdf(self) -> Cdf:
        return self.likelihood._averaged_cdf(self._latent, self.exposure)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self._cdf(np.floor(y) if self.likelihood._is_count else y, np.arange(len(y)))

    def chance_below(self, y: np.ndarray) -> np.ndarray:
        below = self.cdf(np.ceil(y) - 1 if self.likelihood._is_count else y)
        return np.where(y > self.support[0], below, 0.0)

    @property
    def _origin(self) -> np.ndarray:
        """Where the distribution has its finest detail: at 0 if it starts there."""
        return self.mean * (self.support[0] < 0)

    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        level = np.broadcast_to(level, self.mean.shape)
        bracket = self.quantile_bracket(level)
        if not self.likelihood._is_count:
            unit = self.scale if self.support[0] < 0 else 1e-28 * bracket[1]
            return search_quantile(self._cdf, level, bracket, self._origin, unit)
        low, high = np.floor(bracket).clip(max=_LARGEST_COUNT)
        # The last count follows by rounding up, and the cdf may be steep just before it.
        bracket = np.array([low, np.maximum(high - 0.5, low)])
        found = search_quantile(self._cdf, level, bracket, self._origin, np.ones(len(level)))
        # At the level of a count's own cdf, the search may end just past it.
        return np.ceil(found * (1 - 1e-9))

    def log_density(self, y: np.ndarray) -> np.ndarray:
        is_possible = self.likelihood._can_give(y, self.exposure)
        outcomes = Outcomes.plain(y, self.exposure).take(is_possible)
        logs = np.full(len(y), -np.inf)
        logs[is_possible] = self.likelihood._tilt(outcomes, self._latent.take(is_possible), 0).value
        return np.where(logs < -1e290, -np.inf, logs)

    def crps(self, y: np.ndarray) -> np.ndarray:
        """The integral of `(F(t) - [y <= t])^2`. Outside the bulk, F is 0 or 1."""
        low, high = self.quantile(_NEGLIGIBLE), self.quantile(1 - _NEGLIGIBLE)
        inside = y.clip(low, high)
        over_bulk = self._summed if self.likelihood._is_count else self._integrated
        return np.abs(y - inside) + over_bulk(low, inside, high)

    def _summed(self, low: np.ndarray, y: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Over the counts, by strips of several where there are very many."""
        total, start = np.zeros(len(y)), low
        for strips_left in range(_MOST_STRIPS, 0, -1):
            growth = ((high + 1) / (start + 1)) ** (1 / strips_left)
            stop = np.floor((start + 1) * growth - 0.5).clip(start + 1, high)
            rows = np.flatnonzero(stop > start)
            if not len(rows):
                break
            cdf = self._cdf((start + stop - 1)[rows] / 2, rows)
            n_below_y = (y - start).clip(0, stop - start)
            n_from_y = stop - start - n_below_y
            total[rows] += n_below_y[rows] * cdf**2 + n_from_y[rows] * (1 - cdf) ** 2
            start = stop
        return total

    def _integrated(self, low: np.ndarray, y: np.ndarray, high: np.ndarray) -> np.ndarray:
        """On each side of y, in the cube root of the distance from the origin."""
        total = np.zeros(len(y))
        for start, stop, step in ((low, y, 0), (y, high, 1)):
            rows = np.flatnonzero(stop > start)
            origin = self._origin[rows]
            ends = np.cbrt(start[rows] - origin), np.cbrt(stop[rows] - origin)
            roots, weights = on_interval(*ends, _CRPS_NODES)
            for root, weight in zip(roots.T, weights.T, strict=True):
                cdf = self._cdf(origin + root**3, rows)
                total[rows] += weight * 3 * root**2 * (cdf - step) ** 2
        return total

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.likelihood._draw(latent, self.exposure[:, None], rng)
