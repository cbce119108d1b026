"""Predictions and simulations on a grid of cells, which is worked through a window at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._estimator.statistics import Statistics
from scalegp._model.sampling import SamplePaths
from scalegp._runtime.arguments import check_count, draw_seed
from scalegp._runtime.files import PathLike
from scalegp._runtime.memory import TooLargeError, require_matrix, spans
from scalegp._runtime.progress import Progress
from scalegp._table.schema import Encoded
from scalegp.spatial import _writing
from scalegp.spatial._cells import (
    Bounds,
    Column,
    Lattice,
    checked_bounds,
    checked_steps,
    in_degrees,
    on_systems,
    transformed,
)
from scalegp.spatial._inputs import MapInputs, Places, mask_of
from scalegp.spatial._layers import SAMPLES, Layer, as_dataset, check_drawable, label_of
from scalegp.spatial._rasters import open_template

if TYPE_CHECKING:
    from xarray import Dataset

_NUMBERS_A_WINDOW = 2**20
# No disk would hold a map of more cells than this.
_MOST_CELLS = 10**11
_LARGER_CELLS = "The resolution is a cell's size, so give a larger one"
_DRAWN_SAMPLES = 10_000
# `fill` takes degrees as a plane, where the kernel can rotate, while a degree of longitude varies
# in length by less than this factor and the raster does not go round the globe.
_MOST_STRETCH = 1.5
_MOST_LONGITUDES = 180


class Product(NamedTuple):
    """What to map. `values` takes m rows, and gives an array (m, ...) for each of the `layers`."""

    layers: list[Layer]
    values: Callable[[Encoded], list[np.ndarray]]


def _layers(gp: GPRegressor, titles: dict[str, str]) -> list[Layer]:
    """Each title has a `{}` for the target's name."""
    if outputs := gp._output_names():
        names = {"output": np.array(outputs)}
        return [Layer(name, title.format("each output"), names) for name, title in titles.items()]
    target = gp._fitted().schema.target_name or "y"
    return [Layer(name, title.format(target)) for name, title in titles.items()]


def _predictions(
    gp: GPRegressor, latent: bool, exceed: Any, level: float | None, exposure: float | None
) -> Product:
    statistics = Statistics(gp, level=level, exceed=exceed, latent=latent)
    titles = {"mean": "Predicted {}", "std": "Std of {}"}
    if statistics.level is not None:
        titles["lower"] = f"Lower {100 * statistics.level:g}% bound of {{}}"
        titles["upper"] = f"Upper {100 * statistics.level:g}% bound of {{}}"
    if statistics.limit is not None:
        limit = "its limit" if statistics.limit.ndim else f"{statistics.limit:g}"
        titles["exceedance"] = f"Chance that {{}} exceeds {limit}"
    return Product(_layers(gp, titles), partial(statistics.at, exposure=exposure))


def _probabilities(gp: GPClassifier) -> Product:
    # The map has a progress bar of its own.
    quiet = copy.copy(gp).set_params(verbose=False)
    layer = Layer("probability", "Probability", {"class": gp.classes_})
    return Product([layer], lambda X: [quiet.predict_proba(X)])


def _simulations(
    gp: GPRegressor, n_samples: int, latent: bool, rng: np.random.Generator
) -> Product:
    def values(X: Any) -> list[np.ndarray]:
        if gp._output_names():
            return [gp.sample_y(X, n_samples, rng, latent=latent).swapaxes(1, 2)]
        paths = cast(SamplePaths, gp.sample_paths(n_samples, rng))
        return [paths(X) if latent else gp._fitted().observe(X.X, paths._latent(X.X), rng)]

    (layer,) = _layers(gp, {"simulation": "Simulated {}"})
    return Product([layer.over("sample", n_samples)], values)


def _lattice_within(inputs: MapInputs, bounds: ArrayLike | None, resolution: Any) -> Lattice:
    geographic = inputs.schema.geographic
    edges = checked_bounds(inputs.extent if bounds is None else bounds, geographic)
    steps = checked_steps(resolution, edges)
    if np.prod(edges.sides / steps) > _MOST_CELLS:
        raise TooLargeError(f"The grid would have over {_MOST_CELLS:.0e} cells. {_LARGER_CELLS}.")
    return Lattice.within(edges, steps, inputs.labels, inputs.wkt, geographic)


def _lattice_like(inputs: MapInputs, like: Any) -> Lattice:
    template = open_template(like, inputs.labels, "like")
    lattice = template.lattice(inputs.labels, inputs.wkt)
    covered = Bounds.around(*transformed(*lattice.probes(), lattice.wkt, inputs.wkt))
    periodic = inputs.schema.geographic or (lattice.is_periodic and not inputs.wkt)
    if not covered.overlaps(inputs.extent, periodic):
        raise ValueError(
            f"{template.what} does not overlap the data: it covers {covered}, but the rows lie in "
            f"{inputs.extent}. {on_systems(template.wkt, inputs.wkt)}"
        )
    return lattice


class Grid:
    """The arguments are those of `predict_grid`."""

    def __init__(
        self, inputs: MapInputs, bounds: ArrayLike | None, resolution: Any, like: Any, mask: Any
    ) -> None:
        if like is None:
            self.lattice = _lattice_within(inputs, bounds, resolution)
        elif bounds is None and resolution is None:
            self.lattice = _lattice_like(inputs, like)
        else:
            raise ValueError("like gives the map its cells, so leave out bounds and resolution.")
        self._inputs = inputs
        self._mask = mask_of(mask, self.lattice)
        self._covariates = inputs.covariates(self.lattice)

    def depth(self, product: Product) -> int:
        """How many values a cell has, which is the number of bands."""
        return len(self._covariates) * sum(layer.size for layer in product.layers)

    def _blank(self, product: Product, rows: slice) -> list[np.ndarray]:
        shape = self.lattice.rows(rows).shape
        n_steps = len(self._covariates)
        return [np.full((n_steps, *layer.shape, *shape), np.nan) for layer in product.layers]

    def _values(self, product: Product, rows: slice) -> list[np.ndarray]:
        """For each layer, (steps of the series, ..., rows, columns), from one call of the model."""
        inputs, wkt = self._inputs, self.lattice.wkt
        places, wanted = Places(*self.lattice.rows(rows).places(), rows), self._mask(rows)
        steps = [inputs.features(one, places, wkt, wanted) for one in self._covariates]
        cells = np.stack([is_complete for is_complete, _ in steps])
        arrays = self._blank(product, rows)
        if cells.any():
            X = Encoded(inputs.schema, np.vstack([part.X for _, part in steps if part]))
            for array, values in zip(arrays, product.values(X), strict=True):
                np.moveaxis(array, 0, -3)[..., cells] = np.moveaxis(values, 0, -1)
        return arrays

    def _dataset(self, product: Product, rows: slice, arrays: list[np.ndarray]) -> Dataset:
        series = self._inputs.series
        if series is None:
            pairs = [(layer, array[0]) for layer, array in zip(product.layers, arrays, strict=True)]
        else:
            layers = [layer.over(series.dimension, series.values) for layer in product.layers]
            pairs = list(zip(layers, arrays, strict=True))
        label = self._inputs.schema.label
        held = (f"{label(column)} = {label_of(one)}" for column, one in self._inputs.held.items())
        return as_dataset(self.lattice.rows(rows), pairs, ", ".join(held))

    def _finished(self, product: Product, arrays: list[np.ndarray]) -> Dataset:
        """The whole map in the template's order, with the samples' places for its picture."""
        grid = self.lattice.as_stored(self._dataset(product, slice(None), arrays))
        samples = self._inputs.model.training_inputs(_DRAWN_SAMPLES)
        if samples is not None:
            east, north = samples[:, self._inputs.columns].T
            places = transformed(east, north, self._inputs.wkt, self.lattice.wkt)
            grid.encoding[SAMPLES] = np.column_stack(places)
        return grid

    def _windows(self, product: Product, verbose: bool | str) -> Iterator[slice]:
        """Runs of rows, from the north."""
        height, width = self.lattice.shape
        n_rows = _NUMBERS_A_WINDOW // (width * (self.depth(product) + 2))
        with Progress(verbose).stage("Mapping", height * width, "cell") as tick:
            for rows in reversed(spans(height, max(n_rows, 1))):
                yield rows
                tick((rows.stop - rows.start) * width)

    def strips(self, product: Product, verbose: bool | str) -> Iterator[Dataset]:
        """The map, a few rows at a time from the north."""
        for rows in self._windows(product, verbose):
            yield self._dataset(product, rows, self._values(product, rows))

    def _require_room(self, copies: int) -> None:
        remedy = f"{_LARGER_CELLS}; or write a .tif file, which predict_grid does by windows."
        require_matrix(*self.lattice.shape, copies=copies, what="The grid", remedy=remedy)

    def whole(self, product: Product, verbose: bool | str) -> Dataset:
        self._require_room(3 * self.depth(product))
        arrays = self._blank(product, slice(None))
        for rows in self._windows(product, verbose):
            for array, values in zip(arrays, self._values(product, rows), strict=True):
                array[..., rows, :] = values
        return self._finished(product, arrays)

    def at_once(self, product: Product) -> Dataset:
        """For values that must be drawn jointly, over the cells and any series."""
        n_columns = self._inputs.schema.n_columns * len(self._covariates)
        self._require_room(2 * n_columns + 4 * self.depth(product))
        return self._finished(product, self._values(product, slice(None)))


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
            raster or an array, in which 0 and nodata are outside.
        at: For each input but the two coordinates, by name or position: one value; a raster file
            or DataArray, which is aligned by its coordinates; or an array in the shape and
            order of the returned grid, which is that of `like` or else has the southern row first.
            A list, as of times, gives a map for each.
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
        masks = mask if isinstance(mask, list | tuple) else [mask]
        _writing.check_output(out, [like, *masks, *(at or {}).values()])
    inputs = MapInputs.of(gp, at, crs)
    if isinstance(gp, GPRegressor):
        product = _predictions(gp, latent, exceed, level, exposure)
    elif exceed is None and level is None and exposure is None and not latent:
        product = _probabilities(gp)
    else:
        raise ValueError("A classifier's map holds probabilities, and nothing else.")
    grid = Grid(inputs, bounds, resolution, like, mask)
    if out is None:
        return grid.whole(product, gp.verbose)
    ending = Path(out).suffix.lower()
    if ending == ".png":
        check_drawable(grid.depth(product))
    if ending in _writing.GEOTIFF_ENDINGS:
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
) -> Dataset:
    """Conditional simulation: a Dataset with a layer `simulation` over `(sample, y, x)`.

    Each sample is a surface that the data allow, with the noise (the nugget) unless `latent`. The
    other arguments are those of `predict_grid`.
    """
    if not isinstance(gp, GPRegressor):
        raise TypeError(f"simulate_grid needs a fitted GPRegressor, not a {type(gp).__name__}.")
    n_samples = check_count("n_samples", n_samples)
    grid = Grid(MapInputs.of(gp, at, crs), bounds, resolution, like, mask)
    rng = np.random.default_rng(draw_seed(random_state))
    return grid.at_once(_simulations(gp, n_samples, latent, rng))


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


def fill(raster: Any, model: GPRegressor | None = None) -> Dataset:
    """A Dataset on the raster's cells. `mean` is the raster with its holes predicted.

    Known cells stay as they were, and their `std` is 0.

    Args:
        raster: A file of one band, or a DataArray. Its holes are NaN or nodata.
        model: A `GPRegressor`, of which a copy is fitted to the known cells' x and y. One that is
            fitted already is used as it is.
    """
    if model is not None and not isinstance(model, GPRegressor):
        raise TypeError(f"model must be a GPRegressor, not a {type(model).__name__}.")
    source = open_template(raster, ("x", "y"), "The raster", to_fill=True)
    lattice = source.lattice(("x", "y"))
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
