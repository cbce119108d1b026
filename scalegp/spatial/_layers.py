"""A map's layers as an xarray Dataset, and a Dataset as flat images for a file or a figure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from scalegp.spatial._cells import Axis, Lattice
from scalegp.spatial._crs import GRID_MAPPING, in_degrees, wkt_of

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

_ON_GLOBE = {
    "x": {"standard_name": "longitude", "units": "degrees_east"},
    "y": {"standard_name": "latitude", "units": "degrees_north"},
}
# As a share of a cell. Coordinates that were stored as float32 are this uneven.
_UNEVEN = 0.02


@dataclass(frozen=True)
class Layer:
    """One variable of a Dataset. Each of its `dimensions` before y and x has labels or a size."""

    name: str
    title: str
    dimensions: Mapping[str, np.ndarray | int] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(one if isinstance(one, int) else len(one) for one in self.dimensions.values())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def over(self, dimension: str, labels: np.ndarray | int) -> "Layer":
        """With one more dimension, in front."""
        return replace(self, dimensions={dimension: labels, **self.dimensions})


def _axis_attributes(name: str, axis: Axis, wkt: str | None) -> dict[str, Any]:
    attributes = {"axis": name.upper(), "long_name": axis.label, "step": axis.step}
    if in_degrees(wkt):
        attributes.update(_ON_GLOBE[name])
    elif wkt:
        attributes["standard_name"] = f"projection_{name}_coordinate"
    return attributes


def as_dataset(lattice: Lattice, layers: list[tuple[Layer, np.ndarray]]) -> "Dataset":
    """Arrays (..., rows, columns), labelled with the cells' centres and the coordinate system."""
    import xarray

    wkt = lattice.wkt
    grid = xarray.Dataset(attrs={"Conventions": "CF-1.8"})
    for layer, values in layers:
        attributes = {"long_name": layer.title} | ({"grid_mapping": GRID_MAPPING} if wkt else {})
        grid[layer.name] = ((*layer.dimensions, "y", "x"), values, attributes)
        for name, labels in layer.dimensions.items():
            if not isinstance(labels, int):
                grid.coords[name] = (name, labels, {"long_name": name})
    for name, axis in (("x", lattice.x), ("y", lattice.y)):
        grid.coords[name] = (name, axis.centres, _axis_attributes(name, axis, wkt))
    if wkt:
        # CF's name for the text, and GDAL's.
        grid.coords[GRID_MAPPING] = ((), 0, {"crs_wkt": wkt, "spatial_ref": wkt})
    return grid


def label_of(coordinate: "DataArray") -> str:
    """The text of a coordinate that has one value."""
    if coordinate.dtype.kind == "M":
        return pd.Timestamp(coordinate.to_numpy()[()]).isoformat().removesuffix("T00:00:00")
    value = coordinate.item()
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def flat_layers(grid: "Dataset") -> dict[str, "DataArray"]:
    """Every slice over (y, x), both ascending.

    Those of one variable are numbered, as `simulation_0`; or along a dimension whose coordinate
    has a `long_name`, they are labelled, as `probability_forest`.
    """
    layers = {}
    for name, variable in grid.sortby(["y", "x"]).data_vars.items():
        if not {"y", "x"} <= set(variable.dims):
            continue
        stack = variable.transpose(..., "y", "x")
        for index in np.ndindex(stack.shape[:-2]):
            layer = stack[index]
            labels = [
                label_of(layer[dimension]) if "long_name" in stack[dimension].attrs else str(place)
                for dimension, place in zip(stack.dims, index, strict=False)
            ]
            layers["_".join([str(name), *labels])] = layer
    return layers


def spacing(axis: "DataArray", what: str = "The grid") -> float:
    """The size of the cells that have these centres."""
    centres = np.sort(axis.values).astype(float)
    if len(centres) == 1 and "step" not in axis.attrs:
        raise ValueError(f"{what} has one cell along {axis.name}, whose size is unknown.")
    step = np.ptp(centres) / (len(centres) - 1) if len(centres) > 1 else axis.attrs["step"]
    if np.abs(centres - centres[0] - step * np.arange(len(centres))).max() > _UNEVEN * step:
        raise ValueError(f"{what}'s {axis.name} values are not evenly spaced. Resample it.")
    return float(step)


def lattice_of(grid: "Dataset") -> Lattice:
    """The cells of a Dataset over x and y."""
    x, y = (
        Axis(axis.attrs.get("long_name", axis.name), np.sort(axis.values), spacing(axis))
        for axis in (grid["x"], grid["y"])
    )
    return Lattice(x, y, wkt_of(grid))
