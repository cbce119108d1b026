"""A grid of cells over two of a model's inputs: its rows going in, and its Dataset coming out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from scalegp._data.extent import named_north_first
from scalegp._data.schema import Encoded, Schema
from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._runtime.extras import needing
from scalegp._runtime.memory import require_matrix
from scalegp.spatial._cells import (
    Axis,
    cell_centres,
    cell_count,
    checked_bounds,
    checked_steps,
    latitude_centres,
)
from scalegp.spatial._covariates import cell_values
from scalegp.spatial._crs import GRID_MAPPING, checked_wkt, in_degrees
from scalegp.spatial._positions import Column, column_index

if TYPE_CHECKING:
    from xarray import Dataset

_ON_GLOBE = {
    "x": {"standard_name": "longitude", "units": "degrees_east"},
    "y": {"standard_name": "latitude", "units": "degrees_north"},
}


@dataclass(frozen=True)
class Layer:
    """One variable of a Dataset. Its title is `description`, followed by the target's name."""

    name: str
    description: str
    values: np.ndarray
    dimensions: tuple[str, ...] = ("y", "x")


def _map_columns(schema: Schema, held: Collection[int]) -> list[int]:
    """The two inputs that are not `held`: the one that runs east, then the one that runs north."""
    columns = [column for column in range(schema.n_columns) if column not in held]
    labels = [schema.names[column] if schema.names else str(column) for column in columns]
    holds_the_position = schema.geographic and columns != [0, 1]
    if len(columns) != 2 or holds_the_position:
        raise ValueError(
            f"A map runs over two inputs, but this one would run over {labels}. Give a value "
            "to every input but the two coordinates, with at={column: value} or, on the "
            "command line, --at COLUMN=VALUE. Or fit again without the others (--inputs)."
        )
    if labelled := set(columns) & set(schema.of_kind("category")):
        name = schema.label(labelled.pop())
        raise ValueError(f"A map cannot run over the category {name!r}. Give it a level in at=.")
    return columns[::-1] if named_north_first(*labels) else columns


class Grid:
    """Cell centres over two of a model's inputs, with values for the others.

    The arguments are those of `predict_grid`. Memory is checked for `n_layers` results in each
    cell. `shape` is (rows, columns), and both count from the south-west. `complete`, in that
    shape, marks the cells that have a value for every input.
    """

    def __init__(
        self,
        gp: GPRegressor,
        bounds: ArrayLike | None,
        resolution: ArrayLike | None,
        at: Mapping[Column, ArrayLike] | None,
        crs: Any,
        n_layers: int,
    ) -> None:
        with needing("geo"):
            import xarray  # noqa: F401  (fails now, not after the predictions)
        fitted = fitted_model(gp, "A map")
        schema = fitted.schema
        self._schema = schema
        at = at or {}
        held = {column_index(key, schema.names or (), schema.n_columns): key for key in at}
        x_column, y_column = _map_columns(schema, held)
        self._wkt = checked_wkt(crs, schema.geographic)

        if bounds is None:
            bounds = fitted.extent.map_ranges(schema.geographic)[[x_column, y_column]].T
        edges = checked_bounds(bounds, schema.geographic)
        width, height = edges.sides
        x_step, y_step = checked_steps(resolution, edges)
        require_matrix(
            cell_count(width, x_step),
            cell_count(height, y_step),
            copies=2 * schema.n_columns + 4 * n_layers,
            what="The grid",
            remedy="The resolution is a cell's size, so give a larger one.",
        )

        x_centres = cell_centres(edges.west, edges.east, x_step)
        if schema.geographic:
            y_centres = latitude_centres(edges.south, edges.north, y_step)
        else:
            y_centres = cell_centres(edges.south, edges.north, y_step)
        self._x = Axis(x_column, schema.names[x_column] if schema.names else "x", x_centres, x_step)
        self._y = Axis(y_column, schema.names[y_column] if schema.names else "y", y_centres, y_step)
        self.shape = (len(y_centres), len(x_centres))

        self._covariates = {
            column: cell_values(at[key], key, self._x, self._y, self._wkt, schema.column(column))
            for column, key in held.items()
        }
        self.complete = np.ones(self.shape, dtype=bool)
        for values in self._covariates.values():
            self.complete &= ~np.isnan(values)

    def inputs(self) -> Any:
        """The model's inputs (m, d) for the m complete cells, row by row from the south-west."""
        columns = {
            self._x.column: self._x.centres,
            self._y.column: self._y.centres[:, None],
            **self._covariates,
        }
        X = np.empty((self.complete.sum(), len(columns)))
        for column, values in columns.items():
            X[:, column] = np.broadcast_to(values, self.shape)[self.complete]
        self._schema.check_part(X)
        return Encoded(self._schema, self._schema.encode(X))

    def dataset(self, *layers: Layer) -> "Dataset":
        """The layers, labelled with the cells' centres and the coordinate system."""
        import xarray

        grid = xarray.Dataset(attrs={"Conventions": "CF-1.8"})
        for layer in layers:
            attributes = {"long_name": f"{layer.description} {self._schema.target_name or 'y'}"}
            if self._wkt:
                attributes["grid_mapping"] = GRID_MAPPING
            grid[layer.name] = (layer.dimensions, layer.values, attributes)
        for name, axis in (("x", self._x), ("y", self._y)):
            grid.coords[name] = (name, axis.centres, self._axis_attributes(name, axis))
        if self._wkt:
            # CF's name for the text, and GDAL's.
            grid.coords[GRID_MAPPING] = ((), 0, {"crs_wkt": self._wkt, "spatial_ref": self._wkt})
        return grid

    def _axis_attributes(self, name: str, axis: Axis) -> dict[str, Any]:
        attributes = {"axis": name.upper(), "long_name": axis.label, "step": axis.step}
        if in_degrees(self._wkt):
            attributes.update(_ON_GLOBE[name])
        elif self._wkt:
            attributes["standard_name"] = f"projection_{name}_coordinate"
        return attributes
