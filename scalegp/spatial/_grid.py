"""Predictions and simulations on a regular grid, as xarray Datasets."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from scalegp._data.extent import named_north_first, ranges_of
from scalegp._estimator.regressor import GPRegressor, require_regressor
from scalegp._estimator.validation import check_count, draw_seed
from scalegp._extras import needing
from scalegp._numerics.memory import require_matrix
from scalegp.spatial._positions import Column, column_index

if TYPE_CHECKING:
    from xarray import Dataset

_DEFAULT_CELLS = 400


def _checked_bounds(bounds: ArrayLike, geographic: bool) -> np.ndarray:
    """`[[west, east], [south, north]]`."""
    values = np.array(bounds, dtype=float).ravel()
    if len(values) == 4 and geographic and values[2] < values[0]:
        values[2] += 360
    if len(values) != 4 or not np.isfinite(values).all() or (values[2:] <= values[:2]).any():
        raise ValueError(
            f"The bounds must be west, south, east, north, around some area, not {values.tolist()}."
        )
    if geographic and np.abs(values[[1, 3]]).max() > 90:
        raise ValueError("The bounds are west, south, east, north, with latitudes from -90 to 90.")
    return values.reshape(2, 2).T


def _checked_steps(resolution: ArrayLike | None, sides: np.ndarray) -> np.ndarray:
    if resolution is None:
        # Sides this unlike are in different units, such as time and depth.
        unlike = sides.max() > 20 * sides.min()
        return (sides if unlike else np.full(2, sides.max())) / _DEFAULT_CELLS
    steps = np.array(resolution, dtype=float).ravel()
    if len(steps) not in (1, 2) or not (np.isfinite(steps) & (steps > 0)).all():
        raise ValueError(f"The resolution is a cell's size, above 0, not {steps.tolist()}.")
    if (steps > sides).all():
        raise ValueError(
            f"One cell of size {steps[0]:g} is larger than the whole map, {sides[0]:g} by "
            f"{sides[1]:g}. The resolution is in the units of the coordinates, such as degrees."
        )
    return np.broadcast_to(steps, 2)


def _reference_system(crs: Any, geographic: bool) -> str | None:
    """The coordinate system as well-known text."""
    if crs is None and not geographic:
        return None
    with needing("geo"):
        import rasterio
    try:
        with rasterio.Env():
            system = rasterio.CRS.from_user_input("EPSG:4326" if crs is None else crs)
    except ValueError as error:
        raise ValueError(f"{crs!r} is not a coordinate system. Try one like EPSG:28992.") from error
    if geographic and not system.is_geographic:
        raise ValueError(
            f"The model is in longitude and latitude, but {crs} is projected. The crs labels the "
            "model's own coordinates and does not reproject them, so leave it out."
        )
    return str(system.to_wkt())


class _Grid:
    """Cell centres over two of a model's inputs, with values for the others."""

    def __init__(
        self,
        gp: GPRegressor,
        bounds: ArrayLike | None,
        resolution: ArrayLike | None,
        at: Mapping[Column, ArrayLike] | None,
        crs: Any,
        layers: int,
    ) -> None:
        with needing("geo"):
            import xarray  # noqa: F401  (fails now, not after the predictions)
        require_regressor(gp, "A map")
        self._gp, scaling = gp, gp._scaling
        self._names, self._geographic = scaling.names or (), scaling.geographic
        count = scaling.n_columns
        self._at = {column_index(key, self._names, count): v for key, v in (at or {}).items()}
        self._axes = self._free_axes(count)
        self._wkt = _reference_system(crs, self._geographic)
        if bounds is None:
            bounds = ranges_of(gp._extremes, self._geographic)[self._axes].T
        edges = _checked_bounds(bounds, self._geographic)
        sides = edges[:, 1] - edges[:, 0]
        self._steps = _checked_steps(resolution, sides)
        cells = [max(math.ceil(ratio - 1e-9), 1) for ratio in sides / self._steps]
        remedy = "The resolution is a cell's size, so give a larger one."
        require_matrix(*cells, copies=2 * count + 4 * layers, what="The grid", remedy=remedy)
        x, y = (edges[i, 0] + (np.arange(cells[i]) + 0.5) * self._steps[i] for i in (0, 1))
        if self._geographic and y[-1] > 90:
            y = y[:-1] if len(y) > 1 else np.array([edges[1].mean()])
        self._x, self._y, self.shape = x, y, (len(y), len(x))

    def _free_axes(self, count: int) -> list[int]:
        axes = [column for column in range(count) if column not in self._at]
        labels = [self._names[column] if self._names else str(column) for column in axes]
        if len(axes) != 2 or (self._geographic and axes != [0, 1]):
            raise ValueError(
                f"A map runs over two inputs, but this one would run over {labels}. Give a value "
                "to every input but the two coordinates, with at={column: value} or, on the "
                "command line, --at COLUMN=VALUE. Or fit again without the others (--inputs)."
            )
        return axes[::-1] if named_north_first(*labels) else axes

    def inputs(self) -> Any:
        """The model's inputs for every cell, row by row from the south-west."""
        values = {self._axes[0]: self._x, self._axes[1]: self._y[:, None], **self._at}
        X = np.empty((*self.shape, len(values)))
        for column, value in values.items():
            if column in self._at and np.shape(value) not in ((), self.shape):
                raise ValueError(
                    f"A value in at= has shape {np.shape(value)}. Give one number, or one per "
                    f"cell in shape {self.shape}, with the southern row first."
                )
            X[..., column] = value
        rows = X.reshape(-1, len(values))
        return pd.DataFrame(rows, columns=self._names, copy=False) if self._names else rows

    def dataset(self, layers: dict[str, tuple[str, Sequence[str], np.ndarray]]) -> "Dataset":
        """From each layer's description, leading dimensions and values."""
        import xarray

        coordinates: dict[str, Any] = {}
        for i, (axis, values) in enumerate((("x", self._x), ("y", self._y))):
            label = self._names[self._axes[i]] if self._names else axis
            attributes = {"axis": axis.upper(), "long_name": label, "step": self._steps[i]}
            if self._geographic:
                attributes["standard_name"] = ("longitude", "latitude")[i]
                attributes["units"] = ("degrees_east", "degrees_north")[i]
            elif self._wkt:
                attributes["standard_name"] = f"projection_{axis}_coordinate"
            coordinates[axis] = (axis, values, attributes)
        if self._wkt:
            coordinates["spatial_ref"] = ((), 0, {"crs_wkt": self._wkt, "spatial_ref": self._wkt})
        mapping = {"grid_mapping": "spatial_ref"} if self._wkt else {}
        target = self._gp._target_name or "y"
        variables = {
            name: ((*leading, "y", "x"), values, {"long_name": f"{text} {target}", **mapping})
            for name, (text, leading, values) in layers.items()
        }
        return xarray.Dataset(variables, coordinates, {"Conventions": "CF-1.8"})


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
        at: For each input but the two coordinates, by name or position: a number, or an array in
            the shape of the grid.
        crs: The system that the coordinates are in, such as `"EPSG:28992"`. Nothing is
            reprojected. A geographic model has EPSG:4326 by default.
        latent: Whether `std` is the function's, and not a new observation's.
    """
    grid = _Grid(gp, bounds, resolution, at, crs, layers=2)
    mean, std = (a.reshape(grid.shape) for a in gp.predict(grid.inputs(), True, latent=latent))
    return grid.dataset({"mean": ("Predicted", (), mean), "std": ("Std of", (), std)})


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
    grid = _Grid(gp, bounds, resolution, at, crs, layers=check_count("n_samples", n_samples))
    rng = np.random.default_rng(draw_seed(random_state))
    values = gp.sample_paths(n_samples, rng)(grid.inputs()).T.reshape(-1, *grid.shape)
    if not latent:
        observed = gp._predictor.observed(np.zeros(1), np.zeros(1), None)
        values = observed.observe(values.reshape(1, -1), rng).reshape(values.shape)
    return grid.dataset({"simulation": ("Simulated", ("sample",), values)})
