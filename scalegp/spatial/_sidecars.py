"""The files that GIS programs keep beside a raster, and may trust over the raster itself."""

from pathlib import Path

from scalegp._runtime.extras import needing

# Metadata, overviews and masks, each added to the raster's whole name.
_ADDED_ENDINGS = (".aux.xml", ".aux", ".ovr", ".ovr.aux.xml", ".msk", ".msk.ovr", ".msk.aux.xml")
_WORLD_FILES = {".tif": (".tfw", ".tifw"), ".tiff": (".tfw", ".tiffw"), ".png": (".pgw", ".pngw")}


def metadata_file(raster: Path) -> Path:
    """Where GDAL keeps what the raster's format cannot hold."""
    return raster.with_name(raster.name + ".aux.xml")


def _read_with(raster: Path) -> list[str]:
    """The names of the files that GDAL reads as part of a GeoTIFF."""
    with needing("geo"):
        import rasterio
    with rasterio.open(raster) as file:
        return [Path(name).name for name in file.files]


def remove_sidecars(raster: Path) -> None:
    """Delete what described an earlier file of this name, and nothing that serves another file."""
    suffix = raster.suffix.lower()
    # The files that share the raster's stem, with the rest of their names.
    endings = {
        file: file.name.removeprefix(raster.stem)
        for file in raster.parent.iterdir()
        if file.name.startswith(raster.stem + ".") and file != raster and file.is_file()
    }
    own_endings = [(raster.suffix + added).lower() for added in _ADDED_ENDINGS]
    own_endings += _WORLD_FILES.get(suffix, ())
    others = {}
    for file, ending in endings.items():
        if ending.lower() in own_endings:
            file.unlink()
        else:
            others[file] = ending.lower()

    # These two endings do not say whose they are: map.wld may place map.jpg.
    has_namesake = any(ending not in (".wld", ".aux") for ending in others.values())
    for file, ending in others.items():
        stale_world_file = ending == ".wld" and suffix in _WORLD_FILES and not has_namesake
        may_be_overviews = ending == ".aux" and suffix in (".tif", ".tiff")
        if stale_world_file or (may_be_overviews and file.name in _read_with(raster)):
            file.unlink()
