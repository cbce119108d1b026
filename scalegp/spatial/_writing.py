"""Writing a grid to a file."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

import numpy as np

from scalegp._runtime.extras import needing
from scalegp._runtime.files import PathLike, check_writable, is_stream, replacing
from scalegp.spatial._cells import Lattice
from scalegp.spatial._cf import with_cf_metadata
from scalegp.spatial._drawing import plot_map
from scalegp.spatial._layers import flat_layers, lattice_of
from scalegp.spatial._sidecars import metadata_file, remove_sidecars

if TYPE_CHECKING:
    from xarray import Dataset

Writer = Callable[["Dataset", Path], None]

# GDAL would otherwise keep a twentieth of the machine's memory in written blocks.
_CACHE_BYTES = 2**27


def _bands(grid: "Dataset") -> tuple[list[str], np.ndarray]:
    """Their names, and their values (bands, rows, columns) from the north-west."""
    layers = flat_layers(grid)
    return list(layers), np.stack([layer.values[::-1] for layer in layers.values()])


def _write_bands(
    lattice: Lattice, names: list[str], strips: Iterable[np.ndarray], path: Path
) -> None:
    """`strips` are runs of whole rows of the bands, from the north."""
    with needing("geo"):
        import rasterio
    edges = lattice.bounds
    height, width = lattice.shape
    profile = {
        "driver": "GTiff",
        "width": width,
        "height": height,
        "count": len(names),
        "crs": lattice.wkt,
        "transform": rasterio.Affine(
            lattice.x.step, 0, edges.west, 0, -lattice.y.step, edges.north
        ),
        "dtype": "float64",
        "nodata": np.nan,
        "compress": "deflate",
        "predictor": 3,  # the one for floating point
        "zlevel": 1,  # the last digits are noise, so more effort gains next to nothing
        "bigtiff": "if_safer",
    }
    # A system that GeoTIFF's keys cannot hold goes to the metadata file, which PAM writes.
    settings = rasterio.Env(GDAL_PAM_ENABLED=True, GDAL_CACHEMAX=_CACHE_BYTES)
    with settings, rasterio.open(path, "w", **profile) as file:
        file.descriptions = tuple(names)
        top = 0
        for strip in strips:
            file.write(strip, window=((top, top + strip.shape[1]), (0, width)))
            top += strip.shape[1]


def _write_geotiff(grid: "Dataset", path: Path) -> None:
    names, bands = _bands(grid)
    _write_bands(lattice_of(grid), names, [bands], path)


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
    _write_whole(partial(writer_for(path), grid), path)


def is_geotiff(path: PathLike) -> bool:
    return writer_for(path) is _write_geotiff


def write_strips(strips: Iterator["Dataset"], lattice: Lattice, path: PathLike) -> None:
    """A GeoTIFF, from runs of its rows that start in the north."""
    # They wait in a file that has no name, so a run that is killed meanwhile leaves nothing.
    folder = None if is_stream(path) else Path(path).resolve().parent
    with TemporaryFile(dir=folder) as waiting:
        n_strips = 0
        for strip in strips:
            names, bands = _bands(strip)
            np.save(waiting, bands)
            n_strips += 1
        waiting.seek(0)
        saved = (np.load(waiting) for _ in range(n_strips))
        _write_whole(partial(_write_bands, lattice, names, saved), path)


def _write_whole(write: Callable[[Path], None], path: PathLike) -> None:
    """The file and its metadata appear whole or not at all."""
    with replacing(path) as temporary:
        draft = metadata_file(temporary)
        try:
            write(temporary)
            metadata = draft.read_bytes() if draft.exists() else None
        finally:
            draft.unlink(missing_ok=True)
    # GDAL looks beside the name that it is given, which may be a link or the link's target.
    for name in {Path(path).absolute(), Path(path).resolve()}:
        remove_sidecars(name)
        if metadata is not None:
            with replacing(metadata_file(name)) as temporary:
                temporary.write_bytes(metadata)
