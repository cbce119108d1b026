"""The law of new observations under an outside likelihood, as a table of each one's density."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from scalegp._numerics.peaks import find_peaks, rule_about, spreads
from scalegp._runtime.memory import spans
from scalegp.likelihoods._predictive import Predictive, covariance_of_functions
from scalegp.likelihoods._quadrature import normal_rule
from scalegp.likelihoods._tilted import Normal, Outcomes

if TYPE_CHECKING:
    from scalegp.likelihoods._outside import Likelihood

_LATENT_NODES, _LATENT_WEIGHTS = normal_rule(24)
_NODES = 129
_LAWS_AT_ONCE = 4096
_SMALLEST_SCALE = 1e-12


class _Table(NamedTuple):
    """For n laws: nodes (n, m) on the scale of their support's t, and the chance about each."""

    t: np.ndarray
    chances: np.ndarray

    @classmethod
    def of(cls, t: np.ndarray, logs: np.ndarray) -> "_Table":
        chances = np.exp(logs - logs.max(1, keepdims=True)) * np.gradient(t, axis=1)
        return cls(t, chances / chances.sum(1, keepdims=True))

    def steps(self, are_whole: bool) -> tuple[np.ndarray, np.ndarray]:
        """The cdf (n, m + 1), which is linear between these edges."""
        ends = self.t[:, :1] - are_whole, self.t[:, -1:] + are_whole
        padded = np.hstack([ends[0], self.t, ends[1]])
        edges = (padded[:, 1:] + padded[:, :-1]) / 2
        return edges, np.pad(self.chances.cumsum(1), ((0, 0), (1, 0)))


def _interpolated(x: np.ndarray, known_x: np.ndarray, known_y: np.ndarray) -> np.ndarray:
    """Row by row, at x (n,), where `known_x` (n, m) never falls."""
    rows = np.arange(len(known_x))
    after = (known_x < x[:, None]).sum(1).clip(1, known_x.shape[1] - 1)
    start, stop = known_x[rows, after - 1], known_x[rows, after]
    share = (x.clip(start, stop) - start) / (stop - start + 1e-300)
    return (1 - share) * known_y[rows, after - 1] + share * known_y[rows, after]


def _in_parts(function: Callable[[slice], np.ndarray], count: int, size: int) -> np.ndarray:
    return np.concatenate([function(part) for part in spans(count, max(size, 1))])


@dataclass(frozen=True)
class TabulatedPredictive(Predictive):
    law: "Likelihood"

    @property
    def has_steps(self) -> bool:  # type: ignore[override]
        return self.law._support.are_whole

    @property
    def support(self) -> tuple[float, float]:
        return self.law._support.ends

    def _logs(self, t: np.ndarray, f: np.ndarray) -> np.ndarray:
        support = self.law._support
        return self.law._logs(support.to_y(t), f[:, None]) + support.log_slope(t)

    def _shapes(self, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The peak (n,) of t at each latent value, and its `spreads`."""
        support, ones = self.law._support, np.ones(len(f))
        least = ones if support.are_whole else _SMALLEST_SCALE * ones
        reach = float(np.arcsinh(support.farthest / least[0]).round())
        peak, height = find_peaks(
            lambda t: self._logs(t, f), 0 * f, least, reach, support.are_whole
        )
        most = support.farthest * ones
        return peak, spreads(lambda t: self._logs(t, f), peak, height, least, most)

    def _nodes(self, peak: np.ndarray, spread: np.ndarray) -> np.ndarray:
        if not self.has_steps:
            return rule_about(peak, spread, _NODES)[0]
        # The least count needs a node before it, to weigh as much as the others.
        spread[:, 1] = spread[:, 1].clip(max=peak + 1)
        spread[:, [0, 2]] = spread[:, [0, 2]].max(1, keepdims=True)
        return np.rint(rule_about(peak, spread + np.array([0, 0, 0, 1]), _NODES)[0])

    def _given(self, f: np.ndarray) -> _Table:
        t = self._nodes(*self._shapes(f))
        return _Table.of(t, self._logs(t, f))

    @cached_property
    def _latent_std(self) -> np.ndarray:
        return np.sqrt(self.latent_variance) + 1e-100

    @cached_property
    def _moments(self) -> np.ndarray:
        """The mean and the variance of y at each of some latent values, (2, n, nodes)."""
        f = (self.latent_mean[:, None] + self._latent_std[:, None] * _LATENT_NODES).ravel()

        def moments(part: slice) -> np.ndarray:
            t, chances = self._given(f[part])
            y = self.law._support.to_y(t)
            mean = (chances * y).sum(1)
            return np.column_stack([mean, (chances * (y - mean[:, None]) ** 2).sum(1)])

        return _in_parts(moments, len(f), _LAWS_AT_ONCE).T.reshape(2, -1, len(_LATENT_NODES))

    @cached_property
    def mean(self) -> np.ndarray:
        return self._moments[0] @ _LATENT_WEIGHTS

    @cached_property
    def noise_variance(self) -> np.ndarray:
        return self._moments[1] @ _LATENT_WEIGHTS

    @cached_property
    def std(self) -> np.ndarray:
        deviations = self._moments[0] - self.mean[:, None]
        return np.sqrt(deviations**2 @ _LATENT_WEIGHTS + self.noise_variance)

    def covariance(self, latent: np.ndarray) -> np.ndarray:
        weighted = self._moments[0] * _LATENT_WEIGHTS
        return covariance_of_functions(latent, self._latent_std, _LATENT_NODES, weighted, self.std)

    @cached_property
    def _table(self) -> _Table:
        """Its nodes reach as far as any likely latent value can put y."""
        (peak, spread), (low, of_low), (high, of_high) = (
            self._shapes(self.latent_mean + z * self._latent_std) for z in (0, -6, 6)
        )
        for other, of_other in ((low, of_low), (high, of_high)):
            spread[:, 1] = np.maximum(spread[:, 1], peak - other + of_other[:, 1])
            spread[:, 3] = np.maximum(spread[:, 3], other - peak + of_other[:, 3])
        shift = np.minimum(np.abs(low - peak), np.abs(high - peak))[:, None] / 6
        spread[:, [0, 2]] = np.hypot(spread[:, [0, 2]], shift)
        t = self._nodes(peak, spread)
        rows = np.repeat(np.arange(len(t)), _NODES)
        y = self.law._support.to_y(t).ravel()
        logs = _in_parts(lambda part: self._averaged(y[part], rows[part]), len(y), _LAWS_AT_ONCE)
        return _Table.of(t, logs.reshape(t.shape) + self.law._support.log_slope(t))

    def _averaged(self, y: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        cavity = Normal(self.latent_mean[rows], self.latent_variance[rows])
        return self.law._tilt(Outcomes(y, 0 * y, 0 * y), cavity, 0.0).log_normaliser

    def log_density(self, y: np.ndarray) -> np.ndarray:
        logs = _in_parts(lambda part: self._averaged(y[part], part), len(y), _LAWS_AT_ONCE)
        return np.where(logs < -1e290, -np.inf, logs)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        t = self.law._support.to_t(np.asarray(y, float)) + self.has_steps / 2
        return _interpolated(t, *self._table.steps(self.has_steps)).clip(0, 1)

    def chance_below(self, y: np.ndarray) -> np.ndarray:
        return self.cdf(np.ceil(y) - 1 if self.has_steps else y)

    def _quantile(self, table: _Table, level: np.ndarray | float) -> np.ndarray:
        edges, cdf = table.steps(self.has_steps)
        t = _interpolated(np.broadcast_to(level, len(edges)), cdf, edges)
        return self.law._support.to_y(t).clip(*self.support) + 0.0

    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        return self._quantile(self._table, level)

    def snap(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.has_steps:
            lower, upper = np.minimum(np.ceil(lower), np.floor(upper)), np.floor(upper)
        return lower.clip(*self.support), upper.clip(*self.support)

    def crps(self, y: np.ndarray) -> np.ndarray:
        """`E|Y - y| - E|Y - Y'| / 2`."""
        t, chances = self._table
        values = self.law._support.to_y(t)
        balance = 2 * chances.cumsum(1) - chances - 1
        return (chances * (np.abs(values - y[:, None]) - balance * values)).sum(1)

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        f, levels = latent.ravel(), rng.random(latent.size)
        return _in_parts(
            lambda part: self._quantile(self._given(f[part]), levels[part]), len(f), _LAWS_AT_ONCE
        ).reshape(latent.shape)
