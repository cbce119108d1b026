"""A large posterior that takes in a few rows without building its search tree again.

The new rows stand in small trees, of which two merge whenever they near the same size (Bentley and
Saxe, 1980). A point among the rows is predicted from the nearest in all the trees. Any other
question builds the one tree of all the rows, whose answer at such a point is the same.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._table.rows import Batch
from scalegp.backends._base import log_density
from scalegp.backends._vecchia import kriging
from scalegp.backends._vecchia.kriging import Estimate, Kriging
from scalegp.backends._vecchia.likelihood import Evidence
from scalegp.backends._vecchia.neighbours import Neighbourhood, View
from scalegp.backends._vecchia.posterior import VecchiaPosterior

# With fewer rows, conditioning afresh takes a few hundredths of a second.
_FEWEST_ROWS = 2000
# Once the rows have grown by this share, the trend is estimated again too.
_MOST_GROWTH = 0.1
_SMALLEST_RUN = 128


class _Run(NamedTuple):
    """Rows that came one after another, and a view of them in which the first has this `rank`."""

    data: Batch
    view: View
    rank: int


class _Near(NamedTuple):
    """For q points: some rows, the places (q, k) of the neighbours there, and squared distances."""

    data: Batch
    neighbours: np.ndarray
    squared_distances: np.ndarray


class GrowingPosterior(VecchiaPosterior):
    """`base` with the rows of `runs` added, and its trend held."""

    def __init__(self, base: VecchiaPosterior, runs: list[_Run], evidence: Evidence) -> None:
        inherited = {name: vars(base)[name] for name in vars(base).keys() - {"rows", "kriging"}}
        vars(self).update(inherited)
        self._base = base
        self._runs = runs
        self._evidence = evidence
        self.count = base.count + sum(len(run.data.y) for run in runs)
        self.log_evidence = evidence.log_evidence

    @property
    def training_rows(self) -> Batch:
        return self._base.training_rows.join(*(run.data for run in self._runs))

    def some_rows(self, count: int) -> Batch:
        return self._base.some_rows(count)

    @cached_property
    def rows(self) -> Neighbourhood:  # type: ignore[override]
        seed = self._base.rows.seed
        return Neighbourhood(self.prior.covariance, self.training_rows, seed, by_term=False)

    @cached_property
    def kriging(self) -> Kriging:  # type: ignore[override]
        return Kriging(self.prior, self.rows.data, self._evidence)

    def coefficient_covariance(self) -> Tensor:
        return self._base.coefficient_covariance()

    def _near(self, X: Tensor, k: int, before: np.ndarray | int) -> _Near:
        """The k nearest rows to each of X (q, d), among those that came `before` this place."""
        main = self._base.rows
        points = main.locate(X)
        slots = main.closest(points, k)
        found = [(main.data, slots, main.points[slots])]
        for run in self._runs:
            slots = run.view.tree.nearest(points, min(k, len(run.data.y)), before - run.rank)
            rows = np.where(slots < 0, -1, run.view.rows[slots])
            found.append((run.data, rows, run.view.points[slots]))

        batches: list[Batch] = []
        places, distances = [], []
        for data, rows, positions in found:
            distinct, place = np.unique(rows, return_inverse=True)
            places.append(place.reshape(rows.shape) + sum(len(batch.y) for batch in batches))
            batches.append(data.take(distinct))
            squares = np.square(positions - points[:, None]).sum(2)
            distances.append(np.where(rows < 0, np.inf, squares))
        squares = np.hstack(distances)
        nearest = squares.argsort(axis=1, kind="stable")[:, :k]
        return _Near(
            batches[0].join(*batches[1:]),
            np.take_along_axis(np.hstack(places), nearest, 1),
            np.take_along_axis(squares, nearest, 1),
        )

    def _kriged(self, X: Tensor, near: _Near) -> Estimate:
        return Kriging(self.prior, near.data, self._evidence).at(X, near.neighbours)

    def _moments(self, X: Tensor, own: Estimate | None = None) -> tuple[Tensor, Tensor]:
        is_built = "rows" in vars(self)
        if is_built or len(X) * self.width > self.count:
            return super()._moments(X, own)
        near = self._near(X, self._n_neighbours, self.count)
        ratios = np.sqrt(near.squared_distances[:, 0] / (near.squared_distances[:, -1] + 1e-300))
        has_more_for_gaps = self.width > self._n_neighbours or self.multiscale
        if has_more_for_gaps and ratios.max() > self.gap_ratio:
            return super()._moments(X)
        if self.blend and ratios.max() > kriging.DEEP_RATIO:
            return super()._moments(X)
        return self._kriged(X, near)[:2]


def _runs_with(runs: list[_Run], new: Batch, rank: int, main: Neighbourhood) -> list[_Run]:
    runs = list(runs)
    while runs and len(runs[-1].data.y) < max(2 * len(new.y), _SMALLEST_RUN):
        last = runs.pop()
        new, rank = last.data.join(new), last.rank
    order = np.arange(len(new.y))
    view = View(main.metric, main.metric(new.X).cpu().numpy(), order, order)
    return [*runs, _Run(new, view, rank)]


@torch.no_grad()
def grown(posterior: VecchiaPosterior, new: Batch) -> GrowingPosterior | None:
    """With the `new` rows, or None if it is better to condition afresh.

    That is so for a sum of kernels, and for a repeated input, which may have to be pooled.
    """
    if isinstance(posterior, GrowingPosterior):
        base, runs, evidence = posterior._base, posterior._runs, posterior._evidence
    else:
        base, runs, evidence = posterior, [], posterior.kriging.evidence
    has_grown_much = posterior.count + len(new.y) > (1 + _MOST_GROWTH) * base.count
    is_small = base.count < max(_FEWEST_ROWS, 2 * max(base.counts))
    if is_small or has_grown_much or base.rows.is_shared:
        return None

    runs = _runs_with(runs, new, posterior.count, base.rows)
    larger = GrowingPosterior(base, runs, evidence)
    # Each new row is last in the order, and adds its conditional to the evidence.
    ranks = posterior.count + np.arange(len(new.y))
    near = larger._near(new.X, base.counts.likelihood, ranks)
    if near.squared_distances.min() < 1e-18:
        return None
    estimate = larger._kriged(new.X, near)
    variance = estimate.variance.clamp_min(0) + base.prior.noise_of(new) + base.jitter + 1e-30
    misfit = float(((new.y - estimate.mean).square() / variance).sum())
    gain = log_density(misfit, float(variance.log().sum()), len(new.y))
    return GrowingPosterior(
        base, runs, replace(evidence, log_evidence=evidence.log_evidence + gain)
    )
