"""Polygons, from GeoJSON or from anything with `__geo_interface__`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from scalegp._data.globe import EARTH_RADIUS_KM
from scalegp.spatial._cells import Bounds, Lattice
from scalegp.spatial._crs import checked_wkt, on_systems, transformed
from scalegp.spatial._rasters import is_path

GEOJSON_ENDINGS = (".geojson", ".json")
_DEGREES = Bounds(-180, -90, 360, 90)


@dataclass(frozen=True)
class Polygon:
    """One region. Each of its `parts` is an outer ring (k, 2), followed by those of any holes."""

    parts: list[list[np.ndarray]]
    wkt: str | None = None

    @classmethod
    def of_box(cls, box: Bounds, wkt: str | None) -> "Polygon":
        xs = [box.west, box.east, box.east, box.west, box.west]
        ys = [box.south, box.south, box.north, box.north, box.south]
        return cls([[np.column_stack([xs, ys])]], wkt)

    @property
    def bounds(self) -> Bounds:
        return Bounds.around(*np.vstack([rings[0] for rings in self.parts]).T)

    def in_system(self, wkt: str | None) -> "Polygon":
        def moved(ring: np.ndarray) -> np.ndarray:
            return np.column_stack(transformed(ring[:, 0], ring[:, 1], self.wkt, wkt))

        return Polygon([list(map(moved, rings)) for rings in self.parts], wkt)

    def area(self, on_globe: bool = False) -> float:
        """In squared units of the coordinates; or for degrees `on_globe`, in square km."""
        total = 0.0
        for rings in self.parts:
            outer, *holes = (_area_within(ring, on_globe) for ring in rings)
            total += outer - sum(holes)
        return total


def _area_within(ring: np.ndarray, on_globe: bool) -> float:
    """By Green's theorem, with sides that are straight in the coordinates."""
    x, y = ring.T
    widths, rises = np.roll(x, -1) - x, np.roll(y, -1) - y
    if not on_globe:
        return abs(float(widths @ (y - y[0] + rises / 2)))
    mean_sines = np.sin(np.radians(y + rises / 2)) * np.sinc(rises / 360)
    return EARTH_RADIUS_KM**2 * abs(float(np.radians(widths) @ mean_sines))


def are_polygons(given: Any) -> bool:
    """Whether it is GeoJSON in any form, as opposed to a raster, points or a collection."""
    if is_path(given):
        return Path(given).suffix.lower() in GEOJSON_ENDINGS
    is_geojson = isinstance(given, Mapping) and isinstance(given.get("type"), str)
    return is_geojson or hasattr(given, "__geo_interface__")


def _polygon(geometry: Mapping[str, Any] | None, wkt: str | None) -> Polygon:
    kind = geometry and geometry["type"]
    if geometry is None or kind not in ("Polygon", "MultiPolygon"):
        raise ValueError(f"it has a geometry of the type {kind}")
    parts = [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]
    polygon = Polygon([[np.array(ring, float)[:, :2] for ring in rings] for rings in parts], wkt)
    if not polygon.area() > 0:
        raise ValueError("one of its polygons has no area")
    return polygon


def _name(feature: Mapping[str, Any]) -> Any:
    properties = {key.casefold(): value for key, value in (feature.get("properties") or {}).items()}
    return properties.get("name", feature.get("id"))


def read_polygons(given: Any, what: str) -> list[tuple[Any, Polygon]]:
    """Each feature, with its name or id if it has one."""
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
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{what} must be GeoJSON of polygons, but is not: {error}.") from error
    return found


def placed(polygons: list[Polygon], lattice: Lattice, what: str, beside: str) -> list[Polygon]:
    """In the lattice's system, whose area some must overlap. `beside` names that area.

    GeoJSON that names no system is meant to be in degrees, but is as often in the survey's own.
    """

    def any_overlap(candidates: list[Polygon]) -> bool:
        return any(one.bounds.overlaps(lattice.bounds, lattice.is_periodic) for one in candidates)

    found = [polygon.in_system(lattice.wkt) for polygon in polygons]
    could_be_degrees = all(one.wkt is None and _DEGREES.holds(one.bounds) for one in polygons)
    if not any_overlap(found) and could_be_degrees and lattice.wkt:
        degrees = checked_wkt(None, geographic=True)
        found = [replace(polygon, wkt=degrees).in_system(lattice.wkt) for polygon in polygons]
    if not any_overlap(found):
        raise ValueError(
            f"{what} does not overlap {beside}: it starts at {polygons[0].bounds}, against "
            f"{lattice.bounds}. {on_systems(polygons[0].wkt, lattice.wkt)}"
        )
    return found


def cells_within(polygons: list[Polygon], lattice: Lattice, touched: bool = False) -> np.ndarray:
    """Which cells (rows, columns) have their centre in a polygon, or else are `touched` by one."""
    from rasterio import Affine, features

    edges = lattice.bounds
    turns = (0, -360, 360) if lattice.is_periodic else (0,)
    shapes = [
        {
            "type": "Polygon",
            "coordinates": [(ring + np.array([turn, 0])).tolist() for ring in rings],
        }
        for polygon in polygons
        for turn in turns
        if polygon.bounds.shifted(turn).overlaps(edges, periodic=False)
        for rings in polygon.parts
    ]
    if not shapes:
        return np.zeros(lattice.shape, bool)
    from_north = Affine(lattice.x.step, 0, edges.west, 0, -lattice.y.step, edges.north)
    return features.geometry_mask(shapes, lattice.shape, from_north, touched, invert=True)[::-1]
