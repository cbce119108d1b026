"""Rasters going into a map. Each place takes the value of the cell that it lies in.

Nothing is interpolated, so class codes stay whole and a missing value does not spread.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from scalegp._runtime.extras import needing
from scalegp._runtime.files import PathLike
from scalegp._runtime.memory import spans
from scalegp.spatial._cells import Bounds, Lattice, Layout
from scalegp.spatial._crs import in_degrees, on_systems, transformed

# A glance sees at most so many rows and columns.
GLANCE = 1000
_CELLS_AT_ONCE = 2**22


class Raster(ABC):
    """One band.

    Attributes:
        what: Its name in messages.
        wkt: Its coordinate system, if it has one.
    """

    what: str
    wkt: str | None

    @abstractmethod
    def bounds(self, periodic: bool) -> Bounds:
        """Its outer edges. `periodic` says that x is a longitude."""

    @abstractmethod
    def layout(self) -> Layout:
        """Raises unless its cells are evenly spaced along x and y."""

    @abstractmethod
    def whole(self) -> np.ndarray:
        """Its values (rows, columns) in the order stored, with NaN where it has no data."""

    @abstractmethod
    def glance(self) -> np.ndarray:
        """The distinct values of cells from all over it."""

    @abstractmethod
    def _read(self, east: np.ndarray, north: np.ndarray, periodic: bool) -> np.ndarray:
        """At places in its own system, which broadcast."""

    def _is_periodic(self, lattice: Lattice) -> bool:
        return in_degrees(self.wkt) if self.wkt and lattice.wkt else lattice.is_periodic

    def at(self, east: np.ndarray, north: np.ndarray, lattice: Lattice) -> np.ndarray:
        """Its values at places in the lattice's system; NaN where it has none or does not reach."""
        places = transformed(east, north, lattice.wkt, self.wkt)
        return self._read(*places, self._is_periodic(lattice))

    def require_overlap(self, lattice: Lattice) -> None:
        periodic = self._is_periodic(lattice)
        own = self.bounds(periodic)
        wanted = Bounds.around(*transformed(*lattice.probes(), lattice.wkt, self.wkt))
        if not own.overlaps(wanted, periodic):
            raise ValueError(
                f"{self.what} does not reach the map, as they do not overlap: it covers {own}, "
                f"but the map's cells lie in {wanted}. {on_systems(self.wkt, lattice.wkt)}"
            )


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _applied(affine: Any, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return affine.a * x + affine.b * y + affine.c, affine.d * x + affine.e * y + affine.f


class FileRaster(Raster):
    """The first band of any file that GDAL reads. Only the parts in use are loaded."""

    def __init__(self, path: PathLike, what: str) -> None:
        self._path = Path(path)
        self.what = f"{what} ({path})"
        if not self._path.exists():
            raise FileNotFoundError(f"{what}: there is no file {path}.")
        with self._opened() as file:
            if not file.count:
                raise ValueError(
                    f"{self.what} holds several variables. Save one of them alone, or in Python "
                    "pass it as a DataArray."
                )
            if file.transform.is_identity:
                raise ValueError(
                    f"{self.what} has no coordinates and no CRS, so its cells cannot be placed. "
                    "Georeference it."
                )
            self.wkt = file.crs.to_wkt() if file.crs else None
            self.n_bands: int = file.count
            self.shape: tuple[int, int] = file.shape
            self._transform = file.transform

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with needing("geo"):
            import rasterio
        try:
            with rasterio.open(self._path) as file:
                yield file
        except rasterio.errors.RasterioIOError as error:
            raise ValueError(
                f"{self.what} cannot be read as a raster ({error}). Give a whole GeoTIFF."
            ) from error

    def _band(self, **part: Any) -> np.ndarray:
        with self._opened() as file:
            stored = file.read(1, masked=True, **part).astype(float).filled(np.nan)
            return stored * file.scales[0] + file.offsets[0]

    def bounds(self, periodic: bool) -> Bounds:
        height, width = self.shape
        return Bounds.around(*_applied(self._transform, *np.meshgrid([0, width], [0, height])))

    def layout(self) -> Layout:
        affine = self._transform
        if affine.b or affine.d:
            raise ValueError(f"{self.what} is rotated. Warp it so that its rows run east.")
        rows, columns = (np.arange(size) + 0.5 for size in self.shape)
        x, y = affine.c + affine.a * columns, affine.f + affine.e * rows
        return Layout(x, y, abs(affine.a), abs(affine.e))

    def whole(self) -> np.ndarray:
        return self._band()

    def glance(self) -> np.ndarray:
        values = self._band(out_shape=tuple(min(size, GLANCE) for size in self.shape))
        return np.unique(values[~np.isnan(values)])

    def _read(self, east: np.ndarray, north: np.ndarray, periodic: bool) -> np.ndarray:
        if periodic:
            west = self.bounds(periodic).west
            east = west + (east - west) % 360
        columns, rows = np.floor(_applied(~self._transform, east, north))
        height, width = self.shape
        values = np.full(rows.shape, np.nan)
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        places = np.flatnonzero(is_inside)
        rows, columns = rows[is_inside].astype(int), columns[is_inside].astype(int)
        for strip in spans(height, max(_CELLS_AT_ONCE // width, 1)):
            here = np.flatnonzero((rows >= strip.start) & (rows < strip.stop))
            if len(here):
                top, bottom = rows[here].min(), rows[here].max() + 1
                left, right = columns[here].min(), columns[here].max() + 1
                band = self._band(window=((top, bottom), (left, right)))
                values.flat[places[here]] = band[rows[here] - top, columns[here] - left]
        return values
