"""Coordinate reference systems, which are passed around as well-known text (WKT)."""

from typing import TYPE_CHECKING, Any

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
            "model's own coordinates and does not reproject them, so leave it out."
        )
    return str(system.to_wkt())


def in_degrees(wkt: str | None) -> bool:
    """Whether the coordinates are longitude and latitude."""
    if wkt is None:
        return False
    with needing("geo"):
        import rasterio
    return bool(rasterio.CRS.from_wkt(wkt).is_geographic)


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
    return None
