"""The regions of `block_means`, each as weighted points."""

import warnings
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from scalegp._runtime.memory import require_matrix
from scalegp.spatial._cells import Bounds, Lattice, checked_steps
from scalegp.spatial._covariates import Covariate, Places
from scalegp.spatial._inputs import MapInputs
from scalegp.spatial._labelled import open_raster
from scalegp.spatial._polygons import Polygon, are_polygons, cells_within, placed, read_polygons
from scalegp.spatial._rasters import is_path

# By default a polygon or a cell has at least so many points, and more among many training rows, or
# the spacing of its points would cause more error than the model does.
_POINTS_A_POLYGON = 1000
_POINTS_A_CELL = 100
_POINTS_A_ROW = 4
_MOST_POINTS = 2**21


class Region(NamedTuple):
    """Features (m, D), weights (m,) that add up to 1, and the area that they stand for."""

    X: np.ndarray
    weights: np.ndarray
    area: float


def _cells_of(raster: Any, inputs: MapInputs) -> tuple[pd.Index, list[Any]]:
    template = open_raster(raster, inputs.labels, "regions")
    x, y, width, height = template.layout()
    boxes = (
        Bounds(east - width / 2, north - height / 2, east + width / 2, north + height / 2)
        for north, east in product(y, x)
    )
    index = pd.MultiIndex.from_product([y, x], names=["y", "x"])
    return index, [Polygon.of_box(box, template.wkt) for box in boxes]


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


class Regions:
    """The arguments are those of `block_means`. `index` names the regions."""

    def __init__(
        self, gp: Any, regions: Any, resolution: Any, at: Any, crs: Any, n_rows: int
    ) -> None:
        self._schema = gp._record().schema
        self._resolution = resolution
        self._n_rows = n_rows
        is_raster = not are_polygons(regions) and (is_path(regions) or hasattr(regions, "coords"))
        self._fewest = _POINTS_A_CELL if is_raster else _POINTS_A_POLYGON
        if not is_raster:
            self.index, self._shapes = _listed(regions)
            # Points that have every input need no map.
            if not at and not any(isinstance(shape, Polygon) for shape in self._shapes):
                self._inputs = None
                return

        self._inputs = inputs = MapInputs.of(gp, at, crs)
        if any(np.ndim(value) and not hasattr(value, "coords") for value in inputs.values.values()):
            raise ValueError("For block means, each value in at= must be one value or a raster.")
        if is_raster:
            self.index, self._shapes = _cells_of(regions, inputs)
        self._of_data = self._lattice(inputs.extent, np.maximum(inputs.extent.sides, 1e-9) / 100)
        self._covariates: dict[int, Covariate] = inputs.covariates(self._of_data)
        if polygons := [shape for shape in self._shapes if isinstance(shape, Polygon)]:
            moved = iter(placed(polygons, self._of_data, "regions", "the data"))
            self._shapes = [next(moved) if isinstance(s, Polygon) else s for s in self._shapes]

    def _lattice(self, edges: Bounds, steps: np.ndarray) -> Lattice:
        assert self._inputs is not None
        labels, wkt = self._inputs.labels, self._inputs.wkt
        return Lattice.within(edges, steps, labels, wkt, self._schema.geographic)

    def _default_steps(self, polygon: Polygon) -> np.ndarray:
        """They divide its bounds evenly."""
        sides = polygon.bounds.sides
        rows_inside = self._n_rows * min(polygon.area() / self._of_data.bounds.sides.prod(), 1)
        n_inside = max(_POINTS_A_ROW * rows_inside, self._fewest)
        n_cells = min(n_inside * sides.prod() / polygon.area(), _MOST_POINTS)
        return sides / np.maximum(np.floor(sides * np.sqrt(n_cells / sides.prod()) + 1e-6), 1)

    def _points_within(self, polygon: Polygon) -> Places:
        edges = polygon.bounds
        steps = self._default_steps(polygon)
        if self._resolution is not None:
            given = checked_steps(self._resolution, Bounds(0, 0, np.inf, np.inf))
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
        assert self._inputs is not None
        labels = list(self._inputs.labels)
        if isinstance(points, pd.DataFrame) and set(labels) <= set(points):
            points = points[labels]
        elif self._inputs.columns[0] > self._inputs.columns[1]:
            points = np.asarray(points)[..., ::-1]
        points = np.asarray(points, float)
        if points.ndim != 2 or points.shape[1] != 2 or not np.isfinite(points).all():
            raise ValueError(f"A region's points must be finite, with the two columns {labels}.")
        return Places(points[:, 0], points[:, 1])

    def _of_rows(self, points: Any) -> Region:
        names = self._schema.names
        if names and isinstance(points, pd.DataFrame) and set(names) <= set(points):
            points = points[list(names)]
        elif names and np.ndim(points) == 2 and np.shape(points)[1] == len(names):
            points = pd.DataFrame(points).set_axis(names, axis=1)
        X = self._schema.inputs(points)
        return Region(X, np.full(len(X), 1 / len(X)), np.nan)

    def __iter__(self) -> Iterator[Region | None]:
        """None stands for a region in which no point has every covariate."""
        if self._inputs is None:
            yield from map(self._of_rows, self._shapes)
            return
        incomplete = []
        for name, shape in zip(self.index, self._shapes, strict=True):
            is_polygon = isinstance(shape, Polygon)
            places = self._points_within(shape) if is_polygon else self._given_points(shape)
            is_complete, X = self._inputs.features(self._covariates, places, self._inputs.wkt)
            on_globe = is_polygon and self._schema.geographic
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
