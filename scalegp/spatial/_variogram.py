"""The empirical variogram (Matheron, 1962), beside a model's.

Over the N pairs of rows (i, j) in a bin of distance, with r the target less any trend,

    empirical:   gamma = 1 / (2 N) sum (r_i - r_j)^2
    model:       gamma = 1 / N sum [(k(x_i, x_i) + k(x_j, x_j)) / 2 - k(x_i, x_j)] + nugget
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist

from scalegp._data import arrays
from scalegp._data.extent import named_north_first
from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._model.fitted import FittedModel
from scalegp._runtime import arguments
from scalegp.spatial._positions import Column, column_names, positions

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PAIRS = 2_000_000
_PILOT_ROWS = 2000
_MODEL_PAIRS_PER_BIN = 5000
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
        from scalegp._plots.variogram import plot_variogram

        return plot_variogram(
            self.distance, self.semivariance, self.n_pairs, self.fitted, self._unit, ax
        )


def _pairs_within(points: np.ndarray, reach: float) -> np.ndarray:
    """Pairs of rows (m, 2) within `reach`, from as many random rows as keeps m bounded.

    They are shuffled, so the first few of any bin are a fair sample of it.
    """
    if len(points) < 2 or reach == 0:
        return np.empty((0, 2), int)
    rng = np.random.default_rng(0)
    order = rng.permutation(len(points))
    pilot_distances = pdist(points[order[:_PILOT_ROWS]])
    share_within = max(np.mean(pilot_distances <= reach), 1e-6)
    # n rows have about share_within * n^2 / 2 such pairs.
    n_kept = int(math.sqrt(2 * _MOST_PAIRS / share_within))
    kept = order[:n_kept]
    pairs = KDTree(points[kept]).query_pairs(reach, output_type="ndarray")
    return rng.permutation(kept[pairs])


def _along(lags: np.ndarray, direction: float) -> np.ndarray:
    """Which lags (m, 2), east then north, point along a bearing in degrees, or against it."""
    bearings = np.arctan2(lags[:, 0], lags[:, 1])
    deviations = bearings - math.radians(direction)
    return np.abs(np.sin(deviations)) <= math.sin(_HALF_SECTOR)


def _bin_numbers(distances: np.ndarray, reach: float, n_bins: int) -> np.ndarray:
    """The bin (m,) of each distance, counting from 0 and skipping the empty bins."""
    bins = (distances / reach * n_bins).astype(int).clip(max=n_bins - 1)
    _, renumbered = np.unique(bins, return_inverse=True)
    return renumbered


def _model_semivariances(
    model: FittedModel, X: np.ndarray, pairs: np.ndarray, bins: np.ndarray
) -> np.ndarray:
    """What the model expects in each bin, from a sample of its pairs of rows of X (n, d)."""
    nugget = float(model.noise_law().noise_variance)
    semivariances = []
    for number in range(bins.max() + 1):
        sample = pairs[bins == number][:_MODEL_PAIRS_PER_BIN]
        covariance = model.prior_covariance(X[sample]).mean(0)  # between a pair's two ends
        semivariances.append(covariance.trace() / 2 - covariance[0, 1] + nugget)
    return np.array(semivariances)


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
            The coordinates are east, then north, unless their names say otherwise.
        columns: The coordinates, by name or position; the first two columns by default.
        geographic: Whether they are longitude and latitude, which makes distances km. By default,
            as in `model`.
    """
    fitted = None if model is None else fitted_model(model, "variogram")
    if fitted is not None:
        inputs = fitted.schema.inputs(X)
        if not fitted.likelihood._identity_link:
            raise ValueError(
                f"A {type(fitted.likelihood).__name__} model describes log rates, not y. "
                "Leave out the model."
            )
    if geographic is None:
        geographic = fitted is not None and fitted.schema.geographic
    points = positions(X, columns, geographic)
    n_bins = arguments.check_count("n_bins", n_bins)
    residuals = arrays.check_target(y, len(points)).astype(float)
    if fitted is not None:
        if fitted.warp is not None:
            fitted.warp.check(residuals)
            residuals = fitted.warp.forward(residuals)
        residuals = residuals - fitted.trend_at(inputs)

    if max_distance is None:
        diagonal = float(np.linalg.norm(np.ptp(points, axis=0)))
        reach = diagonal / 3
    else:
        reach = arguments.check_positive("max_distance", max_distance)
    pairs = _pairs_within(points, reach)
    lags = points[pairs[:, 0]] - points[pairs[:, 1]]
    if direction is not None:
        if geographic or points.shape[1] != 2:
            raise ValueError("direction needs two planar coordinates. Project them first.")
        names = column_names(X, columns)
        north_first = bool(names) and named_north_first(*names)
        aligned = _along(lags[:, ::-1] if north_first else lags, direction)
        pairs = pairs[aligned]
        lags = lags[aligned]
    if len(pairs) == 0:
        raise ValueError(f"No two rows lie within {reach:g}. Give a larger max_distance.")

    distances = np.linalg.norm(lags, axis=1)
    differences = residuals[pairs[:, 1]] - residuals[pairs[:, 0]]
    bins = _bin_numbers(distances, reach, n_bins)
    n_pairs = np.bincount(bins)
    return Variogram(
        distance=np.bincount(bins, weights=distances) / n_pairs,
        semivariance=np.bincount(bins, weights=differences**2) / n_pairs / 2,
        n_pairs=n_pairs,
        fitted=None if fitted is None else _model_semivariances(fitted, inputs, pairs, bins),
        _unit=" (km)" if geographic else "",
    )
