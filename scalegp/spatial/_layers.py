"""A map as an xarray Dataset of layers, and the pictures of one."""

import datetime
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from scalegp._table.columns import as_frame, is_table
from scalegp._table.scaling import LATITUDES, LONGITUDES
from scalegp._validation.report import Report
from scalegp.spatial._cells import Axis, Column, Lattice, geo, positions, runs_east, runs_north

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from xarray import DataArray, Dataset

    from scalegp._plots import Frame, Panel

# The key of the samples' places (n, 2) in a grid's encoding, which no file of data is given.
SAMPLES = "samples"
_GRID_MAPPING = "spatial_ref"
_MOST_PANELS = 200
_CF_PARAMETERS = {
    "Latitude of natural origin": "latitude_of_projection_origin",
    "Longitude of natural origin": "longitude_of_projection_origin",
    "Scale factor at natural origin": "scale_factor_at_projection_origin",
    "False easting": "false_easting",
    "False northing": "false_northing",
}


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


@lru_cache(maxsize=16)
def _cf_attributes(wkt: str) -> dict[str, dict[str, Any]]:
    """Of the grid mapping and the two coordinates (CF conventions 1.8, section 5.6)."""
    system = geo("pyproj").CRS.from_wkt(wkt)
    # CF's name for the text, and GDAL's.
    mapping = system.to_cf() | {"crs_wkt": wkt, "spatial_ref": wkt}
    horizontal = system.to_2d()
    if horizontal.is_bound:
        horizontal = horizontal.source_crs or horizontal
    projection, datum = horizontal.coordinate_operation, horizontal.geodetic_crs
    if "grid_mapping_name" not in mapping and projection and datum:
        # CF's list lacks some projections. As in GDAL's "oblique_stereographic", the name is then
        # the method's own, and `crs_wkt` remains the full definition.
        method = re.sub(r"\W+", "_", projection.method_name).strip("_").lower()
        mapping = datum.to_cf() | mapping | {"grid_mapping_name": method}
        for parameter in projection.params:
            if parameter.name in _CF_PARAMETERS:
                mapping[_CF_PARAMETERS[parameter.name]] = parameter.value
    if system.is_geographic:
        x = {"standard_name": "longitude", "units": "degrees_east"}
        y = {"standard_name": "latitude", "units": "degrees_north"}
    else:
        # Its axes may run west or south, and in either order, but they share their unit.
        units = system.cs_to_cf()[0]["units"]
        x, y = ({"standard_name": f"projection_{one}_coordinate", "units": units} for one in "xy")
    return {_GRID_MAPPING: mapping, "x": x, "y": y}


def describe_system(grid: "Dataset", wkt: str | None) -> None:
    """Label the grid, in place, as the CF conventions ask."""
    grid.attrs.setdefault("Conventions", "CF-1.8")
    if wkt is None:
        return
    grid.coords[_GRID_MAPPING] = ((), 0)
    for name, attributes in _cf_attributes(wkt).items():
        grid[name].attrs.update(attributes)
    for layer in grid.data_vars.values():
        if {"y", "x"} <= set(layer.dims):
            layer.encoding.pop("grid_mapping", None)
            layer.attrs["grid_mapping"] = _GRID_MAPPING


def as_dataset(lattice: Lattice, layers: list[tuple[Layer, np.ndarray]], at: str = "") -> "Dataset":
    """Of arrays (..., rows, columns). `at` is a text about the inputs that were held."""
    grid = geo("xarray").Dataset()
    for layer, values in layers:
        attributes = {"long_name": layer.title} | ({"at": at} if at else {})
        grid[layer.name] = ((*layer.dimensions, "y", "x"), values, attributes)
        for name, labels in layer.dimensions.items():
            if not isinstance(labels, int):
                grid.coords[name] = (name, labels, {"long_name": name})
    for name, axis in (("x", lattice.x), ("y", lattice.y)):
        of_axis = {"axis": name.upper(), "long_name": axis.label, "step": axis.step}
        grid.coords[name] = (name, axis.centres, of_axis)
    describe_system(grid, lattice.wkt)
    return grid


def lattice_of(grid: "Dataset", wkt: str | None = None) -> Lattice:
    """The cells of a Dataset over x and y."""
    x, y = (Axis.of(grid[one], grid[one].attrs.get("long_name", one), "The grid") for one in "xy")
    return Lattice(x, y, wkt)


def label_of(value: Any) -> str:
    """One value, as it stands in a title or in a band's name."""
    value = np.asarray(value)[()]
    if isinstance(value, np.datetime64 | datetime.date):
        return pd.Timestamp(value).isoformat().removesuffix("T00:00:00")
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
        others = stack.dims[:-2]
        for one in others:
            if "long_name" not in stack[one].attrs:
                stack = stack.assign_coords(
                    {one: (one, range(stack.sizes[one]), {"long_name": one})}
                )
        for index in np.ndindex(stack.shape[:-2]):
            layer = stack[index]
            layers["_".join([str(name), *(label_of(layer[one]) for one in others)])] = layer
    return layers


def _coordinate_columns(X: Any, labels: Sequence[str] = (), on_globe: bool = False) -> Any:
    """Which of a table's columns are x and y, on a map with these `labels`; None if unclear."""
    names = list(as_frame(X)) if is_table(X) else []
    if labels and set(labels) <= set(names):
        return labels
    eastward, northward = list(filter(runs_east, names)), list(filter(runs_north, names))
    if on_globe and len(eastward) + len(northward) > 2:
        # The table has projected coordinates too, or a target called y.
        eastward = [name for name in eastward if name.casefold() in LONGITUDES]
        northward = [name for name in northward if name.casefold() in LATITUDES]
    return eastward + northward if len(eastward) == len(northward) == 1 else None


def _wrapped(points: np.ndarray, frame: "Frame") -> np.ndarray:
    """Points (n, 2), with any longitudes in the map's convention."""
    if not frame.on_globe:
        return points
    longitudes = (points[:, 0] - frame.west) % 360 + frame.west
    return np.column_stack([longitudes, points[:, 1]])


def _any_on_map(points: np.ndarray, frame: "Frame") -> bool:
    x, y = _wrapped(points, frame).T
    on_map = (frame.west <= x) & (x <= frame.east) & (frame.south <= y) & (y <= frame.north)
    return bool(on_map.any())


def _place(points: Any, frame: "Frame") -> np.ndarray:
    """The user's points as (n, 2), in the map's x and y."""
    columns = _coordinate_columns(points, [frame.x_label, frame.y_label], frame.on_globe)
    placed, _ = positions(points, columns)
    if not _any_on_map(placed, frame) and _any_on_map(placed[:, ::-1], frame):
        warnings.warn(
            "No point lies on the map, but some would with their coordinates swapped. Give "
            f"{frame.x_label} first, then {frame.y_label}.",
            stacklevel=3,
        )
    return _wrapped(placed, frame)


def _panel(layer: "DataArray") -> "Panel":
    """Slices of one variable share their colours, unless they are of different outputs."""
    from scalegp._plots import Panel

    family = layer.attrs.get("long_name", str(layer.name))
    labels = {
        name: label_of(coordinate)
        for name, coordinate in layer.coords.items()
        if coordinate.ndim == 0 and "long_name" in coordinate.attrs
    }
    if "output" in labels:
        family = family.replace("each output", labels.pop("output"))
    title = f"{family}: {labels.pop('class')}" if "class" in labels else family
    settings = [f"{name} = {label}" for name, label in labels.items()]
    if "at" in layer.attrs:
        settings.append(layer.attrs["at"])
    return Panel(title, ", ".join(settings), layer.values, layer.name == "std", family)


def check_drawable(n_layers: int) -> None:
    if n_layers > _MOST_PANELS:
        raise ValueError(
            f"The map has {n_layers} layers, and a picture holds {_MOST_PANELS}. Choose some with "
            ".isel(), or write a .tif or .nc file."
        )


def plot_map(grid: "Dataset", points: Any = None) -> "Figure":
    """Draw every layer of a grid, with `points` on top.

    By default they are the model's samples, if it keeps them, and `False` draws none. A table's
    coordinates are found by the names of the grid's axes, or by names such as lon and lat.
    Otherwise they are the first two columns: the map's x, then its y.
    """
    from scalegp._plots import Frame, plot_panels

    layers = flat_layers(grid)
    check_drawable(len(layers))
    lattice = lattice_of(grid)
    edges = lattice.bounds
    on_globe = grid["x"].attrs.get("units") == "degrees_east"
    labels = lattice.x.label, lattice.y.label
    frame = Frame(edges.west, edges.east, edges.south, edges.north, *labels, on_globe)
    dots = None
    if points is None and SAMPLES in grid.encoding:
        dots = _wrapped(np.unique(grid.encoding[SAMPLES], axis=0), frame)
    elif points is not None and points is not False:
        dots = _place(points, frame)
    return plot_panels([_panel(layer) for layer in layers.values()], frame, dots)


def plot_residuals(
    report: Report, X: Any, *, columns: Sequence[Column] | None = None, ax: "Axes | None" = None
) -> "Figure":
    """Draw a report's residuals at their rows' places. A patch of one colour is a missed pattern.

    Args:
        report: From `loo` or `evaluate`.
        X: The rows that it is on.
        columns: The coordinates, by name or position. By default they are the columns named like x
            and y, or else the first two.
        ax: Where to draw; a new figure by default.
    """
    from scalegp._plots import Frame, plot_signed_points

    if not isinstance(report, Report):
        raise TypeError("report must be a regressor's Report. Of several outputs, pass one's.")
    if report.residuals is None:
        raise ValueError("This report has no residuals. Evaluate on rows that are in memory.")
    points, names = positions(X, columns or _coordinate_columns(X))
    if points.shape != (len(report.residuals), 2):
        raise ValueError(
            f"The report has {len(report.residuals):,} rows, so X must have as many, with two "
            f"coordinates, not the shape {points.shape}."
        )
    x_label, y_label = names or ("x", "y")
    (west, south), (east, north) = points.min(0), points.max(0)
    frame = Frame(west, east, south, north, x_label, y_label, y_label.casefold() in LATITUDES)
    return plot_signed_points(points, report.residuals, frame, "Observed minus predicted", ax)
