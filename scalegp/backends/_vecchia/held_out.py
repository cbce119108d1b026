"""Vecchia's predictions at training rows, from the neighbours and the trend outside their folds.

Each fold's trend comes from a sample of the rows that it leaves. Vecchia's likelihood chains every
row to others, so rows cannot be taken out of its estimate beta. On a sample, with covariance C and
`Y = [H, y - H beta]`, they can: `backends/_elimination.py` gives the gram matrix `G = Y' C^-1 Y`
without them. Then, for the part `missed` of `kriging.py`,

    F F' = G_HH,      mean += missed' (F F')^-1 G_Hy,      the trend's variance = |F^-1 missed|^2
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.linalg import add_diagonal, cholesky, invert_lower, solve_lower
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._table.rows import Batch
from scalegp._validation.folds import Branch, Folds, FoldSearch, Queries
from scalegp.backends._base import trend_and_target
from scalegp.backends._elimination import Precision, Predictions, gathered
from scalegp.backends._problem import Prior
from scalegp.backends._vecchia.kriging import Estimate, Kriging
from scalegp.backends._vecchia.likelihood import Evidence
from scalegp.backends._vecchia.neighbours import OwnExclusions, View

_SAMPLE_ROWS = 1000
# The first forecasts have little past, which a random sample might miss altogether.
_EARLIEST_ROWS = 50
# A sample may lack some slope that all the rows tell, so it keeps this share of their estimate.
_KEPT_SHARE = 1e-3
# Folds share one estimate, without all their rows, if that wastes at most this share of a sample.
_WASTED_SHARE = 0.02
# As a share of the prior's variance. It keeps the sample's covariance far from singular.
_LEAST_NOISE = 1e-6
# Predicts at points (q, d) as the model does, but without the rows that each of them excludes.
Estimator = Callable[[Tensor, OwnExclusions], Estimate]


def _sample(folds: Folds) -> np.ndarray:
    """Sorted positions of rows."""
    n_rows = len(folds.number)
    rows = np.random.default_rng([n_rows, 6]).permutation(n_rows)[:_SAMPLE_ROWS]
    if folds.is_nested:
        rows = np.r_[rows, folds.number.argsort()[:_EARLIEST_ROWS]]
    return np.unique(rows)


class HeldOutTrend:
    """For a model of the rows `data`, which `folds` refer to."""

    def __init__(self, prior: Prior, evidence: Evidence, data: Batch, folds: Folds) -> None:
        self._folds = folds
        rows = _sample(folds)
        sample = data.take(rows)
        covariance = prior.covariance.matrix(sample.X, sample.X)
        least_noise = _LEAST_NOISE * covariance.diagonal().mean()
        noise = (prior.noise_of(sample) + evidence.jitter).clamp_min(least_noise)
        factor, _ = cholesky(add_diagonal(covariance, noise))
        inverse = invert_lower(factor)
        columns = trend_and_target(prior, sample)
        columns[:, -1] -= columns[:, :-1] @ evidence.coefficients
        whitened = inverse @ columns
        self._precision = Precision.of(rows, inverse.T @ inverse, inverse.T @ whitened)
        of_prior = prior.trend.prior_rows(whitened)
        of_prior[:, -1] -= of_prior[:, :-1] @ evidence.coefficients
        self._gram = whitened.T @ whitened + of_prior.T @ of_prior
        self._wasted_share = 0.0
        if len(rows) < len(data.y):
            self._gram[:-1, :-1] += _KEPT_SHARE * evidence.trend_factor @ evidence.trend_factor.T
            self._wasted_share = _WASTED_SHARE

    def changes(self, predicted: np.ndarray, missed: Tensor) -> Iterator[Predictions]:
        """What each fold's trend adds to the mean at beta, and to simple kriging's variance.

        `missed` (q, p) belongs to the rows `predicted` (q,).
        """
        trunk = self._folds.trunk(predicted, watched=self._precision.rows)
        for rows, gram in self._grams(trunk, self._precision, len(self._precision.rows)):
            factor, _ = cholesky(gram[:-1, :-1])
            root = solve_lower(factor, missed[predicted.searchsorted(rows)].T).T
            shift = root @ solve_lower(factor, gram[:-1, -1:])[:, 0]
            yield Predictions(rows, shift, torch.linalg.vecdot(root, root))

    def _grams(
        self, branch: Branch, before: Precision, n_before: int
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Predicted rows with their G. `n_before` rows of the sample have not been dropped yet."""
        precision = before.within(branch)
        n_left = n_before - len(branch.dropped)
        if branch.is_one_fold or len(branch.pending) <= self._wasted_share * n_left:
            yield branch.predicted, self._gram - precision.without(branch).forgotten
            return
        for half in branch.halves():
            yield from self._grams(half, precision, n_left)


@dataclass(frozen=True, eq=False)
class _FoldExclusions:
    """The `OwnExclusions` of the training rows `slots`. `searches` keeps the trees of each view."""

    folds: Folds
    slots: np.ndarray
    searches: dict[View, FoldSearch]

    def take(self, index: np.ndarray) -> "_FoldExclusions":
        return replace(self, slots=self.slots[index])

    def nearest(self, view: View, points: np.ndarray, k: int) -> np.ndarray:
        if view not in self.searches:
            self.searches[view] = FoldSearch(self.folds, view.rows, view.points)
        places = self.searches[view].nearest(Queries(self.slots, points), k)
        return np.where(places < 0, -1, view.rows[places])


def kriged_outside(
    estimator: Estimator, kriging: Kriging, folds: Folds, slots: np.ndarray, width: int
) -> tuple[Tensor, Tensor]:
    """The latent mean and variance (q,) at the sorted `slots`, which `folds` refer to.

    A point has at most `width` neighbours.
    """
    searches: dict[View, FoldSearch] = {}
    parts = []
    # A search is quickest when it has all the rows of a fold at once.
    by_fold = slots[folds.number[slots].argsort(kind="stable")]
    for part in spans(len(slots), chunk_rows(2 * width)):
        some = by_fold[part]
        estimate = estimator(kriging.data.X[some], _FoldExclusions(folds, some, searches))
        given_trend = estimate.variance - estimate.trend_root.square().sum(1)
        parts.append((estimate.mean, given_trend, estimate.trend_root))
    order = by_fold.argsort()
    mean, variance_given_trend, trend_root = (
        torch.cat(each)[order] for each in zip(*parts, strict=True)
    )
    if kriging.prior.trend.size == 0:
        return mean, variance_given_trend

    missed = trend_root @ kriging.evidence.trend_factor.T
    trend = HeldOutTrend(kriging.prior, kriging.evidence, kriging.data, folds)
    shift, of_trend = gathered(trend.changes(slots, missed))
    return mean + shift, variance_given_trend + of_trend
