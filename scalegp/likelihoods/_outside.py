"""The base class of a user's own likelihoods. All that a model needs follows from the log density.

Every integral, over f or over y, is by the quadrature of `_numerics/peaks.py`.
"""

from typing import Any, ClassVar

import numpy as np
from scipy.optimize import minimize

from scalegp._data.rows import Batch, Sums
from scalegp._data.target import TargetTransform
from scalegp._numerics.peaks import find_peaks, rule_about, spreads
from scalegp._runtime.declared import Declared, Numbers
from scalegp.likelihoods import _base
from scalegp.likelihoods._base import Number, ObservationModel, TrainingTargets
from scalegp.likelihoods._predictive import Predictive
from scalegp.likelihoods._supports import SUPPORTS, Support
from scalegp.likelihoods._tabulated import TabulatedPredictive
from scalegp.likelihoods._tilted import LOG_ROOT_2PI, Normal, Outcomes, Tilt

_LATENT_NODES = 64
# As `sinh` of these, a latent value is sought among all numbers, or so many stds from its cavity.
_ANYWHERE = 45.0
_NEAR_CAVITY = 8.0
_SMALLEST_SCALE = 1e-8
_STARTING_ROWS = 500


class Likelihood(Declared, _base.Likelihood):
    """The law of an observation y given the latent value f, from its `log_density` alone.

    The density should have one peak in y, and in f one peak or none.

    Attributes:
        support: What y can be: `"real"`, `"positive"`, `"unit"` (between 0 and 1) or `"counts"`
            (whole numbers from 0).
        numbers: Those of its own, all positive, each as `name: (start, low, high)`. They become
            keyword arguments of the class and of `log_density`, and a fit learns them.
    """

    support: ClassVar[str] = "real"
    numbers: ClassVar[Numbers] = {}
    _common = ("fixed",)
    _has_noise = False
    _identity_link = False
    _heavy_tailed = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.support not in SUPPORTS:
            raise ValueError(f"{cls.__name__}'s support must be one of {list(SUPPORTS)}.")
        cls.name = cls.__name__
        cls._numbers = {name: Number(*entry) for name, entry in cls.numbers.items()}

    def __init__(self, *, fixed: str | tuple[str, ...] = (), **numbers: float | None) -> None:
        self._take(numbers)
        self.fixed = fixed

    def log_density(self, y: np.ndarray, f: np.ndarray, **numbers: float) -> np.ndarray:
        """`log p(y | f)`, with its constants, for NumPy arrays of one shape in the user's units."""
        raise TypeError(f"{type(self).__name__} must define log_density(self, y, f).")

    @property
    def _support(self) -> Support:
        return SUPPORTS[self.support]

    def _logs(self, y: np.ndarray, f: np.ndarray, **changed: float) -> np.ndarray:
        """Of arrays that broadcast. Searches go far out, where an overflow means no chance."""
        own = {name: getattr(self, name) or start for name, (start, *_) in self.numbers.items()}
        y, f = np.broadcast_arrays(y, f)
        is_possible = self._support.holds(y)
        with np.errstate(all="ignore"):
            values = self.log_density(
                np.where(is_possible, y, self._support.usual), f, **own | changed
            )
        return np.where(is_possible & np.isfinite(values), values, -1e300)

    def _check_noise(self, noise: float | None, has_known_noise: bool) -> None:
        if noise is not None or has_known_noise:
            raise ValueError(f"{self.name} has a spread of its own. Leave out noise and noise_var.")

    def _check_targets(self, rows: Batch) -> None:
        y = rows.y.numpy()
        if not (is_possible := self._support.holds(y)).all():
            raise ValueError(
                f'{self.name} has support="{self.support}", but y holds {y[~is_possible][0]:g}.'
            )

    def _checked(self, rows: Batch) -> Sums:
        self._check_targets(rows)
        return (rows.y.sum(),)

    def _best_constant(self, y: np.ndarray, **numbers: float) -> tuple[float, float]:
        """The one latent value that suits all of y (n,), and their mean log density there."""

        def logs(f: np.ndarray) -> np.ndarray:
            return self._logs(y[:, None], f, **numbers).mean(0, keepdims=True)

        best, height = find_peaks(logs, np.zeros(1), np.full(1, _SMALLEST_SCALE), _ANYWHERE)
        return float(best[0]), float(height[0])

    def _bind(self, targets: TrainingTargets) -> ObservationModel:
        self._free_numbers(targets.learn)
        targets.rows.map_add(self._checked, 2**15)
        y = targets.sample.y.numpy()[:_STARTING_ROWS]
        centre, height = self._best_constant(y)
        if height < -1e290:
            raise ValueError(f"{self.name}'s log_density is not finite for all of y at any one f.")
        start = np.full(len(y), centre), np.full(len(y), _SMALLEST_SCALE)
        own, _ = find_peaks(lambda f: self._logs(y[:, None], f), *start, _ANYWHERE)
        if self._support.are_whole:
            scale, prior = 1.0, _base.LinkPrior.for_log_link(own[y > 0])
        else:
            scale = float(np.ptp(np.quantile(own, [0.16, 0.84]))) / 2 or 1.0
            prior = _base.LinkPrior()
        centre = targets.standardised.centre if targets.mean_known else centre
        return ObservationModel(self, TargetTransform(centre, scale), prior)

    def _first_numbers(self, outcomes: Outcomes) -> dict[str, float]:
        """The best for a constant function, which brings them to the units of y."""
        names = [name for name in self.numbers if getattr(self, name) is None]
        if not names:
            return {}
        y = outcomes.y[:: max(len(outcomes.y) // _STARTING_ROWS, 1)]
        start, *ends = np.log([self.numbers[name] for name in names]).T

        def at(logs: np.ndarray) -> dict[str, float]:
            return dict(zip(names, np.exp(logs).tolist(), strict=True))

        def loss(logs: np.ndarray) -> float:
            return float(np.arcsinh(-self._best_constant(y, **at(logs))[1]))

        bounds = list(zip(*ends, strict=True))
        return at(minimize(loss, start, bounds=bounds, options={"eps": 1e-4, "maxiter": 20}).x)

    def _first_sites(self, outcomes: Outcomes, target: TargetTransform) -> Normal:
        ones = np.ones(len(outcomes.y))
        cavity = Normal(target.centre * ones, target.variance_unit * ones)
        _, slope, curvature = self._tilt(outcomes, cavity, 0.0)
        curvature = (curvature * cavity.variance).clip(0.05, 0.99) / cavity.variance
        return Normal(cavity.mean + slope / curvature, 1 / curvature - cavity.variance)

    def _tilt(self, outcomes: Outcomes, cavity: Normal, noise: float) -> Tilt:
        if outcomes.censored.any():
            raise ValueError(f"{self.name} has only a density, so it cannot take censored rows.")
        std = np.sqrt(cavity.variance) + 1e-9 * np.abs(cavity.mean) + 1e-100

        def logs(z: np.ndarray) -> np.ndarray:
            f = cavity.mean[:, None] + std[:, None] * z
            return self._logs(outcomes.y[:, None], f) - z**2 / 2 - LOG_ROOT_2PI

        ones = np.ones(len(std))
        peak, height = find_peaks(logs, 0 * ones, ones / 2, _NEAR_CAVITY)
        spread = spreads(logs, peak, height, 1e-6 * ones, 16 * ones)
        z, weights = rule_about(peak, spread, _LATENT_NODES)
        values = logs(z)
        height = values.max(1)
        weights *= np.exp(values - height[:, None])
        total = weights.sum(1)
        mean = (weights * z).sum(1) / total
        variance = (weights * (z - mean[:, None]) ** 2).sum(1) / total
        return Tilt(height + np.log(total), mean / std, (1 - variance) / std**2)

    def _predictive(
        self, mean: np.ndarray, variance: np.ndarray, noise: float, known: np.ndarray | float
    ) -> Predictive:
        return TabulatedPredictive(mean, variance, 0.0, self)

    def _in_words(self, noise: float) -> str:
        return ", ".join([self.name, *(f"{n} {getattr(self, n):.3g}" for n in self.numbers)])
