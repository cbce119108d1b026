"""The base class of a user's own likelihoods. All that a model needs follows from the log density.

Its moments, its draws and its distribution function come from tables of the density over y, whose
nodes `likelihoods/_quadrature.py` places.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import special
from scipy.optimize import minimize

from scalegp._runtime.arguments import Declared, Numbers
from scalegp._runtime.memory import spans
from scalegp._table.scaling import TargetTransform
from scalegp.likelihoods._base import LinkPrior, ObservationModel, Outcomes, Range, TrainingTargets
from scalegp.likelihoods._mixture import Linked, is_count
from scalegp.likelihoods._predictive import Cdf
from scalegp.likelihoods._quadrature import (
    Average,
    Normal,
    find_peaks,
    rule_about,
    spreads,
    tilt_by_search,
)

# A latent value is sought within 1e-8 * sinh(45) = 1.7e11 of its start.
_LATENT_SCALE = 1e-8
_LATENT_REACH = 45.0
_SMALLEST_SPREAD = 1e-12
_STARTING_ROWS = 500
_TABLE_NODES = 129
_ROWS_AT_ONCE = 4096
# Stands for a log density of minus infinity, which a search could not compare.
_IMPOSSIBLE = -1e300

_Map = Callable[[np.ndarray], np.ndarray]


class _Support(NamedTuple):
    """The values that y can take, as a function y(t) of any real t.

    `usual` is any one of them, and `farthest` the greatest t that floats can follow.
    """

    holds: _Map
    to_y: _Map
    to_t: _Map
    log_slope: _Map
    ends: tuple[float, float]
    usual: float
    farthest: float


_SUPPORTS = {
    "real": _Support(np.isfinite, np.array, np.array, np.zeros_like, (-np.inf, np.inf), 0.0, 1e18),
    "positive": _Support(
        lambda y: y > 0,
        lambda t: np.exp(t.clip(-300, 300)),
        lambda y: np.log(y.clip(1e-300)),
        lambda t: t.clip(max=300),
        (0.0, np.inf),
        usual=1.0,
        farthest=150.0,
    ),
    "unit": _Support(
        lambda y: (y > 0) & (y < 1),
        special.expit,
        lambda y: special.logit(y.clip(1e-300, 1 - 1e-16)),
        lambda t: special.log_expit(t) + special.log_expit(-t),
        (0.0, 1.0),
        usual=0.5,
        farthest=36.0,
    ),
    "counts": _Support(is_count, np.rint, np.array, np.zeros_like, (0.0, np.inf), 0.0, 1e12),
}


class _Table(NamedTuple):
    """For n distributions: nodes (n, m) on the scale of t, and the chance about each."""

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


def _in_parts(function: Callable[[slice], np.ndarray], count: int) -> np.ndarray:
    return np.concatenate([function(part) for part in spans(count, _ROWS_AT_ONCE)])


class Likelihood(Declared, Linked):
    """The distribution of an observation y given the latent value f, from its `log_density` alone.

    The density should have one peak in y, and in f one peak or none.

    Attributes:
        support: What y can be: `"real"`, `"positive"`, `"unit"` (between 0 and 1) or `"counts"`
            (whole numbers from 0).
        numbers: Its parameters, all positive, each as `name: (start, low, high)`. They become
            keyword arguments of the class and of `log_density`, and a fit learns them.
    """

    support: ClassVar[str] = "real"
    numbers: ClassVar[Numbers] = {}
    _common = ("fixed",)
    # Each node takes a table of its own.
    _moment_nodes = 24
    _heavy_tailed = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.support not in _SUPPORTS:
            raise ValueError(f"{cls.__name__}'s support must be one of {list(_SUPPORTS)}.")
        cls.name = cls.__name__
        cls._is_count = cls.support == "counts"
        cls._domain = f'values within its support="{cls.support}"'
        cls._parameters = {name: Range(*entry) for name, entry in cls.numbers.items()}

    def __init__(self, *, fixed: str | tuple[str, ...] = (), **numbers: float | None) -> None:
        self._take(numbers)
        self.fixed = fixed

    def log_density(self, y: np.ndarray, f: np.ndarray, **numbers: float) -> np.ndarray:
        """`log p(y | f)`, with its constants, for NumPy arrays of one shape in the user's units."""
        raise TypeError(f"{type(self).__name__} must define log_density(self, y, f).")

    @property
    def _support(self) -> _Support:
        return _SUPPORTS[self.support]

    def _can_give(self, y: np.ndarray, size: np.ndarray) -> np.ndarray:
        return self._support.holds(y)

    def _ends(self, size: np.ndarray) -> tuple[float, float]:
        return self._support.ends

    def _log_density(self, y: np.ndarray, f: np.ndarray, size: Any = None) -> np.ndarray:
        """Searches go far out, where an overflow means no chance."""
        own = {name: getattr(self, name) or start for name, (start, *_) in self.numbers.items()}
        is_possible = self._support.holds(y)
        y, f = np.broadcast_arrays(np.where(is_possible, y, self._support.usual), f)
        with np.errstate(all="ignore"):
            values = self.log_density(y, f, **own)
        return np.where(is_possible & np.isfinite(values), values, _IMPOSSIBLE)

    def _tilt(self, outcomes: Outcomes, cavity: Normal, noise: float) -> Average:
        return tilt_by_search(self._log_likelihood(outcomes, noise), cavity)

    def _log_density_of_t(self, t: np.ndarray, f: np.ndarray) -> np.ndarray:
        return self._log_density(self._support.to_y(t), f[:, None]) + self._support.log_slope(t)

    def _shapes(self, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The peak (n,) of t at each latent value, and its `spreads`."""
        logs = partial(self._log_density_of_t, f=f)
        smallest, farthest = 1.0 if self._is_count else _SMALLEST_SPREAD, self._support.farthest
        least, most = np.full(len(f), smallest), np.full(len(f), farthest)
        reach = float(np.arcsinh(farthest / smallest).round())
        peak, height = find_peaks(logs, 0 * f, least, reach, self._is_count)
        return peak, spreads(logs, peak, height, least, most)

    def _nodes(self, peak: np.ndarray, spread: np.ndarray) -> np.ndarray:
        if not self._is_count:
            return rule_about(peak, spread, _TABLE_NODES)[0]
        # The least count needs a node before it, to weigh as much as the others.
        spread[:, 1] = spread[:, 1].clip(max=peak + 1)
        spread[:, [0, 2]] = spread[:, [0, 2]].max(1, keepdims=True)
        return np.rint(rule_about(peak, spread + np.array([0, 0, 0, 1]), _TABLE_NODES)[0])

    def _table(self, f: np.ndarray) -> _Table:
        t = self._nodes(*self._shapes(f))
        return _Table.of(t, self._log_density_of_t(t, f))

    def _moments(self, f: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def moments(part: slice) -> np.ndarray:
            t, chances = self._table(f.ravel()[part])
            y = self._support.to_y(t)
            mean = (chances * y).sum(1)
            return np.column_stack([mean, (chances * (y - mean[:, None]) ** 2).sum(1)])

        mean, variance = _in_parts(moments, f.size).T.reshape(2, *f.shape)
        return mean, variance

    def _draw(self, f: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        flat, levels = f.ravel(), rng.random(f.size)

        def quantiles(part: slice) -> np.ndarray:
            edges, cdf = self._table(flat[part]).steps(self._is_count)
            return self._support.to_y(_interpolated(levels[part], cdf, edges))

        # Adding 0 clears the sign of a count of -0.
        return _in_parts(quantiles, f.size).reshape(f.shape).clip(*self._support.ends) + 0.0

    def _averaged_cdf(self, latent: Normal, size: np.ndarray) -> Cdf:
        """By a table whose nodes reach as far as any likely latent value can put y."""
        (peak, spread), (low, of_low), (high, of_high) = (
            self._shapes(latent.mean + z * np.sqrt(latent.variance)) for z in (0, -6, 6)
        )
        for other, of_other in ((low, of_low), (high, of_high)):
            spread[:, 1] = np.maximum(spread[:, 1], peak - other + of_other[:, 1])
            spread[:, 3] = np.maximum(spread[:, 3], other - peak + of_other[:, 3])
        shift = np.minimum(np.abs(low - peak), np.abs(high - peak))[:, None] / 6
        spread[:, [0, 2]] = np.hypot(spread[:, [0, 2]], shift)
        t = self._nodes(peak, spread)
        y = self._support.to_y(t).ravel()
        outcomes = Outcomes.plain(y)
        cavities = latent.take(np.repeat(np.arange(len(t)), _TABLE_NODES))
        logs = _in_parts(lambda p: self._tilt(outcomes.take(p), cavities.take(p), 0).value, len(y))
        table = _Table.of(t, logs.reshape(t.shape) + self._support.log_slope(t))
        edges, chances = table.steps(self._is_count)

        def cdf(y: np.ndarray, rows: np.ndarray) -> np.ndarray:
            t = self._support.to_t(np.asarray(y, float)) + self._is_count / 2
            return _interpolated(t, edges[rows], chances[rows]).clip(0, 1)

        return cdf

    def _best_constant(self, y: np.ndarray) -> tuple[float, float]:
        """The one latent value that suits all of y (n,), and their mean log density there."""

        def logs(f: np.ndarray) -> np.ndarray:
            return self._log_density(y[:, None], f).mean(0, keepdims=True)

        best, height = find_peaks(logs, np.zeros(1), np.full(1, _LATENT_SCALE), _LATENT_REACH)
        return float(best[0]), float(height[0])

    def _bind(self, targets: TrainingTargets) -> ObservationModel:
        self._free_parameters(targets.learn)
        targets.rows.map_add(self._checked_totals, 2**15)
        y = targets.sample.y.numpy()[:_STARTING_ROWS]
        centre, height = self._best_constant(y)
        if height < 1e-10 * _IMPOSSIBLE:
            raise ValueError(f"{self.name}'s log_density is not finite for all of y at any one f.")
        start = np.full(len(y), centre), np.full(len(y), _LATENT_SCALE)
        own, _ = find_peaks(lambda f: self._log_density(y[:, None], f), *start, _LATENT_REACH)
        if self._is_count:
            scale, prior = 1.0, LinkPrior.for_log_link(own[y > 0])
        else:
            scale = float(np.ptp(np.quantile(own, [0.16, 0.84]))) / 2 or 1.0
            prior = LinkPrior()
        centre = targets.standardised.centre if targets.mean_known else centre
        return ObservationModel(self, TargetTransform(centre, scale), prior)

    def _first_parameters(self, outcomes: Outcomes) -> dict[str, float]:
        """The best for a constant function, which brings them to the units of y."""
        names = [name for name in self.numbers if getattr(self, name) is None]
        if not names:
            return {}
        y = outcomes.y[:: max(len(outcomes.y) // _STARTING_ROWS, 1)]
        start, *ends = np.log([self.numbers[name] for name in names]).T

        def at(logs: np.ndarray) -> dict[str, float]:
            return dict(zip(names, np.exp(logs).tolist(), strict=True))

        def loss(logs: np.ndarray) -> float:
            return float(np.arcsinh(-self._changed(**at(logs))._best_constant(y)[1]))

        bounds = list(zip(*ends, strict=True))
        return at(minimize(loss, start, bounds=bounds, options={"eps": 1e-4, "maxiter": 20}).x)

    def _in_words(self, noise: float) -> str:
        return ", ".join([self.name, *(f"{n} {getattr(self, n):.3g}" for n in self.numbers)])
