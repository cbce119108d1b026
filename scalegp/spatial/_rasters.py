"""Writing a grid to a file."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from scalegp._runtime.extras import needing
from scalegp._runtime.files import PathLike, check_writable, replacing
from scalegp.spatial._cf import with_cf_metadata
from scalegp.spatial._crs import wkt_of
from scalegp.spatial._drawing import plot_map
from scalegp.spatial._layers import flat_layers, outer_edges
from scalegp.spatial._sidecars import metadata_file, remove_sidecars

if TYPE_CHECKING:
    from xarray import Dataset

Writer = Callable[["Dataset", Path], None]


def _write_geotiff(grid: "Dataset", path: Path) -> None:
    with needing("geo"):
        import rasterio
    layers = flat_layers(grid)
    west, east = outer_edges(grid["x"])
    south, north = outer_edges(grid["y"])
    width, height = grid.sizes["x"], grid.sizes["y"]
    # A GeoTIFF's rows run from the north.
    transform = rasterio.Affine((east - west) / width, 0, west, 0, (south - north) / height, north)
    bands = np.stack([layer.values[::-1] for layer in layers.values()])
    profile = {
        "driver": "GTiff",
        "width": width,
        "height": height,
        "count": len(bands),
        "crs": wkt_of(grid),
        "transform": transform,
        "dtype": "float64",
        "nodata": np.nan,
        "compress": "deflate",
        "predictor": 3,  # the one for floating point
        "bigtiff": "if_safer",
    }
    # A system that GeoTIFF's keys cannot hold goes to the metadata file, which PAM writes.
    with rasterio.Env(GDAL_PAM_ENABLED=True), rasterio.open(path, "w", **profile) as file:
        file.write(bands)
        file.descriptions = tuple(layers)


def _write_netcdf(grid: "Dataset", path: Path) -> None:
    with_cf_metadata(grid).to_netcdf(path)


def _write_picture(grid: "Dataset", path: Path) -> None:
    from scalegp._plots.figures import save_and_close

    save_and_close(plot_map(grid), path)


_WRITERS: dict[str, Writer] = {
    ".tif": _write_geotiff,
    ".tiff": _write_geotiff,
    ".nc": _write_netcdf,
    ".png": _write_picture,
}


def writer_for(path: PathLike) -> Writer:
    """Raises now, not after long work, if a grid cannot go to `path`."""
    check_writable(path)
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS:
        raise ValueError(f"Cannot write {path}: end its name in .tif (GeoTIFF), .nc or .png.")
    return _WRITERS[suffix]


def write_grid(grid: "Dataset", path: PathLike) -> None:
    """Write a grid atomically, by the path's ending: GeoTIFF (.tif), NetCDF (.nc) or .png.

    A GeoTIFF has one named band for each layer. If it cannot hold the coordinate system, that goes
    to `path` + ".aux.xml". An earlier map's overviews, masks, statistics and world files are
    removed.
    """
    write = writer_for(path)
    with replacing(path) as temporary:
        draft = metadata_file(temporary)
        try:
            write(grid, temporary)
            metadata = draft.read_bytes() if draft.exists() else None
        finally:
            draft.unlink(missing_ok=True)
    # GDAL looks beside the name that it is given, which may be a link or the link's target.
    for name in {Path(path).absolute(), Path(path).resolve()}:
        remove_sidecars(name)
        if metadata is not None:
            with replacing(metadata_file(name)) as temporary:
                temporary.write_bytes(metadata)
