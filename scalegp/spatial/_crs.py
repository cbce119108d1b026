"""Coordinate reference systems, which are passed around as well-known text (WKT)."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from scalegp._runtime.extras import needing

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

GRID_MAPPING = "spatial_ref"


def checked_wkt(crs: Any, geographic: bool) -> str | None:
    """The system that the user names, or else EPSG:4326 for a geographic model."""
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
            "model's own coordinates, so leave it out. For a projected map, give a template."
        )
    return str(system.to_wkt())


@lru_cache(maxsize=16)
def in_degrees(wkt: str | None) -> bool:
    """Whether the coordinates are longitude and latitude."""
    if wkt is None:
        return False
    with needing("geo"):
        import rasterio
    return bool(rasterio.CRS.from_wkt(wkt).is_geographic)


@lru_cache(maxsize=16)
def _transformer(source: str, target: str) -> Any:
    """None if the two are one system."""
    with needing("geo"):
        from pyproj import CRS, Transformer
    if CRS(source).equals(target, ignore_axis_order=True):
        return None
    return Transformer.from_crs(source, target, always_xy=True)


def transformed(
    east: np.ndarray, north: np.ndarray, source: str | None, target: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Places in the `target` system, or NaN where it has none. An unknown system is the other."""
    transformer = _transformer(source, target) if source and target and source != target else None
    if transformer is None:
        return east, north
    moved = np.array(transformer.transform(*np.broadcast_arrays(east, north)))
    moved[np.isinf(moved)] = np.nan
    return moved[0], moved[1]


def on_systems(own: str | None, of_model: str | None) -> str:
    """What to do about a raster or polygon, in the system `own`, that lies in the wrong place."""
    if of_model is None:
        return (
            "If it is in another coordinate system, the model's CRS is needed too: give it as "
            "crs=, or --crs on the command line."
        )
    if own is None:
        return "It has no CRS, and needs one if it is in another coordinate system. Give it one."
    return "Check its CRS, and that the model's is the right one."


def wkt_of(grid: "Dataset | DataArray") -> str | None:
    """The system that a grid or raster is labelled with, if any."""
    import xarray

    # Other programs give the grid mapping other names, such as "crs". Read back from a file, it
    # may be among a Dataset's data.
    variables = grid.variables if isinstance(grid, xarray.Dataset) else grid.coords
    for variable in variables.values():
        wkt = variable.attrs.get("crs_wkt", variable.attrs.get("spatial_ref"))
        if wkt is not None:
            return wkt
    # Older readers of rasters keep it as an attribute.
    crs = grid.attrs.get("crs")
    return checked_wkt(crs, geographic=False) if isinstance(crs, str) and crs else None
