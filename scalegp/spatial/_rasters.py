"""Writing and drawing grids."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from scalegp._extras import needing
from scalegp._files import PathLike, check_writable, replacing
from scalegp.spatial._positions import positions

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from xarray import DataArray, Dataset

_MOST_PANELS = 6


def _layers(grid: "Dataset") -> dict[str, "DataArray"]:
    """Every two-dimensional slice, with x and y ascending."""
    layers = {}
    for name, values in grid.sortby(["y", "x"]).data_vars.items():
        if {"y", "x"} <= set(values.dims):
            values = values.transpose(..., "y", "x")
            for index in np.ndindex(values.shape[:-2]):
                layers["_".join(map(str, (name, *index)))] = values[index]
    return layers


def _edges(axis: "DataArray") -> tuple[float, float]:
    centres = np.sort(axis.values)
    step = np.ptp(centres) / (len(centres) - 1) if len(centres) > 1 else axis.attrs["step"]
    if not np.allclose(np.diff(centres), step, rtol=1e-4, atol=0):
        raise ValueError(f"The grid's {axis.name} values are not evenly spaced. Resample it.")
    return centres[0] - step / 2, centres[-1] + step / 2


def _write_geotiff(grid: "Dataset", path: Path) -> None:
    with needing("geo"):
        import rasterio
    layers, (west, east), (south, north) = _layers(grid), _edges(grid["x"]), _edges(grid["y"])
    width, height = grid.sizes["x"], grid.sizes["y"]
    transform = rasterio.Affine((east - west) / width, 0, west, 0, (south - north) / height, north)
    crs = grid["spatial_ref"].attrs["crs_wkt"] if "spatial_ref" in grid.variables else None
    layout = {"dtype": "float64", "compress": "deflate", "predictor": 3, "bigtiff": "if_safer"}
    with rasterio.open(
        path, "w", "GTiff", width, height, len(layers), crs, transform, nodata=np.nan, **layout
    ) as file:
        file.write(np.stack([layer.values[::-1] for layer in layers.values()]))
        file.descriptions = tuple(layers)


def _write_netcdf(grid: "Dataset", path: Path) -> None:
    grid.to_netcdf(path)


def _write_picture(grid: "Dataset", path: Path) -> None:
    from scalegp._plots.figures import save_and_close

    save_and_close(plot_map(grid), path)


_WRITERS = {".tif": _write_geotiff, ".tiff": _write_geotiff, ".nc": _write_netcdf}
_WRITERS[".png"] = _write_picture


def writer_for(path: PathLike) -> Callable[["Dataset", Path], None]:
    """Raises now, not after long work, if a grid cannot go to `path`."""
    check_writable(path)
    if (suffix := Path(path).suffix.lower()) not in _WRITERS:
        raise ValueError(f"Cannot write {path}: end its name in .tif (GeoTIFF), .nc or .png.")
    return _WRITERS[suffix]


def write_grid(grid: "Dataset", path: PathLike) -> None:
    """Write a grid atomically, by the path's ending: GeoTIFF (.tif), NetCDF (.nc) or .png.

    A GeoTIFF has one named band for each layer.
    """
    write = writer_for(path)
    with replacing(path) as temporary:
        write(grid, temporary)


def plot_map(grid: "Dataset", points: Any = None) -> "Figure":
    """Draw a grid's first six layers, with `points` such as the samples on top.

    Their columns are found by the names of the grid's axes, or else are the first two.
    """
    from scalegp._plots.maps import Panel, plot_panels

    panels = [
        Panel(layer.attrs.get("long_name", name), layer.values, name == "std")
        for name, layer in list(_layers(grid).items())[:_MOST_PANELS]
    ]
    extent = (*_edges(grid["x"]), *_edges(grid["y"]))
    labels = [grid[axis].attrs.get("long_name", axis) for axis in ("x", "y")]
    by_name = set(labels) <= set(getattr(points, "columns", ()))
    marks = None if points is None else positions(points, labels if by_name else None, False)
    on_globe = grid["x"].attrs.get("units") == "degrees_east"
    if on_globe and marks is not None:
        marks[:, 0] = (marks[:, 0] - extent[0]) % 360 + extent[0]
    return plot_panels(panels, extent, labels, marks, on_globe)
