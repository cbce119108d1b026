"""The empirical variogram (Matheron, 1962), beside a model's.

Over the N pairs of rows (i, j) in a bin of distance, with r the target less any trend,

    empirical:   gamma = 1 / (2 N) sum (r_i - r_j)^2
    model:       gamma = 1 / N sum [(k(x_i, x_i) + k(x_j, x_j)) / 2 - k(x_i, x_j)] + nugget

A cross-variogram has the product of two outputs' differences in place of the square.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist

from scalegp._estimator.regressor import GPRegressor, fitted_outputs
from scalegp._model.parts import Outputs
from scalegp._outputs.table import OutputTable, are_several, transformed_outputs
from scalegp._runtime import arguments
from scalegp._table import arrays
from scalegp._table.scaling import named_north_first
from scalegp.likelihoods._quadrature import normal_rule
from scalegp.spatial._cells import Column, positions

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PAIRS = 2_000_000
_PILOT_ROWS = 2000
_MODEL_PAIRS_PER_BIN = 5000
_MOST_OUTPUTS = 16
_NODES = 32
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
        from scalegp._plots import plot_variogram

        return plot_variogram(
            self.distance, self.semivariance, self.n_pairs, self.fitted, self._unit, ax
        )


class CrossVariograms(Mapping[tuple[Column, Column], Variogram]):
    """A `Variogram` for each pair of outputs, by their names or positions, in either order.

    Each is from the rows that have both. A pair that has too few such rows is left out.
    """

    def __init__(self, names: Sequence[Column], pairs: dict[tuple[int, int], Variogram]) -> None:
        self._names = list(names)
        self._pairs = pairs

    def __getitem__(self, pair: tuple[Column, Column]) -> Variogram:
        places = {name: place for place, name in enumerate(self._names)}
        first, second = sorted(places[name] for name in pair)
        return self._pairs[first, second]

    def __iter__(self) -> Iterator[tuple[Column, Column]]:
        return ((self._names[first], self._names[second]) for first, second in self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def plot(self) -> "Figure":
        """Draw them as a triangle of panels, with each output's own on the diagonal."""
        from scalegp._plots import triangle

        figure, axes = triangle(self._names, list(self._pairs))
        for found, ax in zip(self._pairs.values(), axes, strict=True):
            title = ax.get_title()
            found.plot(ax)
            ax.set_title(title)
        return figure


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


def _model_of(gp: GPRegressor | None) -> Outputs | None:
    if gp is None:
        return None
    model = fitted_outputs(gp, "variogram")
    likelihood = model.models[0].likelihood
    if not likelihood._identity_link:
        raise ValueError(
            f"A {type(likelihood).__name__} model describes log rates, not y. Leave out the model."
        )
    return model


def _residuals(table: OutputTable, model: Outputs | None, inputs: np.ndarray) -> np.ndarray:
    """(n, t), after any transform that was asked for, and about any trend of the model's."""
    if model is None:
        return table.Y
    warps = [None if one.unasked else one.warp for one in model.models]
    names = model.names or table.names
    is_reordered = set(names) == set(table.names) and names != table.names
    if len(warps) != len(table.names) or is_reordered:
        raise ValueError("y must have the model's outputs, in the same order.")
    trends = zip(model.models, model.trend_at(inputs).reshape(table.Y.shape).T, strict=True)
    shown = [one.tangent.inverse(trend) for one, trend in trends]
    return transformed_outputs(table.Y, warps) - np.column_stack(shown)


@dataclass(frozen=True)
class _Design:
    """Which pairs of the points (n, k) count, and in which bins. East comes before north."""

    points: np.ndarray
    reach: float
    n_bins: int
    direction: float | None
    unit: str

    def of(
        self, first: np.ndarray, second: np.ndarray, expected: Callable[[np.ndarray], float] | None
    ) -> Variogram | None:
        """Of two residuals (n,). `expected` gives the model's for some pairs of rows (m, 2)."""
        rows = np.flatnonzero(~np.isnan(first + second))
        pairs = rows[_pairs_within(self.points[rows], self.reach)]
        lags = self.points[pairs[:, 0]] - self.points[pairs[:, 1]]
        if self.direction is not None:
            aligned = _along(lags, self.direction)
            pairs, lags = pairs[aligned], lags[aligned]
        if len(pairs) == 0:
            return None

        distances = np.linalg.norm(lags, axis=1)
        products = (np.diff(first[pairs]) * np.diff(second[pairs]))[:, 0]
        bins = (distances / self.reach * self.n_bins).astype(int).clip(max=self.n_bins - 1)
        _, bins = np.unique(bins, return_inverse=True)  # which skips the empty ones
        n_pairs = np.bincount(bins)
        samples = (pairs[bins == number][:_MODEL_PAIRS_PER_BIN] for number in range(len(n_pairs)))
        return Variogram(
            distance=np.bincount(bins, weights=distances) / n_pairs,
            semivariance=np.bincount(bins, weights=products) / n_pairs / 2,
            n_pairs=n_pairs,
            fitted=None if expected is None else np.array(list(map(expected, samples))),
            _unit=self.unit,
        )


def _expected(
    model: Outputs, inputs: np.ndarray, Y: np.ndarray, outputs: tuple[int, int], pairs: np.ndarray
) -> float:
    """Beyond an unasked transform, each pair's normal difference lies about its own midpoint."""
    semivariances = model.semivariances(inputs[pairs])
    expected = semivariances[outputs]
    z, weights = normal_rule(_NODES)
    for output in outputs:
        if warp := model.models[output].unasked:
            middle = warp.forward(Y[pairs, output]).mean(1, keepdims=True)
            half = z * np.sqrt(semivariances[output, output].clip(1e-300) / 2)
            squares = (warp.inverse(middle + half) - warp.inverse(middle - half)) ** 2
            expected *= np.sqrt(squares.mean(0) @ weights / (4 * half**2 @ weights))
    return float(expected)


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
) -> Any:
    """How the difference between two rows grows with their distance, as a `Variogram`.

    A y of several columns, with NaN where one was not measured, gives `CrossVariograms`.

    Args:
        model: A fitted model, whose trend is taken off y and whose variogram is added.
        max_distance: A third of the diagonal of the data by default.
        direction: Use only pairs within 22.5 degrees of this bearing, clockwise from north.
            The coordinates are east, then north, unless their names say otherwise.
        columns: The coordinates, by name or position; the first two columns by default.
        geographic: Whether they are longitude and latitude, which makes distances km. By default,
            as in `model`.
    """
    fitted = _model_of(model)
    if geographic is None:
        geographic = fitted is not None and fitted.schema.geographic
    points, names = positions(X, columns, geographic)
    if direction is not None:
        if geographic or points.shape[1] != 2:
            raise ValueError("direction needs two planar coordinates. Project them first.")
        points = points[:, ::-1] if names and named_north_first(*names) else points
    if max_distance is None:
        diagonal = float(np.linalg.norm(np.ptp(points, axis=0)))
        reach = diagonal / 3
    else:
        reach = arguments.check_positive("max_distance", max_distance)
    n_bins = arguments.check_count("n_bins", n_bins)
    design = _Design(points, reach, n_bins, direction, " (km)" if geographic else "")

    targets = y if are_several(y) else arrays.check_target(y, len(points))[:, None]
    table = OutputTable.of(points, targets, {})
    if len(table.names) > _MOST_OUTPUTS:
        raise ValueError(f"y has {len(table.names)} columns. Pass at most {_MOST_OUTPUTS}.")
    inputs = points if fitted is None else fitted.filled(fitted.schema.inputs(X))
    residuals = _residuals(table, fitted, inputs).T
    found = {}
    for first, second in combinations_with_replacement(range(len(residuals)), 2):
        expected = partial(_expected, fitted, inputs, table.Y, (first, second)) if fitted else None
        if one := design.of(residuals[first], residuals[second], expected):
            found[first, second] = one
    if not found:
        raise ValueError(f"No two rows lie within {reach:g}. Give a larger max_distance.")
    return CrossVariograms(table.names, found) if len(residuals) > 1 else found[0, 0]
