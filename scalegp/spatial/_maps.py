"""Predictions and simulations on a regular grid, as xarray Datasets."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.regressor import GPRegressor
from scalegp._runtime.arguments import check_count, draw_seed
from scalegp._runtime.files import PathLike
from scalegp.spatial import _products, _writing
from scalegp.spatial._grid import Grid
from scalegp.spatial._inputs import MapInputs
from scalegp.spatial._positions import Column
from scalegp.spatial._rasters import is_path

if TYPE_CHECKING:
    from xarray import Dataset


def _require_apart(out: PathLike, sources: list[Any]) -> None:
    for source in filter(is_path, sources):
        if os.path.isfile(out) and os.path.isfile(source) and os.path.samefile(out, source):
            raise ValueError(f"Writing {out} would destroy an input, {source}. Give another name.")


def predict_grid(
    gp: GPRegressor | GPClassifier,
    bounds: ArrayLike | None = None,
    resolution: ArrayLike | None = None,
    *,
    like: Any = None,
    mask: Any = None,
    at: Mapping[Column, Any] | None = None,
    exceed: Any = None,
    level: float | None = None,
    exposure: float | None = None,
    crs: Any = None,
    latent: bool = False,
    out: PathLike | None = None,
) -> Any:
    """A Dataset with layers `mean` and `std` over dimensions `(y, x)`, at the cells' centres.

    A classifier gives `probability` over `(class, y, x)`, and several outputs add the dimension
    `output`. Cells that are masked, or that lack a covariate, are NaN.

    Args:
        bounds: The outer edges `(west, south, east, north)`; the training rows' by default.
        resolution: A cell's size, or its width and height, in the units of the coordinates.
            By default the longer side has 400 cells.
        like: In place of those two, a raster file or DataArray whose cells and CRS the map takes.
        mask: Where the map is wanted: a GeoJSON file, anything with `__geo_interface__`, or a
            raster, in which nodata is outside, and so is 0 if it has only one other value.
        at: For each input but the two coordinates, by name or position: one value; a raster file
            or DataArray, which is aligned by its coordinates; or an array in the shape of the
            grid, with the southern row first. A list, as of times, gives a map for each.
        exceed: Adds the layer `exceedance`, the chance of a value above this one. Several outputs
            may have one each.
        level: Adds `lower` and `upper`, as from `predict_interval`.
        exposure: For counts, that of an observation in any cell; 1 by default.
        crs: The system that the model's coordinates are in, such as `"EPSG:28992"`. By default it
            is EPSG:4326 for a geographic model, and otherwise that of `like`.
        latent: Whether the layers describe the function, and not a new observation.
        out: A file to write, whose path is then returned. A GeoTIFF is made window by window, and
            so may be larger than memory.
    """
    if out is not None:
        _writing.writer_for(out)
        _require_apart(out, [like, mask, *(at or {}).values()])
    inputs = MapInputs.of(gp, at, crs)
    if isinstance(gp, GPRegressor):
        product = _products.predictions(gp, latent, exceed, level, exposure)
    elif exceed is None and level is None and exposure is None and not latent:
        product = _products.probabilities(gp)
    else:
        raise ValueError("A classifier's map holds probabilities, and nothing else.")
    grid = Grid(inputs, bounds, resolution, like, mask)
    if out is None:
        return grid.whole(product, gp.verbose)
    if _writing.is_geotiff(out):
        _writing.write_strips(grid.strips(product, gp.verbose), grid.lattice, out)
    else:
        _writing.write_grid(grid.whole(product, gp.verbose), out)
    return out


def simulate_grid(
    gp: GPRegressor,
    bounds: ArrayLike | None = None,
    resolution: ArrayLike | None = None,
    *,
    n_samples: int = 1,
    like: Any = None,
    mask: Any = None,
    at: Mapping[Column, Any] | None = None,
    crs: Any = None,
    latent: bool = False,
    random_state: Any = 0,
) -> "Dataset":
    """Conditional simulation: a Dataset with a layer `simulation` over `(sample, y, x)`.

    Each sample is a surface that the data allow, with the noise (the nugget) unless `latent`. The
    other arguments are those of `predict_grid`.
    """
    if not isinstance(gp, GPRegressor):
        raise TypeError(f"simulate_grid needs a fitted GPRegressor, not a {type(gp).__name__}.")
    n_samples = check_count("n_samples", n_samples)
    grid = Grid(MapInputs.of(gp, at, crs), bounds, resolution, like, mask)
    rng = np.random.default_rng(draw_seed(random_state))
    return grid.at_once(_products.simulations(gp, n_samples, latent, rng))
