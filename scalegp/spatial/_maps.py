"""Predictions and simulations on a regular grid, as xarray Datasets."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._runtime.arguments import check_count, draw_seed
from scalegp.spatial._grid import Grid, Layer
from scalegp.spatial._positions import Column

if TYPE_CHECKING:
    from xarray import Dataset


def predict_grid(
    gp: GPRegressor,
    bounds: ArrayLike | None = None,
    resolution: ArrayLike | None = None,
    *,
    at: Mapping[Column, ArrayLike] | None = None,
    crs: Any = None,
    latent: bool = False,
) -> "Dataset":
    """A Dataset with layers `mean` and `std` over dimensions `(y, x)`, at the cells' centres.

    Args:
        bounds: The outer edges `(west, south, east, north)`; the training rows' by default.
        resolution: A cell's size, or its width and height, in the units of the coordinates.
            By default the longer side has 400 cells.
        at: For each input but the two coordinates, by name or position: a number; a DataArray,
            which is aligned by its coordinates; or an array in the shape of the grid, with the
            southern row first. A cell where one is NaN, masked or nodata is NaN in the map.
        crs: The system that the coordinates are in, such as `"EPSG:28992"`. The map is never
            reprojected. A geographic model has EPSG:4326 by default.
        latent: Whether `std` is the function's, and not a new observation's.
    """
    grid = Grid(gp, bounds, resolution, at, crs, n_layers=2)
    mean = np.full(grid.shape, np.nan)
    std = np.full(grid.shape, np.nan)
    cells = grid.complete
    if cells.any():
        mean[cells], std[cells] = gp.predict(grid.inputs(), return_std=True, latent=latent)
    return grid.dataset(Layer("mean", "Predicted", mean), Layer("std", "Std of", std))


def simulate_grid(
    gp: GPRegressor,
    bounds: ArrayLike | None = None,
    resolution: ArrayLike | None = None,
    *,
    n_samples: int = 1,
    at: Mapping[Column, ArrayLike] | None = None,
    crs: Any = None,
    latent: bool = False,
    random_state: Any = 0,
) -> "Dataset":
    """Conditional simulation: a Dataset with a layer `simulation` over `(sample, y, x)`.

    Each sample is a surface that the data allow, with the noise (the nugget) unless `latent`. The
    other arguments are those of `predict_grid`.
    """
    n_samples = check_count("n_samples", n_samples)
    grid = Grid(gp, bounds, resolution, at, crs, n_layers=n_samples)
    rng = np.random.default_rng(draw_seed(random_state))
    surfaces = np.full((n_samples, *grid.shape), np.nan)
    if grid.complete.any():
        paths = gp.sample_paths(n_samples, rng)
        inputs = grid.inputs()
        draws = paths(inputs)
        if not latent:
            model = fitted_model(gp, "A map")
            draws = model.observe(model.schema.inputs(inputs), draws, rng)
        surfaces[:, grid.complete] = draws.T
    return grid.dataset(Layer("simulation", "Simulated", surfaces, ("sample", "y", "x")))
