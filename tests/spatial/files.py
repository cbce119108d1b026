"""Rasters and polygons as other programs write them."""

import resource
from contextlib import contextmanager

import numpy as np
import rasterio


def write_raster(path, values, west, north, step, crs=None, nodata=None):
    """`values` (rows, columns) start in the north."""
    height, width = values.shape
    transform = rasterio.Affine(step, 0, west, 0, -step, north)
    profile = {"width": width, "height": height, "count": 1, "dtype": values.dtype}
    with rasterio.open(
        path, "w", "GTiff", crs=crs, transform=transform, nodata=nodata, **profile
    ) as file:
        file.write(values, 1)
    return path


def read_bands(path):
    with rasterio.open(path) as file:
        return dict(zip(file.descriptions, file.read(), strict=True))


def box(west, south, east, north):
    ring = [[west, south], [east, south], [east, north], [west, north], [west, south]]
    return {"type": "Polygon", "coordinates": [np.array(ring, float).tolist()]}


def collection(**geometries):
    features = [
        {"type": "Feature", "properties": {"name": name}, "geometry": geometry}
        for name, geometry in geometries.items()
    ]
    return {"type": "FeatureCollection", "features": features}


@contextmanager
def file_size_limit(n_bytes):
    """A write beyond it fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
