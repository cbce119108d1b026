"""The metadata that the CF conventions ask of a NetCDF map (version 1.8, section 5.6)."""

import re
from typing import TYPE_CHECKING, Any

from scalegp._runtime.extras import needing
from scalegp.spatial._crs import GRID_MAPPING, wkt_of

if TYPE_CHECKING:
    from pyproj import CRS
    from xarray import Dataset

_CF_PARAMETERS = {
    "Latitude of natural origin": "latitude_of_projection_origin",
    "Longitude of natural origin": "longitude_of_projection_origin",
    "Scale factor at natural origin": "scale_factor_at_projection_origin",
    "False easting": "false_easting",
    "False northing": "false_northing",
}


def _grid_mapping(system: "CRS") -> dict[str, Any]:
    """The attributes that name a system's projection, and give its parameters and ellipsoid."""
    attributes = system.to_cf()
    horizontal = system.to_2d()
    if horizontal.is_bound:
        horizontal = horizontal.source_crs or horizontal
    projection = horizontal.coordinate_operation
    datum = horizontal.geodetic_crs
    if "grid_mapping_name" in attributes or projection is None or datum is None:
        return attributes
    # CF's list lacks some projections. As in GDAL's "oblique_stereographic", the name is then the
    # method's own, and `crs_wkt` remains the full definition.
    attributes = datum.to_cf() | attributes
    attributes["grid_mapping_name"] = re.sub(r"\W+", "_", projection.method_name).strip("_").lower()
    for parameter in projection.params:
        if parameter.name in _CF_PARAMETERS:
            attributes[_CF_PARAMETERS[parameter.name]] = parameter.value
    return attributes


def _axis_attributes(system: "CRS", name: str) -> dict[str, str]:
    """The standard name and the units of the coordinate "x" or "y"."""
    axes = system.cs_to_cf()
    if not system.is_geographic:
        # Its axes may run west or south, and in either order, but they share their unit.
        return {"standard_name": f"projection_{name}_coordinate", "units": axes[0]["units"]}
    axis = next(axis for axis in axes if axis["axis"] == name.upper())
    return {"standard_name": axis["standard_name"], "units": axis["units"]}


def _describe_system(grid: "Dataset", wkt: str) -> None:
    """Add the grid mapping and the coordinates' units, and point each layer to the mapping."""
    with needing("geo"):
        from pyproj import CRS
    system = CRS.from_wkt(wkt)
    attributes = _grid_mapping(system) | {"crs_wkt": wkt, "spatial_ref": wkt}
    grid.coords[GRID_MAPPING] = ((), 0, attributes)

    for name in ("x", "y"):
        grid[name].attrs.update(_axis_attributes(system, name))

    for layer in grid.data_vars.values():
        if {"y", "x"} <= set(layer.dims):
            layer.encoding.pop("grid_mapping", None)
            layer.attrs["grid_mapping"] = GRID_MAPPING


def with_cf_metadata(grid: "Dataset") -> "Dataset":
    """A copy of the grid to write as NetCDF, which shares its values."""
    # GDAL takes the last two dimensions as rows and columns.
    grid = grid.transpose(..., "y", "x", missing_dims="ignore").copy()
    grid.attrs.setdefault("Conventions", "CF-1.8")
    for coordinate in grid.coords.values():
        coordinate.encoding["_FillValue"] = None
    wkt = wkt_of(grid)
    if wkt is not None:
        _describe_system(grid, wkt)
    return grid
