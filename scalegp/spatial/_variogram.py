"""The empirical variogram (Matheron's estimator), beside a model's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist

from scalegp._estimator import validation
from scalegp._estimator.regressor import GPRegressor
from scalegp._numerics.parameters import as_tensor
from scalegp.spatial._positions import Column, positions

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PAIRS = 2_000_000
_MODEL_PAIRS_A_BIN = 5000
_HALF_SECTOR = math.radians(22.5)


@dataclass(frozen=True, eq=False, kw_only=True)
class Variogram:
    """One entry for each bin of distance that holds a pair of rows.

    Attributes:
        distance: The mean distance of its pairs.
        semivariance: Half their mean squared difference, in squared units of y.
        n_pairs: How many there are.
        fitted: What the model expects of the same pairs, with its noise as the nugget; or None.
    """

    distance: np.ndarray
    semivariance: np.ndarray
    n_pairs: np.ndarray
    fitted: np.ndarray | None
    _unit: str = ""

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw it on `ax` or a new figure, and return the figure."""
        from scalegp._plots.maps import plot_variogram

        arrays = self.distance, self.semivariance, self.n_pairs, self.fitted
        return plot_variogram(*arrays, self._unit, ax)


def _pairs_within(points: np.ndarray, reach: float) -> np.ndarray:
    """Pairs (m, 2) within `reach`, from as many random rows as keeps their number bounded."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(points))
    share = max(np.mean(pdist(points[order[:2000]]) <= reach), 1e-6)
    kept = order[: int(math.sqrt(2 * _MOST_PAIRS / share))]
    return rng.permutation(kept[KDTree(points[kept]).query_pairs(reach, output_type="ndarray")])


@torch.no_grad()
def _expected(gp: GPRegressor, X: np.ndarray, pairs: np.ndarray) -> float:
    model = gp._posterior.model
    ends = model.scaling.encode(as_tensor(X[pairs[:_MODEL_PAIRS_A_BIN]]))
    blocks = model.covariance.matrix(ends, ends).mean(0)
    nugget = float(gp._predictor.observed(np.zeros(1), np.zeros(1), None).noise_variance)
    return float(blocks.trace() / 2 - blocks[0, 1]) * model.scaling.y_scale**2 + nugget


def variogram(
    X: Any,
    y: Any,
    model: GPRegressor | None = None,
    *,
    n_bins: int = 15,
    max_distance: float | None = None,
    direction: float | None = None,
    columns: Sequence[Column] | None = None,
    geographic: bool | None = None,
) -> Variogram:
    """How the difference between two rows grows with their distance.

    Args:
        model: A fitted model, whose trend is taken off y and whose variogram is added.
        max_distance: A third of the diagonal of the data by default.
        direction: Use only pairs within 22.5 degrees of this bearing, clockwise from north.
        columns: The coordinates, by name or position; the first two columns by default.
        geographic: Whether they are longitude and latitude, which makes distances km. By default,
            as in `model`.
    """
    inputs = None if model is None else model._inputs(X)
    if model is not None and model._predictor.likelihood == "poisson":
        raise ValueError("A Poisson model describes log rates, not y. Leave out the model.")
    if geographic is None:
        geographic = model is not None and model._posterior.model.scaling.geographic
    points, n_bins = positions(X, columns, geographic), validation.check_count("n_bins", n_bins)
    residual = validation.check_target(y, len(points)).astype(float)
    if model is not None and inputs is not None:
        residual = residual - model._trend_at(inputs)
    reach = float(np.linalg.norm(np.ptp(points, axis=0))) / 3
    if max_distance is not None:
        reach = validation.check_positive("max_distance", max_distance)
    pairs = _pairs_within(points, reach) if len(points) > 1 and reach else np.empty((0, 2), int)
    steps = points[pairs[:, 0]] - points[pairs[:, 1]]
    if direction is not None:
        if geographic or points.shape[1] != 2:
            raise ValueError("direction needs two planar coordinates. Project them first.")
        turn = np.arctan2(steps[:, 0], steps[:, 1]) - math.radians(direction)
        aligned = np.abs(np.sin(turn)) <= math.sin(_HALF_SECTOR)
        pairs, steps = pairs[aligned], steps[aligned]
    if not len(pairs):
        raise ValueError(f"No two rows lie within {reach:g}. Give a larger max_distance.")
    distance = np.linalg.norm(steps, axis=1)
    bins = np.unique((distance / reach * n_bins).astype(int).clip(max=n_bins - 1), False, True)[1]
    counts, fitted = np.bincount(bins), None
    if model is not None and inputs is not None:
        fitted = np.array([_expected(model, inputs, pairs[bins == i]) for i in range(len(counts))])
    return Variogram(
        distance=np.bincount(bins, distance) / counts,
        semivariance=np.bincount(bins, np.diff(residual[pairs])[:, 0] ** 2) / counts / 2,
        n_pairs=counts,
        fitted=fitted,
        _unit=" (km)" if geographic else "",
    )
