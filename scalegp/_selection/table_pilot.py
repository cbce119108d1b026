"""What a rough GP on a few hundred rows says about a table's columns.

It depends on the rows alone, so a model's own kernel, held, gives that model again.
"""

from dataclasses import replace

import numpy as np
import torch

from scalegp._data.encoding import Feature
from scalegp._data.gaps import Gaps
from scalegp._data.rows import ArrayRows
from scalegp._data.scaling import Scaling
from scalegp._data.trend import Trend
from scalegp._numerics.parameters import as_tensor
from scalegp._selection import thresholds
from scalegp._selection.starts import fit_pilot
from scalegp._selection.thresholds import PILOT_ROWS
from scalegp.backends._exact.posterior import DensePosterior
from scalegp.backends._problem import Problem
from scalegp.kernels import Matern
from scalegp.likelihoods import Gaussian
from scalegp.likelihoods._base import ObservationModel


class Pilot:
    """Of complete rows X (n, k) and y (n,). `score` compares pilots of the same y."""

    def __init__(self, X: np.ndarray, y: np.ndarray) -> None:
        raw = ArrayRows(X[:PILOT_ROWS], y[:PILOT_ROWS])
        scaling = Scaling.of(raw, None, geographic=False, names=None)
        rows = raw.mapped(scaling)
        self._problem = Problem(
            rows=rows,
            scaling=scaling,
            trend=Trend.of("constant", rows, ()),
            observations=ObservationModel(Gaussian(), scaling.target),
            is_table=True,
        )
        self._prior = self._problem.bind(Matern(1.5))
        self.score = fit_pilot(self._prior, self._problem)

    @torch.no_grad()
    def mean(self, X: np.ndarray) -> np.ndarray:
        """At points (..., k), in the units of y."""
        scaling = self._problem.scaling
        posterior = DensePosterior.condition(self._prior.frozen(), self._problem.data)
        points = scaling.encode(as_tensor(X.reshape(-1, X.shape[-1])))
        return scaling.target.inverse(posterior.mean(points).numpy()).reshape(X.shape[:-1])


def with_gap_noise(
    gaps: Gaps, features: tuple[Feature, ...], used: list[int], X: np.ndarray, y: np.ndarray
) -> Gaps:
    """With how much y varies over the values that each column's gaps might hide.

    X (n, D) and y (n,) are a sample, and the pilot reads the features that are `used`.
    """
    is_gap = np.isnan(X)
    if len(y) < thresholds.PILOT_FROM or not is_gap.any():
        return gaps
    n_gaps = is_gap.sum(1)
    n_rows = max(np.count_nonzero(n_gaps == 0), thresholds.FEWEST_COMPLETE_ROWS)
    fullest = n_gaps.argsort(kind="stable")[:n_rows]
    filled = gaps.filled(X)
    pilot = Pilot(filled[fullest][:, used], y[fullest])

    owners = np.array([feature.column for feature in features])
    noise = np.zeros(len(features))
    spread = np.ones(len(features))
    for column in np.unique(owners[is_gap.any(0)]):
        rows = np.flatnonzero(is_gap[:, column])[: thresholds.GAP_ROWS]
        lacking_it = np.where(owners == column, X[rows], filled[rows])
        points = np.concatenate([filled[rows][None], gaps.stand_ins(lacking_it)])
        means = pilot.mean(points[..., used])
        noise[column] = gaps.variance(lacking_it, means[1:], means[0]).mean()
        # A gap that means "has none" hides no value, and its rows then scatter less than that.
        scatter = np.var(y[rows] - means[0])
        if gaps.flagged[column] and len(rows) >= thresholds.FEWEST_GAPS and scatter < noise[column]:
            spread[owners == column] = np.sqrt(scatter / noise[column])
            noise[column] = scatter
    return replace(gaps, spread=spread, noise=noise)
