"""Polygons, from GeoJSON (RFC 7946) or from anything with `__geo_interface__`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from scalegp._table.scaling import EARTH_RADIUS_KM
from scalegp.spatial._cells import (
    Bounds,
    Lattice,
    checked_wkt,
    geo,
    in_degrees,
    on_systems,
    transformed,
    unwrapped,
)
from scalegp.spatial._rasters import is_path

_GEOJSON_ENDINGS = (".geojson", ".json")
# An edge is straight in its own system only. To change system, it is cut into pieces no longer than
# this share of the polygon's size.
_LONGEST_PIECE = 1 / 200


def _valid(shape: Any) -> Any:
    """Clipping needs rings that do not cross or touch themselves."""
    if shape.is_valid:
        return shape
    return geo("shapely").make_valid(shape, method="structure", keep_collapsed=False)


@dataclass(frozen=True)
class Polygon:
    """One region: a shapely `shape` of one or more parts, in the system `wkt`."""

    shape: Any
    wkt: str | None

    @classmethod
    def of_box(cls, box: Bounds, wkt: str | None) -> "Polygon":
        return cls(geo("shapely").box(*box), wkt)

    @property
    def bounds(self) -> Bounds:
        return Bounds(*self.shape.bounds)

    def _mapped(self, function: Any) -> Any:
        """The shape under a function of x and y, which may bend its edges."""
        pieces = self.shape.segmentize(_LONGEST_PIECE * self.bounds.sides.max())
        return _valid(geo("shapely").transform(pieces, function, interleaved=False))

    def in_system(self, wkt: str | None) -> "Polygon":
        def moved(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            east, north = transformed(x, y, self.wkt, wkt)
            if np.isnan(east + north).any():
                raise ValueError(
                    f"A polygon over {self.bounds} reaches beyond the map's coordinate system. "
                    "Clip it, or check its CRS."
                )
            return np.unwrap(east, period=360) if in_degrees(wkt) else east, north

        has_other_system = self.wkt and wkt and self.wkt != wkt
        return Polygon(self._mapped(moved) if has_other_system else self.shape, wkt)

    def within(self, box: Bounds, periodic: bool) -> list["Polygon"]:
        """Its parts in the box. If x is a longitude, they are moved to the box's turn."""
        shapely = geo("shapely")
        parts = []
        for turn in (0, -360, 360) if periodic else (0,):
            edges = np.add(box, [turn, 0, turn, 0])
            part = shapely.clip_by_rect(self.shape, *edges)
            if part.area > 0:
                parts.append(Polygon(shapely.affinity.translate(part, -turn), self.wkt))
        return parts

    def area(self, on_globe: bool = False) -> float:
        """In squared units of the coordinates; or for degrees `on_globe`, in square km."""
        if not on_globe:
            return self.shape.area
        equal_area = self._mapped(lambda lon, lat: (np.radians(lon), np.sin(np.radians(lat))))
        return EARTH_RADIUS_KM**2 * equal_area.area


def are_polygons(given: Any) -> bool:
    """Whether it is GeoJSON in any form, as opposed to a raster, points or a collection."""
    if is_path(given):
        return Path(given).suffix.lower() in _GEOJSON_ENDINGS
    is_geojson = isinstance(given, Mapping) and isinstance(given.get("type"), str)
    return is_geojson or hasattr(given, "__geo_interface__")


def _polygon(geometry: Mapping[str, Any] | None, wkt: str | None) -> Polygon:
    kind = geometry and geometry["type"]
    if kind not in ("Polygon", "MultiPolygon"):
        raise ValueError(f"it has a geometry of the type {kind}")
    shapely = geo("shapely")
    shape = _valid(shapely.force_2d(shapely.geometry.shape(geometry)))
    if not shape.area > 0:
        raise ValueError("one of its polygons has no area")
    return Polygon(shape, wkt)


def _name(feature: Mapping[str, Any]) -> Any:
    properties = {key.casefold(): value for key, value in (feature.get("properties") or {}).items()}
    return properties.get("name", feature.get("id"))


def read_polygons(given: Any, what: str) -> list[tuple[Any, Polygon]]:
    """Each feature, with its name or id if it has one."""
    bad_shape = geo("shapely").errors.ShapelyError
    try:
        if is_path(given):
            what = f"{what} ({given})"
            given = json.loads(Path(given).read_bytes())
        contents = getattr(given, "__geo_interface__", given)
        crs = getattr(given, "crs", None)
        if contents.get("crs"):
            crs = contents["crs"]["properties"]["name"]
        wkt = checked_wkt(crs, geographic=False)
        found = [
            (_name(feature), _polygon(feature.get("geometry", feature), wkt))
            for feature in contents.get("features", [contents])
        ]
        if not found:
            raise ValueError("it has no features")
    except (AttributeError, LookupError, TypeError, ValueError, bad_shape) as error:
        raise ValueError(f"{what} must be GeoJSON of polygons, but is not: {error}.") from error
    return found


def _near(polygons: list[Polygon], lattice: Lattice) -> list[Polygon]:
    """Their parts on and around the lattice, in its system, which may fail far from it."""
    parts = []
    for wkt in {polygon.wkt for polygon in polygons}:
        probes = transformed(*lattice.probes(), lattice.wkt, wkt)
        east, north = (np.ravel(one) for one in np.broadcast_arrays(*probes))
        east = east[~np.isnan(east)]
        if len(east) == 0:
            continue
        periodic = lattice.is_periodic_in(wkt)
        if periodic and not lattice.is_periodic:
            east = unwrapped(east)
            east -= 360 * np.round(east.mean() / 360)
        box = Bounds.around(east, north).widened(0.25)
        parts += [part for one in polygons if one.wkt == wkt for part in one.within(box, periodic)]
    return [part.in_system(lattice.wkt) for part in parts]


def _overlap(polygons: list[Polygon], lattice: Lattice) -> bool:
    parts = _near(polygons, lattice)
    return any(part.bounds.overlaps(lattice.bounds, lattice.is_periodic) for part in parts)


def _with_systems(polygons: list[Polygon], lattice: Lattice) -> list[Polygon]:
    """Those that name no system are in degrees if their numbers allow, or else in the lattice's."""
    edges = np.array([one.shape.bounds for one in polygons if one.wkt is None]).reshape(-1, 2)
    if lattice.wkt is None or (np.abs(edges) > [360, 90.001]).any():
        return polygons
    degrees = checked_wkt(None, geographic=True)
    standard = [replace(polygon, wkt=polygon.wkt or degrees) for polygon in polygons]
    # On a plot this small, the map's own coordinates look like degrees too.
    is_small = np.abs(lattice.bounds).max() <= 360
    return polygons if is_small and not _overlap(standard, lattice) else standard


def placed(polygons: list[Polygon], lattice: Lattice, what: str, *, clip: bool) -> list[Polygon]:
    """In the lattice's system, whose area some must overlap.

    With `clip` the lattice is a map, and only their parts near it are kept. Otherwise it is the
    area of the data, and each stays whole.
    """
    found = _with_systems(polygons, lattice)
    if not _overlap(found, lattice):
        remedy = on_systems(found[0].wkt, lattice.wkt)
        if found[0].wkt != polygons[0].wkt:
            remedy = 'GeoJSON is in degrees, unless its member "crs" names another system.'
        raise ValueError(
            f"{what} does not overlap the {'map' if clip else 'data'}: it starts at "
            f"{found[0].bounds}, against {lattice.bounds}. {remedy}"
        )
    return _near(found, lattice) if clip else [one.in_system(lattice.wkt) for one in found]


def cells_within(polygons: list[Polygon], lattice: Lattice, touched: bool = False) -> np.ndarray:
    """Which cells (rows, columns) have their centre in a polygon, or else are `touched` by one."""
    from rasterio.features import geometry_mask

    box, periodic = lattice.bounds, lattice.is_periodic
    shapes = [
        part.shape
        for polygon in polygons
        if polygon.bounds.overlaps(box, periodic)
        for part in polygon.within(box, periodic)
    ]
    if not shapes:
        return np.zeros(lattice.shape, bool)
    return geometry_mask(shapes, lattice.shape, lattice.affine, touched, invert=True)[::-1]
