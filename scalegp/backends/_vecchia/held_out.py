"""Vecchia's predictions at training rows, each from the neighbours that it does not bar."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from scalegp._evaluation.fold_search import FoldSearch, Queries
from scalegp._evaluation.folds import Folds
from scalegp._runtime.memory import chunk_rows, spans
from scalegp.backends._elimination import gathered
from scalegp.backends._vecchia.held_out_trend import HeldOutTrend
from scalegp.backends._vecchia.kriging import Estimate, Kriging
from scalegp.backends._vecchia.views import OwnBars, View

# Predicts at points (q, d) as the model does, but without the rows that each of them bars.
Estimator = Callable[[Tensor, OwnBars], Estimate]


@dataclass(frozen=True, eq=False)
class _FoldBars:
    """The `OwnBars` of the training rows `slots`. `searches` keeps the trees of each view."""

    folds: Folds
    slots: np.ndarray
    searches: dict[View, FoldSearch]

    def take(self, index: np.ndarray) -> "_FoldBars":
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
    means = []
    variances = []
    trend_roots = []
    # A search is quickest when it has all the rows of a fold at once.
    by_fold = slots[folds.number[slots].argsort(kind="stable")]
    for part in spans(len(slots), chunk_rows(2 * width)):
        some = by_fold[part]
        estimate = estimator(kriging.data.X[some], _FoldBars(folds, some, searches))
        means.append(estimate.mean)
        variances.append(estimate.variance - estimate.trend_root.square().sum(1))
        trend_roots.append(estimate.trend_root)
    order = by_fold.argsort()
    mean = torch.cat(means)[order]
    variance_given_trend = torch.cat(variances)[order]
    if kriging.prior.trend.size == 0:
        return mean, variance_given_trend

    missed = torch.cat(trend_roots)[order] @ kriging.evidence.trend_factor.T
    trend = HeldOutTrend(kriging.prior, kriging.evidence, kriging.data, folds)
    shift, of_trend = gathered(trend.changes(slots, missed))
    return mean + shift, variance_given_trend + of_trend
