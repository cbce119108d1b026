"""Laws whose mean is `exposure * exp(f)`, or another function of f, and which have no `noise`.

Such a law gives its density and distribution function at a latent value. Fitting, censoring and
every prediction follow from those by quadrature.
"""

import math
from abc import abstractmethod
from typing import ClassVar

import numpy as np

from scalegp._data.rows import Batch, Sums
from scalegp._data.target import TargetTransform
from scalegp._numerics.parameters import as_tensor
from scalegp.likelihoods._base import Likelihood, LinkPrior, ObservationModel, TrainingTargets
from scalegp.likelihoods._counts import is_count
from scalegp.likelihoods._linked_predictive import AmountPredictive, LinkedCounts, exposure_of
from scalegp.likelihoods._predictive import Predictive
from scalegp.likelihoods._tilted import Normal, Outcomes, Tilt, tilt_by_quadrature


class Linked(Likelihood):
    """The arrays that its methods take broadcast, and are in the user's units."""

    _has_noise = False
    _identity_link = False
    _takes_exposure = True
    _is_count: ClassVar[bool] = True
    # The targets that it can give, in words.
    _domain: ClassVar[str] = "counts, which are whole numbers from 0"

    @abstractmethod
    def _log_density(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _cdf(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """For y from 0. For counts, it goes on smoothly between whole numbers."""

    @abstractmethod
    def _variance(self, f: np.ndarray, exposure: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _draw(
        self, f: np.ndarray, exposure: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray: ...

    @abstractmethod
    def _rough(self, y: np.ndarray, exposure: np.ndarray) -> Normal:
        """About where, and how sharply, y puts its latent value."""

    def _mean(self, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return exposure * np.exp(f.clip(-150, 150))

    def _highest(self, exposure: np.ndarray) -> np.ndarray | float:
        return np.inf

    def _can_give(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return is_count(y)

    def _check_noise(self, noise: float | None, has_known_noise: bool) -> None:
        if noise is not None or has_known_noise:
            subject = "A count's" if self._is_count else "An amount's"
            raise ValueError(
                f"{subject} variance follows from its rate. Leave out noise and noise_var."
            )

    def _check_targets(self, rows: Batch) -> None:
        y = rows.y.numpy()
        is_wrong = ~self._can_give(y, exposure_of(rows.noise_var.numpy()))
        if is_wrong.any():
            raise ValueError(
                f'likelihood="{self.name}" needs {self._domain}, but y holds '
                f'{y[is_wrong][0]:g}. For other targets use likelihood="gaussian".'
            )

    def _checked_totals(self, rows: Batch) -> Sums:
        self._check_targets(rows)
        return rows.y.sum(), as_tensor(exposure_of(rows.noise_var.numpy()).sum())

    def _typical_latent(self, total: float, exposure: float) -> float:
        padded = total + 0.5 if self._is_count or not total else total
        return math.log(padded / exposure)

    def _link_prior(self, y: np.ndarray, exposure: np.ndarray) -> LinkPrior:
        return LinkPrior.for_log_link(np.log((y / exposure)[y > 0]))

    def _bind(self, targets: TrainingTargets) -> ObservationModel:
        self._free_numbers(targets.learn)
        totals = map(float, targets.rows.map_add(self._checked_totals, 2**15))
        typical = self._typical_latent(*totals)
        centre = targets.standardised.centre if targets.mean_known else typical
        sample = targets.sample
        prior = self._link_prior(sample.y.numpy(), exposure_of(sample.noise_var.numpy()))
        return ObservationModel(self, TargetTransform(centre), prior)

    def _first_sites(self, outcomes: Outcomes, target: TargetTransform) -> Normal:
        """A linear step from the overall rate where y says little, as the log of a 0 overshoots."""
        exposure = exposure_of(outcomes.known)
        rough = self._rough(outcomes.y, exposure)
        cavity = Normal(np.full(len(exposure), target.centre), np.ones(len(exposure)))
        _, slope, curvature = self._tilt(outcomes, cavity, 0.0)
        curvature = curvature.clip(1e-3, 1 / (1 + rough.variance / 10))
        return Normal(cavity.mean + slope / curvature, 1 / curvature - 1)

    def _log_chance_beyond(self, rows: Outcomes, f: np.ndarray) -> np.ndarray:
        y, exposure, side = (
            rows.y[:, None],
            exposure_of(rows.known)[:, None],
            rows.censored[:, None],
        )
        limit = y - 1 * (side > 0) * self._is_count
        at_most = self._cdf(limit.clip(0), f, exposure)
        at_least = np.where(y > 0, 1 - at_most, 1.0)
        return np.log(np.where(side < 0, at_most, at_least).clip(1e-300))

    def _tilt(self, outcomes: Outcomes, cavity: Normal, noise: float) -> Tilt:
        exposure = exposure_of(outcomes.known)
        is_censored = outcomes.censored != 0

        def log_likelihood(f: np.ndarray) -> np.ndarray:
            values = self._log_density(outcomes.y[:, None], f, exposure[:, None])
            if is_censored.any():
                rows = outcomes.take(is_censored)
                values[is_censored] = self._log_chance_beyond(rows, f[is_censored])
            return values

        mean, variance = self._rough(outcomes.y, exposure)
        rough = Normal(mean, variance + is_censored * cavity.variance)
        return tilt_by_quadrature(log_likelihood, cavity, rough)

    def _predictive(
        self, mean: np.ndarray, variance: np.ndarray, noise: float, known: np.ndarray | float
    ) -> Predictive:
        exposure = np.broadcast_to(exposure_of(known), mean.shape)
        kind = LinkedCounts if self._is_count else AmountPredictive
        return kind(mean, variance, 0.0, exposure, self)
