"""Filling the holes of a raster."""

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone

from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._runtime.memory import require_matrix
from scalegp.spatial._cells import Lattice
from scalegp.spatial._crs import in_degrees
from scalegp.spatial._labelled import open_raster
from scalegp.spatial._layers import Layer, as_dataset
from scalegp.spatial._maps import predict_grid
from scalegp.spatial._rasters import FileRaster

if TYPE_CHECKING:
    from xarray import Dataset

# Degrees serve as a plane, on which the kernel can rotate, while a degree of longitude varies in
# length by less than this factor and the raster does not go round the globe.
_MOST_STRETCH = 1.5
_MOST_LONGITUDES = 180


def _needs_the_globe(lattice: Lattice) -> bool:
    if not in_degrees(lattice.wkt):
        return False
    lengths = np.cos(np.radians(lattice.y.centres))
    is_wide = lattice.bounds.sides[0] > _MOST_LONGITUDES
    return bool(is_wide or lengths.max() > _MOST_STRETCH * lengths.min())


def _fitted_to(values: np.ndarray, lattice: Lattice, model: GPRegressor | None) -> GPRegressor:
    if model is not None and model.__sklearn_is_fitted__():
        fitted_model(model, "fill")
        return model
    rows, columns = np.nonzero(~np.isnan(values))
    X = np.column_stack([lattice.x.centres[columns], lattice.y.centres[rows]])
    model = GPRegressor(geographic=_needs_the_globe(lattice)) if model is None else clone(model)
    return model.fit(X, values[rows, columns])


def fill(raster: Any, model: GPRegressor | None = None) -> "Dataset":
    """A Dataset on the raster's cells. `mean` is the raster with its holes predicted.

    Known cells stay as they were, and their `std` is 0.

    Args:
        raster: A file of one band, or a DataArray. Its holes are NaN or nodata.
        model: A `GPRegressor`, of which a copy is fitted to the known cells' x and y. One that is
            fitted already is used as it is.
    """
    if model is not None and not isinstance(model, GPRegressor):
        raise TypeError(f"model must be a GPRegressor, not a {type(model).__name__}.")
    source = open_raster(raster, ("x", "y"), "The raster", number_cells=True)
    if isinstance(source, FileRaster) and source.n_bands > 1:
        raise ValueError(f"{source.what} has {source.n_bands} bands. Fill one at a time.")
    lattice = Lattice.like(source.layout(), ("x", "y"), source.wkt)
    require_matrix(*lattice.shape, copies=10, what="The raster", remedy="Fill it in tiles.")
    values = source.whole().astype(float)[lattice.flips]
    is_hole = np.isnan(values)
    if is_hole.all():
        raise ValueError(f"{source.what} has no known cell to fill the others from.")
    if np.isinf(values).any():
        raise ValueError(f"{source.what} has infinite values. Make them NaN, and they are filled.")

    layers = [(Layer("mean", "Filled"), values), (Layer("std", "Std"), np.zeros(values.shape))]
    filled = as_dataset(lattice, layers)
    if is_hole.any():
        gp = _fitted_to(values, lattice, model)
        predicted = predict_grid(gp, like=filled["mean"], mask=is_hole)
        for layer, array in layers:
            array[is_hole] = predicted[layer.name].to_numpy()[is_hole]
    return lattice.as_stored(as_dataset(lattice, layers))
