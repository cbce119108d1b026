"""A grid of cells over two of a model's inputs, which is worked through a window at a time."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from scalegp._data.schema import Encoded
from scalegp._runtime.memory import TooLargeError, require_matrix, spans
from scalegp._runtime.progress import Progress
from scalegp.spatial._cells import Bounds, Lattice, checked_bounds, checked_steps
from scalegp.spatial._covariates import Places
from scalegp.spatial._crs import on_systems, transformed
from scalegp.spatial._inputs import MapInputs
from scalegp.spatial._labelled import open_raster
from scalegp.spatial._layers import Layer, as_dataset
from scalegp.spatial._masks import mask_of

if TYPE_CHECKING:
    from xarray import Dataset

_NUMBERS_A_WINDOW = 2**20
# No disk would hold a map of more cells than this.
_MOST_CELLS = 10**11
_LARGER_CELLS = "The resolution is a cell's size, so give a larger one"


class Product(NamedTuple):
    """What to map. `values` takes m rows, and gives an array (m, ...) for each of the `layers`."""

    layers: list[Layer]
    values: Callable[[Encoded], list[np.ndarray]]


def _lattice_within(inputs: MapInputs, bounds: ArrayLike | None, resolution: Any) -> Lattice:
    geographic = inputs.schema.geographic
    edges = checked_bounds(inputs.extent.as_tuple() if bounds is None else bounds, geographic)
    steps = checked_steps(resolution, edges)
    if np.prod(edges.sides / steps) > _MOST_CELLS:
        raise TooLargeError(f"The grid would have over {_MOST_CELLS:.0e} cells. {_LARGER_CELLS}.")
    return Lattice.within(edges, steps, inputs.labels, inputs.wkt, geographic)


def _lattice_like(inputs: MapInputs, like: Any) -> Lattice:
    template = open_raster(like, inputs.labels, "like")
    lattice = Lattice.like(template.layout(), inputs.labels, template.wkt or inputs.wkt)
    covered = Bounds.around(*transformed(*lattice.outline(), lattice.wkt, inputs.wkt))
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
        self._covariates = [one.covariates(self.lattice) for one in inputs.one_by_one()]

    def _depth(self, product: Product) -> int:
        """How many numbers a cell has."""
        return len(self._covariates) * sum(layer.size for layer in product.layers)

    def _blank(self, product: Product, rows: slice) -> list[np.ndarray]:
        shape = self.lattice.rows(rows).shape
        n_steps = len(self._covariates)
        return [np.full((n_steps, *layer.shape, *shape), np.nan) for layer in product.layers]

    def _values(self, product: Product, rows: slice) -> list[np.ndarray]:
        """For each layer, (steps of the series, ..., rows, columns)."""
        places = Places(*self.lattice.rows(rows).places(), rows)
        wanted = self._mask(rows)
        arrays = self._blank(product, rows)
        for step, covariates in enumerate(self._covariates):
            cells, X = self._inputs.features(covariates, places, self.lattice.wkt, wanted)
            for array, values in zip(arrays, product.values(X), strict=True) if X else ():
                array[step][..., cells] = np.moveaxis(values, 0, -1)
        return arrays

    def _dataset(self, product: Product, rows: slice, arrays: list[np.ndarray]) -> "Dataset":
        series = self._inputs.series
        if series is None:
            pairs = [(layer, array[0]) for layer, array in zip(product.layers, arrays, strict=True)]
        else:
            layers = [layer.over(series.dimension, series.values) for layer in product.layers]
            pairs = list(zip(layers, arrays, strict=True))
        return as_dataset(self.lattice.rows(rows), pairs)

    def _windows(self, product: Product, verbose: bool | str) -> Iterator[slice]:
        """Runs of rows, from the north."""
        height, width = self.lattice.shape
        n_rows = _NUMBERS_A_WINDOW // (width * (self._depth(product) + 2))
        with Progress(verbose).stage("Mapping", height * width, "cell") as tick:
            for rows in reversed(spans(height, max(n_rows, 1))):
                yield rows
                tick((rows.stop - rows.start) * width)

    def strips(self, product: Product, verbose: bool | str) -> Iterator["Dataset"]:
        """The map, a few rows at a time from the north."""
        for rows in self._windows(product, verbose):
            yield self._dataset(product, rows, self._values(product, rows))

    def _require_room(self, copies: int) -> None:
        remedy = f"{_LARGER_CELLS}; or write a .tif file, which predict_grid does by windows."
        require_matrix(*self.lattice.shape, copies=copies, what="The grid", remedy=remedy)

    def whole(self, product: Product, verbose: bool | str) -> "Dataset":
        self._require_room(3 * self._depth(product))
        arrays = self._blank(product, slice(None))
        for rows in self._windows(product, verbose):
            for array, values in zip(arrays, self._values(product, rows), strict=True):
                array[..., rows, :] = values
        return self.lattice.as_stored(self._dataset(product, slice(None), arrays))

    def at_once(self, product: Product) -> "Dataset":
        """For values that must be drawn jointly, over the cells and any series."""
        n_columns = self._inputs.schema.n_columns * len(self._covariates)
        self._require_room(2 * n_columns + 4 * self._depth(product))
        rows = slice(None)
        places, wanted = Places(*self.lattice.places(), rows), self._mask(rows)
        steps = [
            self._inputs.features(one, places, self.lattice.wkt, wanted) for one in self._covariates
        ]
        cells = np.stack([is_complete for is_complete, _ in steps])
        arrays = self._blank(product, rows)
        if cells.any():
            X = Encoded(self._inputs.schema, np.vstack([part.X for _, part in steps if part]))
            for array, values in zip(arrays, product.values(X), strict=True):
                np.moveaxis(array, 0, -3)[..., cells] = np.moveaxis(values, 0, -1)
        return self.lattice.as_stored(self._dataset(product, rows, arrays))
