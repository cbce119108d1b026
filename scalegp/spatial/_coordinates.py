"""Which columns are coordinates, and the systems that they are in.

A coordinate reference system is passed around as well-known text (WKT), or as None if unknown.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from scalegp._data.arrays import check_inputs
from scalegp._data.extent import named_north_first
from scalegp._data.globe import embed
from scalegp._estimator.regressor import GPRegressor
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.devices import on_host
from scalegp._runtime.extras import needing

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

Column = int | str
# The names of the model's inputs that run east and north.
Labels = tuple[str, str]

_GRID_MAPPING_ATTRIBUTES = {"crs_wkt", "spatial_ref", "grid_mapping_name"}


def runs_east(name: object) -> bool:
    """Whether a name is one such as x, easting or lon."""
    return named_north_first("y", str(name))


def runs_north(name: object) -> bool:
    """Whether a name is one such as y, northing or lat."""
    return named_north_first(str(name), "x")


def column_index(column: Column, names: Sequence[str], count: int) -> int:
    """The position of a column given by name or position."""
    if column in names:
        return list(names).index(str(column))
    if isinstance(column, int | np.integer) and 0 <= column < count:
        return int(column)
    known = f"the names {list(names)} or " if len(names) else ""
    raise ValueError(f"There is no column {column!r}. Use {known}positions 0 to {count - 1}.")


def column_names(X: Any, columns: Sequence[Column] | None) -> list[str]:
    """The names of `columns` of X, the first two by default. An array has none."""
    names = list(getattr(X, "columns", ()))
    if columns is None or not names:
        return [str(name) for name in names[:2]]
    return [str(names[column_index(column, names, len(names))]) for column in columns]


def positions(X: Any, columns: Sequence[Column] | None, geographic: bool) -> np.ndarray:
    """Coordinates (n, k) from `columns` of X, the first two by default. On the globe, in km."""
    is_table = hasattr(X, "columns")
    if not is_table:
        X = np.asarray(on_host(X))
    if X.ndim != 2:
        raise ValueError(f"X must have one row per point, but has shape {X.shape}.")
    n_columns = X.shape[1]
    names = list(X.columns) if is_table else []
    if columns is None:
        columns = range(min(n_columns, 2))
    indices = [column_index(column, names, n_columns) for column in columns]
    chosen = X[[names[index] for index in indices]] if is_table else X[:, indices]
    checked = check_inputs(GPRegressor(), chosen, reset=True, geographic=geographic)
    return embed(as_tensor(checked), geographic).numpy()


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
    with needing("geo"):
        import rasterio
    return wkt is not None and rasterio.CRS.from_wkt(wkt).is_geographic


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


def unwrapped(longitudes: np.ndarray) -> np.ndarray:
    """Longitudes (n,) moved by whole turns, so that their widest gap lies outside their range."""
    wrapped = longitudes % 360
    ascending = np.sort(wrapped)
    gaps_before = np.diff(ascending, prepend=ascending[-1] - 360)
    start = ascending[gaps_before.argmax()]
    return np.where(wrapped < start, wrapped + 360, wrapped)


def _grid_mapping(grid: "Dataset | DataArray", what: str) -> dict[str, Any] | None:
    """The attributes of the variable that describes the system (CF conventions, section 5.6)."""
    import xarray

    layer: Any = grid
    variables: Any = grid.coords
    if isinstance(grid, xarray.Dataset):
        layer = next((one for one in grid.data_vars.values() if one.ndim > 1), grid)
        variables = grid.variables
    name = (layer.encoding | layer.attrs).get("grid_mapping", "").partition(":")[0]
    for variable in [variables[name]] if name in variables else variables.values():
        if _GRID_MAPPING_ATTRIBUTES & variable.attrs.keys():
            return variable.attrs
    if not name or name in variables or "crs" in grid.attrs:
        return None
    # By default xarray leaves it behind when one variable is taken from a file.
    raise ValueError(
        f"{what} names the grid mapping {name!r} as its coordinate system, but has lost it. Open "
        'its file with decode_coords="all", or delete its attribute grid_mapping.'
    )


def wkt_of(grid: "Dataset | DataArray", what: str) -> str | None:
    """The system that a grid or raster is labelled with, if any."""
    with needing("geo"):
        import pyproj
    mapping = _grid_mapping(grid, what)
    if mapping is None:
        crs = grid.attrs.get("crs")
        return checked_wkt(crs, geographic=False) if isinstance(crs, str) and crs else None
    try:
        wkt = mapping.get("crs_wkt", mapping.get("spatial_ref"))
        return wkt or pyproj.CRS.from_cf(mapping).to_wkt()
    except (KeyError, pyproj.exceptions.CRSError) as error:
        raise ValueError(
            f"{what} has a grid mapping that cannot be read ({error}). Give it a crs_wkt."
        ) from error
