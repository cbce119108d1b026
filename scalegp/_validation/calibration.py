"""Calibration: the last step of a predictive distribution, which fits it to observed errors.

First the stds are stretched by the one factor that gives those errors their best log score. Then,
with F the stretched distribution function, an error's score is `z = Phi^-1(F(y))`, and

    calibrated F(y) = Phi(u(z))

for an odd, piecewise linear u. At each of a few levels p, u takes the `ceil((n + 1) p)`-th smallest
of n scores |z| to the normal quantile. That is split conformal prediction (Lei and others, 2018),
with a whole distribution as its result (Kuleshov, Fenner and Ermon, 2018).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special
from scipy.optimize import minimize_scalar

from scalegp._runtime.memory import spans
from scalegp.likelihoods._predictive import SCORE_WEIGHTS, SCORES, Predictive

# Knots at every score would make the density as noisy as their spacings.
LEVELS = np.array([0.5, 0.8, 0.9, 0.95, 0.99, 0.999])
_NORMAL_SCORES = special.ndtri(0.5 + LEVELS / 2)
_AT_95 = 3
# From this score on u is the identity, as a chance near 1 has no more digits.
_LARGEST_SCORE = 8.0
_BEYOND_FLOATS = 40.0
# Tied scores still leave u this much room between two knots.
_LEAST_STEP = 1e-3
_MOST_STRETCH = 1e4
# A point lies wholly in a gap if its std exceeds the usual one by this share.
_GAP_EXCESS = 0.25
_DRAWS_AT_ONCE = 2**14
_ROUNDING = 1e-9  # keeps a whole number from being rounded up to the next


def rows_needed(level: float) -> int:
    """How many scores it takes for the quantile at `level` to be one of them."""
    return math.ceil(level / (1 - level) - _ROUNDING)


def best_stretch(log_score: Callable[[float], float]) -> float:
    """The factor on the stds that maximises `log_score`."""
    reach = math.log(_MOST_STRETCH)
    found = minimize_scalar(
        lambda log: -log_score(math.exp(log)), bounds=(-reach, reach), options={"xatol": 1e-3}
    )
    return math.exp(found.x)


def normal_scores(predictive: Predictive, y: np.ndarray) -> np.ndarray:
    """`Phi^-1(F(y))`, (n,). At a step of F, it is drawn from within the step."""
    return special.ndtri(predictive.pit(y).clip(0, 1)).clip(-_LARGEST_SCORE, _LARGEST_SCORE)


def conformal_knots(scores: np.ndarray) -> np.ndarray:
    """The quantiles of |scores| (n,) at as many of `LEVELS` as n allows, strictly increasing."""
    count = len(scores)
    ranks = np.ceil((count + 1) * LEVELS - _ROUNDING).astype(int)
    # The density jumps at a knot, so rounding must not decide on which side its own row falls.
    knots = np.sort(np.abs(scores))[ranks[ranks <= count] - 1] + 1e-6
    room = _LEAST_STEP * np.arange(1, len(knots) + 1)
    return np.maximum.accumulate((knots - room).clip(0, _LARGEST_SCORE - 1)) + room


@dataclass(frozen=True, eq=False)
class Calibration:
    """What `calibrate` found.

    Attributes:
        stretch: The factor on the stds. For classes it is a temperature, and there are no knots.
        knots: As `conformal_knots` gives them.
        n_scores: How many scores they rest on.
        n_rows: How many rows it was given. Half of them may have gone to a map of the errors.
        held_out: Whether those are rows that the fit had not seen.
        excluded: If not, what was left out with each row, in words. None is nothing.
        usual_std: If they are training rows, the stationary std that few of them exceed.
    """

    stretch: float
    knots: np.ndarray
    n_scores: int
    n_rows: int
    held_out: bool
    excluded: str | None = None
    usual_std: float | None = None

    def stretch_at(self, std: np.ndarray) -> np.ndarray:
        """The factor (n,) at points with this stationary std (n,).

        Training rows say nothing of gaps, so there the 95% interval is never narrowed.
        """
        if self.usual_std is None:
            return np.full(len(std), self.stretch)
        in_gap = ((std / self.usual_std - 1) / _GAP_EXCESS).clip(0, 1)
        keeps_width = _NORMAL_SCORES[_AT_95] / self.knots[_AT_95]
        return self.stretch + in_gap * max(keeps_width - self.stretch, 0)

    def require_level(self, level: float) -> None:
        needed = rows_needed(level)
        if self.n_scores < needed:
            rows = needed * round(self.n_rows / self.n_scores)
            raise ValueError(
                f"A calibrated interval at level {level} takes at least {rows:,} calibration "
                f"rows, and there were {self.n_rows:,}. Calibrate on more rows, or ask for a "
                "lower level."
            )

    @cached_property
    def _graph(self) -> tuple[np.ndarray, np.ndarray]:
        """The corners of u from 0 on: z, and u(z)."""
        ends = [_LARGEST_SCORE, _BEYOND_FLOATS]
        return np.r_[0, self.knots, ends], np.r_[0, _NORMAL_SCORES[: len(self.knots)], ends]

    def to_normal(self, z: np.ndarray) -> np.ndarray:
        """u(z)."""
        return np.sign(z) * np.interp(np.abs(z), *self._graph)

    def from_normal(self, u: np.ndarray | float) -> np.ndarray:
        return np.sign(u) * np.interp(np.abs(u), *self._graph[::-1])

    def log_density_ratio(self, z: np.ndarray) -> np.ndarray:
        """The log of the calibrated density over the stretched one, at these scores."""
        corners, values = self._graph
        z = np.abs(z).clip(max=_LARGEST_SCORE)
        slopes = (np.diff(values) / np.diff(corners))[corners.searchsorted(z, "right") - 1]
        return np.log(slopes) + (z**2 - self.to_normal(z) ** 2) / 2


@dataclass(frozen=True)
class CalibratedPredictive(Predictive):
    """The `stretched` distribution after the map u. It keeps the mean of the `uncalibrated` one."""

    has_steps = True

    stretched: Predictive
    uncalibrated: Predictive
    calibration: Calibration

    @classmethod
    def of(
        cls, stretched: Predictive, uncalibrated: Predictive, calibration: Calibration
    ) -> "CalibratedPredictive":
        moments = stretched.latent_mean, stretched.latent_variance, stretched.noise
        return cls(*moments, stretched, uncalibrated, calibration)

    @property
    def support(self) -> tuple[np.ndarray | float, np.ndarray | float]:
        return self.stretched.support

    @property
    def mean(self) -> np.ndarray:
        return self.uncalibrated.mean

    @property
    def noise_variance(self) -> np.ndarray | float:
        return self.stretched.noise_variance

    def _at_score(self, u: np.ndarray | float) -> np.ndarray:
        z = self.calibration.from_normal(u).clip(-_LARGEST_SCORE, _LARGEST_SCORE)
        return self.stretched.quantile(special.ndtr(z))

    @cached_property
    def std(self) -> np.ndarray:
        nodes = zip(SCORES, SCORE_WEIGHTS, strict=True)
        return np.sqrt(sum(w * (self._at_score(u) - self.mean) ** 2 for u, w in nodes))

    def covariance(self, latent: np.ndarray) -> np.ndarray:
        """The correlations are those of the stretched distribution."""
        ratio = self.std / self.stretched.scale
        return self.stretched.covariance(latent) * np.outer(ratio, ratio)

    def _mapped(self, chance: np.ndarray) -> np.ndarray:
        return special.ndtr(self.calibration.to_normal(special.ndtri(chance.clip(0, 1))))

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self._mapped(self.stretched.cdf(y))

    def sf(self, y: np.ndarray) -> np.ndarray:
        return self._mapped(self.stretched.sf(y))

    def chance_below(self, y: np.ndarray) -> np.ndarray:
        return self._mapped(self.stretched.chance_below(y))

    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        return self._at_score(special.ndtri(level))

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        self.calibration.require_level(level)
        return super().interval(level)

    def log_density(self, y: np.ndarray) -> np.ndarray:
        below, up_to = self.stretched.chance_below(y), self.stretched.cdf(y)
        log_ratio = self.calibration.log_density_ratio(special.ndtri(up_to.clip(0, 1)))
        # A value with a chance of its own takes the mean ratio over its step.
        is_step = up_to - below > _ROUNDING
        steps = (self._mapped(up_to) - self._mapped(below))[is_step] / (up_to - below)[is_step]
        log_ratio[is_step] = np.log(steps.clip(1e-300))
        return self.stretched.log_density(y) + log_ratio

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draws of the stretched distribution, each moved to the same quantile of this one."""
        draws = self.stretched.observe(latent, rng).ravel()
        points = np.arange(len(latent)).repeat(latent.shape[1])
        for part in spans(len(draws), _DRAWS_AT_ONCE):
            own = self.take(points[part])
            draws[part] = own._at_score(normal_scores(own.stretched, draws[part]))
        return draws.reshape(latent.shape)
