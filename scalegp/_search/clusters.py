"""Clusters of similar rows, such as the readings of one subject, which no column names."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import linkage
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

# Rows come in groups only if these have this many rows on average.
ROWS_A_GROUP = 3
# The links within clusters and between them differ by this many of their standard deviations, on
# the log scale. Evenly scattered rows give about 2.6.
_CLEAR_SEPARATION = 3.3
FEWEST_CLUSTERS = 10
_LINKED_ROWS = 1000
_LINKS_A_ROW = 8
# A cluster holds a column if its rows are off its centre by under this share of the column's std.
_HELD = 0.25
# A radius takes in about this share of new clusters, within these multiples of the usual extent.
_TAKEN_IN = 0.01
_RADII = (1.2, 3.0)


class Clusters(NamedTuple):
    """`labels` (n,) count from 0. The `centres` and `radius` (m, k) are in `columns` (k,)."""

    labels: np.ndarray
    columns: np.ndarray
    centres: np.ndarray
    radius: np.ndarray


def _reach(points: np.ndarray) -> float | None:
    """The length that parts the spanning tree's short links from its long ones (Otsu, 1979)."""
    links = linkage(points, "single")[:, 2]
    logs = np.log(links[links > 0])
    splits = np.arange(len(logs) // 2, len(logs) - FEWEST_CLUSTERS)
    if not len(splits):
        return None
    below = logs.cumsum()[splits - 1]
    steps = (logs.sum() - below) / (len(logs) - splits) - below / splits
    best = np.argmax(splits * (len(logs) - splits) * steps**2)
    short, long = np.split(logs, [splits[best]])
    is_clear = steps[best] > max(_CLEAR_SEPARATION * np.sqrt((short.var() + long.var()) / 2), 0.7)
    return float(np.exp(short[-1] / 2 + long[0] / 2)) if is_clear else None


def _in_jitters(table: np.ndarray, points: np.ndarray, some: np.ndarray) -> np.ndarray:
    """`table` (n, d), in units of the usual step from one of `some` rows to the nearest point."""
    own = table[some]
    nearest = KDTree(points[some]).query(points[some], [2])[1][:, 0]
    jitter = np.median(abs(own - own[nearest]), axis=0)
    # The levels of a column that is rounded are no clusters.
    gaps = [np.diff(np.unique(column)) for column in own.T]
    return table / np.maximum(jitter, [np.median(gap) if len(gap) else np.inf for gap in gaps])


def cluster_labels(X: np.ndarray, y: np.ndarray, points: np.ndarray) -> np.ndarray | None:
    """Of rows X (n, d), if they lie in many small clusters. y (n,) parts those that touch.

    `points` (n, k) are the rows in a fitted metric, which gives a first idea of what is near.
    """
    if len(y) < ROWS_A_GROUP * FEWEST_CLUSTERS:
        return None
    table = np.c_[X, y]
    # A random sample would thin the clusters out, so the rows around one stand for all.
    around = np.square(points - np.median(points, 0)).sum(1).argsort()[:_LINKED_ROWS]
    points = _in_jitters(table, _in_jitters(table, points, around), around)
    reach = _reach(points[around])
    if reach is None:
        return None
    n_rows = len(points)
    _, near = KDTree(points).query(points, _LINKS_A_ROW, distance_upper_bound=reach)
    rows, ranks = np.nonzero(near < n_rows)
    graph = sparse.coo_array((np.ones(len(rows)), (rows, near[rows, ranks])), (n_rows, n_rows))
    n_clusters, labels = connected_components(graph, directed=False)
    # Rows along a track or a contour are linked too, but not all alike.
    _, firsts = np.unique(labels, return_index=True)
    are_compact = np.median(np.linalg.norm(points - points[firsts[labels]], axis=1)) < 1.5 * reach
    return labels if are_compact and n_clusters * ROWS_A_GROUP <= n_rows else None


def find_clusters(X: np.ndarray, y: np.ndarray, points: np.ndarray) -> Clusters | None:
    """The arguments are those of `cluster_labels`."""
    labels = cluster_labels(X, y, points)
    if labels is None:
        return None
    sizes = np.bincount(labels)
    centres = np.column_stack([np.bincount(labels, column) / sizes for column in X.T])
    offsets = X - centres[labels]
    jitter = np.median(abs(offsets[sizes[labels] > 1]), axis=0)
    columns = np.flatnonzero(jitter < _HELD * X.std(0))
    if not len(columns):
        return None
    unit = (jitter + 1e-6 * X.std(0))[columns]
    centres, extents = centres[:, columns], np.zeros(len(sizes))
    # A row left outside its cluster would teach the main kernel to vary over short distances.
    np.maximum.at(extents, labels, 1.01 * np.linalg.norm(offsets[:, columns] / unit, axis=1))
    centres, extents = centres[sizes > 1], extents[sizes > 1]
    usual = max(np.median(extents), 1)
    spacings = KDTree(centres / unit).query(centres / unit, [2])[0][:, 0]
    room = spacings * _TAKEN_IN ** (1 / len(columns))
    radii = np.maximum(extents, room.clip(*np.multiply(_RADII, usual)))
    return Clusters(labels, columns, centres, np.outer(radii, unit))
