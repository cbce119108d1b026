"""Block kriging: the mean of y over a region, from points with the weights w.

    mean = w' E[y],      variance = w' C w

C is the covariance of what y is expected to be at each point, given the latent function there. The
nugget averages out over a region, and so is no part of it (Chilès and Delfiner, 2012, 3.5).
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from scalegp._estimator.regressor import GPRegressor, fitted_outputs
from scalegp._model.parts import Outputs
from scalegp._runtime.memory import require_matrix, spans
from scalegp._runtime.progress import Progress
from scalegp._table.schema import Encoded, Schema
from scalegp.likelihoods._predictive import Predictive
from scalegp.spatial._cells import Bounds, Column, Lattice, checked_steps
from scalegp.spatial._inputs import MapInputs, Places
from scalegp.spatial._polygons import Polygon, are_polygons, cells_within, placed, read_polygons
from scalegp.spatial._rasters import is_path, open_template

# By default a polygon or a cell has at least these points, and 4 for each training row in it, or
# the spacing of its points would cause more error than the model does.
_POINTS_A_POLYGON = 1000
_POINTS_A_CELL = 100
_POINTS_PER_ROW = 4
_MOST_POINTS = 2**21
# C is formed whole up to 4,000 points. A model that keeps over 20,000 rows takes fewer, as
# scattered points then have many different neighbours.
_POINTS_AT_ONCE = 4000
_MANY_ROWS = 20_000
_POINTS_AMONG_MANY_ROWS = 1100
# Beyond, C is summed within a sample of tiles; and between tiles, over a sample of points.
_SAMPLED_TILES = 6
_FAR_POINTS = 2000
_FAR_POINTS_AMONG_MANY_ROWS = 250
_TWINS_AT_ONCE = 64


class Region(NamedTuple):
    """Features (m, D), weights (m,) that add up to 1, and the area that they stand for."""

    X: np.ndarray
    weights: np.ndarray
    area: float


def _cells_of(raster: Any, inputs: MapInputs) -> tuple[pd.Index, list[Any]]:
    cells = open_template(raster, inputs.labels, "regions").lattice(inputs.labels, inputs.wkt)
    x, y, width, height = cells.x.stored, cells.y.stored, cells.x.step, cells.y.step
    boxes = (
        Bounds(east - width / 2, north - height / 2, east + width / 2, north + height / 2)
        for north, east in product(y, x)
    )
    index = pd.MultiIndex.from_product([y, x], names=["y", "x"])
    return index, [Polygon.of_box(box, cells.wkt) for box in boxes]


def _listed(regions: Any) -> tuple[pd.Index, list[Any]]:
    """Their names, and each as a `Polygon` or as the user's points."""
    is_one = are_polygons(regions) or isinstance(regions, pd.DataFrame)
    if is_one or (isinstance(regions, np.ndarray) and regions.ndim == 2):
        regions = [regions]
    if not isinstance(regions, Mapping | list | tuple | np.ndarray) or not len(regions):
        raise ValueError(
            "regions must hold at least one polygon or array of points, or be a raster."
        )
    pairs: list[tuple[Any, Any]] = []
    for one in regions.values() if isinstance(regions, Mapping) else regions:
        pairs += read_polygons(one, "regions") if are_polygons(one) else [(None, one)]
    names, shapes = map(list, zip(*pairs, strict=True))
    if isinstance(regions, Mapping):
        if len(regions) < len(pairs):
            raise ValueError("Each value in regions must be one polygon or one array of points.")
        names = list(regions)
    index = pd.RangeIndex(len(names)) if None in names else pd.Index(names)
    return index.rename("region"), shapes


def _of_rows(schema: Schema, points: Any) -> Region:
    """For points that have every input."""
    names = schema.names
    if names and isinstance(points, pd.DataFrame) and set(names) <= set(points):
        points = points[list(names)]
    elif names and np.ndim(points) == 2 and np.shape(points)[1] == len(names):
        points = pd.DataFrame(points).set_axis(names, axis=1)
    X = schema.inputs(points)
    return Region(X, np.full(len(X), 1 / len(X)), np.nan)


@dataclass(frozen=True)
class _OnMap:
    """Gives points to regions on a map, for a model of `n_rows`. `fewest` is for a polygon."""

    inputs: MapInputs
    resolution: Any
    n_rows: int
    fewest: int

    def _lattice(self, edges: Bounds, steps: np.ndarray) -> Lattice:
        inputs = self.inputs
        return Lattice.within(edges, steps, inputs.labels, inputs.wkt, inputs.schema.geographic)

    @cached_property
    def _of_data(self) -> Lattice:
        return self._lattice(self.inputs.extent, np.maximum(self.inputs.extent.sides, 1e-9) / 100)

    def _default_steps(self, polygon: Polygon) -> np.ndarray:
        """They divide its bounds evenly."""
        sides = polygon.bounds.sides
        rows_inside = self.n_rows * min(polygon.area() / self._of_data.bounds.sides.prod(), 1)
        n_inside = max(_POINTS_PER_ROW * rows_inside, self.fewest)
        n_cells = min(n_inside * sides.prod() / polygon.area(), _MOST_POINTS)
        return sides / np.maximum(np.floor(sides * np.sqrt(n_cells / sides.prod()) + 1e-6), 1)

    def _points_within(self, polygon: Polygon) -> Places:
        edges = polygon.bounds
        steps = self._default_steps(polygon)
        if self.resolution is not None:
            given = checked_steps(self.resolution, Bounds(0, 0, np.inf, np.inf))
            steps = np.minimum(given, edges.sides)
        height, width = np.ceil(edges.sides / steps)[::-1].astype(int).tolist()
        remedy = "The resolution is the spacing of its points, so give a larger one."
        require_matrix(height, width, copies=20, what="A region", remedy=remedy)
        lattice = self._lattice(edges, steps)
        is_inside = cells_within([polygon], lattice)
        if not is_inside.any():
            is_inside = cells_within([polygon], lattice, touched=True)
        rows, columns = np.nonzero(is_inside)
        return Places(lattice.x.centres[columns], lattice.y.centres[rows])

    def _given_points(self, points: Any) -> Places:
        labels = list(self.inputs.labels)
        if isinstance(points, pd.DataFrame) and set(labels) <= set(points):
            points = points[labels]
        elif self.inputs.columns[0] > self.inputs.columns[1]:
            points = np.asarray(points)[..., ::-1]
        points = np.asarray(points, float)
        if points.ndim != 2 or points.shape[1] != 2 or not np.isfinite(points).all():
            raise ValueError(f"A region's points must be finite, with the two columns {labels}.")
        return Places(points[:, 0], points[:, 1])

    def regions(self, index: pd.Index, shapes: list[Any]) -> Iterator[Region | None]:
        """None stands for a region in which no point has every covariate."""
        inputs, values = self.inputs, self.inputs.values.values()
        if inputs.series or any(np.ndim(one) and not hasattr(one, "coords") for one in values):
            raise ValueError("For block means, each value in at= must be one value or a raster.")
        (covariates,) = inputs.covariates(self._of_data)
        if polygons := [shape for shape in shapes if isinstance(shape, Polygon)]:
            moved = iter(placed(polygons, self._of_data, "regions", clip=False))
            shapes = [next(moved) if isinstance(one, Polygon) else one for one in shapes]
        incomplete = []
        for name, shape in zip(index, shapes, strict=True):
            is_polygon = isinstance(shape, Polygon)
            places = self._points_within(shape) if is_polygon else self._given_points(shape)
            is_complete, X = inputs.features(covariates, places, inputs.wkt)
            on_globe = is_polygon and inputs.schema.geographic
            weights = np.cos(np.radians(places.north)) if on_globe else np.ones(len(is_complete))
            share = weights[is_complete].sum() / weights.sum()
            if not is_complete.all():
                incomplete.append(name)
            area = share * shape.area(on_globe) if is_polygon else np.nan
            weights = weights[is_complete]
            yield X and Region(X.X, weights / weights.sum(), area)
        if incomplete:
            warnings.warn(
                f"A covariate is missing in parts of {len(incomplete)} region(s), such as "
                f"{incomplete[0]!r}. Their mean, std and area are those of the other parts.",
                stacklevel=3,
            )


def _without_nugget(distribution: Predictive, latent: np.ndarray) -> np.ndarray:
    """C (m, m). Its diagonal is the covariance of two observations at one point."""
    variances = []
    for part in spans(len(latent), _TWINS_AT_ONCE):
        twice = np.tile(np.arange(part.start, part.stop), 2)
        of_twins = distribution.take(twice).covariance(latent[np.ix_(twice, twice)])
        variances.append(of_twins.diagonal(len(twice) // 2))
    covariance = distribution.covariance(latent)
    np.fill_diagonal(covariance, np.concatenate(variances))
    return covariance


def _covariances(model: Outputs, X: np.ndarray) -> np.ndarray:
    """C for each output, (t, m, m)."""
    new_levels = model.schema.new_levels(Encoded(model.schema, X), X)
    joints = model.joints(X, [{}] * len(model.models), new_levels, "A region", "Use fewer points.")
    return np.stack([_without_nugget(*joint) for joint in joints])


def _variances(model: Outputs, region: Region, n_rows: int) -> np.ndarray:
    """(t,). For a region of very many points they are estimates, without bias."""
    X, weights, _ = region
    has_many_rows = n_rows > _MANY_ROWS
    at_once = _POINTS_AMONG_MANY_ROWS if has_many_rows else _POINTS_AT_ONCE

    def within(points: np.ndarray) -> np.ndarray:
        return _covariances(model, X[points]) @ weights[points] @ weights[points]

    if len(X) <= at_once:
        return within(np.arange(len(X)))
    # A tree lists near points together.
    order = KDTree(np.nan_to_num(X)).indices
    tiles = np.array_split(order, -(-len(X) // _POINTS_AMONG_MANY_ROWS))
    chosen = np.unique(np.linspace(0, len(tiles), 2 * _SAMPLED_TILES + 1)[1::2].astype(int))
    near = len(tiles) * np.mean([within(tiles[tile]) for tile in chosen], axis=0)

    n_far = min(_FAR_POINTS_AMONG_MANY_ROWS if has_many_rows else _FAR_POINTS, len(X))
    places = np.random.default_rng(0).choice(len(X), n_far, replace=False)
    tile_of = np.repeat(np.arange(len(tiles)), [len(tile) for tile in tiles])[places]
    points = order[places]
    pairs = np.outer(weights[points], weights[points]) * (tile_of[:, None] != tile_of)
    share_of_pairs = n_far * (n_far - 1) / (len(X) * (len(X) - 1))
    far = (_covariances(model, X[points]) * pairs).sum((1, 2)) / share_of_pairs
    return near + far.clip(0)


def block_means(
    gp: GPRegressor,
    regions: Any,
    resolution: ArrayLike | None = None,
    *,
    at: Mapping[Column, Any] | None = None,
    crs: Any = None,
) -> pd.DataFrame:
    """The `mean` of y over each region, the `std` of that mean, and the region's `area`.

    They are in y's units, also under a transform. The area is in squared units of the coordinates,
    or in square km for a geographic model, and is NaN for points. With several outputs, each region
    has a row for each output.

    Args:
        regions: Polygons, as a GeoJSON file or anything with `__geo_interface__`; an array of
            points; a list or a mapping of those; or a raster, each of whose cells is a region.
        resolution: The spacing of the points that stand for a polygon. By default it has about a
            thousand, or four for each training row if those are more.
        at: For each input but the two coordinates, one value or a raster. Without it, points have
            all the model's columns.
        crs: The system of the model's coordinates, if the regions or rasters have another.
    """
    model = fitted_outputs(gp, "block_means")
    outputs, n_rows = model.names, model.count
    n_kept = n_rows if gp.backend_._keeps_rows else 0
    n_outputs = len(outputs) or 1
    found: Iterator[Region | None]
    if not are_polygons(regions) and (is_path(regions) or hasattr(regions, "coords")):
        inputs = MapInputs.of(gp, at, crs)
        index, shapes = _cells_of(regions, inputs)
        found = _OnMap(inputs, resolution, n_rows, _POINTS_A_CELL).regions(index, shapes)
    else:
        index, shapes = _listed(regions)
        if at or any(isinstance(shape, Polygon) for shape in shapes):
            on_map = _OnMap(MapInputs.of(gp, at, crs), resolution, n_rows, _POINTS_A_POLYGON)
            found = on_map.regions(index, shapes)
        else:
            found = (_of_rows(model.schema, points) for points in shapes)

    table = np.full((len(index), n_outputs, 3), np.nan)
    with Progress(gp.verbose).stage("Averaging", len(table), "region") as tick:
        for results, region in zip(table, found, strict=True):
            if region is not None:
                predictives = model.predictives(region.X, [{}] * n_outputs)
                results[:, 0] = [one.mean @ region.weights for one in predictives]
                results[:, 1] = np.sqrt(_variances(model, region, n_kept).clip(0))
                results[:, 2] = region.area
            tick(1)
    frame = pd.DataFrame(table.reshape(-1, 3), index.repeat(n_outputs), ["mean", "std", "area"])
    if outputs:
        frame = frame.assign(output=outputs * len(table)).set_index("output", append=True)
    return frame
