"""Writing a grid to a file, whole or not at all, with the sidecar files that a GIS keeps by it."""

import os
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any

import numpy as np

from scalegp._runtime.files import PathLike, check_writable, is_stream, replacing
from scalegp.spatial._cells import Lattice, geo, wkt_of
from scalegp.spatial._layers import describe_system, flat_layers, lattice_of, plot_map
from scalegp.spatial._rasters import is_path

if TYPE_CHECKING:
    from xarray import Dataset

GEOTIFF_ENDINGS = (".tif", ".tiff")
# GDAL would otherwise keep a twentieth of the machine's memory in blocks.
_CACHE_BYTES = 2**27
# Metadata, overviews and masks, each added to the raster's whole name.
_SIDECAR_ENDINGS = (".aux.xml", ".ovr", ".ovr.aux.xml", ".msk", ".msk.ovr", ".msk.aux.xml")


@contextmanager
def _inspecting(path: PathLike) -> Iterator[Any]:
    with warnings.catch_warnings(action="ignore"), geo("rasterio").open(path) as file:
        yield file


def _sidecar_names(raster: Path) -> set[str]:
    """In lower case. A world file replaces the raster's ending, so two rasters may share one."""
    name, stem, ending = raster.name.lower(), raster.stem.lower(), raster.suffix.lower()
    world_endings = [f"{ending[:2]}{ending[-1:]}w", f"{ending}w", ".wld"] if ending != ".nc" else []
    return {name + added for added in _SIDECAR_ENDINGS} | {stem + one for one in world_endings}


def _holds_overviews_of(file: Path, raster: Path) -> bool:
    """An .aux file names the raster that it belongs to."""
    if file.suffix.lower() == ".aux":
        with suppress(OSError), _inspecting(file) as overviews:
            return overviews.tags(ns="HFA").get("HFA_DEPENDENT_FILE") == raster.name
    return False


def _names_of(path: PathLike) -> set[Path]:
    """GDAL looks beside the name that it is given, which may be a link or the link's target."""
    return {Path(path).parent.resolve() / Path(path).name, Path(path).resolve()}


def _stale_sidecars(path: PathLike) -> Iterator[Path]:
    """What described an earlier file of this name, and can serve no other file."""
    for raster in () if is_stream(path) else _names_of(path):
        files = [
            file
            for file in raster.parent.iterdir()
            if file.name.lower().startswith(raster.stem.lower()) and file.is_file()
        ]
        own = _sidecar_names(raster)
        sidecars = [f for f in files if f.name.lower() in own or _holds_overviews_of(f, raster)]
        others = set(files) - {raster, *sidecars}
        shared = {name for other in others for name in _sidecar_names(other)}
        yield from (file for file in sidecars if file.name.lower() not in shared)


def check_output(path: PathLike, inputs: Iterable[Any] = ()) -> None:
    """Raise now, not after long work, if a grid cannot go to `path` or would harm an input file."""
    check_writable(path)
    if Path(path).suffix.lower() not in (*GEOTIFF_ENDINGS, ".nc", ".png"):
        raise ValueError(f"Cannot write {path}: end its name in .tif (GeoTIFF), .nc or .png.")
    for source in filter(os.path.isfile, filter(is_path, inputs)):
        parts = [source]
        with suppress(OSError), _inspecting(source) as file:
            parts += filter(os.path.isfile, file.files)
        replaced = filter(os.path.isfile, [Path(path), *_stale_sidecars(path)])
        if any(os.path.samefile(old, part) for old in replaced for part in parts):
            raise ValueError(f"Writing {path} would destroy an input, {source}. Give another name.")


def _bands(grid: "Dataset") -> tuple[list[str], np.ndarray]:
    """Their names, and their values (bands, rows, columns) from the north-west."""
    layers = flat_layers(grid)
    return list(layers), np.stack([layer.values[::-1] for layer in layers.values()])


def _write_geotiff(
    lattice: Lattice, names: list[str], strips: Iterable[np.ndarray], path: Path
) -> None:
    """`strips` are runs of whole rows of the bands, from the north."""
    rasterio = geo("rasterio")
    height, width = lattice.shape
    profile = {
        "driver": "GTiff",
        "width": width,
        "height": height,
        "count": len(names),
        "crs": lattice.wkt,
        "transform": lattice.affine,
        "dtype": "float64",
        "nodata": np.nan,
        "compress": "deflate",
        "predictor": 3,  # the one for floating point
        "zlevel": 1,  # the last digits are noise, so more effort gains next to nothing
        "bigtiff": "if_safer",
    }
    checksums, top = {}, 0
    # A system that GeoTIFF's keys cannot hold goes to the metadata file, which PAM writes.
    with rasterio.Env(GDAL_PAM_ENABLED=True, GDAL_CACHEMAX=_CACHE_BYTES):
        with rasterio.open(path, "w", **profile) as file:
            file.descriptions = tuple(names)
            for strip in strips:
                window = ((top, top + strip.shape[1]), (0, width))
                values = np.ascontiguousarray(strip, float)
                file.write(values, window=window)
                checksums[window] = zlib.crc32(values.data)
                top += strip.shape[1]
        # GDAL raises no error for what it fails to write as it closes a file.
        with _inspecting(path) as file:
            is_labelled = list(file.descriptions) == names and bool(file.crs) == bool(lattice.wkt)
            found = {window: zlib.crc32(file.read(window=window)) for window in checksums}
    if not is_labelled or found != checksums:
        raise OSError("it does not read back as it was written")


def _write_netcdf(grid: "Dataset", path: Path) -> None:
    # GDAL takes the last two dimensions as rows and columns.
    grid = grid.transpose(..., "y", "x", missing_dims="ignore").copy()
    for coordinate in grid.coords.values():
        coordinate.encoding["_FillValue"] = None
    describe_system(grid, wkt_of(grid, "The grid"))
    grid.to_netcdf(path)


def _write_picture(grid: "Dataset", path: Path) -> None:
    from scalegp._plots import save_and_close

    save_and_close(plot_map(grid), path)


def _write_whole(write: Callable[[Path], None], path: PathLike) -> None:
    """Nothing is replaced until the file and its metadata have both been written."""
    with ExitStack() as metadata_files:
        with replacing(path) as temporary:
            try:
                write(temporary)
            except OSError as error:
                raise OSError(
                    f"Cannot write {path}, which is left as it was. Check that the disk has room. "
                    f"The cause: {error}"
                ) from error
            metadata = Path(f"{temporary}.aux.xml")
            for name in _names_of(path) if metadata.exists() and not is_stream(path) else ():
                shutil.copyfile(
                    metadata, metadata_files.enter_context(replacing(f"{name}.aux.xml"))
                )
        for file in list(_stale_sidecars(path)):
            file.unlink(missing_ok=True)


def write_grid(grid: "Dataset", path: PathLike) -> None:
    """Write a grid atomically, by the path's ending: GeoTIFF (.tif), NetCDF (.nc) or .png.

    A GeoTIFF has one named band for each layer. If it cannot hold the coordinate system, that goes
    to `path` + ".aux.xml". An earlier map's overviews, masks, statistics and world files are
    removed, unless another file may share them.
    """
    check_output(path)
    ending = Path(path).suffix.lower()
    if ending in GEOTIFF_ENDINGS:
        names, bands = _bands(grid)
        lattice = lattice_of(grid, wkt_of(grid, "The grid"))
        _write_whole(partial(_write_geotiff, lattice, names, [bands]), path)
    else:
        _write_whole(partial(_write_netcdf if ending == ".nc" else _write_picture, grid), path)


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
        _write_whole(partial(_write_geotiff, lattice, names, saved), path)
