"""Block kriging: the mean of y over a region, from points with the weights w.

    mean = w' E[y],      variance = w' C w

C is the covariance of what y is expected to be at each point, given the latent function there. The
nugget averages out over a region, and so is no part of it (Chilès and Delfiner, 2012, 3.5).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from scalegp._estimator.regressor import GPRegressor
from scalegp._model.fitted import FittedModel
from scalegp._outputs.model import SeveralOutputs
from scalegp._runtime.memory import spans
from scalegp._runtime.progress import Progress
from scalegp.likelihoods._predictive import Predictive
from scalegp.spatial._positions import Column
from scalegp.spatial._regions import Region, Regions

# C is formed whole up to so many points. A model that keeps more rows than that takes fewer, as
# scattered points then have many different neighbours.
_POINTS_AT_ONCE = 4000
_MANY_ROWS = 20_000
_POINTS_AMONG_MANY_ROWS = 1100
# Beyond, C is summed within so many tiles; and between tiles, over a sample of so many points.
_SAMPLED_TILES = 6
_FAR_POINTS = 2000
_FAR_POINTS_AMONG_MANY_ROWS = 250
_TWINS_AT_ONCE = 64


def _without_nugget(law: Predictive, latent: np.ndarray) -> np.ndarray:
    """C (m, m). Its diagonal is the covariance of two observations at one point."""
    variances = []
    for part in spans(len(latent), _TWINS_AT_ONCE):
        twice = np.tile(np.arange(part.start, part.stop), 2)
        of_twins = law.take(twice).covariance(latent[np.ix_(twice, twice)])
        variances.append(of_twins.diagonal(len(twice) // 2))
    covariance = law.covariance(latent)
    np.fill_diagonal(covariance, np.concatenate(variances))
    return covariance


def _laws(model: FittedModel | SeveralOutputs, X: np.ndarray) -> list[Predictive]:
    if isinstance(model, FittedModel):
        return [model.predictive(X)]
    return model.laws(model.moments(X), np.zeros((len(X), len(model.names))), latent=False)


def _covariances(model: FittedModel | SeveralOutputs, X: np.ndarray) -> np.ndarray:
    """C for each output, (t, m, m)."""
    if isinstance(model, FittedModel):
        return _without_nugget(*model.joint(X, None, "A region", "Use fewer points."))[None]
    latent = np.moveaxis(model.covariances(X), 2, 0).copy()
    return np.stack(list(map(_without_nugget, _laws(model, X), latent)))


def _variances(model: FittedModel | SeveralOutputs, region: Region, n_rows: int) -> np.ndarray:
    """(t,). For a region of very many points they are estimates, without bias."""
    X, weights, _ = region
    has_many_rows = n_rows > _MANY_ROWS
    at_once = _POINTS_AMONG_MANY_ROWS if has_many_rows else _POINTS_AT_ONCE

    def within(points: np.ndarray) -> np.ndarray:
        return _covariances(model, X[points]) @ weights[points] @ weights[points]

    if len(X) <= at_once:
        return within(np.arange(len(X)))
    # A tree lists near points together.
    order = KDTree(np.nan_to_num(X)).indices
    tiles = np.array_split(order, -(-len(X) // _POINTS_AMONG_MANY_ROWS))
    chosen = np.unique(np.linspace(0, len(tiles), 2 * _SAMPLED_TILES + 1)[1::2].astype(int))
    near = len(tiles) * np.mean([within(tiles[tile]) for tile in chosen], axis=0)

    n_far = min(_FAR_POINTS_AMONG_MANY_ROWS if has_many_rows else _FAR_POINTS, len(X))
    places = np.random.default_rng(0).choice(len(X), n_far, replace=False)
    tile_of = np.repeat(np.arange(len(tiles)), [len(tile) for tile in tiles])[places]
    points = order[places]
    pairs = np.outer(weights[points], weights[points]) * (tile_of[:, None] != tile_of)
    share_of_pairs = n_far * (n_far - 1) / (len(X) * (len(X) - 1))
    far = (_covariances(model, X[points]) * pairs).sum((1, 2)) / share_of_pairs
    return near + far.clip(0)


def block_means(
    gp: GPRegressor,
    regions: Any,
    resolution: ArrayLike | None = None,
    *,
    at: Mapping[Column, Any] | None = None,
    crs: Any = None,
) -> pd.DataFrame:
    """The `mean` of y over each region, the `std` of that mean, and the region's `area`.

    They are in y's units, also under a transform. The area is in squared units of the coordinates,
    or in square km for a geographic model, and is NaN for points. With several outputs, each region
    has a row for each output.

    Args:
        regions: Polygons, as a GeoJSON file or anything with `__geo_interface__`; an array of
            points; a list or a mapping of those; or a raster, each of whose cells is a region.
        resolution: The spacing of the points that stand for a polygon. By default it has about a
            thousand, or four for each training row if those are more.
        at: For each input but the two coordinates, one value or a raster. Without it, points have
            all the model's columns.
        crs: The system of the model's coordinates, if the regions or rasters have another.
    """
    if not isinstance(gp, GPRegressor):
        raise TypeError(f"block_means needs a fitted GPRegressor, not a {type(gp).__name__}.")
    outputs = gp._several()
    model = gp._record()
    n_rows = int(outputs.counts.max()) if outputs else gp._fitted().count
    n_kept = n_rows if gp.backend_._keeps_rows else 0
    n_outputs = len(outputs.names) if outputs else 1
    found = Regions(gp, regions, resolution, at, crs, n_rows)

    table = np.full((len(found.index), n_outputs, 3), np.nan)
    with Progress(gp.verbose).stage("Averaging", len(table), "region") as tick:
        for results, region in zip(table, found, strict=True):
            if region is not None:
                results[:, 0] = [law.mean @ region.weights for law in _laws(model, region.X)]
                results[:, 1] = np.sqrt(_variances(model, region, n_kept).clip(0))
                results[:, 2] = region.area
            tick(1)
    frame = pd.DataFrame(
        table.reshape(-1, 3), found.index.repeat(n_outputs), ["mean", "std", "area"]
    )
    if outputs:
        frame = frame.assign(output=outputs.names * len(table)).set_index("output", append=True)
    return frame
